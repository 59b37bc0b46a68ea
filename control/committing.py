"""Writing a plan to the database. A job that changed meanwhile is skipped, with any preemption for it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from django.forms.models import model_to_dict
from django.utils import timezone

import bus
from control.backends import common_settings
from control.growth import commit_growth
from control.world import World
from jobs import attempts, reservations
from jobs.models import Job, JobClass, Reservation
from jobs.placing import PlacedGang, Seat, place_all
from jobs.states import WAITING, Move, Outcome, State
from jobs.transitions import Reason, record
from muster.scheduler import Eviction, Plan, Release, Start
from muster.scheduler import snapshot as view
from muster.scheduler.forecast import pause_after_timeout
from muster.specs.durations import format_duration
from muster.specs.replies import Blocker
from muster.specs.wording import name_jobs

_GROUNDS = {
    "guarantee": "which is within its queue's guarantee while this job was borrowing",
    "priority": "which has a higher priority in the queue",
    "backfill": "whose held room this job was using",
}


def commit_plan(world: World, decided: Plan) -> None:
    """Call it in a transaction, with a world that is still current."""
    stored = Reservation.objects.in_bulk()
    planned = {start.job for start in decided.starts} | decided.reservations.keys()
    locked = Job.objects.select_for_update().in_bulk(planned | stored.keys())
    unchanged = {
        job.id: row
        for waiting, job in decided.board.snapshot.waiting_jobs()
        if (row := locked.get(job.id))
        and row.state in WAITING
        and not row.gate
        and (row.held_by_id, row.job_class_id, row.time_limit) == (None, waiting.id, job.time_limit)
    }
    if planned - unchanged.keys():
        # The room that was planned for it is free for another.
        bus.nudge(bus.Work.SCHEDULE)
    for job_id in stored.keys() - planned:
        _release(locked[job_id], decided.releases.get(job_id))
    timeouts = {name: common_settings(row.settings).start_timeout for name, row in world.clusters.items()}
    place_all(
        [_gang(world, one, unchanged[one.job], timeouts) for one in decided.starts if one.job in unchanged]
    )
    for job_id in decided.reservations.keys() & unchanged.keys():
        _reserve(unchanged[job_id], decided, stored.get(job_id))
    _evict(decided.evictions, unchanged)
    _store_waits(decided)
    commit_growth(decided.growing)


def _gang(world: World, start: Start, job: Job, timeouts: Mapping[str, float]) -> PlacedGang:
    cluster, seats = start.running.request.cluster, []
    for member, share in zip(start.members, start.running.shares, strict=True):
        row = world.nodes[cluster][share.node]
        devices = [(row.device_ids[at], row.node.devices[at].kind, amount) for at, amount in share.devices]
        seats.append(Seat(member, row.id, devices))
    return PlacedGang(job, seats, sorted(start.running.hosts), timeouts[cluster])


def _release(job: Job, release: Release | None) -> None:
    if release and release.cause == "timed_out":
        reservations.time_out(job, pause_after_timeout(job.spec.gang.timeout or 0))
    elif release and release.cause == "preempted":
        reservations.preempt(job, release.by)
    else:
        reservations.cancel(job, "the job now waits for something other than room")


def _reserve(job: Job, decided: Plan, stored: Reservation | None) -> None:
    row = _as_row(decided.reservations[job.pk], job.pk)
    row.blockers = _as_data(decided.blockers_of(job.pk))
    if not stored or model_to_dict(stored) != model_to_dict(row):
        row.save()
        bus.broadcast(bus.JOBS, bus.job_topic(job.pk))
    if job.state == State.QUEUED:
        reservations.begin(job, row)


def _as_row(reservation: view.Reservation, job_id: int) -> Reservation:
    ready_at = reservation.ready_at
    return Reservation(
        job_id=job_id,
        since=datetime.fromtimestamp(reservation.since, UTC),
        position=reservation.position,
        queue=reservation.queue,
        nodes=reservation.nodes,
        pools=sorted(map(list, reservation.pools)),
        claim=reservation.claim,
        awaits=sorted(reservation.awaits),
        ready_at=None if ready_at is None else datetime.fromtimestamp(ready_at, UTC),
        held=reservation.held,
    )


def _evict(evictions: Sequence[Eviction], unchanged: Mapping[int, Job]) -> None:
    stopped = defaultdict(list)
    for eviction in evictions:
        if not (asker := unchanged.get(eviction.for_job)):
            continue
        victim, whom = attempts.lock_job(eviction.victim), f"job {asker.pk} in {asker.queue.path}"
        # One that has ended meanwhile, or is ending, makes room just as well.
        if not (attempt := victim.attempts.filter(finished_at=None, outcome="").first()):
            continue
        if eviction.ground != "idle":
            reason = Reason(f"Preempted for {whom}, {_GROUNDS[eviction.ground]}.")
            attempts.decide(attempt, Outcome.PREEMPTED, Move.REQUEUE, reason)
        elif victim.idle_since:
            idle_for = format_duration(round((timezone.now() - victim.idle_since).total_seconds()))
            reason = Reason(f"Stopped for {whom}, after its GPUs had been idle for {idle_for}.")
            attempts.decide(attempt, Outcome.IDLE, Move.FAIL, reason)
        else:
            continue
        attempts.stop(attempt)
        stopped[asker].append(eviction.victim)
    for asker, victims in stopped.items():
        record(asker, "preempting", Reason(f"Preempting {name_jobs(sorted(victims))} to make room."))


def _as_data(blockers: Sequence[Blocker]) -> list[dict[str, Any]]:
    return [blocker.model_dump(exclude_defaults=True) for blocker in blockers]


def _store_waits(decided: Plan) -> None:
    stored = dict(JobClass.objects.filter(blockers__isnull=False).values_list("pk", "blockers"))
    wanted = {class_id: _as_data(blockers) for class_id, blockers in decided.waits.items()}
    changed = [
        JobClass(pk=key, blockers=wanted.get(key))
        for key in stored | wanted
        if stored.get(key) != wanted.get(key)
    ]
    if changed:
        JobClass.objects.bulk_update(changed, ["blockers"], batch_size=100)
        bus.broadcast(bus.WAITING)
