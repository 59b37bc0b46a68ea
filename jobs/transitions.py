"""The only writer of a job's state."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from django.db import transaction
from django.utils import timezone

import bus
from accounts.models import User
from jobs.models import Event, Job, PrivateEnvironment
from jobs.states import FINISHED, TRANSITIONS, Move

_JOB_FIELDS = [field.name for field in Job._meta.fields if not field.primary_key]

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Reason:
    """One sentence for everyone, and a fuller one for those who may read the job's logs."""

    public: str
    private: str = ""
    cause: str = ""
    """For programs: why placeholders were released, or that a job was backfilled, preempted or let down."""


class IllegalMove(Exception):
    pass


def transition(job: Job, move: Move, reason: Reason, *, actor: User | None = None) -> None:
    transition_all([(job, reason)], move, actor=actor)


def transition_all(jobs: Sequence[tuple[Job, Reason]], move: Move, *, actor: User | None = None) -> None:
    """Save the jobs in their next state. Call it in the transaction that locked them."""
    if not jobs:
        return
    states = [job.state for job, _ in jobs]
    for job, reason in jobs:
        if (after := TRANSITIONS.get((job.state, move))) is None:
            raise IllegalMove(f"{job} cannot be {move} while it is {job.state}")
        job.state, job.reason, job.private_reason = after, reason.public, reason.private
        if after in FINISHED:
            job.finished_at, job.held_by, job.gate = timezone.now(), None, ""
    if finished := [job.pk for job, _ in jobs if job.state in FINISHED]:
        PrivateEnvironment.objects.filter(job__in=finished).delete()
    # An upsert is several times faster than bulk_update, and serves new jobs too.
    Job.objects.bulk_create(
        [job for job, _ in jobs], update_conflicts=True, unique_fields=["id"], update_fields=_JOB_FIELDS
    )
    _save([_event(job, move, why, actor, state) for (job, why), state in zip(jobs, states, strict=True)])
    for job, reason in jobs:
        sentence = f"Job {job.pk} ({job.name}) is now {job.state}: {reason.public}"
        transaction.on_commit(partial(logger.info, "%s", sentence))


def record(job: Job, kind: str, reason: Reason, *, actor: User | None = None) -> None:
    """Add to the job's history without changing its state."""
    _save([_event(job, kind, reason, actor, job.state)])


def _event(job: Job, kind: str, reason: Reason, actor: User | None, from_state: str) -> Event:
    return Event(
        job=job,
        at=timezone.now(),
        kind=kind,
        cause=reason.cause,
        actor=actor,
        from_state=from_state,
        to_state=job.state,
        message=reason.public,
        private_message=reason.private,
    )


def _save(events: Sequence[Event]) -> None:
    Event.objects.bulk_create(events)
    bus.broadcast(bus.JOBS, *(bus.job_topic(event.job_id) for event in events))
