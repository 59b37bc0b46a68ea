"""Fills the new columns and the ledger from what is stored, and has the database guard shared devices."""

from collections import defaultdict
from datetime import UTC, datetime, time, timedelta
from math import log
from typing import Any

from django.db import migrations

DAY = 86400

GUARD = """
CREATE TRIGGER no_more_than_a_device_on_{name} AFTER {event} ON jobs_allocation
WHEN NEW.device_id IS NOT NULL AND NEW.released_at IS NULL
 AND (SELECT SUM(amount) FROM jobs_allocation WHERE device_id = NEW.device_id AND released_at IS NULL) > 1000
BEGIN SELECT RAISE(ABORT, 'more than the whole of a device would be given out'); END
"""


def copy_times(apps: Any, _: Any) -> None:
    jobs = apps.get_model("jobs", "Job").objects
    alike = defaultdict(list)
    for job_id, document in jobs.values_list("pk", "document").iterator():
        alike[document.get("time_limit"), document["grace"]].append(job_id)
    for (time_limit, grace), ids in alike.items():
        for first in range(0, len(ids), 500):
            jobs.filter(pk__in=ids[first : first + 500]).update(time_limit=time_limit, grace=grace)


def fill_ledger(apps: Any, _: Any) -> None:
    usage = apps.get_model("jobs", "Usage")
    released = apps.get_model("jobs", "Allocation").objects.exclude(released_at=None)
    fields = ("job__queue", "job__owner", "resource", "device__model", "amount", "taken_at", "released_at")
    entries: dict[tuple[Any, ...], Any] = {}
    for queue, owner, resource, model, amount, start, end in released.values_list(*fields).iterator():
        while start < end:
            midnight = datetime.combine(start.date() + timedelta(days=1), time(), UTC)
            key = {
                "day": start.date(),
                "queue_id": queue,
                "owner_id": owner,
                "resource": resource,
                "model": model or "",
            }
            entry = entries.setdefault(tuple(key.values()), usage(**key))
            first, last = ((moment - midnight).total_seconds() for moment in (start, min(end, midnight)))
            entry.total += amount * (last - first)
            entry.faded += amount * (2 ** (last / DAY) - 2 ** (first / DAY)) * DAY / log(2)
            start = midnight
    usage.objects.bulk_create(entries.values())


def guard_devices(_: Any, editor: Any) -> None:
    if editor.connection.vendor == "sqlite":
        for event in ("INSERT", "UPDATE"):
            editor.execute(GUARD.format(name=event.lower(), event=event))


class Migration(migrations.Migration):
    dependencies = [("jobs", "0002_scheduling"), ("clusters", "0002_scheduling")]

    operations = [
        migrations.RunPython(copy_times),
        migrations.RunPython(fill_ledger),
        migrations.RunPython(guard_devices),
    ]
