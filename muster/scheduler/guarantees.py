"""Who is within a guarantee, who borrows, and what can be pinned by jobs that are never preempted."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence, Set
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from muster.scheduler.quota import Tally
from muster.scheduler.snapshot import Request, Running, Snapshot
from muster.specs.gpu_models import amount_of, model_of, model_resource
from muster.specs.quantities import CPU, GPU, MEMORY, WHOLE, Resources
from muster.specs.queue_paths import ROOT, branch, lineage, parent_of
from muster.specs.queue_rules import inherited
from muster.specs.queues import QueueSettings


class Breach(NamedTuple):
    """A job that is never preempted would leave `short` too little in `queue` for the guarantees in it."""

    queue: str
    resource: str
    limit: int
    short: int
    cluster: str = ""


class Guarantees:
    def __init__(self, snapshot: Snapshot, running: Sequence[Running], *, all_nodes: bool = False) -> None:
        self._snapshot, self._running, self._all_nodes = snapshot, running, all_nodes
        self._amounts = {
            path: positive
            for path, queue in snapshot.queues.items()
            if (positive := {resource: amount for resource, amount in queue.guaranteed.items() if amount})
        }
        relevant = running if self._amounts else ()
        self.kept = Tally(job for job in relevant if job.stop_at is None)
        """What each queue runs and is not about to lose, with what is being freed for it."""
        self.pinned = Tally(job for job in relevant if job.request.preemption == "never")
        several = self._amounts and len(snapshot.clusters) > 1
        self._on_clusters = {name: self._on_cluster(name) for name in (snapshot.clusters if several else ())}

    def _on_cluster(self, name: str) -> "Guarantees":
        """Quotas span clusters, but a queue that names one expects its guarantee there."""
        queues = self._snapshot.queues
        tied = {
            path: QueueSettings.model_construct(
                guaranteed=dict(self.of(path)) if inherited(queues, path, "cluster") == name else {}
            )
            for path in queues
        }
        alone = replace(self._snapshot, queues=tied, clusters={name: self._snapshot.clusters[name]})
        pinned = [
            job for job in self._running if job.request.preemption == "never" and job.request.cluster == name
        ]
        return Guarantees(alone, pinned, all_nodes=self._all_nodes)

    def pin(self, request: Request, usage: Resources, sign: int = 1) -> None:
        if request.preemption == "never":
            self.pinned.add(request, usage, sign)
            if local := self._on_clusters.get(request.cluster):
                local.pin(request, usage, sign)

    def of(self, path: str) -> Resources:
        return self._amounts.get(path, {})

    def covering(self, queue: str) -> list[str]:
        """The queues that have a guarantee, from this one upwards."""
        return [path for path in lineage(queue) if path in self._amounts]

    def fill(self, path: str) -> float:
        """The highest part of a guaranteed amount that is in use."""
        return max(self.kept.amount(path, resource) / amount for resource, amount in self.of(path).items())

    def within(self, paths: Iterable[str], usage: Resources) -> bool:
        """The job uses something that is guaranteed on these queues, and with it, they exceed nothing."""
        guaranteed = [path for path in paths if path in self._amounts]
        uses_one = any(amount_of(usage, resource) for path in guaranteed for resource in self.of(path))
        return uses_one and not any(self.exceeded(path, usage) for path in guaranteed)

    def exceeded(self, path: str, usage: Resources) -> bool:
        amounts = self.of(path).items()
        return any(self.kept.amount(path, name) + amount_of(usage, name) > most for name, most in amounts)

    def lends(self, victim: Running, asker: Request, lacking: Set[str], taken: Tally) -> bool:
        """Whether every queue that would lose the victim is, without those `taken`, still over its share."""
        for path in branch(victim.request.queue, asker.queue):
            amounts = self.of(path)
            over = {r for r, amount in amounts.items() if self._left(path, r, taken) > amount}
            used = {resource for resource in amounts if amount_of(victim.usage, resource)}
            # Otherwise the victim would be within its guarantee, and would take its room straight back.
            if used and not over:
                return False
            protected = {_kind_of(resource) for resource in used} - {_kind_of(r) for r in used & over}
            if not any(victim.usage.get(resource) for resource in lacking - protected):
                return False
        return True

    def _left(self, path: str, resource: str, taken: Tally) -> int:
        return self.kept.amount(path, resource) - taken.amount(path, resource)

    def breach(self, request: Request, usage: Resources) -> Breach | None:
        """For a job that is never preempted: where a guarantee could no longer be met with it running."""
        if request.preemption != "never":
            return None
        for resource in self._resources:
            rise = need = amount_of(usage, resource)
            for path in (*lineage(request.queue), ROOT):
                if not rise:
                    break
                own, committed = self.of(path).get(resource, 0), self._committed_below(path, resource)
                limit = self._limit(path, resource)
                unmet = committed + rise - self._pinned(path, resource) - need
                # Where no guarantee adds to it, this is plain lack of room.
                if limit is not None and committed + rise > limit and unmet > 0:
                    return Breach(path, resource, limit, committed + rise - limit)
                rise = max(own, committed + rise) - max(own, committed)
        local = self._on_clusters.get(request.cluster)
        breach = local.breach(request, usage) if local else None
        return breach and breach._replace(cluster=request.cluster)

    def _pinned(self, path: str, resource: str) -> int:
        return sum(self.pinned.amount(one, resource) for one in self._children[ROOT] if path == ROOT) or (
            self.pinned.amount(path, resource)
        )

    def _committed_below(self, path: str, resource: str) -> int:
        """What could not be taken from the queue's contents: guarantees, and jobs never preempted."""
        if not (children := self._children.get(path)):
            return self.pinned.amount(path, resource)
        return sum(
            max(self.of(child).get(resource, 0), self._committed_below(child, resource)) for child in children
        )

    def _limit(self, path: str, resource: str) -> int | None:
        if path != ROOT:
            return self._snapshot.queues[path].max.get(resource)
        unknown = any(cluster.grows or not cluster.nodes for cluster in self._snapshot.clusters.values())
        return None if unknown else amount_of(self._capacity, resource)

    @cached_property
    def _capacity(self) -> Resources:
        return capacity_of(self._snapshot, all_nodes=self._all_nodes)

    @cached_property
    def _resources(self) -> list[str]:
        return sorted({resource for amounts in self._amounts.values() for resource in amounts})

    @cached_property
    def _children(self) -> defaultdict[str, list[str]]:
        children = defaultdict(list)
        for path in self._snapshot.queues:
            children[parent_of(path)].append(path)
        return children


def _kind_of(resource: str) -> str:
    return resource if model_of(resource) is None else GPU


def capacity_of(snapshot: Snapshot, *, all_nodes: bool) -> Resources:
    """Over all clusters, as quotas are."""
    clusters = snapshot.clusters.values()
    rooms = Counter(n.whole for cluster in clusters for n in cluster.nodes if all_nodes or n.in_service)
    total: Counter[str] = Counter()
    for room, nodes in rooms.items():
        total.update({CPU: room.cpu * nodes, MEMORY: room.memory * nodes})
        for (kind, model), positions in room.layout.positions.items():
            for resource in [kind, model_resource(model)] if kind == GPU else [kind]:
                total[resource] += len(positions) * WHOLE * nodes
    return total
