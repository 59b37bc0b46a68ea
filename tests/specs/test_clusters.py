import pytest

from muster.specs.clusters import THIS_MACHINE, ClustersDocument, DeclaredClusterSpec
from muster.specs.quantities import GIB
from tests.specs.support import load, problems

LAB = """
trust_users: yes
start_timeout: 5m
per_gpu: {cpu: 4, memory: 16Gi}
nodes:
  - {name: n, count: 2, resources: {cpu: 16, gpu: 4, fpga: 1}, gpu_model: A100, labels: {rack: 01}}
  - {name: head, resources: {cpu: 4}}
"""


def cluster(text):
    return DeclaredClusterSpec.parse({"name": "lab", "submitter": "local"} | load(text))


def test_a_declared_cluster():
    lab = cluster(LAB)
    assert (lab.trust_users, lab.start_timeout, lab.per_gpu) == (True, 300, {"cpu": 4000, "memory": 16 * GIB})
    assert [node.names() for node in lab.nodes] == [["n-0", "n-1"], ["head"]]
    assert (dict(lab.nodes[0].device_counts()), lab.nodes[0].labels) == (
        {"gpu": 4, "fpga": 1},
        {"rack": "01"},
    )


@pytest.mark.filterwarnings("error")
def test_stored_data_parses_back_to_the_same_cluster():
    assert DeclaredClusterSpec.parse(cluster(LAB).as_data()) == cluster(LAB)


def test_the_default_is_this_machine_with_users_not_trusted():
    [entry] = ClustersDocument.parse(THIS_MACHINE).clusters
    default = DeclaredClusterSpec.parse(entry)
    assert (default.submitter, default.nodes, default.trust_users) == ("local", None, False)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("trust_user: true", "trust_user: Unknown key. Did you mean 'trust_users'?"),
        ("trust_users: maybe", "trust_users: Write true or false."),
        ("node_timeout: 0", "node_timeout: This must be longer than 0s."),
        ("nodes: [{name: n, resources: {gpu: 0.5}}]", "nodes[0]: A node has whole devices."),
        ("run_as: owner", "run_as: Unknown key."),
        ("name: ../lab", "name: '../lab' is not allowed here."),
        ("start_timeout: 0", "start_timeout: This must be longer than 0s."),
        ("per_gpu: {gpu: 1}", "per_gpu: Only cpu and memory can be set per GPU."),
        ("nodes: []", "nodes: Give at least one."),
        ("nodes: [{name: n}]", "nodes[0].resources: This is required."),
        (
            "nodes: [{name: n, resources: {}, gpu_model: A100}]",
            "nodes[0]: This node has a gpu_model but no GPUs.",
        ),
        ("nodes: [{name: n, resources: {gpu: 5000}}]", "nodes[0]: Declare at most 4,096 devices"),
        ("nodes: [{name: n, count: 1000000000, resources: {}}]", "nodes: Declare at most 100,000 nodes."),
        (
            "nodes: [{name: n, count: 2, resources: {}}, {name: n-1, resources: {}}]",
            "nodes: There are two nodes named n-1.",
        ),
    ],
)
def test_a_mistake_names_its_field_and_its_fix(text, problem):
    [found] = problems(cluster, text)
    assert found.startswith(problem)
