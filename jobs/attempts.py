"""The steps of an attempt: placed, started, decided, finished.

Each runs in a transaction that has locked the job, and `attempt.job` is that locked row.
"""

import secrets
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime, timedelta

from django.utils import timezone

import bus
from accounts.models import User
from clusters.models import Device, Node
from jobs.models import Allocation, Attempt, Job, Log, Task
from jobs.states import Move, Outcome, State
from jobs.transitions import Reason, transition
from muster.specs.launch import Member
from muster.specs.quantities import WHOLE, is_device

SHORT_LIVED = timedelta(minutes=1)
LONGEST_BACKOFF_SECONDS = 60


def lock_job(job_id: int) -> Job:
    return Job.objects.select_for_update().get(pk=job_id)


def place(job: Job, members: Sequence[Member], nodes: Mapping[str, Node], *, start_timeout: float) -> None:
    """Give every task its resources. `nodes` come with their devices prefetched."""
    now = timezone.now()
    job.attempt_count += 1
    job.not_before = None
    attempt = Attempt.objects.create(
        job=job,
        number=job.attempt_count,
        # The random part keeps keys apart even if a database is replaced and its ids start again.
        key=f"job{job.pk}-{job.attempt_count}-{secrets.token_hex(4)}",
        deadline=now + timedelta(seconds=start_timeout),
        due_at=now,
    )
    tasks = Task.objects.bulk_create(
        Task(attempt=attempt, role=m.role, index=m.index, node=nodes[m.node], size=m.size, devices=m.devices)
        for m in members
    )
    Log.objects.bulk_create(Log(task=task) for task in tasks)
    Allocation.objects.bulk_create(share for task in tasks for share in _allocations(job, task))
    names = sorted({member.node for member in members})
    where = ", ".join(names) if len(names) <= 3 else f"{len(names)} nodes"
    transition(job, Move.PLACE, Reason(f"Starting {count_tasks(len(tasks))} on {where}."))
    bus.nudge(bus.Work.DRIVE, job.cluster_id)


def _allocations(job: Job, task: Task) -> Iterable[Allocation]:
    def hold(resource: str, amount: int, device: Device | None = None) -> Allocation:
        return Allocation(job=job, task=task, node=task.node, resource=resource, amount=amount, device=device)

    yield from (hold(name, amount) for name, amount in task.size.items() if not is_device(name))
    for device in task.node.devices.all():
        if device.address in task.devices.get(device.kind, ()):
            yield hold(device.kind, WHOLE, device)


def count_tasks(count: int) -> str:
    return f"{count:,} task{'' if count == 1 else 's'}"


def mark_started(attempt: Attempt, at: datetime) -> None:
    job = attempt.job
    attempt.started_at = at
    attempt.deadline = at + timedelta(seconds=job.spec.time_limit) if job.spec.time_limit else None
    attempt.save(update_fields=["started_at", "deadline"])
    job.started_at = job.started_at or at
    again = f" (attempt {attempt.number})" if attempt.number > 1 else ""
    transition(job, Move.START, Reason(f"Running {count_tasks(job.spec.task_count)}{again}."))


def decide(
    attempt: Attempt, outcome: Outcome, then: Move, reason: Reason, *, exit_code: int | None = None
) -> None:
    """Fix how the attempt ended. Follow it with `stop` or, if every task is gone, `finish`."""
    attempt.outcome, attempt.next_move, attempt.exit_code = outcome, then, exit_code
    attempt.reason, attempt.private_reason = reason.public, reason.private
    attempt.save(update_fields=["outcome", "next_move", "exit_code", "reason", "private_reason"])


def stop(attempt: Attempt, *, after: timedelta = timedelta(), actor: User | None = None) -> None:
    attempt.stop_after = timezone.now() + after
    attempt.save(update_fields=["stop_after"])
    make_due(attempt)
    transition(attempt.job, Move.STOP, Reason(attempt.reason, attempt.private_reason), actor=actor)


def make_due(attempt: Attempt) -> None:
    attempt.due_at = timezone.now()
    attempt.save(update_fields=["due_at"])
    bus.nudge(bus.Work.DRIVE, attempt.job.cluster_id)


def release(tasks: Sequence[Task]) -> None:
    if Allocation.objects.filter(task__in=tasks, released_at=None).update(released_at=timezone.now()):
        bus.nudge(bus.Work.SCHEDULE)


def finish(attempt: Attempt) -> None:
    job, now = attempt.job, timezone.now()
    attempt.finished_at = now
    attempt.save(update_fields=["finished_at"])
    Allocation.objects.filter(job=job, released_at=None).update(released_at=now)
    if attempt.next_move == Move.REQUEUE:
        job.retries_used += attempt.outcome == Outcome.FAILED
        _back_off(job, attempt, now)
    else:
        job.exit_code = attempt.exit_code
    transition(job, Move(attempt.next_move), Reason(attempt.reason, attempt.private_reason))
    bus.nudge(bus.Work.SCHEDULE)


def _back_off(job: Job, attempt: Attempt, now: datetime) -> None:
    """A long run that crashes gets its room straight back. One that keeps failing at once waits longer."""
    ran_a_while = attempt.started_at and now - attempt.started_at > SHORT_LIVED
    job.setbacks = 0 if ran_a_while else job.setbacks + 1
    if attempt.outcome == Outcome.START_TIMEOUT:
        never_started = attempt.tasks.filter(started_at=None).values_list("node__name", flat=True)
        job.avoid_nodes = sorted({*job.avoid_nodes, *never_started})
    if job.setbacks > 1 or attempt.outcome == Outcome.START_TIMEOUT:
        job.not_before = now + timedelta(seconds=min(2 ** min(job.setbacks - 1, 10), LONGEST_BACKOFF_SECONDS))


def cancel(job: Job, actor: User) -> None:
    """Safe to repeat. A job whose result is already known keeps it."""
    reason = Reason(f"Cancelled by {actor.username}.")
    if job.state == State.QUEUED:
        transition(job, Move.CANCEL, reason, actor=actor)
    elif attempt := job.attempts.filter(finished_at=None).first():
        if not attempt.outcome:
            decide(attempt, Outcome.CANCELLED, Move.CANCEL, reason)
        elif attempt.next_move == Move.REQUEUE:
            reason = Reason(f"Cancelled by {actor.username} before the next attempt: {attempt.reason}")
            decide(attempt, Outcome(attempt.outcome), Move.CANCEL, reason, exit_code=attempt.exit_code)
        else:
            return
        stop(attempt, actor=actor)
