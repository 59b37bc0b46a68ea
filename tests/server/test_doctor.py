"""What `muster doctor` reports for each fault."""

import json
import os
import signal
import sqlite3
from contextlib import closing

import pynvml
import pytest

from control.maintenance.doctor import diagnose_clusters
from muster.submitters.local import doctor_checks
from muster.submitters.simulated import SimulatedSubmitter
from tests.stories.workstation import REPOSITORY, Machine
from tests.support.documents import cluster, job
from tests.support.fake_nvml import failing_with
from tests.support.production import Production, free_port
from tests.support.server_process import MUSTER, Server
from tests.support.services import lacking
from tests.yarn.test_faults import manager, node  # noqa: F401

LOCAL = {"name": "lab", "submitter": "local"}


def troubles(findings):
    """What is not ok, as one line for each name."""
    lines = {}
    for finding in (finding if isinstance(finding, dict) else vars(finding) for finding in findings):
        assert bool(finding["fix"]) == (finding["status"] != "ok"), finding
        if finding["fix"]:
            lines[finding["name"]] = lines.get(finding["name"], "") + "{status}: {detail} {fix} ".format(
                **finding
            )
    return lines


def of_cluster(entry, with_database=False):
    return troubles(diagnose_clusters({"clusters": [entry]}, with_database=with_database))


def doctor(server, *arguments, status, **options):
    cli_output = json.loads(server.cli("doctor", "--json", *arguments, status=status, **options).stdout)
    assert cli_output["ok"] == (status == 0)
    return troubles(cli_output["checks"])


def everything_in(folder):
    return {
        path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in folder.rglob("*")
    }


def test_gpus_that_are_missing_or_left_out_are_named(cards, monkeypatch, tmp_path):
    assert "gpus:lab" not in of_cluster(LOCAL)
    assert "warning: GPUs that are declared: 8. NVML finds 4." in of_cluster(cluster("local"))["gpus:lab"]
    cards[1].mig = True
    assert (
        "fault: GPU 1 is left out: it is in MIG mode, and has no instance." in of_cluster(LOCAL)["gpus:lab"]
    )
    monkeypatch.setattr(pynvml, "nvmlInit", failing_with(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND))
    monkeypatch.setattr(doctor_checks, "PCI_DEVICES", tmp_path)
    assert "has no NVIDIA GPU" in of_cluster(LOCAL)["gpus:lab"]
    for slot, kind in (("gpu", "0x030200"), ("its sound", "0x040300")):
        (tmp_path / slot).mkdir()
        (tmp_path / slot / "vendor").write_text("0x10de\n")
        (tmp_path / slot / "class").write_text(f"{kind}\n")
    assert "bus: 1. NVML finds none. Install NVIDIA's driver" in of_cluster(LOCAL)["gpus:lab"]


def test_a_plugin_that_is_absent_or_raises_and_a_queue_without_its_cluster_are_faults(pool, monkeypatch):
    pool.queues({"name": "default", "cluster": "lab"})
    found = of_cluster({"name": "new", "submitter": "kubernets"}, with_database=True)
    assert "Did you mean 'kubernetes'?" in found["submitter:new"]
    assert "root.default sends its jobs to the cluster lab, which is not listed" in found["queues"]
    monkeypatch.setattr(SimulatedSubmitter, "diagnose", lambda *_: 1 / 0)
    assert "fault: Its checks failed: ZeroDivisionError" in of_cluster(cluster("simulated"))["submitter:lab"]


def test_what_yarn_lacks_is_named(manager):  # noqa: F811
    away = f"127.0.0.1:{free_port()}"
    manager.replies["/ws/v1/cluster/nodes"] = {"nodes": {"node": [node("a") | {"nodeHTTPAddress": away}]}}
    manager.replies["/conf"] = {"properties": [{"key": "fs.defaultFS", "value": "viewfs://all"}]}
    found = of_cluster(manager.cluster | {"partition": "gpus"})
    assert "viewfs://all, is not HDFS" in found["service files:h"]
    assert "remove old muster-* folders in /user/muster/.yarn/services" in found["service files:h"]
    assert "yarn.webapp.api-service.enable" in found["services:h"]
    assert f"fault: {away} does not answer" in found["node managers:h"]
    assert "fault: No node of the cluster's partition" in found["gpus:h"]
    assert {method for method, _ in manager.asked} == {"GET"}
    assert (
        "No ResourceManager" in of_cluster(manager.cluster | {"url": f"http://{away}"})["resource manager:h"]
    )


@pytest.mark.slow
def test_before_the_first_start_it_names_bad_settings_and_makes_nothing(tmp_path):
    with Server(tmp_path, cluster("simulated", start_timeot=5)) as server:
        (queues := tmp_path / "queues.yaml").write_text("queues: [{name: a, max: {gpu: many}}]")
        env = {"MUSTER_KEEP_LOG": "9d", "MUSTER_QUEUES": str(queues)}
        found = doctor(server, *server.arguments, status=1, env=env)
        assert "Did you mean MUSTER_KEEP_LOGS?" in found["settings"]
        assert "Did you mean 'start_timeout'?" in found["clusters"]
        assert "queues[0].max.gpu" in found["queue file"]
        cli_output = server.cli("doctor", *server.arguments, status=1, env={"MUSTER_KEEP_LOGS": "30"}).stdout
        assert cli_output.startswith("FAULT   settings: MUSTER_KEEP_LOGS: '30' is not a time")
        assert not server.data.exists()


@pytest.mark.slow
def test_a_server_that_runs_and_one_that_is_down_and_harmed(tmp_path):
    with Server(tmp_path, cluster("simulated")) as server:
        client, data = server.start().client, ("--data", server.data)
        client.store_secret("KEY", "a secret value")
        client.wait(client.submit(job("echo hi")).id)
        server.reach(client.submit(job()).id, "running")
        assert doctor(server, *data, status=0, env={"MUSTER_PUBLIC_URL": server.url}) == {}

        server.stop()
        next((server.data / "logs").rglob("*.log")).unlink()
        server.data.chmod(0o755)
        (server.data / "secret-key").write_text("another")
        (server.data / "secret-key").chmod(0o644)
        before, found = everything_in(server.data), doctor(server, *data, status=1)
        assert everything_in(server.data) == before
        assert found.keys() == {"data folder", "secret key", "logs", "server"}
        assert f"chmod 600 {server.data}/secret-key" in found["data folder"]
        assert "fault: It is not running. Unfinished jobs that wait for it: 1." in found["server"]

        with closing(sqlite3.connect(server.data / "muster.sqlite3")) as database, database:
            database.execute("INSERT INTO django_migrations VALUES (999, 'jobs', '0999_later', '2099-01-01')")
        assert "fault: The database was written by a later" in doctor(server, *data, status=1)["migrations"]


@pytest.mark.slow
def test_production_before_init_at_work_and_without_its_services(tmp_path):
    with Production(tmp_path, cluster("simulated")) as server:
        found = doctor(server, status=1)
        assert (found.keys(), server.data.exists()) == ({"migrations", "web"}, False)
        assert "Run `muster init`" in found["migrations"]
        assert doctor(server.start(), status=0) == {}
        server.stop(signal.SIGKILL)
        away = {
            "REDIS_URL": f"redis://:hunter2@127.0.0.1:{free_port()}",
            "MUSTER_DATA": str(tmp_path / "other"),
        }
        assert doctor(server, status=1, env=away).keys() >= {"redis", "logs", "web"}
        away["DATABASE_URL"] = f"postgresql://muster:hunter2@127.0.0.1:{free_port()}/muster"
        found = doctor(server, status=1, env=away)
        assert (found.keys(), "hunter2" in str(found)) == ({"database", "redis", "web"}, False)


@pytest.mark.slow
def test_the_sudo_rule_is_tried_for_each_account_and_its_fix_works(needs):
    needs("sudo", "Install sudo.")
    if os.getuid():
        lacking("Only root can make Unix accounts, even in a namespace.")
    with Machine() as machine:
        machine.as_root("groupadd muster-users")
        rule = (REPOSITORY / "deploy/workstation/sudoers").read_text()
        machine.as_root("cat >/etc/sudoers.d/muster", rule.replace("/opt/muster/bin", str(MUSTER.parent)))
        machine.add_account("ada", "muster-users")
        machine.add_account("bob")
        server = machine.add_account("muster")
        (file := server.folder / "clusters.yaml").write_text(
            json.dumps({"clusters": [LOCAL | {"run_as": "owner"}]})
        )
        server.arguments += ["--clusters", file]
        with server:
            server.start()
            for name in ("ada", "bob"):
                server.client.create_user(name, unix=name)
            found = doctor(server, "--data", server.data, status=1)["sudo:lab"]
            assert ("account bob" in found, "account ada" in found) == (True, False)
            machine.as_root(found.split("`")[1])
            assert "sudo:lab" not in doctor(server, "--data", server.data, status=0)
