"""Decides which jobs may be stopped for a waiting job, and makes the claim that keeps their room for it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from itertools import product
from operator import itemgetter
from typing import Literal

from muster.scheduler.active_reservation import ActiveReservation
from muster.scheduler.model.snapshot import Job, Request, Running, WaitingClass
from muster.scheduler.pass_state import PassState
from muster.scheduler.placement.gangs import place_on
from muster.scheduler.placement.gpu_variants import Variant
from muster.scheduler.placement.node_sets import NodeSet
from muster.scheduler.policy.occupancy import first_accepted
from muster.scheduler.policy.quota import Quotas, UsageTotals
from muster.scheduler.steps.around_bookings import clear_of_bookings
from muster.scheduler.steps.booked_room import booked_room, fits_in_its_bookings, others_reservations
from muster.scheduler.steps.reservation import reserve_nodes
from muster.scheduler.steps.victim_search import FreedPlacement, VictimSearch
from muster.scheduler.steps.victims import Ground, VictimGroup, Victims
from muster.specs.queue_inheritance import inherited
from muster.specs.queue_paths import branch, lineage

Condition = Literal["any", "reclaim", "swap"]
"""What a preemption must satisfy.

With "reclaim", it stops at least one borrower. With "swap", it takes no more than the lower priorities that
it stops had.
"""
_ONLY_GROUND: Mapping[Condition, Ground] = {"reclaim": "guarantee", "swap": "priority"}


@dataclass(frozen=True)
class Eviction:
    victim: int
    for_job: int
    ground: Ground
    shrinks: bool = False
    """The victim is elastic, and starts again at once with fewer tasks."""


Claim = tuple[ActiveReservation, list[Eviction]]


def may_displace_others(state: PassState, request: Request) -> bool:
    """Whether jobs that are first to go, priorities or a guarantee could let the request preempt."""
    by_priority = inherited(state.snapshot.queues, request.queue, "preempt_lower_priority")
    return bool(state.first_to_go or by_priority or state.guarantees.covering(request.queue))


def could_preempt(state: PassState, request: Request, job: Job, variants: Sequence[Variant]) -> bool:
    """A quick test that lets most jobs skip the search for victims."""
    has_claim = job.reservation and job.reservation.claim
    by_priority = inherited(state.snapshot.queues, request.queue, "preempt_lower_priority")
    return bool(
        has_claim
        or state.first_to_go
        or by_priority
        or _has_guarantee_left(state, request, variants)
        or state.backfilled_into(job)
        or state.bookings.held_by(request)
    )


def _has_guarantee_left(state: PassState, request: Request, variants: Sequence[Variant]) -> bool:
    """Whether the job would stay within the nearest guarantee. If not, it may not stop any borrower."""
    nearest = state.guarantees.covering(request.queue)[:1]
    return any(not state.guarantees.exceeded(path, variant.usage) for path in nearest for variant in variants)


def possible_victims(
    state: PassState, victims: Victims, request: Request, variants: Sequence[Variant]
) -> list[VictimGroup] | None:
    """At least all the jobs that the request, or a larger one, may stop if it has no reservation.

    None if it could make no claim, not even on the room of the jobs that are already stopping.
    """
    guarantees, groups = state.guarantees, list(victims.first_to_go)
    if inherited(state.snapshot.queues, request.queue, "preempt_lower_priority"):
        in_queue = (group for group in victims.preemptible if group.sample.request.queue == request.queue)
        groups += [group for group in in_queue if group.sample.request.priority < request.priority]
    if not _has_guarantee_left(state, request, variants):
        return groups or None
    nearest, over = guarantees.nearest(request.queue), cache(guarantees.occupies_more_than_it_uses)
    outside = [group for group in victims.preemptible if nearest not in lineage(group.sample.request.queue)]
    groups += [
        group
        for group in outside
        if guarantees.lends(group.sample, request, request.ask.keys(), UsageTotals())
        or any(map(over, branch(group.sample.request.queue, request.queue)))
    ]
    return groups if groups or (outside and state.stopping) else None


def find_claim(
    state: PassState, victims: Victims, waiting: WaitingClass, job: Job, variants: Sequence[Variant]
) -> tuple[ActiveReservation, list[Eviction], frozenset[int]] | None:
    """A claim, its evictions, and the ids of the reserving jobs whose room it may have taken."""
    search = partial(_find_claim, state, victims, waiting, job, variants)
    return clear_of_bookings(state, waiting.request, job, search, itemgetter(0), state.now)[0]


def _find_claim(
    state: PassState, victims: Victims, waiting: WaitingClass, job: Job, variants: Sequence[Variant]
) -> tuple[ActiveReservation, list[Eviction], frozenset[int]] | None:
    if fits_in_its_bookings(state, waiting.request):
        state.set_ignored(others_reservations(state, waiting.request))
        room = booked_room(state, waiting.request)
        if claim := Preemptor(state, victims, waiting, job, room).plan(variants, "any"):
            return *claim, frozenset()
    preemptor = Preemptor(state, victims, waiting, job)
    by_outranked = state.variants_by_outranked(waiting.request, job, variants)
    for outranked, offered in by_outranked.items():
        options: list[tuple[frozenset[int], Condition]] = [
            (outranked, "any"),
            # A team's own reserving gang must not keep the team from taking its guarantee back from
            # borrowers.
            (outranked.union(borrowing_reservations_in_tree(state, waiting.request.queue)), "reclaim"),
            # Inside a queue, one job may replace another even in reserved room, if that delays no estimated
            # start.
            (outranked | state.not_delayed_by(job), "swap"),
        ]
        for ignored, condition in options:
            if condition == "any" or ignored != outranked:
                state.set_ignored(ignored)
                if claim := preemptor.plan(offered, condition):
                    return *claim, ignored
    if not _has_guarantee_left(state, waiting.request, variants):
        return None
    # Preempt by occupancy only as a last resort, so that queues which borrow by amount lose jobs first.
    for outranked, offered in by_outranked.items():
        over = state.over_occupying_reservations(waiting.request, offered)
        in_tree = borrowing_reservations_in_tree(state, waiting.request.queue)
        for ignored in dict.fromkeys([outranked | over, outranked.union(over, in_tree)]):
            state.set_ignored(ignored)
            if claim := OccupancyPreemptor(state, victims, waiting, job, over).reclaim(offered):
                return *claim, ignored
    return None


def borrowing_reservations_in_tree(state: PassState, queue: str) -> Iterator[int]:
    """The ids of the reserving jobs under the same top-level queue that no guarantee covers."""
    within = state.guarantees.within
    for job_id, reservation in state.reservations.items():
        reserved_lineage, usage = lineage(reservation.request.queue), reservation.variant.usage
        if reserved_lineage[-1] in lineage(queue) and not (
            within(reserved_lineage, usage) or within(branch(reserved_lineage[0], queue), usage)
        ):
            yield job_id


def renew_claim(state: PassState, waiting: WaitingClass, job: Job) -> ActiveReservation | None:
    """The job's claim again, or None if it no longer fits.

    It keeps its nodes, so that claims do not take each other's.
    """
    request, earlier = waiting.request, job.reservation
    assert earlier is not None
    variants = state.permitted_variants(request)
    state.close_to(request, job)
    leaving = [state.running[job_id] for job_id in sorted(earlier.awaits & state.stopping)]
    free, gone = state.free_without(request.cluster, leaving), UsageTotals(leaving)
    for variant in variants:
        if variant.device_groups != earlier.pools or state.quota.exceeded(request, variant.usage, gone):
            continue
        if (placement := place_on(free, variant, earlier.nodes, {})) and state.permits(request, placement):
            return _claim(state, waiting, job, FreedPlacement(leaving, placement))
    return None


def _claim(state: PassState, waiting: WaitingClass, job: Job, freed: FreedPlacement) -> ActiveReservation:
    now = state.now
    ends = (
        running.gone_by(now) if running.stop_at is not None else now + running.job.grace
        for running in freed.leaving
    )
    return reserve_nodes(state, waiting, job, freed, max(ends, default=now), claim=True)


class Preemptor:
    """Chooses victims for one waiting job."""

    def __init__(
        self, state: PassState, victims: Victims, waiting: WaitingClass, job: Job, room: NodeSet | None = None
    ) -> None:
        """`room` is a part of the job's cluster to keep to."""
        self._state, self._victims, self._waiting, self._job = state, victims, waiting, job
        self._room, self._in_bookings = (
            room,
            victims.in_bookings_of(waiting.request, or_near=room is not None),
        )
        self._request, self._backfilled = waiting.request, victims.backfilled_for(job)
        self._by_priority = inherited(state.snapshot.queues, self._request.queue, "preempt_lower_priority")

    def plan(self, variants: Sequence[Variant], condition: Condition) -> Claim | None:
        """The claim that loses the least work, with its evictions.

        Nothing is stopped unless the job then fits, nor if the jobs that are already stopping free enough.
        """
        options, only = [], _ONLY_GROUND.get(condition)
        for variant in variants:
            for evened_out in self._parents_to_even_out(variant):
                groups = dict(self._grounds(variant, evened_out, only))
                if freed := self._clear(variant, groups, evened_out):
                    victims = _victims_of(freed)
                    if condition == "any" or (self._is_swap(victims) if condition == "swap" else victims):
                        options.append((freed, self._evictions(victims, groups)))
                    break
        if not options:
            return None
        freed, evictions = min(options, key=lambda option: sum(option[1].values()))
        return _claim(self._state, self._waiting, self._job, freed), list(evictions)

    def _evictions(
        self, victims: Sequence[Running], groups: Mapping[VictimGroup, Ground]
    ) -> dict[Eviction, float]:
        """The eviction of each victim, with the work that it loses."""
        group_of = {job_id: group for group in groups for job_id in group.lost_work}
        taken = ((running.job.id, group_of[running.job.id]) for running in victims)
        return {Eviction(key, self._job.id, groups[group]): group.lost_work[key] for key, group in taken}

    def _is_swap(self, victims: Sequence[Running]) -> bool:
        """Whether the victims have at least as much of each scarce resource as the job needs."""
        ask, scarce = self._request.ask, self._request.scarce
        return all(
            sum(running.usage.get(resource, 0) for running in victims) >= ask[resource] for resource in scarce
        )

    def _parents_to_even_out(self, variant: Variant) -> Iterator[Sequence[str]]:
        """The sets of ancestors to bring back within their guarantee, in the order to try them.

        First none. Then those that the job would take over their guarantee only because sibling queues
        borrow.
        """
        yield ()
        guarantees = self._state.guarantees
        covering = guarantees.covering(self._request.queue)
        over = [path for path in covering[1:] if guarantees.exceeded(path, variant.usage)]
        if over and guarantees.within(covering[:1], variant.usage):
            yield over

    def _grounds(
        self, variant: Variant, evened_out: Sequence[str], only: Ground | None
    ) -> Iterator[tuple[VictimGroup, Ground]]:
        """The groups of jobs that this job has a right to stop, each with the ground.

        With `only`, it is those to which that ground applies. Some of them may also be first to go.
        """
        state, request = self._state, self._request

        # The job's branch depends only on how far up it meets the victim's queue.
        paths = lineage(request.queue)
        within_up_to = [
            state.guarantees.within(
                [path for path in paths[:length] if path not in evened_out], variant.usage
            )
            for length in range(len(paths) + 1)
        ]
        first_to_go = self._victims.first_to_go
        preemptible = self._victims.preemptible if self._by_priority or any(within_up_to) else []
        for group in [*first_to_go, *preemptible, *self._backfilled]:
            victim_request = group.sample.request
            ground: Ground | None = None
            if victim_request.preemption == "anytime" and group in self._backfilled:
                ground = "backfill"
            elif (
                victim_request.queue == request.queue
                and self._by_priority
                and victim_request.priority < request.priority
            ):
                ground = "priority"
            elif within_up_to[_branch_length(request.queue, victim_request.queue)]:
                ground = "guarantee"
            if only in (None, ground) and (ground := first_to_go.get(group, ground)):
                yield group, ground
        yield from ((group, "booking") for group in self._in_bookings if not only)

    def _clear(
        self, variant: Variant, groups: Mapping[VictimGroup, Ground], evened_out: Sequence[str]
    ) -> FreedPlacement | None:
        """Finds a placement: first with only the jobs that are already stopping, then with new victims."""
        state, request, guarantees = self._state, self._request, self._state.guarantees
        claimed = self._job.reservation and self._job.reservation.claim
        if not (groups or claimed) or not (claimed or self._victims.may_search(self._waiting.id)):
            return None
        quota = state.quota.tightened(request.queue, {path: guarantees.of(path) for path in evened_out})
        # Most queues are not over their guarantee at all, and their jobs need not be searched.
        lending = {
            group: ground
            for group, ground in groups.items()
            if ground != "guarantee" or self._may_lend(group)
        }
        if not (lending or state.stopping) or not self._victims.could_make_room(
            lending, request, variant, quota
        ):
            return None
        return self._search(variant, {}, quota) or (
            self._search(variant, lending, quota) if lending else None
        )

    def _search(
        self, variant: Variant, groups: Mapping[VictimGroup, Ground], quota: Quotas
    ) -> FreedPlacement | None:
        state, request = self._state, self._request
        inside = state.closed_room.inside
        costs = {key: work for group in groups for key, work in group.lost_work.items() if key not in inside}
        costs |= dict.fromkeys(state.stopping - inside, 0.0)
        outright = state.stopping.union(
            *(group.lost_work for group, ground in groups.items() if ground != "guarantee")
        )

        def permit(
            victim: Running, lacking: Set[str], stopped: UsageTotals, taken: Iterable[Running]
        ) -> bool:
            return victim.job.id in outright or self._lends(victim, lacking, stopped, taken)

        def search(node_set: NodeSet, variants: Sequence[Variant]) -> FreedPlacement | None:
            victim_search = VictimSearch(state, request, costs, permit=permit, node_set=node_set, quota=quota)
            return victim_search.cheapest(variants, spare=True)

        def accept(freed: FreedPlacement) -> bool:
            return self._is_stable(freed, outright) and state.permits(request, freed.placement)

        node_set = self._room or state.node_set(request.cluster)
        narrower = state.narrower_node_sets(node_set, request)
        found = first_accepted(search, accept, node_set, [variant], narrower) if costs else None
        if not found:
            self._victims.searched_in_vain += len(costs)
        return found

    def _may_lend(self, group: VictimGroup) -> bool:
        return self._state.guarantees.lends(
            group.sample, self._request, self._request.ask.keys(), UsageTotals()
        )

    def _lends(
        self, victim: Running, lacking: Set[str], stopped: UsageTotals, taken: Iterable[Running]
    ) -> bool:
        return self._state.guarantees.lends(victim, self._request, lacking, stopped)

    def _is_stable(self, freed: FreedPlacement, outright: Set[int]) -> bool:
        """False if a victim could preempt the job in return: they would stop each other without end."""
        victims = _victims_of(freed)
        if all(victim.job.id in outright for victim in victims):
            return True
        return not self._state.guarantees.could_be_taken_back(self._request, freed.placement, victims)


class OccupancyPreemptor(Preemptor):
    """Also preempts from queues that occupy more than their guarantee.

    The job's own queue must not end up doing so, or the victims could preempt it in return.
    """

    def __init__(
        self, state: PassState, victims: Victims, waiting: WaitingClass, job: Job, over: Set[int]
    ) -> None:
        """`over` has the ids of the reservations that are ignored because they would occupy too much."""
        super().__init__(state, victims, waiting, job)
        self._reserving_queues = [state.reservations[key].request.queue for key in over]
        self._over = cache(state.guarantees.occupies_more_than_it_uses)

    def reclaim(self, variants: Sequence[Variant]) -> Claim | None:
        state, queue = self._state, self._request.queue
        # Try the whole tree, then only nearer queues. Taking from distant queues may leave an ancestor over
        # its guarantee, where taking from nearer ones would not.
        for variant, reach in product(variants, range(len(lineage(queue)), 0, -1)):
            groups = {
                group: ground
                for group, ground in self._grounds(variant, (), "guarantee")
                if len(branch(queue, group.sample.request.queue)) <= reach
            }
            promising = groups and (self._reserving_queues or any(map(self._is_over, groups)))
            freed = self._clear(variant, groups, ()) if promising else None
            if freed and (victims := _victims_of(freed)):
                evictions = list(self._evictions(victims, groups))
                return _claim(state, self._waiting, self._job, freed), evictions
        return None

    def _is_over(self, group: VictimGroup) -> bool:
        return any(map(self._over, branch(group.sample.request.queue, self._request.queue)))

    def _may_lend(self, group: VictimGroup) -> bool:
        return self._is_over(group) or super()._may_lend(group)

    def _lends(
        self, victim: Running, lacking: Set[str], stopped: UsageTotals, taken: Iterable[Running]
    ) -> bool:
        return self._state.guarantees.lends_by_occupancy(victim, self._request, lacking, stopped, list(taken))

    def _is_stable(self, freed: FreedPlacement, outright: Set[int]) -> bool:
        victims = _victims_of(freed)
        losers = [*self._reserving_queues, *(victim.request.queue for victim in victims)]
        return self._state.guarantees.occupies_within(self._request, freed.placement, losers, victims)


@lru_cache(maxsize=2**14)
def _branch_length(queue: str, other: str) -> int:
    return len(branch(queue, other))


def _victims_of(freed: FreedPlacement) -> list[Running]:
    """The leaving jobs that are not already stopping."""
    return [job for job in freed.leaving if job.stop_at is None]
