"""Formats the values in replies as phrases, so that the pages and the CLI word them alike."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import datetime
from math import ceil
from typing import Any

from muster.specs.durations import format_duration
from muster.specs.gpu_models import model_of
from muster.specs.quantities import (
    GIB,
    GPU,
    MEMORY,
    MIB,
    WHOLE,
    devices_first,
    format_figure,
    format_resources,
)
from muster.specs.replies import (
    Amounts,
    BudgetUse,
    Dependent,
    Device,
    Folded,
    Idle,
    QueueDifference,
    Reservation,
    Sweep,
    UsageRow,
    Waiting,
)

MOST_JOBS_NAMED = 5
UNMEASURED = "\N{EN DASH}"


def _as_amount(resource: str, number: float) -> int:
    return round(number if resource == MEMORY else number * WHOLE)


def describe_amounts(amounts: Amounts) -> str:
    return format_resources({resource: _as_amount(resource, number) for resource, number in amounts.items()})


def describe_figure(resource: str, number: float) -> str:
    return format_figure(resource, _as_amount(resource, number))


def describe_used_of(resource: str, used: Amounts, limits: Amounts) -> str:
    figure = describe_figure(resource, used.get(resource, 0))
    return f"{figure} / {describe_figure(resource, limits[resource])}" if resource in limits else figure


def describe_devices(devices: Mapping[str, Sequence[str]]) -> str:
    return "; ".join(f"{kind} {', '.join(addresses)}" for kind, addresses in devices.items())


def the_nodes(names: Sequence[str], most: int = 4) -> str:
    """Such as "the node a", or "the nodes a, b and c"."""
    *first, last = names if len(names) <= most else [*names[: most - 1], f"{len(names) - most + 1:,} more"]
    return f"the nodes {', '.join(first)} and {last}" if first else f"the node {last}"


def name_jobs(ids: Sequence[int], count: int | None = None) -> str:
    """'job 3', 'jobs 3 and 4', or 'jobs 3, 4, 5, 6, 7 and 20 more'. `count` is for a list that is partial."""
    count = len(ids) if count is None else count
    names = list(map(str, ids[:MOST_JOBS_NAMED]))
    if not names:
        return f"{count:,} job{'' if count == 1 else 's'}"
    if count > len(names):
        names.append(f"{count - len(names):,} more")
    return f"job {names[0]}" if count == 1 else f"jobs {', '.join(names[:-1])} and {names[-1]}"


def name_dependents(jobs: Sequence[Dependent]) -> str:
    """Names the jobs by owner. Every owner is named, however many jobs there are."""
    by_owner = defaultdict(list)
    for job in jobs:
        by_owner[job.owner].append(job)
    return "; ".join(
        f"{name_jobs([job.id for job in owned])}{f' ({owned[0].name})' if len(owned) == 1 else ''} of {owner}"
        for owner, owned in by_owner.items()
    )


def describe_folded(folded: Folded, sweep: Sweep) -> str:
    part = f"{folded.jobs:,} of its jobs. In all, " if folded.jobs < sweep.size else ""
    return part + describe_progress(sweep)


def describe_progress(sweep: Sweep) -> str:
    counts = ", ".join(f"{count:,} {state}" for state, count in sweep.states.items())
    return f"{sweep.done:,} of {sweep.size:,} done: {counts}."


def count_files(count: int) -> str:
    return f"{count:,} file{'' if count == 1 else 's'}"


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
    """A waiting job's estimated start as a sentence, in the time zone of `now`."""
    if not waiting.estimated_start:
        return (
            f"There is no estimate of its start. {waiting.estimate_basis}" if waiting.estimate_basis else ""
        )
    when = describe_moment(waiting.estimated_start, now)
    if waiting.earliest_start and waiting.latest_start:
        first, last = (_roughly(at, now) for at in (waiting.earliest_start, waiting.latest_start))
        when = f"in {first} to {last}, most likely in {_roughly(waiting.estimated_start, now)}"
    return f"Estimated start: {when}. {waiting.estimate_basis}"


def _roughly(moment: datetime, now: datetime) -> str:
    seconds = max((moment - now).total_seconds(), 0)
    return format_duration(round(seconds) if seconds < 120 else round(seconds / 60) * 60)


def describe_moment(moment: datetime, now: datetime) -> str:
    """A future time, in the time zone of `now`: 'in 12m, at 14:03 UTC'."""
    moment, seconds = moment.astimezone(now.tzinfo), (moment - now).total_seconds()
    at = f"{moment:%H:%M %Z}" if moment.date() == now.date() else f"{moment:%F %H:%M %Z}"
    return f"in {format_duration(round(seconds))}, at {at}" if seconds >= 1 else "now"


def describe_holder(device: Device) -> str:
    parts = [name_jobs(device.jobs)] if device.jobs else []
    parts += [f"{device.user}, outside Muster"] if device.user else []
    parts += [f"out of use, because {device.fault}"] if device.fault else []
    return ", ".join(parts)


def describe_measure(name: str, value: float | None) -> str:
    if value is None:
        return UNMEASURED
    if "memory" in name and 0 < value < MIB:
        return "<1 MiB"
    if "memory" in name:
        return f"{value / GIB:,.1f} GiB" if value >= GIB else f"{value / MIB:,.0f} MiB"
    forms = {"utilization": "{:.0f}%", "power": "{:,.0f} W", "temperature": "{:.0f} °C"}
    return forms.get(name, "{:,.1f}").format(value)


def describe_hours(hours: float | None) -> str:
    return UNMEASURED if hours is None else f"{hours:,.1f}" if hours >= 10 else f"{hours:.2f}"


def describe_device_time(resource: str, seconds: float) -> str:
    """'500 GPU-hours', '12.5 H100 GPU-hours' or '90 fpga-seconds'."""
    model = model_of(resource)
    device = f"{model} GPU" if model else "GPU" if resource == GPU else resource
    unit, size = ("second", 1) if 0 < seconds < 360 else ("hour", 3600)
    figure = f"{seconds / size:,.1f}".removesuffix(".0")
    return f"{figure} {device}-{unit}{'' if figure == '1' else 's'}"


def name_budget(use: BudgetUse) -> str:
    return f"The budget of {use.user} in {use.queue}" if use.user else f"The budget of {use.queue}"


def describe_renewal(use: BudgetUse) -> str:
    return f"It renews on {use.renews_at:%F}, at 00:00 UTC." if use.limit else ""


def describe_efficiency(row: UsageRow) -> str:
    return describe_measure(
        "utilization", 100 * row.used / row.measured if row.used is not None and row.measured else None
    )


def describe_idle(idle: Idle, now: datetime) -> str:
    idle_for, left = (now - idle.since).total_seconds(), (idle.stoppable_at - now).total_seconds()
    when = f"In {format_duration(ceil(left))} it" if left > 0 else "It"
    return (
        f"Its GPUs have been idle for {format_duration(round(idle_for))}. "
        f"{when} can be stopped for a job that needs the room."
    )


def describe_setting(key: str, value: Any) -> str:
    """One value of a queue's settings."""
    if value is not None and key.endswith(("time_limit", "runtime", "timeout", "grace")):
        return format_duration(value)
    if key == "pod_defaults" and value is not None:
        return json.dumps(value, ensure_ascii=False)
    if key.endswith("budget") and value is not None:
        return "{" + ", ".join(f"{name}: {value[name]}" for name in sorted(value, key="per".__eq__)) + "}"
    if isinstance(value, dict):
        return (
            "{"
            + ", ".join(f"{name}: {describe_figure(name, value[name])}" for name in devices_first(value))
            + "}"
        )
    if isinstance(value, float):
        return f"{value:.12g}"
    if isinstance(value, list):
        return f"[{', '.join(value)}]"
    return "unset" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def changed_settings(change: QueueDifference) -> list[tuple[str, str, str]]:
    """Each key that differs, with its value before and after."""
    before, after = change.before or {}, change.after or {}
    keys = (key for key in before | after if before.get(key) != after.get(key))
    return [
        (key, describe_setting(key, before.get(key)), describe_setting(key, after.get(key))) for key in keys
    ]
