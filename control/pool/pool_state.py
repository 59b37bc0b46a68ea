"""The pool without its jobs: queues, clusters, nodes, devices and bookings. Each process keeps the latest."""

import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any, NamedTuple

from django.db import DEFAULT_DB_ALIAS, connections, transaction
from django.utils import timezone

from clusters.models import Cluster, Device, Node
from control.backends.submitters import common_settings
from control.pool.status import PoolStatus
from control.pool.stored_shares import shares_from_data
from jobs.models import Booking
from muster.scheduler import EmptyPool
from muster.scheduler.model import snapshot as view
from muster.scheduler.model.booking import Booking as BookingView
from muster.specs.errors import Problem
from muster.specs.node_rules import Taint
from muster.specs.queue_inheritance import inherited
from muster.specs.queue_settings import QueueSettings
from queues.tree import QueueTree
from store import Param, Params, Select

_nodes_of = Select(
    Node.objects.filter(cluster=Param("cluster"), present=True).values_list(
        *("pk", "revision", "name", "capacity", "labels", "up", "drained", "cordoned", "taints", "external"),
        "drain_reason",
    )
)
_devices_of = Select(
    Device.objects.filter(node__in=Params("nodes"), present=True).values_list(
        "pk", "node", "kind", "address", "model", "external_user", "fault"
    )
)
_bookings_after = Select(
    Booking.objects.filter(end__gt=Param("now")).values_list(
        "pk", "cluster__name", "start", "end", "shares", "queue__path", "user__username", "reason"
    )
)


@contextmanager
def read_transaction() -> Iterator[None]:
    """A read-only transaction. It sees the moment of its first query, and blocks no writer."""
    (database := connections[DEFAULT_DB_ALIAS]).ensure_connection()
    mode, database.transaction_mode = database.transaction_mode, "DEFERRED"  # type: ignore[attr-defined]
    try:
        with transaction.atomic():
            yield
    finally:
        database.transaction_mode = mode  # type: ignore[attr-defined]


class NodeRow(NamedTuple):
    id: int
    revision: int
    node: view.Node
    device_ids: Sequence[int]
    """In the order of `node.devices`."""


@dataclass(frozen=True)
class PoolState:
    tree: QueueTree
    clusters: Mapping[str, Cluster]
    """Their `observed_at`, `fault` and `orphans` may be out of date."""
    nodes: Mapping[str, Mapping[str, NodeRow]]
    revisions: object
    """The `revisions` of the `PoolStatus` for which it was read."""
    booking_rows: Sequence[Any] = ()
    """Those that had not ended when it was read."""
    others: frozenset[str] = frozenset()
    """After `part`: the names of the clusters that were left out."""
    _lock: threading.Lock = field(default_factory=threading.Lock, compare=False)

    @staticmethod
    def load(status: PoolStatus | None = None) -> "PoolState":
        """The current state. It costs one query while no queue, cluster or node changes.

        `status` must come from the caller's transaction.
        """
        global _latest
        if (state := _latest) and state.revisions == (status or PoolStatus.read()).revisions:
            return state
        with read_transaction(), _loading:
            status = status or PoolStatus.read()
            if not (state := _latest) or state.revisions != status.revisions:
                state = _latest = read_pool_state(status, state)
            return state

    @property
    def simulated(self) -> bool:
        return all(cluster.simulated for cluster in self.clusters.values())

    def part(self, simulated: bool) -> "PoolState":
        """The real clusters or the simulated ones. The scheduler must never see both at once."""
        return self._parts[simulated]

    @cached_property
    def _parts(self) -> dict[bool, "PoolState"]:
        def part(simulated: bool) -> PoolState:
            kept = {name: row for name, row in self.clusters.items() if row.simulated == simulated}
            return replace(self, clusters=kept, others=frozenset(self.clusters.keys() - kept.keys()))

        return {simulated: part(simulated) for simulated in (False, True)}

    def queues_or_clusters_changed(self) -> bool:
        """Whether either has changed since the load. Nodes are left out, since they change too often."""
        current = PoolState.load()
        return current is not self and (
            current.tree.revision != self.tree.revision or current._settings() != self._settings()
        )

    def _settings(self) -> dict[str, object]:
        return {name: cluster.settings for name, cluster in self.clusters.items()}

    def changed_nodes(self, status: PoolStatus) -> set[tuple[str, str]]:
        """The nodes that have changed since the load, as names of cluster and node."""
        revisions = {cluster.id: cluster.revision for cluster in status.clusters}
        return {
            (name, node)
            for name, cluster in self.clusters.items()
            if revisions.get(cluster.pk) != cluster.revision
            for node in cluster.nodes.filter(revision__gt=cluster.revision).values_list("name", flat=True)
        }

    def changed_queues(self, status: PoolStatus) -> dict[str, set[str]]:
        """By path, the keys that have changed since the load. Added and removed queues count."""
        if status.queue_revision == self.tree.revision:
            return {}
        before, after = self.tree.declared, QueueTree.load().declared
        pairs = ((path, before.get(path), after.get(path)) for path in before | after)
        return {path: _differing_keys(old or {}, new or {}) for path, old, new in pairs if old != new}

    def without_jobs(self) -> view.Snapshot:
        return view.Snapshot(timezone.now().timestamp(), self._queues, self._views, bookings=self._bookings)

    @cached_property
    def _bookings(self) -> list[BookingView]:
        return [
            BookingView(
                id=key,
                cluster=cluster,
                start=start.timestamp(),
                end=end.timestamp(),
                shares=shares_from_data(shares, self._views[cluster].by_name),
                queue=queue or "",
                user=user or "",
                reason=reason,
            )
            for key, cluster, start, end, shares, queue, user, reason in self.booking_rows
            if cluster in self.clusters
        ]

    def misfits(self, request: view.Request) -> list[Problem]:
        """Why the request could not start even if the pool were empty."""
        # The `EmptyPool` fills its caches as it is used, and threads share it.
        with self._lock:
            return self.part(self.clusters[request.cluster].simulated)._empty.problems(request)

    @cached_property
    def _empty(self) -> EmptyPool:
        return EmptyPool(self.without_jobs())

    @cached_property
    def nodes_by_id(self) -> dict[int, NodeRow]:
        return {row.id: row for rows in self.nodes.values() for row in rows.values()}

    @cached_property
    def _views(self) -> dict[str, view.Cluster]:
        return {
            name: view.Cluster(
                [row.node for row in self.nodes[name].values()],
                cluster.outage,
                common_settings(cluster.settings).grows,
            )
            for name, cluster in self.clusters.items()
        }

    @cached_property
    def _queues(self) -> Mapping[str, QueueSettings]:
        """The queues' settings.

        For real clusters, queues that name a simulated cluster lose their guarantees.
        """
        queues = self.tree.settings
        if self.simulated or not self.others:
            return queues
        simulated = (path for path in queues if inherited(queues, path, "cluster") in self.others)
        return queues | {path: queues[path].model_copy(update={"guaranteed": {}}) for path in simulated}


_latest: PoolState | None = None
_loading = threading.Lock()


def forget_pool_state() -> None:
    global _latest
    _latest = None


def _differing_keys(before: Mapping[str, object], after: Mapping[str, object]) -> set[str]:
    return {key for key in {*before, *after} if before.get(key) != after.get(key)}


def read_pool_state(status: PoolStatus, earlier: PoolState | None = None) -> PoolState:
    """Read the state. The parts of `earlier` whose revisions are the same are not read again."""
    clusters = {cluster.name: cluster for cluster in Cluster.objects.filter(active=True)}
    nodes = {}
    for name, cluster in clusters.items():
        known = earlier.nodes.get(name, {}) if earlier else {}
        is_same = known and earlier and earlier.clusters[name].revision == cluster.revision
        nodes[name] = known if is_same else _read_nodes(cluster.pk, known)
    tree = earlier.tree if earlier and earlier.tree.revision == status.queue_revision else QueueTree.load()
    return PoolState(tree, clusters, nodes, status.revisions, _bookings_after(now=timezone.now()))


def _read_nodes(cluster_id: int, known: Mapping[str, NodeRow]) -> dict[str, NodeRow]:
    """Any change to a node or its devices raises the node's revision, except one to `external`."""
    stored = _nodes_of(cluster=cluster_id)
    kept = {
        name: row for _, revision, name, *_ in stored if (row := known.get(name)) and row.revision == revision
    }
    # Most devices are alike but for their node, so they share one object.
    device, devices = cache(view.Device), defaultdict[int, dict[int, view.Device]](dict)
    for device_id, node_id, *described in _devices_of(nodes=(row[0] for row in stored if row[2] not in kept)):
        devices[node_id][device_id] = device(*described)
    rows = {}
    for node_id, revision, name, capacity, labels, up, drained, cordoned, taints, external, why in stored:
        if not (row := kept.get(name)):
            in_service, taints = up and not drained and not cordoned, tuple(map(Taint._make, taints))
            own = devices[node_id]
            node = view.Node(
                name, capacity, list(own.values()), labels, in_service, taints, external, why, not up
            )
            row = NodeRow(node_id, revision, node, list(own))
        elif row.node.external != external:
            row = row._replace(node=replace(row.node, external=external))
        rows[name] = row
    return rows
