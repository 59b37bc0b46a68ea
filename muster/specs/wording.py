"""The numbers of a reply, in words. The pages and the CLI say them alike."""

from collections.abc import Mapping, Sequence
from datetime import datetime

from muster.specs.durations import format_duration
from muster.specs.quantities import MEMORY, WHOLE, format_figure, format_resources
from muster.specs.replies import Amounts, Reservation, Waiting

MOST_JOBS_NAMED = 5


def _as_amount(resource: str, number: float) -> int:
    return round(number if resource == MEMORY else number * WHOLE)


def describe_amounts(amounts: Amounts) -> str:
    return format_resources({resource: _as_amount(resource, number) for resource, number in amounts.items()})


def describe_figure(resource: str, number: float) -> str:
    return format_figure(resource, _as_amount(resource, number))


def describe_devices(devices: Mapping[str, Sequence[str]]) -> str:
    return "; ".join(f"{kind} {', '.join(addresses)}" for kind, addresses in devices.items())


def name_jobs(ids: Sequence[int], count: int | None = None) -> str:
    """'job 3', 'jobs 3 and 4', or 'jobs 3, 4, 5, 6, 7 and 20 more'. `count` is for a list that is partial."""
    count = len(ids) if count is None else count
    names = list(map(str, ids[:MOST_JOBS_NAMED]))
    if not names:
        return f"{count:,} job{'' if count == 1 else 's'}"
    if count > len(names):
        names.append(f"{count - len(names):,} more")
    return f"job {names[0]}" if count == 1 else f"jobs {', '.join(names[:-1])} and {names[-1]}"


def count_tasks(count: int) -> str:
    return f"{count:,} task{'' if count == 1 else 's'}"


def name_nodes(names: Sequence[str]) -> str:
    return ", ".join(names) if len(names) <= 3 else f"{len(names):,} nodes"


def describe_reservation(reservation: Reservation) -> str:
    what = (
        f"quota in {reservation.queue}" if reservation.queue else f"room on {name_nodes(reservation.nodes)}"
    )
    part = f"{reservation.held:,} of {count_tasks(reservation.members)}"
    return f"It is reserving {what}, and has enough for {part}."


def describe_estimate(waiting: Waiting, now: datetime) -> str:
    """In the time zone of `now`."""
    if not waiting.estimated_start:
        return (
            f"There is no estimate of its start. {waiting.estimate_basis}" if waiting.estimate_basis else ""
        )
    start, seconds = (
        waiting.estimated_start.astimezone(now.tzinfo),
        (waiting.estimated_start - now).total_seconds(),
    )
    at = f"{start:%H:%M %Z}" if start.date() == now.date() else f"{start:%F %H:%M %Z}"
    when = f"in {format_duration(round(seconds))}, at {at}" if seconds >= 1 else "now"
    return f"Estimated start: {when}. {waiting.estimate_basis}"
