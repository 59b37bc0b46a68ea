"""Reserves for a job that cannot start yet: first its quota, then the nodes that are ready soonest.

Only one job at a time reserves in a scope, so that two gangs never each reserve half of what both need.
"""

import heapq
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import replace
from itertools import groupby
from math import inf
from operator import attrgetter

from muster.scheduler.active_reservation import ActiveReservation, Candidate
from muster.scheduler.model.free_capacity import with_shares
from muster.scheduler.model.node_capacity import NO_DEVICES
from muster.scheduler.model.snapshot import Job, Request, Reservation, Running, WaitingClass
from muster.scheduler.pass_state import PassState
from muster.scheduler.placement.gangs import Placement, place, place_on
from muster.scheduler.placement.gpu_variants import Variant
from muster.scheduler.placement.node_sets import NodeSet
from muster.scheduler.policy.occupancy import first_accepted
from muster.scheduler.policy.quota import Bound, UsageTotals
from muster.scheduler.steps.around_bookings import reserve_in_a_gap
from muster.scheduler.steps.scopes import QuotaToClear, Scope, queues_with_max, scopes_in, scopes_taken
from muster.scheduler.steps.victim_search import FreedPlacement, VictimSearch
from muster.specs.quantities import CPU, GPU, MEMORY, WHOLE, Resources
from muster.specs.queue_paths import lineage

# In choosing jobs to wait for, one with a time limit costs almost nothing beside one without.
_COST_OF_A_LIMITED_JOB = 1e-6


def reserve_nodes(
    state: PassState,
    waiting: WaitingClass,
    job: Job,
    freed: FreedPlacement,
    ready_at: float | None,
    *,
    claim: bool = False,
) -> ActiveReservation:
    """Builds the reservation or claim for a placement that is free once `freed.leaving` have left."""
    cluster, placement = waiting.request.cluster, freed.placement
    free_now, variant = state.node_set(cluster).free, placement.variant
    # If it is known when the busy devices come free, reserve those, and leave the free ones to other jobs.
    sign = 1 if ready_at is not None and not claim else -1
    preferences = {node: tuple(sign * free for free in free_now[node].devices) for node in placement.nodes}
    free_then = state.free_without(cluster, _neighbours(freed.leaving, cluster, placement))
    placement = place_on(free_then, variant, placement.nodes_by_role, preferences) or placement
    record = Reservation(
        since=job.reservation.since if job.reservation else state.now,
        nodes=placement.nodes_by_role,
        pools=variant.device_groups,
        claim=claim,
        awaits=frozenset(running.job.id for running in freed.leaving),
        ready_at=ready_at,
        held=_count_placeholders_with_room(state, waiting, job, placement),
    )
    if claim:
        return ActiveReservation(waiting, job, variant, record, placement)
    unlimited = (running for running in freed.leaving if ready_at is None and running.job.span == inf)
    oldest = min(unlimited, key=attrgetter("placed_at"), default=None)
    unused = _unused(state, waiting.request, placement)
    return ActiveReservation(waiting, job, variant, record, placement, unused, oldest)


def _unused(state: PassState, request: Request, placement: Placement) -> Resources:
    """The part of the placement that is free now.

    Only scarce resources count, since idle CPUs beside a busy GPU are no loss.
    """
    node_set, unused = state.node_set(request.cluster), Counter[str]()
    for node, left in with_shares(node_set.free, placement.shares, -1).items():
        free = node_set.free[node]
        amounts = [(CPU, free.cpu, left.cpu), (MEMORY, free.memory, left.memory)]
        kinds = (device.kind for device in node_set.cluster.by_name[node].devices)
        for resource, before, after in [*amounts, *zip(kinds, free.devices, left.devices, strict=True)]:
            unused[resource] += max(before, 0) - max(after, 0)
    return {resource: unused[resource] for resource in request.scarce if unused[resource]}


def _count_placeholders_with_room(
    state: PassState, waiting: WaitingClass, job: Job, placement: Placement
) -> int:
    """How many of the job's tasks already have their room. Room lent to backfilled jobs counts."""
    free, with_room = state.free_without(waiting.request.cluster, state.backfilled_into(job)), 0
    left = {node: free[node] for node in placement.nodes}
    for role, need in placement.variant.roles:
        for node in placement.nodes_by_role[role.name]:
            if placed := place_on(
                left, replace(placement.variant, roles=[(role, need)]), {role.name: [node]}, {}
            ):
                left[node], with_room = left[node].plus(placed.shares[0], -1), with_room + 1
    return with_room


def find_reservation(
    state: PassState, waiting: WaitingClass, job: Job, variants: Sequence[Variant], awaited_scopes: Set[Scope]
) -> tuple[ActiveReservation, frozenset[int]] | None:
    """A new reservation, and the ids of the reserving jobs whose scope or room it may have taken."""
    for beaten, offered in state.variants_by_outranked(waiting.request, job, variants).items():
        outranked = frozenset(
            key
            for key in beaten
            if _would_keep(state, Candidate(waiting.request, job, offered[0]), state.reservations[key])
        )
        for stalled in dict.fromkeys(
            [frozenset[int](), state.stalled_yielding_to(waiting.request) - outranked]
        ):
            state.set_ignored(ignored := outranked | stalled)
            reservation = Reserver(state, waiting, job, ignored, awaited_scopes).reserve(offered)
            # Taking over a stalled reservation gains nothing if the new one waits for the same job.
            if reservation and all(
                reservation.oldest_unlimited is not state.reservations[key].oldest_unlimited
                for key in stalled
            ):
                return reservation, ignored
    return None


def _would_keep(state: PassState, candidate: Candidate, reservation: ActiveReservation) -> bool:
    """False if the candidate would lose the reservation to a rival that the present job would not lose to.

    Inside one queue it then does not take it over, or the reservation would pass round in a circle.
    """
    same_queue = candidate.request.queue == reservation.request.queue
    return not (same_queue and state.is_challenged(candidate, unlike=reservation.candidate))


class Reserver:
    """Makes one job's reservation. The caller must first ignore the reservations in `outranks`."""

    def __init__(
        self,
        state: PassState,
        waiting: WaitingClass,
        job: Job,
        outranks: Set[int] = frozenset(),
        awaited_scopes: Set[Scope] = frozenset(),
    ) -> None:
        self._state, self._waiting, self._job, self._request = state, waiting, job, waiting.request
        self._taken_scopes = scopes_taken(state, outranks).union(awaited_scopes)

    def reserve(self, variants: Sequence[Variant], *, quota_only: bool = False) -> ActiveReservation | None:
        """Reserves nodes if the job is within quota and their scopes are free, or else tries quota."""
        state, request, earlier = self._state, self._request, self._job.reservation
        state.close_to(request, self._job)
        lent = UsageTotals(state.backfilled_into(self._job))
        shortages = {variant: state.quota.exceeded(request, variant.usage, lent) for variant in variants}
        may_add = [variant for variant in variants if not self._is_held_back(variant)]
        in_quota = [variant for variant in may_add if not shortages[variant]]
        in_free_scope = [
            variant
            for variant in in_quota
            if self._taken_scopes.isdisjoint(scopes_in(request, variant.device_groups))
        ]
        may_reserve_nodes = in_free_scope and not quota_only
        if may_reserve_nodes and (
            found := reserve_in_a_gap(state, request, self._job, in_free_scope, self._on_nodes)
        ):
            return found
        in_free_scope = list(filter(self._has_nodes, in_free_scope))
        for variant in in_free_scope or in_quota or variants:
            # A job that waits for user_max or max_jobs reserves nothing, so it blocks no other job.
            if any(bound.kind != "queue_max" for bound in shortages[variant]):
                continue
            wanted = [bound.queue for bound in shortages[variant][:1] if variant in may_add]
            # The job keeps quota that it has reserved while it waits for the next queue up, or for nodes.
            kept = (
                [earlier.queue]
                if earlier and earlier.queue in queues_with_max(state, request, variant)
                else []
            )
            free = [path for path in sorted({*wanted, *kept}, key=len) if path not in self._taken_scopes]
            for queue in free if free and self._has_nodes(variant) else ():
                if found := self._reserve_quota(variant, queue, lent, due=quota_only and bool(in_free_scope)):
                    return found
        return None

    def _is_held_back(self, variant: Variant) -> bool:
        """Whether a job ahead waits for a max to clear, against which this job has reserved nothing yet."""
        earlier = self._job.reservation
        return any(
            QuotaToClear(path) in self._taken_scopes and not (earlier and earlier.queue in lineage(path))
            for path in queues_with_max(self._state, self._request, variant)
        )

    def _has_nodes(self, variant: Variant) -> bool:
        """False if it needs room that is drained, booked or used outside Muster. It reserves nothing."""
        return self._state.fits_when_vacant(self._request, variant)

    def _gone_by(self, running: Running) -> float:
        """When the job will have left.

        A backfilled `anytime` job counts as gone now, since it can be stopped.
        """
        now = self._state.now
        if (
            running.stop_at is None
            and running.request.preemption == "anytime"
            and self._job.id in running.hosts
        ):
            # Counting its grace would let other jobs backfill for that much longer, again and again.
            return now
        return running.gone_by(now)

    def _departures(self) -> Iterator[tuple[float, list[Running]]]:
        """Each time at which running jobs will have left, with those jobs. The first is now, with none."""
        yield self._state.now, []
        ends: Iterable[tuple[float, int]] = self._state.ends()
        if hosted := self._state.backfilled_into(self._job):
            own = {running.job.id: self._gone_by(running) for running in hosted}
            known = sorted((end, key) for key, end in own.items() if end < inf)
            ends = heapq.merge((pair for pair in ends if pair[1] not in own), known)
        for end, group in groupby(ends, key=lambda pair: pair[0]):
            yield end, [self._state.running[key] for _, key in group]

    def _reserve_quota(
        self, variant: Variant, queue: str, lent: UsageTotals, *, due: bool
    ) -> ActiveReservation | None:
        """Reserves quota from the job's leaf up to `queue`, and estimates when it is all free.

        If `due`, the quota is not lent, because the job may start or get nodes later in this pass.
        """
        state, request = self._state, self._request
        below = lineage(request.queue)[: lineage(request.queue).index(queue) + 1]

        def short(gone: UsageTotals) -> list[Bound]:
            return [
                bound for bound in state.quota.exceeded(request, variant.usage, gone) if bound.queue in below
            ]

        if short(
            UsageTotals(running for running in state.running.values() if not running.is_stuck(state.now))
        ):
            return None
        ready_at, gone, oldest = state.now if due else None, UsageTotals(), None
        # Quota that is all free is not charged. The job then waits for its turn, which that would put off.
        free_part = min(
            (max(bound.left - bound.reserved, 0) / bound.need for bound in short(gone)), default=0
        )
        for end, jobs in self._departures() if short(gone) and not due else ():
            for running in jobs:
                gone.add(running.request, running.usage)
            if not short(gone):
                ready_at = end
                break
        if ready_at is None:
            unlimited = (running for running in state.running.values() if self._gone_by(running) == inf)
            for running in sorted(unlimited, key=attrgetter("placed_at"), reverse=True):
                if not short(gone):
                    break
                gone.add(running.request, running.usage)
                oldest = running
        tasks = request.task_count
        parts = (tasks * max(bound.left - bound.reserved, 0) // bound.need for bound in short(lent))
        since = self._job.reservation.since if self._job.reservation else state.now
        record = Reservation(since=since, queue=queue, ready_at=ready_at, held=min(parts, default=tasks))
        unused = {resource: int(request.ask[resource] * free_part) for resource in request.scarce}
        return ActiveReservation(self._waiting, self._job, variant, record, None, unused, oldest)

    def _on_nodes(self, variants: Sequence[Variant]) -> ActiveReservation | None:
        state, request = self._state, self._request
        node_set = state.node_set(request.cluster)
        # Keep a job without devices off GPU nodes if possible: reserving their CPUs would leave GPUs idle.
        if NO_DEVICES in variants[0].device_groups and state.fits_when_vacant(
            request, variants[0], without_devices=True
        ):
            node_set = node_set.without_devices()

        def search(part: NodeSet, offered: Sequence[Variant]) -> ActiveReservation | None:
            return self._on_timeline(part, offered) or self._without_estimate(part, offered)

        def accept(reservation: ActiveReservation) -> bool:
            return reservation.placement is not None and state.permits(request, reservation.placement)

        return first_accepted(search, accept, node_set, variants, state.narrower_node_sets(node_set, request))

    def _on_timeline(self, node_set: NodeSet, variants: Sequence[Variant]) -> ActiveReservation | None:
        """Reserves at the earliest time that the gang fits, as jobs leave in order of their time limits."""
        state, request = self._state, self._request
        free, left = dict(node_set.free), list[Running]()
        needs = {need for variant in variants for _, need in variant.roles}
        zone_of = {node: at for at, zone in enumerate(node_set.zones(request.within)) for node in zone.free}
        # Counting is far cheaper than placing, and rules out most moments.
        fits = {
            need: Counter(dict(enumerate(zone.fit(need) for zone in node_set.zones(request.within))))
            for need in needs
        }
        touched = set(zone_of.values())
        # Only these nodes can have room for a task: those that have it now, and those that a job leaves.
        hopeful = {node for need in needs for node in node_set.all_nodes.nodes_for(need)}
        for end, jobs in self._departures():
            left += jobs
            shares = (
                share
                for running in jobs
                if running.request.cluster == request.cluster
                for share in running.shares
            )
            for node, capacity in with_shares(free, shares, 1).items():
                if node in zone_of:
                    touched.add(zone_of[node])
                    for need in needs:
                        fits[need][zone_of[node]] += capacity.fit(need) - free[node].fit(need)
                free[node] = capacity
                hopeful.add(node)
            roomy = [
                variant
                for variant in variants
                if any(all(fits[need][at] >= role.replicas for role, need in variant.roles) for at in touched)
            ]
            if not roomy:
                touched.clear()
                continue
            gone = UsageTotals(left)
            allowed = [variant for variant in roomy if not state.quota.exceeded(request, variant.usage, gone)]
            useful = {
                node: capacity
                for node, capacity in free.items()
                if node in hopeful and any(map(capacity.fit, needs))
            }
            if placement := allowed and place(node_set.with_free(useful), allowed, request.within):
                reservation = reserve_nodes(
                    state, self._waiting, self._job, FreedPlacement(left, placement), end
                )
                return _awaiting_only_neighbours(reservation, left)
        return None

    def _without_estimate(self, node_set: NodeSet, variants: Sequence[Variant]) -> ActiveReservation | None:
        """Reserves where the gang waits for the fewest jobs without a time limit, weighted by GPUs.

        It moves to other nodes only to wait for fewer still, so that the wait is sure to end.
        """
        state, earlier = self._state, self._job.reservation
        others = (running for key, running in state.running.items() if key not in state.closed_room.inside)
        can_leave = [running for running in others if not running.is_stuck(state.now)]
        unlimited = {
            running.job.id: 1 + running.usage.get(GPU, 0) / WHOLE
            for running in can_leave
            if self._gone_by(running) == inf
        }
        costs = dict.fromkeys((running.job.id for running in can_leave), _COST_OF_A_LIMITED_JOB) | unlimited
        choices = [costs]
        if earlier and earlier.nodes:
            choices.insert(
                0, {key: cost for key, cost in costs.items() if key not in unlimited or key in earlier.awaits}
            )
        found = (
            VictimSearch(state, self._request, job_costs, node_set=node_set).cheapest(variants, spare=False)
            for job_costs in choices
        )
        freed = min(
            filter(None, found),
            key=lambda option: sum(unlimited.get(job.job.id, 0) for job in option.leaving),
            default=None,
        ) or self._on_vacant_nodes(node_set, variants, can_leave)
        if not freed:
            return None
        ready_at = max(map(self._gone_by, freed.leaving), default=state.now)
        return reserve_nodes(state, self._waiting, self._job, freed, ready_at if ready_at < inf else None)

    def _on_vacant_nodes(
        self, node_set: NodeSet, variants: Sequence[Variant], can_leave: Sequence[Running]
    ) -> FreedPlacement | None:
        """Places the gang as if all jobs had left.

        This is for mixed roles that fit too tightly for the greedy search.
        """
        request, vacant = self._request, self._state.free_without(self._request.cluster, can_leave)
        node_set = node_set.with_free({node: vacant[node] for node in node_set.free})
        if not (placement := place(node_set, variants, request.within)):
            return None
        return FreedPlacement(_neighbours(can_leave, request.cluster, placement), placement)


def _neighbours(jobs: Iterable[Running], cluster: str, placement: Placement) -> list[Running]:
    """The jobs that have a task on one of the placement's nodes."""
    nodes, node_of = placement.nodes, attrgetter("node")
    return [
        job
        for job in jobs
        if job.request.cluster == cluster and not nodes.isdisjoint(map(node_of, job.shares))
    ]


def _awaiting_only_neighbours(reservation: ActiveReservation, left: Iterable[Running]) -> ActiveReservation:
    assert reservation.placement is not None
    awaits = frozenset(
        job.job.id for job in _neighbours(left, reservation.request.cluster, reservation.placement)
    )
    return replace(reservation, record=replace(reservation.record, awaits=awaits))
