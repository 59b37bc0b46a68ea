"""The rules that every plan must obey, computed from the snapshot without the scheduler's own accounting."""

from collections import Counter
from dataclasses import replace
from itertools import permutations
from math import ceil, inf

from muster.scheduler import plan
from muster.scheduler.model.snapshot import Running
from muster.specs.gpu_models import amount_of, model_matches
from muster.specs.queue_inheritance import inherited
from muster.specs.queue_paths import branch, lineage
from muster.specs.queue_settings import QueueSettings
from tests.scheduler import builders

DAY = 86400


def usage_of(state, running):
    usage = Counter()
    for share in running.shares:
        usage.update(cpu=share.cpu, memory=share.memory)
        for position, amount in share.devices:
            device = state.clusters["lab"].by_name[share.node].devices[position]
            usage.update({device.kind: amount, f"{device.kind}/{device.model}": amount})
    return usage


def used_in(state, jobs, path, resource, owner=None):
    below = (
        running
        for running in jobs
        if path in lineage(running.request.queue) and owner in (None, running.request.owner)
    )
    return sum(amount_of(usage_of(state, running), resource) for running in below)


def occupied_by(state, jobs, path, resource, count_cpus=True):
    """On each node, the cards that it touches, or as large a part of the GPUs as it has of the CPUs."""
    shares = [share for running in jobs if path in lineage(running.request.queue) for share in running.shares]
    total = 0
    for node in state.clusters["lab"].nodes:
        if node.devices and amount_of({"gpu": 1, f"gpu/{node.devices[0].model}": 1}, resource):
            here = [share for share in shares if share.node == node.name]
            cards = {position for share in here for position, _ in share.devices}
            cpus = sum(share.cpu for share in here) if count_cpus else 0
            total += max(1000 * len(cards), 1000 * len(node.devices) * cpus // node.capacity["cpu"])
    return total


def check_nodes(state, jobs):
    for node in state.clusters["lab"].nodes:
        shares = [share for running in jobs for share in running.shares if share.node == node.name]
        assert sum(share.cpu for share in shares) <= node.capacity["cpu"]
        for position in range(len(node.devices)):
            assert sum(amount for share in shares for at, amount in share.devices if at == position) <= 1000


def check_gang(state, start):
    request, nodes = start.running.request, state.clusters["lab"].by_name
    if request.elastic:
        replicas = request.elastic.replicas + len(start.members) - request.task_count
        assert request.elastic.replicas <= replicas <= request.elastic.max_replicas
        request = request.with_replicas(replicas)
    whole_gang = [(role.name, index, role.size) for role in request.roles for index in range(role.replicas)]
    assert [(member.role, member.index, member.size) for member in start.members] == whole_gang
    models = {role.name: set() for role in request.roles}
    for member, share in zip(start.members, start.running.shares, strict=True):
        assert nodes[share.node].in_service
        assert (share.cpu, sum(amount for _, amount in share.devices)) == (
            member.size.get("cpu", 0),
            member.size.get("gpu", 0),
        )
        devices = [nodes[share.node].devices[position] for position, _ in share.devices]
        assert sorted(device.address for device in devices) == member.devices.get("gpu", [])
        models[member.role] |= {device.model for device in devices}
    for role in request.roles:
        assert len(models[role.name]) <= 1
        assert all(model_matches(typed, model) for typed in role.gpu_models for model in models[role.name])
    if request.nodes:
        assert {member.node for member in start.members} <= set(request.nodes)
    if request.within:
        assert len({nodes[member.node].labels[request.within] for member in start.members}) == 1


def check_apart(request, tasks):
    """`tasks` has the role and the node of each task or placeholder."""
    apart = {role.name for role in request.roles if role.rules and role.rules.apart}
    nodes = [node for role, node in tasks if role in apart]
    assert len(set(nodes)) == len(nodes)


def check_quota(state, jobs, new):
    """A lowered limit may stay exceeded, but nothing new may add to it."""
    for path in lineage(new.request.queue):
        queue = state.queues[path]
        for limits, owner in ((queue.max, None), (queue.user_max, new.request.owner)):
            for resource, limit in limits.items():
                if amount_of(usage_of(state, new), resource):
                    assert used_in(state, jobs, path, resource, owner) <= limit
        assert sum(path in lineage(running.request.queue) for running in jobs) <= (queue.max_jobs or inf)


def budgets_of(state, jobs, running):
    """For each daily budget that the job uses: its size, what is spent, and what `jobs` have committed."""
    midnight, owner = state.now // DAY * DAY, running.request.owner
    for path in lineage(running.request.queue) if usage_of(state, running)["gpu"] else ():
        for budget, user in ((state.queues[path].budget, None), (state.queues[path].user_budget, owner)):
            if not budget:
                continue
            past = (
                one
                for (_, leaf, who), one in state.spent.items()
                if path in lineage(leaf) and user in (None, who)
            )
            spent, committed = sum(usage.get("gpu", 0) for usage in past), 0
            for job in jobs:
                gpus = used_in(state, [job], path, "gpu", user)
                spent += gpus * (state.now - max(job.placed_at, midnight))
                if job.job.time_limit and job.stop_at is None:
                    committed += gpus * min(max(job.placed_at + job.job.time_limit - state.now, 0), DAY)
            yield 1000 * budget.seconds["gpu"], spent, committed


def check_budgets(state, new):
    """The jobs that started earlier in the same pass are left out, since some of them were then smaller."""
    if new.request.preemption != "anytime":
        assert all(
            spent + committed < most for most, spent, committed in budgets_of(state, state.running, new)
        )


def holds(booking, request):
    return booking.queue in lineage(request.queue) and booking.user in ("", request.owner)


def check_bookings(state, decided):
    """A new job keeps out of each booking, and within a grace of its start its room is being cleared."""
    jobs, new = decided.final_state.running.values(), {start.job for start in decided.starts}
    for booking in (one for one in state.bookings if one.end > state.now):
        for booked in booking.shares:
            tasks = [
                (running, share)
                for running in jobs
                for share in running.shares
                if share.node == booked.node
                and running.stop_at is None
                and running.placed_at + running.job.span > booking.start
                and not holds(booking, running.request)
                and not (
                    running.request.preemption == "anytime"
                    and (booking.queue or state.now < booking.start - 30)
                )
            ]
            is_due = state.now >= booking.start - 30
            for running, share in tasks:
                in_it = not booking.queue or {at for at, _ in share.devices} & {
                    at for at, _ in booked.devices
                }
                assert not (in_it and (is_due or running.job.id in new))
            if any(share.cpu and (is_due or running.job.id in new) for running, share in tasks):
                cpus = sum(share.cpu for _, share in tasks) + booked.cpu
                assert cpus <= state.clusters["lab"].by_name[booked.node].capacity["cpu"]


def check_evictions(state, decided):
    running = {running_job.job.id: running_job for running_job in state.running}
    requests = {job.id: waiting.request for waiting, job in state.waiting_jobs()}
    amounts, taken_from = {path: queue.guaranteed for path, queue in state.queues.items()}, {}
    for eviction in decided.evictions:
        victim, preemptor = running[eviction.victim], requests[eviction.for_job]
        assert decided.reservations[eviction.for_job].claim
        assert victim.stop_at is None
        if victim.first_to_go:
            assert eviction.ground == victim.first_to_go
            continue
        if eviction.ground == "budget":
            uses, is_anytime = (
                budgets_of(state, state.running, victim),
                victim.request.preemption == "anytime",
            )
            assert any(spent + committed * is_anytime >= most for most, spent, committed in uses)
            continue
        if eviction.ground == "booking":
            held = [
                one for one in state.bookings if one.start <= state.now < one.end and holds(one, preemptor)
            ]
            assert victim.request.preemption == "anytime"
            shared = [path for path in lineage(victim.request.queue) if path in lineage(preemptor.queue)]
            has_its_quota = held and any(state.queues[path].max for path in shared)
            assert has_its_quota or any(share.node in one.by_node for one in held for share in victim.shares)
            continue
        assert victim.request.preemption != "never"
        if eviction.for_job not in victim.hosts:
            ran_for = 0 if victim.started_at is None else state.now - victim.started_at
            assert ran_for >= inherited(state.queues, victim.request.queue, "min_runtime")
        if eviction.ground == "backfill":
            assert (victim.request.preemption, eviction.for_job in victim.hosts) == ("anytime", True)
        elif eviction.ground == "priority":
            assert inherited(state.queues, preemptor.queue, "preempt_lower_priority")
            assert (victim.request.queue, victim.request.priority < preemptor.priority) == (
                preemptor.queue,
                True,
            )
        else:
            assert eviction.ground == "guarantee"
            assert any(any(amounts[path].values()) for path in branch(preemptor.queue, victim.request.queue))
            for path in branch(victim.request.queue, preemptor.queue):
                taken_from.setdefault(path, []).append(victim)
    claims = [
        Running(claim.job, claim.request, claim.placement.shares, {}, 0)
        for claim in decided.final_state.claims.values()
    ]
    kept = [
        running_job
        for running_job in [*state.running, *(start.running for start in decided.starts), *claims]
        if running_job.stop_at is None
    ]
    for path, victims in taken_from.items():
        assert any(
            _each_was_borrowing(state, kept, path, amounts[path], order) for order in permutations(victims)
        )


def _each_was_borrowing(state, kept, path, guaranteed, victims):
    guaranteed = {resource: amount for resource, amount in guaranteed.items() if amount}
    for victim in victims:
        uses_one = any(amount_of(usage_of(state, victim), resource) for resource in guaranteed)
        if uses_one and all(
            max(
                used_in(state, kept, path, name),
                occupied_by(state, kept, path, name, "cpu" not in guaranteed),
            )
            <= most
            for name, most in guaranteed.items()
        ):
            return False
        kept = [running for running in kept if running is not victim]
    return True


def check_no_victim_could_be_spared(state, decided):
    if decided.starts or len(decided.reservations) != 1 or not decided.evictions:
        return
    victims = {eviction.victim for eviction in decided.evictions}
    waiting, job = next(pair for pair in state.waiting_jobs() if pair[1].id in decided.reservations)
    if waiting.request.preemption == "anytime" and state.bookings:
        return  # It may start in booked room, but preempts only for room of its own.
    parents = {path for path in lineage(waiting.request.queue)[1:] if state.queues[path].guaranteed}
    inside = {
        running.job.id for running in state.running if parents.intersection(lineage(running.request.queue))
    }
    by_model = any("gpu/A100" in state.queues[path].guaranteed for path in lineage(waiting.request.queue))
    alone = [replace(waiting, count=1, jobs=[job._replace(reservation=None)])]
    # A sibling may have to go so that the parent is within its guarantee, and the others can be stopped.
    for spared in victims - inside or victims:
        left = [running for running in state.running if running.job.id not in victims - {spared}]
        starts = plan(replace(state, running=left, waiting=alone)).starts
        # On other GPU models it may be beyond its guarantee, and would have had no right to stop anyone.
        assert not starts or (
            by_model and starts[0].running.usage != decided.final_state.claims[job.id].variant.usage
        )


def check_guaranteed_gpu_can_be_had(state):
    """Guarantee each queue the GPUs that it uses now, rounded up. Another then gets one of the rest."""
    nodes = state.clusters["lab"].nodes
    staying = (running_job for running_job in state.running if running_job.stop_at is None)
    running = [
        running_job._replace(request=replace(running_job.request, preemption="borrowed"))
        for running_job in staying
    ]
    gpus = {
        leaf: ceil(used_in(state, running, leaf, "gpu") / 1000)
        for leaf in {running_job.request.queue for running_job in running}
    }
    gpus["root.probe"] = sum(len(node.devices) for node in nodes) - sum(gpus.values())
    if gpus["root.probe"] < 1 or not all(node.in_service for node in nodes):
        return
    queues = dict.fromkeys(state.queues, QueueSettings())
    queues |= {leaf: QueueSettings.parse({"guaranteed": {"gpu": amount}}) for leaf, amount in gpus.items()}
    # On several nodes, the CPUs that are left may be scattered, as whole GPUs may be.
    first, *others = (node for node in nodes if node.devices)
    cpus = {} if others else {"cpu": first.capacity["cpu"] / 1000 / len(first.devices)}
    probe = builders.job(queue="probe", gpu=1, **cpus)
    decided = plan(
        builders.with_job(replace(state, queues=queues, running=running, waiting=[], bookings=[]), 0, probe)
    )
    assert decided.starts or decided.evictions


def check_never_leaves_guarantees(state, decided):
    def committed(jobs, path):
        children = [child for child in state.queues if child.rpartition(".")[0] == path]
        if not children:
            named = any("cpu" in state.queues[above].guaranteed for above in lineage(path))
            return occupied_by(state, jobs, path, "gpu", count_cpus=not named)
        return sum(
            max(state.queues[child].guaranteed.get("gpu", 0), committed(jobs, child)) for child in children
        )

    before = [running for running in state.running if running.request.preemption == "never"]
    new = [start.running for start in decided.starts if start.running.request.preemption == "never"]
    if new and all(queue.guaranteed.get("gpu") for path, queue in state.queues.items() if path != "root.t"):
        gpus = 1000 * sum(len(node.devices) for node in state.clusters["lab"].nodes)
        everyone = sum(
            occupied_by(state, before + new, leaf, "gpu") for leaf in state.queues if leaf != "root.t"
        )
        assert committed(before + new, "root") <= max(gpus, committed(before, "root"), everyone)


def check_one_reservation_per_scope(decided):
    scopes = Counter()
    for reservation in decided.reservations.values():
        if not reservation.claim:
            scopes.update([reservation.queue] if reservation.queue else reservation.pools)
    assert set(scopes.values()) <= {1}


def check_plan(state, decided):
    jobs = [*state.running, *(start.running for start in decided.starts)]
    assert len({running.job.id for running in jobs}) == len(jobs)
    check_nodes(state, jobs)
    for start in decided.starts:
        check_gang(state, start)
        check_apart(start.running.request, [(member.role, member.node) for member in start.members])
        check_quota(state, jobs, start.running)
        check_budgets(state, start.running)
    for job_id, reservation in decided.reservations.items():
        placeholders = [(role, node) for role, nodes in reservation.nodes.items() for node in nodes]
        check_apart(decided.reserving_classes[job_id].request, placeholders)
    check_evictions(state, decided)
    check_bookings(state, decided)
    check_no_victim_could_be_spared(state, decided)
    check_never_leaves_guarantees(state, decided)
    if decided.starts:
        check_guaranteed_gpu_can_be_had(replace(state, running=jobs))
    check_one_reservation_per_scope(decided)
    started = {start.job for start in decided.starts}
    assert all(decided.blockers_of(job.id) for _, job in state.waiting_jobs() if job.id not in started)
