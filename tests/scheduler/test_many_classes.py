"""Pools in which very many jobs or job classes wait: the same decisions, for little work."""

import os
from dataclasses import replace
from math import inf
from unittest.mock import patch

import pytest

from muster.scheduler import explain, plan, planner
from muster.scheduler.blockers import BlockerFinder
from muster.scheduler.explain import forecast
from muster.scheduler.model import families
from muster.scheduler.model.snapshot import Job, WaitingClass
from tests.scheduler.builders import Timeline, job, node
from tests.scheduler.crowded_pools import live_through

CLASSES = 600


def counting(owner, name):
    return patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


def causes(blockers):
    return {(blocker.kind, blocker.queue, blocker.resource) for blocker in blockers}


@pytest.mark.parametrize("histories", [2, pytest.param(20, marks=pytest.mark.slow)])
def test_ruling_out_ranges_of_sizes_changes_no_decision(histories):
    passed_over = []

    class Compared(Timeline):
        def step(self):
            with patch.object(families, "SMALL_FAMILY", inf):
                # A copy of the cluster remembers nothing of earlier passes.
                one_by_one = plan(replace(self.state, clusters={"lab": replace(self.state.clusters["lab"])}))
                growing, blockers = one_by_one.growing, one_by_one.blockers_by_class
            with patch.object(families, "SMALL_FAMILY", 2), counting(planner._Pass, "_pass_over") as calls:
                decided = super().step()
                assert (decided, decided.growing) == (one_by_one, growing)
                assert decided.blockers_by_class.keys() == blockers.keys()
                for key, shared in decided.blockers_by_class.items():
                    assert causes(shared) == causes(blockers[key])
            passed_over.append(calls.call_count)
            return decided

    first = int(os.environ.get("MACHINE_SEED", 0))
    for seed in range(first, first + int(os.environ.get("MACHINE_EXAMPLES", histories))):
        print(f"Seed {seed}")
        live_through(seed, Compared)
    assert sum(passed_over) > len(passed_over)


def test_the_job_that_reserves_next_is_the_same_whether_its_class_was_ruled_out_or_had_a_turn():
    def reserving(small_family):
        pool = running(job(gpu=2, limit="1h"), max={"gpu": 2})
        pool.submit(job(gpu=1, limit="9h"))
        # By their limits, the first of each pair is ahead of the reserving job, and the second behind it.
        pool.submit(*(job(gpu=2, memory=f"{n}Gi", limit=limit) for n in (1, 2, 3) for limit in ("2h", "20h")))
        with patch.object(families, "SMALL_FAMILY", small_family):
            pool.wait("1h")
        return list(pool.reserving)

    assert reserving(2) == reserving(inf) == [3]


def crowded(pool, least_mib=1024, **settings):
    """The pool's snapshot with a class for each of CLASSES amounts of memory, the largest first."""
    amounts = range(least_mib + CLASSES, least_mib, -1)
    classes = [
        WaitingClass(number, job(gpu=1, memory=f"{mib}Mi", **settings), 1, [Job(number)])
        for number, mib in enumerate(amounts, 100)
    ]
    return replace(pool.state, waiting=[*pool.state.waiting, *classes])


def running(*jobs, **queue):
    pool = Timeline(node("n0", gpu=4, memory="64Gi"), node("n1", gpu=4, memory="64Gi"), a=queue, b={})
    pool.run(*jobs)
    return pool


def behind_a_gang():
    pool = running(job(gpu=1, limit="1h"))
    pool.submit(job(replicas=2, gpu=4))
    return pool


@pytest.mark.parametrize(
    ("pool", "message"),
    [
        (running(job(gpu=2), max={"gpu": 2}), "Needs more GPUs than the quota has left in root.a."),
        (running(job(gpu=2), user_max={"gpu": 2}), "Needs more GPUs than ada has left in root.a."),
        (running(job(replicas=2, gpu=4)), "Needs more GPUs than the cluster lab has free."),
        (
            running(job(replicas=2, gpu=4), guaranteed={"gpu": 9}),
            "Needs more GPUs than the cluster lab has free.",
        ),
        (running(job(replicas=2, memory="64Gi")), "Needs more memory than the cluster lab has free."),
        (
            running(job(replicas=2, memory="63Gi")),
            "Enough is free in all, but not on nodes that could hold its tasks.",
        ),
        (
            running(job(gpu=1), max={"memory": "1Gi"}),
            "It asks for more than its quota or its cluster could ever give it.",
        ),
        (behind_a_gang(), "Room is held for job 2, which needs 8 GPUs in root.a."),
    ],
)
def test_a_family_takes_a_few_turns_and_shares_its_blockers(pool, message):
    state = crowded(pool)
    with counting(planner._Pass, "_take_turn") as turns, counting(BlockerFinder, "of") as searches:
        by_class = plan(state).blockers_by_class
    assert turns.call_count <= 3
    assert searches.call_count <= 2
    assert len(by_class) >= CLASSES - 1
    assert len(set(map(id, by_class.values()))) == 1
    assert by_class[100 + CLASSES - 1][0].message == message


def test_a_family_takes_a_few_turns_behind_a_stalled_reservation():
    pool = running(job(gpu=4), job(gpu=4))
    stalled = pool.submit(job(gpu=1))
    pool.wait("2h")
    with counting(planner._Pass, "_take_turn") as turns:
        assert list(plan(crowded(pool, queue="b")).reservations) == [stalled]
    assert turns.call_count == 1


def test_the_one_class_that_is_small_enough_starts():
    state = crowded(running(job(replicas=2, memory="63Gi")), least_mib=1023)
    with counting(planner._Pass, "_take_turn") as turns:
        assert [start.job for start in plan(state).starts] == [100 + CLASSES - 1]
    assert turns.call_count < 25


def test_an_explanation_has_the_figures_that_a_shared_blocker_leaves_out():
    state = crowded(running(job(replicas=2, memory="64Gi")), least_mib=2047)
    blockers = explain(state, 100 + CLASSES - 1).blockers
    assert (blockers[0].message, blockers[0].short) == (
        "Needs 2 GiB of memory, and the cluster lab has 0 B free.",
        2**31,
    )
    assert blockers[-1].message.endswith(
        f"{CLASSES - 1 - len(blockers[-1].jobs)} more are ahead of it in root.a."
    )


def test_a_large_class_takes_a_turn_for_each_job_that_could_start():
    pool = running(job(gpu=4))
    waiting = WaitingClass(2, job(gpu=1), 5000, [Job(number) for number in range(2, 5002)])
    with counting(planner._Pass, "_take_turn") as turns:
        decided = plan(replace(pool.state, waiting=[waiting]))
    assert (len(decided.starts), len(decided.reservations), turns.call_count) == (4, 1, 6)


def test_there_is_no_forecast_while_too_many_jobs_wait(monkeypatch):
    pool = running(job(replicas=2, gpu=4, limit="1h"))
    *_, last = pool.submit(*[job(gpu=1)] * 3)
    assert pool.why(last).starts_at == 3630
    monkeypatch.setattr(forecast, "MOST_JOBS_FORECAST", 2)
    assert pool.why(last).starts_at is None
