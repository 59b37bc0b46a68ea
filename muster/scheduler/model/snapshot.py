"""The scheduler's input: a snapshot of queues, clusters, and running and waiting jobs.

Amounts are millicores, bytes and thousandths of a device. Times are seconds.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import inf
from operator import attrgetter
from typing import Any, Literal, NamedTuple

from muster.scheduler.model.booking import Booking
from muster.scheduler.model.node_capacity import (
    DeviceGroup,
    Layout,
    NodeCapacity,
    Share,
    device_group_of,
    layout_of,
)
from muster.specs.budgets import Period
from muster.specs.job import DEFAULT_GRACE, Preemption
from muster.specs.node_rules import NODE_NAME, NodeRules, Taint, node_list_label, nodes_with_label
from muster.specs.quantities import CPU, GPU, MEMORY, WHOLE, Resources, gang_total, is_device
from muster.specs.queue_settings import QueueSettings
from muster.specs.replies import Blocker

# A stopping job that is still there this many seconds after its grace is stuck: it is not expected to leave.
STUCK_AFTER_SECONDS = 60


class Device(NamedTuple):
    kind: str
    address: str
    model: str = ""
    external_user: str = ""
    """Who is using it outside Muster."""
    fault: str = ""


@dataclass(frozen=True)
class Node:
    name: str
    capacity: Resources
    """CPU and memory. Devices are counted from `devices`."""
    devices: Sequence[Device] = ()
    labels: Mapping[str, str] = field(default_factory=dict)
    in_service: bool = True
    """Neither down nor drained."""
    taints: tuple[Taint, ...] = ()
    external: Resources = field(default_factory=dict)
    """The CPU and memory that are in use outside Muster."""
    drain_reason: str = ""
    is_down: bool = False
    distinguishing_labels: tuple[tuple[str, str], ...] = ()
    """The labels that some request asks about."""

    @cached_property
    def layout(self) -> Layout:
        device_groups = tuple(device_group_of(device.kind, device.model) for device in self.devices)
        return layout_of(device_groups, self.distinguishing_labels, self.taints)

    @cached_property
    def full(self) -> NodeCapacity:
        """All of the node's resources."""
        cpu, memory = self.capacity.get(CPU, 0), self.capacity.get(MEMORY, 0)
        return NodeCapacity(self.layout, cpu, memory, (WHOLE,) * len(self.devices))

    @cached_property
    def allocatable(self) -> NodeCapacity:
        """What is free when Muster runs nothing here: without faulty devices and outside use."""
        return NodeCapacity(
            self.layout,
            self.full.cpu - self.external.get(CPU, 0),
            self.full.memory - self.external.get(MEMORY, 0),
            tuple(0 if device.external_user or device.fault else WHOLE for device in self.devices),
        )

    def distinguished_by(self, keys: Set[str], node_lists: Sequence[str] = ()) -> "Node":
        """`node_lists` are the labels of the lists that name this node."""
        labels = {**self.labels, NODE_NAME: self.name} | dict.fromkeys(node_lists, "")
        wanted = tuple((key, labels[key]) for key in sorted(labels) if key in keys)
        return self if wanted == self.distinguishing_labels else replace(self, distinguishing_labels=wanted)


@dataclass(frozen=True)
class Cluster:
    nodes: Sequence[Node]
    outage: str = ""
    """Why nothing can start here now, or ""."""
    grows: bool = False
    """An autoscaler can add nodes."""
    in_doubt: Sequence[Share] = ()
    """Room that is allocated to no job, but that a task may still be using."""
    why_in_doubt: Sequence[Blocker] = ()
    """The blockers to show to jobs that lack a resource which is in doubt."""
    distinguishing_keys: frozenset[str] = frozenset()

    def distinguished_by(self, keys: Set[str]) -> "Cluster":
        """A copy in which two nodes count as alike only if they also agree on these labels."""
        if keys <= self.distinguishing_keys:
            return self
        wanted = self.distinguishing_keys | keys
        known: Cluster | None = self.memo.get(Cluster)
        if not (known and known.distinguishing_keys == wanted):
            node_lists = defaultdict(list)
            for key in wanted:
                for name in nodes_with_label(key):
                    node_lists[name].append(key)
            nodes = [node.distinguished_by(wanted, node_lists.get(node.name, ())) for node in self.nodes]
            known = self.memo[Cluster] = replace(self, nodes=nodes, distinguishing_keys=wanted)
        return known

    def open_to(self, request: "Request") -> "Cluster":
        """The cluster with only the nodes that the request names, if it names any. That part never grows."""
        if not (names := request.nodes):
            return self
        if names not in self._parts:
            nodes = [self.by_name[name] for name in names if name in self.by_name]
            in_doubt = [share for share in self.in_doubt if share.node in names]
            why = self.why_in_doubt if in_doubt else ()
            self._parts[names] = replace(self, nodes=nodes, grows=False, in_doubt=in_doubt, why_in_doubt=why)
        return self._parts[names]

    @cached_property
    def _parts(self) -> dict[tuple[str, ...], "Cluster"]:
        return {}

    @cached_property
    def memo(self) -> dict[type, Any]:
        """The latest result of some costly steps, by its type. Most of a pool is the same in the next pass.

        Threads share it. So a step checks that an entry fits its own input, and never changes one in place.
        """
        return {}

    @cached_property
    def by_name(self) -> dict[str, Node]:
        return {node.name: node for node in self.nodes}

    @cached_property
    def allocatable(self) -> Mapping[str, NodeCapacity]:
        """By name, what is free on each node that can start tasks, when Muster runs nothing."""
        return {node.name: node.allocatable for node in self.nodes if node.in_service and not self.outage}

    @cached_property
    def full(self) -> Mapping[str, NodeCapacity]:
        return {node.name: node.full for node in self.nodes}

    @cached_property
    def node_counts(self) -> Mapping[tuple[NodeCapacity, bool], int]:
        """How many nodes there are of each full capacity, in service and not."""
        return Counter((node.full, node.in_service) for node in self.nodes)

    @cached_property
    def layout_counts(self) -> Mapping[Layout, int]:
        return Counter(node.layout for node in self.nodes)

    @cached_property
    def used_outside(self) -> Mapping[str, int]:
        """The CPU and memory that work outside Muster takes of the nodes in service."""
        in_service = [node.external for node in self.nodes if node.in_service]
        return {name: sum(external.get(name, 0) for external in in_service) for name in (CPU, MEMORY)}

    @cached_property
    def drain_reasons(self) -> list[str]:
        """The most common first."""
        reasons = Counter(
            node.drain_reason for node in self.nodes if node.drain_reason and not node.in_service
        )
        return [reason for reason, _ in reasons.most_common()]

    @cached_property
    def nodes_with_unusable_devices(self) -> list[Node]:
        return [node for node in self.nodes if 0 in node.allocatable.devices]

    @cached_property
    def device_groups(self) -> tuple[DeviceGroup, ...]:
        return tuple(dict.fromkeys(group for layout in self.layout_counts for group in layout.positions))


@dataclass(frozen=True)
class Role:
    name: str
    replicas: int
    size: Resources
    gpu_models: Sequence[str] = ()
    rules: NodeRules | None = None
    max_replicas: int = 0
    """Above `replicas` if the role is elastic. At most one role of a request is."""
    resize_after: float = 0
    """For how long more room has to stay idle before the job restarts to use it."""
    nodes: Sequence[str] = ()
    """If not empty, its tasks may use only these. All roles of a request have the same."""


class TaskShape(NamedTuple):
    """What one task needs of CPU, memory and one kind of device."""

    cpu: int
    memory: int
    kind: str
    amount: int
    models: tuple[str, ...]


@dataclass(frozen=True)
class Request:
    """What all jobs of one job class have in common."""

    queue: str
    owner: str
    cluster: str
    roles: Sequence[Role]
    priority: int = 0
    preemption: Preemption = "borrowed"
    within: str = ""
    """A node label, such as a rack, on which all nodes of the gang must agree."""
    admin_priority: bool = False
    """An admin set the priority, so it counts against other users' jobs in any queue."""

    @cached_property
    def ask(self) -> Resources:
        """The total resources of the whole gang."""
        return gang_total((role.replicas, role.size) for role in self.roles)

    @cached_property
    def scarce(self) -> list[str]:
        """The kinds of device that it needs or, if it needs none, all resources that it asks for."""
        return list(filter(is_device, self.ask)) or list(self.ask)

    @cached_property
    def nodes(self) -> tuple[str, ...]:
        return tuple(self.roles[0].nodes) if self.roles else ()

    @cached_property
    def label_keys(self) -> frozenset[str]:
        keys = frozenset(key for role in self.roles if role.rules for key in role.rules.label_keys)
        return keys | {node_list_label(self.nodes)} if self.nodes else keys

    @cached_property
    def task_count(self) -> int:
        return sum(role.replicas for role in self.roles)

    @cached_property
    def task_shapes(self) -> list[tuple[TaskShape, int]]:
        """One for each role and kind of device, with the role's number of tasks."""
        return [
            (
                TaskShape(
                    role.size.get(CPU, 0),
                    role.size.get(MEMORY, 0),
                    kind,
                    amount,
                    tuple(role.gpu_models) if kind == GPU else (),
                ),
                role.replicas,
            )
            for role in self.roles
            for kind, amount in role.size.items()
            if is_device(kind)
        ]

    @cached_property
    def room_key(self) -> str:
        """The same for requests that need the same room, whatever their queue and owner."""
        return repr((self.cluster, self.roles, self.within))

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        """The CPU and the memory of each role's tasks."""
        return tuple(role.size.get(name, 0) for role in self.roles for name in (CPU, MEMORY))

    @cached_property
    def family(self) -> str:
        """The same for requests that differ only in `sizes`, and in which the same ones are zero."""
        return repr(self.resized(tuple(min(amount, 1) for amount in self.sizes)))

    def resized(self, sizes: Sequence[int]) -> "Request":
        """The request with other amounts of the CPU and memory that it names."""
        roles = []
        for role, cpu, memory in zip(self.roles, sizes[::2], sizes[1::2], strict=True):
            amounts = {CPU: cpu, MEMORY: memory}
            size = {name: amounts.get(name, amount) for name, amount in role.size.items()}
            roles.append(replace(role, size=size))
        return replace(self, roles=roles)

    @cached_property
    def elastic(self) -> Role | None:
        return next((role for role in self.roles if role.max_replicas > role.replicas), None)

    def with_replicas(self, replicas: int) -> "Request":
        """The request with this many tasks in its elastic role."""
        if replicas not in (known := self._by_replicas):
            roles = [
                replace(role, replicas=replicas) if role is self.elastic else role for role in self.roles
            ]
            known[replicas] = replace(self, roles=roles)
        return known[replicas]

    @cached_property
    def _by_replicas(self) -> dict[int, "Request"]:
        return {}

    @cached_property
    def known_variants(self) -> dict[tuple[DeviceGroup, ...], Any]:
        """Where `variants_of` keeps its results, by the cluster's device groups."""
        return {}


@dataclass(frozen=True, kw_only=True)
class Reservation:
    """A waiting job's placeholders, one for each of its tasks, as the last pass left them.

    Placeholders are rows in the database, and not pods, so they cost nothing to move or lend and nothing can
    be left behind. Only those that ask an autoscaler for nodes become pods.
    """

    since: float
    position: int = 0
    """Reservations are renewed in the order in which they were granted."""
    queue: str = ""
    """If it reserves only quota: the highest queue in which it does."""
    nodes: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """If it reserves nodes: for each role, the node of each placeholder."""
    pools: frozenset[DeviceGroup] = frozenset()
    """The device groups in which it reserves nodes."""
    claim: bool = False
    """Victims are being stopped for it. A claim takes no scope, and is neither lent nor taken over."""
    awaits: frozenset[int] = frozenset()
    """The ids of the running jobs that have to leave first."""
    ready_at: float | None = None
    """When the awaited jobs will have ended, or None if one has no time limit."""
    held: int = 0
    """How many placeholders already have their room."""


class Job(NamedTuple):
    id: int
    """Ids rise with submit time, so they give the order."""
    time_limit: float | None = None
    grace: float = DEFAULT_GRACE
    avoid: frozenset[str] = frozenset()
    """Nodes that failed to start it, used only if no others will do."""
    reserves_after: float = -inf
    """It may not reserve before this time, as after its `gang.timeout`."""
    interrupted: bool = False
    """Its last attempt was preempted, or lost a node."""
    reservation: Reservation | None = None
    gang_timeout: float | None = None
    fails_on_timeout: bool = False
    queued_at: float = 0
    """Its age counts from here: its submit, its `not_before`, or its last requeue at its time limit."""
    requeues_at_limit: bool = False
    resizes: int = 0
    resumes_until: float = -inf
    """It was stopped to be resized, so until then it gets its room back before other jobs."""
    resumes_on: Sequence[str] = ()
    """The node of each task that it then had."""

    @property
    def span(self) -> float:
        """The longest that one attempt can use its room: the time limit plus the grace."""
        return inf if self.time_limit is None else self.time_limit + self.grace


@dataclass(frozen=True)
class WaitingClass:
    """The waiting jobs of one job class. `count` includes those that are not listed in `jobs`."""

    id: int
    request: Request
    count: int
    jobs: Sequence[Job]
    """The oldest first."""

    @cached_property
    def reserving(self) -> list[int]:
        """The positions in `jobs` of those that have a reservation."""
        return [position for position, job in enumerate(self.jobs) if job.reservation]

    @cached_property
    def by_time_limit(self) -> list["WaitingClass"]:
        """The class in parts, in each of which the jobs keep their order. They all have its id and count."""
        parts = defaultdict(list)
        for job in sorted(self.jobs, key=attrgetter("queued_at")):
            parts[job.time_limit].append(job)
        return [WaitingClass(self.id, self.request, self.count, jobs) for jobs in parts.values()]

    @cached_property
    def by_id(self) -> Mapping[int, Job]:
        return {job.id: job for job in self.jobs}

    @cached_property
    def interrupted(self) -> list[Job]:
        return [job for job in self.jobs if job.interrupted]

    @cached_property
    def shortest_span(self) -> float:
        spans = [job.time_limit + job.grace for job in self.jobs if job.time_limit is not None]
        return min(spans, default=inf)


class Running(NamedTuple):
    """A job that has resources: it is starting, running or stopping."""

    job: Job
    request: Request
    shares: Sequence[Share]
    usage: Resources
    """The sum of the shares, with each GPU counted under gpu/MODEL too."""
    placed_at: float
    started_at: float | None = None
    stop_at: float | None = None
    """When its tasks are, or were, told to stop."""
    requeues: bool = False
    """It is stopping, and will then wait again."""
    hosts: frozenset[int] = frozenset()
    """The ids of the jobs into whose reserved room it was backfilled."""
    first_to_go: Literal["", "idle", "bypassed"] = ""
    """Why any job may preempt it, and before all others: its GPUs are idle, or it bypassed the queue.

    An idle job then fails. One that bypassed the queue is requeued, and is an ordinary job from then on.
    """

    could_grow_since: float | None = None
    """Since then, every pass has found the idle room for it to be much larger."""
    cannot_be_stopped: bool = False
    """A Kubernetes workload that would not come back, or that Muster may not touch."""

    @property
    def extra_tasks(self) -> int:
        """How many more tasks an elastic job has than it needs."""
        return max(len(self.shares) - self.request.task_count, 0) if self.request.elastic else 0

    def gone_by(self, now: float) -> float:
        """The latest time at which it frees its room, or infinity if that is not known."""
        if self.stop_at is not None:
            return inf if self.is_stuck(now) else max(self.stop_at + self.job.grace, now)
        end = (now if self.started_at is None else self.started_at) + self.job.span
        return end if end > now else now

    def is_stuck(self, now: float) -> bool:
        return self.stop_at is not None and now > self.stop_at + self.job.grace + STUCK_AFTER_SECONDS


@dataclass(frozen=True)
class Snapshot:
    now: float
    queues: Mapping[str, QueueSettings]
    clusters: Mapping[str, Cluster]
    running: Sequence[Running] = ()
    waiting: Sequence[WaitingClass] = ()
    ledger: Mapping[tuple[str, str], Mapping[str, float]] = field(default_factory=dict)
    """For each leaf queue and user, past usage in amount-seconds, decayed to `now`."""
    spent: Mapping[tuple[Period, str, str], Mapping[str, float]] = field(default_factory=dict)
    """For each period that a budget has, leaf queue and user: past amount-seconds since the period began."""
    bookings: Sequence[Booking] = ()

    def __post_init__(self) -> None:
        # An elastic job is placed again while it runs, to see whether it could grow or shrink.
        elastic = {jobs[0].request.label_keys for jobs in self.running_by_request if jobs[0].request.elastic}
        waiting = {waiting.request.label_keys for waiting in self.waiting}
        if keys := frozenset[str]().union(*elastic, *waiting):
            clusters = {name: cluster.distinguished_by(keys) for name, cluster in self.clusters.items()}
            object.__setattr__(self, "clusters", clusters)

    def waiting_jobs(self) -> Iterator[tuple[WaitingClass, Job]]:
        return ((waiting, job) for waiting in self.waiting for job in waiting.jobs)

    def find_waiting(self, job_id: int) -> tuple[WaitingClass, Job]:
        """The waiting job and its class. The newest classes are tried first, for the jobs of a preview."""
        for waiting in reversed(self.waiting):
            jobs = waiting.jobs
            if jobs and jobs[0].id <= job_id <= jobs[-1].id:
                job = jobs[bisect_left(jobs, job_id, key=attrgetter("id"))]
                if job.id == job_id:
                    return waiting, job
        raise KeyError(job_id)

    @cached_property
    def reserving_jobs(self) -> list[tuple[WaitingClass, Job]]:
        classes = [waiting for waiting in self.waiting if waiting.reserving]
        return [(waiting, waiting.jobs[position]) for waiting in classes for position in waiting.reserving]

    @cached_property
    def running_by_request(self) -> list[list[Running]]:
        """The running jobs, in lists that have the same `Request` object."""
        alike = defaultdict(list)
        for running in self.running:
            alike[id(running.request)].append(running)
        return list(alike.values())
