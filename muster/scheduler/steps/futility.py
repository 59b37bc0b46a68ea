"""Shows that no job in a range of sizes could start, preempt or reserve now.

Each test gives the range every benefit of the doubt: the smallest request stands for what a job needs, and
it may use all the reserved room that any step could let it use. If a test is unsure, jobs take their turns.
"""

from collections.abc import Sequence, Set
from typing import NamedTuple

from muster.scheduler.model.families import SizeRange
from muster.scheduler.model.snapshot import Job, WaitingClass
from muster.scheduler.pass_state import PassState
from muster.scheduler.placement.gangs import place
from muster.scheduler.placement.gpu_variants import Variant
from muster.scheduler.policy.bookings import NONE_CLOSED
from muster.scheduler.policy.quota import Bound
from muster.scheduler.steps.preemption import borrowing_reservations_in_tree, possible_victims
from muster.scheduler.steps.reservation import Reserver
from muster.scheduler.steps.scopes import (
    QuotaToClear,
    Scope,
    could_reserve_quota,
    queues_with_max,
    scopes_awaited,
    scopes_in,
    scopes_taken,
    too_much_reserved,
)
from muster.scheduler.steps.victims import Victims

_NONE = frozenset[int]()


class _Corners(NamedTuple):
    """One choice of GPU models, for the smallest and for the largest request."""

    low: Variant
    high: Variant
    most_short: list[Bound]
    """No job of the range exceeds other limits than these."""


class Futility:
    """The tests for the jobs of `sizes` that are no shorter than `job`, and have no rights of their own."""

    def __init__(self, state: PassState, sizes: SizeRange, job: Job) -> None:
        self._state, self._job, self._sizes = state, job, sizes
        self._small, self._large = sizes.smallest, sizes.largest
        self._variants = state.permitted_variants(self._small)
        self._by_outranked = state.variants_by_outranked(self._small, job, self._variants)
        self._outranked = _NONE.union(*self._by_outranked)
        self._over_occupying = state.over_occupying_reservations(self._small, self._variants)

    def cannot_start(self) -> bool:
        state, request = self._state, self._small
        state.close_to(request, self._job._replace(grace=0), lent=True)
        state.set_ignored(state.lenders(request, self._job) | self._outranked | self._over_occupying)
        in_quota = [variant for variant in self._variants if not state.quota.exceeded(request, variant.usage)]
        return not (in_quota and place(state.node_set(request.cluster), in_quota, request.within))

    def cannot_preempt(self, victims: Victims) -> bool:
        state, request = self._state, self._small
        if (groups := possible_victims(state, victims, request, self._variants)) is None:
            return True
        state.close_to(request, self._job)
        ignored = self._outranked.union(
            self._over_occupying, borrowing_reservations_in_tree(state, request.queue)
        )
        if any(group.sample.request.queue == request.queue for group in groups):
            ignored |= state.not_delayed_by(self._job)
        state.set_ignored(ignored)
        return not any(
            victims.could_make_room(groups, request, variant, state.quota) for variant in self._variants
        )

    def cannot_reserve(self, awaited_scopes: Set[Scope]) -> bool:
        """Also false if a job could add to the `awaited_scopes`."""
        state, large = self._state, self._large
        pairs = list(zip(state.variants(self._small), state.variants(large), strict=True))
        permitted = state.permitted_variants(large)
        if any((low in self._variants) != (high in permitted) for low, high in pairs):
            return False
        state.set_ignored(_NONE)
        state.set_closed(NONE_CLOSED)
        corners = [
            _Corners(low, high, state.quota.exceeded(large, high.usage))
            for low, high in pairs
            if high in permitted and state.fits_when_vacant(self._small, low)
        ]
        if not all(self._could_wait_to_clear(pair) <= awaited_scopes for pair in corners):
            return False
        stalled = state.stalled_yielding_to(self._small)
        if not self._awaits_only(awaited_scopes, corners, self._outranked | stalled):
            return False
        maxima = (queues_with_max(state, self._small, pair.low) for pair in corners)
        if all(any(QuotaToClear(path) in awaited_scopes for path in paths) for paths in maxima):
            return True
        if self._finds_no_scope(awaited_scopes, corners, self._outranked | stalled):
            return True
        return (
            bool(stalled)
            and not self._outranked
            and self._finds_no_scope(awaited_scopes, corners, _NONE)
            and self._takes_over_in_vain(awaited_scopes, corners, stalled)
        )

    def _could_wait_to_clear(self, pair: _Corners) -> set[Scope]:
        """All that `quota_to_clear` could give for any job of the range."""
        least_short = self._state.quota.exceeded(self._small, pair.low.usage)
        if not could_reserve_quota(least_short):
            return set()
        highest = len(least_short[0].queue) if least_short else 0
        bounds = (bound for bound in pair.most_short if len(bound.queue) >= highest)
        return too_much_reserved(self._state, bounds, self._sizes.first_queued_at)

    def _awaits_only(
        self, awaited_scopes: Set[Scope], corners: Sequence[_Corners], ignored: Set[int]
    ) -> bool:
        state, small = self._state, self._small
        state.set_ignored(ignored)
        able = [pair for pair in corners if not state.quota.exceeded(small, pair.low.usage)]
        if all(not pair.most_short and state.fits_when_vacant(self._large, pair.high) for pair in able):
            return scopes_awaited(state, small, [pair.low for pair in able]) <= awaited_scopes
        return all(scopes_awaited(state, small, [pair.low]) <= awaited_scopes for pair in able)

    def _finds_no_scope(
        self, awaited_scopes: Set[Scope], corners: Sequence[_Corners], ignored: Set[int]
    ) -> bool:
        state, small = self._state, self._small
        state.set_ignored(ignored)
        taken = scopes_taken(state, ignored).union(awaited_scopes)
        able = (pair.low for pair in corners if not state.quota.exceeded(small, pair.low.usage))
        if any(taken.isdisjoint(scopes_in(small, variant.device_groups)) for variant in able):
            return False
        # A job reserves no quota for one GPU model while it is within quota for another.
        if not self._outranked and not all(pair.most_short for pair in corners):
            return True
        return not any(self._may_reserve_quota(pair.low, pair.most_short, taken) for pair in corners)

    def _takes_over_in_vain(
        self, awaited_scopes: Set[Scope], corners: Sequence[_Corners], stalled: Set[int]
    ) -> bool:
        """Whether both corners would wait for the same jobs, and so for the one that stalls a reservation.

        The sizes between them are taken to do so too, though the greedy search does not promise that.
        """
        state = self._state
        state.set_ignored(stalled)
        low, high = (
            Reserver(
                state, WaitingClass(0, request, 1, [self._job]), self._job, stalled, awaited_scopes
            ).reserve(variants)
            for request, variants in (
                (self._small, [pair.low for pair in corners]),
                (self._large, [pair.high for pair in corners]),
            )
        )
        if not (low and high) or (low.record.awaits, low.record.queue) != (
            high.record.awaits,
            high.record.queue,
        ):
            return False
        oldest = (state.reservations[key].oldest_unlimited for key in stalled)
        return any(running is low.oldest_unlimited is high.oldest_unlimited for running in oldest)

    def _may_reserve_quota(self, variant: Variant, most_short: list[Bound], taken: Set[Scope]) -> bool:
        """Whether the first limit that some job exceeds could be a `max` that is free to reserve."""
        least_short = self._state.quota.exceeded(self._small, variant.usage)
        if any(bound.kind != "queue_max" for bound in least_short):
            return False
        for bound in most_short:
            always = [least for least in least_short if least.queue == bound.queue]
            if any(least.need > least.limit for least in always):
                return False
            if bound.kind == "queue_max" and bound.queue not in taken:
                return True
            if always:
                return False
        return False
