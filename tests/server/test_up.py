"""`muster up` as a real process, with its own Celery worker, beat and observer."""

import signal
import socket
import sqlite3
import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest

from tests.documents import job, until
from tests.process import Server
from tests.submitters.support import is_running
from tests.waiting import eventually


def first_line(server, job_id):
    return eventually(lambda: server.client.log(job_id).text).strip()


def test_the_first_start_needs_nothing_and_keeps_its_secrets_private(tmp_path):
    with Server(
        tmp_path, env={"CELERY_BROKER_URL": "redis://127.0.0.1:1", "SERVER_SECRET": "s3cret"}
    ) as server:
        server.start()
        assert [queue.path for queue in server.client.queues()] == ["root.default"]
        assert [node.name for node in server.client.nodes()] == [socket.gethostname()]
        for name in ("admin-token", "secret-key", "muster.sqlite3"):
            assert stat.S_IMODE((server.data / name).stat().st_mode) == 0o600
        listening = [
            c.laddr.ip for c in psutil.Process(server.process.pid).net_connections() if c.status == "LISTEN"
        ]
        assert listening == ["127.0.0.1"]

        environment = "".join(server.client.follow(server.client.submit(job("env", memory="8Mi")).id))
        assert "MUSTER_ROLE=worker" in environment
        assert "s3cret" not in environment
        server.assert_healthy()


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM], ids=["Ctrl-C", "SIGTERM"])
def test_it_stops_cleanly_and_leaves_jobs_running(server, how):
    task = psutil.Process(int(first_line(server, server.client.submit(job("echo $$; exec sleep 1000")).id)))
    helpers = psutil.Process(server.process.pid).children(recursive=True)

    assert server.stop(how) == 0

    assert server.output.endswith("Jobs left running, which the next start takes over: 1.\n")
    assert "Traceback" not in server.output
    assert is_running(task)
    assert not any(map(is_running, helpers))


def test_after_sigkill_it_adopts_what_runs_and_keeps_the_order(server, tmp_path):
    client, ends_in_outage, ends_later = server.client, tmp_path / "outage", tmp_path / "later"
    client.edit_queue("default", {"max": {"gpu": 4}})
    succeeded = client.wait(client.submit(job("true", gpu=1)).id)
    failed = client.wait(client.submit(job("exit 2", gpu=1)).id)
    running = client.submit(job(f"echo $$; {until(ends_later)}; echo end", gpu=3)).id
    exiting = client.submit(job(f"echo $$; {until(ends_in_outage)}; echo OSError: late; exit 7", gpu=1)).id
    waiting = [client.submit(job("true", gpu=gpus)).id for gpus in (4, 3)]
    survivor, leaver = (psutil.Process(int(first_line(server, one))) for one in (running, exiting))
    token = server.token

    server.stop(signal.SIGKILL)
    ends_in_outage.touch()
    eventually(lambda: not is_running(leaver))
    server.start()

    assert server.token == token
    assert (client.job(succeeded.id), client.job(failed.id)) == (succeeded, failed)
    exited = server.reach(exiting, "failed")
    assert (exited.exit_code, exited.reason) == (7, "worker-0 exited with code 7: OSError: late")
    assert [client.job(one).state for one in (running, *waiting)] == ["running", "queued", "queued"]
    assert client.queues()[0].used["gpu"] == 3
    assert is_running(survivor)

    ends_later.touch()
    first, second = (client.wait(one) for one in waiting)
    assert first.finished_at <= second.started_at
    assert len(client.job(running).attempts) == 1
    assert "".join(client.follow(running)) == f"{survivor.pid}\nend\n"
    server.assert_healthy()


def test_submits_at_the_same_instant_never_share_a_gpu_or_double_a_job(server, tmp_path):
    # A task fails if its node's GPU is already claimed, so the tasks themselves are the judge.
    claim = f"{tmp_path}/gpu-$CUDA_VISIBLE_DEVICES"
    document = job(f"mkdir {claim} && sleep 0.05 && rmdir {claim}", replicas=8, gpu=1)
    with ThreadPoolExecutor(8) as threads:
        ids = set(
            threads.map(lambda n: server.client.submit(document, idempotency_key=f"k{n % 4}").id, range(8))
        )
    assert [server.client.wait(job_id).state for job_id in ids] == ["succeeded"] * 4
    server.assert_healthy()


def test_a_data_folder_or_a_port_in_use_is_refused(shared_server, tmp_path):
    server = shared_server
    said = server.cli("up", "--data", server.data, "--port", 0, status=1).stderr
    assert f"is in use by another Muster (process {server.process.pid})" in said
    said = server.cli("up", "--data", tmp_path, "--port", server.port, status=1).stderr
    assert f"port {server.port}: Address already in use" in said


@pytest.mark.parametrize("chunked", [False, True])
def test_a_huge_body_is_refused_by_its_limit(shared_server, chunked):
    body = b"#" * 20_000_000
    response = shared_server.request("POST", "jobs/", content=iter([body]) if chunked else body)
    assert response.status_code == 413
    assert "MUSTER_LIMIT_DOCUMENT_SIZE" in response.json()["detail"]


@pytest.mark.parametrize(
    ("arguments", "env", "said"),
    [
        (["--clusters", "missing.yaml"], {}, "missing.yaml: No such file"),
        (
            ["--clusters", "bad.yaml"],
            {},
            "In bad.yaml:\nError: clusters[0].nodez: Unknown key. Did you mean 'nodes'?",
        ),
        (["--data", "bad.yaml"], {}, "bad.yaml: File exists"),
        ([], {"MUSTER_LIMIT_QUEUES": "many"}, "MUSTER_LIMIT_QUEUES: 'many' is not a whole number"),
        ([], {"MUSTER_PUBLIC_URL": "muster.example"}, "MUSTER_PUBLIC_URL: 'muster.example' is not"),
    ],
)
def test_a_bad_setting_is_named(tmp_path, arguments, env, said):
    (tmp_path / "bad.yaml").write_text("clusters: [{name: a, submitter: local, nodez: []}]")
    with Server(tmp_path) as server:
        assert said in server.cli("up", "--port", 0, "--data", "data", *arguments, env=env, status=1).stderr


def test_data_from_a_later_version_is_left_alone(server):
    server.stop()
    with closing(sqlite3.connect(server.data / "muster.sqlite3")) as database, database:
        database.execute(
            "INSERT INTO django_migrations (app, name, applied) VALUES ('jobs', '9999_x', '2030-01-01')"
        )
    assert "written by a later Muster" in server.cli("up", "--port", 0, *server.arguments, status=1).stderr
