"""Named checks, each with a diagnosis."""

import shutil
from collections.abc import Iterator, Sequence
from datetime import timedelta

from django.conf import settings
from django.utils import timezone

from clusters.models import Cluster, ClusterState
from control import scheduling
from control.invariants import violations
from jobs.models import Attempt
from muster.scheduler.snapshot import PAST_GRACE
from muster.specs.durations import format_duration
from muster.specs.quantities import MIB, format_bytes
from muster.specs.replies import Check

SILENCE = timedelta(seconds=45)
LEAST_FREE_DISK = 100 * MIB
MOST_FAULTS_NAMED = 10


def run_checks() -> list[Check]:
    return [
        scheduler_check(),
        *map(cluster_check, Cluster.objects.filter(active=True)),
        _from_faults("invariants", violations(), "The books agree with themselves and with the clusters."),
        _from_faults("stopping", list(_stuck_attempts()), "No task has outlived its grace."),
        _disk_check(),
    ]


def scheduler_check() -> Check:
    if not (ended := scheduling.last_pass()):
        return Check(name="scheduler", ok=False, detail="No scheduling pass has run yet.")
    idle = max(timezone.now() - ended, timedelta())
    detail = f"The last pass ended {format_duration(idle.total_seconds())} ago."
    return Check(name="scheduler", ok=idle < SILENCE, detail=detail)


def cluster_check(cluster: Cluster) -> Check:
    name = f"cluster:{cluster.name}"
    if cluster.state != ClusterState.UP or not cluster.observed_at:
        return Check(
            name=name, ok=False, detail=f"Nothing can start: {cluster.outage}. {cluster.fault}".strip()
        )
    silent = timezone.now() - cluster.observed_at
    notes = cluster.nodes.filter(present=True).exclude(note="")[:MOST_FAULTS_NAMED]
    seen = f"It was last observed {format_duration(silent.total_seconds())} ago."
    return Check(name=name, ok=silent < SILENCE, detail=" ".join([seen, *(f"{n}: {n.note}" for n in notes)]))


def _stuck_attempts() -> Iterator[str]:
    now = timezone.now()
    stopping = Attempt.objects.filter(cleaned=False, finished_at=None, stop_after__lt=now)
    for attempt in stopping.select_related("job"):
        assert attempt.stop_after is not None
        if (late := (now - attempt.stop_after).total_seconds() - attempt.job.grace) > PAST_GRACE:
            since = format_duration(late)
            yield f"The tasks of {attempt.job} should have been gone {since} ago, and still hold their room."


def _disk_check() -> Check:
    free = shutil.disk_usage(settings.MUSTER_DATA).free
    return Check(
        name="disk", ok=free >= LEAST_FREE_DISK, detail=f"The data folder has {format_bytes(free)} free."
    )


def _from_faults(name: str, faults: Sequence[str], all_well: str) -> Check:
    return Check(name=name, ok=not faults, detail=" ".join(faults[:MOST_FAULTS_NAMED]) or all_well)
