"""A node's readings, from its NVML and its processes to what the server makes of its file."""

import math
import os
import subprocess
import sys
import time

import psutil
import pynvml
import pytest

from muster.submitters.local.process.identity import ProcessIdentity
from muster.submitters.local.state.run_records import RunRecord, record_path
from muster.submitters.readings import Readings, TaskReading
from muster.submitters.slurm import readings
from muster.submitters.slurm.attempt_folder import AttemptFolder
from muster.submitters.slurm.node.node_meter import READINGS, NodeMeter
from tests.support.fake_nvml import failing_with
from tests.support.wait import eventually


def attempt(tmp_path, key="k", **sample):
    (folder := AttemptFolder(str(tmp_path), "ada", key)).path.joinpath("n").mkdir(parents=True, exist_ok=True)
    usual = {"at": time.time(), "interval": 5, "tasks": {"w-0": {"cpu": 1.5, "memory": 7}}}
    folder.write("n", READINGS, content=usual | sample)
    return folder, {"n": ["w-0", "w-1"]}


@pytest.fixture
def metered(tmp_path):
    """Gives a function that reads, for tasks with these GPUs and a supervisor that has no children."""

    def start(gpus, step_roots=list):
        for name in gpus:
            record = RunRecord(supervisor=ProcessIdentity.of(supervisor.pid), started_at=1)
            record.create_once(record_path(tmp_path / "tasks" / name, 0))
        meter = NodeMeter(tmp_path / "tasks", gpus, step_roots)
        return lambda: readings.read([attempt(tmp_path, **meter.read())])

    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as supervisor:
        yield start


def by_holder(found, measure="utilization"):
    return {(gpu.holder[1], gpu.address): getattr(gpu, measure) for gpu in found.devices}


@pytest.fixture
def busy(cards):
    for nth, card in enumerate(cards):
        card.utilization = 10 * nth
    return cards


def test_each_task_gets_the_cards_that_its_variable_names(metered, busy):
    found = metered({"w-0": ["3", "1"], "w-1": ["GPU-c"]})()
    assert by_holder(found) == {("w-0", "0"): 30, ("w-0", "1"): 10, ("w-1", "0"): 20}
    first = found.devices[0]
    assert (first.holder[0], first.memory_total, first.power, first.temperature) == ("k", 40 << 30, 250.5, 61)


def test_numbers_count_the_cards_that_the_job_can_open_in_the_order_of_the_bus(metered, busy):
    busy[0].fault = busy[2].fault = pynvml.NVML_ERROR_NO_PERMISSION
    busy.reverse()
    assert by_holder(metered({"w-0": ["0"], "w-1": ["1", "2"]})()) == {("w-0", "0"): 10, ("w-1", "0"): 30}


def test_a_mig_instance_has_its_own_memory(metered, cards):
    instance = cards[1].partition("1g.5gb", "2g.10gb")[1]
    assert by_holder(metered({"w-0": [instance.uuid]})(), "memory_total") == {("w-0", "0"): 10 << 30}


def test_a_fault_names_its_card_and_stays_and_moves_no_other_card(metered, busy):
    read = metered({"w-0": ["0", "1", "2"]})
    read()
    busy[0].xids, busy[1].xids, busy[2].fault = [13], [79], pynvml.NVML_ERROR_GPU_IS_LOST
    for found in (read(), read()):
        assert list(by_holder(found).values()) == [0, 10, None]
        assert not any(by_holder(found, "fault").values())
        assert [problem.partition(". ")[0] for problem in found.problems] == [
            "A job of ada on n reads that GPU-b has failed: the driver reported Xid 79",
            "A job of ada on n reads that GPU-c has failed: it has fallen off the bus",
        ]


def test_a_broken_nvml_is_named_and_spoils_no_other_reading(metered, cards, monkeypatch):
    with monkeypatch.context() as broken:
        broken.setattr(pynvml, "nvmlInit", failing_with(pynvml.NVML_ERROR_NO_PERMISSION))
        found = (read := metered({"w-0": ["0"]}))()
    assert (found.devices, len(found.tasks)) == ([], 1)
    assert "on n are incomplete: NVML cannot list the GPUs" in found.problems[0]
    assert len(read().devices) == 1


def test_a_job_without_gpus_leaves_nvml_closed(metered, cards):
    assert (len(metered({"w-0": []})().tasks), cards.opened) == (1, 0)


def test_a_scripts_steps_count_and_one_that_ends_hides_no_others_work(metered):
    work = "data = b'x' * (40 << 20); print(flush=True)\nwhile True: pass"
    argv = ["sh", "-c", '"$@" & read _; kill $!; wait', "sh", sys.executable, "-S", "-c", work]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}

    def has_worked(step, seconds):
        return sum(psutil.Process(step.pid).children()[0].cpu_times()[:2]) > seconds

    with subprocess.Popen(argv, **pipes) as first:
        first.stdout.readline()
        eventually(lambda: has_worked(first, 0.3))
        roots = [first.pid]
        read = metered({"w-0": []}, lambda: roots)
        assert 40 << 20 < read().tasks[0].memory < 60 << 20
    with subprocess.Popen(argv, **pipes) as second:
        second.stdout.readline()
        eventually(lambda: has_worked(second, 0.02))
        roots = [second.pid]
        assert 0 < read().tasks[0].cpu < 1.5


def test_only_the_attempts_own_tasks_and_numbers_in_range_count(tmp_path):
    gpu = {"utilization": 101, "power": math.nan, "memory_used": 10**400, "temperature": 50}
    gpu |= {"fault": "\x1b\0" + "x" * 10_000, "holder": ["other", "w-0"], "node": "m", "kind": "tpu"}
    tasks = {"w-0": {"cpu": math.inf, "memory": -1, "gpus": [None, gpu], "key": "other"}, "stranger": {}}
    found = readings.read([attempt(tmp_path, tasks=tasks)])
    assert found.tasks == [TaskReading(key="k", task="w-0")]
    [read] = found.devices
    assert (read.holder, read.kind, read.address, read.temperature) == (("k", "w-0"), "gpu", "1", 50)
    assert (read.utilization, read.power, read.memory_used) == (None, None, None)
    assert found.problems[0].isprintable()
    assert len(found.problems[0]) < 400


@pytest.mark.parametrize(
    ("sample", "words"),
    [
        ({"at": 1e9}, "out of date"),
        ({"at": 1e11}, "out of date"),
        ({"at": math.nan}, "damaged"),
        ({"at": 1e9, "interval": 1e11}, "damaged"),
        ({"tasks": []}, "damaged"),
        ({"tasks": {"w-0": {"cpu": "much"}}}, "damaged"),
        ({"tasks": {"w-0": {"gpus": [{}] * 1000}}}, "damaged"),
    ],
)
def test_a_bad_or_old_file_is_named_and_spoils_no_other(tmp_path, sample, words):
    found = readings.read([attempt(tmp_path, "bad", **sample), attempt(tmp_path)])
    assert (found.tasks, found.devices) == ([TaskReading(key="k", task="w-0", cpu=1.5, memory=7)], [])
    [problem] = found.problems
    assert f"a job of ada on n are {words}" in problem


def test_what_is_not_a_file_gives_no_readings(tmp_path):
    folder, tasks = attempt(tmp_path)
    (path := folder.path / "n" / READINGS).unlink()
    os.mkfifo(path)
    assert readings.read([(folder, tasks | {"absent": ["w-2"]})]) == Readings(
        devices=[], tasks=[], problems=[]
    )
