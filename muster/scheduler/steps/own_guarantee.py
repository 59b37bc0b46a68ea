"""Holds a queue's guarantee for a gang that fits in it, but not beside the queue's running jobs.

Such a gang would borrow, so it cannot preempt. Without this, smaller jobs behind it would take each part of
the guarantee as it came free, and it would wait for as long as there were any.
"""

from collections.abc import Iterator
from operator import attrgetter

from muster.scheduler.active_reservation import Candidate
from muster.scheduler.model.families import SizeRange
from muster.scheduler.model.snapshot import Job, Request, Running
from muster.scheduler.pass_state import PassState
from muster.scheduler.placement.gpu_variants import Variant
from muster.scheduler.policy.guarantees import WaitingGang
from muster.scheduler.policy.quota import UsageTotals
from muster.specs.queue_paths import lineage


class GuaranteeHolds:
    def __init__(self, state: PassState) -> None:
        self._state = state
        self._newest_first: dict[str, tuple[int, list[Running]]] = {}
        """By queue, its running jobs, and how many jobs the pass had started when they were listed."""

    def hold_for(self, request: Request, job: Job) -> bool:
        """For a job that goes on waiting. True if its queue's guarantee is held for it from now on."""
        state = self._state
        overdue = self._overdue(request, job.queued_at) if job.reserves_after <= state.now else ()
        if not any(state.competes(Candidate(request, job, variant), with_owner="") for variant in overdue):
            return False
        groups = {group for variant in state.variants(request) for group in variant.device_groups}
        queue = state.guarantees.covering(request.queue)[0]
        state.guarantees.held_for[queue] = WaitingGang(request, job, groups)
        return True

    def could_hold_for(self, sizes: SizeRange) -> bool:
        """False if `hold_for` would be for every job of the range."""
        return any(self._overdue(sizes.smallest, sizes.first_queued_at, sizes.largest))

    def _overdue(
        self, request: Request, queued_at: float, largest: Request | None = None
    ) -> Iterator[Variant]:
        """The variants that exceed the nearest guarantee only because of that queue's newer jobs.

        Those are the jobs that have run for less than half of the wait. So a long job does not keep the
        guarantee idle, and if all jobs end, in time there is no job that old.
        """
        state, guarantees = self._state, self._state.guarantees
        queue = next(iter(guarantees.covering(request.queue)), None)
        if not queue or queue in guarantees.held_for or guarantees.fill(queue) >= 1:
            return
        if state.snapshot.clusters[request.cluster].outage:
            return
        for variant, most in zip(state.variants(request), state.variants(largest or request), strict=True):
            if guarantees.exceeded(queue, most.usage) and guarantees.fits_alone(queue, variant.usage):
                gone, newer = UsageTotals(), self._placed_after(queue, (queued_at + state.now) / 2)
                while guarantees.exceeded(queue, variant.usage, gone) and (running := next(newer, None)):
                    gone.add(running.request, running.usage)
                if not guarantees.exceeded(queue, variant.usage, gone):
                    yield variant

    def _placed_after(self, queue: str, time: float) -> Iterator[Running]:
        """Those of the queue's jobs that are not stopping, the newest first."""
        state = self._state
        starts, jobs = self._newest_first.get(queue, (None, []))
        if starts != len(state.started):
            jobs = [running for running in state.running.values() if queue in lineage(running.request.queue)]
            jobs.sort(key=attrgetter("placed_at"), reverse=True)
            self._newest_first[queue] = len(state.started), jobs
        for running in jobs:
            if running.placed_at <= time:
                return
            if state.running[running.job.id].stop_at is None:
                yield running
