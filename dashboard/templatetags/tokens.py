from datetime import datetime

from django import template
from django.utils import timezone
from django.utils.html import format_html

from muster.specs.durations import format_duration

register = template.Library()


@register.filter
def expiry(moment: datetime | None) -> str:
    if not moment:
        return "Never"
    seconds = (moment - timezone.now()).total_seconds()
    words = f"in {format_duration(int(seconds))}" if seconds > 0 else "Expired"
    return format_html(
        '<time datetime="{}" title="{}">{}</time>', moment.isoformat(), f"{moment:%F %T} UTC", words
    )
