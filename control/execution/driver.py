"""Starts, stops and cleans up attempts on their back ends.

An attempt's row says which call is due. A Celery message only says which cluster to look at.
"""

import logging
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from typing import NamedTuple

from django.db import transaction
from django.db.models import Case, DateTimeField, Exists, F, OuterRef, Subquery, When
from django.db.models.functions import Coalesce
from django.utils import timezone

import bus
from control.admission.grace_limits import grace_of
from control.admission.job_classes import tailoring_of, update_class
from control.backends.submitters import submitter_for
from control.execution.call_batches import (
    BATCH,
    CallBatch,
    due_for_clean_up,
    keeping_locks,
    lock_due,
    running_batches,
)
from control.execution.exit_messages import clean_line
from control.execution.launch import callers_environment, render_launch, secrets_of
from control.pool.pool_state import PoolState
from jobs.lifecycle import attempts, reruns
from jobs.lifecycle.transitions import Reason
from jobs.logs.secret_mask import Mask
from jobs.models import Attempt, CallerEnvironment, Job, Rerun, Task
from jobs.states import Move, Outcome, TaskState
from muster.specs.frameworks.inherited_env import inherit
from muster.submitters.protocol import Refused, Submitter, TurnedAway, Unreachable
from store import Param, Params, Select, Update, save

REPEAT = timedelta(seconds=3)
AWAIT_TIDYING = timedelta(seconds=0.5)
RETRY_LOST = timedelta(seconds=30)
# For each cluster in one process, so that a back end that hangs does not take every worker thread.
MOST_BATCHES = 2
SLOW_SECONDS = 0.5
"""After this long, a batch stores its results and reads its rows again, and another may run beside it."""

logger = logging.getLogger(__name__)

_attempts = Select(
    Attempt.objects.filter(pk__in=Params("ids"))
    .select_related("job__owner", "job__queue", "job__cluster", "job__rerun__home")
    # Other fields would each cost a query. They are left out because reading all takes twice as long.
    .only(
        *("key", "number", "launched_at", "started_at", "finished_at", "stop_after", "stop_sent_at"),
        *(
            "placed_at",
            "next_move",
            "extended",
            "forced",
            "sealed_secrets",
            "job__owner__unix",
            "job__owner__is_superuser",
            "job__queue__path",
        ),
        *("job__owner__username", "job__owner__date_joined"),
        *("job__name", "job__document", "job__details", "job__job_class", "job__time_limit", "job__grace"),
        *("job__submitted_at", "job__finished_at", "job__attempt_count", "job__upload", "job__workload"),
        *("job__cluster__name", "job__cluster__submitter", "job__cluster__revision"),
        *("job__rerun__earlier_attempts", "job__rerun__home__submitted_at"),
    )
    .annotate(was_rerun=Exists(Rerun.objects.filter(of=OuterRef("job"))))
    .annotate(in_place=Subquery(CallerEnvironment.objects.filter(job=OuterRef("job")).values("sealed")))
    .order_by()
)
_tasks = Select(
    Task.objects.filter(attempt__in=Params("ids"))
    .select_related("node")
    .only("attempt", "role", "index", "size", "devices", "ports", "state", "run", "gone", "node__name")
    .annotate(log_done=F("log__done"))
)
_store_result = Update(
    Attempt.objects.filter(pk=Param("id")),
    launched_at=Coalesce("launched_at", Param("launched_at", DateTimeField())),
    stop_sent_at=Coalesce("stop_sent_at", Param("stop_sent_at", DateTimeField())),
    fault=Param("fault"),
    # If something else fell due during the call, its time stands.
    due_at=Case(When(due_at=Param("lock"), then=Param("due_next", DateTimeField())), default="due_at"),
)
_mark_cleaned = Update(
    Attempt.objects.filter(pk__in=Params("ids")), cleaned=True, sealed_secrets="", fault="", due_at=None
)


class _CallResult(NamedTuple):
    due_next: datetime | None = None
    """When the attempt is next due, unless it waits for a report from the observer."""
    launched_at: datetime | None = None
    stop_sent_at: datetime | None = None
    fault: str = ""
    cleaned: bool = False


class _DueAttempt(NamedTuple):
    attempt: Attempt
    tasks: Sequence[Task]
    has_unread_logs: bool
    sealed_in_place: str


def drive(cluster_id: int) -> None:
    """Make one batch of the calls that start, stop and restart tasks on a cluster."""
    if running_batches(cluster_id) < MOST_BATCHES and (batch := lock_due(cluster_id)):
        if len(batch.due_at) == BATCH:
            bus.nudge(bus.Work.DRIVE, cluster_id)
        make_calls(batch)


def make_calls(batch: CallBatch) -> None:
    with keeping_locks(batch):
        while _call_for_a_while(batch):
            # On a slow back end, a stop must not wait for all the starts that workers have locked.
            if stops := lock_due(batch.cluster_id, only_new_stops=True):
                with keeping_locks(stops):
                    while _call_for_a_while(stops):
                        batch.progressed_at = stops.progressed_at


def clean_up(cluster_id: int) -> None:
    """Have the back end forget the finished attempts that are due."""
    while due := due_for_clean_up(cluster_id):
        if not _call_for_a_while(CallBatch(cluster_id, dict(due))) and len(due) < BATCH:
            return


def _call_for_a_while(batch: CallBatch) -> bool:
    """Make calls for up to `SLOW_SECONDS`, and store their results. Returns whether any are left."""
    results, rows = {}, _read(attempt_ids := list(batch.due_at))
    stale_at = time.monotonic() + SLOW_SECONDS
    for attempt_id in attempt_ids:
        results[attempt_id] = _try_call(rows[attempt_id]) if attempt_id in rows else _CallResult()
        batch.progressed_at = time.monotonic()
        if batch.progressed_at >= stale_at:
            break
    _store(batch, results)
    return bool(batch.due_at)


def _read(attempt_ids: Sequence[int]) -> dict[int, _DueAttempt]:
    rows, tasks, unread = _attempts(ids=attempt_ids), defaultdict(list), set()
    for task in _tasks(ids=attempt_ids):
        tasks[task.attempt_id].append(task)
        if task.log_done is False:
            unread.add(task.attempt_id)
    return {row.pk: _DueAttempt(row, tasks[row.pk], row.pk in unread, row.in_place or "") for row in rows}


def _store(batch: CallBatch, results: Mapping[int, _CallResult]) -> None:
    with transaction.atomic():
        if cleaned := [key for key, result in results.items() if result.cleaned]:
            _mark_cleaned(ids=cleaned)
        others = ((key, result) for key, result in results.items() if not result.cleaned)
        _store_result.many(
            [result._asdict() | {"id": key, "lock": batch.due_at[key]} for key, result in others]
        )
        batch.due_at = {key: at for key, at in batch.due_at.items() if key not in results}
        if any(result.due_next and result.due_next <= timezone.now() for result in results.values()):
            bus.nudge(bus.Work.DRIVE, batch.cluster_id)


def _try_call(due: _DueAttempt) -> _CallResult:
    attempt = due.attempt
    try:
        return _do_what_is_due(due, submitter_for(attempt.job.cluster))
    except Exception as error:
        logger.warning("A call to the cluster of %s failed, and will be repeated: %r", attempt.job, error)
        # The text of `Unreachable` would show the back end's address to the job's owner.
        fault = (
            "It did not answer" if isinstance(error, Unreachable) else clean_line(str(error) or repr(error))
        )
        return _CallResult(timezone.now() + REPEAT, fault=fault)


def _do_what_is_due(due: _DueAttempt, submitter: Submitter) -> _CallResult:
    attempt = due.attempt
    if attempt.job.workload:
        # The observer makes the changes, from the attempt's row.
        submitter.wake()
        is_over = attempt.finished_at and all(task.gone for task in due.tasks) and not due.has_unread_logs
        return _CallResult(launched_at=timezone.now(), cleaned=bool(is_over))
    if attempt.finished_at:
        if not all(task.gone for task in due.tasks):
            # Tasks that were written off with a lost node must be stopped if the node comes back.
            submitter.stop(attempt.key, 0)
            return _CallResult(timezone.now() + RETRY_LOST, stop_sent_at=timezone.now())
        if due.has_unread_logs:
            return _CallResult()
        if not attempt.job.finished_at:
            submitter.keep_job(attempt.key)
        submitter.forget(attempt.key)
        _tidy(attempt, submitter)
        return _CallResult(cleaned=True)
    if attempt.stop_after:
        if attempt.stop_after > timezone.now():
            return _CallResult(attempt.stop_after)
        submitter.stop(attempt.key, grace_of(attempt, PoolState.load().tree.settings))
        if attempt.next_move == Move.REQUEUE and not attempt.stop_sent_at:
            _revise(attempt.job, submitter)
        return _CallResult(timezone.now() + REPEAT, stop_sent_at=timezone.now())
    if attempt.extended and attempt.launched_at:
        submitter.extend_time_limit(attempt.key, attempt.job.time_limit)
    if not attempt.launched_at and reruns.awaits_tidying(attempt.job):
        return _CallResult(timezone.now() + AWAIT_TIDYING)
    try:
        _start_tasks(due, submitter)
    except (Refused, TurnedAway) as refusal:
        if attempt.launched_at and isinstance(refusal, TurnedAway):
            # The rest of the gang runs on, so a restart is tried until its deadline.
            raise
        _handle_refusal(attempt, refusal)
        return _CallResult()
    # Another worker's launch, with the old time limit, may have come first.
    due_next = timezone.now() if attempt.extended and not attempt.launched_at else None
    return _CallResult(due_next, launched_at=timezone.now())


def _start_tasks(due: _DueAttempt, submitter: Submitter) -> None:
    attempt, tasks = due.attempt, due.tasks
    restarting = [task for task in tasks if task.run and task.state == TaskState.STARTING]
    ready_to_run = attempt.launched_at and submitter.tend(attempt.key) and not attempt.started_at
    if attempt.launched_at and not ready_to_run and not restarting:
        return
    variables, process = callers_environment(attempt.job, due.sealed_in_place)
    launch, variables = inherit(replace(render_launch(attempt, tasks, submitter), process=process), variables)
    secrets = variables | secrets_of(attempt)
    if not attempt.launched_at:
        submitter.start(launch, secrets)
    if ready_to_run:
        submitter.release(launch, secrets)
    for task in restarting:
        submitter.restart(launch, task.name, secrets)


def _tidy(attempt: Attempt, submitter: Submitter) -> None:
    job = attempt.job
    last = bool(job.finished_at) and attempt.number == job.attempt_count
    if last and vars(attempt)["was_rerun"] and reruns.rerun_has_started(job):
        last = False
    try:
        submitter.tidy(job.home, attempt.number, last=last)
    except Exception as error:
        logger.warning("The folder of %s could not be tidied: %s", job, error)


def _revise(stale: Job, submitter: Submitter) -> None:
    """Let the submitter resize a job that is being requeued."""
    before = tailoring_of(stale)
    if (revised := submitter.revise(before)) != before:
        with transaction.atomic():
            if (job := attempts.lock_job(stale.pk)).job_class_id == stale.job_class_id:
                update_class(job, revised, admin_priority=job.job_class.admin_priority)
                save(job)


@transaction.atomic
def _handle_refusal(stale: Attempt, refusal: Refused | TurnedAway) -> None:
    """End an attempt that the back end would not start: requeue the job, or fail it."""
    attempt = attempts.lock_job(stale.job_id).attempts.get(pk=stale.pk)
    if attempt.outcome:
        return
    message = Mask(attempt).text(str(refusal))
    if isinstance(refusal, TurnedAway) or attempts.may_retry_after_refusal(attempt.job):
        opening = "The cluster would not start it now, so the gang was taken back"
        attempts.take_back(attempt, Reason(f"{opening}.", f"{opening}: {clean_line(message)}"), [])
    else:
        opening = "The cluster refused to start it"
        attempts.decide(attempt, Outcome.FAILED, Move.FAIL, Reason(f"{opening}.", f"{opening}: {message}"))
    attempts.stop(attempt)
