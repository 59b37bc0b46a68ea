"""What Muster reads from a real controller: jobs, nodes, outside use, and the sizes that Slurm allocates."""

import os
import pwd
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from math import inf

import pytest

from muster.specs.job import JobSpec
from muster.specs.quantities import MIB
from muster.submitters.protocol import Unreachable
from muster.submitters.slurm import controller as module
from muster.submitters.slurm.controller import Controller
from muster.submitters.slurm.nodes import gres_option, node_reports
from muster.submitters.slurm.settings import SlurmSettings
from muster.submitters.slurm.sizes import task_sizes
from tests.slurm_pool.cluster import settings
from tests.slurm_pool.reconfigure import partition_with, reconfigured
from tests.support.wait import eventually

SLEEP = "--wrap=sleep 1000"


def connect(**keys):
    return Controller(SlurmSettings.parse(settings(**keys)))


def reports(controller=None):
    found = node_reports(controller or connect(), lambda job: job.comment == "ours")
    return {report.name: report for report in found}


def marked(report):
    return sorted((device.model, device.external_user) for device in report.devices if device.external_user)


def all_run(slurm):
    eventually(lambda: {state for (state,) in slurm.queue("%T", "--all")} == {"RUNNING"}, slurm.queue)


@contextmanager
def as_the_server():
    """Only the real uid changes. That is the one that Muster goes by."""
    os.setresuid(pwd.getpwnam("muster").pw_uid, 0, 0)
    try:
        yield
    finally:
        os.setresuid(0, 0, 0)


def test_jobs_come_with_their_text_as_it_is_and_ended_ones_too(slurm):
    text = "a|b,c\n77|0|root|RUNNING|None|ours|\n %j é "
    held = str(slurm.submit("--hold", f"--comment={text}", f"--job-name={text}", SLEEP, account="ada"))
    ended = str(slurm.submit("--hold", SLEEP, account="bob"))
    slurm.output("scancel", ended)
    before, jobs = time.time(), connect().jobs()
    job = jobs.by_id[held]
    assert (job.user, job.uid) == ("ada", pwd.getpwnam("ada").pw_uid)
    assert (job.state, job.reason, job.comment) == ("PENDING", "JobHeldUser", text)
    assert (jobs.by_id[ended].state, jobs.by_id[ended].comment) == ("CANCELLED", "")
    assert job.restarts == 0
    assert "77" not in jobs.by_id
    assert before <= jobs.asked_at <= time.time()


def test_only_other_jobs_are_external_on_each_node_and_model_that_they_hold(slurm):
    forged = "x\n     Nodes=node[1-3] CPU_IDs=0-15 Mem=30000 GRES=gpu:a100:4\n   MinCPUsNode=1"
    forged += "\n\nJobId=1 JobName=y"
    slurm.output("scontrol", "create", "PartitionName=hidden", "Nodes=node[1-3]", "Hidden=YES")
    try:
        slurm.submit("-wnode1", "-c4", "--mem=1000", "--gres=gpu:1", "--comment=ours", SLEEP, account="ada")
        pair = ("-wnode[1-2]", "-N2", "-c3", "--mem=100", "--gres=gpu:2", "-phidden")
        slurm.submit(*pair, f"--job-name={forged}", f"--comment={forged}", SLEEP, account="bob")
        slurm.submit("-wnode3", "-c1", "--mem=50", "--gres=gpu:3", SLEEP, account="ada")
        all_run(slurm)
        slurm.submit("--hold", "-wnode2", "--gres=gpu:1", SLEEP, account="ada")
        found = reports()
        for name in ("node1", "node2"):
            assert found[name].external == {"cpu": 3000, "memory": 100 * MIB}
            assert marked(found[name]) == [("a100", "bob")] * 2
        assert found["node3"].external == {"cpu": 1000, "memory": 50 * MIB}
        used = slurm.output("sinfo", "-h", "-nnode3", "-OGresUsed:100")
        models = [model for model, _ in marked(found["node3"])]
        assert len(models) == 3
        assert all(f"gpu:{model}:{models.count(model)}(" in used for model in ("a100", "t4"))
    finally:
        slurm.run("scancel", "--partition=hidden")
        slurm.reset()
        slurm.output("scontrol", "delete", "PartitionName=hidden")
    assert not any(report.external or marked(report) for report in reports().values())


def test_drained_down_and_reserved_nodes_and_a_closed_partition(slurm):
    slurm.output("scontrol", "update", "NodeName=node1", "State=DRAIN", "Reason=new fan, State=IDLE [soon]")
    booking = ("ReservationName=r", "Nodes=node3", "StartTime=now", "Duration=10", "Users=ada")
    slurm.output("scontrol", "create", "reservation", *booking)
    try:
        eventually(lambda: reports()["node3"].cordoned)
        # A node whose slurmd registers comes back by itself.
        with slurm.stopped("node2"):
            slurm.output("scontrol", "update", "NodeName=node2", "State=DOWN", "Reason=no power")
            found = reports().values()
        assert [(one.up, one.cordoned, one.note.replace("+NOT_RESPONDING", "")) for one in found] == [
            (True, True, "In Slurm it is DRAIN: new fan, State=IDLE [soon]"),
            (False, False, "In Slurm it is DOWN: no power"),
            (True, True, "In Slurm it is RESERVED"),
        ]
    finally:
        slurm.output("scontrol", "delete", "ReservationName=r")
    with partition_with(slurm, "State=DOWN", "State=UP"):
        assert reports()["node3"].cordoned
    assert not reports()["node3"].cordoned


def test_the_partitions_time_limit_and_a_partition_that_does_not_exist(slurm):
    assert connect().max_time() is None
    with partition_with(slurm, "MaxTime=2-03:04:00", "MaxTime=UNLIMITED"):
        assert connect().max_time() == ((2 * 24 + 3) * 60 + 4) * 60
    with pytest.raises(Unreachable, match="Partition gpu not found"):
        connect(partition="gpu").nodes()


def test_a_list_of_no_age_is_not_one_that_was_asked_for_earlier(slurm, monkeypatch):
    asked, may_answer, run = threading.Event(), threading.Event(), Controller._run

    def slowly(*arguments, **env):
        answer = run(*arguments, **env)
        asked.set()
        may_answer.wait()
        return answer

    monkeypatch.setattr(Controller, "_run", slowly)
    controller = connect()
    threading.Thread(target=controller.jobs).start()
    asked.wait()
    job_id = slurm.submit("--hold", "--wrap=true")
    threading.Timer(0.2, may_answer.set).start()
    assert str(job_id) in controller.jobs(max_age=0).by_id


def test_many_callers_cost_one_question_a_second(slurm):
    controller, before, began = connect(), slurm.rpcs(), time.monotonic()
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda _: reports(controller), range(2000)))
    most = 1 + time.monotonic() - began
    asked = {kind: count - before.get(kind, 0) for kind, count in slurm.rpcs().items()}
    assert 1 <= asked["REQUEST_JOB_INFO"] <= most
    assert 1 <= asked["REQUEST_NODE_INFO"] <= most


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "words"), [("stopped", "Unable to contact"), ("frozen", "timed out")])
def test_a_silent_controller_gives_no_list(slurm, monkeypatch, fault, words):
    monkeypatch.setattr(module, "FRESH_SECONDS", 0)
    controller = connect()
    controller.jobs(), controller.nodes()
    with getattr(slurm, fault)(), ThreadPoolExecutor() as threads:
        questions = lambda: controller.jobs(0), lambda: controller.nodes(0), connect().nodes
        for asking in [threads.submit(question) for question in questions]:
            with pytest.raises(Unreachable, match=words):
                asking.result()
        monkeypatch.setattr(module, "SETTINGS_SECONDS", 0)
        assert len(controller.nodes(max_age=600)) == len(controller.nodes(max_age=inf)) == 3
        assert controller.max_time() is None
    eventually(lambda: slurm.run("squeue").returncode == 0)
    assert controller.jobs()


@pytest.mark.slow
def test_jobs_that_become_hidden_are_not_taken_for_ended(slurm, monkeypatch):
    run = module.run_to_end
    monkeypatch.setattr(
        module, "run_to_end", lambda argv, *rest: run([*slurm.wrapper("muster"), *argv], *rest)
    )
    controller = connect()
    with as_the_server():
        controller.jobs()
    with reconfigured(slurm, "PrivateData=jobs"):
        slurm.submit("--hold", SLEEP, account="ada")
        assert slurm.output("squeue", "--noheader", account="muster") == ""
        with as_the_server(), pytest.raises(Unreachable, match="hides other accounts' jobs from muster"):
            controller.jobs(0)


@pytest.mark.slow
@pytest.mark.parametrize("counted", ["CR_Core_Memory", "CR_CPU_Memory"])
def test_slurm_allocates_just_what_muster_reserves(slurm, counted):
    cores = "Sockets=2 CoresPerSocket=4 ThreadsPerCore=2 RealMemory=32768"
    lines = (
        f"SelectTypeParameters={counted}",
        "MaxMemPerCPU=3000",
        "GresTypes=gpu,fpga,disk",
        f"NodeName=node1 CPUs=16 {cores} CoreSpecCount=1 MemSpecLimit=768 Gres=gpu:a100:4 Features=ib,fast",
        f"NodeName=node2 CPUs=8 {cores} Gres=gpu:a100:4,fpga:2,disk:100G",
    )
    gres = "NodeName=node2 Name=fpga Count=2 Flags=CountOnly\n"
    gres += "NodeName=node2 Name=disk Count=100G Flags=CountOnly\n"
    with reconfigured(slurm, *lines, gres=gres):
        nodes, empty = connect().nodes(), reports()
        assert empty["node1"].capacity == {"cpu": 14_000, "memory": 32_000 * MIB}
        assert empty["node1"].labels == {"ib": "true", "fast": "true"}
        assert [device.kind for device in empty["node2"].devices] == ["gpu"] * 4 + ["fpga"] * 2
        asked = {
            "odd": {"cpu": 0.5, "memory": "1G"},
            "large": {"cpu": 1, "memory": "7Gi"},
            "usual": {"gpu": 1},
        }
        roles = {name: {"resources": resources} for name, resources in asked.items()}
        spec = JobSpec.parse({"name": "a", "command": "true", "roles": roles})
        sizes, _ = task_sizes(spec, connect().settings, nodes)
        devices = {
            "node1": {"gpu": ["a100:3"]},
            "node2": {"fpga": ["1"]},
            "node3": {"gpu": ["t4:0", "t4:1", "a100:1"]},
        }
        for name in nodes:
            for role, size in sizes.items():
                options = [f"--cpus-per-task={size['cpu'] // 1000}", f"--mem={size['memory'] // MIB}"]
                options += [f"--gres={gres_option(devices[name])}"] * (role == "usual")
                slurm.submit(f"--nodelist={name}", *options, SLEEP, account="ada")
        all_run(slurm)
        found = reports()
        total = {name: sum(size[name] for size in sizes.values()) for name in ("cpu", "memory")}
        assert [report.external for report in found.values()] == [total] * 3
        assert [[model for model, _ in marked(one)] for one in found.values()] == [
            ["a100"],
            [""],
            ["a100", "t4", "t4"],
        ]
        # What Muster takes for free is free.
        left = {name: found["node1"].capacity[name] - total[name] for name in total}
        slurm.submit(
            "-wnode1", f"-c{left['cpu'] // 1000}", f"--mem={left['memory'] // MIB}", SLEEP, account="ada"
        )
        all_run(slurm)
