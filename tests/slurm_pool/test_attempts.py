"""The submitter by itself on a real Slurm: what Slurm holds, repeated submits, time limits, a full folder."""

import subprocess
from dataclasses import replace

import pytest

from muster.specs.errors import CannotRun, Refusal
from muster.specs.job import JobSpec
from muster.submitters.contract import Harness
from muster.submitters.protocol import Cause, Origin, Refused, TurnedAway, Unreachable
from muster.submitters.slurm import job_commands
from tests.submitters.support import connector, one_task
from tests.support.wait import PATIENCE


@pytest.fixture
def cluster(tmp_path, slurm, slurm_settings):
    harnesses = []

    def connect(**keys):
        harnesses.append(Harness(connector("slurm", tmp_path, **slurm_settings | keys), PATIENCE, "ada"))
        return harnesses[-1]

    yield connect
    for harness in harnesses:
        harness.close()


def test_a_task_keeps_its_room_for_as_long_as_slurm_does(cluster):
    harness = cluster()
    # The agent's own files are not among those that a task would clear away.
    visible = "find /tmp -maxdepth 1 ! -name '.*' -user ada"
    key = harness.start(f"[ $MUSTER_INDEX = 0 ] || sleep 600; {visible}", 2).gang.key
    first, second = harness.until(key, lambda tasks: tasks["w-0"].gone_at).values()
    assert (first.exit.code, first.gone, second.exit) == (0, False, None)
    assert harness.log(key) == ""


def test_a_submit_whose_answer_is_lost_runs_once_and_leaves_no_job(cluster, slurm, monkeypatch):
    def submit_twice_in_silence(*arguments, submit=job_commands.submit):
        submit(*arguments)
        submit(*arguments)
        raise Unreachable("Socket timed out")

    launch = (harness := cluster()).launch("echo ran")
    monkeypatch.setattr(job_commands, "submit", submit_twice_in_silence)
    with pytest.raises(Unreachable):
        harness.submitter.start(launch, {})
    monkeypatch.undo()
    harness.submitter.start(launch, {})
    assert harness.until_gone(launch.gang.key)["w-0"].exit.code == 0
    assert harness.log(launch.gang.key) == "ran\n"
    slurm.wait_until_idle()


def test_a_stop_spares_a_later_job_that_has_been_given_the_same_id(cluster, slurm, monkeypatch):
    other = slurm.submit("--hold", "--wrap=true", account="ada")
    monkeypatch.setattr(job_commands, "submit", lambda *_: str(other))
    key = (harness := cluster()).start("true").gang.key
    harness.submitter.stop(key, 0)
    harness.until_gone(key)
    assert slurm.queue("%i %T") == [[str(other), "PENDING"]]


def test_an_option_that_slurm_refuses_fails_the_job_in_slurms_words(cluster):
    with pytest.raises(Refused, match="unrecognized option '--no-such'"):
        cluster(sbatch_options="--no-such").start("true")


def test_the_agent_enforces_the_time_limit_as_it_was_raised(cluster):
    launch = replace((harness := cluster()).launch("sleep 600"), time_limit=1)
    harness.submitter.start(launch, {})
    harness.submitter.extend_time_limit(launch.gang.key, 3)
    task = harness.until_gone(launch.gang.key)["w-0"]
    assert task.exit.cause == Cause.TIME_LIMIT
    assert task.exit.at >= task.started_at + 3


def test_a_reservation_next_week_holds_up_only_a_job_that_says_it_needs_longer(cluster, slurm, request):
    when = ("starttime=now+7days", "duration=60", "users=root", "flags=maint", "nodes=ALL")
    slurm.output("scontrol", "create", "reservation", "reservationname=later", *when)
    request.addfinalizer(lambda: slurm.run("scontrol", "delete", "reservationname=later"))
    harness = cluster()
    assert harness.until_gone(harness.start("true").gang.key)["w-0"].exit.code == 0
    with pytest.raises(TurnedAway, match="Slurm has reserved"):
        harness.submitter.start(replace(harness.launch("true"), time_limit=8 * 86400), {})


@pytest.mark.parametrize("of_partition", [True, False])
def test_the_grace_comes_before_slurms_longest_time(cluster, slurm, request, of_partition):
    slurm.output("scontrol", "update", "partition=muster", f"maxtime={1 if of_partition else 60}")
    request.addfinalizer(lambda: slurm.output("scontrol", "update", "partition=muster", "maxtime=unlimited"))
    harness = cluster(sbatch_options="--time=1-0" if of_partition else "--time=1")
    script = "trap 'sleep 7; echo saved; exit' TERM; sleep 600 & wait"
    end = harness.until_gone(key := harness.start(script, grace=600).gang.key)["w-0"].exit
    assert (end.code, harness.log(key)) == (143, "saved\n")
    assert "longest time" in end.message


def test_a_time_among_the_options_is_the_longest_that_a_job_may_ask_for(cluster):
    submitter = cluster(sbatch_options=["--qos=low", "--time=2-00:00:00"]).submitter
    with pytest.raises(CannotRun, match="Slurm allows at most 2d"):
        submitter.tailor(JobSpec.parse(one_task("true") | {"time_limit": "49h"}), Origin(account="ada"))
    with pytest.raises(Refusal, match=r"sbatch_options: .*MINUTES"):
        cluster(sbatch_options="--time=2d")


def test_a_full_state_folder_hides_no_exit_and_loses_none_of_the_log(cluster, slurm, request):
    # The nodes have mounts of their own, so all of /home is filled.
    harness, go, filler = cluster(), "/home/ada/go", "/home/filler"
    key = harness.start(
        f"echo first; until [ -e {go} ]; do sleep 0.1; done; seq 50000; rm {go}; exit 3"
    ).gang.key
    harness.until_printed(key, "first")
    size = subprocess.check_output(["findmnt", "-nbo", "SIZE", "/home"], text=True).strip()
    request.addfinalizer(lambda: slurm.output("mount", "-o", f"remount,size={size}", "/home"))
    used = subprocess.check_output(["findmnt", "-nbo", "USED", "/home"], text=True).strip()
    slurm.output("mount", "-o", f"remount,size={int(used) + 2**20}", "/home")
    slurm.run("dd", "if=/dev/zero", f"of={filler}", "bs=4096")
    slurm.output("touch", go)
    assert not harness.until(key, lambda tasks: tasks["w-0"].exit)["w-0"].gone
    slurm.output("rm", filler)
    assert harness.until_gone(key)["w-0"].exit.code == 3
    assert harness.log(key).split() == ["first", *map(str, range(1, 50001))]


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"workdir": "/home/../opt", "in_place": {"machine": "m", "env": {}}}, "do not share"),
        ({"in_place": {"machine": "m", "env": {}, "account": "ada"}}, "handed your terminal"),
        ({"slurm": {"script": "#!/bin/sh"}, "roles": {"w": {"restart": "on_failure"}}}, "Use retries"),
    ],
)
def test_what_cannot_run_is_refused(cluster, keys, words):
    with pytest.raises(CannotRun, match=words):
        cluster().submitter.tailor(JobSpec.parse(one_task("true") | keys), Origin(account="ada"))
