"""The free room on each node, as it shrinks during one plan."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Self

from muster.scheduler.snapshot import Cluster, Device, Node
from muster.specs.quantities import WHOLE, Resources, is_device


@dataclass(eq=False)
class Room:
    node: str
    free: dict[str, int]
    addresses: dict[str, list[str]]

    @classmethod
    def on(cls, node: Node, used: Resources, usable: Callable[[Device], bool]) -> Self:
        free = {name: max(amount - used.get(name, 0), 0) for name, amount in node.capacity.items()}
        addresses: dict[str, list[str]] = {}
        for device in filter(usable, node.devices):
            addresses.setdefault(device.kind, []).append(device.address)
        return cls(
            node.name, free | {kind: len(found) * WHOLE for kind, found in addresses.items()}, addresses
        )

    def take(self, size: Resources) -> dict[str, list[str]]:
        """Use up one task's room, and return the addresses of its devices."""
        taken = {}
        for resource, amount in size.items():
            self.free[resource] -= amount
            if is_device(resource):
                pool, count = self.addresses[resource], amount // WHOLE
                taken[resource], self.addresses[resource] = pool[:count], pool[count:]
        return taken


def rooms_now(cluster: Cluster) -> list[Room]:
    if cluster.outage:
        return []
    return [
        Room.on(node, node.used, lambda device: not device.allocated and not device.external_user)
        for node in cluster.nodes
        if node.up
    ]


def rooms_when_empty(cluster: Cluster) -> list[Room]:
    return [Room.on(node, {}, lambda device: True) for node in cluster.nodes]


def total_free(rooms: Iterable[Room], resource: str) -> int:
    return sum(room.free.get(resource, 0) for room in rooms)
