"""The only writer of a job's state."""

import logging
from dataclasses import dataclass
from functools import partial

from django.db import transaction
from django.utils import timezone

import bus
from accounts.models import User
from jobs.models import Event, Job, PrivateEnvironment
from jobs.states import FINISHED, TRANSITIONS, Move

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Reason:
    """One sentence for everyone, and a fuller one for those who may read the job's logs."""

    public: str
    private: str = ""


class IllegalMove(Exception):
    pass


def transition(job: Job, move: Move, reason: Reason, *, actor: User | None = None) -> None:
    """Save the job in its next state. Call it in the transaction that locked the job."""
    before = job.state
    if (after := TRANSITIONS.get((before, move))) is None:
        raise IllegalMove(f"{job} cannot be {move} while it is {before}")
    job.state, job.reason, job.private_reason = after, reason.public, reason.private
    if after in FINISHED:
        job.finished_at = timezone.now()
        PrivateEnvironment.objects.filter(job=job).delete()
    job.save()
    record(job, move, reason, actor=actor, from_state=before)
    sentence = f"Job {job.pk} ({job.name}) is now {after}: {reason.public}"
    transaction.on_commit(partial(logger.info, "%s", sentence))


def record(
    job: Job, kind: str, reason: Reason, *, actor: User | None = None, from_state: str | None = None
) -> None:
    """Add to the job's history, and tell its pages."""
    Event.objects.create(
        job=job,
        kind=kind,
        actor=actor,
        from_state=job.state if from_state is None else from_state,
        to_state=job.state,
        message=reason.public,
        private_message=reason.private,
    )
    bus.broadcast(bus.JOBS, bus.job_topic(job.pk))
