"""What the scheduler knows. Amounts are millicores, bytes and thousandths of a device."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from muster.specs.quantities import Resources, gang_total
from muster.specs.queues import QueueSettings


@dataclass(frozen=True)
class Device:
    kind: str
    address: str
    allocated: bool = False
    external_user: str = ""
    """Who is using it outside Muster."""


@dataclass(frozen=True)
class Node:
    name: str
    capacity: Resources
    """CPU and memory. Devices are counted from `devices`."""
    used: Resources = field(default_factory=dict)
    devices: Sequence[Device] = ()
    up: bool = True


@dataclass(frozen=True)
class Cluster:
    nodes: Sequence[Node]
    outage: str = ""
    """Why nothing can start here now."""


@dataclass(frozen=True)
class Holding:
    """What one user's started jobs hold in one leaf queue."""

    queue: str
    owner: str
    jobs: int
    resources: Resources


@dataclass(frozen=True)
class Role:
    name: str
    replicas: int
    size: Resources


@dataclass(frozen=True)
class Request:
    """What waiting jobs of one class share. Once one of them is blocked, so are the rest."""

    queue: str
    owner: str
    cluster: str
    roles: Sequence[Role]
    priority: int = 0

    @cached_property
    def ask(self) -> Resources:
        return gang_total((role.replicas, role.size) for role in self.roles)


@dataclass(frozen=True)
class WaitingJob:
    id: int
    """Ids rise with submit time, so they give the order."""
    avoid: frozenset[str] = frozenset()
    """Nodes that failed to start it, used only if no others will do."""


@dataclass(frozen=True)
class WaitingClass:
    id: int
    request: Request
    count: int
    jobs: Sequence[WaitingJob]
    """The oldest first. Only as many as could start need be listed."""


@dataclass(frozen=True)
class Snapshot:
    queues: Mapping[str, QueueSettings]
    clusters: Mapping[str, Cluster]
    holdings: Sequence[Holding] = ()
    waiting: Sequence[WaitingClass] = ()
