"""Faults that the real test cluster cannot produce, against a mock ResourceManager."""

import json
import socket
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from control.maintenance.configuration import configure_clusters
from muster.specs.errors import Refusal
from muster.submitters.protocol import Refused, TurnedAway
from muster.submitters.yarn.applications import SERVICES, refusal_in
from muster.submitters.yarn.rest_client import Rest
from muster.submitters.yarn.service_files import ServiceFiles
from tests.support.documents import job


def resource(memory, vcores, gpus):
    amounts = {"memory-mb": memory, "vcores": vcores, "yarn.io/gpu": gpus}
    rows = [{"name": name, "value": value} for name, value in amounts.items()]
    return {"resourceInformations": {"resourceInformation": rows}}


def node(name, state="RUNNING", used=(0, 0, 0)):
    amounts = {"totalResource": resource(8192, 8, 2), "usedResource": resource(*used)}
    return {"nodeHostName": name, "state": state, "rack": "/r1"} | amounts


@pytest.fixture
def manager():
    """`replies` holds, by route, a JSON body or (status, body, headers)."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            server.asked.append((self.command, route := self.path.partition("?")[0]))
            reply = server.replies.get("*") or server.replies.get(route, (404, {}, {}))
            status, body, headers = reply if isinstance(reply, tuple) else (200, reply, {})
            self.send_response(status)
            for name, value in ({"Content-Type": "application/json"} | headers).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        do_POST = do_DELETE = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked = []
        server.replies = {
            "/ws/v1/cluster/apps": {"apps": None},
            "/ws/v1/cluster/nodes": {"nodes": {"node": [node("a"), node("b")]}},
        }
        server.cluster = {"name": "h", "submitter": "yarn", "url": f"http://127.0.0.1:{server.server_port}"}
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def health_of_the_cluster(pool):
    checks = pool.admin.request("GET", "health/").json()["checks"]
    return next(check["detail"] for check in checks if check["name"] == "cluster:h")


def test_kerberos_is_named(make_pool, manager):
    manager.replies["*"] = (401, {}, {"WWW-Authenticate": "Negotiate"})
    assert "demands Kerberos. Muster supports only simple" in health_of_the_cluster(
        make_pool(manager.cluster)
    )


def test_another_service_at_the_url_is_named(make_pool, manager):
    manager.replies["*"] = (200, "<html>", {"Content-Type": "text/html"})
    assert "did not answer as a ResourceManager" in health_of_the_cluster(make_pool(manager.cluster))


def test_a_job_waits_for_an_unreachable_resource_manager(make_pool, manager):
    pool = make_pool(manager.cluster)
    with socket.create_server(("127.0.0.1", 0)) as unused:
        closed = f"http://127.0.0.1:{unused.getsockname()[1]}"
    pool.start(manager.cluster | {"url": closed})
    job_id = pool.admin.submit(job())
    pool.settle()
    assert pool.admin.job(job_id)["waiting"]["blockers"][0]["kind"] == "cluster_down"
    assert f"No ResourceManager is active and within reach. {closed}" in health_of_the_cluster(pool)


def test_a_cluster_without_services_says_how_to_turn_them_on(make_pool, manager):
    assert "yarn.webapp.api-service.enable" in make_pool(manager.cluster).run(job(), "failed")["reason"]


def test_a_submit_whose_answer_was_lost_is_not_sent_again(make_pool, manager, clock):
    manager.replies[SERVICES] = (504, {}, {})
    pool = make_pool(manager.cluster)
    pool.admin.submit(job())
    for _ in range(3):
        pool.settle()
        clock.advance("10s")
    assert manager.asked.count(("POST", SERVICES)) == 1


def test_files_are_removed_by_the_name_node_that_is_active(manager):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        closed = f"127.0.0.1:{unused.getsockname()[1]}"
    configuration = {
        "fs.defaultFS": "hdfs://Main",
        "hadoop.tmp.dir": "/tmp/hadoop-yarn",
        "yarn.service.base.path": "hdfs://Main/apps",
        "dfs.namenode.http-address.Main.a": closed,
        "dfs.namenode.http-address.Main.b": f"127.0.0.1:{manager.server_port}",
    }
    manager.replies["*"] = {"boolean": True}
    with closing(Rest([manager.cluster["url"]], "muster")) as rest:
        ServiceFiles(rest, configuration).remove("muster-1", "ada")
    assert manager.asked == [
        ("DELETE", "/webhdfs/v1/apps/services/muster-1"),
        ("DELETE", "/webhdfs/v1/tmp/hadoop-yarn/.yarn/services/muster-1"),
    ]


def test_an_attempt_is_forgotten_even_if_its_files_cannot_be_removed(make_pool, manager, caplog):
    manager.replies["/conf"] = {"properties": [{"key": "fs.defaultFS", "value": "viewfs://all"}]}
    manager.replies[SERVICES] = (202, {}, {})
    pool = make_pool(manager.cluster)
    pool.admin.submit(job())
    pool.until(lambda: ("POST", SERVICES) in manager.asked)
    [key] = pool.submitter.observe()
    pool.submitter.forget(key)
    assert not pool.submitter.observe()
    assert "are not removed. The cluster's file system, viewfs://all, is not HDFS." in caplog.text


def test_others_containers_and_nodes_that_are_away_are_not_given_out(make_pool, manager):
    nodes = [node("a", used=(1024, 1, 1)), node("b", "LOST"), node("c", "DECOMMISSIONED")]
    manager.replies["/ws/v1/cluster/nodes"] = {"nodes": {"node": nodes}}
    pool = make_pool(manager.cluster)
    a, b = pool.admin.get("nodes/")["results"]
    assert sorted(device["state"] for device in a["devices"]) == ["external", "free"]
    assert (a["external"], b["state"]) == ({"cpu": 1, "memory": 2**30}, "down")
    assert pool.admin.ok("POST", "jobs/preview/", job(gpu=2))["verdict"] == "waits"


@pytest.mark.parametrize(
    ("document", "field"),
    [
        (job(gpu=0.5), "roles.worker.resources.gpu"),
        (job(role={"pod_template": {"spec": {"hostIPC": True}}}), "roles.worker.pod_template"),
        (job(within="rack"), "within"),
        (job(image="a;$(id)"), "image"),
        (job() | {"roles": {"yarn-am": {}}}, "roles.yarn-am"),
    ],
)
def test_what_yarn_cannot_do_is_refused_at_submit(make_pool, manager, document, field):
    assert make_pool(manager.cluster).admin.refused(422, "POST", "jobs/", document).startswith(f"{field}: ")


def test_running_as_the_owner_needs_an_account(make_pool, manager):
    ada = make_pool(manager.cluster | {"run_as_owner": True}).user("ada")
    assert "you have none" in ada.refused(422, "POST", "jobs/", job())


def test_only_site_admins_choose_the_yarn_queue(pool):
    ada = pool.user("ada")
    pool.queues({"name": "team", "admins": ["ada"], "queues": [{"name": "a"}]})
    assert "Only a site admin" in ada.refused(403, "PATCH", "queues/team.a/", {"yarn_queue": "root.others"})


@pytest.mark.parametrize(
    "keys", [{"url": "rm:8088"}, {"am_memory": "512Mi"}, {"python": "a b"}, {"dcgm_exporters": ["http://a"]}]
)
def test_a_bad_key_of_the_cluster_is_named(pool, manager, keys):
    with pytest.raises(Refusal, match=next(iter(keys))):
        configure_clusters({"clusters": [manager.cluster | keys]})


@pytest.mark.parametrize(
    ("diagnostics", "kind"),
    [
        ("Queue root.a already has 10 applications, cannot accept submission", TurnedAway),
        ("java.io.IOException: No space left on device", TurnedAway),
        ("org.apache.hadoop.security.AccessControlException: Permission denied: user=muster", Refused),
    ],
)
def test_only_a_refusal_that_would_repeat_fails_the_job(diagnostics, kind):
    assert type(refusal := refusal_in(diagnostics)) is kind
    assert "Exception" not in str(refusal)
