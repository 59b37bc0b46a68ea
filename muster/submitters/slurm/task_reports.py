"""Works out how an attempt's tasks stand, from their nodes' reports and from Slurm's list of jobs."""

import time
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import partial
from math import inf

from pydantic import BaseModel, ConfigDict, ValidationError

from muster.specs.durations import format_duration
from muster.submitters.outcomes import Cause, Exit
from muster.submitters.protocol import Observation, TaskReport
from muster.submitters.slurm.attempt_records import AttemptRecord
from muster.submitters.slurm.controller import SlurmJob
from muster.submitters.slurm.node import file_names
from muster.submitters.slurm.node_checks import CLOCK_SECONDS

PENDING_SECONDS = 15
"""How long a job may wait in Slurm for a reason. It allows for the end of the job that had its room."""
_SILENT_SECONDS = 3 + CLOCK_SECONDS
_NO_REASON = ("", "None", "Prolog", "Cleaning")
_ENDED = (
    *("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL", "PREEMPTED"),
    *("OUT_OF_MEMORY", "BOOT_FAIL", "DEADLINE", "REVOKED"),
)
_WAITING = ("PENDING", "REQUEUED", "REQUEUE_HOLD", "SPECIAL_EXIT")
# In these states, a job has ended because its agent did.
_BY_ITSELF = ("COMPLETED", "FAILED", "OUT_OF_MEMORY", None)


class AgentReport(BaseModel):
    """The job's owner could have written anything."""

    model_config = ConfigDict(allow_inf_nan=False)
    job: str
    at: float
    is_first: bool
    """It is the node on which Slurm started the job."""
    is_over: bool
    restarts: int = 0
    """How often Slurm had requeued the job before. Only the first node knows."""
    ending_at: float | None = None
    """When it began to stop its tasks without an order, as Slurm was ending its job or was about to."""
    is_out_of_time: bool = False
    tasks: dict[str, TaskReport]

    @classmethod
    def read(cls, record: AttemptRecord, node: str) -> "AgentReport | None":
        try:
            report = cls.model_validate(record.folder.read(node, file_names.REPORT))
        except ValidationError:
            return None
        tasks = {name: _within_bounds(task) for name, task in report.tasks.items()}
        return report.model_copy(update={"tasks": tasks})


def _within_bounds(task: TaskReport) -> TaskReport:
    """Keep only what an agent reports, in sizes that the database takes."""
    end = task.exit and replace(
        task.exit,
        code=task.exit.code and task.exit.code % 256,
        message="".join(filter(str.isprintable, task.exit.message[:1000])),
        last_output=task.exit.last_output[-16 * 1024 :],
    )
    peak = task.peak_memory and min(max(task.peak_memory, 0), 2**62)
    return replace(
        task,
        exit=end,
        gone=task.gone and bool(end),
        peak_memory=peak,
        left_running=tuple(task.left_running[:5]),
        progress_at=task.progress_at and max(task.progress_at, 0),
        chore="",
        node="",
        pod=None,
    )


def has_ended(job: SlurmJob) -> bool:
    return job.state in _ENDED


def is_waiting(job: SlurmJob) -> bool:
    return job.state in _WAITING


@dataclass(frozen=True, kw_only=True)
class _Node:
    name: str
    report: AgentReport | None
    job: SlurmJob | None
    has_ended: bool
    """Its Slurm job has ended, or is forgotten."""

    @property
    def state(self) -> str | None:
        return self.job.state if self.job else None


class AttemptStatus:
    """Ask Slurm before making this. An agent's last report is then there for each job that has ended."""

    def __init__(
        self,
        record: AttemptRecord,
        jobs: Mapping[str, Sequence[SlurmJob]],
        asked_at: float,
        is_stopped: bool,
        clearing: Set[str] = frozenset(),
    ) -> None:
        """`jobs` are by node. The `clearing` nodes have a job that is ending, as while its epilog runs."""
        self._record, self._asked_at = record, asked_at
        self._is_stopped, self._clearing = is_stopped, clearing
        self._nodes = [self._node(name, jobs[name]) for name in record.tasks]

    def _node(self, name: str, jobs: Sequence[SlurmJob]) -> _Node:
        report, record = AgentReport.read(self._record, name), self._record
        if record.is_script and self._asked_at <= record.submitted_by.get(name, 0):
            # So early a list may show only a kept job that was tried for this attempt, and dropped.
            jobs = [job for job in jobs if job.id == record.job_ids.get(name)]
        # A repeated sbatch can make a second job, which finds no orders.
        job = min(jobs, key=lambda job: (not report or job.id != report.job, has_ended(job)), default=None)
        if job or name in record.job_ids or report:
            is_known = self._asked_at > record.submitted_by.get(name, 0)
            return _Node(name=name, report=report, job=job, has_ended=has_ended(job) if job else is_known)
        # Its start is under way, or will be repeated. A job that comes after a stop runs nothing.
        return _Node(name=name, report=None, job=None, has_ended=self._is_stopped)

    def tasks(self, node_timeout: float) -> Observation:
        if self._record.is_script:
            return self._of_script()
        found = {name: report for node in self._nodes for name, report in self._tasks_on(node)}
        # A task often ends, even with 0, because a peer was stopped or lost. Its exit waits for that news.
        is_unclear = not self._is_stopped and any(
            node.report and node.report.ending_at and not node.has_ended for node in self._nodes
        )
        for name, report in found.items():
            if (end := report.exit) and (
                end is _UNEXPLAINED
                or (end.cause == Cause.EXITED and (is_unclear or self._awaits(end, node_timeout)))
            ):
                found[name] = replace(report, exit=None, gone=False)
        return found

    def _awaits(self, end: Exit, node_timeout: float) -> bool:
        """Whether a node that should be running has been silent since before this exit."""
        running = (node.report for node in self._nodes if not node.has_ended and len(self._nodes) > 1)
        silent = any(report and not report.is_over and report.at < end.at for report in running)
        return silent and not self._is_stopped and time.time() < end.at + 2 * node_timeout

    def _tasks_on(self, node: _Node) -> Iterator[tuple[str, TaskReport]]:
        for name in self._record.tasks[node.name]:
            run = self._record.runs.get(name, 0)
            task = node.report.tasks.get(name) if node.report else None
            if not task or task.run != run:
                task = TaskReport(run=run, log_end=task.log_end if task else None if node.report else "")
            is_unasked = task.exit and task.exit.cause == Cause.STOPPED and not self._is_stopped
            if not task.exit or is_unasked:
                task = self._as_slurm_says(node, task)
            yield name, replace(task, gone=True, log_end=None) if node.has_ended and not task.gone else task

    def _of_script(self) -> Observation:
        """Every task stands as the script does, and the first has its log."""
        first = next((node for node in self._nodes if node.report and node.report.is_first), self._nodes[0])
        [(_, task)] = self._tasks_on(first)
        began_at = first.report.restarts if first.report and first.report.is_first else inf
        was_requeued = first.job and first.job.restarts > began_at and first.state != "COMPLETING"
        lost = [node.name for node in self._nodes if not (node.report and node.report.is_over)]
        # A script often ends by itself, even with 0, when Slurm has only killed its steps. So Slurm decides.
        if was_requeued:
            task = self._ended(first, task, Cause.REQUEUED, "its Slurm job was requeued")
            lost = [name for name in lost if name not in self._alive_at_the_stop()]
        elif first.report and not first.has_ended:
            task = replace(task, exit=None)
        elif first.report and task.exit and first.state not in _BY_ITSELF:
            task = self._as_slurm_says(first, task)
        if task.exit and task.exit.cause == Cause.EXITED and not task.exit.message:
            lost += [node.name for node in self._nodes if node.report and node.report.ending_at]
        elif not was_requeued:
            lost = []
        if lost:
            task = self._ended(first, task, Cause.LOST, f"{lost[0]} stopped answering")
        # A job that Slurm has requeued still has to be cancelled there.
        task = replace(task, gone=first.has_ended and bool(task.exit))
        names = sorted((name for names in self._record.tasks.values() for name in names), key=_index)
        return dict.fromkeys(names, replace(task, log_end="", peak_memory=None)) | {names[0]: task}

    def _alive_at_the_stop(self) -> set[str]:
        """The nodes that were reporting when Slurm began to end the job. It may then kill their agents."""
        reports = {node.name: node.report for node in self._nodes if node.report}
        began = max((report.ending_at for report in reports.values() if report.ending_at), default=inf)
        return {name for name, report in reports.items() if report.at > began - _SILENT_SECONDS}

    def _as_slurm_says(self, node: _Node, task: TaskReport) -> TaskReport:
        """For a task that has no exit, or one that Slurm may have caused."""
        job, state, ended = node.job, node.state, partial(self._ended, node, task)
        if self._is_stopped and (node.has_ended or task.exit):
            return ended(Cause.STOPPED, "")
        if job and not node.report and is_waiting(job) and job.reason not in _NO_REASON:
            if (
                self._asked_at > self._submitted_at(node) + PENDING_SECONDS
                and node.name not in self._clearing
            ):
                waited = format_duration(PENDING_SECONDS)
                return ended(Cause.TURNED_AWAY, f"Slurm did not start it in {waited} ({job.reason})")
            return replace(task, delay=f"Slurm says {job.reason}")
        if not node.has_ended:
            return replace(task, exit=_UNEXPLAINED, gone=False) if task.exit else task
        of_job = f"its Slurm job {job.id}" if job else "its Slurm job"
        # Slurm also gives that state to jobs that it drops by itself. Only scancel sends SIGTERM first.
        if state == "CANCELLED" and (task.exit or (node.report and node.report.ending_at)):
            return ended(Cause.WITHDRAWN, f"someone cancelled {of_job}")
        if state == "TIMEOUT" or (node.report and node.report.is_out_of_time):
            if self._record.ends_for_reservation:
                return ended(Cause.LOST, "Slurm has reserved one of the job's nodes")
            if self._record.has_time_limit:
                return ended(Cause.TIME_LIMIT, "")
            return ended(Cause.EXITED, "reached the longest time that Slurm allows", 143)
        if state == "OUT_OF_MEMORY" and not task.exit:
            return ended(Cause.EXITED, "was killed by Slurm at its memory limit", 137)
        said = self._record.folder.last_line(node.name, file_names.AGENT_OUTPUT)
        how = f"{of_job} on {node.name} has ended" + f" as {state}" * bool(state) + f": {said}" * bool(said)
        if task.started_at or task.run:
            return ended(Cause.LOST, how)
        return ended(Cause.TURNED_AWAY, how if said else f"{how}. An admin can run muster doctor")

    def _ended(
        self, node: _Node, task: TaskReport, cause: Cause, message: str, code: int | None = None
    ) -> TaskReport:
        # Dated early, since the exits that it has caused must not decide the attempt.
        at = task.exit.at if task.exit else node.report.at if node.report else self._submitted_at(node)
        if cause != Cause.STOPPED:
            at = min(at, (node.report and node.report.ending_at) or at) - CLOCK_SECONDS
        return replace(task, exit=Exit(cause=cause, at=at, code=code, message=message), gone=node.has_ended)

    def _submitted_at(self, node: _Node) -> float:
        return self._record.submitted_by.get(node.name, 0)


_UNEXPLAINED = Exit(cause=Cause.LOST, at=0)
"""Stands for an exit whose cause Slurm has yet to tell."""


def _index(task: str) -> int:
    return int(task.rpartition("-")[2])
