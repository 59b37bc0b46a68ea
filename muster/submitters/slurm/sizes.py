"""Sizes tasks so that Muster reserves exactly what Slurm allocates for them."""

from collections.abc import Collection, Mapping
from math import ceil, lcm

from muster.specs.gpu_models import is_mig, model_matches
from muster.specs.job import JobSpec, RoleSpec
from muster.specs.quantities import CPU, GPU, MEMORY, MIB, WHOLE, Resources, format_amount
from muster.submitters.slurm.controller import SlurmNode
from muster.submitters.slurm.nodes import gpu_model, why_unusable
from muster.submitters.slurm.settings import SlurmSettings

LEAST_MEBIBYTES = 256
"""The node's agent runs in the same Slurm job."""
_FOR_GPU_TASKS = 0.9
"""The part of a node that its GPUs' default shares add up to."""
_USUAL_MEBIBYTES = 1024
# While Slurm is silent. An even number of CPUs is exact with one thread a core, and with two.
_GUESSED_CORE, _GUESSED_MEBIBYTES_PER_GPU, _GUESSED_MEBIBYTES_PER_CPU = 2, 8192, 1024


def task_sizes(
    spec: JobSpec, settings: SlurmSettings, nodes: Mapping[str, SlurmNode]
) -> tuple[dict[str, Resources], list[str]]:
    """Returns each role's size, and notes for the user. `nodes` is empty if the controller is silent."""
    core = lcm(*(node.cpus_per_core for node in nodes.values())) if nodes else _GUESSED_CORE
    most_per_cpu = next((node.max_mebibytes_per_cpu for node in nodes.values()), None)
    # A small node that the job cannot get must not make its default share small.
    allowed = [node for node in nodes.values() if not spec.nodes or node.name in spec.nodes]
    usable = [node for node in allowed if not why_unusable(node)]
    sizes: dict[str, Resources] = {}
    notes = []
    for name, role in spec.roles.items():
        asked = spec.task_size(name, settings.per_gpu) | spec.task_limits(name, settings.per_gpu)
        gpus = ceil(asked.get(GPU, 0) / WHOLE)
        named = {*role.resources, *(settings.per_gpu if gpus else ())}
        cpus, mebibytes = ceil(asked.get(CPU, 0) / WHOLE), ceil(asked.get(MEMORY, 0) / MIB)
        fitting = [node for node in allowed if 0 < gpus <= _usable(node, role)]
        shares = [
            (node, gpus / _gpus(node)) for node in [n for n in fitting if not why_unusable(n)] or fitting
        ]
        if CPU not in named and shares:
            cpus = min(int(node.cpus * part * _FOR_GPU_TASKS) for node, part in shares) // core * core
        cpus = max(ceil(cpus / core), 1) * core
        if MEMORY not in named:
            if shares:
                share = min(int(node.mebibytes * part * _FOR_GPU_TASKS) for node, part in shares)
            else:
                share = gpus * _GUESSED_MEBIBYTES_PER_GPU or _share_by_cpus(cpus, usable or allowed)
            share = min(share, cpus * most_per_cpu) if most_per_cpu else share
            # Spark sizes its heap from the usual default.
            mebibytes = max(share, mebibytes) if spec.spark else share
        mebibytes = max(mebibytes, LEAST_MEBIBYTES)
        if most_per_cpu and mebibytes > cpus * most_per_cpu:
            cpus = ceil(mebibytes / (most_per_cpu * core)) * core
            why = f"Slurm gives at most {format_amount(MEMORY, most_per_cpu * MIB)} for each CPU"
            notes.append(f"Each task of {name} takes {format_amount(CPU, cpus * WHOLE)}: {why}.")
        elif CPU in named and cpus * WHOLE != asked.get(CPU):
            notes.append(
                f"Each task of {name} takes {format_amount(CPU, cpus * WHOLE)}: Slurm gives whole cores."
            )
        if MEMORY not in named and not nodes:
            guess = format_amount(MEMORY, mebibytes * MIB)
            notes.append(
                f"Slurm does not answer, so each task of {name} gets {guess} in place of a share of a node. "
                "It is killed if it uses more."
            )
        sizes[name] = asked | {CPU: cpus * WHOLE, MEMORY: mebibytes * MIB}
    return sizes, notes


def _gpus(node: SlurmNode) -> int:
    return sum(count for (kind, _), count in node.gres.items() if kind == GPU)


def _usable(node: SlurmNode, role: RoleSpec) -> int:
    """How many of the node's GPUs one task of the role could have."""
    models = [
        gpu_model(its_type)
        for kind, its_type in node.gres
        if kind == GPU
        for _ in range(node.gres[kind, its_type])
    ]
    if role.gpu_model:
        return sum(any(model_matches(typed, model) for typed in role.gpu_model) for model in models)
    # Without a model, a task gets a MIG slice only on a node that has no whole card, and only one.
    return sum(not is_mig(model) for model in models) or min(len(models), 1)


def _share_by_cpus(cpus: int, nodes: Collection[SlurmNode]) -> int:
    """No less than on other back ends, if the node has that much."""
    return min(
        (
            max(node.mebibytes * cpus // node.cpus, min(_USUAL_MEBIBYTES, node.mebibytes))
            for node in nodes
            if node.cpus >= cpus
        ),
        default=cpus * _GUESSED_MEBIBYTES_PER_CPU,
    )
