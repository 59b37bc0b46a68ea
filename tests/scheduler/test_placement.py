from dataclasses import replace

import pytest

from muster.scheduler import plan
from muster.scheduler.snapshot import Cluster, WaitingClass, WaitingJob
from tests.scheduler.builders import job, node, nodes_with_free, role, snapshot, started


def members(state):
    return [member for start in plan(state).starts for member in start.members]


@pytest.mark.parametrize(
    ("nodes", "gang", "placed_on"),
    [
        pytest.param(
            nodes_with_free(4, 4), job(replicas=2, gpu=4), "n0 n1", id="a gang starts when all of it fits"
        ),
        pytest.param(nodes_with_free(4, 3), job(replicas=2, gpu=4), "", id="one GPU short starts no task"),
        pytest.param(nodes_with_free(4, 3, 1), job(replicas=2, gpu=4), "", id="scattered GPUs start no task"),
        pytest.param(
            nodes_with_free(4),
            job(role("master", cpu=1), role(replicas=5, gpu=1)),
            "",
            id="a role that fits does not start alone",
        ),
        pytest.param(nodes_with_free(4, 2, 3), job(gpu=2), "n1", id="the fullest node that will do is taken"),
        pytest.param(
            nodes_with_free(1, 1, 4, 2),
            job(replicas=6, gpu=1),
            "n2 n2 n2 n2 n3 n3",
            id="a gang takes few nodes",
        ),
        pytest.param(
            [node("gpus", gpu=4), node("cpus")], job(cpu=8), "cpus", id="CPU work keeps off GPU nodes"
        ),
        pytest.param(
            [node("n0", gpu=4, up=False), node("n1", gpu=8)],
            job(gpu=4),
            "n1",
            id="a down node is passed over",
        ),
        pytest.param(
            [node("n0", gpu=1, used={"memory": "500Gi"}), node("n1", gpu=8)],
            job(gpu=1, memory="16Gi"),
            "n1",
            id="a GPU is no use without memory beside it",
        ),
        pytest.param(
            [node(cpu=1)], job(replicas=4, cpu="250m"), "n n n n", id="parts of a core add up exactly"
        ),
        pytest.param(
            [node(gpu=1, cpu=2, used={"cpu": 4})],
            job(gpu=1),
            "n",
            id="a shrunken node still gives what it has",
        ),
        pytest.param(
            [node("n0", cpu=7), node("n1", cpu=7)],
            job(role("a", 2, cpu=3), role("b", 4, cpu=2)),
            "n0 n1 n0 n0 n1 n1",
            id="large tasks are spread when packing them would strand the small",
        ),
    ],
)
def test_placement(nodes, gang, placed_on):
    assert [member.node for member in members(snapshot(nodes, gang))] == placed_on.split()


def test_of_two_gangs_that_each_need_the_cluster_one_gets_all_and_the_other_follows():
    first, second = job(replicas=8, gpu=1), job(replicas=8, gpu=1, queue="b")
    together = snapshot(nodes_with_free(4, 4), first, second)
    assert [(start.job, len(start.members)) for start in plan(together).starts] == [(1, 8)]
    assert started(nodes_with_free(0, 0), second) == []
    assert started(nodes_with_free(4, 4), second) == [1]


def test_members_come_in_the_order_of_the_document_with_their_own_devices():
    gang = job(role("master", cpu=1), role(replicas=2, gpu=2, fpga=1))
    machine = node(gpu=6, fpga=2, busy=[0], external={2: "grace"})
    assert [(member.name, member.devices) for member in members(snapshot([machine], gang))] == [
        ("master-0", {}),
        ("worker-0", {"gpu": ["1", "3"], "fpga": ["0000:00"]}),
        ("worker-1", {"gpu": ["4", "5"], "fpga": ["0000:01"]}),
    ]


@pytest.mark.parametrize(
    ("free", "placed_on"),
    [
        pytest.param((1, 4), "n1", id="a node that failed the job is avoided"),
        pytest.param((1, 0), "n0", id="unless no other will do"),
    ],
)
def test_avoided_nodes(free, placed_on):
    waiting = WaitingClass(1, job(gpu=1), 1, [WaitingJob(1, avoid=frozenset({"n0"}))])
    [member] = members(replace(snapshot(nodes_with_free(*free)), waiting=[waiting]))
    assert member.node == placed_on


def test_a_job_stays_in_its_cluster_and_quota_spans_clusters():
    jobs = job(gpu=2), job(gpu=2), job(gpu=2, cluster="prod"), job(gpu=2, cluster="prod")
    clusters = {"lab": Cluster([node("small", gpu=2)]), "prod": Cluster([node("large", gpu=8)])}
    state = replace(snapshot([], *jobs, queues={"a": {"max": {"gpu": 4}}}), clusters=clusters)
    assert [(start.job, start.members[0].node) for start in plan(state).starts] == [
        (1, "small"),
        (3, "large"),
    ]


def test_the_largest_gang_is_placed():
    cluster = [node(f"n{number}", gpu=8) for number in range(1250)]
    placed = members(snapshot(cluster, job(replicas=10_000, gpu=1)))
    assert len({(member.node, *member.devices["gpu"]) for member in placed}) == 10_000
