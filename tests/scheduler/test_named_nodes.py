"""Jobs that name their nodes."""

from dataclasses import replace

import pytest

from muster.scheduler import EmptyPool, plan
from muster.scheduler.steps.autoscaling import jobs_to_grow_for
from muster.specs.node_rules import Condition, NodeRules
from tests.scheduler.builders import Timeline, job, node, nodes_with_free, role, snapshot


def messages(pool, number):
    return [blocker.message for blocker in pool.why(number).blockers]


def test_a_job_waits_for_its_node_while_others_are_free_and_blocks_nobody():
    pool = Timeline(*nodes_with_free(4, 4, 4))
    pool.run(job(gpu=4, on=["n0"]))
    first = pool.run(job(gpu=3, on=["n2"]))
    second = pool.submit(job(gpu=2, on=["n2"]))
    assert messages(pool, second) == ["Needs 2 GPUs, and the node n2 has 1 free."]
    assert pool.why(second).basis == f"It waits for job {first}, which has no time limit."
    assert "without nodes" in pool.why(second).suggestion
    assert pool.nodes_of(pool.run(job(gpu=4))) == ["n1"]
    pool.end(first)
    assert pool.nodes_of(second) == ["n2"]


def test_a_drained_node_is_named_and_reserves_nothing():
    pool = Timeline(*nodes_with_free(4, 4))
    pool.drain("n1")
    number = pool.submit(job(gpu=1, on=["n1"]))
    assert (messages(pool, number), pool.reserving) == (["It asks for the node n1, which is drained."], {})
    assert pool.why(number).starts_at is None
    pool.drain("n1", drained=False)
    assert pool.nodes_of(number) == ["n1"]


def test_it_hears_of_each_named_node_that_it_cannot_use():
    pool = Timeline(node("a", gpu=1), replace(node("b", gpu=1, up=False), is_down=True), node("c", gpu=4))
    assert messages(pool, pool.submit(job(gpu=1, replicas=2, on=["a", "b", "old"])))[1:] == [
        "It asks for the node b, which is down.",
        "It asks for the node old, which is no longer in the cluster.",
    ]


def test_a_node_that_failed_to_start_it_is_used_only_if_its_others_will_not_do():
    pool = Timeline(*nodes_with_free(4, 4, 4))
    assert pool.nodes_of(pool.run(job(gpu=1, on=["n0", "n1"], avoid={"n0"}))) == ["n1"]
    assert pool.nodes_of(pool.run(job(gpu=1, on=["n0"], avoid={"n0"}))) == ["n0"]


def test_it_preempts_only_on_its_node():
    pool = Timeline(*nodes_with_free(4, 4), owner={"guaranteed": {"gpu": 4}})
    borrowers = {pool.nodes_of(number)[0]: number for number in pool.run(job(gpu=4), job(gpu=4))}
    number = pool.submit(job(gpu=4, queue="owner", on=["n0"]))
    assert pool.evicted == [borrowers["n0"]]
    pool.stop_victims()
    assert pool.nodes_of(number) == ["n0"]


def test_maintenance_of_its_node_stops_only_a_job_that_would_not_end_in_time():
    pool = Timeline(*nodes_with_free(4, 4))
    pool.book("1h", "2h", nodes=["n1"])
    assert "booking" in pool.kinds(pool.submit(job(gpu=1, on=["n1"])))
    pool.run(job(gpu=1, on=["n1"], limit="10m"), job(gpu=1, on=["n0"]))


@pytest.mark.parametrize("by_label", [False, True])
def test_a_running_elastic_job_grows_into_its_own_nodes_only(by_label):
    nodes = [node(name, gpu=2, rack=rack) for name, rack in {"a": "r1", "b": "r1", "c": "r2"}.items()]
    rules = NodeRules().requiring("its node selector", Condition("rack", "In", ("r1",)))
    worker = role(gpu=2, up_to=3)
    worker = replace(worker, rules=rules) if by_label else replace(worker, nodes=["a", "b"])
    pool = Timeline(*nodes)
    other = pool.run(job(gpu=2, on=["b"]))
    elastic = pool.run(job(worker))
    assert not pool.step().could_grow_since
    pool.end(other)
    # A real pass starts from clusters that no earlier job has been told apart on.
    assert list(plan(replace(pool.state, clusters=snapshot(nodes).clusters)).could_grow_since) == [elastic]


def test_a_cluster_does_not_grow_for_it():
    state = snapshot(nodes_with_free(0), job(gpu=1, on=["n0"]), job(gpu=1), grows=True)
    decided = plan(state)
    assert jobs_to_grow_for(decided.final_state) == [2]
    assert "provisioning" not in [blocker.kind for blocker in decided.blockers_of(1)]


def test_the_nodes_that_no_job_names_stay_alike():
    """Nodes that are alike are scored once, which is what keeps a pass fast."""
    state = snapshot(nodes_with_free(*[4] * 50), job(gpu=1, on=["n1", "n2"]), job(gpu=1, on=["n7"]))
    assert sorted(state.clusters["lab"].layout_counts.values()) == [1, 2, 47]


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        (job(gpu=4, on=["small"]), "Each worker task needs 4 GPUs on one node, but the node small has 2."),
        (job(gpu=1, on=["plain"]), "Each worker task needs 1 GPU on one node, but the node plain has none."),
        (job(gpu=4, on=["plain", "small"]), "but none of the nodes plain and small has more than 2."),
        (job(gpu=2, replicas=6, on=["big", "small"]), "but the nodes big and small have 10 in all."),
        (job(gpu=1, models=["T4"], on=["small"]), "No GPU of the node small matches 'T4'."),
        (job(gpu=3, replicas=3, on=["big", "small"]), "The nodes big and small can hold only 2 of the 3"),
        (job(gpu=1, replicas=2, apart=True, on=["big"]), "need 2 different nodes, but the node big has 1"),
        (job(gpu=1, on=["gone"]), "The cluster lab no longer has the node gone."),
    ],
)
def test_what_can_never_fit_there_is_refused_even_if_the_cluster_grows(asked, message):
    nodes = [
        node("big", gpu=8, model="H100"),
        node("small", gpu=2, model="H100"),
        node("plain"),
        node(gpu=1, model="T4"),
    ]
    [problem] = EmptyPool(snapshot(nodes, grows=True)).problems(asked)
    assert message in problem.message
