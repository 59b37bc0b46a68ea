"""Explains one waiting job: its blockers, an estimated start and a suggestion.

This is too slow for every pass, so it is done on request.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import ceil, inf

from muster.scheduler.active_reservation import Candidate
from muster.scheduler.decisions import Plan
from muster.scheduler.explain.forecast import Forecast, forecast, without_min_runtime
from muster.scheduler.explain.suggestions import suggest_start
from muster.scheduler.model.snapshot import Job, Request, Running, Snapshot, WaitingClass
from muster.scheduler.pass_state import PassState
from muster.scheduler.planner import plan
from muster.scheduler.policy.bookings import NONE_CLOSED
from muster.scheduler.policy.quota import Quotas, UsageTotals
from muster.scheduler.steps.order import Order
from muster.scheduler.steps.preemption import may_displace_others
from muster.specs.durations import format_duration
from muster.specs.queue_paths import branch
from muster.specs.replies import Blocker
from muster.specs.reply_text import MOST_JOBS_NAMED, name_jobs

_BY_LIMITS = "That is if every job runs to its time limit, and no new job goes ahead of it."

_SHORTEST = Job(0, time_limit=0, grace=0)

_Keys = tuple[tuple[float, ...], tuple[float, ...]]


@dataclass(frozen=True)
class Explanation:
    blockers: Sequence[Blocker]
    """Empty if the next pass starts it."""
    starts_at: float | None
    basis: str
    """What the estimate assumes, or why there is none."""
    suggestion: str | None = None
    awaits_unlimited: bool = False
    """It has no estimate because of jobs without a time limit."""


def explain(snapshot: Snapshot, job_id: int, decided: Plan | None = None) -> Explanation:
    """Explains a job that the snapshot lists. `decided` is the snapshot's plan, if the caller has it."""
    decided = decided or plan(snapshot)
    if any(start.job == job_id for start in decided.starts):
        return Explanation([], snapshot.now, "The next pass starts it.")
    waiting, job = snapshot.find_waiting(job_id)
    blockers = decided.blockers_of(job_id)
    if blockers[0].kind == "never_fits":
        return Explanation(
            blockers,
            None,
            "It cannot start until a quota or the cluster grows.",
            _suggest(snapshot, waiting, job),
        )
    reservation = decided.reservations.get(job_id)
    if not reservation and (ahead := _jobs_ahead(decided, waiting, job)):
        blockers = [*(blocker for blocker in blockers if blocker.kind != "behind"), ahead]
    if protected := _protected_victims(snapshot, decided, waiting.request, job_id):
        blockers = [*blockers, protected]
    if job.reserves_after > snapshot.now:
        left = format_duration(ceil(job.reserves_after - snapshot.now))
        message = f"Its reservation timed out, so others have a turn before it reserves again in {left}."
        blockers = [*blockers, Blocker(kind="backoff", message=message)]
    future = forecast(snapshot, decided, job_id)
    starts_at = future.starts_at
    if future.cut_short and reservation and reservation.nodes:
        starts_at = reservation.ready_at
    basis, awaits_unlimited = _BY_LIMITS, False
    if starts_at is None and not (basis := _other_cause(future, decided, waiting.request)):
        unlimited = [running for running in future.still_running if running.job.span == inf]
        named = _jobs_in_the_way(unlimited, decided.final_state, waiting.request, job_id)
        basis, awaits_unlimited = _name_the_unlimited(named, decided.final_state), bool(named)
    suggestion = None if reservation and reservation.claim else _suggest(snapshot, waiting, job)
    return Explanation(blockers, starts_at, basis, suggestion, awaits_unlimited)


def _suggest(snapshot: Snapshot, own_class: WaitingClass, job: Job) -> str | None:
    others = [
        replace(
            waiting, count=waiting.count - 1, jobs=[other for other in waiting.jobs if other.id != job.id]
        )
        if waiting is own_class
        else waiting
        for waiting in snapshot.waiting
    ]
    return suggest_start(
        plan(replace(snapshot, waiting=[waiting for waiting in others if waiting.count])).final_state,
        own_class.request,
        job,
    )


def _protected_victims(snapshot: Snapshot, decided: Plan, request: Request, job_id: int) -> Blocker | None:
    """The blocker for a job that would preempt now if `min_runtime` did not protect its victims."""
    state = decided.final_state
    if job_id in state.claims or not may_displace_others(state, request):
        return None
    if not (
        protected := {running.job.id: running for running in snapshot.running if state.protected_for(running)}
    ):
        return None
    evictions = plan(without_min_runtime(snapshot)).evictions
    if not (
        jobs := sorted(
            eviction.victim
            for eviction in evictions
            if eviction.for_job == job_id and eviction.victim in protected
        )
    ):
        return None
    left = format_duration(ceil(max(state.protected_for(protected[victim]) for victim in jobs)))
    message = f"It would preempt {name_jobs(jobs)}, which min_runtime protects for another {left}."
    return Blocker(kind="min_runtime", message=message, jobs=jobs[:MOST_JOBS_NAMED])


def _other_cause(future: Forecast, decided: Plan, request: Request) -> str:
    """Why there is no estimate, or "" if running jobs are in the way."""
    state, cluster = decided.final_state, decided.final_state.snapshot.clusters[request.cluster]
    cluster = cluster.open_to(request)
    if future.fails_on_timeout:
        return "If every job runs to its time limit, its gang.timeout ends first, and it fails."
    if cluster.outage or not (cluster.nodes or cluster.grows):
        return "It is not known when the cluster will start jobs."
    if not any(state.fits_when_vacant(request, variant, NONE_CLOSED) for variant in state.variants(request)):
        if cluster.grows:
            return "It is not known when the cluster will add the room."
        return "It needs room that is drained, down, faulty, in doubt or in use outside Muster."
    budgets = [state.budgets.exhausted(request, variant.usage) for variant in state.variants(request)]
    if budgets and all(any(not use.limit for use in uses) for uses in budgets):
        return "It cannot start until its budget is raised."
    return "Too many jobs start or end before it to work this out." if future.cut_short else ""


def _name_the_unlimited(named: Sequence[int], state: PassState) -> str:
    if not named:
        return "A job in its way has outlived its grace."
    has = "has" if len(named) == 1 else "have"
    if state.running.keys().isdisjoint(named):
        return f"{name_jobs(named).capitalize()} would start before it, and {has} no time limit."
    return f"It waits for {name_jobs(named)}, which {has} no time limit."


def _jobs_in_the_way(
    unlimited: Sequence[Running], state: PassState, request: Request, job_id: int
) -> list[int]:
    """The ids of the jobs without a time limit that it waits for.

    These are the ones that its reservation awaits, or else that use up its quota, or else that run on its
    nodes or its cluster.
    """
    awaited = state.reservations[job_id].record.awaits if job_id in state.reservations else frozenset()
    quota = Quotas(state.snapshot.queues, UsageTotals(unlimited))
    short = [bound for variant in state.variants(request) for bound in quota.exceeded(request, variant.usage)]
    on_cluster = [running for running in unlimited if running.request.cluster == request.cluster]
    choices = (
        [running for running in unlimited if running.job.id in awaited],
        [running for running in unlimited if any(bound.is_used_by(request, running) for bound in short)],
        [running for running in on_cluster if any(share.node in request.nodes for share in running.shares)],
        on_cluster,
    )
    return sorted(running.job.id for running in next(filter(None, choices), unlimited))


def _jobs_ahead(decided: Plan, own_class: WaitingClass, job: Job) -> Blocker | None:
    """The blocker that names the jobs and queues that want the same devices and now come first."""
    state, request = decided.final_state, own_class.request
    order = Order(state)
    own_place, age = order.key_of_job(request, job), (job.queued_at, job.id)
    jobs, queues = list[int](), dict[str, None]()
    by_priority, priority_ignored = 0, False
    for classes, keys in _rivals(state, order, request):
        other, (key, own_key) = classes[0].request, keys
        if key > own_key:
            continue
        is_own = (other.queue, other.owner) == (request.queue, request.owner)
        first = (
            listed.id
            for waiting in classes
            for listed in waiting.jobs
            if listed.id not in state.started
            and (
                key < own_key
                or (
                    order.key_of_job(other, listed) < own_place
                    if is_own
                    else (listed.queued_at, listed.id) < age
                )
            )
        )
        if other.queue != request.queue:
            if next(first, None) is not None:
                queues[branch(other.queue, request.queue)[-1]] = None
            continue
        jobs += (ahead := list(first))
        by_priority += len(ahead) if state.priority_lead(other, request) > 0 else 0
        priority_ignored |= bool(ahead) and request.priority > max(
            other.priority, state.queue_priority(request)
        )
    count = len(jobs)
    parts = []
    if count:
        names = name_jobs(sorted(jobs), count)
        how_many = "" if by_priority == count else f"{by_priority:,} of them "
        cause = f", {how_many}by a higher priority" if by_priority else ""
        verb = "is" if count == 1 else "are"
        parts.append(f"{names.capitalize()} {verb} ahead of it in {request.queue}{cause}.")
    if priority_ignored:
        parts.append(f"Its priority orders only {request.owner}'s own jobs, since no admin set it.")
    if queues:
        names = ", ".join(list(queues)[:MOST_JOBS_NAMED]) + (", ..." if len(queues) > MOST_JOBS_NAMED else "")
        parts.append(f"By guarantee and recent usage, jobs in {names} go first.")
    return (
        Blocker(kind="behind", message=" ".join(parts), jobs=sorted(jobs)[:MOST_JOBS_NAMED])
        if parts
        else None
    )


def _rivals(
    state: PassState, order: Order, request: Request
) -> Iterator[tuple[Sequence[WaitingClass], _Keys]]:
    """The classes that want the same devices, with the keys by which the order compares the two."""
    device_groups = state.device_groups(request)

    def keys_against(other: Request) -> _Keys | None:
        if other.cluster != request.cluster or not any(
            not device_groups.isdisjoint(variant.device_groups)
            and state.competes(Candidate(other, _SHORTEST, variant), request.owner)
            for variant in state.variants(other)
        ):
            return None
        if other.queue == request.queue:
            key_of = order.key_within_user if other.owner == request.owner else order.key_among_users
            return key_of(other), key_of(request)
        return (
            order.key_among_siblings(branch(other.queue, request.queue)[-1], other),
            order.key_among_siblings(branch(request.queue, other.queue)[-1], request),
        )

    for family in state.families.values():
        yield from ((sizes.classes, keys) for sizes, keys in family.by_fact(keys_against) if keys)
