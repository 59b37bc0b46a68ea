"""Keeps a script's Slurm job between its attempts, as Slurm's own requeue does.

Scripts name their checkpoints by SLURM_JOB_ID. A kept job is held, so Slurm neither starts nor forgets it.
"""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from muster.submitters.local.state import atomic_files
from muster.submitters.outcomes import Refused, TurnedAway
from muster.submitters.slurm import job_commands
from muster.submitters.slurm.attempt_records import AttemptRecord, locked
from muster.submitters.slurm.controller import Controller, SlurmJob
from muster.submitters.slurm.task_reports import has_ended


class KeptJobs:
    """A file for each, named for its Muster job. Every method that asks Slurm can raise `Unreachable`."""

    def __init__(self, folder: Path, controller: Controller) -> None:
        self._folder, self._controller = folder, controller

    def job_ids(self) -> list[int]:
        return [int(name) for name in atomic_files.names_in(self._folder) if name.isdecimal()]

    def add(self, record: AttemptRecord, job: SlurmJob) -> None:
        """Follow it with `hold`."""
        kept = {"id": job.id, "comment": job.comment, "account": record.account, "label": record.job_label}
        with locked(self._folder):
            atomic_files.replace(self._folder / str(record.job_id), kept, durable=True)

    def hold(self, record: AttemptRecord) -> None:
        with locked(self._folder), suppress(Refused, TurnedAway):
            self._held(record)

    def reuse(self, record: AttemptRecord, changes: Sequence[str]) -> str | None:
        """Let the job run for this attempt, and return its id. None if Slurm has lost it, or refuses."""
        with locked(self._folder):
            with suppress(Refused, TurnedAway):
                if job_id := self._held(record):
                    self._scontrol(record, "update", f"JobId={job_id}", *changes)
                    self._scontrol(record, "release", job_id)
                    return job_id
            self._drop(record.job_id)
        return None

    def drop(self, job_id: int) -> None:
        with locked(self._folder):
            self._drop(job_id)

    def _held(self, record: AttemptRecord) -> str | None:
        kept = atomic_files.read(self._folder / str(record.job_id))
        if not kept or kept["label"] != record.job_label or not (job := self._in_slurm(kept)):
            return None
        if has_ended(job):
            self._scontrol(record, "requeuehold", "State=SpecialExit", job.id)
        return job.id

    def _drop(self, job_id: int) -> None:
        kept = atomic_files.read(path := self._folder / str(job_id))
        if kept and (job := self._in_slurm(kept)) and not has_ended(job):
            job_commands.cancel(self._controller.settings, kept["account"], [job.id])
        path.unlink(missing_ok=True)

    def _in_slurm(self, kept: dict[str, str]) -> SlurmJob | None:
        """A later attempt gives the job another comment, and a controller that crashed may reuse its id."""
        job = self._controller.jobs(max_age=0).by_id.get(kept["id"])
        return job if job and (job.comment, job.user) == (kept["comment"], kept["account"]) else None

    def _scontrol(self, record: AttemptRecord, *arguments: str) -> None:
        job_commands.run(self._controller.settings, record.account, "scontrol", *arguments)
