"""Why a request cannot start, now or ever, with the numbers."""

from collections.abc import Iterator, Sequence

from muster.scheduler.placement import arrange, room_for
from muster.scheduler.quota import Bound, QuotaBook
from muster.scheduler.rooms import Room, rooms_when_empty, total_free
from muster.scheduler.snapshot import Cluster, Request, Snapshot
from muster.specs.errors import Problem
from muster.specs.quantities import as_number, devices_first, format_amount, format_figure, format_resources
from muster.specs.replies import Blocker

MAX_DEVICES_NAMED = 4


def never_fits(snapshot: Snapshot, request: Request) -> list[Problem]:
    """Why the gang could not start even with nothing else running. Empty if it could."""
    over_quota = QuotaBook(snapshot.queues, ()).exceeded(request)
    problems = [Problem("queue", _over_limit(bound)) for bound in over_quota]
    # A cluster that has not reported its nodes yet gets the benefit of the doubt.
    if (rooms := rooms_when_empty(snapshot.clusters[request.cluster])) and not arrange(request, rooms):
        problems.append(_too_big(request, rooms))
    return problems


def _over_limit(bound: Bound) -> str:
    if bound.kind == "max_jobs":
        return f"The queue {bound.queue} runs no jobs: its max_jobs is 0."
    whom = " for each user" if bound.kind == "user_max" else ""
    return (
        f"The job needs {format_amount(bound.resource, bound.need)}, but the queue {bound.queue} "
        f"allows at most {format_figure(bound.resource, bound.limit)}{whom}."
    )


def _too_big(request: Request, rooms: Sequence[Room]) -> Problem:
    cluster = f"the cluster {request.cluster}"
    for role in request.roles:
        for resource in devices_first(role.size):
            largest = max(room.free.get(resource, 0) for room in rooms)
            if role.size[resource] > largest:
                has = f"more than {format_figure(resource, largest)}" if largest else "any"
                return Problem(
                    f"roles.{role.name}.resources.{resource}",
                    f"Each {role.name} task needs {format_amount(resource, role.size[resource])} "
                    f"on one node, but no node of {cluster} has {has}.",
                )
    for resource in devices_first(request.ask):
        if (need := request.ask[resource]) > (total := total_free(rooms, resource)):
            return Problem(
                "roles",
                f"The job needs {format_amount(resource, need)} at once, "
                f"but {cluster} has {format_figure(resource, total)} in all.",
            )
    for role in request.roles:
        if (fit := room_for(role, rooms)) < role.replicas:
            return Problem(
                f"roles.{role.name}",
                f"The nodes of {cluster} can hold only {fit} of the {role.replicas} {role.name} tasks "
                f"({format_resources(role.size)} each).",
            )
    return Problem(
        "roles",
        f"Each role fits {cluster} alone, but no way was found to place them together "
        f"({format_resources(request.ask)} on {len(rooms)} nodes).",
    )


def what_blocks(
    snapshot: Snapshot, request: Request, quota: QuotaBook, rooms: Sequence[Room]
) -> list[Blocker]:
    if problems := never_fits(snapshot, request):
        return [Blocker(kind="never_fits", message=problem.message) for problem in problems]
    blockers = [_short_of_quota(request, bound) for bound in quota.exceeded(request)]
    cluster = snapshot.clusters[request.cluster]
    if cluster.outage or not rooms:
        why = cluster.outage.rstrip(".") or "it has no node that is up"
        message = f"The cluster {request.cluster} cannot start jobs: {why}."
        return [Blocker(kind="cluster_down", message=message), *blockers]
    if not arrange(request, rooms):
        lacking = list(_short_of_capacity(request, rooms)) or [_scattered(request, rooms)]
        # Someone on a GPU is no reason for a job that lacks only memory.
        kinds = [blocker.resource for blocker in lacking if blocker.resource] or list(request.ask)
        blockers += [*_used_outside(request, cluster, kinds), *lacking]
    # The snapshot may have listed fewer of the class's jobs than could start.
    return blockers or [Blocker(kind="behind", message="Waits its turn behind older jobs.")]


def _short_of_quota(request: Request, bound: Bound) -> Blocker:
    if bound.kind == "max_jobs":
        message = (
            f"The queue {bound.queue} is running {bound.used} of the {bound.limit} jobs it allows at once."
        )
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


def _used_outside(request: Request, cluster: Cluster, kinds: Sequence[str]) -> Iterator[Blocker]:
    for kind in kinds:
        taken = [
            (node, device)
            for node in cluster.nodes
            for device in node.devices
            if node.up and device.kind == kind and device.external_user and not device.allocated
        ]
        if taken:
            named = [
                f"{d.address} on {node.name} by {d.external_user}" for node, d in taken[:MAX_DEVICES_NAMED]
            ]
            more = ", ..." if len(taken) > MAX_DEVICES_NAMED else ""
            yield Blocker(
                kind="external",
                message=f"Needs {format_amount(kind, request.ask[kind])}, and {len(taken)} "
                f"{'is' if len(taken) == 1 else 'are'} in use outside Muster ({', '.join(named)}{more}).",
                resource=kind,
            )


def _short_of_capacity(request: Request, rooms: Sequence[Room]) -> Iterator[Blocker]:
    for resource in devices_first(request.ask):
        if (need := request.ask[resource]) > (free := total_free(rooms, resource)):
            yield Blocker(
                kind="capacity",
                message=f"Needs {format_amount(resource, need)}, "
                f"and the cluster {request.cluster} has {format_figure(resource, free)} free.",
                resource=resource,
                short=as_number(resource, need - free),
            )


def _scattered(request: Request, rooms: Sequence[Room]) -> Blocker:
    message = "Enough is free in all, but not on nodes that could hold every role together."
    for role in request.roles:
        if (fit := room_for(role, rooms)) < role.replicas:
            message = (
                f"Enough is free in all, but it is scattered: only {fit} of {role.replicas} "
                f"{role.name} tasks ({format_resources(role.size)} each) would fit."
            )
            break
    return Blocker(kind="fragmentation", message=message)
