"""Decides whether a queue is within its guarantee or borrows, by amount and by occupancy."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set

from muster.scheduler.model.node_capacity import Share
from muster.scheduler.model.snapshot import Request, Running, Snapshot
from muster.scheduler.placement.gangs import Placement
from muster.scheduler.placement.node_sets import NodeSet
from muster.scheduler.policy.occupancy import CARDS_ONLY, CPU_AND_MEMORY, Change, Counted, Occupancy, leaving
from muster.scheduler.policy.quota import UsageTotals
from muster.specs.gpu_models import amount_of, model_of, model_resource
from muster.specs.quantities import CPU, GPU, MEMORY, WHOLE, Resources, is_device
from muster.specs.queue_paths import branch, lineage
from muster.specs.queue_settings import QueueSettings


def guaranteed_amounts(queues: Mapping[str, QueueSettings]) -> dict[str, Resources]:
    """The amounts of each queue that has a guarantee, without zeros."""
    return {
        path: positive
        for path, queue in queues.items()
        if (positive := {resource: amount for resource, amount in queue.guaranteed.items() if amount})
    }


class Guarantees:
    def __init__(self, snapshot: Snapshot, used: UsageTotals, stopping: Iterable[Running]) -> None:
        """`used` is the usage of all running jobs, of which some are `stopping`."""
        self._amounts = guaranteed_amounts(snapshot.queues)
        self.kept = used.copy() if self._amounts else UsageTotals()
        """What counts against each guarantee: the jobs that are not stopping, and the claims."""
        for job in stopping if self._amounts else ():
            self.kept.add(job.request, job.usage, -1)
        relevant = snapshot.running if self._amounts else ()
        self._kept_on_nodes = Occupancy(snapshot.clusters, (job for job in relevant if job.stop_at is None))
        self._covering: dict[str, list[str]] = {}

    def keep(self, request: Request, usage: Resources, shares: Sequence[Share], sign: int = 1) -> None:
        """Adds (sign 1) or removes (sign -1) a job's resources in what counts against guarantees."""
        self.kept.add(request, usage, sign)
        self._kept_on_nodes.add(Change(request, shares, sign))

    def of(self, path: str) -> Resources:
        """The queue's guaranteed amounts, without zeros."""
        return self._amounts.get(path, {})

    def covering(self, queue: str) -> list[str]:
        """The queues that have a guarantee, from this one upwards."""
        if queue not in self._covering:
            self._covering[queue] = [path for path in lineage(queue) if path in self._amounts]
        return self._covering[queue]

    def nearest(self, queue: str) -> str:
        """The first of `covering`, or "" if there is none."""
        return next(iter(self.covering(queue)), "")

    def fill(self, path: str) -> float:
        """The fraction of the queue's guarantee that is in use, for its fullest resource."""
        return max(self.kept.amount(path, resource) / amount for resource, amount in self.of(path).items())

    def within(self, paths: Iterable[str], usage: Resources, gone: UsageTotals | None = None) -> bool:
        """Whether `usage` needs a resource that these queues are guaranteed, and exceeds no guarantee."""
        uses_one = False
        for path in paths:
            for resource, most in self.of(path).items():
                need = amount_of(usage, resource)
                if self._left(path, resource, gone) + need > most:
                    return False
                uses_one = uses_one or need > 0
        return uses_one

    def exceeded(self, path: str, usage: Resources, gone: UsageTotals | None = None) -> bool:
        """Whether the queue would be over its guarantee with `usage` added and the `gone` jobs removed."""
        amounts = self.of(path).items()
        return any(self._left(path, name, gone) + amount_of(usage, name) > most for name, most in amounts)

    def lends(self, victim: Running, preemptor: Request, lacking: Set[str], taken: UsageTotals) -> bool:
        """Whether the victim runs on borrowed room, once the victims `taken` so far are gone.

        This must be true of every queue on the victim's branch, below the ancestor that it shares with the
        preemptor.
        """
        paths = branch(victim.request.queue, preemptor.queue)
        return all(self._borrows(path, victim, lacking, taken) for path in paths)

    def _borrows(self, path: str, victim: Running, lacking: Set[str], taken: UsageTotals) -> bool:
        amounts = self.of(path)
        over = {name for name, amount in amounts.items() if self._left(path, name, taken) > amount}
        used = {resource for resource in amounts if amount_of(victim.usage, resource)}
        # Otherwise the victim would be within its guarantee, and would take its room straight back.
        if used and not over:
            return False
        protected = {_kind_of(resource) for resource in used} - {_kind_of(name) for name in used & over}
        return any(victim.usage.get(resource) for resource in lacking - protected)

    def lends_by_occupancy(
        self,
        victim: Running,
        preemptor: Request,
        lacking: Set[str],
        stopped: UsageTotals,
        taken: Sequence[Running],
    ) -> bool:
        """Like `lends`, but a queue also borrows if it occupies more than its guarantee."""
        changes = leaving(taken)
        return all(
            self._borrows(path, victim, lacking, stopped)
            or not lacking.isdisjoint(self._excess(path, victim, changes))
            for path in branch(victim.request.queue, preemptor.queue)
        )

    def _excess(self, path: str, victim: Running, changes: Sequence[Change]) -> Iterator[str]:
        """The resources through which the victim helps its queue to occupy too much."""
        occupancy, counted = self._kept_on_nodes, self._counted(path)
        for resource in self.over_occupied(path, changes):
            cards = amount_of(occupancy.of(path, CARDS_ONLY, changes), resource)
            if cards > self.of(path)[resource] and amount_of(victim.usage, resource):
                yield from (_kind_of(resource), *counted)
            cards_here = amount_of(occupancy.on_nodes_of(victim, path, CARDS_ONLY, changes), resource)
            for name in counted:
                with_it = occupancy.on_nodes_of(victim, path, frozenset({name}), changes)
                if amount_of(with_it, resource) > cards_here:
                    yield name

    def over_occupied(self, path: str, changes: Sequence[Change] = ()) -> list[str]:
        """The guaranteed devices of which the queue would occupy more than its guarantee."""
        if not (devices := {name: most for name, most in self.of(path).items() if is_device(name)}):
            return []
        occupied = self._kept_on_nodes.of(path, self._counted(path), changes)
        return [name for name, most in devices.items() if amount_of(occupied, name) > most]

    def occupies_more_than_it_uses(self, path: str) -> bool:
        """Whether the queue occupies more than both its usage and its guarantee.

        Only then can preemption by occupancy take more from it than preemption by amount.
        """
        over = self.over_occupied(path)
        occupied = self._kept_on_nodes.of(path, self._counted(path)) if over else {}
        return any(amount_of(occupied, name) > self.kept.amount(path, name) for name in over)

    def _counted(self, path: str) -> Counted:
        """Which of CPU and memory count towards occupancy: those of which the queue has no guarantee.

        A guaranteed amount replaces the part that comes with its GPUs.
        """
        return CPU_AND_MEMORY.difference(self.of(path))

    def occupies_within(
        self, request: Request, placement: Placement, others: Iterable[str], victims: Iterable[Running] = ()
    ) -> bool:
        """Whether the placed job is within its guarantee against each other queue, also by occupancy."""
        changes = [Change(request, placement.shares), *leaving(victims)]
        branches = [branch(request.queue, other) for other in set(others)]
        return all(self.within(paths, placement.variant.usage) for paths in branches) and not any(
            self.over_occupied(path, changes) for path in set[str]().union(*branches)
        )

    def could_be_taken_back(self, request: Request, placement: Placement, victims: Sequence[Running]) -> bool:
        """Whether a victim could preempt the job in return.

        That is so if the victim is within its guarantee once all victims are gone, and the job's queue
        occupies more than its own.
        """
        gone, changes = UsageTotals(victims), [Change(request, placement.shares), *leaving(victims)]
        return any(
            self.over_occupied(path, changes)
            for victim in victims
            if self.within(branch(victim.request.queue, request.queue), victim.usage, gone)
            for path in branch(request.queue, victim.request.queue)
        )

    def narrower_node_sets(self, node_set: NodeSet, request: Request) -> Iterator[NodeSet]:
        nearest = self.nearest(request.queue) or request.queue
        return self._kept_on_nodes.narrower_node_sets(node_set, request, nearest)

    def _left(self, path: str, resource: str, taken: UsageTotals | None) -> int:
        """What the queue still uses once the `taken` jobs are gone."""
        return self.kept.amount(path, resource) - (taken.amount(path, resource) if taken else 0)


def _kind_of(resource: str) -> str:
    return resource if model_of(resource) is None else GPU


def capacity_of(snapshot: Snapshot, *, all_nodes: bool) -> Resources:
    """The pool's total resources. It spans all clusters, as quotas do."""
    capacities = [
        (capacity, nodes)
        for cluster in snapshot.clusters.values()
        for (capacity, in_service), nodes in cluster.node_counts.items()
        if all_nodes or in_service
    ]
    total: Counter[str] = Counter()
    for capacity, nodes in capacities:
        total.update({CPU: capacity.cpu * nodes, MEMORY: capacity.memory * nodes})
        for (kind, model), positions in capacity.layout.positions.items():
            for resource in [kind, model_resource(model)] if kind == GPU else [kind]:
                total[resource] += len(positions) * WHOLE * nodes
    return total
