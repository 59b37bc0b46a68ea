"""What a submitter reports of its nodes, its tasks and their logs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from muster.specs.node_rules import Taint
from muster.specs.quantities import Resources
from muster.submitters.findings import Finding
from muster.submitters.outcomes import Exit
from muster.submitters.workloads import Workload


@dataclass(frozen=True, kw_only=True)
class DeviceReport:
    kind: str
    address: str
    model: str = ""
    declared: bool = False
    external_user: str = ""


@dataclass(frozen=True, kw_only=True)
class NodeReport:
    name: str
    capacity: Resources
    """CPU and memory. Devices are counted from `devices`."""
    devices: Sequence[DeviceReport] = ()
    labels: Mapping[str, str] = field(default_factory=dict)
    up: bool = True
    note: str = ""
    """A fault that an admin should know of."""
    cordoned: bool = False
    """The back end has closed it to new tasks for now."""
    taints: Sequence[Taint] = ()
    external: Resources = field(default_factory=dict)
    """The CPU and memory that work from outside Muster is using."""
    enforcement: Sequence[Finding] = ()
    """Which limits hold for its tasks, and how to get the others. The node's page shows them."""


@dataclass(frozen=True, kw_only=True)
class TaskReport:
    """The latest run of one task. Times are seconds since the epoch."""

    run: int = 0
    started_at: float | None = None
    setting_up: bool = False
    """It has started, but its own command waits for the launch's `setup`, here or on another machine."""
    exit: Exit | None = None
    gone: bool = False
    """Nothing of it is left, so its resources are free. Only a task with an exit can be gone."""
    gone_at: float | None = None
    """When it became `gone`, if the back end knows."""
    left_running: Sequence[str] = ()
    """The commands that still ran after its own had exited, and were stopped. Complete once it is `gone`."""
    log_end: str | None = field(default=None, compare=False)
    """The cursor at the end of its log, if that is cheap to know. It saves calls to `logs`.

    An empty string says that the task has printed nothing.
    """
    admitted: bool = False
    """It is on its node, and waits only for the rest of its gang."""
    delay: str = ""
    """Why it has not started yet, in the back end's words."""
    progress_at: float | None = None
    """When its start last made progress, as in a pull. The cluster's `start_timeout` counts from then."""
    peak_memory: int | None = None
    """The most memory that it has used, if the back end knows more than its readings showed."""
    chore: str = ""
    """Names a change that the submitter has to make.

    Muster calls `tend` whenever it changes and is not empty.
    """
    node: str = ""
    """The task's node, if the back end `picks_nodes` and has picked one."""
    pod: tuple[str, str] | None = None
    """The name and uid of its pod, in a workload. Its `run` rises with each new pod."""


@dataclass(frozen=True, kw_only=True)
class LogPage:
    data: bytes
    cursor: str
    skipped: int = 0
    """How many bytes were lost just before `data`."""


Observation = Mapping[str, TaskReport]
"""One attempt's tasks, by name. A task that has not reached the back end is left out."""


class Governed(NamedTuple):
    workloads: Mapping[str, Workload]
    """By an id of the submitter's choice. It has one for each job that has not finished."""
    attempts: Mapping[str, Observation]
    """By key, with every task."""
