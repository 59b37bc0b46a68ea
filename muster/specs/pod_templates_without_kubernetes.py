"""Pod templates on a back end without pods: their variables are set, and what needs a pod is refused."""

import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from math import ceil
from typing import Any

from muster.specs.errors import CannotRun, Problem, Refusal, join_field, quoted
from muster.specs.job import JobSpec
from muster.specs.launch import Launch, TaskLaunch
from muster.specs.pod_templates import MAIN, Template, typed_template
from muster.specs.pod_variables import REFERENCE, escaped, label_in
from muster.specs.quantities import CPU, MEMORY, Resources

DETAILS_KEY = "pod_variables"
# Linux's limit on the length of one environment variable.
LONGEST_VARIABLE = 2**17

# These keys only place or isolate a pod, so they can be ignored.
_HARMLESS_IN_A_POD = {
    *("containers", "volumes", "nodeSelector", "nodeName", "affinity", "tolerations", "os", "overhead"),
    *(
        "schedulerName",
        "priority",
        "priorityClassName",
        "preemptionPolicy",
        "restartPolicy",
        "readinessGates",
    ),
    *("serviceAccount", "serviceAccountName", "automountServiceAccountToken", "imagePullSecrets"),
    *("securityContext", "runtimeClassName", "hostNetwork", "hostIPC", "hostPID", "hostUsers"),
    *("shareProcessNamespace", "dnsPolicy", "enableServiceLinks"),
}
_HARMLESS_IN_A_CONTAINER = {
    *("name", "env", "volumeMounts", "resources", "imagePullPolicy", "ports", "securityContext"),
    *("readinessProbe", "resizePolicy", "stdin", "stdinOnce", "tty"),
    *("terminationMessagePath", "terminationMessagePolicy"),
}
_ADVICE = {
    "initContainers": "Put their work at the start of the command.",
    "envFrom": "Give the variables in env, or as the job's secrets.",
    "workingDir": "Use the job's workdir.",
}
_ON_EVERY_MACHINE = ("/dev/shm", "/tmp")
_ADDRESSES = dict.fromkeys(("status.podIP", "status.podIPs", "status.hostIP", "status.hostIPs"), "127.0.0.1")
_FIELDS_OF_A_PLACED_TASK = ("metadata.name", "metadata.uid", "spec.nodeName")


def check_templates(
    spec: JobSpec, per_gpu: Resources, cluster: str, *, on_one_machine: bool = True
) -> dict[str, Any]:
    """Checks each role's template, and returns the details that `pod_variables` needs. Raises a `Refusal`."""
    settled = {}
    for name, role in spec.roles.items():
        if not role.pod_template:
            continue
        try:
            template = typed_template(role.pod_template)
            if needs := list(_pod_only_features(template)):
                opening = f"The cluster {cluster} is not Kubernetes, so it"
                raise CannotRun(*(Problem(need.field, f"{opening} {need.message}") for need in needs))
            size = spec.task_size(name, per_gpu)
            amounts = {"requests": size, "limits": size | spec.task_limits(name, per_gpu)}
            settled[name] = list(
                _variables_in(template, amounts, cluster, _ADDRESSES if on_one_machine else {})
            )
        except Refusal as refusal:
            raise refusal.under(f"roles.{name}.pod_template") from None
    return {DETAILS_KEY: settled} if any(settled.values()) else {}


def refuse_templates_with_effect(spec: JobSpec, cluster: str) -> None:
    """As `settle`, for a back end that cannot set a template's variables either, and so refuses them."""
    for name, variables in check_templates(spec, {}, cluster).get(DETAILS_KEY, {}).items():
        if variables:
            first = quoted(variables[0]["name"])
            message = f"The cluster {cluster} is not Kubernetes, so it would not set {first}."
            raise CannotRun.at(f"roles.{name}.pod_template", f"{message} Give it a value in the role's env.")


def _pod_only_features(template: Template) -> Iterator[Problem]:
    """A problem for each part of the template that works only in a real pod."""
    pod = template["spec"]
    yield from _unknown_in(pod, _HARMLESS_IN_A_POD, "spec")
    scratch = {volume.get("name") for volume in pod.get("volumes", ()) if "emptyDir" in volume}
    for position, container in enumerate(pod.get("containers", ())):
        field = join_field("spec.containers", position)
        if container["name"] != MAIN:
            yield Problem(field, "runs no other container. Start that program from the command.")
            continue
        yield from _unknown_in(container, _HARMLESS_IN_A_CONTAINER, field)
        for at, mount in enumerate(container.get("volumeMounts", ())):
            if not (
                mount.get("name") in scratch and mount.get("mountPath", "").rstrip("/") in _ON_EVERY_MACHINE
            ):
                advice = "Remove the mount, and use a path of that machine, or MUSTER_OUTPUT."
                yield Problem(join_field(field, "volumeMounts", at), f"mounts no volumes. {advice}")


def _unknown_in(data: Mapping[str, Any], harmless: set[str], field: str) -> Iterator[Problem]:
    for key in (key for key, value in data.items() if value and key not in harmless):
        yield Problem(f"{field}.{key}", f"has no {key}. {_ADVICE.get(key, 'Remove this.')}")


def _variables_in(
    template: Template, amounts: Mapping[str, Resources], cluster: str, addresses: Mapping[str, str]
) -> Iterator[dict[str, str]]:
    """The template's variables. Each has a `value`, or a `field` that is known once the task is placed."""
    for container in template["spec"].get("containers", ()):
        for position, entry in enumerate(container.get("env", ())):
            source, name = entry.get("valueFrom", {}), entry.get("name", "")
            field = join_field("spec.containers[0].env", position)
            path = source.get("fieldRef", {}).get("fieldPath", "")
            if not name or "=" in name:
                raise CannotRun.at(f"{field}.name", "Write a variable's name, which has no '='.")
            if not source:
                yield {"name": name, "value": entry.get("value", "")}
            elif path in _FIELDS_OF_A_PLACED_TASK:
                yield {"name": name, "field": path}
            elif (value := addresses.get(path) or _value_from(source, path, template, amounts)) is not None:
                yield {"name": name, "value": escaped(value)}
            else:
                lacks = path or source.get("resourceFieldRef", {}).get("resource") or next(iter(source))
                message = f"The cluster {cluster} is not Kubernetes, so it has no {quoted(lacks)}."
                raise CannotRun.at(
                    field, f"{message} Give the variable a value, or list it in the job's secrets."
                )


def _value_from(
    source: Mapping[str, Any], path: str, template: Template, amounts: Mapping[str, Resources]
) -> str | None:
    if label := label_in(path):
        return str(template.get("metadata", {}).get(label[0], {}).get(label[1], ""))
    if not (reference := source.get("resourceFieldRef")):
        return None
    from kubernetes.utils import parse_quantity  # It is slow to load.

    side, _, resource = reference.get("resource", "").partition(".")
    with suppress(ValueError, ArithmeticError):
        # A saved manifest has a divisor of 0, which stands for 1.
        divisor = parse_quantity(reference.get("divisor", "1")) or 1
        if side in amounts and resource in (CPU, MEMORY):
            return str(ceil(amounts[side].get(resource, 0) / (divisor * (1000 if resource == CPU else 1))))
    return None


def pod_variables(launch: Launch, task: TaskLaunch, given: Mapping[str, str]) -> dict[str, str]:
    """The variables from the role's template. They can refer to `given`, and the task's `env` wins."""
    member = task.member
    entries: Sequence[Mapping[str, str]] = launch.details.get(DETAILS_KEY, {}).get(member.role, ())
    pod = f"muster-{launch.gang.key}-{member.name}"
    uid = str(uuid.uuid5(uuid.NAMESPACE_DNS, f"{pod}-{member.run}"))
    fields, variables = (
        dict(zip(_FIELDS_OF_A_PLACED_TASK, (pod, uid, member.node), strict=True)),
        dict[str, str](),
    )
    for entry in (entry for entry in entries if entry["name"] not in task.env):
        known = {**given, **variables}
        variables[entry["name"]] = (
            fields[entry["field"]] if "field" in entry else _expand(entry["value"], known)
        )
    return variables


def _expand(text: str, known: Mapping[str, str]) -> str:
    """Replaces each $(NAME). It stops early once the text is too long for a task to start with."""
    expanded, done = "", 0
    for found in REFERENCE.finditer(text):
        if len(expanded) > LONGEST_VARIABLE:
            break
        expanded += text[done : found.start()] + (known.get(found[1], found[0]) if found[1] else "$")
        done = found.end()
    return expanded + text[done:]
