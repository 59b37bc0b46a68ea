"""The Celery tasks. Each is short, and safe to run late, twice or not at all.

Most go through `single_flight`, or a backlog of one kind would take every worker.
"""

from collections.abc import Callable
from datetime import timedelta

from celery import shared_task
from django.conf import settings
from django.db.models import BooleanField, Exists, ExpressionWrapper, Q
from django.utils import timezone

import bus
from bus.batch_errors import logging_failure
from bus.single_flight import single_flight
from control import notifier
from control.admission import external_jobs
from control.admission.job_classes import forget_unused_classes
from control.admission.submit import forget_old_keys
from control.disk import job_usage
from control.execution import autoscaler, driver, orphans
from control.execution.call_batches import due_attempts
from control.maintenance import health, retention
from control.queues import budget_notices, queue_file
from control.scheduling import passes
from control.scheduling.last_pass import last_pass
from jobs.changes import prune_changes
from jobs.models import Booking, Job
from jobs.queries.sweeps import forget_unneeded_environments
from jobs.states import PLACED, WAITING
from jobs.uploads.serve import forget_old_uploads
from notifications.inbox import forget_old_notifications
from store import Param, Select

RECONCILE_SECONDS = 1
AUDIT_SECONDS = 60
# Passes go on when nothing waits, because the health check takes them as the sign of a live worker.
IDLE_PASS_INTERVAL = timedelta(seconds=10)

_due_work = Select(
    due_attempts(Param("now"))
    .order_by()
    .values_list("job__cluster", ExpressionWrapper(Q(finished_at=None), BooleanField()))
    .distinct()
)
_a_waiting_job = Select(Job.objects.filter(state__in=WAITING).values_list("pk")[:1])
_a_job_that_may_stop = Select(
    Job.objects.filter(state__in=PLACED)
    .filter(Exists(Booking.objects.filter(end__gt=Param("now"))) | Q(could_grow_since__isnull=False))
    .values_list("pk")[:1]
)
_a_back_off_that_ended = Select(
    Job.objects.filter(not_before__gte=Param("since"), not_before__lte=Param("now")).values_list("pk")[:1]
)


@shared_task(name=bus.Work.SCHEDULE.value)
def schedule() -> None:
    if batch := single_flight(bus.Work.SCHEDULE).run(lambda: passes.run_passes(will_start=True), paced=True):
        driver.make_calls(batch)


@shared_task(name=bus.Work.DRIVE.value)
def drive(cluster_id: int) -> None:
    single_flight(bus.Work.DRIVE, cluster_id).run(
        lambda: driver.drive(cluster_id), max_wait=driver.SLOW_SECONDS
    )


@shared_task(name=bus.Work.CLEAN_UP.value)
def clean_up(cluster_id: int) -> None:
    single_flight(bus.Work.CLEAN_UP, cluster_id).run_unless_running(lambda: driver.clean_up(cluster_id))


@shared_task(name=bus.Work.CLEAR_ORPHANS.value)
def clear_orphans(cluster_id: int) -> None:
    single_flight(bus.Work.CLEAR_ORPHANS, cluster_id).run(lambda: orphans.clear(cluster_id))


@shared_task(name=bus.Work.PROVISION.value)
def provision(cluster_id: int) -> None:
    single_flight(bus.Work.PROVISION, cluster_id).run(lambda: autoscaler.provision(cluster_id))


@shared_task(name=bus.Work.TAKE_IN.value)
def take_in(cluster_id: int) -> None:
    single_flight(bus.Work.TAKE_IN, cluster_id).run(lambda: external_jobs.take_in(cluster_id))


@shared_task(name=bus.Work.NOTIFY.value)
def notify() -> None:
    single_flight(bus.Work.NOTIFY).run(notifier.notify)


@shared_task(name=bus.Work.DELIVER.value)
def deliver() -> None:
    notifier.deliver()


@shared_task(name=bus.Work.AUDIT.value)
def audit() -> None:
    _run_steps(
        health.audit,
        budget_notices.tell_of_budgets,
        forget_old_uploads,
        forget_unneeded_environments,
        forget_old_notifications,
        forget_old_keys,
        forget_unused_classes,
        prune_changes,
        retention.expire,
    )


@shared_task(name=bus.Work.MEASURE_DISK.value)
def measure_disk() -> None:
    single_flight(bus.Work.MEASURE_DISK).run(job_usage.measure)


@shared_task(name=bus.Work.RELOAD_QUEUES.value)
def reload_queues() -> None:
    queue_file.follow()


@shared_task(name=bus.Work.RECONCILE.value)
def reconcile() -> None:
    """Runs on a timer, and asks for all work that is due, in case its message was lost."""
    if settings.MUSTER_QUEUES:
        bus.nudge(bus.Work.RELOAD_QUEUES)
    _run_steps(_nudge_drivers, _nudge_scheduler, notifier.nudge_if_due, _nudge_disk_use)


def _run_steps(*steps: Callable[[], None]) -> None:
    for step in steps:
        with logging_failure(f"The periodic step {step.__module__}.{step.__name__}"):
            step()


def _nudge_drivers() -> None:
    for cluster_id, is_unfinished in _due_work(now=timezone.now()):
        bus.nudge(bus.Work.DRIVE if is_unfinished else bus.Work.CLEAN_UP, cluster_id)


def _nudge_scheduler() -> None:
    now, ended = timezone.now(), last_pass()
    interval = (
        passes.BUSY_INTERVAL if _a_waiting_job() or _a_job_that_may_stop(now=now) else IDLE_PASS_INTERVAL
    )
    if not ended or ended + interval <= now or _a_back_off_that_ended(since=ended, now=now):
        bus.nudge(bus.Work.SCHEDULE)


def _nudge_disk_use() -> None:
    if job_usage.is_due():
        bus.nudge(bus.Work.MEASURE_DISK)
