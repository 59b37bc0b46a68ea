"""A job's `nodes`, from the request to its tasks."""

import pytest

from jobs.models import Attempt
from muster.submitters.protocol import Unreachable
from tests.support.documents import cluster, job


def nodes_of(described):
    return [task["node"] for task in described["tasks"]]


def machines(name, *nodes):
    declared = [{"name": node, "resources": {"cpu": 32, "memory": "64Gi"}} for node in nodes]
    return {"name": name, "submitter": "simulated", "nodes": declared}


@pytest.fixture
def several(make_pool):
    return make_pool(machines("one", "alpha", "twin"), machines("two", "beta", "twin"))


@pytest.mark.parametrize("submitter", ["simulated", "local"])
def test_tasks_run_on_the_named_node(make_pool, submitter):
    pool = make_pool(cluster(submitter, nodes=3, resources={"cpu": 2, "memory": "2Gi"}))
    done = pool.run(job("true", replicas=2, nodes="n-2"))
    assert (nodes_of(done), done["spec"]["nodes"]) == (["n-2", "n-2"], ["n-2"])
    assert "<dt>Only on</dt><dd>n-2</dd>" in pool.admin.browser().get(f"/jobs/{done['id']}/").text


@pytest.mark.parametrize(
    ("keys", "status", "message"),
    [
        ({"nodes": "alpah"}, 422, "There is no node 'alpah'. Did you mean 'alpha'?"),
        ({"nodes": ["alpha", "betta"]}, 422, "There is no node 'betta'. Did you mean 'beta'?"),
        ({"nodes": 2}, 422, "The number of tasks is a role's replicas"),
        ({"nodes": "alpha,beta"}, 422, "These nodes are in different clusters"),
        ({"nodes": "twin"}, 422, "'twin' is a node of one and of two. Say which cluster"),
        ({"nodes": "beta", "cluster": "one"}, 422, "is a node of two, but the job's cluster is one."),
        ({"nodes": []}, 400, "This names no node."),
        ({"nodes": ","}, 400, "This names no node."),
        ({"nodes": "n[1-"}, 400, "has a malformed range"),
        ({"nodes": "n" + "[1-99999]" * 8}, 400, "Name at most 1,000 nodes."),
    ],
)
def test_a_wrong_list_is_refused(several, keys, status, message):
    assert message in str(several.admin.refused(status, "POST", "jobs/", job(**keys)))


def test_a_name_picks_its_cluster_and_the_queue_settles_a_tie(several):
    several.queues({"name": "default"}, {"name": "second", "cluster": "two"})
    for keys, expected in [
        ({"nodes": "beta"}, "two"),
        ({"nodes": "twin, beta"}, "two"),
        ({"nodes": "twin", "queue": "second"}, "two"),
        ({"nodes": "twin", "queue": "second", "cluster": "one"}, "one"),
        ({"nodes": "alpha", "queue": "second"}, "one"),
    ]:
        assert several.admin.job(several.admin.submit(job(**keys)))["cluster"] == expected


def test_a_sweep_and_a_rerun_keep_the_nodes_and_new_ones_may_change_the_cluster(several):
    made = several.admin.ok("POST", "jobs/", job("true", nodes="beta", sweep={"grid": {"A": [1, 2]}}))
    for one in made:
        several.reach(one["id"], "succeeded")
        assert nodes_of(several.admin.job(one["id"])) == ["beta"]
    for changes, expected in [
        ({}, "two/beta"),
        ({"nodes": "twin"}, "two/twin"),
        ({"nodes": "alpha"}, "one/alpha"),
    ]:
        new = several.admin.ok("POST", f"jobs/{made[0]['id']}/rerun/?fresh=true", changes)
        several.reach(new["id"], "succeeded")
        assert f"{new['cluster']}/{nodes_of(several.admin.job(new['id']))[0]}" == expected


def test_a_wait_and_a_preview_name_the_drained_node(pool):
    pool.admin.ok("POST", "nodes/n-1/drain/", {"reason": "New fan"})
    summary = "It asks for the node n-1, which is drained (New fan)."
    assert pool.admin.ok("POST", "jobs/preview/", job(nodes="n-1"))["waiting"]["summary"] == summary
    job_id = pool.admin.submit(job(nodes="n-1"))
    pool.settle()
    assert pool.admin.job(job_id)["waiting"]["summary"] == summary
    pool.admin.ok("POST", "nodes/n-1/resume/")
    pool.reach(job_id, "running")


def test_after_a_failed_start_it_backs_off_and_tries_its_node_again(clock, pool, monkeypatch):
    def hang(*_):
        raise Unreachable("stuck")

    with monkeypatch.context() as patch:
        patch.setattr(type(pool.submitter), "start", hang)
        job_id = pool.run(job(nodes="n-1"), "starting")["id"]
        Attempt.objects.update(deadline=clock.now())
        pool.reach(job_id, "queued")
    summary = pool.admin.job(job_id)["waiting"]["summary"]
    assert summary.endswith("It asks for the node n-1, where it has failed to start.")
    clock.advance(600)
    pool.reach(job_id, "running")
    assert nodes_of(pool.admin.job(job_id)) == ["n-1"]
