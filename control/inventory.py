"""Nodes and devices: storing what a back end reports, and describing them with their use."""

from collections import Counter
from collections.abc import Iterable, Sequence

from django.db.models import F, Prefetch, QuerySet

import bus
from clusters.models import Cluster, ClusterState, Device, Node
from jobs.usage import device_holders, used_by
from muster.specs import replies
from muster.specs.quantities import WHOLE, as_numbers
from muster.submitters.protocol import NodeReport


def present_nodes() -> QuerySet[Node]:
    devices = Prefetch("devices", Device.objects.filter(present=True))
    nodes = Node.objects.filter(present=True, cluster__active=True).prefetch_related(devices)
    return nodes.order_by("cluster__position", "position")


def store_nodes(cluster: Cluster, reports: Sequence[NodeReport]) -> None:
    """What is no longer reported stays as a row, because past tasks refer to it."""
    Node.objects.filter(cluster=cluster).update(present=False)
    Device.objects.filter(node__cluster=cluster).update(present=False)
    nodes = Node.objects.bulk_create(
        [
            Node(
                cluster=cluster,
                name=report.name,
                position=position,
                capacity=dict(report.capacity),
                labels=dict(report.labels),
                up=report.up,
                note=report.note,
            )
            for position, report in enumerate(reports)
        ],
        update_conflicts=True,
        unique_fields=["cluster", "name"],
        update_fields=["position", "capacity", "labels", "up", "note", "present"],
    )
    Device.objects.bulk_create(
        [
            Device(node=node, position=position, **vars(device))
            for node, report in zip(nodes, reports, strict=True)
            for position, device in enumerate(report.devices)
        ],
        update_conflicts=True,
        unique_fields=["node", "kind", "address"],
        update_fields=["position", "model", "declared", "external_user", "present"],
    )
    replan(cluster)


def replan(cluster: Cluster) -> None:
    Cluster.objects.filter(pk=cluster.pk).update(revision=F("revision") + 1)
    bus.nudge(bus.Work.SCHEDULE)


def describe_nodes(nodes: Iterable[Node]) -> list[replies.Node]:
    used, holders = used_by("node_id"), device_holders()
    return [_describe_node(node, used[node.pk,], holders) for node in nodes]


def _describe_node(node: Node, used: Counter[str], holders: dict[int, int]) -> replies.Node:
    devices = node.devices.all()
    capacity = node.capacity | {kind: n * WHOLE for kind, n in Counter(d.kind for d in devices).items()}
    up = node.up and node.cluster.state == ClusterState.UP
    return replies.Node(
        name=node.name,
        cluster=node.cluster.name,
        state="up" if up else "down",
        note=node.note,
        labels=node.labels,
        capacity=as_numbers(capacity),
        used=as_numbers(dict.fromkeys(capacity, 0) | used),
        devices=[
            replies.Device(
                kind=device.kind,
                address=device.address,
                model=device.model,
                declared=device.declared,
                state="busy" if device.pk in holders else "external" if device.external_user else "free",
                job=holders.get(device.pk),
                user=device.external_user or None,
            )
            for device in devices
        ],
    )
