"""Chooses the waiting jobs for which an autoscaling cluster should add nodes."""

from collections import Counter
from itertools import chain

from muster.scheduler.model.snapshot import Request, WaitingClass
from muster.scheduler.pass_state import PassState
from muster.scheduler.policy.quota import UsageTotals
from muster.scheduler.steps.order import Order
from muster.scheduler.steps.ruled_out import RuledOut
from muster.specs.gpu_models import model_resource
from muster.specs.quantities import GPU, Resources

MAX_JOBS_TO_GROW_FOR = 64


def jobs_to_grow_for(state: PassState) -> list[int]:
    """The ids of the jobs that a pass left waiting, in order, as far as quota would let all of them run."""
    growing = {
        name for name, cluster in state.snapshot.clusters.items() if cluster.grows and not cluster.outage
    }
    if not growing:
        return []
    chosen: list[int] = []
    over_quota: set[int] = set()

    def could_use_new_nodes(request: Request) -> bool:
        return request.cluster in growing and not request.nodes

    def following(waiting: WaitingClass, start: int) -> int | None:
        if could_use_new_nodes(waiting.request) and waiting.id not in over_quota:
            for position in range(start, len(waiting.jobs)):
                job_id = waiting.jobs[position].id
                if not (job_id in state.started or job_id in state.claims or job_id in state.reservations):
                    return position
        return None

    def allowed_usage(request: Request) -> Resources | None:
        usages = (usage for usage in _usages(state, request) if not state.budgets.exhausted(request, usage))
        return next((usage for usage in usages if not state.quota.exceeded(request, usage, promised)), None)

    reserving = [
        (reservation.waiting, reservation.job)
        for reservation in state.reservations.values()
        if could_use_new_nodes(reservation.request)
    ]
    # Passed to the quota check as usage to leave out. Its amounts are negative, so the chosen jobs are added.
    promised = UsageTotals()
    ruled_out = RuledOut(state)
    for waiting, job in chain(reserving, Order(state).turns(following, ruled_out, lambda *_: None)):
        request = waiting.request
        state.set_ignored(state.reservations.keys() & {*chosen, job.id})
        if (usage := allowed_usage(request)) is None:
            over_quota.add(waiting.id)
            if job.id not in state.reservations:
                ruled_out.extend(waiting, job, lambda sizes, _: allowed_usage(sizes.smallest) is None)
            continue
        promised.add(request, usage, -1)
        chosen.append(job.id)
        if len(chosen) == MAX_JOBS_TO_GROW_FOR:
            break
    state.set_ignored(frozenset())
    return chosen


def _usages(state: PassState, request: Request) -> list[Resources]:
    """The usage of each variant. If the cluster has no matching GPU yet, assumes the first model named."""
    if variants := state.variants(request):
        return [variant.usage for variant in variants]
    usage = Counter(request.ask)
    for role in request.roles:
        if role.gpu_models:
            usage[model_resource(role.gpu_models[0])] += role.replicas * role.size[GPU]
    return [usage]
