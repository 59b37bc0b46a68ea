"""A reservation during a pass, and the waiting jobs that are compared with it."""

from collections.abc import Sequence, Set
from dataclasses import dataclass, field
from typing import NamedTuple

from muster.scheduler.model.node_capacity import Share
from muster.scheduler.model.snapshot import Job, Request, Reservation, Running, WaitingClass
from muster.scheduler.placement.gangs import Placement
from muster.scheduler.placement.gpu_variants import Variant
from muster.specs.quantities import Resources
from muster.specs.queue_paths import lineage

# A reservation without an estimated start lends its room to jobs with at most this time limit (seconds).
SHORT_JOB = 3600


class Candidate(NamedTuple):
    """A waiting job with one choice of GPU models, for comparing it with another job."""

    request: Request
    job: Job
    variant: Variant


@dataclass(frozen=True, eq=False)
class ActiveReservation:
    """A reservation or claim during a pass, with the room and quota that it takes.

    It is charged in full, even for room that running jobs still use, so free amounts can go below zero.
    Whatever those jobs free then belongs to the reservation, with no more bookkeeping.
    """

    waiting: WaitingClass
    job: Job
    variant: Variant
    record: Reservation
    """The part that is stored from one pass to the next."""
    placement: Placement | None = None
    """None if only quota is reserved."""
    unused: Resources = field(default_factory=dict)
    """The reserved resources that stand idle. They count against the job's fair share."""
    oldest_unlimited: Running | None = None
    """Of the jobs without a time limit that it waits for, the one that has run longest."""

    @property
    def request(self) -> Request:
        return self.waiting.request

    @property
    def candidate(self) -> Candidate:
        return Candidate(self.request, self.job, self.variant)

    @property
    def queues(self) -> Sequence[str]:
        """The queues in which it reserves quota."""
        paths, highest = lineage(self.request.queue), self.record.queue
        return paths[: paths.index(highest) + 1] if highest else paths

    @property
    def shares(self) -> Sequence[Share]:
        return self.placement.shares if self.placement else ()

    def nodes_in(self, cluster: str) -> Set[str]:
        return self.placement.nodes if self.placement and self.request.cluster == cluster else frozenset()

    def lends_to(self, request: Request, job: Job, now: float) -> bool:
        """Whether the job may be backfilled into this reservation's room."""
        ready_at = self.record.ready_at
        if request.preemption == "anytime":
            return ready_at is None or ready_at > now
        return ends_in_time(job, ready_at, now)

    def is_stalled(self, waiting_since: float, now: float) -> bool:
        """Whether one job without a time limit has been in its way for over half of its wait.

        A stalled reservation lets other jobs in. To stall it again, such a job has to run for as long as the
        whole wait so far. So if all jobs end, in time none runs that long, and the reserving job cannot
        starve.
        """
        oldest = self.oldest_unlimited
        return oldest is not None and now - oldest.placed_at > oldest.placed_at - waiting_since


def ends_in_time(job: Job, ready_at: float | None, now: float) -> bool:
    """Whether its time limit lets the job be backfilled into room that is needed at `ready_at`."""
    if ready_at is None:
        return job.time_limit is not None and job.time_limit <= SHORT_JOB
    return now + job.span <= ready_at
