"""Finds what a job asks for and TonY does not support. Some of it is refused, and the rest gets a note."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from muster.specs.errors import Problem, quoted
from muster.specs.frameworks import deciding_tasks, finishing_tasks
from muster.specs.frameworks.base import tasks_of
from muster.specs.job import JobSpec
from muster.specs.quantities import CPU, GPU, MEMORY, MIB, WHOLE, format_amount, is_device
from muster.specs.ray import RAY
from muster.specs.spark import SPARK
from muster.specs.tony_export.role_layout import Layout, container_of

_JAVA_INT = 2**31 - 1
# Role names that TonY uses in its own keys, as in tony.am.memory.
_TAKEN_NAMES = ("am", "containers")
_IMPOSSIBLE = {
    "secrets": "TonY has no secrets, and shows a job's settings to others. Read them from a file instead.",
    "setup": "TonY runs nothing before a job's tasks. Remove this, and start the command with it.",
    "upload": "TonY cannot fetch an upload. Remove this, and give the folder to its client as -src_dir.",
    "after": "TonY cannot wait for other jobs. Remove this, and start the job once they have succeeded.",
    "after_end": "TonY cannot wait for other jobs. Remove this, and start the job once they have ended.",
    "after_failure": "TonY cannot wait for other jobs. Remove this, and start the job if one fails.",
    "slurm": "TonY cannot run a Slurm script. Write its command as a job of its own.",
    "nodes": "TonY cannot choose nodes by name. Remove this.",
    "hold": "TonY cannot hold a job. Remove this, and start the job later.",
    "sweep": "A tony.xml holds one job. Remove this, and convert each point with its values in env.",
    "not_before": "TonY cannot wait for a time. Remove this, and start the job then.",
    "in_place": "TonY cannot run a job on your own machine. Remove this.",
}
_LEFT_OUT = {
    "cluster": "TonY's client takes the cluster from HADOOP_CONF_DIR.",
    "priority": "TonY gives a job no priority.",
    "grace": "YARN decides how long a task has to stop.",
    "preemption": "YARN's queues decide what is preempted.",
    "within": "TonY cannot keep the tasks together.",
}


def obstacles(spec: JobSpec) -> Iterator[Problem]:
    """The settings that stop the export, since the job would do something else without them."""
    if spec.framework == SPARK:
        yield Problem("framework", "TonY does not run Spark. Use spark-submit --master yarn.")
        return
    if spec.framework == RAY:
        yield Problem("framework", "Only Muster can start this job's Ray cluster, so it has no tony.xml.")
        return
    yield from (Problem(key, why) for key, why in _IMPOSSIBLE.items() if getattr(spec, key))
    if spec.on_time_limit == "requeue":
        yield Problem("on_time_limit", "TonY cannot requeue a job. Remove this.")
    if spec.has_own_stop_signal:
        yield Problem("stop_signal", "YARN stops TonY's tasks with SIGTERM. Remove this.")
    if spec.workdir and not spec.workdir.startswith("/"):
        yield Problem("workdir", "A YARN container does not know your home. Write an absolute path.")
    for field, seconds in {"time_limit": spec.time_limit, "gang.timeout": _gang_timeout(spec)}.items():
        if seconds and seconds * 1000 > _JAVA_INT:
            yield Problem(field, "TonY counts no further than 24 days. Shorten this, or remove it.")
    images = {f"roles.{name}.image": role.image for name, role in spec.roles.items()}
    for field, text in {"queue": spec.queue, "image": spec.image, **images}.items():
        if text and not re.fullmatch(r"[\w./:@-]+", text, re.ASCII):
            yield Problem(field, f"YARN cannot take {quoted(text)}. Use letters, digits and . / : @ _ -")
    for name in spec.roles:
        yield from _obstacles_in(spec, name)


def _gang_timeout(spec: JobSpec) -> float | None:
    return spec.gang.timeout if spec.gang.on_timeout == "fail" else None


def _obstacles_in(spec: JobSpec, name: str) -> Iterator[Problem]:
    role, field = spec.roles[name], f"roles.{name}"
    if not re.fullmatch("[a-z]+", name):
        yield Problem(field, "A role's name under TonY has only the letters a to z. Rename it.")
    if name in _TAKEN_NAMES:
        yield Problem(field, f"TonY keeps the name '{name}' for itself. Rename the role.")
    if spec.runs_entry_point(name):
        yield Problem(f"{field}.command", "TonY does not run an image's own program. Give a command.")
    for kind, amount in role.resources.items():
        if amount and is_device(kind) and kind != GPU:
            yield Problem(f"{field}.resources.{kind}", "TonY asks for no devices other than GPUs.")
    if container_of(spec, name).mebibytes > _JAVA_INT:
        yield Problem(f"{field}.resources.{MEMORY}", "TonY can only ask for less than 2Pi.")
    if role.gpu_model:
        advice = f"Remove this, and give its client -conf tony.{name}.node-label=LABEL."
        yield Problem(f"{field}.gpu_model", f"TonY cannot ask for a model. {advice}")
    if role.ports:
        yield Problem(f"{field}.ports", "TonY opens no named ports. Remove this.")
    if needed := _needed_pod_features(role.pod_template or {}):
        advice = "Remove them. Folders of the nodes go in -conf tony.docker.containers.mount."
        yield Problem(f"{field}.pod_template", f"TonY has no pods, and so no {needed}. {advice}")


def _needed_pod_features(template: Mapping[str, Any]) -> str:
    """Names the parts of a pod template that the program needs. Selectors and labels are not among them."""
    if not isinstance(pod := template.get("spec"), dict):
        return ""
    containers = pod["containers"] if isinstance(pod.get("containers"), list) else []
    needed = [key for key in ("volumes", "initContainers") if pod.get(key)]
    needed += ["sidecars"] * (len(containers) > 1)
    for key in ("env", "envFrom", "workingDir"):
        needed += [key] * any(
            isinstance(container, dict) and bool(container.get(key)) for container in containers
        )
    return " or ".join(needed)


def differences(spec: JobSpec, layout: Layout) -> Iterator[Problem]:
    """Notes on the settings that are left out or changed, and without which the job does the same work."""
    for key, why in _LEFT_OUT.items():
        if getattr(spec, key) != JobSpec.model_fields[key].default:
            yield Problem(key, f"This was left out. {why}")
    if spec.gang.timeout and not _gang_timeout(spec):
        yield Problem("gang", "The timeout was left out. TonY cannot requeue a job, so it goes on waiting.")
    if name := spec.elastic_role:
        yield Problem(f"roles.{name}.max_replicas", "This was left out. TonY keeps a job at its replicas.")
    if spec.time_limit and spec.retries:
        yield Problem("retries", "TonY also retries an attempt that ran out of time.")
    deciding, finishing = deciding_tasks(spec), finishing_tasks(spec)
    for name, members in layout.roles.items():
        if name in layout.awaited and not tasks_of(spec, *members) <= deciding:
            yield Problem(f"roles.{name}", "TonY waits for every one of these tasks, so each has to exit.")
        elif name not in layout.awaited and spec.finish_timeout and tasks_of(spec, *members) & finishing:
            yield Problem(
                f"roles.{name}", "TonY gives these tasks no time to finish once the job has succeeded."
            )
    for name in spec.roles:
        yield from _differences_in(spec, name)


def _differences_in(spec: JobSpec, name: str) -> Iterator[Problem]:
    role, field = spec.roles[name], f"roles.{name}"
    container = container_of(spec, name)
    given = {MEMORY: container.mebibytes * MIB, CPU: container.vcores * WHOLE, GPU: container.gpus * WHOLE}
    for kind, amount in given.items():
        if role.resources.get(kind, amount) != amount:
            whole = f"{container.mebibytes:,} MiB" if kind == MEMORY else format_amount(kind, amount)
            yield Problem(f"{field}.resources.{kind}", f"This was rounded up to {whole}.")
    if any(most > given[kind] for kind, most in (role.limits or {}).items()):
        yield Problem(f"{field}.limits", "The limits were left out. YARN holds a task to what it asks for.")
    if role.restart != "never" and role.max_restarts:
        yield Problem(f"{field}.restart", "TonY restarts no single task. Only `retries` start a job again.")
    if role.pod_template:
        yield Problem(f"{field}.pod_template", "What this says of the pod was left out. TonY has no pods.")
