"""Pods that stand for a waiting gang's tasks, so that the cluster's autoscaler adds nodes for them."""

from collections.abc import Iterable, Iterator
from math import ceil

from muster.specs.gpu_models import model_matches
from muster.specs.node_rules import NODE_NAME, Condition, NodeRules, Requirement
from muster.specs.pod_templates import MAIN, OWN_PREFIX
from muster.submitters.kubernetes import gate, manifests, names
from muster.submitters.kubernetes.amounts import quantities
from muster.submitters.kubernetes.api import Object
from muster.submitters.kubernetes.rules import REQUIRED, as_affinity, as_tolerations
from muster.submitters.kubernetes.settings import KubernetesSettings
from muster.submitters.protocol import Demand

# Those that tell the autoscaler what kind of node is wanted, or let the pod run at all.
_FROM_THE_TASK = ("imagePullSecrets", "priorityClassName", "schedulerName")


def placeholder_pods(
    demand: Demand, settings: KubernetesSettings, owner: str, known_models: Iterable[str]
) -> Iterator[Object]:
    labels = {names.OWNER: owner, names.PLACEHOLDER: str(demand.job_id)}
    models = sorted({*known_models, *settings.gpu_models})
    for role in demand.spec.roles:
        spec = _spec(demand, role, settings, models)
        if demand.spec.within:
            together = {"labelSelector": {"matchLabels": labels}, "topologyKey": demand.spec.within}
            spec["affinity"]["podAffinity"] = {REQUIRED: [together]}
        for index in range(demand.spec.roles[role].replicas):
            name = names.dns_label(f"{OWN_PREFIX}-room-{owner}-job{demand.job_id}-{role}-{index}")
            yield {"metadata": manifests.metadata(labels, {}, {}) | {"name": name}, "spec": spec}


def _spec(demand: Demand, role: str, settings: KubernetesSettings, models: list[str]) -> Object:
    rules = demand.tailoring.rules.get(role, NodeRules())
    conditions = [Condition(NODE_NAME, "NotIn", (node,)) for node in demand.avoid]
    if typed := demand.spec.roles[role].gpu_model:
        matching = [model for model in models if any(model_matches(one, model) for one in typed)]
        as_labels = ["-".join(one.split()) for one in typed]
        conditions.append(Condition(settings.gpu_model_label, "In", tuple(matching or as_labels)))
    size = quantities(demand.tailoring.sizes[role], settings.resources)
    task = demand.tailoring.details["pods"][role]["spec"]
    container = {
        "name": MAIN,
        "image": settings.helper_image,
        # It ends by itself, should Muster never come back.
        "command": ["sh", "-c", f"trap exit TERM; sleep {ceil(settings.grow_timeout)} & wait"],
        "resources": {"requests": size, "limits": size},
        "securityContext": gate.harmless({}),
    }
    return {key: task[key] for key in _FROM_THE_TASK if key in task} | {
        "containers": [container],
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": 0,
        "automountServiceAccountToken": False,
        "nodeSelector": settings.node_selector,
        "affinity": as_affinity([*rules.requirements, Requirement("", (tuple(conditions),))]),
        "tolerations": as_tolerations(rules),
    }
