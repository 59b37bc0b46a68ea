"""Builds snapshots from the amounts that users type, and a `Timeline` that moves a pool through time."""

from dataclasses import dataclass, replace

from muster.scheduler import explain, plan
from muster.scheduler.explain.forecast import advance_time, apply_plan
from muster.scheduler.explain.new_booking import BookingRequest, offer_booking
from muster.scheduler.model.node_capacity import Share
from muster.scheduler.model.snapshot import (
    Cluster,
    Device,
    Job,
    Node,
    Request,
    Role,
    Running,
    Snapshot,
    WaitingClass,
)
from muster.specs.durations import parse_duration
from muster.specs.node_rules import NodeRules
from muster.specs.quantities import WHOLE, parse_amount
from muster.specs.queue_paths import lineage
from muster.specs.queue_settings import QueueSettings


def amounts(**typed):
    return {resource: parse_amount(resource, amount) for resource, amount in typed.items()}


@dataclass(frozen=True)
class PartlyUsedNode(Node):
    taken: Share = None


def node(
    name="n",
    *,
    gpu=0,
    fpga=0,
    cpu=64,
    memory="512Gi",
    model="",
    busy=(),
    external=None,
    used=None,
    up=True,
    **labels,
):
    """A node whose `busy` GPUs and `used` amounts never come free. `external` maps GPUs to outside users."""
    models = model if isinstance(model, list) else [model] * gpu
    gpus = [
        Device("gpu", str(n), gpu_model, (external or {}).get(n, "")) for n, gpu_model in enumerate(models)
    ]
    fpgas = [Device("fpga", f"0000:{n:02}") for n in range(fpga)]
    used = amounts(**used or {})
    taken = Share(name, used.get("cpu", 0), used.get("memory", 0), tuple((n, WHOLE) for n in busy if n < gpu))
    return PartlyUsedNode(name, amounts(cpu=cpu, memory=memory), gpus + fpgas, labels, up, taken=taken)


def nodes_with_free(*free, gpu=4):
    return [node(f"n{number}", gpu=gpu, busy=range(count, gpu)) for number, count in enumerate(free)]


def role(name="worker", replicas=1, models=(), apart=False, up_to=0, on=(), **size):
    rules = NodeRules(apart=True) if apart else None
    return Role(name, replicas, amounts(**size), tuple(models), rules, up_to, 300 if up_to else 0, tuple(on))


@dataclass(frozen=True)
class Submission(Request):
    """A request together with the settings of one job."""

    job: Job = None


def job(
    *roles,
    queue="a",
    owner="ada",
    cluster="lab",
    priority=0,
    by_admin=False,
    preemption="borrowed",
    within="",
    limit=None,
    grace=30,
    timeout=None,
    fails=False,
    avoid=frozenset(),
    requeues=False,
    **one_role,
):
    details = Job(
        0,
        limit and parse_duration(limit),
        grace,
        avoid,
        gang_timeout=timeout and parse_duration(timeout),
        fails_on_timeout=fails,
        requeues_at_limit=requeues,
    )
    roles = roles or (role(**one_role),)
    return Submission(
        f"root.{queue}", owner, cluster, roles, priority, preemption, within, by_admin, job=details
    )


def quota_in_use(queue="a", owner="ada", jobs=1, **resources):
    """Running jobs on another cluster, which use quota but no room."""
    request = job(queue=queue, owner=owner, cluster="elsewhere", preemption="never", cpu=1)
    return [Running(Job(0), request, [], {} if n else amounts(**resources), 0, 0) for n in range(jobs)]


def settings_for(queues, requests=()):
    named = {f"root.{path}": QueueSettings.parse(data) for path, data in (queues or {}).items()}
    paths = [above for path in [*named, *(request.queue for request in requests)] for above in lineage(path)]
    return dict.fromkeys(["root.a", *paths], QueueSettings()) | named


def with_job(state, number, submission):
    """The snapshot with one more waiting job. A class takes the id of its first job."""
    request, classes = replace(submission, job=None), list(state.waiting)
    at = next((at for at, waiting in enumerate(classes) if waiting.request == request), len(classes))
    job = submission.job._replace(id=number, queued_at=state.now)
    before = classes[at] if at < len(classes) else WaitingClass(number, request, 0, [])
    classes[at : at + 1] = [replace(before, count=before.count + 1, jobs=[*before.jobs, job])]
    return replace(state, queues=settings_for({}, [submission]) | state.queues, waiting=classes)


def snapshot(nodes, *jobs, queues=None, in_use=(), outage="", grows=False):
    """Jobs are numbered from 1."""
    running = [running_job for group in in_use for running_job in group]
    running = [running_job._replace(job=Job(-number)) for number, running_job in enumerate(running, 1)]
    cluster = Cluster(
        nodes, outage, grows, [pool_node.taken._replace(node=pool_node.name) for pool_node in nodes]
    )
    state = Snapshot(
        0, settings_for(queues, [running_job.request for running_job in running]), {"lab": cluster}, running
    )
    for number, submission in enumerate(jobs, 1):
        state = with_job(state, number, submission)
    return state


def started(*args, **kwargs):
    return [start.job for start in plan(snapshot(*args, **kwargs)).starts]


class Timeline:
    """A pool that runs a pass after every change.

    Jobs end at their time limit, and victims when a test says.
    """

    def __init__(self, *nodes, **queues):
        self.state = snapshot(nodes, queues={path.replace("_", "."): data for path, data in queues.items()})
        self.count, self.evicted, self.started_at, self.ended_reservations = 0, [], {}, []

    def step(self):
        self.plan = plan(self.state)
        self.state = apply_plan(self.state, self.plan)
        self.evicted += [eviction.victim for eviction in self.plan.evictions]
        self.started_at |= {start.job: self.state.now for start in self.plan.starts}
        self.ended_reservations += [
            (number, ended.cause, ended.by) for number, ended in self.plan.ended_reservations.items()
        ]
        return self.plan

    def submit(self, *jobs):
        numbers = list(range(self.count + 1, self.count + len(jobs) + 1))
        for self.count, submission in zip(numbers, jobs, strict=True):
            self.state = with_job(self.state, self.count, submission)
        self.step()
        return numbers if len(jobs) > 1 else self.count

    def run(self, *jobs):
        numbers = self.submit(*jobs)
        assert set(numbers if len(jobs) > 1 else [numbers]) <= self.running
        return numbers

    def end(self, *numbers):
        self.state = advance_time(self.state, self.state.now, set(numbers))
        self.step()

    def stop_victims(self):
        self.end(*self.stopping)

    def settle(self):
        for _ in range(50):
            self.stop_victims()
            if not self.stopping and not self.plan.starts:
                return
        raise AssertionError(f"Evictions go on: {self.evicted}")

    def ask_to_book(self, start, end, queue="", user="", nodes=(), models=(), **resources):
        """The times count from now."""
        start, end = (self.state.now + parse_duration(typed) for typed in (start, end))
        return BookingRequest(
            clusters=["lab"],
            start=start,
            end=end,
            queue=queue and f"root.{queue}",
            user=user,
            resources=amounts(**resources),
            gpu_models=models,
            nodes=nodes,
        )

    def book(self, *times, **keys):
        """Books by force, if the room exists."""
        if offer := offer_booking(self.state, self.ask_to_book(*times, **keys)):
            booking = replace(offer.booking, id=len(self.state.bookings) + 1, reason="Deadline")
            self.state = replace(self.state, bookings=[*self.state.bookings, booking])
            self.step()
        return offer

    def size_of(self, number):
        return len(self.nodes_of(number))

    def wait(self, duration):
        until = self.state.now + parse_duration(duration)
        while self.state.now < until:
            ends = {
                running.job.id: running.started_at + (running.job.time_limit or 1e18)
                for running in self.state.running
            }
            now = min([until, *ends.values()])
            self.state = advance_time(self.state, now, {number for number, end in ends.items() if end <= now})
            self.step()

    def set_queue(self, path, **settings):
        self.state = replace(
            self.state, queues=self.state.queues | {f"root.{path}": QueueSettings.parse(settings)}
        )
        self.step()

    def make_first_to_go(self, number, why):
        running = [
            running_job._replace(first_to_go=why) if running_job.job.id == number else running_job
            for running_job in self.state.running
        ]
        self.state = replace(self.state, running=running)
        self.step()

    def drain(self, name, drained=True):
        cluster = self.state.clusters["lab"]
        nodes = [
            replace(pool_node, in_service=not drained) if pool_node.name == name else pool_node
            for pool_node in cluster.nodes
        ]
        self.state = replace(self.state, clusters={"lab": replace(cluster, nodes=nodes)})
        self.step()

    @property
    def running(self):
        return {running.job.id for running in self.state.running if running.stop_at is None}

    @property
    def stopping(self):
        return {running.job.id for running in self.state.running if running.stop_at is not None}

    @property
    def reserving(self):
        return dict(self.plan.reservations)

    def nodes_of(self, number):
        return [
            share.node
            for running in self.state.running
            if running.job.id == number
            for share in running.shares
        ]

    def why(self, number):
        return explain(self.state, number)

    def kinds(self, number):
        return [blocker.kind for blocker in self.why(number).blockers]


class PromptTimeline(Timeline):
    """Its victims stop at once."""

    def step(self):
        super().step()
        if self.stopping:
            self.stop_victims()
