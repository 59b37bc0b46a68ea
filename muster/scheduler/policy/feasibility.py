"""Checks whether a request could start on an empty pool, and words the reasons if not."""

from collections import Counter
from dataclasses import replace

from muster.scheduler.model.node_capacity import Batch, DeviceGroup, device_groups_with_room, objection
from muster.scheduler.model.snapshot import Cluster, Request, Role, Snapshot
from muster.scheduler.placement.fragmentation import Scorer
from muster.scheduler.placement.gangs import place
from muster.scheduler.placement.gpu_variants import Variant, models_for, need_of, variants_of
from muster.scheduler.placement.node_sets import NodeSet, Zone
from muster.scheduler.policy.non_preemptible import Breach, NonPreemptibleUsage
from muster.scheduler.policy.quota import Bound, Quotas
from muster.specs.errors import Problem, quoted, suggest
from muster.specs.quantities import (
    CPU,
    GPU,
    MEMORY,
    Resources,
    devices_first,
    format_amount,
    format_figure,
    format_resources,
)
from muster.specs.queue_paths import ROOT
from muster.specs.reply_text import the_nodes


class EmptyPool:
    """The snapshot's queues and all its nodes, drained and down ones too, without its jobs."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._quota = Quotas(snapshot.queues)
        self._non_preemptible = NonPreemptibleUsage(snapshot, (), all_nodes=True)
        self._node_sets: dict[tuple[str, tuple[str, ...], frozenset[str]], NodeSet] = {}
        self._fits: dict[tuple[str, Batch, str], bool] = {}

    def problems(self, request: Request) -> list[Problem]:
        """Why the gang could never start. Empty if it could."""
        problems = self._over_quota(request, request.ask)
        cluster = self._snapshot.clusters[request.cluster].open_to(request)
        if request.nodes and not cluster.nodes:
            gone = f"The cluster {request.cluster} no longer has {the_nodes(request.nodes)}."
            return [*problems, Problem("nodes", gone)]
        # A cluster that has not reported its nodes yet, or that adds some, gets the benefit of the doubt.
        if cluster.grows or not cluster.nodes:
            return problems
        node_set, by_model = self._node_set(request), None
        for variant in variants_of(request, cluster):
            if (key := (request.cluster, variant.batch, request.within)) not in self._fits:
                self._fits[key] = place(node_set, [variant], request.within) is not None
            if self._fits[key]:
                found = self._over_quota(request, variant.usage)
                if not found and (breach := self.breach_on_nodes(request, variant)):
                    found = [Problem("preemption", describe_breach(breach))]
                if problems or not found:
                    return problems
                by_model = by_model or found
        return by_model or [*problems, _too_big(request, node_set)]

    def breach_on_nodes(self, request: Request, variant: Variant) -> Breach | None:
        if not self._non_preemptible.guards_devices_from(request):
            return None
        return self._non_preemptible.unavoidable_breach(self._node_set(request), request, [variant])

    def _node_set(self, request: Request) -> NodeSet:
        cluster = self._snapshot.clusters[request.cluster].open_to(request)
        key = request.cluster, request.nodes, request.label_keys - cluster.distinguishing_keys
        if key not in self._node_sets:
            cluster = cluster.distinguished_by(request.label_keys)
            self._node_sets[key] = NodeSet(cluster, cluster.full, Scorer(cluster, ()))
        return self._node_sets[key]

    def _over_quota(self, request: Request, usage: Resources) -> list[Problem]:
        problems = [Problem("queue", _over_limit(bound)) for bound in self._quota.exceeded(request, usage)]
        if not problems and (breach := self._non_preemptible.breach(request, usage)):
            return [Problem("preemption", describe_breach(breach))]
        return problems


def describe_breach(breach: Breach) -> str:
    limit, short = format_figure(breach.resource, breach.limit), format_amount(breach.resource, breach.short)
    pool_or_cluster = f"The cluster {breach.cluster} has" if breach.cluster else "The pool has"
    where = pool_or_cluster if breach.queue == ROOT else f"{breach.queue} has a max of"
    message = (
        f"With preemption: never it would keep {short} that other queues are guaranteed. {where} {limit}."
    )
    if breach.by_occupancy:
        message += " A shared card counts as whole, and each GPU needs its part of its node's CPU and memory."
    return message


def _over_limit(bound: Bound) -> str:
    if bound.kind == "max_jobs":
        return f"The queue {bound.queue} runs no jobs: its max_jobs is 0."
    whom = " for each user" if bound.kind == "user_max" else ""
    return (
        f"The job needs {format_amount(bound.resource, bound.need)}, but the queue {bound.queue} "
        f"allows at most {format_figure(bound.resource, bound.limit)}{whom}."
    )


def free_totals(zone: Zone) -> Counter[str | DeviceGroup]:
    """The zone's free amounts, by resource name and by device group."""
    totals: Counter[str | DeviceGroup] = Counter()
    for capacity, nodes in zone.distinct_capacities():
        totals[CPU] += max(capacity.cpu, 0) * nodes
        totals[MEMORY] += max(capacity.memory, 0) * nodes
        for device_group in device_groups_with_room(capacity.layout, capacity.devices)[1:]:
            totals[device_group[0]] += (free := capacity.free_in(device_group) * nodes)
            totals[device_group] += free
    return totals


def total_for(request: Request, resource: str, node_set: NodeSet, totals: Counter[str | DeviceGroup]) -> int:
    """The total of one resource. GPUs count only if the request could use their model."""
    if resource != GPU:
        return totals[resource]
    return sum(totals[GPU, model] for model in _usable_models(request, node_set))


def _usable_models(request: Request, node_set: NodeSet) -> set[str]:
    return {
        model for role in request.roles if GPU in role.size for model in models_for(role, node_set.cluster)
    }


def most_tasks(role: Role, node_set: NodeSet, within: str = "") -> int:
    """How many of the role's tasks fit on the nodes, ignoring other roles."""
    models = models_for(role, node_set.cluster) if GPU in role.size else [""]
    return max(
        (zone.fit(need_of(role, model)) for zone in node_set.zones(within) for model in models), default=0
    )


def too_few_nodes(request: Request, node_set: NodeSet, within: str = "") -> tuple[str, int, str] | None:
    """If tasks that need a node each lack nodes: what they need, how many nodes would do, and `ruled_out`."""
    apart = [role for role in request.roles if role.rules and role.rules.apart]
    for roles in [apart, *([role] for role in apart)]:
        if (needed := sum(role.replicas for role in roles)) < 2:
            continue
        variants = variants_of(replace(request, roles=roles), node_set.cluster)
        counts = (
            zone.nodes_for_apart(variant.batch) for zone in node_set.zones(within) for variant in variants
        )
        if (able := max(counts, default=0)) < needed:
            names = " and ".join(role.name for role in roles)
            where = f" in one {within}" if within else ""
            one_model = " with one GPU model for each role" if len(variants) > 1 else ""
            barred = max(ruled_out(role, node_set.cluster) for role in roles)
            return f"{names} tasks need {needed:,} different nodes{where}{one_model}", able, barred
    return None


def name_room(request: Request) -> str:
    """Where the request may run: its cluster, or the nodes that it names."""
    return the_nodes(request.nodes) if request.nodes else f"the cluster {request.cluster}"


def room_has(request: Request) -> str:
    return f"{name_room(request)} {'have' if len(request.nodes) > 1 else 'has'}"


def ruled_out(role: Role, cluster: Cluster) -> str:
    """A sentence, with a leading space, on the nodes whose labels or taints refuse the role. Or ""."""
    reasons = Counter[str]()
    for layout, count in cluster.layout_counts.items():
        reasons[objection(layout, role.rules)] += count
    del reasons[""]
    parts = (f"{why} rules out {count:,}" for why, count in reasons.most_common(3))
    nodes = f"{len(cluster.nodes):,} node{'' if len(cluster.nodes) == 1 else 's'}"
    whose = "its" if role.nodes else "the cluster's"
    return f" Of {whose} {nodes}, {', and '.join(parts)}." if reasons else ""


def _too_big(request: Request, node_set: NodeSet) -> Problem:
    room, has_room = name_room(request), room_has(request)
    for role in request.roles:
        if problem := _task_too_big(role, node_set, request):
            return problem
    totals = free_totals(node_set.all_nodes)
    for resource in devices_first(request.ask):
        total = total_for(request, resource, node_set, totals)
        if (need := request.ask[resource]) > total:
            has = f"{format_figure(resource, total)}{model_names_suffix(request, resource)}"
            needs = format_amount(resource, need)
            on_gpus = (role for role in request.roles if resource == GPU and GPU in role.size)
            note = max((_unnamed_instances(role, node_set.cluster) for role in on_gpus), default="")
            return Problem("roles", f"The job needs {needs} at once, but {has_room} {has} in all.{note}")
    if lack := too_few_nodes(request, node_set):
        need_nodes, able, barred = lack
        return Problem("roles", f"The {need_nodes}, but {has_room} {able:,} that could hold one.{barred}")
    for role in request.roles:
        if (fit := most_tasks(role, node_set)) < role.replicas:
            one_model = (
                " on one GPU model"
                if GPU in role.size and len(models_for(role, node_set.cluster)) > 1
                else ""
            )
            nodes = room.removeprefix("the ") if request.nodes else f"nodes of {room}"
            return Problem(
                f"roles.{role.name}",
                f"The {nodes} can hold only {fit} of the {role.replicas} {role.name} tasks "
                f"({format_resources(role.size)} each){one_model}.{ruled_out(role, node_set.cluster)}",
            )
    if request.within and place(node_set, variants_of(request, node_set.cluster), ""):
        return Problem("within", _no_zone_holds(request, node_set))
    return Problem(
        "roles",
        f"Each role fits {room} alone, but no way was found to place them together "
        f"({format_resources(request.ask)} on {len(node_set.free)} nodes).",
    )


def model_names_suffix(request: Request, resource: str) -> str:
    """Text such as " A100 or H100", if every GPU role of the request names its models."""
    names_models = resource == GPU and all(role.gpu_models for role in request.roles if GPU in role.size)
    named = dict.fromkeys(model for role in request.roles for model in role.gpu_models)
    return f" {' or '.join(named)}" if names_models else ""


def _task_too_big(role: Role, node_set: NodeSet, request: Request) -> Problem | None:
    models, room = models_for(role, node_set.cluster), name_room(request)
    if role.gpu_models and not models:
        known = [model for kind, model in node_set.cluster.device_groups if kind == GPU and model]
        message = f"No GPU of {room} matches {' or '.join(map(quoted, role.gpu_models))}."
        return Problem(f"roles.{role.name}.gpu_model", f"{message} {suggest('', known)}")
    for resource in devices_first(role.size):
        if role.size[resource] > (largest := _most_on_one_node(node_set, resource, models)):
            if len(request.nodes) == 1:
                has = f"{room} has {format_figure(resource, largest) if largest else 'none'}"
            else:
                has = f"{'none' if request.nodes else 'no node'} of {room} has "
                has += f"more than {format_figure(resource, largest)}" if largest else "any"
            if resource == GPU and (role.gpu_models or len(models) > 1):
                has += " of that model" if role.gpu_models else " of one model"
            return Problem(
                f"roles.{role.name}.resources.{resource}",
                f"Each {role.name} task needs {format_amount(resource, role.size[resource])} "
                f"on one node, but {has}."
                + (_unnamed_instances(role, node_set.cluster) if resource == GPU else ""),
            )
    return None


def _unnamed_instances(role: Role, cluster: Cluster) -> str:
    """A sentence, with a leading space, if the role was not offered some of the MIG instances. Or ""."""
    offered = models_for(role, cluster)
    if role.gpu_models or all(model in offered for kind, model in cluster.device_groups if kind == GPU):
        return ""
    return " MIG instances do not count, unless gpu_model names them: one process can use only one."


def _most_on_one_node(node_set: NodeSet, resource: str, gpu_models: list[str]) -> int:
    capacities = [capacity for capacity, _ in node_set.all_nodes.distinct_capacities()]
    if resource in (CPU, MEMORY):
        return max(capacity.cpu if resource == CPU else capacity.memory for capacity in capacities)
    models = gpu_models if resource == GPU else [""]
    return max(
        (capacity.free_in((resource, model)) for capacity in capacities for model in models), default=0
    )


def _no_zone_holds(request: Request, node_set: NodeSet) -> str:
    labels = dict.fromkeys(label for node in node_set.cluster.nodes for label in node.labels)
    if request.within not in labels:
        none = "None" if request.nodes else "No node"
        missing = f"{none} of {name_room(request)} has the label {quoted(request.within)}."
        return f"{missing} {suggest(request.within, labels)}"
    if lack := too_few_nodes(request, node_set, request.within):
        need_nodes, able, barred = lack
        return (
            f"The {need_nodes}, but no {request.within} has more than {able:,} that could hold one.{barred}"
        )
    of_it = "them" if request.nodes else "it"
    return (
        f"The job fits {name_room(request)}, but no one {request.within} of {of_it} can hold "
        f"all its tasks ({format_resources(request.ask)})."
    )
