"""Keeps a script's Slurm job between its attempts, as Slurm's own requeue does.

Scripts name their checkpoints by SLURM_JOB_ID. A kept job is held, so Slurm neither starts nor forgets it.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from muster.submitters.local.state import atomic_files
from muster.submitters.outcomes import Refused, TurnedAway
from muster.submitters.slurm import job_commands
from muster.submitters.slurm.attempt_records import AttemptRecord, locked
from muster.submitters.slurm.controller import Controller, SlurmJob
from muster.submitters.slurm.task_reports import has_ended, is_waiting

_HOLD = ("requeuehold", "State=SpecialExit")


@dataclass(frozen=True)
class _Kept:
    """The fields are stored data."""

    id: str
    comment: str
    account: str
    fits: list[str]
    """The `kept_as` of the attempt that left it."""
    next_comment: str | None = None
    """Set once the next attempt has begun to take it over."""


class KeptJobs:
    """A file for each, named for its Muster job. Every method that asks Slurm can raise `Unreachable`."""

    def __init__(self, folder: Path, controller: Controller) -> None:
        self._folder, self._controller = folder, controller

    def job_ids(self) -> list[int]:
        return [int(name) for name in atomic_files.names_in(self._folder) if name.isdecimal()]

    def add(self, record: AttemptRecord, job: SlurmJob) -> None:
        """Follow it with `hold`."""
        with locked(self._folder):
            self._save(record.job_id, _Kept(job.id, job.comment, record.account, record.kept_as))

    def hold(self, record: AttemptRecord) -> None:
        with locked(self._folder), suppress(Refused, TurnedAway):
            kept, job = self._find(record.job_id)
            if kept and job and has_ended(job) and not kept.next_comment:
                self._scontrol(record, *_HOLD, job.id)

    def reuse(self, record: AttemptRecord, comment: str, changes: Sequence[str]) -> str | None:
        """Let the job run for this attempt, and return its id. None if it is lost, or cannot be used."""
        with locked(self._folder):
            kept, job = self._find(record.job_id)
            if kept and job and kept.fits == record.kept_as:
                # First, since an update that fails may still have changed the comment.
                self._save(record.job_id, replace(kept, comment=job.comment, next_comment=comment))
                with suppress(Refused, TurnedAway):
                    if has_ended(job):
                        self._scontrol(record, *_HOLD, job.id)
                    if has_ended(job) or is_waiting(job):
                        self._scontrol(record, "update", f"JobId={job.id}", f"Comment={comment}", *changes)
                        self._scontrol(record, "release", job.id)
                    (self._folder / str(record.job_id)).unlink()
                    return job.id
            self._drop(record.job_id)
        return None

    def drop(self, job_id: int) -> None:
        with locked(self._folder):
            self._drop(job_id)

    def _drop(self, job_id: int) -> None:
        kept, job = self._find(job_id)
        if kept and job and is_waiting(job):
            job_commands.cancel(self._controller.settings, kept.account, [job.id])
        (self._folder / str(job_id)).unlink(missing_ok=True)

    def _save(self, job_id: int, kept: _Kept) -> None:
        atomic_files.replace(self._folder / str(job_id), vars(kept), durable=True)

    def _find(self, job_id: int) -> tuple[_Kept | None, SlurmJob | None]:
        """The comment has to agree, since a controller that has crashed may give an id out again."""
        if not (fields := atomic_files.read(self._folder / str(job_id))):
            return None, None
        kept = _Kept(**fields)
        job = self._controller.jobs(max_age=0).by_id.get(kept.id)
        is_it = job and job.user == kept.account and job.comment in (kept.comment, kept.next_comment)
        return kept, job if is_it else None

    def _scontrol(self, record: AttemptRecord, *arguments: str) -> None:
        job_commands.run(self._controller.settings, record.account, "scontrol", *arguments)
