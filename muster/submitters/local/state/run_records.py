"""The JSON file that a supervisor keeps about one run of one task. Creating it locks the run."""

import time
from dataclasses import dataclass, is_dataclass, replace
from pathlib import Path
from typing import Any, Self

from muster.specs.machine_id import boot_id
from muster.submitters.local.process.identity import ProcessIdentity
from muster.submitters.local.state import atomic_files
from muster.submitters.outcomes import Cause, Exit

_SUFFIX = ".json"


@dataclass(frozen=True)
class RunRecord:
    supervisor: ProcessIdentity | None = None
    leader: ProcessIdentity | None = None
    started_at: float | None = None
    setting_up: bool = False
    exit: Exit | None = None
    gone: bool = False
    gone_at: float | None = None
    left_running: tuple[str, ...] = ()
    account: str = ""
    """The Unix account of the task's processes. Empty for the server's own."""
    reads_limits: bool = False
    """Whether its supervisor reads the `LimitsFile`.

    One from an earlier release obeys only the first stop.
    """
    cgroup: str = ""
    container: dict[str, Any] | None = None
    """A `Container`, as data."""
    container_init: ProcessIdentity | None = None
    delay: str = ""
    """What it waits for before it starts."""
    progress_at: float | None = None
    ready: bool = False
    """It waits only for the rest of its gang. This is set only in a gang that has an image."""
    peak_memory: int | None = None

    @classmethod
    def read(cls, path: Path) -> Self:
        data = atomic_files.read(path) or {}
        processes = ("supervisor", "leader", "container_init")
        data |= {name: ProcessIdentity(**data[name]) for name in processes if data.get(name)}
        if end := data.get("exit"):
            data["exit"] = Exit(**end | {"cause": Cause(end["cause"])})
        return cls(**data | {"left_running": tuple(data.get("left_running", ()))})

    @property
    def root(self) -> ProcessIdentity | None:
        """The process above all of the task's own."""
        return self.container_init or self.supervisor

    def create_once(self, path: Path) -> bool:
        return atomic_files.create_once(path, self._as_data())

    def save(self, path: Path) -> None:
        try:
            atomic_files.replace(path, self._as_data(), durable=self.exit is not None)
        except OSError as error:
            if error.errno not in atomic_files.DISK_FULL:
                raise
            atomic_files.update(path, lambda _: self._shortened()._as_data())

    def _as_data(self) -> dict[str, Any]:
        # `asdict` copies every value, and takes longer than writing the file.
        return {name: vars(value) if is_dataclass(value) else value for name, value in vars(self).items()}

    def _shortened(self) -> Self:
        """Shorten the record to fit the space that its file already has, for a full disk."""
        end = self.exit and replace(self.exit, last_output=self.exit.last_output[-200:])
        return replace(self, exit=end, left_running=tuple(command[:60] for command in self.left_running[:1]))

    def latest_end(self) -> float:
        """The last moment at which a task without a supervisor can have run."""
        if self.supervisor and self.supervisor.boot != boot_id():
            booted_at = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
            return max(booted_at, self.started_at or 0, self.exit.at if self.exit else 0)
        return time.time()

    def as_lost(self) -> Self:
        if self.exit and self.exit.code == 0:
            return self
        message = "its supervisor died, or the machine restarted"
        return replace(self, exit=Exit(cause=Cause.LOST, at=self.latest_end(), message=message))


def record_path(task_folder: Path, run: int) -> Path:
    return task_folder / f"{run}{_SUFFIX}"


@dataclass(frozen=True)
class LatestRun:
    number: int
    record: RunRecord
    abandoned: bool
    """Its supervisor died before the task was gone."""


def latest_run(task_folder: Path) -> LatestRun | None:
    runs = [
        int(name.removesuffix(_SUFFIX))
        for name in atomic_files.names_in(task_folder)
        if name.endswith(_SUFFIX)
    ]
    if not runs:
        return None
    path = record_path(task_folder, number := max(runs))
    record = RunRecord.read(path)
    if record.gone or (record.supervisor and record.supervisor.is_alive()):
        return LatestRun(number, record, abandoned=False)
    # Read again: the supervisor may have saved its final record and exited since the first read.
    record = RunRecord.read(path)
    if not path.exists():  # The attempt is being forgotten.
        return None
    return LatestRun(number, record if record.gone else record.as_lost(), abandoned=not record.gone)
