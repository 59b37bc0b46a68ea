"""Moves tasks' allocations to the nodes that the back end chose, for back ends that pick nodes themselves."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from django.db import transaction
from django.db.models import QuerySet

import bus
from clusters.models import Cluster, Device, Node
from control.leases import HeldLease
from control.pool.nodes import replan
from jobs.accounting.allocations import live_allocations
from jobs.models import Allocation, Task
from muster.specs.job import task_name
from muster.specs.quantities import is_device
from muster.submitters.protocol import DeviceReport, NodeReport, Observation


def with_external_devices(cluster: Cluster, reports: Sequence[NodeReport]) -> Sequence[NodeReport]:
    """Mark unallocated devices as those in use outside Muster, since the back end only counts each model."""
    if not any(device.external_user for report in reports for device in report.devices):
        return reports
    allocations = live_allocations().filter(node__cluster=cluster).exclude(device=None)
    allocated = set(allocations.values_list("node__name", "resource", "device__address"))

    def devices(report: NodeReport) -> list[DeviceReport]:
        users = defaultdict(list)
        for device in filter(lambda device: device.external_user, report.devices):
            users[device.kind, device.model].append(device.external_user)
        marked: list[DeviceReport] = []
        for device in reversed(report.devices):
            left = users[device.kind, device.model]
            is_external = left and (report.name, device.kind, device.address) not in allocated
            marked.insert(0, replace(device, external_user=left.pop() if is_external else ""))
        return marked

    return [replace(report, devices=devices(report)) for report in reports]


@dataclass
class _FreeCapacity:
    node: Node
    amounts: Counter[str]
    devices: list[Device]

    def take(self, allocations: Sequence[Allocation]) -> bool:
        """If the allocations fit on this node, move them here without saving them."""
        kinds = Counter(allocation.resource for allocation in allocations if allocation.device_id)
        amounts = Counter(
            {allocation.resource: allocation.amount for allocation in allocations if not allocation.device_id}
        )
        if not (amounts <= self.amounts and kinds <= Counter(device.kind for device in self.devices)):
            return False
        self.amounts -= amounts
        for allocation in allocations:
            allocation.node = self.node
            if is_device(allocation.resource):
                device = next(free for free in self.devices if free.kind == allocation.resource)
                self.devices.remove(device)
                allocation.device = device
        return True


def move_to_reported_nodes(cluster: Cluster, listing: Mapping[str, Observation], lease: HeldLease) -> None:
    """Move tasks to the nodes that the listing shows. Tasks without a node yet make way.

    A task that still finds no room is left for a later round.
    """
    if not any(_tasks_to_move(cluster, listing).values()):
        return
    with transaction.atomic():
        lease.renew()
        wanted = _tasks_to_move(cluster, listing)
        while any(wanted.values()) and (task_without_room := _move(cluster, wanted)):
            del wanted[task_without_room]


def _move(cluster: Cluster, wanted: Mapping[int, str]) -> int | None:
    """Move all of the tasks, or none. Returns the id of a task that has no room, if any."""
    allocations = defaultdict(list)
    for allocation in live_allocations().filter(task__in=wanted):
        allocations[allocation.task_id].append(allocation)
    rooms = _free_capacity(cluster, without=list(wanted))
    tasks = Task.objects.filter(pk__in=wanted).select_related("node", "attempt")
    for task in sorted(tasks, key=lambda task: not wanted[task.pk]):
        choices = [wanted[task.pk]] if wanted[task.pk] else [task.node.name, *rooms]
        fitting = (
            rooms[name] for name in choices if name in rooms and rooms[name].take(allocations[task.pk])
        )
        if not (room := next(fitting, None)):
            return task.pk
        task.node, task.devices = room.node, _addresses(allocations[task.pk])
    # Delete all before inserting any, or a swap would allocate a device twice in between.
    live_allocations().filter(task__in=wanted).delete()
    Allocation.objects.bulk_create(allocation for of_task in allocations.values() for allocation in of_task)
    Task.objects.bulk_update(tasks, ["node", "devices"], batch_size=100)
    replan(cluster, {task.node_id for task in tasks})
    bus.broadcast(*{bus.job_topic(task.attempt.job_id) for task in tasks})
    return None


def _allocated_tasks(cluster: Cluster) -> QuerySet[Task]:
    return Task.objects.filter(
        attempt__cleaned=False,
        attempt__finished_at=None,
        node__cluster=cluster,
        gone=False,
        written_off=False,
    )


def _tasks_to_move(cluster: Cluster, listing: Mapping[str, Observation]) -> dict[int, str]:
    """By the task's id: the node that it has to move to, or "" if the back end has not picked one."""
    known = set(Node.objects.filter(cluster=cluster, present=True).values_list("name", flat=True))
    rows = _allocated_tasks(cluster).values_list(
        "pk", "attempt__key", "role", "index", "node__name", "started_at"
    )
    wanted = {}
    for task_id, key, role, index, node, started_at in rows:
        report = listing.get(key, {}).get(task_name(role, index))
        if not (report and report.node) and not started_at:
            wanted[task_id] = ""
        elif report and report.node != node and report.node in known:
            wanted[task_id] = report.node
    return wanted


def _free_capacity(cluster: Cluster, without: Sequence[int]) -> dict[str, _FreeCapacity]:
    nodes = Node.objects.filter(cluster=cluster, present=True).order_by("position")
    rooms = {node.pk: _FreeCapacity(node, Counter(node.capacity), []) for node in nodes}
    others = live_allocations().filter(node__in=nodes).exclude(task__in=without)
    for node_id, resource, amount in others.filter(device=None).values_list("node", "resource", "amount"):
        rooms[node_id].amounts[resource] -= amount
    free = Device.objects.filter(node__in=nodes, present=True)
    # A task's own device may have been marked as external for a moment, so marked ones are used, but last.
    for device in free.exclude(pk__in=others.exclude(device=None).values("device")).order_by(
        "external_user", "position"
    ):
        rooms[device.node_id].devices.append(device)
    return {room.node.name: room for room in rooms.values()}


def _addresses(allocations: Sequence[Allocation]) -> dict[str, list[str]]:
    addresses = defaultdict(list)
    for allocation in allocations:
        if allocation.device:
            addresses[allocation.resource].append(allocation.device.address)
    return dict(addresses)
