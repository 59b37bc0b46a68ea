"""A user who has had nothing gets a gang started, however long the others' backlogs of small jobs are."""

import os
import random

import pytest

from tests.scheduler.builders import PromptTimeline, job, node

FIRST, COUNT = (
    int(os.environ.get(name, default)) for name, default in (("MACHINE_SEED", 0), ("MACHINE_EXAMPLES", 25))
)


def hours_waited(pool, gang, *streams):
    """Each stream's jobs run for an hour, end at different times, and outlast the day that this waits."""
    for turn in range(12):
        pool.submit(job(limit="1h", **streams[turn % len(streams)]))
        pool.wait("7m")
    for stream in streams:
        pool.submit(*[job(limit="1h", **stream)] * 300)
    number, since = pool.submit(job(owner="bob", gpu=4, limit="1h", **gang)), pool.state.now
    while number not in pool.started_at and pool.state.now < since + 86400:
        pool.wait("10m")
    return (pool.started_at.get(number, pool.state.now) - since) / 3600


@pytest.mark.parametrize("models", [["A100", "H100"], ["A100", "H100", "H100"]])
def test_a_gang_that_needs_a_whole_max_waits_only_for_the_reservations_that_are_there(models):
    nodes = (node(f"n{n}", gpu=4, model=model) for n, model in enumerate(models))
    pool = PromptTimeline(*nodes, t_x={"max": {"gpu": 4}})
    streams = (
        {"queue": "t.x", "gpu": 2},
        {"queue": "t.y", "owner": "cy", "gpu": 1},
        {"queue": "t.y", "gpu": 2},
    )
    assert hours_waited(pool, {"queue": "t.x"}, *streams) < 6


def test_a_gang_behind_a_long_reservation_keeps_nobody_from_reserving_in_another_pool():
    models = ["A100", "A100", "H100"]
    pool = PromptTimeline(
        *(node(f"n{n}", gpu=4, model=model) for n, model in enumerate(models)), t={"max": {"gpu": 8}}
    )
    pool.run(job(gpu=1, on=["n0"]), job(gpu=1, on=["n1"]))
    a100 = {"queue": "t", "gpu": 4, "models": ["A100"]}
    pool.submit(job(**a100), job(owner="bob", replicas=2, **a100))
    assert hours_waited(pool, {"queue": "t", "models": ["H100"]}, {"gpu": 1, "models": ["H100"]}) < 4


def test_a_job_that_has_its_quota_is_not_charged_for_it_while_it_waits_for_nodes():
    pool = PromptTimeline(node(gpu=4), t={"max": {"gpu": 4}})
    pool.submit(*[job(queue="t", gpu=2, limit=limit) for limit in ("2h", "3h")])
    gang = pool.submit(job(queue="t", gpu=4, limit="1h"))
    pool.submit(*[job(gpu=1, limit="1h")] * 200)
    pool.wait("8h")
    assert gang in pool.started_at


@pytest.mark.parametrize("nodes", [1, 2])
@pytest.mark.parametrize("others", [0, 4])
def test_a_gang_that_fits_its_queues_guarantee_gets_it_from_the_small_jobs_behind(nodes, others):
    queues = {"t": {"guaranteed": {"gpu": 4}}, "a": {"guaranteed": {"gpu": others * (nodes - 1)}}}
    pool = PromptTimeline(*(node(f"n{n}", gpu=4) for n in range(nodes)), **queues)
    assert hours_waited(pool, {"queue": "t"}, {"queue": "t", "gpu": 1}, {"gpu": 1}) < 4


def test_the_guarantee_is_held_from_jobs_that_have_reserved_their_own_queues_max():
    pool = PromptTimeline(node(gpu=4), t={"guaranteed": {"gpu": 4}}, t_x={"max": {"gpu": 4}})
    assert hours_waited(pool, {"queue": "t.y"}, {"queue": "t.x", "gpu": 1}, {"gpu": 1}) < 4


def test_the_guarantee_is_held_in_every_gpu_model_that_the_gang_could_use():
    nodes = (node(f"n{n}", gpu=4, model=model) for n, model in enumerate(["H100", "A100", "A100"]))
    pool = PromptTimeline(*nodes, t={"guaranteed": {"gpu": 4}, "max": {"gpu": 4}})
    assert hours_waited(pool, {"queue": "t"}, {"queue": "t", "gpu": 1}, {"gpu": 1}) < 4


def any_limits(rng, maxima):
    limits = {"max": {"gpu": rng.choice(maxima)}, "user_max": {"gpu": 4}, "max_jobs": rng.choice([3, 4])}
    return {
        key: limits[key] for key, odds in zip(limits, (0.5, 0.15, 0.1), strict=True) if rng.random() < odds
    }


def any_stream(rng):
    return {
        "queue": rng.choice(["t.x", "t.y", "a"]),
        "owner": rng.choice(["ada", "cy"]),
        "gpu": rng.choice([1, 1, 2]),
        "preemption": rng.choice(["borrowed", "borrowed", "never"]),
        "priority": rng.choice([0, 0, 1]),
    }


@pytest.mark.parametrize("seed", range(FIRST, FIRST + COUNT))
def test_under_any_limits(seed):
    rng = random.Random(seed)
    nodes = [node(f"n{n}", gpu=4, model=rng.choice(["A100", "H100"])) for n in range(rng.randint(1, 3))]
    guaranteed = rng.choice([{}, {"guaranteed": {"gpu": 4}}])
    pool = PromptTimeline(
        *nodes, t=any_limits(rng, [4, 6, 8]) | guaranteed, t_x=any_limits(rng, [4]), t_y=any_limits(rng, [4])
    )
    streams = [any_stream(rng) for _ in range(rng.randint(1, 3))]
    assert hours_waited(pool, {"queue": rng.choice(["t.x", "t.y"])}, *streams) < 8
