"""Builds the orders that tell a node's agent which tasks to run."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from secrets import token_hex
from typing import Any

from muster.specs.launch import Launch, TaskLaunch
from muster.specs.quantities import GPU, MEMORY
from muster.specs.stop_signals import STOP_SIGNALS
from muster.submitters.local.containers.engine import Engine
from muster.submitters.local.process.own_python import isolated_command
from muster.submitters.local.process.spawn import Program
from muster.submitters.local.slurm.program import with_script
from muster.submitters.local.task_requests import TaskRequests
from muster.submitters.slurm.nodes import gpu_type
from muster.submitters.slurm.settings import SlurmSettings

# When a job runs out of memory, the kernel then kills one of its tasks, and not the agent that reports it.
_OOM_SCORE_ADJ = 500
# The variables of a script that Slurm would not get right, since it knows the job as a new and single one.
_NOT_FROM_SLURM = ("SLURM_ARRAY_", "SLURM_RESTART_COUNT", "SLURM_SUBMIT_", "SLURM_GPUS_PER_TASK")


def nodes_of(launch: Launch) -> dict[str, list[TaskLaunch]]:
    by_node: dict[str, list[TaskLaunch]] = {}
    for task in launch.tasks:
        by_node.setdefault(task.member.node, []).append(task)
    return by_node


def first_orders(
    requests: TaskRequests, tasks: Sequence[TaskLaunch], ports: Mapping[str, int], settings: SlurmSettings
) -> dict[str, Any]:
    """`tasks` are those of one node. `ports` are the gang's, each named for its task first."""
    launch, names = requests.launch, {task.member.name for task in tasks}
    return restart_orders(requests, tasks, settings) | {
        "key": launch.gang.key,
        "nodes": list(nodes_of(launch)),
        "is_script": bool(launch.batch),
        "ports": [port for name, port in ports.items() if name.partition(" ")[0] in names],
        "time_limit": launch.time_limit,
        "grace": launch.grace,
        "log_size": requests.log_size,
        "machine_env": requests.machine_env,
        "sample_interval": settings.sample_interval,
    }


def restart_orders(
    requests: TaskRequests, tasks: Sequence[TaskLaunch], settings: SlurmSettings
) -> dict[str, Any]:
    return {"tasks": {task.member.name: _task_orders(requests, task, settings) for task in tasks}}


def _task_orders(requests: TaskRequests, task: TaskLaunch, settings: SlurmSettings) -> dict[str, Any]:
    launch, gpus = requests.launch, task.member.devices.get(GPU, ())
    # Slurm chooses the node that runs a script, so each node gets the first task's program.
    own = min(launch.tasks, key=lambda other: other.member.index) if launch.batch else task
    program, script_socket = requests.program(own), f"muster-{token_hex(16)}" if launch.batch else ""
    if launch.batch:
        program = _with_script(program, launch, own, settings, script_socket)
    # The node fills in its own engine.
    container = task.image and requests.container(task, program, Engine(program="", account="", env={}))
    request = requests.fields(task) | {
        "program": vars(program),
        "confinement": {"memory_limit": requests.limits(task).get(MEMORY), "oom_score_adj": _OOM_SCORE_ADJ},
        "container": vars(container) if container else None,
        "script_socket": script_socket,
    }
    return {"request": request, "restarts_from": task.restarts_from, "gpu_types": list(map(gpu_type, gpus))}


def _with_script(
    program: Program, launch: Launch, task: TaskLaunch, settings: SlurmSettings, socket: str
) -> Program:
    assert launch.batch
    local = with_script(program, launch, task, settings.name, socket)
    orders = json.loads(local.stdin) | {
        "nodes": list(nodes_of(launch)),
        "grace": launch.grace,
        "stop_signal": STOP_SIGNALS[task.stop_signal],
        "path": settings.command_env.get("PATH", ""),
        # sbatch got these only to spread the tasks as Muster has. Lightning looks at which are set.
        "unset": ["SLURM_NTASKS_PER_NODE"] * (not launch.batch.spec.ntasks_per_node),
    }
    stand_ins = orders["allocation"]["variables"]
    env = {
        name: value
        for name, value in local.env.items()
        if name not in stand_ins or name.startswith(_NOT_FROM_SLURM)
    }
    argv = [*isolated_command(f"{__package__}.node.script"), *(task.declared or ())]
    return replace(local, argv=argv, env=env, stdin=json.dumps(orders))
