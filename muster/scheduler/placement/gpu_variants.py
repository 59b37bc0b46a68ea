"""The variants of a request: one for each way to choose a GPU model for each of its roles."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, islice, product

from muster.scheduler.model.node_capacity import CARDS_AND_INSTANCES, NO_DEVICES, Batch, DeviceGroup, Need
from muster.scheduler.model.snapshot import Cluster, Request, Role
from muster.specs.gpu_models import is_mig, model_matches, model_resource
from muster.specs.node_rules import Condition, NodeRules, node_list_label
from muster.specs.quantities import CPU, GPU, MEMORY, WHOLE, Resources, is_device

# The most combinations of models to try, besides those that put every role on the same model.
MAX_MODEL_MIXES = 64


@dataclass(frozen=True, eq=False)
class Variant:
    """A request with a GPU model chosen for each role."""

    roles: Sequence[tuple[Role, Need]]
    """The largest task first."""
    usage: Resources
    """What the gang counts against quota, with each GPU under gpu/MODEL too."""
    device_groups: frozenset[DeviceGroup]
    batch: Batch
    """The need and the number of each role's tasks. Variants with equal batches fit in the same room."""


def variants_of(request: Request, cluster: Cluster) -> list[Variant]:
    """The same objects each time, as long as the cluster has the same device groups."""
    if request.nodes:
        cluster = cluster.open_to(request)
    known: dict[tuple[DeviceGroup, ...], list[Variant]] = request.known_variants
    if (variants := known.get(cluster.device_groups)) is None:
        variants = known.setdefault(cluster.device_groups, _variants(request, cluster))
    return variants


def _variants(request: Request, cluster: Cluster) -> list[Variant]:
    choices = [models_for(role, cluster) if GPU in role.size else [""] for role in request.roles]
    on_gpus = [models for role, models in zip(request.roles, choices, strict=True) if GPU in role.size]
    uniform = (
        tuple(model if GPU in role.size else "" for role in request.roles)
        for model in chain(*on_gpus[:1])
        if all(model in models for models in on_gpus)
    )
    chosen = dict.fromkeys(chain(uniform, islice(product(*choices), MAX_MODEL_MIXES)))
    return [_variant(request, models) for models in chosen]


def models_for(role: Role, cluster: Cluster) -> list[str]:
    models = [model for kind, model in cluster.device_groups if kind == GPU]
    if role.gpu_models:
        return [model for model in models if any(model_matches(typed, model) for typed in role.gpu_models)]
    return [model for model in models if not is_mig(model) or _takes_unnamed_instance(role, model, cluster)]


def _takes_unnamed_instance(role: Role, model: str, cluster: Cluster) -> bool:
    """A role that names no model gets a MIG instance only on a node without whole cards, and only one.

    One CUDA process cannot use two.
    """
    return role.size[GPU] <= WHOLE and any(
        (GPU, model) in layout.positions and CARDS_AND_INSTANCES not in layout.labels
        for layout in cluster.layout_counts
    )


def need_of(role: Role, model: str) -> Need:
    kinds = sorted(filter(is_device, role.size))
    devices = tuple(((kind, model if kind == GPU else ""), role.size[kind]) for kind in kinds)
    return Need(role.size.get(CPU, 0), role.size.get(MEMORY, 0), devices, _rules_with(role, model))


def _rules_with(role: Role, model: str) -> NodeRules | None:
    rules = role.rules
    if role.nodes:
        named = Condition(node_list_label(role.nodes), "Exists")
        rules = (rules or NodeRules()).requiring("its list of nodes", named)
    if rules and (label := rules.gpu_model_label):
        same = Condition(label, "DoesNotExist"), Condition(label, "In", (model,))
        rules = rules.requiring("its GPU resource", *same)
    if is_mig(model) and not role.gpu_models:
        only_instances = Condition(CARDS_AND_INSTANCES, "DoesNotExist")
        rules = (rules or NodeRules()).requiring("its need for a whole GPU", only_instances)
    return rules


def _variant(request: Request, models: Sequence[str]) -> Variant:
    usage, roles = Counter(request.ask), []
    for role, model in zip(request.roles, models, strict=True):
        roles.append((role, need_of(role, model)))
        if GPU in role.size:
            usage[model_resource(model)] += role.replicas * role.size[GPU]
    roles.sort(key=lambda pair: _size_key(pair[1]), reverse=True)
    device_groups = frozenset(device_group for _, need in roles for device_group, _ in need.devices)
    batch = tuple((need, role.replicas) for role, need in roles)
    return Variant(roles, dict(usage), device_groups or frozenset({NO_DEVICES}), batch)


def _size_key(need: Need) -> tuple[int, int, int, bool]:
    # Of equal tasks, those that need a node each go first, or the others would fill up their nodes.
    return sum(amount for _, amount in need.devices), need.cpu, need.memory, need.apart
