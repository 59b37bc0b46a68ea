"""`Plan`: what one pass decided."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import inf
from typing import Literal

from muster.scheduler.blockers import BlockerFinder
from muster.scheduler.class_blockers import blockers_by_class
from muster.scheduler.model.snapshot import Job, Reservation, Running, WaitingClass
from muster.scheduler.pass_state import PassState
from muster.scheduler.placement.gangs import Placement
from muster.scheduler.steps.autoscaling import jobs_to_grow_for
from muster.scheduler.steps.preemption import Eviction
from muster.specs.launch import Member
from muster.specs.replies import Blocker


@dataclass(frozen=True)
class Start:
    """A job that the plan starts, with the node and devices of each task."""

    running: Running
    members: Sequence[Member]
    """In the order of the job's document, like `running.shares`."""
    waiting: WaitingClass = field(compare=False, repr=False)
    """The class that the job leaves."""

    @property
    def job(self) -> int:
        return self.running.job.id


@dataclass(frozen=True)
class EndedReservation:
    """Why a job loses its reservation without starting. `by` is the job that displaced it."""

    cause: Literal["timed_out", "preempted", "cancelled"]
    by: int | None = None


@dataclass(frozen=True)
class Plan:
    """What one pass decided. The mappings are keyed by job id."""

    starts: Sequence[Start]
    evictions: Sequence[Eviction]
    reservations: Mapping[int, Reservation]
    ended_reservations: Mapping[int, EndedReservation]
    stops_for_bookings: Mapping[int, int]
    """The id of the booking for which each of these jobs is stopped, and then requeued."""
    could_grow_since: Mapping[int, float]
    """For each elastic job for which much more room is idle."""
    stops_to_grow: Sequence[int]
    final_state: PassState = field(compare=False, repr=False)
    """The pool as it is once the plan is carried out."""
    searched_in_vain: int = field(compare=False)
    """How many running jobs the failed victim searches looked at. Forecasts count it as effort."""

    def blockers_of(self, job_id: int) -> Sequence[Blocker]:
        """Why a job that the snapshot lists does not start, with all the figures."""
        waiting, job = self.final_state.snapshot.find_waiting(job_id)
        if job_id in self.reservations:
            return self._blocker_finder.of(waiting.request, job, reserves=True)
        if (key := (waiting.id, job.time_limit, job.grace)) not in self._blockers_in_full:
            self._blockers_in_full[key] = self._blocker_finder.of(waiting.request, job)
        return self._blockers_in_full[key]

    @cached_property
    def _blockers_in_full(self) -> dict[object, Sequence[Blocker]]:
        return {}

    @cached_property
    def reserving_classes(self) -> dict[int, WaitingClass]:
        """By job id, the class of each job that reserved before the pass or does so after it."""
        state = self.final_state
        active = {job_id: held.waiting for job_id, held in (state.claims | state.reservations).items()}
        return {job.id: waiting for waiting, job in state.snapshot.reserving_jobs} | active

    @cached_property
    def _blocker_finder(self) -> BlockerFinder:
        return BlockerFinder(self.final_state)

    @cached_property
    def growing(self) -> Sequence[int]:
        """The ids of the jobs for which an autoscaling cluster should add nodes."""
        return jobs_to_grow_for(self.final_state)

    @cached_property
    def blockers_by_class(self) -> dict[int, Sequence[Blocker]]:
        """By job class id, what blocks the jobs of the class that neither start nor reserve."""
        served = [start.waiting for start in self.starts]
        served += [self.reserving_classes[job_id] for job_id in self.reservations]
        counts = Counter(waiting.id for waiting in served)
        emptied = {waiting.id for waiting in served if counts[waiting.id] >= waiting.count}
        return blockers_by_class(self.final_state, self._blocker_finder, emptied)


def start_on(
    state: PassState,
    waiting: WaitingClass,
    job: Job,
    placement: Placement,
    hosts: frozenset[int] = frozenset(),
) -> Start:
    request = waiting.request
    nodes, members, shares = state.snapshot.clusters[request.cluster].by_name, [], []
    for role in request.roles:
        for index, share in enumerate(placement.shares_by_role[role.name]):
            devices: dict[str, list[str]] = {}
            for position, _ in sorted(share.devices):
                device = nodes[share.node].devices[position]
                devices.setdefault(device.kind, []).append(device.address)
            members.append(
                Member(role=role.name, index=index, node=share.node, size=role.size, devices=devices)
            )
            shares.append(share)
    started = job._replace(reservation=None, interrupted=False, resumes_until=-inf, resumes_on=())
    return Start(
        Running(started, request, shares, placement.variant.usage, state.now, hosts=hosts), members, waiting
    )


def move_start(state: PassState, start: Start, placement: Placement) -> Start:
    """Gives a start of this pass another placement, and charges that in place of its own."""
    moved = start_on(state, start.waiting, start.running.job, placement)
    state.take(start.running, -1)
    state.take(moved.running, 1)
    state.running[start.job] = moved.running
    return moved
