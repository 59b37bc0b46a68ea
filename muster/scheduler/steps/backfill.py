"""Finds where a job may start now: in free room, by backfill, or in a reservation that it outranks."""

from collections.abc import Sequence, Set
from typing import NamedTuple

from muster.scheduler.held_guarantee import not_held
from muster.scheduler.model.snapshot import Job, Request
from muster.scheduler.pass_state import PassState
from muster.scheduler.placement.gangs import Placement
from muster.scheduler.placement.gpu_variants import Variant
from muster.scheduler.policy.bookings import Closed
from muster.scheduler.steps.booked_room import booked_room, others_reservations

SearchKey = tuple[frozenset[int], Closed, tuple[Variant, ...]]
"""Identifies one search: the ignored reservations, the closed bookings, and the variants offered."""


class StartOption(NamedTuple):
    """A placement, with the ids of the reserving jobs that were ignored to find it."""

    placement: Placement
    lenders: frozenset[int]
    outranked: frozenset[int]


def find_start_option(
    state: PassState, request: Request, job: Job, variants: Sequence[Variant], refused: set[SearchKey]
) -> StartOption | None:
    """Tries its own bookings, free room, backfill, outranked reservations, and then over-occupying ones.

    A search that fails is added to `refused`, and one that is in it is skipped.
    """

    def search(
        lent: frozenset[int], outranked: frozenset[int], offered: Sequence[Variant]
    ) -> StartOption | None:
        if (search_key := (lent | outranked, state.closed, tuple(offered))) not in refused:
            state.set_ignored(lent | outranked)
            if placement := state.find_placement(request, job, offered):
                return StartOption(placement, lent, outranked)
            refused.add(search_key)
        return None

    none: frozenset[int] = frozenset()
    state.close_to(request, job, lent=True)
    if state.bookings.held_by(request):
        state.set_ignored(others_reservations(state, request))
        if placement := state.find_placement(request, job, variants, room=booked_room(state, request)):
            return StartOption(placement, none, none)
    if (option := search(none, none, variants)) or not state.reservations:
        return option
    by_outranked = state.variants_by_outranked(request, job, variants)
    # A job that outranks a reservation does not count as backfilled into it, and is not stopped for it.
    lenders = state.lenders(request, job).difference(*by_outranked)
    for outranked_ids, offered in [(none, variants), *by_outranked.items()]:
        if option := search(lenders, outranked_ids, offered):
            return option
    for outranked_ids, offered in by_outranked.items():
        if over := state.over_occupying_reservations(request, offered) - lenders:
            state.set_ignored(lenders | outranked_ids | over)
            if placement := state.find_placement(
                request, job, offered, [state.reservations[key].request.queue for key in over]
            ):
                return StartOption(placement, lenders, outranked_ids | over)
    return None


def find_spare_room(state: PassState, request: Request, job: Job) -> StartOption | None:
    """For an `anytime` job without budget: room that is free or lent, once all others have had a turn."""
    state.close_to(request, job, lent=True)
    variants = not_held(state.hold_over(request), request, job, state.variants(request))
    for lenders in dict.fromkeys([frozenset[int](), state.lenders(request, job)]):
        state.set_ignored(lenders)
        if placement := state.find_placement(request, job, variants):
            return StartOption(placement, lenders, frozenset())
    return None


def lenders_used_by(
    state: PassState, request: Request, placement: Placement, lenders: Set[int]
) -> frozenset[int]:
    """The ids of the lenders whose reserved nodes or quota the placement really uses."""
    if not lenders:
        return frozenset()
    state.set_ignored(frozenset())
    short_in = {bound.queue for bound in state.quota.exceeded(request, placement.variant.usage)}

    def is_host(job_id: int) -> bool:
        reservation = state.reservations[job_id]
        return not (
            short_in.isdisjoint(reservation.queues)
            and placement.nodes.isdisjoint(reservation.nodes_in(request.cluster))
        )

    return frozenset(filter(is_host, lenders))
