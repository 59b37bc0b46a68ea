"""Task sizes and node reports on Slurm, without one. tests/slurm_pool/ checks them against the real one."""

import threading
from dataclasses import replace
from types import SimpleNamespace

import pytest

from muster.specs.gpu_models import is_mig, model_matches
from muster.specs.host_lists import host_names
from muster.specs.job import JobSpec
from muster.specs.quantities import MIB
from muster.submitters.local.process.short_commands import Completed
from muster.submitters.protocol import Unreachable
from muster.submitters.slurm import controller
from muster.submitters.slurm.controller import Controller, JobList, SlurmNode
from muster.submitters.slurm.nodes import gpu_type, gres_option, node_reports
from muster.submitters.slurm.settings import SlurmSettings
from muster.submitters.slurm.sizes import task_sizes

SETTINGS = {"name": "pool", "submitter": "slurm", "partition": "p", "state_folder": "/home/.muster"}


def node(cpus=40, mebibytes=100_000, gpus=None, **fields):
    gres = {("gpu", model): count for model, count in (gpus or {}).items()}
    return SlurmNode(name="n", address="n", cpus=cpus, mebibytes=mebibytes, gres=gres, **fields)


def size(role, *nodes, **settings):
    spec = JobSpec.parse({"name": "a", "command": "true", "roles": {"worker": role}})
    sizes, notes = task_sizes(spec, SlurmSettings.parse(SETTINGS | settings), dict(enumerate(nodes)))
    return sizes["worker"]["cpu"] / 1000, sizes["worker"]["memory"] / MIB, " ".join(notes)


@pytest.mark.parametrize(
    ("role", "expected"),
    [
        ({"resources": {"cpu": 4, "memory": "1Gi"}}, (4, 1024, "")),
        ({"resources": {"cpu": 2, "memory": "1G"}}, (2, 954, "")),
        ({"resources": {"cpu": 2, "memory": "10Mi"}}, (2, 256, "")),
        ({"resources": {"cpu": 1, "memory": "1Gi"}, "limits": {"cpu": 6, "memory": "3Gi"}}, (6, 3072, "")),
        (
            {"resources": {"cpu": 2.5, "memory": "1Gi"}},
            (4, 1024, "Each task of worker takes 4 CPUs: Slurm gives whole cores."),
        ),
    ],
)
def test_named_amounts_are_rounded_up_to_what_every_node_allocates(role, expected):
    assert size(role, node(), node(cpus_per_core=2)) == expected


def test_a_node_that_the_job_cannot_get_does_not_make_its_share_small():
    big, small = replace(node(gpus={"a100": 4}), name="big"), node(4, 8000, {"t4": 4})
    assert size({"resources": {"gpu": 1}}, big, replace(small, states=frozenset({"DOWN"})))[:2] == (9, 22_500)
    spec = JobSpec.parse(
        {"name": "a", "nodes": "big", "roles": {"w": {"command": "a", "resources": {"gpu": 1}}}}
    )
    sizes, _ = task_sizes(spec, SlurmSettings.parse(SETTINGS), {"big": big, "n": small})
    assert sizes["w"]["memory"] == 22_500 * MIB


def test_the_default_is_a_share_of_the_tightest_node_that_has_such_gpus():
    nodes = node(gpus={"a100": 4}), node(20, 200_000, {"t4": 8}), node(2, 4096), node(8, 8000, {"1g.5gb": 7})
    one = {"resources": {"gpu": 1}}
    assert size(one | {"gpu_model": "A100"}, *nodes) == (9, 22_500, "")
    assert size(one, *nodes[:3]) == (2, 22_500, "")
    assert size(one, *nodes) == (1, 1028, "")
    assert size({"resources": {"gpu": 8}}, *nodes) == (18, 180_000, "")
    assert size({"resources": {"gpu": 2, "cpu": 1}}, nodes[0]) == (1, 45_000, "")
    assert size({"resources": {"gpu": 2}}, nodes[0], per_gpu={"memory": "1Gi"}) == (18, 2048, "")
    assert size({}, *nodes[:3]) == (1, 2048, "")
    assert size({"resources": {"cpu": 10}}, *nodes) == (10, 25_000, "")
    assert size({}, node(64, 8192)) == (1, 1024, "")


def test_more_memory_than_a_cpu_may_have_takes_more_cpus_only_if_it_was_named():
    limited = node(gpus={"a100": 4}, cpus_per_core=2, max_mebibytes_per_cpu=1000)
    cpus, mebibytes, note = size({"resources": {"memory": "2001Mi"}}, limited)
    assert (cpus, mebibytes) == (4, 2001)
    assert "at most 1000 MiB of memory for each CPU" in note
    assert size({"resources": {"gpu": 1}}, limited) == (8, 8000, "")


def test_without_nodes_the_size_is_a_guess_that_says_so():
    cpus, mebibytes, note = size({"resources": {"gpu": 2}})
    assert (cpus, mebibytes) == (2, 16_384)
    assert "Slurm does not answer" in note
    assert size({"resources": {"cpu": 4, "memory": "2Gi"}}) == (4, 2048, "")


def report(one):
    [found] = node_reports(
        SimpleNamespace(
            nodes=lambda: {one.name: one},
            jobs=lambda: JobList(0, {}),
            partition=lambda: {"State": "UP"},
            config=lambda: {"ProctrackType": "proctrack/cgroup"},
        ),
        lambda job: False,
    )
    return found


@pytest.mark.parametrize(
    ("states", "up", "cordoned"),
    [
        ("MIXED+COMPLETING", True, False),
        ("IDLE+NOT_RESPONDING", False, False),
        ("DOWN+DRAIN+INVALID_REG", False, True),
        ("IDLE+MAINTENANCE+RESERVED", True, True),
        ("IDLE+POWERED_DOWN", True, False),
        ("ALLOCATED+NOT_RESPONDING+POWERING_UP", True, False),
        ("IDLE+POWERING_DOWN", True, True),
        ("DOWN+POWERED_DOWN", False, False),
    ],
)
def test_a_nodes_state(states, up, cordoned):
    found = report(node(states=frozenset(states.split("+"))))
    assert (found.up, found.cordoned, bool(found.note)) == (up, cordoned, cordoned or not up)


def test_devices_keep_their_types_in_the_gres_option():
    one = node(gpus={"nvidia_a100-sxm4-40gb": 2, "nvidia_a100_3g.20gb": 1})
    card, _, mig = devices = report(one).devices
    assert model_matches("A100", card.model)
    assert is_mig(mig.model)
    assert model_matches("3g.20gb", mig.model)
    assert not model_matches("A100", mig.model)
    option = gres_option({"gpu": [device.address for device in devices], "fpga": ["0", "1"]})
    assert option == "fpga:2,gpu:nvidia_a100-sxm4-40gb:2,gpu:nvidia_a100_3g.20gb:1"
    assert (gres_option({"gpu": []}), gpu_type(report(node(gpus={"": 1})).devices[0].address)) == (
        "",
        "",
    )


def test_host_lists():
    assert list(host_names("a[08-10,7],b,r[1-2]n[3-4]x")) == [
        *("a08", "a09", "a10", "a7", "b"),
        *("r1n3x", "r1n4x", "r2n3x", "r2n4x"),
    ]
    assert list(host_names("")) == []


@pytest.mark.parametrize("answer", [Completed(1, "", "squeue: error: no munge"), Completed(0, "12 ada", "")])
def test_a_failure_is_not_asked_again_at_once(monkeypatch, answer):
    asked = []
    monkeypatch.setattr(controller, "FRESH_SECONDS", 1000)
    monkeypatch.setattr(controller, "run_to_end", lambda argv, *_: asked.append(argv) or answer)
    slurm = Controller(SlurmSettings.parse(SETTINGS))
    for _ in range(3):
        with pytest.raises(Unreachable, match=r"no munge|cannot read"):
            slurm.jobs()
    assert len(asked) == 1


def test_a_submit_gets_a_new_answer_if_there_is_one_and_otherwise_does_not_wait(monkeypatch):
    answers, answering = ["01:00:00", "02:00:00", "03:00:00"], threading.Semaphore(2)

    def run(*_):
        answering.acquire()
        return Completed(0, f"PartitionName=p MaxTime={answers.pop(0)}", "")

    monkeypatch.setattr(controller, "run_to_end", run)
    monkeypatch.setattr(controller, "SETTINGS_SECONDS", 0)
    slurm = Controller(SlurmSettings.parse(SETTINGS))
    assert (slurm.max_time(), slurm.max_time()) == (3600, 7200)
    monkeypatch.setattr(controller, "SUBMIT_SECONDS", 0)
    assert slurm.max_time() == 7200
    answering.release()


@pytest.mark.parametrize("level", ["Operator", "Administrator", "None", ""])
def test_with_private_jobs_only_an_operator_gets_a_list(monkeypatch, level):
    config = "PrivateData = jobs,usage\nSlurmUser = slurm(64030)\n"
    config += "AccountingStorageType = accounting_storage/slurmdbd\n"
    printed = {"squeue": "", "scontrol": config, "sacctmgr": f"{level}\n"}
    monkeypatch.setattr(controller, "run_to_end", lambda argv, *_: Completed(0, printed[argv[0]], ""))
    monkeypatch.setattr(controller.os, "getuid", lambda: 65534)
    slurm = Controller(SlurmSettings.parse(SETTINGS))
    if level in ("Operator", "Administrator"):
        assert slurm.jobs().by_id == {}
    else:
        with pytest.raises(Unreachable, match="AdminLevel=Operator"):
            slurm.jobs()
