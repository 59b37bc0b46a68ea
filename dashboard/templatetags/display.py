import secrets
from datetime import datetime

from django import template
from django.utils import timezone
from django.utils.html import format_html

from muster.specs.durations import format_duration
from muster.specs.quantities import GPU
from muster.specs.replies import JobSummary, Waiting
from muster.specs.wording import describe_amounts, describe_devices, describe_estimate, describe_reservation

register = template.Library()
register.filter("amounts", describe_amounts)
register.filter("devices", describe_devices)
register.filter("duration", format_duration)
register.filter("reservation", describe_reservation)


@register.filter
def estimate(waiting: Waiting) -> str:
    return describe_estimate(waiting, timezone.now())


@register.filter
def ago(moment: datetime) -> str:
    seconds = (timezone.now() - moment).total_seconds()
    words = "just now" if seconds < 60 else f"{format_duration(seconds).split()[0]} ago"
    return format_html(
        '<time datetime="{}" title="{}">{}</time>', moment.isoformat(), f"{moment:%F %T} UTC", words
    )


@register.filter
def run_time(job: JobSummary) -> str:
    if not job.started_at:
        return "\N{EN DASH}"
    return format_duration(
        max(round(((job.finished_at or timezone.now()) - job.started_at).total_seconds()), 0)
    )


@register.filter
def gpus(job: JobSummary) -> float:
    return job.resources.get(GPU, 0)


@register.simple_tag
def nonce_field() -> str:
    return format_html('<input type="hidden" name="nonce" value="{}">', secrets.token_hex(16))
