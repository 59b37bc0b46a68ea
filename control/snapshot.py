"""From the database to the scheduler's view of it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

from django.db.models import Count, QuerySet
from django.utils import timezone

from clusters.models import Cluster, Node
from control.inventory import present_nodes
from jobs.models import Job, JobClass
from jobs.states import PLACED, State
from jobs.usage import count_jobs, device_holders, live_allocations, used_by
from muster.scheduler import most_that_could_start
from muster.scheduler import snapshot as view
from queues.models import Revision
from queues.tree import QueueTree


@dataclass(frozen=True)
class World:
    """The rows behind a snapshot: what admins and back ends have declared."""

    tree: QueueTree
    clusters: Mapping[str, Cluster]
    nodes: Mapping[str, Mapping[str, Node]]

    @classmethod
    def load(cls) -> Self:
        clusters = {cluster.name: cluster for cluster in Cluster.objects.filter(active=True)}
        by_id: defaultdict[int, dict[str, Node]] = defaultdict(dict)
        for node in present_nodes():
            by_id[node.cluster_id][node.name] = node
        return cls(QueueTree.load(), clusters, {name: by_id[c.pk] for name, c in clusters.items()})

    def is_current(self) -> bool:
        revisions = dict(Cluster.objects.filter(active=True).values_list("name", "revision"))
        same_clusters = revisions == {name: cluster.revision for name, cluster in self.clusters.items()}
        return same_clusters and Revision.current() == self.tree.revision

    def when_idle(self) -> view.Snapshot:
        """With no jobs at all, which is enough to tell whether one could ever fit."""
        clusters = {
            name: view.Cluster([_node(node, {}, set()) for node in nodes.values()])
            for name, nodes in self.nodes.items()
        }
        return view.Snapshot(self.tree.settings, clusters)

    def now(self) -> view.Snapshot:
        """Call it in the transaction that loaded the world."""
        used, taken = used_by("node_id"), set(device_holders()) | self._possibly_held_under_another_name()
        clusters = {
            name: view.Cluster(
                [_node(node, used[node.pk,], taken) for node in nodes.values()], self.clusters[name].outage
            )
            for name, nodes in self.nodes.items()
        }
        snapshot = view.Snapshot(self.tree.settings, clusters, _holdings())
        return replace(snapshot, waiting=_waiting(snapshot))

    def _possibly_held_under_another_name(self) -> set[int]:
        """After one machine's nodes are declared anew, a running task's card may be any of the new rows."""
        delisted = live_allocations().filter(device__present=False).exclude(node__cluster__machine="")
        return {
            device.pk
            for cluster, kind in delisted.values_list("node__cluster__name", "resource").distinct()
            for node in self.nodes[cluster].values()
            for device in node.devices.all()
            if device.kind == kind
        }


def request_of(job_class: JobClass) -> view.Request:
    return view.Request(
        queue=job_class.queue.path,
        owner=job_class.owner.username,
        cluster=job_class.cluster.name,
        roles=[view.Role(**role) for role in job_class.roles],
        priority=job_class.priority,
    )


def _node(node: Node, used: Mapping[str, int], taken: set[int]) -> view.Node:
    devices = [view.Device(d.kind, d.address, d.pk in taken, d.external_user) for d in node.devices.all()]
    return view.Node(node.name, node.capacity, used, devices, node.up)


def _holdings() -> list[view.Holding]:
    used = used_by("job__queue__path", "job__owner__username")
    return [
        view.Holding(queue, owner, count, used[queue, owner])
        for (queue, owner), count in count_jobs(PLACED, "queue__path", "owner__username").items()
    ]


def _waiting(snapshot: view.Snapshot) -> Sequence[view.WaitingClass]:
    queued = Job.objects.filter(state=State.QUEUED, owner__is_active=True)
    ready = queued.exclude(not_before__gt=timezone.now())
    counts = dict(ready.values_list("job_class").annotate(Count("pk")))
    classes = JobClass.objects.select_related("owner", "queue", "cluster").in_bulk(counts)
    requests = [(request_of(classes[class_id]), count) for class_id, count in counts.items()]
    return [
        view.WaitingClass(class_id, request, count, _oldest(ready.filter(job_class=class_id), most))
        for class_id, (request, count), most in zip(
            counts, requests, most_that_could_start(snapshot, requests), strict=True
        )
    ]


def _oldest(jobs: QuerySet[Job], count: int) -> list[view.WaitingJob]:
    rows = jobs.order_by("pk").values_list("pk", "avoid_nodes")[:count]
    return [view.WaitingJob(job_id, frozenset(avoid)) for job_id, avoid in rows]
