"""What goes wrong between Muster and the real API server."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from clusters.models import Node
from control.backends.submitters import close_submitters
from control.execution import orphans
from control.execution.launch import render_launch
from control.maintenance import health
from control.maintenance.invariants import violations
from jobs.models import Attempt
from muster.submitters.contract import Harness
from muster.submitters.kubernetes import names
from muster.submitters.kubernetes.client.api import Api, Rejected, path_of
from muster.submitters.protocol import Unreachable
from tests.kubernetes.lab_cluster import GPU, path_to
from tests.submitters.support import connector
from tests.support.documents import job
from tests.support.wait import PATIENCE, eventually

pytestmark = [pytest.mark.slow, pytest.mark.kubernetes]

SHORT_OF = (
    "The node was low on resource: {0}. Threshold quantity: 100Mi, available: 5Mi. "
    "Container main was using 12Gi, request is {1}, has larger consumption of {0}. "
)


@pytest.fixture
def kube(nodes, on_nodes):
    nodes.add("a")
    return on_nodes()


@pytest.fixture
def relayed(nodes, lab, relay, on_nodes):
    nodes.add("a")
    return on_nodes(kubeconfig=lab.kubeconfig_for(lab.namespace, relay.url))


@pytest.fixture
def calls(monkeypatch, lab):
    """Records Muster's API calls. A test may put a function in `calls.before` to run ahead of each."""

    class Calls(list):
        before = None

    made, real_open = Calls(), Api.open

    def noted(api, method, path, body, query, read_timeout):
        if api is not lab.api:
            made.append((method, path, query))
            if made.before:
                made.before(method, path, body, query)
        return real_open(api, method, path, body, query, read_timeout)

    monkeypatch.setattr(Api, "open", noted)
    return made


def launch_of(pool, job_id):
    attempt = Attempt.objects.filter(job=job_id).last()
    return render_launch(attempt, list(attempt.tasks.all()), pool.submitter)


def outcomes(pool, job_id):
    return [attempt["outcome"] for attempt in pool.admin.job(job_id)["attempts"]]


def test_case_2_a_gang_that_loses_a_node_is_requeued_whole_and_keeps_its_age(nodes, lab, on_nodes):
    first, *_ = (nodes.add(name, room={GPU: "1"}) for name in "abcd")
    pool = on_nodes(node_timeout=1)
    gang = pool.run(job(gpu=1, replicas=4), "running")["id"]
    newer = pool.admin.submit(job(gpu=1))
    nodes.add("e", room={GPU: "1"}, taints=[{"key": "new", "effect": "NoSchedule"}])
    pool.settle()
    nodes.silence(first)
    while pool.admin.state(gang) == "running":
        pool.observe()
    nodes.change(f"{lab.namespace}-e", {"spec": {"taints": None}})
    eventually(lambda: pool.observe() or not pool.admin.get("nodes/")["results"][4]["taints"])
    eventually(lambda: pool.drive() or pool.observe() or pool.admin.state(gang) == "queued")
    assert pool.used() == {}
    again = pool.reach(gang, "running")
    assert f"its node {first} has been silent for 1s" in again["attempts"][0]["reason"]
    assert (outcomes(pool, gang), pool.admin.job(newer)["attempts"]) == (["node_lost", None], [])

    nodes.revive(first)
    assert pool.reach(newer, "running")["tasks"][0]["node"] == first


def test_case_4_clean_up_is_retried_after_a_cancel_with_three_of_four_admitted(nodes, lab, on_nodes, calls):
    stalled, *_ = (nodes.add(name, room={GPU: "1"}) for name in "abcd")
    pool = on_nodes()
    pool.queues({"name": "default", "user_max": {"gpu": 4}})
    nodes.alive.discard(stalled)
    job_id = pool.admin.submit(job(gpu=1, replicas=4))
    pool.until(lambda: sum("podIP" in pod["status"] for pod in lab.pods()) == 3)
    pool.until(lambda: "is still mounting volumes or pulling images" in pool.admin.job(job_id)["reason"])
    assert not any(names.RELEASED in pod["metadata"]["annotations"] for pod in lab.pods())

    def fail_once(method, *_):
        if method == "DELETE":
            calls.before = None
            raise Unreachable("The first clean-up call fails.")

    calls.before = fail_once
    pool.admin.cancel(job_id)
    pool.until(lambda: calls.before is None)
    assert (pool.admin.state(job_id), pool.used()["gpu"]) == ("stopping", 4)
    pool.until(lambda: all("deletionTimestamp" in pod["metadata"] for pod in lab.pods()))
    nodes.alive.add(stalled)
    pool.reach(job_id, "cancelled")
    assert pool.used() == {}
    assert {node["used"]["gpu"] for node in pool.admin.get("nodes/")["results"]} == {0}
    pool.until(lambda: not lab.pods())
    assert len(pool.run(job(gpu=1, replicas=4), "running")["attempts"]) == 1


def test_case_14_pods_that_come_after_a_cancel_never_run_and_are_removed(kube, lab, calls):
    job_id = kube.admin.submit(job(gpu=2, replicas=2))
    kube.schedule()
    launch, frozen, thaw = launch_of(kube, job_id), threading.Event(), threading.Event()

    def freeze_before_the_second_pod(method, path, body, query):
        if method == "POST" and body["metadata"]["name"].endswith("worker-1"):
            frozen.set()
            assert thaw.wait(PATIENCE)
            # And it dies before it can look for a stop.
            calls.before = die

    def die(method, path, *_):
        if "leases" in path and threading.current_thread() is not threading.main_thread():
            raise Unreachable("It was killed.")

    calls.before = freeze_before_the_second_pod
    with ThreadPoolExecutor() as threads:
        launching = threads.submit(kube.submitter.start, launch, {})
        assert frozen.wait(PATIENCE)
        assert kube.admin.cancel(job_id)["state"] == "stopping"
        kube.reach(job_id, "cancelled")
        kube.until(lambda: not lab.pods())
        thaw.set()
        assert isinstance(launching.exception(), Unreachable)
    [late] = eventually(lambda: [pod for pod in lab.pods() if "podIP" in pod["status"]])
    kube.submitter.tend(launch.gang.key)
    assert names.RELEASED not in lab.find(path_to(late))["metadata"]["annotations"]
    kube.observe()
    assert violations() == [
        f"The cluster kube has tasks under {launch.gang.key}, which belong to no open attempt."
    ]
    eventually(lambda: orphans.clear(kube.observers[0].cluster.pk) or not lab.pods())


def test_case_16_a_silent_watch_is_given_up_for_a_fresh_list(nodes, lab, relay, on_nodes, monkeypatch, calls):
    monkeypatch.setattr("muster.submitters.kubernetes.client.informer.WATCH_SECONDS", 2)
    nodes.add("a")
    pool = on_nodes(kubeconfig=lab.kubeconfig_for(lab.namespace, relay.url))
    job_id = pool.run(job(), "running")["id"]
    relay.silence_open_connections()
    # Of those that went silent, only the watches are in use.
    pool.submitter._api._forget_credentials()
    calls.clear()
    nodes.end(lab.pod_of(job_id), 3)
    assert pool.reach(job_id, "failed")["exit_code"] == 3
    assert any(
        method == "GET"
        and query.get("labelSelector") == f"{names.OWNER}={pool.submitter.owner}"
        and "watch" not in query
        for method, _, query in calls
    )


def test_case_16_an_expired_resume_point_is_put_right_and_replays_revive_nothing(kube, nodes, lab, calls):
    job_id = kube.run(job(), "running")["id"]
    informer, as_it_ran = kube.submitter._own_pods, lab.pod_of(job_id)

    def resume_from_long_ago(method, path, body, query):
        if query.get("watch") and query["labelSelector"].startswith(f"{names.OWNER}="):
            calls.before, query["resourceVersion"] = None, 1
            nodes.end(as_it_ran)

    calls.before = resume_from_long_ago
    informer._interrupt()
    eventually(lambda: kube.observe() or kube.admin.state(job_id) == "succeeded")
    informer._apply("MODIFIED", as_it_ran)
    kube.observe()
    assert (kube.admin.state(job_id), kube.used(), violations()) == ("succeeded", {}, [])


def test_a_launch_that_the_watch_has_not_shown_yet_is_no_lost_task(relayed, relay, lab):
    job_id = relayed.admin.submit(job(replicas=2))
    relayed.schedule()
    relay.silence_open_connections()
    relayed.submitter._api._forget_credentials()
    relayed.drive()
    # As if another process had launched it.
    relayed.submitter._changed_here.clear()
    assert len(relayed.reach(job_id, "running")["attempts"]) == 1


def test_case_17_a_launch_that_comes_twice_and_again_after_a_cancel(kube, lab):
    job_id = kube.admin.submit(job(gpu=1, replicas=3))
    kube.schedule()
    launch = launch_of(kube, job_id)
    with ThreadPoolExecutor() as threads:
        list(threads.map(kube.submitter.start, [launch] * 2, [{}] * 2))
    kube.reach(job_id, "running")
    assert (len(lab.pods()), kube.used()["gpu"]) == (3, 3)
    kube.admin.cancel(job_id)
    kube.until(lambda: not lab.pods())
    kube.submitter.start(launch, {})
    assert (lab.pods(), kube.admin.state(job_id), kube.used()) == ([], "cancelled", {})


def test_jobs_keep_their_state_while_the_api_server_is_out_of_reach(relayed, relay, nodes, lab):
    ending, lasting = (relayed.run(job(), "running")["id"] for _ in range(2))
    relay.cut()
    relayed.until(lambda: relayed.admin.get("clusters/")["results"][0]["state"] == "down")
    nodes.end(lab.pod_of(ending))
    new = relayed.admin.ok("POST", "jobs/", job(cpu=2))
    relayed.settle()
    assert new["notes"] == ["The cluster kube did not answer, so it has not checked the job's pods."]
    assert relayed.states(ending, lasting, new["id"]) == ["running", "running", "queued"]
    assert health.outages() == [
        "The cluster kube cannot be watched: its back end is not answering. "
        "Its jobs keep their last known state."
    ]
    check = health.cluster_check(relayed.observers[0].cluster)
    assert f"The API server at {relay.url} does not answer" in check.detail

    relay.mend()
    relayed.reach(new["id"], "running")
    assert [outcomes(relayed, job_id) for job_id in (ending, lasting)] == [["succeeded"], [None]]


def test_an_idle_observer_only_watches(kube, calls):
    for _ in range(3):
        kube.run(job(replicas=2), "running")
    kube.admin.submit(job(gpu=4, cpu=32))
    kube.settle()
    calls.clear()
    for _ in range(20):
        kube.step()
        kube.sample()
    assert [call for call in calls if not call[2].get("watch")] == []


def test_only_this_installations_orphans_are_removed(kube, nodes, lab, tmp_path):
    settings = lab.cluster(node_selector=nodes.selector)
    same, other = (
        Harness(connect, PATIENCE)
        for connect in (
            lambda: kube.submitter,
            connector("kubernetes", tmp_path, **settings | {"name": "second"}),
        )
    )
    stray, other_key = same.start("sleep 1000").gang.key, other.start("sleep 1000").gang.key
    lab.foreign_pod(f"{lab.namespace}-a", name="bystander")
    same.until_started(stray)
    kube.observe()
    eventually(lambda: orphans.clear(kube.observers[0].cluster.pk) or len(lab.pods()) == 2)
    assert {pod["metadata"]["name"] for pod in lab.pods()} == {"bystander", f"muster-{other_key}-w-0"}
    other.close()


def set_quota(lab, gpus):
    lab.create(
        lab.path("resourcequotas"),
        {"metadata": {"name": "team"}, "spec": {"hard": {f"requests.{GPU}": str(gpus)}}},
    )
    eventually(lambda: lab.find(lab.path("resourcequotas", "team"))["status"].get("used"))


def test_a_full_resource_quota_requeues_and_one_too_small_refuses(kube, lab):
    set_quota(lab, 2)
    assert "exceeded quota: team" in kube.admin.refused(422, "POST", "jobs/", job(gpu=3))
    assert kube.run(job(gpu=1, replicas=3), "failed")["reason"] == (
        f"The cluster refused to start it: The ResourceQuota team of the namespace {lab.namespace} allows "
        f"requests.{GPU}=2, and the job needs 3 times requests.{GPU}=1."
    )
    kube.until(lambda: not lab.pods())
    first = kube.run(job(gpu=2), "running")["id"]
    second = kube.admin.submit(job(gpu=1))
    kube.until(lambda: "start_timeout" in outcomes(kube, second))
    assert kube.admin.job(second)["attempts"][0]["reason"].endswith(f"=2, and requests.{GPU}=2 is in use.")
    kube.admin.cancel(first)
    kube.reach(second, "running")


def test_an_admission_refusal_is_given_in_its_own_words(kube, lab):
    late = kube.admin.submit(job(cpu=3))
    limits = {"limits": [{"type": "Container", "max": {"cpu": "2"}}]}
    lab.create(lab.path("limitranges"), {"metadata": {"name": "small"}, "spec": limits})
    assert "maximum cpu usage per Container is 2" in kube.admin.refused(422, "POST", "jobs/", job(cpu=4))
    assert "maximum cpu usage per Container is 2" in kube.reach(late, "failed")["reason"]


def test_many_launches_at_once_under_a_resource_quota_all_start(kube, lab):
    lab.create(lab.path("resourcequotas"), {"metadata": {"name": "pods"}, "spec": {"hard": {"pods": "100"}}})
    eventually(lambda: lab.find(lab.path("resourcequotas", "pods"))["status"].get("used"))
    assert len(kube.run(job(replicas=40, cpu="10m", memory="16Mi"), "running")["attempts"]) == 1


def test_a_conflict_is_worth_another_try_and_a_taken_name_is_not(lab):
    stale = lab.create(lab.path("configmaps"), {"metadata": {"name": "c"}})
    lab.api.call("PATCH", lab.path("configmaps", "c"), {"data": {"a": "b"}})
    assert lab.api.call_unless(409, "POST", lab.path("configmaps"), {"metadata": {"name": "c"}}) is None
    with pytest.raises(Unreachable, match="has been modified"):
        lab.api.call_unless(409, "PUT", lab.path("configmaps", "c"), stale)


def test_a_node_that_leaves_the_selector_keeps_its_tasks_and_takes_no_more(nodes, on_nodes):
    name = nodes.add("a")
    pool = on_nodes(node_timeout=1)
    job_id = pool.run(job(gpu=1), "running")["id"]
    nodes.change(name, {"metadata": {"labels": dict.fromkeys(nodes.selector)}})
    pool.until(lambda: [node["state"] for node in pool.admin.get("nodes/")["results"]] == ["draining"])
    assert (Node.objects.get().silent_since, outcomes(pool, job_id)) == (None, [None])
    pool.admin.cancel(job_id)
    pool.until(lambda: not pool.admin.get("nodes/")["results"])


def test_a_process_that_looked_once_stops_following_and_can_look_again(kube, monkeypatch):
    key = Attempt.objects.get(job=kube.run(job(), "running")["id"]).key
    with monkeypatch.context() as later:
        later.setattr("muster.submitters.kubernetes.client.informer.IDLE_SECONDS", 0)
        kube.submitter._own_pods._interrupt()
        eventually(lambda: not kube.submitter._own_pods.is_running)
    assert list(kube.submitter.observe()) == [key]


def test_a_job_can_be_cancelled_without_the_right_to_leases(kube, lab):
    job_id = kube.run(job(), "running")["id"]
    lab.withdraw("leases")
    eventually(lambda: lacks_leases(kube.submitter))
    kube.admin.cancel(job_id)
    kube.reach(job_id, "cancelled")


def lacks_leases(submitter):
    try:
        submitter._tombstones.has("any")
    except Rejected:
        return True
    return False


def test_missing_permissions_are_named_and_lose_no_job(kube, lab):
    job_id = kube.admin.submit(job())
    restore = lab.withdraw("pods")
    kube.until(lambda: "start_timeout" in outcomes(kube, job_id))
    assert kube.admin.job(job_id)["attempts"][0]["reason"].endswith(
        f"has no permission to create pods in the namespace {lab.namespace}."
    )
    restore()
    kube.reach(job_id, "running")


@pytest.mark.parametrize(
    ("kubeconfig", "words"),
    [
        (
            lambda lab: lab.kubeconfig_for("default"),
            ":default, has no permission to list pods across the cluster.",
        ),
        (lambda lab: "/absent", "The kubeconfig /absent cannot be used: [Errno 2] No such file"),
        (lambda lab: __file__, "cannot be used: it is not a valid kubeconfig."),
    ],
    ids=["no rights", "no file", "no kubeconfig"],
)
def test_a_cluster_that_cannot_be_used_says_why(make_pool, lab, kubeconfig, words):
    pool = make_pool(lab.cluster(kubeconfig=kubeconfig(lab)))
    assert words in health.cluster_check(pool.observers[0].cluster).detail


def test_a_spoilt_pod_and_an_absurd_one_hide_no_other(kube, nodes, lab):
    spoilt = lab.pod_of(kube.run(job(), "running")["id"])
    lab.api.call("PATCH", path_to(spoilt), {"metadata": {"annotations": {names.PLACEMENT: "[not a seat"}}})
    lab.foreign_pod(nodes.add("b"), gpu=10**12, cpu=10**12)
    close_submitters()
    assert kube.run(job(gpu=1), "running")["tasks"][0]["node"].endswith("-a")
    kube.until(lambda: not lab.find(path_to(spoilt)))


def test_in_a_pod_muster_uses_its_service_account(make_pool, nodes, lab, monkeypatch, tmp_path):
    nodes.add("a")
    admin = lab.api._connected().configuration
    path = path_of("serviceaccounts", lab.namespace, f"{lab.namespace}/token")
    (tmp_path / "token").write_text(lab.api.call("POST", path, {"spec": {}})["status"]["token"])
    monkeypatch.setattr("kubernetes.config.incluster_config.SERVICE_TOKEN_FILENAME", str(tmp_path / "token"))
    monkeypatch.setattr("kubernetes.config.incluster_config.SERVICE_CERT_FILENAME", admin.ssl_ca_cert)
    host, _, port = admin.host.removeprefix("https://").partition(":")
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", host)
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", port or "443")
    make_pool(lab.cluster(kubeconfig=None, node_selector=nodes.selector)).run(job(), "running")


@pytest.mark.parametrize(
    ("status", "code", "outcome", "words"),
    [
        (
            {"reason": "Evicted", "message": "The node was low on resource: memory."},
            137,
            "node_lost",
            "its node evicted it: The node was low",
        ),
        (
            {
                "reason": "Evicted",
                "message": "Pod ephemeral local storage usage exceeds the total limit of containers 1Gi.",
            },
            137,
            "failed",
            "using more disk than its pod allows",
        ),
        (
            {"reason": "Evicted", "message": SHORT_OF.format("memory", "1Gi")},
            137,
            "failed",
            "using more memory than it asked for, on a node that ran short",
        ),
        (
            {"reason": "Evicted", "message": SHORT_OF.format("ephemeral-storage", "0")},
            137,
            "node_lost",
            "its node evicted it",
        ),
        (
            {
                "conditions": [
                    {
                        "type": "DisruptionTarget",
                        "status": "True",
                        "reason": "TerminationByKubelet",
                        "message": "Imminent node shutdown",
                    }
                ]
            },
            0,
            "node_lost",
            "its node ended it: Imminent node shutdown",
        ),
    ],
    ids=["node pressure", "own disk", "own memory", "a full disk", "shutdown"],
)
def test_what_a_kubelet_ends_is_told_from_the_tasks_own_exit(kube, nodes, lab, status, code, outcome, words):
    job_id = kube.run(job(), "running")["id"]
    nodes.end(lab.pod_of(job_id), code, **status)
    kube.until(lambda: outcomes(kube, job_id)[0])
    assert outcomes(kube, job_id)[0] == outcome
    assert words in kube.admin.job(job_id)["attempts"][0]["reason"]


def test_a_node_that_cannot_start_containers_fails_no_job(kube, nodes, lab):
    job_id = kube.run(job(), "running")["id"]
    hook = (
        "error running prestart hook #0: nvidia-container-cli: libnvidia-ml.so.1: no such file or directory"
    )
    nodes.end(lab.pod_of(job_id), 128, {"reason": "StartError", "message": hook})
    kube.until(lambda: outcomes(kube, job_id)[0])
    first = kube.admin.job(job_id)["attempts"][0]
    assert first["outcome"] == "start_timeout"
    assert first["reason"].endswith(f"its node could not start it: {hook}.")
