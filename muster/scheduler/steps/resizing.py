"""Elastic jobs: how large one starts, whether a victim only shrinks, and when one restarts to grow."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from math import ceil

from muster.scheduler.active_reservation import Candidate
from muster.scheduler.model.snapshot import Job, Request, Running, WaitingClass
from muster.scheduler.pass_state import PassState
from muster.scheduler.placement.gangs import Placement, place
from muster.scheduler.placement.node_sets import NodeSet
from muster.scheduler.policy.quota import UsageTotals

# A job restarts to grow only if its elastic role gets at least this many times as many tasks.
LEAST_GAIN = 1.5
# Each resize doubles the job's `resize_after`, up to this many times.
MOST_DOUBLINGS = 4


def resuming(state: PassState) -> Iterator[tuple[WaitingClass, Job]]:
    """The jobs that have just stopped in order to be resized."""
    families = (family for family in state.families.values() if family.classes[0].request.elastic)
    for waiting in (waiting for family in families for waiting in family.classes):
        jobs = (job for job in waiting.interrupted if job.resumes_until > state.now and not job.reservation)
        yield from ((waiting, job) for job in jobs)


def resume(state: PassState, request: Request, job: Job) -> Placement | None:
    """The largest gang, up to its last size, on the nodes that it had. No reservation is in force yet."""
    assert request.elastic is not None
    state.close_to(request, job, lent=True)
    node_set = state.node_set(request.cluster)
    room = node_set.with_free({node: node_set.free[node] for node in job.resumes_on if node in node_set.free})
    had = request.elastic.replicas + len(job.resumes_on) - request.task_count
    return _largest(state, request, job, request.elastic.replicas, had, room)


def _largest(
    state: PassState, request: Request, job: Job, least: int, most: int, room: NodeSet | None = None
) -> Placement | None:
    """By the number of elastic tasks. Beyond its smallest size, the budget has to cover its time limit."""
    best = None
    while least <= most:
        # The least is tried first, since mostly not even that fits.
        sized = request.with_replicas(replicas := (least + most + 1) // 2 if best else least)
        variants = state.permitted_variants(sized)
        if sized.task_count > request.task_count:
            variants = [one for one in variants if state.budgets.cover(request, job, one.usage)]
        state.set_ignored(frozenset())
        state.close_to(request, job, lent=True)
        if placement := state.find_placement(sized, job, variants, room=room):
            best, least = placement, replicas + 1
        else:
            most = replicas - 1 if best else 0
    return best


def only_shrinks(state: PassState, victim: Running, leaving: Sequence[Running]) -> bool:
    """Whether the victim's smallest size still fits on its nodes, once the `leaving` jobs have left."""
    if not victim.extra_tasks or state.first_to_go.get(victim.job.id) in ("idle", "budget"):
        return False
    request, gone = victim.request, UsageTotals(leaving)
    state.set_ignored(frozenset(state.reservations))
    state.close_to(request, victim.job, lent=True)
    variants = [one for one in state.variants(request) if not state.quota.exceeded(request, one.usage, gone)]
    free = state.free_without(request.cluster, leaving)
    own = {share.node: free[share.node] for share in victim.shares if share.node in free}
    node_set = state.node_set(request.cluster).with_free(own)
    return place(node_set, variants, request.within) is not None


class Resizer:
    """For the end of a pass, when every waiting job has had its turn."""

    def __init__(self, state: PassState, started: Iterable[WaitingClass]) -> None:
        """`started` has the class of each job that the pass starts."""
        self._state, self._started = state, list(started)

    @cached_property
    def _left_waiting(self) -> list[Candidate]:
        """One job for each family in which some neither start nor reserve."""
        state = self._state
        reserving = (held.waiting for held in (state.claims | state.reservations).values())
        served = Counter(waiting.request.family for waiting in (*self._started, *reserving))
        return [
            candidate
            for key, family in state.families.items()
            if family.leader and sum(waiting.count for waiting in family.classes) > served[key]
            for candidate in state.candidates(family.smallest, family.leader)
        ]

    def _is_wanted(self, running: Running, rivals: Iterable[Candidate]) -> bool:
        """Whether one of the rivals could use the room or the quota that the job would take."""
        state = self._state
        own = state.candidates(running.request, running.job)

        def waits_for_other_quota(rival: Candidate) -> bool:
            bounds = state.quota.bounds(rival.request, rival.variant.usage)
            return any(
                one.need > one.left and not one.counts(rival.request, running.request) for one in bounds
            )

        return any(
            state.contends(rival, candidate) and not waits_for_other_quota(rival)
            for rival in rivals
            for candidate in own
        )

    def _enlarged(self, running: Running, least: int) -> Placement | None:
        """The largest gang, with at least `least` elastic tasks, that fits in its own and the free room."""
        state, request = self._state, running.request
        assert request.elastic is not None
        state.take(running, -1)
        best = _largest(state, request, running.job, least, request.elastic.max_replicas)
        state.take(running, 1)
        return best

    def larger_start(self, running: Running) -> Placement | None:
        """For a job that this pass starts."""
        if not (role := running.request.elastic) or self._is_wanted(running, self._left_waiting):
            return None
        return self._enlarged(running, role.replicas + running.extra_tasks + 1)

    def could_grow(self) -> list[Running]:
        """The running jobs for which much more room is idle, the oldest first. No two count the same room."""
        state, growing = self._state, list[tuple[Running, Running]]()
        elastic = (jobs for jobs in state.snapshot.running_by_request if jobs[0].request.elastic)
        current = [state.running[job_id] for job_id in sorted(one.job.id for jobs in elastic for one in jobs)]
        # A job that is being resized comes back for room that may look idle now.
        unsettled = {one.request.cluster for one in current if one.requeues}
        reserving = [held.candidate for held in (state.claims | state.reservations).values()]
        for running in current:
            role = running.request.elastic
            assert role is not None
            least = ceil((role.replicas + running.extra_tasks) * LEAST_GAIN)
            is_steady = running.stop_at is None and running.started_at is not None
            if (
                least <= role.max_replicas
                and is_steady
                and running.request.cluster not in unsettled
                and running.job.id not in state.first_to_go
                and running.gone_by(state.now) > state.now + wait_before_growing(running)
                and not self._is_wanted(running, [*reserving, *self._left_waiting])
                and (placement := self._enlarged(running, least))
            ):
                grown = running._replace(shares=placement.shares, usage=placement.variant.usage)
                state.take(running, -1)
                state.take(grown, 1)
                growing.append((running, grown))
        for running, grown in growing:
            state.take(grown, -1)
            state.take(running, 1)
        return [running for running, _ in growing]


def wait_before_growing(running: Running) -> float:
    """For how long the room has to stay idle. It rises, so that work that comes and goes costs little."""
    assert running.request.elastic is not None
    return running.request.elastic.resize_after * (1 << min(running.job.resizes, MOST_DOUBLINGS))
