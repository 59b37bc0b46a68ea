"""Nodes, sizes and where pods go, with the real API server and kube-scheduler."""

import re

import pytest

from muster.submitters.kubernetes import names
from muster.submitters.kubernetes.client.api import path_of
from tests.kubernetes.lab_cluster import GPU, IMAGE
from tests.support.documents import job
from tests.support.wait import eventually

pytestmark = [pytest.mark.slow, pytest.mark.kubernetes]

ZONE = "topology.kubernetes.io/zone"


def with_spec(gpu=1, replicas=1, **spec):
    return job(gpu=gpu, replicas=replicas, role={"pod_template": {"spec": spec}})


def listed(pool):
    return {node["name"].rpartition("-")[2]: node for node in pool.admin.get("nodes/")["results"]}


def nodes_of(pool, document):
    return sorted(task["node"].rpartition("-")[2] for task in pool.run(document, "running")["tasks"])


def test_a_job_runs_only_on_the_nodes_that_it_names(nodes, lab, on_nodes):
    for name in "abc":
        nodes.add(name)
    pool = on_nodes()
    names_of = {short: node["name"] for short, node in listed(pool).items()}
    assert nodes_of(pool, job(gpu=3, replicas=2, nodes=[names_of["b"], names_of["c"]])) == ["b", "c"]
    assert sorted(pod["spec"]["nodeName"] for pod in lab.pods()) == [names_of["b"], names_of["c"]]
    waiting = pool.admin.submit(job(gpu=2, nodes=names_of["c"]))
    pool.settle()
    assert f"the node {names_of['c']} has 1 free" in pool.admin.job(waiting)["waiting"]["summary"]


def test_nodes_are_followed(nodes, lab, on_nodes):
    first = nodes.add(
        "a",
        {"nvidia.com/gpu.product": "NVIDIA-A100-SXM4-80GB"},
        room={"memory": "8589934592000m", "rdma/hca": "1k"},
    )
    nodes.add("elsewhere", {next(iter(nodes.selector)): "another"})
    pool = on_nodes(resource_names={"rdma": "rdma/hca"})
    [(name, node)] = listed(pool).items()
    assert (name, node["state"], node["devices"][0]["model"]) == ("a", "up", "NVIDIA-A100-SXM4-80GB")
    assert node["capacity"] == {"cpu": 32, "memory": 8 * 2**30, "gpu": 4, "rdma": 128}

    nodes.change(first, {"spec": {"unschedulable": True}})
    pool.until(lambda: listed(pool)["a"]["state"] == "drained")
    assert listed(pool)["a"]["note"] == "It is cordoned in Kubernetes."
    document = job(role={"resources": {"gpu": 1, "rdma": 1}, "gpu_model": "A100"})
    job_id = pool.admin.submit(document)
    pool.settle()
    assert pool.admin.state(job_id) == "queued"
    nodes.change(first, {"spec": {"unschedulable": False}})
    pool.reach(job_id, "running")
    assert lab.pod_of(job_id)["spec"]["containers"][0]["resources"]["limits"] == {GPU: "1", "rdma/hca": "1"}

    nodes.change(first, {"status": {"allocatable": {GPU: "3"}}}, "status")
    pool.until(lambda: listed(pool)["a"]["note"] == "Kubernetes counts 1 GPU as unhealthy.")
    assert [device["state"] for device in listed(pool)["a"]["devices"][:4]] == [
        "busy",
        "free",
        "free",
        "external",
    ]

    second = nodes.add("b")
    pool.until(lambda: "b" in listed(pool))
    lab.api.call("DELETE", path_of("nodes", name=second))
    nodes.alive.discard(second)
    pool.until(lambda: "b" not in listed(pool))


def test_other_peoples_pods_count_as_used(nodes, lab, on_nodes):
    name = nodes.add("a")
    uid = lab.find(path_of("nodes", name=name))["metadata"]["uid"]
    lab.foreign_pod(
        name,
        owners=[{"apiVersion": "v1", "kind": "Node", "name": name, "uid": uid, "controller": True}],
        cpu=2,
    )
    foreign_pod = lab.foreign_pod(name, cpu=20, gpu=3)
    pool = on_nodes()
    node = listed(pool)["a"]
    assert (node["capacity"]["cpu"], node["external"]) == (30, {"cpu": 20})
    assert [device["user"] for device in node["devices"]] == [None, *[lab.namespace] * 3]
    assert "no node of the cluster kube has more than 30" in pool.admin.refused(
        422, "POST", "jobs/", job(cpu=31)
    )

    waiting = [pool.admin.submit(document) for document in (job(cpu=11), job(gpu=2))]
    pool.run(job(gpu=1), "running")
    for job_id in waiting:
        assert "external" in [blocker["kind"] for blocker in pool.admin.job(job_id)["waiting"]["blockers"]]
    nodes.end(foreign_pod)
    assert [len(pool.reach(job_id, "running")["attempts"]) for job_id in waiting] == [1, 1]


def test_selectors_affinities_and_taints_are_honoured(nodes, on_nodes):
    nodes.add("plain")
    nodes.add("fast", {"disk": "ssd", "cards": "8"})
    nodes.add("spot", {"disk": "ssd"}, [{"key": "spot", "value": "yes", "effect": "NoSchedule"}])
    nodes.add("gpu", {"only": "gpus"}, [{"key": GPU, "value": "present", "effect": "NoSchedule"}])
    pool, on_ssd = on_nodes(), {"nodeSelector": {"disk": "ssd"}}
    assert pool.admin.refused(422, "POST", "jobs/", with_spec(4, 2, **on_ssd)).endswith(
        "Of the cluster's 4 nodes, its node selector rules out 2, and the taint spot=yes rules out 1."
    )
    many_cards = {
        "nodeSelectorTerms": [{"matchExpressions": [{"key": "cards", "operator": "Gt", "values": [4]}]}]
    }
    affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": many_cards}}
    assert nodes_of(pool, with_spec(4, affinity=affinity)) == ["fast"]
    assert nodes_of(pool, with_spec(4, tolerations=[{"key": "spot", "operator": "Exists"}], **on_ssd)) == [
        "spot"
    ]
    assert "the taint nvidia.com/gpu=present" in pool.admin.refused(
        422, "POST", "jobs/", with_spec(0, nodeSelector={"only": "gpus"})
    )
    waiting = pool.admin.submit(with_spec(**on_ssd))
    assert nodes_of(pool, job(gpu=4, replicas=2)) == ["gpu", "plain"]
    assert pool.admin.state(waiting) == "reserving"


def bind_volume(lab, zone):
    where = {
        "required": {
            "nodeSelectorTerms": [{"matchExpressions": [{"key": ZONE, "operator": "In", "values": [zone]}]}]
        }
    }
    spec = {
        "capacity": {"storage": "1Gi"},
        "accessModes": ["ReadWriteMany"],
        "local": {"path": "/data"},
        "nodeAffinity": where,
    }
    spec["claimRef"] = {"namespace": lab.namespace, "name": "data"}
    lab.create(path_of("persistentvolumes"), {"metadata": {"name": lab.namespace}, "spec": spec})
    claim = lab.path("persistentvolumeclaims", "data")
    # A change has the controller look at it now.
    lab.api.call("PATCH", claim, {"spec": {"volumeName": lab.namespace}})
    eventually(lambda: lab.find(claim)["status"]["phase"] == "Bound")


def claim_volume(lab):
    spec = {
        "accessModes": ["ReadWriteMany"],
        "resources": {"requests": {"storage": "1Gi"}},
        "storageClassName": "",
    }
    lab.create(lab.path("persistentvolumeclaims"), {"metadata": {"name": "data"}, "spec": spec})


DATA = {
    "spec": {
        "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}],
        "containers": [{"volumeMounts": [{"name": "data", "mountPath": "/data", "readOnly": True}]}],
    }
}


def test_a_queues_volume_comes_without_a_template_and_keeps_jobs_in_its_zone(nodes, lab, on_nodes):
    for zone in "abc":
        nodes.add(zone, {ZONE: zone})
    pool = on_nodes()
    pool.queues({"name": "team", "pod_defaults": DATA, "queues": [{"name": "vision"}]})
    assert "has no volume claim 'data'" in pool.admin.refused(422, "POST", "jobs/", job())
    claim_volume(lab)
    bind_volume(lab, "b")
    assert nodes_of(pool, job(gpu=1, replicas=2)) == ["b", "b"]
    assert lab.pods()[0]["spec"]["containers"][0]["volumeMounts"][0] == {
        "name": "data",
        "mountPath": "/data",
        "readOnly": True,
    }
    assert "the place of its volume data rules out 2" in pool.admin.refused(
        422, "POST", "jobs/", job(gpu=4, replicas=2)
    )


def test_a_volume_that_is_bound_after_the_submit_is_honoured_by_the_next_attempt(
    nodes, lab, on_nodes, monkeypatch
):
    monkeypatch.setattr("muster.submitters.kubernetes.state.gangs.BINDING_SECONDS", 1)
    for zone in "abcde":
        nodes.add(zone, {ZONE: zone})
    claim_volume(lab)
    pool = on_nodes()
    job_id = pool.admin.submit(job(gpu=1, role={"pod_template": DATA}))
    bind_volume(lab, "e")
    running = pool.reach(job_id, "running")
    assert [attempt["outcome"] for attempt in running["attempts"]] == ["start_timeout", None]
    assert "PersistentVolume's node affinity" in running["attempts"][0]["reason"]


def test_a_queue_has_its_own_namespace_which_a_moved_job_takes(nodes, lab, on_nodes):
    nodes.add("a")
    pool = on_nodes()
    secrets = {"name": "vault", "namespace": lab.other_namespace, "pod_allow": ["secrets"]}
    pool.queues({"name": "default"}, secrets, {"name": "lost", "namespace": "kube-public"})
    plain, secretive = (
        pool.admin.submit(document)
        for document in (job(), with_spec(imagePullSecrets=[{"name": "registry"}]) | {"queue": "vault"})
    )
    pool.admin.ok("PATCH", f"jobs/{plain}/", {"queue": "vault"})
    assert "add secrets to its pod_allow" in pool.admin.refused(
        403, "PATCH", f"jobs/{secretive}/", {"queue": "default"}
    )
    for job_id in (plain, secretive):
        pool.reach(job_id, "running")
    assert (len(lab.pods()), len(lab.pods(namespace=lab.other_namespace))) == (0, 2)
    assert re.fullmatch(
        "cluster: .* Muster's account, system:serviceaccount:.*, "
        "has no permission to create pods in the namespace kube-public.",
        pool.admin.refused(422, "POST", "jobs/", job(queue="lost")),
    )


def test_case_10_a_pod_counts_with_its_sidecars_init_steps_and_overhead(nodes, lab, on_nodes):
    name = nodes.add("a", room={"cpu": "5250m"})
    runtime = {
        "metadata": {"name": lab.namespace},
        "handler": "runc",
        "overhead": {"podFixed": {"cpu": "250m"}},
    }
    lab.create("/apis/node.k8s.io/v1/runtimeclasses", runtime)
    steps = [
        {"name": "proxy", "image": IMAGE, "restartPolicy": "Always", "resources": {"requests": {"cpu": 1}}},
        {"name": "unpack", "image": IMAGE, "resources": {"limits": {"cpu": 4}}},
    ]
    pool = on_nodes()
    role = {"pod_template": {"spec": {"initContainers": steps, "runtimeClassName": lab.namespace}}}
    assert pool.run(job(cpu=2, role=role), "running")["resources"]["cpu"] == pool.used()["cpu"] == 5.25
    # kube-scheduler counts the same: it fitted, and not a millicore is left.
    container = {"name": "c", "image": IMAGE, "resources": {"requests": {"cpu": "1m"}}}
    spec = {"nodeSelector": {"kubernetes.io/hostname": name}, "containers": [container]}
    lab.api.call("POST", lab.path("pods"), {"metadata": {"name": "crumb"}, "spec": spec})
    [condition] = eventually(lambda: lab.find(lab.path("pods", "crumb"))["status"].get("conditions"))
    assert "Insufficient cpu" in condition["message"]


def test_case_12_long_names_give_valid_and_distinct_pods(nodes, lab, on_nodes):
    nodes.add("a")
    pool, role = on_nodes(), {"replicas": 12, "resources": {"cpu": "100m"}}
    roles = {"W" * 60 + ending: role for ending in ("_x", ".x")}
    for ending in "12":
        pool.run({"name": "Ünï " * 24 + f"abc{ending}", "command": "true", "roles": roles}, "running")
    pods = lab.pods()
    assert len({(pod["spec"]["hostname"], pod["spec"]["subdomain"]) for pod in pods}) == len(pods) == 48
    assert max(len(pod["metadata"]["name"]) for pod in pods) == 63


def test_a_pod_is_pinned_kept_from_the_autoscaler_and_out_of_the_mesh_unless_it_asks(nodes, lab, on_nodes):
    name, pool = nodes.add("a"), on_nodes()
    in_mesh = {"pod_template": {"metadata": {"annotations": {"sidecar.istio.io/inject": True}}}}
    plain, meshed = (lab.pod_of(pool.run(job(role=role), "running")["id"]) for role in ({}, in_mesh))
    [term] = next(iter(plain["spec"]["affinity"]["nodeAffinity"].values()))["nodeSelectorTerms"]
    assert term == {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [name]}]}
    assert plain["metadata"]["annotations"]["cluster-autoscaler.kubernetes.io/safe-to-evict"] == "false"
    assert (plain["metadata"]["labels"][names.JOB], plain["spec"]["automountServiceAccountToken"]) == (
        "1",
        False,
    )
    switches = [
        [pod["metadata"][part].get("sidecar.istio.io/inject") for part in ("labels", "annotations")]
        for pod in (plain, meshed)
    ]
    assert switches == [["false", "false"], [None, "true"]]
