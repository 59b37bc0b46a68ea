"""When a queue's guarantee is held for a gang, and which jobs that stops."""

from dataclasses import replace

import pytest

from muster.scheduler import plan
from muster.scheduler.model.snapshot import Job, WaitingClass
from muster.scheduler.planner import _Pass
from tests.scheduler.builders import PromptTimeline, job, node
from tests.scheduler.test_many_classes import counting

A100 = {"gpu": 1, "models": ["A100"]}
GANG, IN_THE_WAY = 4, 5


def pool_with_a_gang(in_the_way=A100, other=None, **queues):
    """The queue t is guaranteed four GPUs. bob's gang has waited an hour for them, and a new job has one.

    It cannot borrow: a job of another queue runs on its node, and a third queue has reserved that.
    """
    queues["t"] = {"guaranteed": {"gpu": 4}} | queues.get("t", {})
    pool = PromptTimeline(node(gpu=4, model="A100"), node("small", gpu=2, model="T4"), **queues)
    first, _ = pool.run(job(queue="t.y", **A100), job(**A100, **other or {}))
    pool.submit(job(queue="b", gpu=4, models=["A100"]))
    assert pool.submit(job(queue="t.x", owner="bob", gpu=4, models=["A100"])) == GANG
    pool.wait("1h")
    pool.run(job(queue="t.y", **in_the_way))
    pool.end(first)
    return pool


def starts(pool, **keys):
    return pool.submit(job(**{"queue": "t.y"} | keys)) in pool.running


@pytest.mark.parametrize(("minutes", "is_held"), [(59, True), (61, False)])
def test_it_is_held_while_the_jobs_in_the_way_have_run_for_under_half_of_the_wait(minutes, is_held):
    pool = pool_with_a_gang()
    pool.wait(f"{minutes}m")
    assert starts(pool, **A100) is not is_held


def test_the_gang_preempts_once_they_have_ended():
    pool = pool_with_a_gang()
    pool.end(IN_THE_WAY)
    assert (pool.running, pool.evicted) == ({GANG}, [2])


def test_why_names_the_gang_and_a_limit_that_would_do():
    pool = pool_with_a_gang(A100 | {"limit": "40m"})
    why = pool.why(pool.submit(job(queue="t.y", **A100)))
    said = [blocker.message for blocker in why.blockers]
    assert f"The guarantee of root.t is held for job {GANG}, which needs 4 GPUs." in said
    assert "with time_limit: 39m or less" in why.suggestion


@pytest.mark.parametrize(
    ("in_the_way", "limit", "is_backfilled"),
    [("40m", "40m", True), ("40m", "41m", False), (None, "1h", True), (None, "61m", False)],
)
def test_a_short_job_is_backfilled(in_the_way, limit, is_backfilled):
    assert starts(pool_with_a_gang(A100 | {"limit": in_the_way}), limit=limit, **A100) is is_backfilled


@pytest.mark.parametrize("keys", [{"gpu": 1, "models": ["T4"]}, {"cpu": 1}])
def test_it_stops_no_job_that_wants_other_devices(keys):
    assert starts(pool_with_a_gang(), **keys)


def test_it_neither_stops_a_job_ahead_of_the_gang_nor_is_named_to_one():
    pool, ahead = pool_with_a_gang(), {"queue": "t.x", "priority": 1, "by_admin": True, "models": ["A100"]}
    assert starts(pool, gpu=1, **ahead)
    pool.set_queue("t.x", user_max={"cpu": 1})
    pool.run(job(cpu=1, queue="t.x"))
    waiting = pool.submit(job(gpu=1, cpu=1, **ahead))
    assert list(pool.plan.final_state.held_guarantees) == ["root.t"]
    assert not any("guarantee of" in blocker.message for blocker in pool.why(waiting).blockers)


def test_it_does_not_keep_a_bookings_holder_out():
    pool = pool_with_a_gang()
    assert pool.book("0", "3h", queue="t", user="cy", models=["A100"], gpu=1)
    assert starts(pool, owner="cy", limit="2h", **A100)


def test_a_job_without_budget_does_not_get_past_it():
    pool = pool_with_a_gang(t_z={"budget": {"gpu": "0h", "per": "day"}})
    assert not starts(pool, queue="t.z", preemption="anytime", **A100)
    pool.wait("61m")
    assert pool.count in pool.running


@pytest.mark.parametrize(
    "cause",
    [
        {"in_the_way": {"gpu": 1, "models": ["T4"]}},
        {"other": {"preemption": "never"}},
        {"a": {"guaranteed": {"gpu": 2}}},
    ],
)
def test_it_is_not_held_if_that_would_not_let_the_gang_start(cause):
    assert starts(pool_with_a_gang(**cause), **A100)


def test_it_is_not_held_for_a_gang_that_waits_for_max_jobs():
    pool = pool_with_a_gang()
    pool.run(job(queue="t.x", cpu=1))
    pool.set_queue("t.x", max_jobs=1)
    assert starts(pool, **A100)


def test_a_large_family_that_it_stops_takes_one_turn():
    state = pool_with_a_gang().state
    classes = [
        WaitingClass(n, job(queue="t.y", memory=f"{n}Mi", **A100), 1, [Job(n, queued_at=3600)])
        for n in range(100, 700)
    ]
    with counting(_Pass, "_take_turn") as turns:
        assert not plan(replace(state, waiting=[*state.waiting, *classes])).starts
    assert sum(call.args[1].id >= 100 for call in turns.call_args_list) == 1
