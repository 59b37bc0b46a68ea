"""Jobs on a real YARN."""

import json
import os
import signal
import socket
import time
from contextlib import suppress

import psutil
import pytest
from playwright.sync_api import expect

from tests.dashboard.browser import follow_link
from tests.frameworks.real_frameworks import example, printed
from tests.support.documents import until
from tests.support.server_process import Server
from tests.support.wait import eventually
from tests.yarn.hadoop import NODES, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.yarn, pytest.mark.timeout(400)]

SMALL = {"cpu": 1, "memory": "256Mi"}


def job(command, replicas=1, role={}, **keys):  # noqa: B006
    worker = {"replicas": replicas, "resources": SMALL} | role
    return {"name": "on-yarn", "command": command, "roles": {"worker": worker}} | keys


def states(described):
    return {task["name"]: task["state"] for task in described["tasks"]}


def until_clean(pool, hadoop):
    pool.until(lambda: not hadoop.live() and not pool.submitter.observe())
    assert pool.used() == {}
    hadoop.wait_until_empty()


def test_setup_finds_its_owners_cache_and_nobody_elses(on_yarn, tmp_path):
    pool = on_yarn(outputs=str(tmp_path))
    ada, bob = pool.user("ada"), pool.user("bob")
    document = job("true", setup="echo + >>$XDG_CACHE_HOME/count; wc -l <$XDG_CACHE_HOME/count; exit 4")
    for user, count in ((ada, 1), (bob, 1), (ada, 2)):
        pool.reach(job_id := user.submit(document), "failed")
        assert user.job(job_id)["reason"] == f"setup exited with code 4: {count}"


def test_tasks_run_only_on_the_node_that_the_job_names(on_yarn, hadoop):
    """Left alone, YARN spreads so many containers over both nodes."""
    pool = on_yarn()
    for node in NODES:
        job_id = pool.admin.submit(job("echo $NM_HOST", 4, nodes=node))
        pool.reach(job_id, "succeeded")
        done = pool.admin.job(job_id)
        assert [task["node"] for task in done["tasks"] if task["role"] == "worker"] == [node] * 4
        assert {pool.admin.log(job_id, f"task=worker-{index}") for index in range(4)} == {f"{node}\n"}
        assert len(done["attempts"]) == 1
        until_clean(pool, hadoop)
    pool.reach(failing := pool.admin.submit(job("exit 3", nodes=NODES[0])), "failed")
    assert pool.admin.job(failing)["exit_code"] == 3
    until_clean(pool, hadoop)


def test_mxnet_finds_the_mean_and_its_page_shows_states_and_logs(hadoop, tmp_path, page):
    document = example("mxnet")
    document["roles"]["worker"]["resources"] = {"gpu": 2}
    with Server(tmp_path, hadoop.cluster()).start() as server:
        eventually(lambda: server.request("GET", "nodes/").json()["results"])
        job_id = server.request("POST", "jobs/", json=document).json()["id"]
        follow_link(page, server.link)
        page.goto(f"{server.url}/jobs/{job_id}/?task=worker-1")
        done = server.reach(job_id, "succeeded")
        assert {task.node for task in done.tasks if task.role == "worker"} == set(NODES)
        assert printed(server.client.log(job_id, task="worker-0").text)["result"] == pytest.approx(1.5)
        expect(page.get_by_text('{"result": 1.')).to_be_visible()
        for task, state in {"worker-0": "succeeded", "worker-1": "succeeded", "yarn-am-0": "stopped"}.items():
            expect(page.get_by_role("row").filter(has_text=task).first).to_contain_text(
                state, ignore_case=True
            )
        if shot := os.environ.get("SCREENSHOT"):
            page.screenshot(path=shot, full_page=True)
        wait_for(lambda: not hadoop.live())
        server.assert_healthy()


def test_a_restart_of_muster_neither_kills_nor_doubles(hadoop, tmp_path):
    """It is killed while YARN starts the gang, and again while the tasks run."""
    before, ran, gate = len(hadoop.applications()), tmp_path / "ran", tmp_path / "gate"
    document = job(
        f"echo $MUSTER_INDEX >> {ran}; echo before; {until(gate)}; echo after; echo end >> {ran}", 2
    )
    with Server(tmp_path, hadoop.cluster()).start() as server:
        eventually(lambda: server.request("GET", "nodes/").json()["results"])
        job_id = server.request("POST", "jobs/", json=document).json()["id"]
        wait_for(hadoop.live)
        server.stop(signal.SIGKILL)
        server.start().reach(job_id, "running")
        server.stop(signal.SIGKILL)
        gate.touch()
        eventually(lambda: ran.read_text().count("end") == 2)
        done = server.start().reach(job_id, "succeeded")
        assert (len(done.attempts), server.client.log(job_id, task="worker-1").text) == (1, "before\nafter\n")
        assert sorted(ran.read_text().split()) == ["0", "1", "end", "end"]
        assert len(hadoop.applications()) == before + 1


def test_each_role_gets_its_own_container_and_the_usual_environment(on_yarn, hadoop, tmp_path):
    (smi := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho '73, 2048, 81920, [N/A], 55'\n")
    smi.chmod(0o755)
    (outputs := tmp_path / "outputs").mkdir()
    # These NodeManagers are told of the image, and start a plain process all the same.
    of_cluster = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "NVIDIA_VISIBLE_DEVICES": "GPU-yarns"}
    pool = on_yarn(outputs=str(outputs), container_env=of_cluster, docker=True)
    pool.queues({"name": "default", "yarn_queue": "root.research"})
    pool.admin.ok("PUT", "secrets/KEY/", {"value": "hunter2-hunter2"})
    pool.admin.ok("PUT", "secrets/NVIDIA_VISIBLE_DEVICES/", {"value": "0,1,2,3,4,5,6,7"})
    awkward = 'it\'s "$HOME" ${USER} `id` \\ {{PWD}} <CPS> é\n;'
    script = f"env -0 > $MUSTER_OUTPUT/$MUSTER_ROLE; echo $KEY; {until(tmp_path / 'gate')}"
    roles = {
        "master": {"resources": {"cpu": 0.5, "memory": "300Mi"}, "ports": ["board"]},
        "worker": {"resources": {"cpu": 2, "memory": "1Gi", "gpu": 1}},
    }
    env = {"ODD": awkward, "YARN_CONTAINER_RUNTIME_DOCKER_RUN_PRIVILEGED_CONTAINER": "true"}
    keys = {"framework": "pytorch", "image": "lab/train:1", "secrets": ["KEY", "NVIDIA_VISIBLE_DEVICES"]}
    accepted = pool.admin.ok("POST", "jobs/", job(script, env=env, **keys) | {"roles": roles})
    assert "The variable NVIDIA_VISIBLE_DEVICES is ignored" in str(accepted["notes"])
    assert "roles.master.resources.memory counts as 512 MiB of memory: YARN" in str(accepted["notes"])
    running = pool.reach(accepted["id"], "running")
    [application] = hadoop.live()
    assert (application["queue"], application["user"]) == ("root.research", "muster")
    assert (application["allocatedMB"], application["allocatedVCores"]) == (2560, 4)
    assert pool.used() == {"cpu": 4, "memory": 2560 * 2**20, "gpu": 1}

    def in_yarn():
        nodes = hadoop.get("nodes")["nodes"]["node"]
        return {node["nodeHostName"]: node["usedMemoryMB"] * 2**20 for node in nodes}

    nodes = pool.admin.get("nodes/")["results"]
    assert {node["name"]: node["used"]["memory"] for node in nodes} == in_yarn()
    pool.sample()
    busy = [
        device
        for node in pool.admin.get("nodes/")["results"]
        for device in node["devices"]
        if device["reading"]
    ]
    assert [(device["job"], device["reading"]["utilization"]) for device in busy] == [(running["id"], 73)]
    service = hadoop.http.get(
        f"{hadoop.urls[hadoop.active()]}/app/v1/services/{application['name']}?user.name=muster"
    )
    assert "hunter2" not in service.text

    (tmp_path / "gate").touch()
    done = pool.reach(running["id"], "succeeded")
    master, worker = (
        dict(pair.split("=", 1) for pair in next(outputs.glob(f"*/{role}")).read_text().split("\0")[:-1])
        for role in roles
    )
    assert (master["ODD"], master["KEY"], master["CUDA_VISIBLE_DEVICES"]) == (awkward, "hunter2-hunter2", "")
    assert worker["NVIDIA_VISIBLE_DEVICES"] == "GPU-yarns"
    # A host name of YARN's own making could be longer than it allows.
    assert {name: value for name, value in worker.items() if name.startswith("YARN_CONTAINER_RUNTIME")} == {
        "YARN_CONTAINER_RUNTIME_TYPE": "docker",
        "YARN_CONTAINER_RUNTIME_DOCKER_IMAGE": "lab/train:1",
        "YARN_CONTAINER_RUNTIME_DOCKER_CONTAINER_NETWORK": "host",
    }
    assert (worker["RANK"], worker["WORLD_SIZE"], "CUDA_VISIBLE_DEVICES" in worker) == ("1", "2", False)
    assert worker["MASTER_ADDR"] == master["MASTER_ADDR"] == done["tasks"][0]["node"] == master["NM_HOST"]
    assert json.loads(worker["MUSTER_HOSTS"])["master"] == [f"{master['NM_HOST']}:{master['MASTER_PORT']}"]
    assert int(master["MUSTER_PORT_BOARD"]) == running["tasks"][0]["ports"]["board"]["number"]
    assert "hunter2" not in pool.admin.log(done["id"])
    assert {file["path"] for file in pool.admin.get(f"jobs/{done['id']}/outputs/")["results"]} == set(roles)
    until_clean(pool, hadoop)


def test_a_failing_worker_fails_the_job_and_ends_its_peers(on_yarn, hadoop):
    pool = on_yarn()
    script = "[ $MUSTER_INDEX = 0 ] && exec sleep 600; echo 'ValueError: no such shard'; exit 3"
    done = pool.run(job(script, 2, {"restart": "on_failure", "max_restarts": 1}), "failed")
    assert (done["reason"], done["exit_code"]) == (
        "worker-1 exited with code 3: ValueError: no such shard",
        3,
    )
    assert states(done) == {"worker-0": "stopped", "worker-1": "failed", "yarn-am-0": "stopped"}
    assert pool.admin.log(done["id"], "task=worker-1").count("no such shard") == 2
    until_clean(pool, hadoop)


def test_cancel_gives_tasks_their_grace_and_leaves_nothing(on_yarn, hadoop):
    pool = on_yarn()
    program = "trap 'sleep 0.2; echo saved; exit' TERM; echo up; sleep 600 & wait"
    script = f'(trap "" TERM; setsid sleep 600 &); sh -c "{program}" | tee log; echo went on'
    job_id = pool.admin.submit(job(script, grace=3))
    pool.until(lambda: "up" in pool.admin.log(job_id))
    pool.admin.cancel(job_id)
    assert set(states(pool.reach(job_id, "cancelled")).values()) == {"stopped"}
    assert not [process for process in hadoop.containers() if process.name() == "sleep"]
    assert pool.admin.log(job_id) == "up\nsaved\n"
    until_clean(pool, hadoop)


def test_an_unknown_queue_fails_the_job_and_a_stopped_one_requeues_it(on_yarn, hadoop):
    pool = on_yarn()
    pool.queues({"name": "default", "yarn_queue": "nowhere"}, {"name": "b", "yarn_queue": "closed"})
    before = hadoop.zookeeper_connections()
    for _ in range(3):
        assert "unknown queue: nowhere" in pool.run(job("true"), "failed")["reason"]
    wait_for(lambda: hadoop.zookeeper_connections() <= before + 1)
    waits = pool.admin.submit(job("true", queue="b"))
    pool.until(lambda: len(pool.admin.job(waits)["attempts"]) > 1)
    assert "Queue root.closed is STOPPED" in pool.admin.job(waits)["attempts"][0]["reason"]
    pool.admin.cancel(waits)
    until_clean(pool, hadoop)


def test_jobs_wait_for_a_full_queue_at_the_cost_of_one_connection_to_zookeeper(on_yarn, hadoop):
    pool, before = on_yarn(), hadoop.zookeeper_connections()
    pool.queues({"name": "default", "yarn_queue": "single"})
    jobs = [pool.admin.submit(job("true")) for _ in range(3)]
    ended = [pool.reach(job_id, "succeeded") for job_id in jobs]
    refused = [attempt["reason"] for each in ended for attempt in each["attempts"][:-1]]
    assert len(refused) >= 2
    assert all("Queue root.single already has 1 applications" in reason for reason in refused)
    until_clean(pool, hadoop)
    wait_for(lambda: hadoop.zookeeper_connections() <= before + 1)


def test_an_ended_job_leaves_no_files_and_no_connection_to_zookeeper(on_yarn, hadoop):
    pool, before = on_yarn(), hadoop.zookeeper_connections()
    folders = "/user/muster/.yarn/services", f"{hadoop.folder}/tmp/.yarn/services"
    running = pool.reach(pool.admin.submit(job("sleep 600")), "running")
    [service] = (application["name"] for application in hadoop.live())
    assert all(service in hadoop.names_in_hdfs(folder) for folder in folders)
    pool.admin.cancel(running["id"])
    until_clean(pool, hadoop)
    assert not any(service in hadoop.names_in_hdfs(folder) for folder in folders)
    wait_for(lambda: hadoop.zookeeper_connections() <= before)


def test_an_incomplete_gang_runs_nothing_and_is_requeued(on_yarn, hadoop, tmp_path, clock):
    """YARN's queue holds the application master and only some of the tasks."""
    pool = on_yarn(start_timeout="1h")
    pool.queues({"name": "default", "yarn_queue": "tiny"})
    job_id = pool.admin.submit(job(f"touch {tmp_path}/ran", 6))

    def some_wait_for_the_rest():
        return any(
            report.admitted for tasks in pool.submitter.observe().values() for report in tasks.values()
        )

    pool.until(some_wait_for_the_rest)
    clock.advance("61m")
    pool.until(lambda: pool.admin.state(job_id) == "queued")
    reasons = " ".join(event["message"] for event in pool.admin.events(job_id))
    assert "had not started after 1h, so the gang was taken back" in reasons
    pool.admin.cancel(job_id)
    until_clean(pool, hadoop)
    assert not (tmp_path / "ran").exists()


def test_a_container_without_python_is_named(on_yarn, hadoop):
    pool = on_yarn(python="python2.1")
    assert "python2.1: not found" in pool.run(job("true"), "failed")["reason"]
    until_clean(pool, hadoop)


def test_what_yarn_does_to_a_running_job_is_told_truly(on_yarn, hadoop):
    pool = on_yarn()
    hog = "import time; kept = b'x' * 2**29; time.sleep(600)"
    # In a session of its own, a task is beyond YARN's reach.
    documents = job(["python3", "-c", hog]), job("setsid sleep 601 & wait"), job("sleep 602")
    greedy, killed, stopped = map(pool.admin.submit, documents)
    struck = {seconds: pool.admin.submit(job(f"setsid sleep {seconds} & wait")) for seconds in ("603", "604")}
    for job_id in (killed, stopped, *struck.values()):
        pool.reach(job_id, "running")

    def application_of(job_id):
        return next(
            application
            for application in hadoop.live()
            if application["id"] in pool.admin.log(job_id, "task=yarn-am-0")
        )

    def sleeper(seconds):
        def running():
            # Other jobs' processes end meanwhile.
            with suppress(psutil.NoSuchProcess):
                return [process for process in hadoop.containers() if process.cmdline() == ["sleep", seconds]]

        return wait_for(running)[0]

    sleeper("601")
    hadoop.kill_application(application_of(killed))
    url = f"{hadoop.urls[hadoop.active()]}/app/v1/services/{application_of(stopped)['name']}"
    hadoop.http.put(url, params={"user.name": "muster"}, json={"state": "STOPPED"}).raise_for_status()
    for which, seconds in enumerate(struck):
        wrapper_and_guard = [
            process for process in sleeper(seconds).parents() if "muster.pyz" in process.cmdline()
        ]
        wrapper_and_guard[which].kill()

    assert "more memory than it asked for (exit code 137)" in pool.reach(greedy, "failed")["reason"]
    assert "stopped in YARN" in pool.reach(killed, "cancelled")["reason"]
    assert "stopped in YARN" in pool.reach(stopped, "cancelled")["reason"]
    assert any(application["state"] == "FINISHED" for application in hadoop.applications())
    pool.until(
        lambda: all("worker-0 was lost" in str(pool.admin.events(job_id)) for job_id in struck.values())
    )
    for job_id in struck.values():
        pool.admin.cancel(job_id)
    until_clean(pool, hadoop)


def test_a_job_ends_at_its_true_time_once_the_node_has_forgotten_its_application(on_yarn, hadoop):
    pool = on_yarn()
    running = pool.reach(pool.admin.submit(job("sleep 600")), "running")
    [application], [task, _] = hadoop.live(), running["tasks"]
    [node] = (node for node in hadoop.get("nodes")["nodes"]["node"] if node["nodeHostName"] == task["node"])
    url = f"http://{node['nodeHTTPAddress']}/ws/v1/node"
    container = hadoop.http.get(f"{url}/apps/{application['id']}").json()["app"]["containerids"][0]
    hadoop.kill_application(application)
    wait_for(lambda: hadoop.http.get(f"{url}/apps/{application['id']}").status_code == 404)
    forgotten_at = time.time()
    assert hadoop.http.get(f"{url}/containers/{container}/logs").is_server_error
    [key] = pool.submitter.observe()
    report = wait_for(lambda: (report := pool.submitter.observe()[key]["worker-0"]).gone and report)
    assert report.exit.at < forgotten_at
    assert "stopped in YARN" in pool.reach(running["id"], "cancelled")["reason"]
    until_clean(pool, hadoop)


def test_a_job_outlives_a_failover_and_a_time_without_any_resource_manager(on_yarn, hadoop, tmp_path):
    pool = on_yarn()
    job_id = pool.admin.submit(job(f"{until(tmp_path / 'gate')}; echo done", 2))
    pool.reach(job_id, "running")
    first = hadoop.active()
    try:
        hadoop.kill(first)
        pool.until(lambda: pool.admin.get("clusters/")["results"][0]["state"] == "down")
        assert "No ResourceManager is active" in pool.admin.request("GET", "health/").text
        pool.until(lambda: pool.admin.get("clusters/")["results"][0]["state"] == "up")
        assert (hadoop.active() != first, pool.admin.state(job_id)) == (True, "running")
        (tmp_path / "gate").touch()
        assert len(pool.reach(job_id, "succeeded")["attempts"]) == 1
        assert pool.admin.log(job_id) == "done\n"
        until_clean(pool, hadoop)
    finally:
        hadoop.start_manager(first)
        hadoop.wait_for_nodes()


def test_a_standby_leads_to_the_active_one(on_yarn, hadoop):
    [standby] = (url for name, url in hadoop.urls.items() if name != hadoop.active())
    with socket.create_server(("127.0.0.1", 0)) as unused:
        closed = f"http://127.0.0.1:{unused.getsockname()[1]}"
    pool = on_yarn(url=[closed, standby], gpu_model="A100")
    nodes = pool.until(lambda: pool.admin.get("nodes/")["results"])
    assert {node["name"]: node["capacity"] for node in nodes} == {
        name: {"cpu": 8, "memory": 8 * 2**30, "gpu": 2} for name in NODES
    }
    too_large = job("true", role={"resources": {"memory": "5Gi"}})
    assert "YARN gives one container at most 4 GiB" in pool.admin.refused(422, "POST", "jobs/", too_large)
    no_room_for_the_master = job("true", 4, {"resources": {"memory": "4Gi"}})
    assert "17 GiB" in pool.admin.refused(422, "POST", "jobs/", no_room_for_the_master)


def test_an_upload_runs_and_a_long_log_arrives_whole(hadoop, tmp_path):
    (code := tmp_path / "code").mkdir()
    (code / "count.sh").write_text("seq 400000\n")
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    server = Server(tmp_path, hadoop.cluster(server_url=f"http://127.0.0.1:{port}"))
    server.port = port
    with server.start():
        eventually(lambda: server.request("GET", "nodes/").json()["results"])
        ran = server.cli("run", "--", "sh", "count.sh", cwd=code, timeout=300)
        assert ran.stdout.split() == [str(number) for number in range(1, 400_001)]
