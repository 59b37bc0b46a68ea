"""A job as one viewer may see it. The API and the pages both show exactly this."""

from typing import Any

from django.utils import timezone

from jobs.access import Viewer
from jobs.models import Attempt, Event, Job, Task
from jobs.states import State
from muster.specs import replies
from muster.specs.quantities import as_numbers


def summarize_job(job: Job, viewer: Viewer) -> replies.JobSummary:
    return replies.JobSummary(**_summary(job, viewer))


def describe_job(job: Job, viewer: Viewer) -> replies.Job:
    trusted = viewer.manages(job)
    # An attempt placed since the job was read would contradict its state.
    attempts = list(job.attempts.filter(number__lte=job.attempt_count)) if job.attempt_count else []
    tasks = attempts[-1].tasks.select_related("node") if attempts else ()
    return replies.Job(
        **_summary(job, viewer),
        spec=job.document if trusted else None,
        tasks=[_task(task) for task in tasks],
        attempts=[_attempt(attempt, trusted) for attempt in attempts],
    )


def describe_event(event: Event, *, trusted: bool) -> replies.Event:
    return replies.Event(
        id=event.pk,
        at=event.at,
        kind=event.kind,
        actor=event.actor.username if event.actor else None,
        from_state=event.from_state or None,
        to_state=event.to_state,
        message=(trusted and event.private_message) or event.message,
    )


def _summary(job: Job, viewer: Viewer) -> dict[str, Any]:
    waiting = _waiting(job)
    reason = job.private_reason if job.private_reason and viewer.manages(job) else job.reason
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
        "task_count": job.job_class.task_count,
        "resources": as_numbers(job.job_class.ask),
        "waiting": waiting,
        "exit_code": job.exit_code,
        "submitted_at": job.submitted_at,
        "started_at": job.started_at,
        "finished_at": job.finished_at,
    }


def _waiting(job: Job) -> replies.Waiting | None:
    if job.state != State.QUEUED:
        return None
    blockers = [replies.Blocker(**blocker) for blocker in job.job_class.blockers or ()]
    if job.not_before and job.not_before > timezone.now():
        message = f"Attempt {job.attempt_count} ended early, so the next waits until {job.not_before:%X} UTC."
        blockers.insert(0, replies.Blocker(kind="backoff", message=message))
    if not job.owner.is_active:
        message = f"It is held while its owner, {job.owner.username}, is deactivated."
        blockers.insert(0, replies.Blocker(kind="held", message=message))
    summary = blockers[0].message if blockers else "The scheduler is about to look at it."
    return replies.Waiting(summary=summary, blockers=blockers)


def _task(task: Task) -> replies.Task:
    return replies.Task(
        name=task.name,
        role=task.role,
        index=task.index,
        state=task.state,
        node=task.node.name,
        devices=task.devices,
        exit_code=task.exit_code,
        restarts=task.run,
    )


def _attempt(attempt: Attempt, trusted: bool) -> replies.Attempt:
    return replies.Attempt(
        number=attempt.number,
        started_at=attempt.started_at,
        finished_at=attempt.finished_at,
        outcome=attempt.outcome if attempt.finished_at else None,
        reason=(trusted and attempt.private_reason) or attempt.reason,
    )
