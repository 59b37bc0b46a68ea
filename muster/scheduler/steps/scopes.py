"""Scopes: what only one job at a time may reserve in, and what a job keeps the jobs behind it out of."""

from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass

from muster.scheduler.active_reservation import ActiveReservation
from muster.scheduler.held_guarantee import HeldGuarantee
from muster.scheduler.model.node_capacity import DeviceGroup
from muster.scheduler.model.snapshot import Job, Request
from muster.scheduler.pass_state import PassState
from muster.scheduler.placement.gpu_variants import Variant
from muster.scheduler.policy.bookings import NONE_CLOSED
from muster.scheduler.policy.quota import Bound
from muster.specs.queue_paths import lineage


@dataclass(frozen=True)
class QuotaToClear:
    """A job needs so much of the queue's max that it can reserve only once other reservations have ended.

    No job behind it may add a reservation that counts against that max, or there would always be one.
    """

    queue: str


Scope = str | tuple[str, DeviceGroup] | QuotaToClear | HeldGuarantee
"""A queue's max (its path), or a cluster's device group. The other two are only ever awaited."""


def quota_to_clear(state: PassState, request: Request, job: Job, variants: Sequence[Variant]) -> set[Scope]:
    state.set_ignored(frozenset())
    closed = state.closed
    state.set_closed(NONE_CLOSED)
    scopes = set[Scope]()
    for variant in variants:
        short = state.quota.exceeded(request, variant.usage)
        if short and could_reserve_quota(short) and state.fits_when_vacant(request, variant, closed):
            scopes |= too_much_reserved(
                state, [bound for bound in short if bound.queue == short[0].queue], job.queued_at
            )
    return scopes


def could_reserve_quota(short: Sequence[Bound]) -> bool:
    return all(bound.kind == "queue_max" and bound.need <= bound.limit for bound in short)


def too_much_reserved(state: PassState, bounds: Iterable[Bound], queued_at: float) -> set[Scope]:
    """A max counts only while its reservations are younger than half of the job's wait.

    So one that lasts long does not keep the queue's other jobs from reserving.
    """
    queues = {
        bound.queue
        for bound in bounds
        if bound.kind == "queue_max" and bound.reserved and bound.reserved + bound.need > bound.limit
    }
    half_way = (queued_at + state.now) / 2
    for reservation in state.reservations.values() if queues else ():
        if reservation.record.since <= half_way:
            queues.difference_update(reservation.queues)
    return set(map(QuotaToClear, queues))


def scopes_awaited(state: PassState, request: Request, variants: Sequence[Variant]) -> set[Scope]:
    """For a job that waits only for a device group's scope: the other scopes that it will need with it."""
    able = [
        variant
        for variant in variants
        if not state.quota.exceeded(request, variant.usage) and state.fits_when_vacant(request, variant)
    ]
    scopes: set[Scope] = set(
        next(filter(None, (queues_with_max(state, request, variant) for variant in able)), ())
    )
    if able and all(len(variant.device_groups) > 1 for variant in able):
        scopes |= scopes_in(request, able[0].device_groups)
    return scopes


def scopes_of(reservation: ActiveReservation) -> set[Scope]:
    record = reservation.record
    return {record.queue} if record.queue else scopes_in(reservation.request, record.pools)


def scopes_taken(state: PassState, ignored: Set[int] = frozenset()) -> set[Scope]:
    """Those of all reservations but the ones of the `ignored` jobs."""
    rivals = (reservation for key, reservation in state.reservations.items() if key not in ignored)
    return set[Scope]().union(*map(scopes_of, rivals))


def could_reserve_in(request: Request, scopes: Iterable[Scope]) -> bool:
    """False if none of the scopes is of the request's queues or of its cluster."""
    return any(
        scope[0] == request.cluster if isinstance(scope, tuple) else scope in lineage(request.queue)
        for scope in scopes
    )


def scopes_in(request: Request, device_groups: Iterable[DeviceGroup]) -> set[Scope]:
    return {(request.cluster, device_group) for device_group in device_groups}


def queues_with_max(state: PassState, request: Request, variant: Variant) -> set[str]:
    return {bound.queue for bound in state.quota.bounds(request, variant.usage) if bound.kind == "queue_max"}
