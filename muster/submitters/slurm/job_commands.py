"""Submits, changes and cancels an attempt's Slurm jobs, as their owner."""

import re
import shlex
import sys
import time
from collections.abc import Collection, Mapping, Sequence
from math import ceil, inf

from muster.specs.launch import BatchScript, Launch, TaskLaunch
from muster.specs.quantities import CPU, MEMORY, MIB, WHOLE
from muster.submitters.local.run_as import actions
from muster.submitters.outcomes import Refused, TurnedAway, Unreachable
from muster.submitters.slurm.attempt_records import AttemptRecord
from muster.submitters.slurm.controller import SlurmNode
from muster.submitters.slurm.node import file_names
from muster.submitters.slurm.node.steps import agent_command
from muster.submitters.slurm.nodes import gres_option
from muster.submitters.slurm.orders import nodes_of
from muster.submitters.slurm.settings import SlurmSettings
from muster.submitters.slurm.sizes import LEAST_MEBIBYTES

COMMAND_SECONDS = 30
_BEFORE_A_RESERVATION = 120
_NO_ANSWER = re.compile(
    r"(?i)unable to contact|timed out|zero bytes|communication|did not answer|temporarily"
)
_PERMANENT = re.compile(
    r"(?i)invalid (account|qos|partition|generic|wckey)|permission denied|not permitted|option"
    r"|cannot act as|no such file"
)


def job_options(
    launch: Launch, tasks: Mapping[str, Sequence[TaskLaunch]], nodes: Mapping[str, SlurmNode]
) -> list[str]:
    """The options for one Slurm job that has room for these tasks, by node. Raises `TurnedAway`."""
    if unknown := tasks.keys() - nodes.keys():
        raise TurnedAway(f"The partition no longer has the node {min(unknown)}.")
    cpus, memory = _cpus_and_mebibytes(tasks)
    options = [f"--nodelist={','.join(tasks)}", f"--nodes={len(tasks)}", f"--mem={memory}M"]
    if gres := _gres(launch, tasks):
        # Muster counts CPUs by the node, so Slurm must not insist on those beside the GPUs.
        options += [f"--gres={gres}", "--gres-flags=disable-binding"]
    if launch.batch:
        return [*options, f"--mincpus={cpus}", *_script_options(launch.batch, len(tasks))]
    return [*options, f"--cpus-per-task={cpus}", f"--job-name=muster-{launch.gang.job_id}", "--no-requeue"]


def _cpus_and_mebibytes(tasks: Mapping[str, Sequence[TaskLaunch]]) -> tuple[int, int]:
    sizes = [task.member.size for task in next(iter(tasks.values()))]
    cpus = sum(max(ceil(size.get(CPU, 0) / WHOLE), 1) for size in sizes)
    # To Slurm, no memory at all means all of the node's.
    return cpus, sum(max(ceil(size.get(MEMORY, 0) / MIB), LEAST_MEBIBYTES) for size in sizes)


def _gres(launch: Launch, tasks: Mapping[str, Sequence[TaskLaunch]]) -> str:
    if len(asked := {gres_option(_devices(given)) for given in tasks.values()}) > 1:
        # One job has one --gres. The nodes differ in their models, so the script has named none.
        return ",".join(f"{kind}:{len(all)}" for kind, all in _devices(launch.tasks[:1]).items() if all)
    return asked.pop()


def _devices(tasks: Sequence[TaskLaunch]) -> dict[str, list[str]]:
    devices: dict[str, list[str]] = {}
    for task in tasks:
        for kind, addresses in task.member.devices.items():
            devices.setdefault(kind, []).extend(addresses)
    return devices


def _script_options(batch: BatchScript, nodes: int) -> list[str]:
    spec = batch.spec
    counts = {
        "ntasks": spec.ntasks,
        # Otherwise Slurm could put more tasks on a node than Muster has reserved room for.
        "ntasks-per-node": spec.ntasks_per_node or (spec.ntasks and nodes > 1 and ceil(spec.ntasks / nodes)),
        "cpus-per-task": spec.cpus_per_task,
    }
    options = [f"--{name}={count}" for name, count in counts.items() if count]
    return [*options, f"--job-name={batch.name}", "--requeue" if spec.requeue else "--no-requeue"]


def longest_run(launch: Launch, max_time: float | None, reserved_at: float) -> float | None:
    """The Slurm job's own limit. Only an admin can raise it, so it is the longest that starts now.

    Raises `TurnedAway`.
    """
    if (left := reserved_at - time.time() - _BEFORE_A_RESERVATION) >= (max_time or inf):
        return max_time
    if left < max(launch.time_limit or 0, _BEFORE_A_RESERVATION):
        start = time.strftime("%F %R UTC", time.gmtime(reserved_at))
        raise TurnedAway(f"It would not end before {start}, when Slurm has reserved one of its nodes.")
    return left


def submit(settings: SlurmSettings, record: AttemptRecord, node: str, options: Sequence[str]) -> str:
    """Returns the job's id. After `Unreachable`, Slurm may have the job all the same."""
    # The job's work folder names its attempt, since a job's command cannot be changed for the next one.
    # Only the name counts: if that folder is gone, Slurm starts the job in /tmp, where anyone can write.
    agent = shlex.join([*agent_command(f"{__package__}.node.main"), str(record.folder.path.parent)])
    argv = [
        *("sbatch", *settings.sbatch_options, f"--time={_minutes(record)}"),
        *(f"--partition={settings.partition}", *options, "--parsable", "--export=ALL"),
        *(f"--chdir={record.folder.path}", f"--output={_output(record, node)}", "--open-mode=append"),
        f'--wrap=umask 022; cd /; exec {agent}/"${{OLDPWD##*/}}"',
    ]
    if found := re.search(r"(?m)^(\d+)(;|$)", run(settings, record.account, *argv)):
        return found[1]
    raise TurnedAway("sbatch gave no job id")


def unchangeable(settings: SlurmSettings, launch: Launch) -> list[str]:
    """What `changes_for` cannot set. Empty for a job that Slurm would not requeue."""
    if not (launch.home and launch.batch and launch.batch.spec.requeue):
        return []
    return [launch.home.label, sys.executable, settings.state_folder, *settings.sbatch_options]


def changes_for(settings: SlurmSettings, record: AttemptRecord, launch: Launch) -> list[str]:
    """What `scontrol update` has to set, for the job of a script's earlier attempt to run this one."""
    cpus, memory = _cpus_and_mebibytes(tasks := nodes_of(launch))
    fields = {
        "MinCPUsNode": cpus,
        "MinMemoryNode": memory,
        "Partition": settings.partition,
        "ReqNodeList": ",".join(tasks),
        "Gres": _gres(launch, tasks),
        "TimeLimit": _minutes(record),
        "WorkDir": record.folder.path,
        "StdOut": _output(record, next(iter(tasks))),
        # Slurm would let a requeued job wait for two minutes.
        "StartTime": "now",
    }
    return [f"{name}={value}" for name, value in fields.items() if value]


def _minutes(record: AttemptRecord) -> str:
    return str(int(record.slurm_limit // 60)) if record.slurm_limit else "UNLIMITED"


def _output(record: AttemptRecord, node: str) -> str:
    return str(record.folder.path / node / file_names.AGENT_OUTPUT).replace("%", "%%")


def run(settings: SlurmSettings, account: str, *argv: str) -> str:
    """Returns what it printed. Raises `Unreachable`, `Refused` or `TurnedAway`."""
    done = actions.run(account, argv, settings.command_env, COMMAND_SECONDS)
    if not done.code:
        return done.output
    why = " ".join(done.errors.replace(f"{argv[0]}: error: ", "").split()) or f"{argv[0]} failed"
    raise (Unreachable if _NO_ANSWER.search(why) else Refused if _PERMANENT.search(why) else TurnedAway)(why)


def cancel(settings: SlurmSettings, account: str, job_ids: Collection[str]) -> None:
    done = actions.run(account, ["scancel", "--quiet", *job_ids], settings.command_env, COMMAND_SECONDS)
    if done.code:
        raise Unreachable(done.last_error)
