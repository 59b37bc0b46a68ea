"""Which jobs may be stopped for a waiting one, and the claim that keeps their room for it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from functools import cache
from typing import Literal

from muster.scheduler.board import Board, Hold
from muster.scheduler.clearing import Clearance, Clearing
from muster.scheduler.placement import place_on
from muster.scheduler.quota import Tally
from muster.scheduler.reservation import hold_nodes, rooms_without
from muster.scheduler.snapshot import Job, Request, Running, WaitingClass
from muster.scheduler.variants import Variant
from muster.specs.quantities import CPU, MEMORY, WHOLE, is_device
from muster.specs.queue_paths import branch, lineage
from muster.specs.queue_rules import inherited

Ground = Literal["backfill", "priority", "guarantee"]
Condition = Literal["any", "reclaim", "swap"]
"""To reclaim is to stop at least one borrower. To swap is to take no more than lower priorities had."""
_ONLY_GROUND: Mapping[Condition, Ground] = {"reclaim": "guarantee", "swap": "priority"}

# Stopping a job costs something even if it has only just started.
RESTART_SECONDS = 60
# For comparing work only: this many cores count as one device.
CORES_PER_DEVICE = 16


@dataclass(frozen=True)
class Eviction:
    victim: int
    for_job: int
    ground: Ground


Claim = tuple[Hold, list[Eviction]]


def may_displace_others(board: Board, request: Request) -> bool:
    by_priority = inherited(board.snapshot.queues, request.queue, "preempt_lower_priority")
    return bool(by_priority or board.guarantees.covers(request.queue))


def could_preempt(board: Board, request: Request, job: Job) -> bool:
    """A quick test that spares most jobs the search."""
    has_claim = job.reservation and job.reservation.claim
    return bool(has_claim or board.guests(job)) or may_displace_others(board, request)


def find_claim(
    board: Board, waiting: WaitingClass, job: Job, variants: Sequence[Variant]
) -> tuple[Hold, list[Eviction], frozenset[int]] | None:
    """The claim, its victims, and the holds whose room it may have taken."""
    preemptor = Preemptor(board, waiting, job)
    for outranked, group in board.standings(waiting.request, job, variants).items():
        views: list[tuple[frozenset[int], Condition]] = [
            (outranked, "any"),
            # A team's own large gang must not keep it from taking its share back from borrowers.
            (outranked | _would_borrow_in(board, waiting.request.queue), "reclaim"),
            # Inside a queue, one job may replace another even in held room, if no known start gets later.
            (outranked | board.unharmed_by(job), "swap"),
        ]
        for lifted, condition in views:
            if condition == "any" or lifted != outranked:
                board.lift(lifted)
                if claim := preemptor.plan(group, condition):
                    return *claim, lifted
    return None


def _would_borrow_in(board: Board, queue: str) -> set[int]:
    own = (hold for hold in board.holds.values() if hold.request.queue == queue)
    return {hold.job.id for hold in own if not board.guarantees.within(lineage(queue), hold.variant.usage)}


class Preemptor:
    def __init__(self, board: Board, waiting: WaitingClass, job: Job) -> None:
        self._board, self._waiting, self._job, self._request = board, waiting, job, waiting.request
        self._by_priority = inherited(board.snapshot.queues, self._request.queue, "preempt_lower_priority")

    def plan(self, variants: Sequence[Variant], condition: Condition) -> Claim | None:
        """Nothing is stopped unless the job then fits, nor if those that are stopping anyway will do."""
        options, only = [], _ONLY_GROUND.get(condition)
        claimed = self._job.reservation and self._job.reservation.claim
        for variant in variants:
            grounds = {key: ground for key, ground in self._grounds(variant) if only in (None, ground)}
            if (grounds or claimed) and (clearance := self._clear(variant, grounds)):
                victims = [one for one in clearance.leaving if one.stop_at is None]
                if condition == "any" or (self._is_swap(victims) if condition == "swap" else victims):
                    options.append((sum(map(self._lost_work, victims)), clearance, victims, grounds))
        if not options:
            return None
        _, clearance, victims, grounds = min(options, key=lambda option: option[0])
        evictions = [Eviction(one.job.id, self._job.id, grounds[one.job.id]) for one in victims]
        return self._claim(clearance), evictions

    def _is_swap(self, victims: Sequence[Running]) -> bool:
        ask = self._request.ask
        scarce = list(filter(is_device, ask)) or ask
        return all(sum(one.usage.get(resource, 0) for one in victims) >= ask[resource] for resource in scarce)

    def renew(self, variants: Iterable[Variant]) -> Hold | None:
        """A claim keeps its nodes, so that claims do not take each other's."""
        board, request, earlier = self._board, self._request, self._job.reservation
        assert earlier is not None
        leaving = [board.running[job_id] for job_id in sorted(earlier.awaits & board.stopping)]
        free, gone = rooms_without(board, request.cluster, leaving), Tally(leaving)
        for variant in variants:
            if variant.pools != earlier.pools or board.quota.exceeded(request, variant.usage, gone):
                continue
            if placement := place_on(free, variant, earlier.nodes, {}):
                return self._claim(Clearance(leaving, placement))
        return None

    def _claim(self, clearance: Clearance) -> Hold:
        now = self._board.now
        ends = (
            one.gone_by(now) if one.stop_at is not None else now + one.job.grace for one in clearance.leaving
        )
        return hold_nodes(
            self._board, self._waiting, self._job, clearance, max(ends, default=now), claim=True
        )

    def _clear(self, variant: Variant, grounds: Mapping[int, Ground]) -> Clearance | None:
        board, request = self._board, self._request
        stopping = dict.fromkeys(board.stopping, 0.0)
        if stopping and (free := Clearing(board, request, stopping).cheapest([variant], spare=True)):
            return free

        def permit(victim: Running, lacking: Set[str], gone: Tally) -> bool:
            if victim.stop_at is not None or grounds[victim.job.id] != "guarantee":
                return True
            return board.guarantees.lends(victim, request, lacking, gone)

        # Most queues are not over their guarantee at all, and their jobs need not be searched.
        possible: dict[tuple[str, ...], bool] = {}
        costs = {}
        for job_id, ground in grounds.items():
            if (victim := board.running[job_id]).stop_at is None and self._is_exposed(victim):
                if (key := (ground, victim.request.queue, *victim.usage)) not in possible:
                    possible[key] = permit(victim, set(request.ask), Tally())
                if possible[key]:
                    costs[job_id] = self._lost_work(victim)
        return (
            Clearing(board, request, stopping | costs, permit).cheapest([variant], spare=True)
            if costs
            else None
        )

    def _grounds(self, variant: Variant) -> Iterator[tuple[int, Ground]]:
        """Each job that was running when the pass began, and that this one has a right to stop."""
        board, ours = self._board, self._request
        within = cache(lambda queue: board.guarantees.within(branch(ours.queue, queue), variant.usage))
        for theirs, job_ids in board.running_classes:
            if theirs.preemption == "never":
                continue
            if theirs.queue == ours.queue and self._by_priority and theirs.priority < ours.priority:
                yield from ((job_id, "priority") for job_id in job_ids)
            elif within(theirs.queue):
                yield from ((job_id, "guarantee") for job_id in job_ids)
        for guest in board.guests(self._job):
            if guest.request.preemption == "anytime" and guest.job.id not in board.started:
                yield guest.job.id, "backfill"

    def _is_exposed(self, victim: Running) -> bool:
        """Its queue's `min_runtime` is over, or it is in this job's held room."""
        now, safe_for = self._board.now, self._board.min_runtime(victim.request.queue)
        ran_for = 0 if victim.started_at is None else max(now - victim.started_at, 0)
        return ran_for >= safe_for or self._job.id in victim.hosts

    def _lost_work(self, victim: Running) -> float:
        usage = victim.usage
        devices = sum(amount for name, amount in usage.items() if is_device(name) and "/" not in name)
        size = devices + usage.get(CPU, 0) / CORES_PER_DEVICE + bool(usage.get(MEMORY))
        return max(size, 1) / WHOLE * (max(self._board.now - victim.placed_at, 0) + RESTART_SECONDS)
