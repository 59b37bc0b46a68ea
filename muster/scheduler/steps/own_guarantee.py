"""Holds a queue's guarantee for a gang that fits in it, but not beside the queue's running jobs.

Such a gang would borrow, so it cannot preempt. Without this, smaller jobs behind it would take each part of
the guarantee as it came free, and it would wait for as long as there were any.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence, Set
from functools import cache, cached_property
from itertools import islice
from math import inf
from operator import attrgetter

from muster.scheduler.active_reservation import Candidate
from muster.scheduler.held_guarantee import HeldGuarantee
from muster.scheduler.model.families import SizeRange
from muster.scheduler.model.free_capacity import vacant_capacity
from muster.scheduler.model.node_capacity import NO_DEVICES, DeviceGroup
from muster.scheduler.model.snapshot import Job, Request, Running
from muster.scheduler.pass_state import PassState
from muster.scheduler.placement.gangs import place
from muster.scheduler.placement.gpu_variants import Variant
from muster.scheduler.placement.node_sets import NodeSet
from muster.scheduler.policy.quota import UsageTotals
from muster.specs.queue_paths import lineage


class GuaranteeHolds:
    def __init__(self, state: PassState) -> None:
        self._state = state
        self._families = defaultdict[str, set[str]](set)
        """By guarantee, those that have had a turn."""
        self._by_guarantee, self._listed = defaultdict[str, list[Running]](list), 0
        self._room = cache(self._room_beside)

    def hold_for(self, request: Request, job: Job) -> HeldGuarantee | None:
        """For a job that goes on waiting. Returns the hold, if it gets one."""
        state = self._state
        ahead = self._families[queue := state.guarantees.nearest(request.queue)]
        ahead.add(request.family)
        if job.reserves_after > state.now or not (leaving := self._in_the_way(request, job, request)):
            return None
        end = max(running.gone_by(state.now) for running in leaving)
        groups, ready_at = state.device_groups(request), end if end < inf else None
        held = HeldGuarantee(queue, request, job, groups, state.now, ready_at, frozenset(ahead))
        state.held_guarantees[queue] = held
        return held

    def could_hold_for(self, sizes: SizeRange) -> bool:
        """False if no job of the range would get a hold."""
        if not self._is_unheld_and_unfilled(sizes.smallest):
            return False
        strongest = Job(0, time_limit=0, grace=0, queued_at=sizes.first_queued_at)
        return self._in_the_way(sizes.smallest, strongest, sizes.largest) is not None

    def _is_unheld_and_unfilled(self, request: Request) -> bool:
        state, queue = self._state, self._state.guarantees.nearest(request.queue)
        return bool(queue) and queue not in state.held_guarantees and state.guarantees.fill(queue) < 1

    def _in_the_way(self, request: Request, job: Job, largest: Request) -> list[Running] | None:
        """The queue's newest jobs, without which the job would be within the guarantee, and could start."""
        state, guarantees = self._state, self._state.guarantees
        if not self._is_unheld_and_unfilled(request) or state.snapshot.clusters[request.cluster].outage:
            return None
        queue, permitted = guarantees.nearest(request.queue), state.permitted_variants(request)
        for variant, most in zip(state.variants(request), state.variants(largest), strict=True):
            fits_alone = guarantees.within([queue], variant.usage, gone=guarantees.kept)
            if not (variant in permitted and fits_alone and guarantees.exceeded(queue, most.usage)):
                continue
            gone, leaving = UsageTotals(), []
            for running in self._newer(queue, request, job):
                if not self._is_short(queue, request, variant, gone):
                    break
                gone.add(running.request, running.usage)
                leaving.append(running)
            if not self._is_short(queue, request, variant, gone) and self._has_room(request, job, variant):
                return leaving
        return None

    def _is_short(self, queue: str, request: Request, variant: Variant, gone: UsageTotals) -> bool:
        bounds = self._state.quota.bounds(request, variant.usage, gone)
        is_over = self._state.guarantees.exceeded(queue, variant.usage, gone)
        return is_over or any(bound.need > bound.left for bound in bounds)

    def _newer(self, queue: str, request: Request, job: Job) -> Iterator[Running]:
        """The jobs that have run for under half of the wait, on devices that the gang could use.

        So a hold ends before the wait has doubled. And if all jobs end, in time none is too old.
        """
        state, groups = self._state, self._state.device_groups(request)
        unlisted = (
            islice(state.running.values(), self._listed, None) if self._listed < len(state.running) else ()
        )
        for running in sorted(unlisted, key=attrgetter("placed_at")):
            self._by_guarantee[state.guarantees.nearest(running.request.queue)].append(running)
        self._listed = len(state.running)
        for listed in reversed(self._by_guarantee[queue]):
            if (running := state.running[listed.job.id]).placed_at <= (job.queued_at + state.now) / 2:
                return
            is_here = running.stop_at is None and running.request.cluster == request.cluster
            if is_here and not groups.isdisjoint(self._groups_used_by(running)):
                yield running

    def _groups_used_by(self, running: Running) -> Set[DeviceGroup]:
        nodes = self._state.snapshot.clusters[running.request.cluster].by_name
        shares = (share for share in running.shares if share.node in nodes)
        devices = (nodes[share.node].devices[position] for share in shares for position, _ in share.devices)
        return {(device.kind, device.model) for device in devices} or {NO_DEVICES}

    def _has_room(self, request: Request, job: Job, variant: Variant) -> bool:
        """Whether it fits beside the other queues' jobs that it will not be able to preempt."""
        state, queue = self._state, self._state.guarantees.nearest(request.queue)
        if not state.competes(Candidate(request, job, variant), request.owner):
            return False
        has_some = any(queue in lineage(jobs[0].request.queue) for jobs in self._staying)
        room = self._room(request.cluster, queue if has_some else "")
        return place(room, [variant], request.within) is not None

    def _room_beside(self, cluster: str, outside: str) -> NodeSet:
        staying = (
            running
            for jobs in self._staying
            if jobs[0].request.cluster == cluster and outside not in lineage(jobs[0].request.queue)
            for running in jobs
        )
        vacant = vacant_capacity(self._state.snapshot.clusters[cluster], staying)
        return self._state.node_set(cluster).with_free(vacant)

    @cached_property
    def _staying(self) -> list[Sequence[Running]]:
        """Jobs with `preemption: never`, and those of queues that neither borrow nor want to."""
        state, guarantees = self._state, self._state.guarantees
        wanting = {guarantees.nearest(family.classes[0].request.queue) for family in state.families.values()}

        def stays(request: Request) -> bool:
            queue = guarantees.nearest(request.queue)
            is_content = queue and queue not in wanting and not guarantees.exceeded(queue, {})
            return bool(is_content) or request.preemption == "never"

        return [jobs for jobs in state.snapshot.running_by_request if stays(jobs[0].request)]
