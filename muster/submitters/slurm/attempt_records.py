"""What the server keeps of each attempt in its own data folder, where the job's owner cannot change it."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from muster.submitters.local.state import atomic_files
from muster.submitters.slurm.attempt_folder import AttemptFolder

_FILE = "record.json"


@dataclass(kw_only=True)
class AttemptRecord:
    """The fields are stored data."""

    key: str
    job_id: int = 0
    kept_as: list[str] = field(default_factory=list)
    """What the next attempt has to agree on, to get the same Slurm job. Empty if that is not to be kept."""
    account: str
    uid: int
    state_folder: str
    """The cluster's setting at the start, so that changing it loses no running job."""
    is_script: bool
    tasks: dict[str, list[str]]
    """By node."""
    hosts: dict[str, str] = field(default_factory=dict)
    """Each node's address, so that users can enter their tasks while Slurm's controller is silent."""
    has_time_limit: bool = False
    slurm_limit: float | None = None
    """The time limit of its Slurm jobs, in seconds."""
    ends_for_reservation: bool = False
    """That limit ends them just before a reservation of Slurm's."""
    gave_up_job: bool = False
    """It has ended, and must leave its Slurm job alone, which the next attempt may have."""
    runs: dict[str, int] = field(default_factory=dict)
    """The latest run of each task that has been restarted."""
    job_ids: dict[str, str] = field(default_factory=dict)
    """By node. The nodes of a script have the same."""
    submitted_by: dict[str, float] = field(default_factory=dict)
    """By node, a time after which Slurm lists its job, unless it has forgotten it or never got it."""

    @property
    def folder(self) -> AttemptFolder:
        return AttemptFolder(self.state_folder, self.account, self.key)

    def node_of(self, task: str) -> str | None:
        return next((node for node, names in self.tasks.items() if task in names), None)

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        return cls(**fields) if (fields := atomic_files.read(folder / _FILE)) else None

    def save(self, folder: Path) -> None:
        atomic_files.replace(folder / _FILE, vars(self), durable=True)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold this while changing the record in the folder."""
    folder.mkdir(exist_ok=True)
    with (folder / "lock").open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield
