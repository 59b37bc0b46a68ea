"""Builds the replies that describe a job, leaving out what the viewer may not see.

The API and the pages both show these replies, so what a viewer may see is decided only here.
"""

from collections.abc import Iterator
from datetime import datetime
from typing import Any

from django.db.models import Count, F, QuerySet
from django.utils import timezone

from jobs.access import Viewer
from jobs.lifecycle import gates
from jobs.lifecycle.holds import SCHEDULER_FAILED
from jobs.logs.reader import choose_attempt
from jobs.models import Attempt, Event, Job, Task
from jobs.queries.readings import latest_readings
from jobs.states import WAITING, Gate, State
from muster.specs import replies
from muster.specs.moments import format_moment
from muster.specs.quantities import as_numbers
from muster.specs.reply_text import describe_idle, the_nodes

NOT_BEFORE = "not_before"


def summarize_job(job: Job, viewer: Viewer) -> replies.JobSummary:
    return replies.JobSummary(**_summary(job, viewer, waiting_of(job)))


def describe_job(job: Job, viewer: Viewer, explained: replies.Waiting | None = None) -> replies.Job:
    trusted = viewer.manages(job)
    # An attempt placed since the job was read would contradict its state.
    attempts = list(_attempts_up_to(job, job.attempt_count)) if job.attempt_count else []
    tasks = _with_details(attempts[-1].tasks.all()) if attempts else ()
    live = attempts and not attempts[-1].finished_at
    readings = latest_readings(attempts[-1], simulated=job.simulated) if live else {}
    return replies.Job(
        **_summary(job, viewer, explained or waiting_of(job)),
        spec=job.document if trusted else None,
        tasks=[_task(task, readings.get(task.pk), trusted) for task in tasks],
        attempts=[_attempt(attempt, trusted) for attempt in attempts],
    )


def _attempts_up_to(job: Job, number: int) -> QuerySet[Attempt]:
    return job.attempts.filter(number__lte=number).annotate(task_count=Count("tasks")).order_by("number")


def with_tasks_of(attempt: int | None, job: Job, described: replies.Job, viewer: Viewer) -> replies.Job:
    """Replace the tasks in `described`, which are the latest attempt's, with those of `attempt`."""
    if (number := choose_attempt(job, attempt)) >= job.attempt_count:
        return described
    tasks = _with_details(Task.objects.filter(attempt__job=job, attempt__number=number))
    trusted = viewer.manages(job)
    return described.model_copy(update={"tasks": [_task(task, None, trusted) for task in tasks]})


def describe_event(event: Event, *, trusted: bool) -> replies.Event:
    return replies.Event(
        id=event.pk,
        at=event.at,
        kind=event.kind,
        cause=event.cause or None,
        actor=event.actor.username if event.actor else None,
        from_state=event.from_state or None,
        to_state=event.to_state,
        message=(trusted and event.private_message) or event.message,
    )


def _summary(job: Job, viewer: Viewer, waiting: replies.Waiting | None) -> dict[str, Any]:
    reason = job.private_reason if job.private_reason and viewer.manages(job) else job.reason
    if idle := _idle(job):
        reason = describe_idle(idle, timezone.now())
    sized = job.sized_class
    return {
        "id": job.pk,
        "name": job.name,
        "owner": job.owner.username,
        "queue": job.queue.path,
        "cluster": job.cluster.name,
        "state": job.state,
        "reason": waiting.summary if waiting else reason,
        "notes": job.notes if job.notes and viewer.manages(job) else [],
        "priority": job.job_class.priority,
        "time_limit": job.time_limit,
        "held_by": job.held_by.username if job.held_by else None,
        "idle": idle,
        "sweep": job.sweep_id,
        "point": job.point if job.point and viewer.manages(job) else None,
        "superseded": job.superseded,
        "workload": job.workload and replies.Workload(**job.workload),
        "task_count": sized.task_count,
        "resources": as_numbers(sized.ask),
        "waiting": waiting,
        "exit_code": job.exit_code,
        "submitted_at": job.submitted_at,
        "started_at": job.started_at,
        "finished_at": job.finished_at,
    }


def _idle(job: Job) -> replies.Idle | None:
    if job.state == State.RUNNING and job.idle_since and job.stoppable_at:
        return replies.Idle(since=job.idle_since, stoppable_at=job.stoppable_at)
    return None


def waiting_of(job: Job) -> replies.Waiting | None:
    """Why a job waits, from what the last pass stored. That is enough for a row in a list."""
    if job.state not in WAITING:
        return None
    reservation = job.reservation if job.state == State.RESERVING else None
    stored = reservation.blockers if reservation else job.job_class.blockers or ()
    blockers = list(blockers_before_scheduling(job))
    if blockers and blockers[-1].kind == NOT_BEFORE:
        return waiting_to_begin(blockers)
    # The blockers of its job class do not apply to a job that is still behind a gate.
    blockers += (replies.Blocker(**blocker) for blocker in stored if not job.gate)
    return replies.Waiting(
        summary=blockers[0].message if blockers else "The scheduler is about to look at it.",
        blockers=blockers,
        reservation=reservation
        and replies.Reservation(
            since=reservation.since,
            members=job.job_class.task_count,
            held=reservation.held,
            nodes=reservation.node_names,
            queue=reservation.queue or None,
        ),
    )


def begin_blocker(not_before: datetime) -> replies.Blocker:
    message = f"It is not to start before {format_moment(not_before.timestamp())}."
    return replies.Blocker(kind=NOT_BEFORE, message=message, until=not_before)


def waiting_to_begin(blockers: list[replies.Blocker]) -> replies.Waiting:
    """For blockers that end with a `begin_blocker`. There is an estimate only if that is the only one."""
    waiting = replies.Waiting(summary=blockers[0].message, blockers=blockers)
    estimate = {
        "estimated_start": blockers[0].until,
        "estimate_basis": "That is if there is room for it then.",
    }
    return waiting.model_copy(update=estimate) if len(blockers) == 1 else waiting


def blockers_before_scheduling(job: Job) -> Iterator[replies.Blocker]:
    """What keeps a waiting job from the scheduler altogether: a hold, a gate, its time or a backoff."""
    if job.held_by:
        yield replies.Blocker(kind="held", message=f"It is held by {job.held_by.username}.")
    if not job.owner.is_active:
        message = f"It is held while its owner, {job.owner.username}, is deactivated."
        yield replies.Blocker(kind="held", message=message)
    if job.gate == Gate.SUSPENDED:
        message = f"The {replies.Workload(**job.workload)} is held back on its cluster, and not by Muster."
        yield replies.Blocker(kind="held", message=message)
    elif job.gate == Gate.CHANGED:
        message = (
            f"The {replies.Workload(**job.workload)} cannot run as it is now. `kubectl describe` says why."
        )
        yield replies.Blocker(kind="held", message=message)
    elif job.gate == Gate.DEPENDENCY:
        yield gates.dependency_blocker((row.until, row.on_id) for row in job.dependencies.all())
    elif job.gate and job.sweep and not job.held_by:
        yield gates.slot_blocker(job.sweep.max_parallel or 0)
    if not job.not_before or job.not_before <= timezone.now():
        return
    # Only the document's `not_before` is also the start of the job's age. A list does not read documents.
    if job.not_before == job.queued_at:
        yield begin_blocker(job.not_before)
    else:
        message = f"Attempt {job.attempt_count} ended early, so the next waits until {job.not_before:%X} UTC."
        if job.avoid_nodes and (tried := sorted(set(job.avoid_nodes) & set(job.job_class.nodes))):
            message += f" It asks for {the_nodes(tried)}, where it has failed to start."
        failed = job.reason == SCHEDULER_FAILED
        yield replies.Blocker(
            kind="backoff", message=SCHEDULER_FAILED if failed else message, until=job.not_before
        )


def _with_details(tasks: QuerySet[Task]) -> QuerySet[Task]:
    return tasks.select_related("node").annotate(largest_reading=F("history__peak_memory"))


def _task(task: Task, reading: replies.TaskReading | None, trusted: bool) -> replies.Task:
    """`task` comes from `_with_details`."""
    peaks = task.peak_memory, vars(task)["largest_reading"]
    return replies.Task(
        name=task.name,
        role=task.role,
        index=task.index,
        state=task.state,
        node=task.node.name,
        devices=task.devices,
        exit_code=task.exit_code,
        restarts=task.run,
        pod=task.pod and task.pod[0],
        reading=reading,
        peak_memory=max(filter(None, peaks), default=None),
        ports=task.ports if trusted and not task.has_ended else {},
        left_running=(trusted and task.left_running) or [],
    )


def _attempt(attempt: Attempt, trusted: bool) -> replies.Attempt:
    """`attempt` comes from `_attempts_up_to`."""
    return replies.Attempt(
        number=attempt.number,
        placed_at=attempt.placed_at,
        started_at=attempt.started_at,
        finished_at=attempt.finished_at,
        outcome=attempt.outcome if attempt.finished_at else None,
        reason=(trusted and attempt.private_reason) or attempt.reason,
        task_count=vars(attempt)["task_count"],
    )
