"""The reasons given for a job that cannot start now, or could never start."""

from dataclasses import replace

import pytest

from muster.scheduler import EmptyPool, plan
from tests.scheduler.builders import Timeline, job, node, nodes_with_free, quota_in_use, role, snapshot


def blockers(state):
    return plan(state).blockers_of(state.waiting[-1].jobs[-1].id)


@pytest.mark.parametrize(
    ("state", "numbers", "message"),
    [
        pytest.param(
            snapshot(
                [node(gpu=16)],
                job(gpu=4, queue="a.x"),
                queues={"a": {"max": {"gpu": 8}}},
                in_use=[quota_in_use("a.y", gpu=7)],
            ),
            ("queue_max", "root.a", "gpu", 3),
            "Needs 4 GPUs, and the quota has 1 of 8 left in root.a.",
            id="queue_max names the queue whose limit it is",
        ),
        pytest.param(
            snapshot(
                [node(gpu=16)], job(gpu=1), queues={"a": {"max": {"gpu": 2}}}, in_use=[quota_in_use(gpu=8)]
            ),
            ("queue_max", "root.a", "gpu", 7),
            "Needs 1 GPU, and the quota has 0 of 2 left in root.a.",
            id="under a lowered max, short is all that has to end",
        ),
        pytest.param(
            snapshot(
                [node()], job(cpu=1.5), queues={"a": {"user_max": {"cpu": 2}}}, in_use=[quota_in_use(cpu=1)]
            ),
            ("user_max", "root.a", "cpu", 0.5),
            "Needs 1.5 CPUs, and ada has 1 of 2 left in root.a.",
            id="user_max",
        ),
        pytest.param(
            snapshot([node()], job(cpu=1), queues={"a": {"max_jobs": 2}}, in_use=[quota_in_use(jobs=2)]),
            ("max_jobs", "root.a", None, None),
            "The queue root.a allows 2 jobs at once, and is running 2.",
            id="max_jobs",
        ),
        pytest.param(
            snapshot(nodes_with_free(4, 4), job(gpu=3), job(replicas=2, gpu=4)),
            ("capacity", None, "gpu", 3),
            "Needs 8 GPUs, and the cluster lab has 5 free.",
            id="capacity counts what this pass has started",
        ),
        pytest.param(
            snapshot(
                [node(gpu=2, external={0: "grace"}, used={"memory": "510Gi"})], job(gpu=1, memory="3Gi")
            ),
            ("capacity", None, "memory", 2**30),
            "Needs 3 GiB of memory, and the cluster lab has 2 GiB free.",
            id="a colleague on a GPU is not blamed for a lack of memory",
        ),
        pytest.param(
            snapshot(nodes_with_free(4, 3, 1), job(replicas=2, gpu=4)),
            ("fragmentation", None, None, None),
            "Enough is free in all, but it is scattered: only 1 of 2 worker tasks (4 GPUs each) would fit.",
            id="fragmentation",
        ),
        pytest.param(
            snapshot(nodes_with_free(4, 1), job(role("a", gpu=3), role("b", gpu=2))),
            ("fragmentation", None, None, None),
            "Enough is free in all, but not on nodes that could hold every role together.",
            id="roles that need the same node",
        ),
        pytest.param(
            snapshot([node()], job(cpu=1), outage="The submitter is not installed."),
            ("cluster_down", None, None, None),
            "The cluster lab cannot start jobs: The submitter is not installed.",
            id="an outage",
        ),
        pytest.param(
            snapshot([node(up=False)], job(cpu=1)),
            ("cluster_down", None, None, None),
            "The cluster lab cannot start jobs: it has no node that is up and not drained.",
            id="every node down",
        ),
        pytest.param(
            snapshot([node(gpu=8)], job(gpu=4), queues={"a": {"max": {"gpu": 2}}}),
            ("never_fits", None, None, None),
            "The job needs 4 GPUs, but the queue root.a allows at most 2.",
            id="a job that a lowered max has left too large",
        ),
    ],
)
def test_one_blocker(state, numbers, message):
    [blocker] = blockers(state)
    assert (blocker.kind, blocker.queue, blocker.resource, blocker.short) == numbers
    assert blocker.message == message


def test_a_gpu_in_use_outside_is_named_with_its_user():
    external, capacity = blockers(snapshot([node(gpu=4, external={0: "grace"})], job(gpu=4)))
    assert (external.kind, capacity.kind, capacity.short) == ("external", "capacity", 1)
    assert external.message == "Needs 4 GPUs, and 1 is in use outside Muster (0 on n by grace)."


def test_every_reason_is_given():
    queues = {"a": {"max": {"gpu": 4}, "user_max": {"gpu": 4}, "max_jobs": 1}}
    state = snapshot(nodes_with_free(0), job(gpu=1), queues=queues, in_use=[quota_in_use(gpu=4)])
    assert [blocker.kind for blocker in blockers(state)] == ["queue_max", "user_max", "max_jobs", "capacity"]


def test_a_job_that_fits_but_was_not_listed_still_has_a_reason():
    state = snapshot([node(gpu=4)], job(gpu=1))
    state = replace(state, waiting=[replace(state.waiting[0], count=2)])
    assert [blocker.kind for blocker in plan(state).blockers_by_class[1]] == ["behind"]


@pytest.mark.parametrize(
    ("limits", "gang", "problem"),
    [
        (
            {"max": {"memory": "50GB"}},
            job(replicas=2, memory="50GB"),
            "queue: The job needs 100 GB of memory, but the queue root.a allows at most 50 GB.",
        ),
        (
            {"user_max": {"gpu": 2}},
            job(gpu=3, queue="a.x"),
            "queue: The job needs 3 GPUs, but the queue root.a allows at most 2 for each user.",
        ),
        ({"max_jobs": 0}, job(cpu=1), "queue: The queue root.a runs no jobs: its max_jobs is 0."),
        (
            {},
            job(gpu=8),
            "roles.worker.resources.gpu: Each worker task needs 8 GPUs on one node, "
            "but no node of the cluster lab has more than 4.",
        ),
        (
            {},
            job(fpga=1),
            "roles.worker.resources.fpga: Each worker task needs 1 FPGA on one node, "
            "but no node of the cluster lab has any.",
        ),
        (
            {},
            job(replicas=13, gpu=1),
            "roles: The job needs 13 GPUs at once, but the cluster lab has 12 in all.",
        ),
        (
            {},
            job(replicas=4, gpu=3),
            "roles.worker: The nodes of the cluster lab can hold only 3 of the 4 worker tasks (3 GPUs each).",
        ),
        (
            {},
            job(role("a", 3, gpu=3), role("b", gpu=2)),
            "roles: Each role fits the cluster lab alone, but no way was found to place them together "
            "(11 GPUs on 3 nodes).",
        ),
        (
            {},
            job(gpu=1, models=["A10"]),
            "roles.worker.gpu_model: No GPU of the cluster lab matches 'A10'. Choose from: A100.",
        ),
        (
            {"max": {"gpu/A100": 2}},
            job(gpu=3),
            "queue: The job needs 3 A100 GPUs, but the queue root.a allows at most 2.",
        ),
        (
            {},
            job(gpu=1, within="rak"),
            "within: No node of the cluster lab has the label 'rak'. Did you mean 'rack'?",
        ),
        (
            {},
            job(replicas=2, gpu=4, within="rack"),
            "within: The job fits the cluster lab, but no one rack of it can hold all its tasks (8 GPUs).",
        ),
        (
            {},
            job(replicas=11, gpu=1, preemption="never"),
            "preemption: With preemption: never it would keep 1 GPU that other queues are guaranteed. "
            "The pool has 12.",
        ),
    ],
)
def test_a_gang_that_never_fits_is_told_the_numbers(limits, gang, problem):
    nodes = [node(name, gpu=4, model="A100", rack=name) for name in "xyz"]
    state = snapshot(nodes, queues={"a": limits, "a.x": {}, "b": {"guaranteed": {"gpu": 2}}})
    assert list(map(str, EmptyPool(state).problems(gang))) == [problem]


@pytest.mark.parametrize(
    "state",
    [
        pytest.param(
            snapshot(nodes_with_free(0), queues={"a": {"max": {"gpu": 4}}}, in_use=[quota_in_use(gpu=4)]),
            id="busy",
        ),
        pytest.param(snapshot([node(gpu=4, up=False)]), id="down"),
        pytest.param(snapshot([node(gpu=4, external={0: "grace"})]), id="in use outside"),
        pytest.param(snapshot([node(gpu=4)], outage="no answer"), id="out of reach"),
        pytest.param(snapshot([node(gpu=1)], grows=True), id="a cluster that grows"),
        pytest.param(snapshot([]), id="no nodes reported yet"),
    ],
)
def test_what_will_pass_is_no_reason_to_refuse(state):
    assert EmptyPool(state).problems(job(gpu=4)) == []


@pytest.mark.parametrize("others", [[], [node("other", gpu=1)]])
def test_the_reason_for_a_drain_is_given(others):
    drained = replace(node(gpu=4, up=False), drain_reason="New fans.")
    assert blockers(snapshot([drained, *others], job(gpu=4)))[0].message.endswith(" (New fans).")


@pytest.mark.parametrize(("spare_cpus", "is_named"), [(8, False), (2, True)])
def test_a_reservation_of_cpus_is_named_only_if_the_job_does_not_fit_around_it(spare_cpus, is_named):
    nodes = node("reserved", gpu=1, cpu=16), node("spare", gpu=4, cpu=spare_cpus)
    pool = Timeline(*nodes, b={"max": {"gpu": 1}})
    pool.run(job(cpu=9, limit="1h"), job(queue="b", gpu=1, cpu=1, on=["spare"], limit="2h"))
    large, _ = pool.submit(job(cpu=16), job(queue="b", gpu=1, cpu=1, on=["spare"]))
    blockers = pool.why(pool.submit(job(queue="b", gpu=1, cpu=4))).blockers
    assert any(blocker.jobs == [large] for blocker in blockers) is is_named
