"""Every call that changes a back end. The row says what is due, and a message only where to look."""

import logging
from datetime import datetime, timedelta

from django.db import transaction
from django.utils import timezone

from clusters.models import Cluster
from control.backends import submitter_for
from jobs import attempts
from jobs.models import Attempt, PrivateEnvironment, Task
from jobs.states import Move, Outcome, TaskState
from jobs.transitions import Reason
from muster.specs import frameworks
from muster.specs.launch import Gang, Launch, Member
from muster.submitters.protocol import Refused, Submitter

# After this long a call is taken to have died with its worker. Every call is safe to repeat.
CLAIM = timedelta(seconds=60)
REPEAT = timedelta(seconds=3)

logger = logging.getLogger(__name__)


def drive(attempt_id: int) -> None:
    now = timezone.now()
    row = Attempt.objects.filter(pk=attempt_id, cleaned=False)
    if not row.filter(due_at__lte=now).update(due_at=now + CLAIM):
        return
    attempt = Attempt.objects.select_related("job__cluster").get(pk=attempt_id)
    try:
        due_next = _do_what_is_due(attempt, submitter_for(attempt.job.cluster))
    except Exception as error:
        logger.warning(
            "The cluster of %s did not take a call, which will be repeated: %r", attempt.job, error
        )
        due_next = timezone.now() + REPEAT
    # If something else fell due during the call, its time stands.
    row.filter(due_at=now + CLAIM).update(due_at=due_next)


def _do_what_is_due(attempt: Attempt, submitter: Submitter) -> datetime | None:
    """Returns when to look again, if that needs no news from the observer."""
    row = Attempt.objects.filter(pk=attempt.pk)
    if attempt.finished_at:
        if not attempt.tasks.filter(log__done=False).exists():
            submitter.forget(attempt.key)
            row.update(cleaned=True, due_at=None)
        return None
    if attempt.stop_after:
        if attempt.stop_after > timezone.now():
            return attempt.stop_after
        submitter.stop(attempt.key, attempt.job.spec.grace)
        row.filter(stop_sent_at=None).update(stop_sent_at=timezone.now())
        return timezone.now() + REPEAT
    try:
        _start_tasks(attempt, submitter)
    except Refused as refusal:
        _fail(attempt, str(refusal))
    else:
        row.filter(launched_at=None).update(launched_at=timezone.now())
    return None


def _start_tasks(attempt: Attempt, submitter: Submitter) -> None:
    tasks = list(attempt.tasks.select_related("node"))
    launch = _render(attempt, tasks, submitter)
    private = PrivateEnvironment.objects.filter(job=attempt.job).first()
    secrets = private.variables if private else {}
    if not attempt.launched_at:
        submitter.start(launch, secrets)
    for task in tasks:
        if task.run and task.state == TaskState.STARTING:
            submitter.restart(launch, task.name, secrets)


def _render(attempt: Attempt, tasks: list[Task], submitter: Submitter) -> Launch:
    members = [
        Member(role=t.role, index=t.index, node=t.node.name, size=t.size, devices=t.devices, run=t.run)
        for t in tasks
    ]
    gang = Gang(key=attempt.key, job_id=attempt.job_id, attempt=attempt.number, members=members)
    return frameworks.render(attempt.job.spec, gang, submitter.addresses(gang))


@transaction.atomic
def _fail(stale: Attempt, words: str) -> None:
    attempt = attempts.lock_job(stale.job_id).attempts.get(pk=stale.pk)
    if not attempt.outcome:
        refused = "The cluster refused to start it"
        attempts.decide(attempt, Outcome.FAILED, Move.FAIL, Reason(f"{refused}.", f"{refused}: {words}"))
        attempts.stop(attempt)


def clear_orphans(cluster_id: int) -> None:
    """Stop what runs on a back end under a key that no open attempt has, such as a launch that came late."""
    cluster = Cluster.objects.get(pk=cluster_id)
    submitter = submitter_for(cluster)
    for key in cluster.orphans:
        submitter.stop(key, 0)
    listing = submitter.observe()
    for key in cluster.orphans:
        if all(task.gone for task in listing.get(key, {}).values()):
            submitter.forget(key)
