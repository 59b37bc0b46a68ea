"""Builds the blockers of a waiting job: the reasons, with numbers, why it cannot start now."""

from collections import Counter
from collections.abc import Iterator, Sequence, Set
from dataclasses import replace
from functools import cache, partial

from muster.scheduler.active_reservation import ActiveReservation
from muster.scheduler.held_guarantee import HeldGuarantee, not_held
from muster.scheduler.model.node_capacity import DeviceGroup
from muster.scheduler.model.snapshot import Job, Request
from muster.scheduler.pass_state import PassState
from muster.scheduler.placement.gangs import place
from muster.scheduler.placement.gpu_variants import Variant
from muster.scheduler.placement.node_sets import NodeSet
from muster.scheduler.policy.bookings import NONE_CLOSED
from muster.scheduler.policy.feasibility import (
    describe_breach,
    free_totals,
    model_names_suffix,
    most_tasks,
    room_has,
    ruled_out,
    too_few_nodes,
    total_for,
)
from muster.scheduler.policy.quota import Bound
from muster.scheduler.time_blockers import BookingBlockers, budget_blockers
from muster.specs.quantities import (
    GPU,
    WHOLE,
    Resources,
    as_number,
    devices_first,
    format_amount,
    format_figure,
    format_resources,
    is_device,
)
from muster.specs.replies import Blocker
from muster.specs.reply_text import name_jobs, the_nodes

MAX_DEVICES_NAMED = 4
MAX_REASONS_NAMED = 3


class BlockerFinder:
    """Finds blockers in the state that a pass ended with."""

    def __init__(self, state: PassState) -> None:
        self._state, self._empty_pool = state, state.empty_pool
        self._totals = cache(lambda cluster: free_totals(state.node_set(cluster).all_nodes))
        self._bookings = BookingBlockers(state)
        state.set_closed(NONE_CLOSED)
        state.set_ignored(frozenset())
        self._quota_with_reservations = state.quota.with_reservations_frozen()
        # Cached by shape, since job classes that differ only in queue or owner lack the same room.
        self._room_blockers: dict[str, list[Blocker]] = {}
        self._reserved_for = cache(partial(_reserved_for, now=state.now))
        self._fits_around: dict[tuple[str, frozenset[int]], bool] = {}

    def of(
        self, request: Request, job: Job, *, reserves: bool = False, for_class: bool = False
    ) -> list[Blocker]:
        """The job's blockers. If it `reserves`, its own reservation is not one.

        `for_class` leaves out what holds only for this job, and not for the others of its class.
        """
        state, job_id = self._state, job.id if reserves else None
        if job_id in state.claims:
            return [_room_being_freed(state.claims[job_id])]
        if problems := self._empty_pool.problems(request):
            return [Blocker(kind="never_fits", message=problem.message) for problem in problems]
        node_set, cluster = state.node_set(request.cluster), state.snapshot.clusters[request.cluster]
        variants = state.variants(request)
        state.set_closed(NONE_CLOSED)
        booked = self._bookings.of(request, job, reserves=reserves, is_stored=for_class or reserves)
        state.set_ignored(frozenset(state.reservations))
        # Report on the GPU model with which the job is nearest to starting.
        nearest = min(variants, key=lambda variant: self._distance(request, variant), default=None)
        usage = nearest.usage if nearest else request.ask
        blockers = budget_blockers(state, request, variants)
        blockers += [_short_of_quota(request, bound) for bound in self._short(request, usage)]
        breach = state.non_preemptible.breach(request, usage)
        if not breach and state.non_preemptible.guards_devices_from(request):
            breach = state.non_preemptible.unavoidable_breach(node_set, request, variants)
        if breach:
            short = as_number(breach.resource, breach.short)
            message = describe_breach(breach)
            blockers.append(
                Blocker(kind="guarantees", message=message, resource=breach.resource, short=short)
            )
        if cluster.outage or not (node_set.free or cluster.grows):
            why = (
                cluster.outage.rstrip(".")
                or f"it has no node that is up and not drained{_why_drained(node_set)}"
            )
            message = f"The cluster {request.cluster} cannot start jobs: {why}."
            return [Blocker(kind="cluster_down", message=message), *blockers]
        request = _on_permitted_models(request, variants, state)
        variants = state.variants(request)
        if (shape := request.room_key) not in self._room_blockers:
            fits = place(node_set, variants, request.within)
            self._room_blockers[shape] = [] if fits else self._lack_of_room(request, node_set)
        blockers += [*booked, *self._room_blockers[shape]]
        blockers += [
            self._reserved_for(reservation) for reservation in self._reservations_in_the_way(request, job_id)
        ]
        has_nodes = job_id in state.reservations and state.reservations[job_id].placement
        held = None if has_nodes else state.hold_over(request)
        left = not_held(held, request, Job(0) if for_class else job, variants)
        if held and len(left) < len(variants) and request.family not in held.families_ahead:
            blockers.append(_guarantee_held(held))
        # The snapshot may have listed fewer of the class's jobs than could start.
        return blockers or [Blocker(kind="behind", message="Waits its turn behind older jobs.")]

    def _lack_of_room(self, request: Request, node_set: NodeSet) -> list[Blocker]:
        if not request.nodes:
            return _lack_of_room(request, node_set, self._totals(request.cluster))
        free = {name: node_set.free[name] for name in request.nodes if name in node_set.free}
        named = NodeSet(node_set.cluster.open_to(request), free, node_set.all_nodes.scorer)
        unusable = list(_named_out_of_service(request, named))
        return [*_lack_of_room(request, named, free_totals(named.all_nodes)), *unusable] if free else unusable

    def _short(self, request: Request, usage: Resources) -> list[Bound]:
        return [bound for bound in self._state.quota.bounds(request, usage) if bound.need > bound.left]

    def _distance(self, request: Request, variant: Variant) -> tuple[bool, bool, int]:
        """Sort key: how far the variant is from starting."""
        if len(self._state.variants(request)) == 1:
            return False, False, 0
        short = self._short(request, variant.usage)
        fits = place(self._state.node_set(request.cluster), [variant], request.within)
        return any(bound.need > bound.limit for bound in short), not fits, len(short)

    def _reservations_in_the_way(self, request: Request, job_id: int | None) -> Iterator[ActiveReservation]:
        state = self._state
        variants = state.variants(request)
        device_groups = state.device_groups(request)
        bounds = (
            bound
            for variant in variants
            for bound in self._quota_with_reservations.exceeded(request, variant.usage)
        )
        limited = {bound.queue for bound in bounds if bound.reserved}
        others = {key: other for key, other in state.reservations.items() if key != job_id}
        on_its_nodes = {key for key, other in others.items() if _nodes_open_to(request, other)}
        in_the_way = {key for key in on_its_nodes if others[key].variant.device_groups & device_groups}
        in_the_way |= self._taking_its_cpu_or_memory(request, on_its_nodes - in_the_way)
        for key, reservation in others.items():
            if key in in_the_way or not limited.isdisjoint(reservation.queues):
                yield reservation
        claims = [
            reservation
            for reservation in state.claims.values()
            if reservation.request.cluster == request.cluster
            and not (request.nodes and reservation.nodes_in(request.cluster).isdisjoint(request.nodes))
        ]
        yield from [
            reservation for reservation in claims if reservation.variant.device_groups & device_groups
        ][:1]

    def _taking_its_cpu_or_memory(self, request: Request, reserving: Set[int]) -> frozenset[int]:
        """Those of these jobs that reserve a node with room for its tasks, unless it fits around them."""
        if not reserving or self._room_blockers[request.room_key]:
            return frozenset()
        state = self._state
        node_set, variants = state.node_set(request.cluster), state.variants(request)
        needs = {need for variant in variants for _, need in variant.roles}
        rivals = frozenset(
            key
            for key in reserving
            for node in _nodes_open_to(request, state.reservations[key])
            if node in node_set.free and any(map(node_set.free[node].fit, needs))
        )
        if rivals and (asked := (request.room_key, rivals)) not in self._fits_around:
            state.set_ignored(frozenset(state.reservations) - rivals)
            self._fits_around[asked] = place(node_set, variants, request.within) is not None
            state.set_ignored(frozenset(state.reservations))
        return frozenset() if not rivals or self._fits_around[request.room_key, rivals] else rivals


def _nodes_open_to(request: Request, reservation: ActiveReservation) -> Set[str]:
    nodes = reservation.nodes_in(request.cluster)
    return nodes & set(request.nodes) if request.nodes else nodes


def _on_permitted_models(request: Request, variants: Sequence[Variant], state: PassState) -> Request:
    """Narrows the request to the GPU models that have budget left, and that its quota could ever allow.

    Free GPUs of other models are of no use to it.
    """
    if len(variants) < 2:
        return request
    permitted = [
        variant
        for variant in variants
        if all(bound.need <= bound.limit for bound in state.quota.bounds(request, variant.usage))
        and not state.budgets.exhausted(request, variant.usage)
    ]
    if not 0 < len(permitted) < len(variants):
        return request
    models = sorted({model for variant in permitted for kind, model in variant.device_groups if kind == GPU})
    return replace(request, roles=[replace(role, gpu_models=models) for role in request.roles])


def _room_being_freed(claim: ActiveReservation) -> Blocker:
    jobs = sorted(claim.record.awaits)
    message = f"Its room is being freed: {name_jobs(jobs)} {'is' if len(jobs) == 1 else 'are'} stopping."
    return Blocker(kind="reservation", message=message if jobs else "Its room has been freed.", jobs=jobs)


def _reserved_for(reservation: ActiveReservation, now: float) -> Blocker:
    record, request = reservation.record, reservation.request
    what = f"Quota in {record.queue}" if record.queue else "Room"
    whose = f"job {reservation.job.id}, which needs {_main_need(request)} in {request.queue}"
    message = f"{what} is {'being freed' if record.claim else 'held'} for {whose}."
    if reservation.is_stalled(record.since, now):
        message += " That has no estimate, and gives way only to those who have had less."
    return Blocker(kind="reservation", message=message, queue=record.queue or None, jobs=[reservation.job.id])


def _main_need(request: Request) -> str:
    return format_resources({resource: request.ask[resource] for resource in devices_first(request.ask)[:1]})


def _guarantee_held(held: HeldGuarantee) -> Blocker:
    whose = f"job {held.job.id}, which needs {_main_need(held.request)}"
    message = f"The guarantee of {held.queue} is held for {whose}."
    return Blocker(kind="reservation", message=message, queue=held.queue, jobs=[held.job.id])


def _short_of_quota(request: Request, bound: Bound) -> Blocker:
    if bound.kind == "max_jobs":
        allowed = name_jobs((), bound.limit)
        message = f"The queue {bound.queue} allows {allowed} at once, and is running {bound.used}."
        return Blocker(kind=bound.kind, message=message, queue=bound.queue)
    left = f"{format_figure(bound.resource, bound.left)} of {format_figure(bound.resource, bound.limit)} left"
    has = f"{request.owner} has {left} in" if bound.kind == "user_max" else f"the quota has {left} in"
    return Blocker(
        kind=bound.kind,
        message=f"Needs {format_amount(bound.resource, bound.need)}, and {has} {bound.queue}.",
        queue=bound.queue,
        resource=bound.resource,
        short=as_number(bound.resource, bound.used + bound.need - bound.limit),
    )


def _lack_of_room(request: Request, node_set: NodeSet, totals: Counter[str | DeviceGroup]) -> list[Blocker]:
    lacking = list(_short_of_capacity(request, node_set, totals)) or [_scattered(request, node_set)]
    # Name only causes that concern a lacking resource: a busy GPU does not explain a lack of memory.
    kinds = [blocker.resource for blocker in lacking if blocker.resource] or list(request.ask)
    doubts = [blocker for blocker in node_set.cluster.why_in_doubt if blocker.resource in kinds]
    blockers = [*doubts[:MAX_DEVICES_NAMED], *_devices_used_outside(request, node_set, kinds), *lacking]
    blockers += [*_faulty_devices(node_set, kinds), *_cpu_or_memory_used_outside(request, node_set, kinds)]
    if node_set.cluster.grows:
        message = f"The cluster {request.cluster} grows, so it may add a node that has the room."
        blockers.append(Blocker(kind="provisioning", message=message))
    return blockers


def _named_out_of_service(request: Request, named: NodeSet) -> Iterator[Blocker]:
    for name in [name for name in request.nodes if name not in named.free][:MAX_REASONS_NAMED]:
        if not (node := named.cluster.by_name.get(name)):
            state = "no longer in the cluster"
        else:
            state = "down" if node.is_down else "drained"
            state += f" ({node.drain_reason.rstrip('.')})" if node.drain_reason else ""
        yield Blocker(kind="node_down", message=f"It asks for the node {name}, which is {state}.")


def _devices_used_outside(request: Request, node_set: NodeSet, kinds: Sequence[str]) -> Iterator[Blocker]:
    shared = [node for node in node_set.cluster.nodes_with_unusable_devices if node.in_service]
    for kind in kinds:
        taken = [
            (node, device)
            for node in shared
            for device, free in zip(node.devices, node_set.free[node.name].devices, strict=True)
            if device.kind == kind and device.external_user and free == 0
        ]
        if taken:
            named = [
                f"{device.address} on {node.name} by {device.external_user}"
                for node, device in taken[:MAX_DEVICES_NAMED]
            ]
            more = ", ..." if len(taken) > MAX_DEVICES_NAMED else ""
            yield Blocker(
                kind="external",
                message=f"Needs {format_amount(kind, request.ask[kind])}, and {len(taken)} "
                f"{'is' if len(taken) == 1 else 'are'} in use outside Muster ({', '.join(named)}{more}).",
                resource=kind,
            )


def _cpu_or_memory_used_outside(
    request: Request, node_set: NodeSet, kinds: Sequence[str]
) -> Iterator[Blocker]:
    for resource in (kind for kind in kinds if not is_device(kind)):
        if amount := node_set.cluster.used_outside[resource]:
            room = the_nodes(request.nodes) if request.nodes else "the cluster"
            message = f"Work outside Muster takes {format_amount(resource, amount)} of {room}."
            yield Blocker(kind="external", message=message, resource=resource)


def _faulty_devices(node_set: NodeSet, kinds: Sequence[str]) -> Iterator[Blocker]:
    nodes = (node for node in node_set.cluster.nodes_with_unusable_devices if node.in_service)
    counts = Counter(
        device.kind for node in nodes for device in node.devices if device.fault and device.kind in kinds
    )
    for kind, count in counts.items():
        are = "is" if count == 1 else "are"
        message = f"{format_amount(kind, count * WHOLE)} {are} out of use after a fatal error."
        yield Blocker(kind="device_fault", message=message, resource=kind)


def _short_of_capacity(
    request: Request, node_set: NodeSet, totals: Counter[str | DeviceGroup]
) -> Iterator[Blocker]:
    for resource in devices_first(request.ask):
        free = total_for(request, resource, node_set, totals)
        if (need := request.ask[resource]) > free:
            has = f"{format_figure(resource, free)}{model_names_suffix(request, resource)} free"
            yield Blocker(
                kind="capacity",
                message=f"Needs {format_amount(resource, need)}, "
                f"and {room_has(request)} {has}{_out_of_service(node_set)}.",
                resource=resource,
                short=as_number(resource, need - free),
            )


def _out_of_service(node_set: NodeSet) -> str:
    count = len(node_set.cluster.nodes) - len(node_set.free)
    return (
        f", with {count:,} node{'' if count == 1 else 's'} drained or down{_why_drained(node_set)}"
        if count
        else ""
    )


def _why_drained(node_set: NodeSet) -> str:
    reasons = [reason.rstrip(".") for reason in node_set.cluster.drain_reasons[:MAX_REASONS_NAMED]]
    return f" ({'; '.join(reasons)})" if reasons else ""


def _scattered(request: Request, node_set: NodeSet) -> Blocker:
    """The blocker for when the free totals are enough, but the tasks do not fit on the nodes."""
    if lack := too_few_nodes(request, node_set, request.within):
        need_nodes, able, barred = lack
        message = f"Its {need_nodes}, and {able:,} {'has' if able == 1 else 'have'} room for one"
        return Blocker(kind="fragmentation", message=f"{message}{_out_of_service(node_set)}.{barred}")
    where = f" in one {request.within}" if request.within else ""
    enough = f"Enough is free {f'on {the_nodes(request.nodes)}' if request.nodes else 'in all'}"
    message = f"{enough}, but not on nodes{where} that could hold every role together"
    barred = ""
    for role in request.roles:
        if (fit := most_tasks(role, node_set, request.within)) < role.replicas:
            barred = ruled_out(role, node_set.cluster)
            message = (
                f"{enough}, but {'' if barred else 'it is scattered: '}only {fit} "
                f"of {role.replicas} {role.name} tasks ({format_resources(role.size)} each) would fit{where}"
            )
            break
    return Blocker(kind="fragmentation", message=f"{message}{_out_of_service(node_set)}.{barred}")
