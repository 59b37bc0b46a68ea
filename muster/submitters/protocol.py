"""The API of a submitter: the plugin that runs Muster's tasks on one kind of back end.

Start at `Submitter`, at the end of this file: it has the required core. The `...Capability` classes before it
hold the optional parts. This module also exports all that the methods take and return.

A submitter holds no policy, and keeps nothing only in memory. Its methods may be called from several threads
and processes at once. Any exception but `Refused` and `TurnedAway` is taken to mean that the back end is
unreachable for now, and the call is repeated later.
"""

import hashlib
import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from muster.specs import pod_templates_without_kubernetes
from muster.specs.clusters import ClusterSpec
from muster.specs.job import JobSpec
from muster.specs.launch import Address, Gang, Home, Launch, Port
from muster.specs.node_rules import NodeRules
from muster.specs.quantities import Resources
from muster.submitters.findings import Finding
from muster.submitters.folder_sizes import FolderSize
from muster.submitters.key_value_store import MemoryNotes, Notes
from muster.submitters.outcomes import Cause, Exit, Refused, TurnedAway, Unreachable
from muster.submitters.outputs import OutputFolder, Outputs
from muster.submitters.readings import DeviceReading, Readings, TaskReading
from muster.submitters.reports import DeviceReport, Governed, LogPage, NodeReport, Observation, TaskReport
from muster.submitters.streams import Caller, Command, TaskRun
from muster.submitters.workloads import WorkloadJob, WorkloadRole

__all__ = [
    "STOP_KEPT_SECONDS",
    "Arrival",
    "Caller",
    "Cause",
    "Command",
    "Context",
    "Demand",
    "DeviceReading",
    "DeviceReport",
    "Exit",
    "Finding",
    "FolderSize",
    "Governed",
    "LogPage",
    "NodeReport",
    "Notes",
    "Observation",
    "Origin",
    "OutputFolder",
    "Outputs",
    "Readings",
    "Refused",
    "Submitter",
    "Tailoring",
    "TaskReading",
    "TaskReport",
    "TaskRun",
    "TurnedAway",
    "Unreachable",
]

STOP_KEPT_SECONDS = 7 * 86400
"""How long to remember that a forgotten attempt was stopped. No earlier `start` can arrive this late."""


@dataclass(frozen=True, kw_only=True)
class Context:
    """What Muster gives a submitter besides its cluster's settings."""

    state_dir: Path
    """A folder for this submitter's own files, shared by all clusters that use it. It may not exist yet."""
    work_dir: Path
    """Where tasks that run on the server's machine get their fresh folders."""
    log_size: int
    """The most output worth keeping for one task."""
    installation: str = ""
    """An id that tells this Muster's tasks from those of another on the same back end."""
    public_url: str = ""
    """Where users reach the server, if an admin has said."""
    private_folders: Sequence[Path] = ()
    """Folders of the server's machine that hold its data and tokens. Hide them from tasks, if you can."""
    notes: Notes = field(default_factory=MemoryNotes)
    """Storage for what the back end cannot keep. Unlike `state_dir`, every server machine sees it."""

    def fingerprint(self, cluster: str) -> str:
        """Return a mark for one cluster of this installation. Running tasks carry it, so it cannot change."""
        return hashlib.sha256(f"{self.installation} {cluster}".encode()).hexdigest()[:10]


@dataclass(frozen=True, kw_only=True)
class Origin:
    """Whose job it is, and what admins have set for its queue."""

    owner: str = ""
    account: str = ""
    """The owner's Unix account, if they have one."""
    queue: str = ""
    namespace: str | None = None
    pod_defaults: Sequence[Mapping[str, Any]] = ()
    """The `pod_defaults` of the queue and those above it, from the top of the tree down."""
    pod_allow: frozenset[str] = frozenset()
    yarn_queue: str | None = None
    arrival: str = ""
    """The id of the `Arrival` that the job was made from, if it was."""


@dataclass(frozen=True, kw_only=True)
class Arrival:
    """A job that someone created directly on the back end, where it waits for Muster."""

    id: str
    owner: str
    queue: str
    document: Any = None
    """The job, in any format that Muster reads. None once the arrival has been answered."""


@dataclass(frozen=True, kw_only=True)
class Tailoring:
    """The result of `tailor`: a job's sizes, node rules and details on one back end."""

    sizes: Mapping[str, Resources]
    """The size of one task of each role, with all that the back end adds. Quota, placement and pages use it.

    A name that is no role of the job is a helper: one more member of the gang, which the back end runs by
    itself. It has no `TaskLaunch`. Report its exit as STOPPED, after the others are gone.
    """
    rules: Mapping[str, NodeRules] = field(default_factory=dict)
    details: Mapping[str, Any] = field(default_factory=dict)
    """JSON, which is stored with the job and comes back in each launch."""
    notes: Sequence[str] = ()


@dataclass(frozen=True, kw_only=True)
class Demand:
    """A waiting job for which nodes should be added."""

    job_id: int
    spec: JobSpec
    tailoring: Tailoring
    avoid: Sequence[str] = ()
    """Nodes that Muster would not use."""


class AdmissionCapability:
    """Optional: check a job, and adapt it to the back end, when Muster accepts it."""

    settings: ClusterSpec
    simulated: ClassVar[bool] = False
    """Whether it only acts jobs out, and runs nothing."""
    runs_images: ClassVar[bool] = False
    """Whether a job may leave its command to its image."""

    def admins_only(self) -> str | None:
        """Say why only site admins may submit here, or return None if anyone may."""
        return None

    def check(self, spec: JobSpec) -> list[str]:
        """Return notes on what the back end will ignore. Raises `CannotRun` for what it cannot do.

        An elastic job comes at its largest size.
        """
        return []

    def tailor(self, spec: JobSpec, origin: Origin) -> Tailoring:
        """Work out the job's true sizes and node rules on this back end. Raises a `Refusal`.

        It may ask the back end, but must also answer when that is unreachable.
        """
        if not self.simulated:
            pod_templates_without_kubernetes.refuse_templates_with_effect(spec, self.settings.name)
        return Tailoring(
            sizes={name: spec.task_size(name, self.settings.per_gpu) for name in spec.roles},
            notes=[
                f"roles.{name}.pod_template is ignored: the cluster {self.settings.name} is not Kubernetes."
                for name, role in spec.roles.items()
                if role.pod_template
            ],
        )

    def revise(self, tailoring: Tailoring) -> Tailoring:
        """Update a job's sizes and rules before it is requeued, if the back end may have changed them."""
        return tailoring

    def shell_image(self) -> str | None:
        """Name an image with a POSIX shell for the example job, if a task needs an image here."""
        return None


class PlacementCapability:
    """Optional: say how the back end gives out nodes and devices. By default Muster picks whole ones."""

    shares_devices: ClassVar[bool] = False
    """Whether several tasks can be given one device, so that a job may ask for part of one."""
    picks_devices: ClassVar[bool] = False
    """The back end chooses each task's devices, so addresses only count them. It reads its own exporters."""
    picks_nodes: ClassVar[bool] = False
    """The back end chooses each task's node, and Muster records the task there."""

    def isolates_devices(self, spec: JobSpec) -> bool:
        """Whether each of this job's tasks can open only its own GPUs, numbered from 0."""
        return self.picks_devices


class TaskControlCapability:
    """Optional: change an attempt after `start`, for example to let a waiting gang run."""

    sends_stop_signal: ClassVar[bool] = False
    """Whether a stop sends each task its `stop_signal`. Otherwise Muster refuses any but SIGTERM."""
    slurm_nodes: ClassVar[int] = 0
    """The most nodes that a launch's `batch` may have. With 0, Muster refuses Slurm scripts."""
    runs_setup: ClassVar[bool] = False
    """Whether it runs a launch's `setup`. Otherwise Muster refuses a job that has one.

    Setup is part of a task's run: it comes after `started_at`, and the time limit counts it.
    """

    def tend(self, key: str) -> bool | None:
        """Make the change that a task's `chore` asks for, such as letting its gang run. Safe to repeat.

        Return True to have Muster call `release`.
        """

    def release(self, launch: Launch, secrets: Mapping[str, str]) -> None:
        """Run the commands of a gang whose addresses were not known at `start`. Safe to repeat."""

    def extend_time_limit(self, key: str, time_limit: float | None) -> None:
        """Raise the `time_limit` of a launch, or remove it with None. Safe to repeat, and in any order.

        It never lowers the limit. A submitter that cannot raise a limit must not enforce one.
        """


class KeptJobsCapability:
    """Optional: keep something of a job on the back end between its attempts, such as its id there."""

    def keep_job(self, key: str) -> None:
        """Called before `forget`, if the attempt's job has not finished. Safe to repeat."""

    def kept_jobs(self) -> Collection[int]:
        """The ids of the jobs that it keeps something of. It must not block."""
        return ()

    def drop_job(self, job_id: int) -> None:
        """Remove what it keeps of a job that has finished. It is repeated while `kept_jobs` has the job."""


class MonitoringCapability:
    """Optional: report changes sooner, measure usage, and check the setup."""

    lags: ClassVar[bool] = False
    """`observe` follows a stream, and may not show yet what another process has done."""

    def catch_up(self, keys: Collection[str]) -> None:
        """If it `lags`: make `observe` show all that any process has done to these attempts so far."""

    def wait(self, timeout: float) -> None:
        """Return when `observe` may have changed, or after `timeout` seconds."""
        time.sleep(timeout)

    def usage(self) -> Readings:
        """Measure what devices and tasks use now. Called every few seconds, separately from `observe`."""
        return Readings()

    @classmethod
    def diagnose(cls, settings: Any, context: Context, origins: Sequence[Origin]) -> Iterable[Finding]:
        """For `muster doctor`: find what would keep these origins' jobs from running. It changes nothing.

        There is an origin for each queue that sends jobs here, and one for each user. No instance is made.
        """
        return ()


class JobFilesCapability:
    """Optional: give tasks their uploaded code, and give users their jobs' output files."""

    takes_uploads: ClassVar[bool] = False
    """Whether it can start tasks in a copy of a launch's `code`."""

    def outputs(self, home: Home) -> Outputs | None:
        """Return the folder that the job's tasks had as MUSTER_OUTPUT, if any. Raises a `Refusal`."""
        return None

    def tidy(self, home: Home, attempt: int, *, last: bool) -> None:
        """After `forget`: remove from the job's folder what its tasks did not write. It is tried once."""

    def folder_sizes(self, accounts: Sequence[str], device: int, seconds: float) -> Mapping[str, FolderSize]:
        """Measure the jobs' folders on this machine's disk `device`, by name: a job's id, or its label.

        `accounts` are those of all users. It returns what it has measured within about `seconds`.
        """
        return {}


class UserAccessCapability:
    """Optional: let users enter their tasks, reach their ports, and work on the tasks' machine."""

    opens_ports: ClassVar[bool] = False
    """Whether it implements `ports`."""

    def ports(self, gang: Gang, details: Mapping[str, Any]) -> Mapping[str, Mapping[str, Port]]:
        """Give each task a free port for each name in its `ports`. One key always gets the same ports."""
        return {}

    def why_no_streams(self) -> str | None:
        """Say why `serve_stream` cannot be used, after "because", or return None. It must not block."""
        return "its back end has no way into a running task"

    async def serve_stream(self, run: TaskRun, target: Command | int, caller: Caller) -> int:
        """For the task's owner: run a command inside it, or connect to the port with this number.

        Returns the command's exit code, or 0 once the connection has closed. Raises a `Refusal`, whose words
        the user sees, or `Unreachable`. Connect only to a port on which this very task listens.

        It runs in the web server's event loop, so it must not block. It is cancelled when the user leaves or
        loses access, and must then end the command.
        """
        raise NotImplementedError

    def machine(self) -> str | None:
        """Return the `machine_id` of the machine that runs every task, if jobs can run in place there."""
        return None

    def leave_login(self, account: str, url: str, token: str) -> bool:
        """Sign in a Unix account's CLI. False if tasks do not run as such accounts. Raises a `Refusal`."""
        return False


class AutoscalingCapability:
    """Optional: ask for more nodes, on a cluster that `grows`."""

    def provision(self, demands: Sequence[Demand]) -> Mapping[int, str]:
        """Ask for nodes for these jobs, and stop asking for any other. Returns refusals, by job id."""
        return {}

    def provisioned(self) -> Mapping[int, int] | None:
        """Count the tasks for which nodes are being asked, by job id. Only reads. None if unsupported."""
        return None


class ExternalJobsCapability:
    """Optional: queue jobs that people create directly on the back end, for example with kubectl."""

    def arrivals(self, *, fresh: bool = False) -> Sequence[Arrival] | None:
        """List those jobs, or return None if unsupported. It only reads.

        Muster cancels a waiting job whose arrival is no longer listed.
        """
        return None

    def answer(self, arrival: str, words: str) -> None:
        """Tell whoever created the arrival what became of it."""


class WorkloadCapability:
    """Optional: decide when and where the pods of other controllers may run.

    The attempts of their jobs get no call but `logs`. Only the cluster's observer calls these methods.
    """

    governs: ClassVar[bool] = False

    def tailor_workload(self, roles: Sequence[WorkloadRole], origin: Origin) -> Tailoring:
        """Like `tailor`, but it must not ask the back end."""
        raise NotImplementedError

    def govern(self, jobs: Sequence[WorkloadJob], drained: Set[str]) -> Governed:
        """Move the workloads towards what Muster has decided, and say how they stand. It must not block."""
        raise NotImplementedError

    def tell(self, workload_id: str, words: str, *, is_warning: bool) -> None:
        """Show the words to whoever looks at the workload on the back end."""

    def wake(self) -> None:
        """End a `wait` in this process, because `govern` has work."""


class Submitter(
    AdmissionCapability,
    PlacementCapability,
    TaskControlCapability,
    KeptJobsCapability,
    MonitoringCapability,
    JobFilesCapability,
    UserAccessCapability,
    AutoscalingCapability,
    ExternalJobsCapability,
    WorkloadCapability,
    ABC,
):
    """The base class of every submitter. Its eight abstract methods are the required core.

    Each capability has working defaults. To support one, override its methods and set its flags.
    """

    settings_model: ClassVar[type[ClusterSpec]] = ClusterSpec

    def __init__(self, settings: ClusterSpec, context: Context) -> None:
        self.settings = settings
        self.context = context

    @abstractmethod
    def nodes(self) -> Sequence[NodeReport]:
        """List the cluster's nodes and their devices."""

    @abstractmethod
    def addresses(self, gang: Gang) -> Mapping[str, Address]:
        """Say where peers will reach each task. One key gets the same answer until it is forgotten.

        A submitter that implements `release` gives stand-ins until `tend` has returned True.
        """

    @abstractmethod
    def start(self, launch: Launch, secrets: Mapping[str, str]) -> None:
        """Start the whole gang. Safe to repeat. On return, `observe` lists every task.

        `secrets` are variables for each task that must not be stored or shown. Its own `env` overrides them.
        """

    @abstractmethod
    def restart(self, launch: Launch, task: str, secrets: Mapping[str, str]) -> None:
        """Start the `run` that the launch gives for one task whose last run is gone. Safe to repeat."""

    @abstractmethod
    def observe(self) -> Mapping[str, Observation]:
        """Report every attempt that has not been forgotten, by key. It only reads, and never guesses."""

    @abstractmethod
    def stop(self, key: str, grace: float) -> None:
        """Ask every task to end, and kill what is left after `grace` seconds. Safe to repeat.

        It does not wait. Once it returns, a task that `observe` does not list will never run.
        Each call's grace counts from that call, and the earliest end stands: 0 kills at once.
        """

    @abstractmethod
    def logs(self, key: str, task: str, cursor: str | None, size: int) -> LogPage:
        """Read up to `size` bytes of the task's output, over all its runs. Empty means no more for now."""

    @abstractmethod
    def forget(self, key: str) -> None:
        """Remove what is left of an attempt whose tasks are gone. It must still never start again."""

    def close(self) -> None:
        """Optional: close connections and helper processes. Tasks keep running."""
