"""The scheduling pass: read one snapshot, plan, and commit the plan whole."""

import logging
from datetime import datetime

from django.db import transaction

import bus
from control.backends import common_settings
from control.leases import Hold, LeaseLost
from control.models import Lease
from control.snapshot import World
from jobs import attempts
from jobs.models import JobClass
from jobs.states import State
from muster.scheduler import Plan, plan

LEASE = "scheduler"

logger = logging.getLogger(__name__)


def run_passes() -> None:
    """One pass, and one more if any were asked for meanwhile. If another process is at it, leave it word."""
    if not (hold := Hold.acquire(LEASE)):
        return
    try:
        while not (_one_pass(hold) and hold.release_unless_wanted()):
            pass
    except LeaseLost:
        logger.warning("A scheduling pass outlasted its lease, and its plan was dropped.")
    except BaseException:
        hold.release()
        raise


def last_pass() -> datetime | None:
    """When it ended. While one runs, this is in the future."""
    return Lease.objects.filter(name=LEASE).values_list("expires_at", flat=True).first()


def _one_pass(hold: Hold) -> bool:
    """False if queues or nodes were edited while it planned."""
    with transaction.atomic():
        world = World.load()
        snapshot = world.now()
    decided = plan(snapshot)
    with transaction.atomic():
        hold.renew()
        if not world.is_current():
            return False
        _commit_starts(world, decided)
        _commit_waits(decided)
    logger.debug(
        "A pass started %d jobs, and left %d classes waiting.", len(decided.starts), len(decided.waits)
    )
    return True


def _commit_starts(world: World, decided: Plan) -> None:
    clusters = {cluster.pk: common_settings(cluster.settings) for cluster in world.clusters.values()}
    for start in decided.starts:
        job = attempts.lock_job(start.job)
        if job.state == State.QUEUED:
            cluster = clusters[job.cluster_id]
            attempts.place(job, start.members, world.nodes[cluster.name], start_timeout=cluster.start_timeout)
        else:
            # It was cancelled meanwhile, and the room planned for it is free for another.
            bus.nudge(bus.Work.SCHEDULE)


def _commit_waits(decided: Plan) -> None:
    stored = dict(JobClass.objects.filter(blockers__isnull=False).values_list("pk", "blockers"))
    wanted = {
        class_id: [blocker.model_dump(exclude_none=True) for blocker in blockers]
        for class_id, blockers in decided.waits.items()
    }
    for class_id in stored | wanted:
        if stored.get(class_id) != wanted.get(class_id):
            JobClass.objects.filter(pk=class_id).update(blockers=wanted.get(class_id))
            bus.broadcast(bus.WAITING)
