"""Reservations of nodes and quota, and backfill into them."""

import pytest

from tests.scheduler.builders import Timeline, job, node, role


def test_only_a_job_that_ends_in_time_is_backfilled_and_the_large_job_starts_by_then():
    pool = Timeline(node(gpu=8))
    pool.run(job(gpu=6, limit="60m"), job(gpu=2, limit="20m"))
    large = pool.submit(job(gpu=8))
    pool.wait("20m")
    short, long, endless = pool.submit(job(gpu=1, limit="10m"), job(gpu=1, limit="2h"), job(gpu=1))
    assert pool.running == {1, short}
    assert pool.kinds(long)[0] == pool.kinds(endless)[0] == "reservation"
    pool.wait("40m")
    assert (pool.running, pool.started_at[large]) == ({large}, 3600)


@pytest.mark.parametrize(
    ("limit", "grace", "starts"), [("59m", 30, True), ("59m", 120, False), ("61m", 0, False)]
)
def test_the_grace_has_to_end_in_time_too(limit, grace, starts):
    pool = Timeline(node(gpu=4))
    pool.submit(job(gpu=3, limit="1h"), job(gpu=4))
    assert (pool.submit(job(gpu=1, limit=limit, grace=grace)) in pool.running) is starts


def test_a_refused_backfill_does_not_block_a_shorter_job_of_its_class():
    pool = Timeline(node(gpu=4))
    pool.submit(job(gpu=3, limit="1h"), job(gpu=4))
    *_, shortest = pool.submit(*(job(gpu=1, limit=limit) for limit in ("3h", "2h", "4h", "10m")))
    assert pool.running == {1, shortest}


def test_room_that_the_reservation_will_not_need_is_not_reserved():
    pool = Timeline(node(gpu=4))
    pool.submit(job(gpu=3, limit="1h"), job(gpu=2))
    assert pool.submit(job(gpu=1)) in pool.running
    pool.wait("1h")
    assert pool.started_at[2] == 3600


def test_without_an_estimate_jobs_of_an_hour_use_the_room_until_the_jobs_in_the_way_end():
    pool = Timeline(node(gpu=4))
    endless, large = pool.submit(job(gpu=2), job(gpu=4))
    _, hourly = pool.submit(job(gpu=1, limit="61m"), job(gpu=1, limit="1h"))
    assert (pool.running, pool.reserving[large].ready_at) == ({endless, hourly}, None)
    pool.wait("30m")
    pool.end(endless)
    pool.submit(job(gpu=1, limit="1h"))
    assert pool.running == {hourly}
    pool.wait("30m")
    assert pool.running == {large}


@pytest.mark.parametrize("limit", [None, "1h", "5h"])
def test_a_stream_of_small_jobs_does_not_starve_a_gang(limit):
    pool = Timeline(*(node(f"n{n}", gpu=4) for n in range(3)))
    pool.run(*[job(gpu=1, limit=limit)] * 12)
    gang = pool.submit(job(replicas=2, gpu=4))
    for _ in range(40):
        pool.wait("2m")
        pool.submit(job(gpu=1, limit=limit, queue="b", owner="bob"))
        pool.end(*sorted(pool.running - {gang})[:1])
    assert gang in pool.running


def behind_a_backlog(pool, queue):
    """Four of ada's one-hour jobs run, and end at different times. Forty more wait, and one reserves."""
    for _ in range(4):
        pool.run(job(queue=queue, gpu=1, limit="1h"))
        pool.wait("14m")
    pool.submit(*[job(queue=queue, gpu=1, limit="1h")] * 40)
    assert len(pool.reserving) == 1


@pytest.mark.parametrize(("adas", "bobs"), [("t", "t"), ("t.x", "t.y")])
@pytest.mark.parametrize("gpus", [4, 8])
def test_reserved_quota_passes_to_the_first_job_in_the_order_and_not_to_the_next(adas, bobs, gpus):
    pool = Timeline(node(gpu=gpus), t={"max": {"gpu": 4}})
    behind_a_backlog(pool, adas)
    gang = pool.submit(job(queue=bobs, owner="bob", gpu=4, limit="1h"))
    pool.wait("4m")
    assert list(pool.reserving) == [gang]
    pool.wait("1h")
    assert pool.running == {gang}


def test_a_job_that_has_its_own_queues_quota_is_first_for_the_parents():
    pool = Timeline(node(gpu=8), t={"max": {"gpu": 4}}, t_y={"max": {"gpu": 4}})
    first = pool.run(job(queue="t.y", owner="bob", gpu=1, limit="2m"))
    for minutes in (10, 25, 40):
        pool.run(job(queue="t.x", gpu=1, limit=f"{minutes}m"))
    pool.submit(*[job(queue="t.x", gpu=1, limit="1h")] * 40)
    gang = pool.submit(job(queue="t.y", owner="bob", gpu=4, limit="1h"))
    assert pool.reserving[gang].queue == "root.t.y"
    pool.end(first)
    assert {number: record.queue for number, record in pool.reserving.items()} == {gang: "root.t"}
    pool.wait("1h")
    assert pool.running == {gang}


def test_no_job_behind_starts_in_the_quota_that_a_reservation_has_just_left():
    pool = Timeline(node(gpu=8), t={"max": {"gpu": 4}})
    _, second, *_ = pool.submit(job(queue="t", gpu=4, limit="1h"), *[job(queue="t", gpu=1)] * 5)
    gang = pool.submit(job(queue="t", owner="bob", gpu=4))
    pool.wait("1h")
    assert (pool.running, list(pool.reserving)) == ({second}, [gang])


def test_placeholders_are_counted_as_room_comes_free():
    pool = Timeline(node(gpu=4))
    small = pool.run(*[job(gpu=1)] * 4)
    gang, counts = pool.submit(job(replicas=4, gpu=1)), []
    for number in small:
        counts.append(pool.reserving[gang].held)
        pool.end(number)
    assert (counts, pool.running) == ([0, 1, 2, 3], {gang})


def test_one_gang_reserves_in_a_device_group_and_other_groups_carry_on():
    pool = Timeline(node("a", gpu=8, model="A100"), node("h", gpu=8, model="H100"), node("c", cpu=128))
    a100, h100 = job(replicas=8, gpu=1, models=["A100"]), job(replicas=8, gpu=1, models=["H100"])
    pool.run(job(gpu=4, models=["A100"]), job(gpu=4, models=["H100"]), job(cpu=100))
    first, _ = pool.submit(a100, a100)
    assert pool.submit(job(gpu=1)) in pool.running
    other_model, no_gpus = pool.submit(h100, job(cpu=128))
    assert set(pool.reserving) == {first, other_model, no_gpus}


def test_two_gangs_under_one_max_never_reserve_half_each():
    pool = Timeline(node("a", gpu=8, model="A100"), node("h", gpu=8, model="H100"), a={"max": {"gpu": 8}})
    small = pool.run(job(gpu=4, models=["A100"]), job(gpu=4, models=["H100"]))
    first, second = pool.submit(*(job(replicas=8, gpu=1, models=[model]) for model in ("A100", "H100")))
    for number in small:
        assert list(pool.reserving) == [first]
        assert (pool.reserving[first].queue, pool.reserving[first].nodes) == ("root.a", {})
        pool.end(number)
    assert pool.running == {first}
    pool.end(first)
    assert pool.running == {second}


def test_a_job_that_is_short_of_quota_reserves_that_quota_and_nothing_else():
    pool = Timeline(node(gpu=16), t={"max": {"gpu": 8}}, t_a={"max": {"gpu": 4}})
    pool.submit(job(gpu=3, queue="t.a"), job(gpu=4, queue="t.a"))
    _, sibling, stranger = pool.submit(
        job(gpu=1, queue="t.a"), job(gpu=4, queue="t.b"), job(gpu=9, queue="b")
    )
    assert pool.running == {1, sibling, stranger}


def test_quota_that_was_gathered_is_kept_while_another_job_has_the_device_group():
    pool = Timeline(node("x", gpu=4), node("y", gpu=4), a={"max": {"gpu": 4}})
    same_queue, *_ = pool.run(job(gpu=2), job(gpu=2, queue="b"), job(gpu=3, queue="b"))
    large = pool.submit(job(gpu=4))
    rival = pool.submit(job(gpu=4, queue="b"))
    pool.end(same_queue)
    pool.submit(job(gpu=1))
    assert (set(pool.reserving), pool.running) == ({large, rival}, {2, 3})


def test_a_backfill_in_its_quota_does_not_cost_a_job_its_nodes():
    pool = Timeline(node(gpu=4), a={"max": {"gpu": 4}})
    _, large = pool.submit(job(gpu=2, queue="b", limit="2h"), job(gpu=4))
    pool.run(job(gpu=1, limit="1h"))
    pool.submit(job(gpu=1, queue="b"))
    pool.wait("2h")
    assert pool.running == {large}


@pytest.mark.parametrize(
    ("nodes", "queue", "large"),
    [
        pytest.param([node(gpu=8)], {"user_max": {"gpu": 4}}, job(gpu=4), id="its owner's cap"),
        pytest.param(
            [node(gpu=4), node("d", gpu=4, up=False)], {}, job(replicas=2, gpu=4), id="a drained node"
        ),
        pytest.param([node(gpu=5, external={0: "grace"})], {}, job(gpu=5), id="a GPU in use outside"),
        pytest.param([node(gpu=8)], {"max": {"gpu": 4}}, job(gpu=5), id="a max that is too low"),
    ],
)
def test_a_job_blocks_nobody_while_it_waits_for(nodes, queue, large):
    pool = Timeline(*nodes, a=queue)
    _, _, other = pool.submit(job(gpu=1), large, job(gpu=3, owner="bob"))
    assert (pool.running, pool.reserving) == ({1, other}, {})


@pytest.mark.parametrize(
    ("newcomer", "takes_over"),
    [
        pytest.param(job(gpu=4, priority=1), True, id="a higher priority in its queue"),
        pytest.param(job(gpu=4, queue="g"), True, id="a job within its guarantee"),
        pytest.param(job(gpu=4, queue="b", priority=9), False, id="not a priority elsewhere"),
        pytest.param(job(gpu=4, owner="bob"), False, id="not a user with less usage"),
    ],
)
def test_who_takes_a_reservations_turn(newcomer, takes_over):
    pool = Timeline(node(gpu=4), g={"guaranteed": {"gpu": 4}}, a={"min_runtime": "9h"})
    _, reserving_job = pool.submit(job(gpu=2, limit="1h"), job(gpu=4))
    pool.wait("1m")
    other = pool.submit(newcomer)
    assert pool.ended_reservations == ([(reserving_job, "preempted", other)] if takes_over else [])
    pool.wait("1h")
    assert pool.running == {other if takes_over else reserving_job}


def test_a_higher_priority_may_use_reserved_room_and_the_reserving_job_keeps_its_place():
    pool = Timeline(node(gpu=4))
    _, reserving_job = pool.submit(job(gpu=2, limit="1h"), job(gpu=4))
    pool.run(job(gpu=1, priority=1, limit="3h"))
    assert (pool.reserving[reserving_job].ready_at, pool.ended_reservations) == (3 * 3600 + 30, [])


def test_a_reservation_moves_to_the_nodes_that_are_ready_sooner():
    pool = Timeline(node("x", gpu=4), node("y", gpu=4))
    _, late, _ = pool.run(job(gpu=4, limit="2h"), job(gpu=2, limit="9h"), job(gpu=2, limit="1h"))
    large = pool.submit(job(gpu=4))
    assert pool.reserving[large].nodes == {"worker": ["x"]}
    pool.end(late)
    assert (pool.reserving[large].nodes, pool.reserving[large].ready_at) == ({"worker": ["y"]}, 3630)


def test_a_drain_moves_a_reservation_or_ends_it():
    pool = Timeline(node("x", gpu=4), node("y", gpu=4))
    pool.run(job(gpu=3, limit="1h"), job(gpu=3, limit="2h"))
    large = pool.submit(job(gpu=4))
    pool.drain("x")
    assert pool.reserving[large].nodes == {"worker": ["y"]}
    pool.drain("y")
    assert pool.ended_reservations == [(large, "cancelled", None)]


def test_after_its_timeout_a_gang_gives_others_a_turn_and_then_reserves_again():
    pool = Timeline(node(gpu=4))
    _, gang, small = pool.submit(job(gpu=2), job(gpu=4, timeout="30m"), job(gpu=1))
    pool.wait("29m")
    assert small not in pool.running
    pool.wait("1m")
    assert (pool.ended_reservations, pool.reserving, pool.running) == (
        [(gang, "timed_out", None)],
        {},
        {1, small},
    )
    pool.wait("5m")
    assert pool.reserving[gang].since == 35 * 60


def test_a_tight_gang_of_mixed_roles_reserves_and_starts():
    pool = Timeline(node("x", cpu=7), node("y", cpu=7))
    first, gang = pool.submit(job(cpu=1), job(role("a", 2, cpu=3), role("b", 4, cpu=2)))
    pool.submit(job(cpu=1))
    pool.end(first)
    assert pool.running == {gang}


def test_a_gang_reserves_within_one_rack():
    pool = Timeline(*(node(name, gpu=4, rack=name[0]) for name in ("a1", "a2", "b1", "b2")))
    pool.run(*(job(gpu=4, limit=limit) for limit in ("1h", "9h", "2h", "3h")))
    gang = pool.submit(job(replicas=2, gpu=4, within="rack"))
    assert (pool.reserving[gang].nodes, pool.reserving[gang].ready_at) == ({"worker": ["b1", "b2"]}, 10830)


def test_a_job_does_not_overtake_an_older_one_by_being_short_of_quota():
    pool = Timeline(node(gpu=8), a={"max": {"gpu": 10}})
    first = pool.run(job(gpu=5))
    rival, older, _ = pool.submit(job(gpu=6, queue="b"), job(gpu=4), job(gpu=6))
    assert list(pool.reserving) == [rival]
    pool.end(first)
    pool.end(rival)
    assert older in pool.running


def test_turns_do_not_go_round_between_priorities_and_guarantees():
    safe = {"guaranteed": {"gpu": 1}}
    pool = Timeline(node(gpu=4), a=safe, b=safe, c={"min_runtime": "9h"})
    pool.run(job(gpu=4, queue="c"))
    for queue in "ab":
        pool.submit(job(gpu=1, queue=queue))
        pool.submit(job(gpu=4, queue=queue, priority=1))
    pool.step()
    assert [pool.step().ended_reservations for _ in range(4)] == [{}] * 4


def test_queues_with_a_max_do_not_take_every_turn():
    pool = Timeline(node(gpu=8), a={"max": {"gpu": 8}}, b={"max": {"gpu": 8}})
    pool.submit(*(job(queue=queue, gpu=8, limit="1h") for _ in range(6) for queue in "ab"))
    pool.wait("90m")
    newcomer = pool.submit(job(queue="c", gpu=8, limit="1h"))
    pool.wait("4h")
    assert pool.started_at[newcomer] == 3 * 3600


def test_gathered_quota_is_not_lent_in_the_pass_that_could_start_its_job():
    pool = Timeline(node(gpu=16), a={"max": {"gpu": 4}})
    _, large = pool.submit(job(gpu=4, limit="10m"), job(gpu=4))
    pool.submit(job(gpu=1, limit="1h", owner="bob"))
    pool.wait("10m")
    assert pool.running == {large}


def test_a_job_that_needs_two_device_groups_reserves_in_both():
    pool = Timeline(node(gpu=2, fpga=2))
    streams = (("gpu", 61), ("fpga", 73))
    pool.submit(*(job(**{kind: 1}, limit=f"{limit + n * 7}m") for n in range(12) for kind, limit in streams))
    both = pool.submit(job(gpu=1, fpga=1, queue="b"))
    pool.wait("3h")
    assert both in pool.running


def test_reservations_of_one_pass_keep_the_order_in_which_they_were_granted():
    pool = Timeline(node(gpu=4, cpu=16))
    pool.run(job(gpu=1, cpu=8, limit="1h"), job(gpu=1, cpu=8, limit="5h"))
    older, first = pool.submit(job(gpu=1, cpu=8, limit="9h"), job(queue="b", cpu=8, limit="9h"))
    pool.wait("5h")
    assert (pool.started_at[first], pool.started_at[older]) == (3600, 5 * 3600)


def test_work_without_devices_reserves_a_gpu_node_only_if_it_needs_one():
    pool = Timeline(node("gpus", gpu=8, cpu=128), node("plain", cpu=64))
    pool.run(job(cpu=64, limit="25h"), job(gpu=1, cpu=100, limit="24h"))
    fitting, too_large = pool.submit(job(cpu=64), job(cpu=128))
    assert pool.reserving[fitting].nodes == {"worker": ["plain"]}
    pool.end(1)
    assert pool.reserving[too_large].nodes == {"worker": ["gpus"]}


def test_the_grace_of_an_anytime_job_opens_no_new_window_for_backfill():
    pool = Timeline(node(gpu=8))
    _, large = pool.submit(job(gpu=4, limit="1h"), job(gpu=8))
    pool.wait("59m")
    pool.run(job(gpu=1, preemption="anytime", grace=3600))
    assert pool.submit(job(gpu=1, limit="50m")) not in pool.running
    assert pool.reserving[large].ready_at == 3630


@pytest.mark.parametrize("rival", [{"gpu": 2, "models": ["T4"]}, {"gpu": 4, "owner": "bob"}])
def test_a_guarantee_that_cannot_use_the_room_does_not_keep_a_priority_from_its_turn(rival):
    b = {"guaranteed": {"gpu": 6}, "user_max": {"gpu": 4}}
    nodes = node("a", gpu=8, model="A100"), node("t", gpu=2, model="T4")
    pool = Timeline(*nodes, a={"guaranteed": {"gpu": 4}}, b=b, c={"min_runtime": "1d"})
    pool.run(job(queue="b", gpu=2, models=["T4"], owner="bob"), job(queue="c", gpu=8, limit="1h"))
    pool.submit(job(gpu=4, models=["A100"]))
    pool.submit(job(queue="b", **rival))
    urgent = pool.submit(job(gpu=8, priority=9))
    pool.wait("1h")
    assert urgent in pool.running


def test_turns_do_not_go_round_between_jobs_that_are_guaranteed_on_one_of_their_models():
    owns = {"guaranteed": {"gpu/A100": 1}}
    nodes = node("h", gpu=8, model="H100"), node("a", gpu=1, model="A100")
    pool = Timeline(*nodes, a=owns, b=owns, c={"min_runtime": "9h"})
    pool.run(job(gpu=8, queue="c", limit="1h"), job(gpu=1, queue="c", limit="1h"))
    pool.submit(*(job(role("big", gpu=4), role("small", gpu=1), queue=queue) for queue in "ab"))
    pool.step()
    assert [pool.step().ended_reservations for _ in range(4)] == [{}] * 4


def test_a_renewed_reservation_does_not_move_into_the_room_of_a_later_one():
    nodes = node("c", cpu=8), node("a", gpu=2, cpu=8, model="A100"), node("h", gpu=2, cpu=8, model="H100")
    pool = Timeline(*nodes)
    on_h = job(gpu=1, cpu=4, models=["H100"], limit="5h")
    ends_early, *_ = pool.run(on_h, on_h, job(gpu=2, cpu=8, models=["A100"], limit="2h"))
    pool.run(job(cpu=8, limit="1h"))
    earlier, later = pool.submit(job(replicas=3, cpu=4), job(gpu=2, cpu=8, models=["H100"]))
    pool.end(ends_early)
    assert pool.ended_reservations == []
    assert sorted(pool.reserving[earlier].nodes["worker"]) == ["a", "c", "c"]
    assert pool.reserving[later].nodes["worker"] == ["h"]
