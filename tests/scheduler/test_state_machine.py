"""Any history of a small pool, with the scheduler alone and no database."""

import os
from copy import copy
from dataclasses import replace

import pytest
from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

from muster.scheduler import EmptyPool, plan
from muster.scheduler.explain.forecast import advance_time
from muster.specs.queue_inheritance import conflicts
from tests.scheduler import builders
from tests.scheduler.builders import Timeline, job, node, role, settings_for
from tests.scheduler.plan_invariants import check_plan

LEAVES = ["a", "b", "t.x", "t.y"]


def amounts(least, most):
    sizes = {"cpu": st.integers(2 * least, 3 * most), "gpu/A100": st.integers(least, most)}
    return st.one_of(
        st.fixed_dictionaries({"gpu": st.integers(least, most)}),
        st.fixed_dictionaries({}, optional=sizes | {"gpu": st.integers(least, most)}),
    )


QUEUE = st.fixed_dictionaries(
    {"guaranteed": amounts(1, 6)},
    optional={
        "max": amounts(4, 12),
        "user_max": amounts(4, 12),
        "max_jobs": st.integers(2, 6),
        "weight": st.sampled_from([1e-6, 2, 1e6]),
        "order": st.just("fifo"),
        "min_runtime": st.just("10m"),
        "preempt_lower_priority": st.just(True),
        "budget": st.just({"gpu": "20h", "per": "day"}),
        "user_budget": st.just({"gpu": "8h", "per": "day"}),
    },
)
NODE = st.builds(
    node,
    gpu=st.sampled_from([0, 2, 4, 4, 8]),
    cpu=st.sampled_from([8, 16]),
    model=st.sampled_from(["A100", "A100", "H100"]),
    rack=st.sampled_from(["r1", "r2"]),
)


@st.composite
def jobs(draw):
    roles, on = [], draw(st.sampled_from([(), (), (), (), ["n0"], ["n1"], ["n0", "n2"]]))
    for name in ["worker", "helper"][: draw(st.sampled_from([1, 1, 2]))]:
        gpus = draw(st.sampled_from([{}, *({"gpu": amount} for amount in (0.3, 0.6, 1, 1, 2, 4))]))
        models = draw(st.sampled_from([(), (), ["A100"], ["H100"]])) if gpus else ()
        replicas, apart = draw(st.sampled_from([1, 1, 2, 3])), draw(st.sampled_from([False, False, True]))
        up_to = draw(st.sampled_from([0, 0, 0, 6])) if name == "worker" else 0
        roles.append(role(name, replicas, models, apart, up_to, on, cpu=draw(st.integers(1, 4)), **gpus))
    return job(
        *roles,
        queue=draw(st.sampled_from(LEAVES)),
        owner=draw(st.sampled_from(["ada", "bob"])),
        priority=draw(st.sampled_from([0, 0, 1])),
        by_admin=draw(st.booleans()),
        preemption=draw(st.sampled_from(["borrowed", "borrowed", "anytime", "never"])),
        within=draw(st.sampled_from(["", "", "", "rack"])),
        limit=draw(st.sampled_from([None, "10m", "1h", "5h"])),
        timeout=draw(st.sampled_from([None, None, None, "20m"])),
    )


class CheckedTimeline(Timeline):
    overbooked = frozenset()
    """The claims that are older than a booking, which may have taken their room."""

    def claims(self):
        return {(number, record.since) for number, record in self.reserving.items() if record.claim}

    def book(self, *times, **keys):
        self.overbooked |= self.claims()
        return super().book(*times, **keys)

    def step(self):
        before = self.state
        check_plan(before, super().step())
        return self.plan

    def quiet_down(self):
        """With nothing new, evictions stop, and every job that caused one gets to run."""
        preemptors = {number for number, _ in self.claims() - self.overbooked}
        ran = set()
        for _ in range(4 * self.count + 4):
            self.stop_victims()
            preemptors |= {eviction.for_job for eviction in self.plan.evictions}
            ran |= {start.job for start in self.plan.starts}
            if not self.stopping and not self.plan.starts and not self.plan.ended_reservations:
                assert preemptors <= ran
                return
        raise AssertionError(f"Evictions go on: {self.evicted}")


@seed(int(os.environ.get("MACHINE_SEED", 0)))
class SchedulerMachine(RuleBasedStateMachine):
    pool = None

    @initialize(nodes=st.lists(NODE, min_size=1, max_size=4), queues=st.tuples(*[QUEUE] * 4))
    def begin(self, nodes, queues):
        self.pool = CheckedTimeline(
            *(replace(pool_node, name=f"n{n}") for n, pool_node in enumerate(nodes)), t_x={}, t_y={}, b={}
        )
        for path, queue in zip(LEAVES, queues, strict=True):
            self.edit_quota(path, queue)

    @rule(kinds=st.lists(st.tuples(jobs(), st.sampled_from([1, 1, 2, 8])), min_size=1, max_size=3))
    def submit(self, kinds):
        fitting = [
            (submission, copies)
            for submission, copies in kinds
            if not EmptyPool(self.pool.state).problems(submission)
        ]
        if asked := [submission for submission, copies in fitting for _ in range(copies)]:
            self.pool.submit(*asked)

    @precondition(lambda self: self.pool.running)
    @rule(data=st.data(), fate=st.sampled_from(["finishes", "fails", "loses a node"]))
    def finish_or_fail(self, data, fate):
        number, state = data.draw(st.sampled_from(sorted(self.pool.running))), self.pool.state
        requeued = {"requeues": fate != "finishes"}
        running = [
            running_job._replace(job=running_job.job._replace(interrupted=fate == "loses a node"), **requeued)
            if running_job.job.id == number
            else running_job
            for running_job in state.running
        ]
        self.pool.state = replace(state, running=running)
        self.pool.end(number)

    @precondition(lambda self: self.pool.running)
    @rule(data=st.data(), why=st.sampled_from(["idle", "bypassed"]))
    def a_job_is_first_to_go(self, data, why):
        self.pool.make_first_to_go(data.draw(st.sampled_from(sorted(self.pool.running))), why)

    @precondition(lambda self: self.pool.stopping)
    @rule(data=st.data())
    def a_victim_stops(self, data):
        self.pool.end(data.draw(st.sampled_from(sorted(self.pool.stopping))))

    @precondition(lambda self: self.pool.state.waiting)
    @rule(data=st.data())
    def cancel(self, data):
        state = self.pool.state
        own_class, gone = data.draw(st.sampled_from(list(state.waiting_jobs())))
        rest = replace(
            own_class,
            count=own_class.count - 1,
            jobs=[waiting_job for waiting_job in own_class.jobs if waiting_job is not gone],
        )
        classes = (rest if waiting is own_class else waiting for waiting in state.waiting)
        self.pool.state = replace(state, waiting=[waiting for waiting in classes if waiting.count])
        self.pool.step()

    @rule(name=st.sampled_from(["n0", "n1"]), drained=st.booleans())
    def drain(self, name, drained):
        self.pool.drain(name, drained)

    @rule(
        times=st.sampled_from([("0", "1h"), ("15m", "3h"), ("3h", "4h")]),
        what=st.one_of(
            st.just({"nodes": ["n0"]}),
            st.fixed_dictionaries(
                {"queue": st.sampled_from([*LEAVES, "t"]), "gpu": st.integers(1, 6)},
                optional={"user": st.just("ada")},
            ),
        ),
    )
    def book(self, times, what):
        self.pool.book(*times, **what)

    @rule(path=st.sampled_from([*LEAVES, "t"]), queue=QUEUE)
    def edit_quota(self, path, queue):
        edited = {f"root.{path}": settings_for({path: queue})[f"root.{path}"]}
        if not any(conflicts(self.pool.state.queues | edited)):
            self.pool.set_queue(path, **queue)

    @rule(duration=st.sampled_from(["20s", "11m", "2h"]))
    def let_time_pass(self, duration):
        self.pool.wait(duration)

    @rule()
    def nothing_new_happens(self):
        copy(self.pool).quiet_down()

    @precondition(lambda self: self.pool.state.waiting)
    @rule(data=st.data())
    def someone_looks(self, data):
        _, waiting_job = data.draw(st.sampled_from(list(self.pool.state.waiting_jobs())))
        starts = waiting_job.id in {start.job for start in plan(self.pool.state).starts}
        assert bool(self.pool.why(waiting_job.id).blockers) is not starts

    def teardown(self):
        """Once the nodes are back, bookings and budgets are gone and jobs end, all that can fit starts."""
        if not (pool := self.pool):
            return
        free = {"budget": None, "user_budget": None}
        queues = {path: queue.model_copy(update=free) for path, queue in pool.state.queues.items()}
        pool.state = replace(pool.state, bookings=[], queues=queues)
        for pool_node in pool.state.clusters["lab"].nodes:
            pool.drain(pool_node.name, False)
        for _ in range(2 * pool.count + 1):
            pool.quiet_down()
            if not pool.running:
                break
            pool.state = advance_time(pool.state, pool.state.now + 60, {min(pool.running)})
        assert not pool.running
        assert all(EmptyPool(pool.state).problems(waiting.request) for waiting in pool.state.waiting)


def examples(by_default):
    return int(os.environ.get("MACHINE_EXAMPLES", by_default))


SETTINGS = settings(
    stateful_step_count=40, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)


@pytest.mark.parametrize("histories", [12, pytest.param(150, marks=pytest.mark.slow)])
def test_any_history(monkeypatch, histories):
    plans = []
    monkeypatch.setattr(builders, "plan", lambda state: plans.append(plan(state)) or plans[-1])
    run_state_machine_as_test(SchedulerMachine, settings=settings(SETTINGS, max_examples=examples(histories)))
    assert any(decided.evictions for decided in plans), "No history got as far as a preemption."
