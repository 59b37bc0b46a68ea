"""The usage ledger. An allocation is released only by being entered here."""

from collections import defaultdict
from datetime import UTC, date, datetime, timedelta

from django.db.models import Case, F, QuerySet, Sum, Value, When

from jobs.models import Allocation, Usage
from muster.specs.usage import by_day, end_of, fading

# Anything older has faded to less than one part in 16,000.
DAYS_THAT_COUNT = 14
_KEY = ("day", "queue_id", "owner_id", "resource", "model")


def settle(allocations: QuerySet[Allocation], now: datetime) -> bool:
    """Release live allocations. False if there were none."""
    groups = allocations.values_list("job__queue", "job__owner", "resource", "device__model", "taken_at")
    sums: defaultdict[tuple[date, int, int, str, str], list[float]] = defaultdict(lambda: [0.0, 0.0])
    for queue, owner, resource, model, taken_at, amount in groups.annotate(Sum("amount")):
        for day, seconds, faded in by_day(taken_at, now):
            entry = sums[day, queue, owner, resource, model or ""]
            entry[0] += amount * seconds
            entry[1] += amount * faded
    if sums:
        days, queues, owners, *_ = map(set, zip(*sums, strict=True))
        stored = Usage.objects.select_for_update().filter(day__in=days, queue__in=queues, owner__in=owners)
        before = {
            tuple(key): (total, faded) for *key, total, faded in stored.values_list(*_KEY, "total", "faded")
        }
        entries = []
        for key, (total, faded) in sums.items():
            earlier_total, earlier_faded = before.get(key, (0, 0))
            names = dict(zip(_KEY, key, strict=True))
            entries.append(Usage(**names, total=earlier_total + total, faded=earlier_faded + faded))
        Usage.objects.bulk_create(
            entries, update_conflicts=True, unique_fields=_KEY, update_fields=["total", "faded"]
        )
    return allocations.update(released_at=now) > 0


def recent_usage(now: datetime) -> dict[tuple[str, str], dict[str, float]]:
    """For each queue and user, the amount-seconds of each resource, faded to now."""
    days = [now.astimezone(UTC).date() - timedelta(days=back) for back in range(DAYS_THAT_COUNT + 1)]
    weights = (When(day=day, then=Value(fading((now - end_of(day)).total_seconds()))) for day in days)
    entries = Usage.objects.filter(day__in=days).values_list("queue__path", "owner__username", "resource")
    usage: defaultdict[tuple[str, str], dict[str, float]] = defaultdict(dict)
    for queue, owner, resource, amount in entries.annotate(recent=Sum(F("faded") * Case(*weights))):
        usage[queue, owner][resource] = amount
    return dict(usage)
