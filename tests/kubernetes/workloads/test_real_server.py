"""`muster up`, the chart's admission rules and real kubelets together."""

import signal
import time

import pytest

from muster.submitters.kubernetes import names
from muster.submitters.kubernetes.client.api import path_of
from muster.submitters.kubernetes.workloads.cache import POLICY_SECONDS
from tests.kubernetes.chart_admission import manage, refusal
from tests.kubernetes.lab_cluster import path_to
from tests.kubernetes.workloads.team import Team, batch_job, manifest, service
from tests.support.documents import job
from tests.support.server_process import Server
from tests.support.wait import eventually

pytestmark = [pytest.mark.slow, pytest.mark.kubernetes, pytest.mark.timeout(300)]

SAVES = "trap 'echo saved; exit 0' TERM; echo working; sleep 1000 & wait"


def test_workloads_wait_run_and_are_preempted_though_muster_is_killed_at_each_step(
    lab, real_cluster, tmp_path
):
    manage(lab, (team := Team(lab)).namespace)
    vouched_from = time.time() + POLICY_SECONDS + 1
    with Server(tmp_path, real_cluster(managed_namespaces=[team.namespace])) as server:

        def kill_once(condition):
            eventually(condition, lambda: server.output)
            server.stop(signal.SIGKILL)
            server.start()

        def job_named(name, state=None):
            return next((one for one in client.jobs(state=state) if one.name == name), None)

        client = server.start().client
        queues = [
            {"name": "default", "namespaces": [team.namespace]},
            {"name": "owed", "guaranteed": {"gpu": 8}},
        ]
        server.request("PUT", "queue-tree/", json={"queues": queues}).raise_for_status()
        team.create(service("StatefulSet", "shards", 2, gated=False, command="echo shard; sleep 1000"))
        shards = eventually(lambda: job_named("shards", "running"), lambda: server.output)
        # The job runs from its first pod on, and a StatefulSet makes the next only once that is ready.
        eventually(lambda: len(team.running("shards")) == 2, lambda: server.output)

        disguise = {"metadata": {"labels": {names.OWNER: "x"}}}
        for path in (path_to(team.pods()[0]), f"{path_to(team.pods()[0])}/status"):
            assert "muster/owner marks" in refusal(lab.api.call, "PATCH", path, disguise)

        server.stop(signal.SIGKILL)
        made = team.create(
            batch_job("train", pods=2, gpu=6, gated=False, command=SAVES, terminationGracePeriodSeconds=20)
        )
        team.create(service("Deployment", "serve", 1, gated=False))
        team.create(service("Deployment", "no-device", 1, gpu=0, gated=False))
        eventually(lambda: team.running("no-device") and team.gated("serve"))
        assert (team.is_suspended(made), len(team.running("shards"))) == (True, 2)
        server.start()
        kill_once(lambda: job_named("train"))
        kill_once(lambda: not team.is_suspended(made))
        kill_once(lambda: team.nodes("train"))
        train = eventually(lambda: job_named("train", "running"), lambda: server.output)
        eventually(lambda: client.log(train.id, task="worker-1").text == "working\n")
        assert (len(client.job(train.id).attempts), len(team.running("train"))) == (1, 2)
        eventually(lambda: client.log(shards.id, task="worker-1").text == "shard\n")

        owed = client.submit(job("true", gpu=6, queue="owed", cpu="300m", memory="64Mi"))
        server.reach(owed.id, "succeeded")
        eventually(lambda: len(client.job(train.id).attempts) == 2 and job_named("train", "running"))
        assert client.log(train.id, attempt=1).text == "working\nsaved\n"
        assert f"It is the Job {team.namespace}/train." in server.cli("show", train.id).stdout
        assert "delete statefulsets.apps shards" in server.cli("cancel", shards.id, status=1).stderr

        eventually(lambda: time.time() > vouched_from)
        failing = batch_job("", gated=False, command="echo oops; exit 3")["spec"]
        spec = {"schedule": "0 0 1 1 *", "jobTemplate": {"spec": failing}}
        nightly = team.create(manifest("batch/v1", "CronJob", "nightly", spec))
        owner = {key: nightly[key] for key in ("apiVersion", "kind")} | {"controller": True}
        run = manifest("batch/v1", "Job", "nightly-1", failing)
        run["metadata"]["ownerReferences"] = [
            owner | {key: nightly["metadata"][key] for key in ("name", "uid")}
        ]
        lab.api.call("POST", path_of("jobs", team.namespace, api_version="batch/v1"), run)
        failed = eventually(lambda: job_named("nightly-1", "failed"), lambda: server.output)
        assert (failed.exit_code, failed.owner, client.log(failed.id).text) == (3, "admin", "oops\n")
        assert sorted(one.name for one in client.jobs() if one.workload) == [
            "nightly-1",
            "serve",
            "shards",
            "train",
        ]
        server.assert_healthy()
