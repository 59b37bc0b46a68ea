"""`muster doctor` finds each fault of a real cluster, and leaves nothing behind."""

import json
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from muster.submitters.protocol import Finding, Origin
from muster.submitters.slurm import doctor_checks, node_checks
from muster.submitters.slurm.doctor_checks import diagnose
from muster.submitters.slurm.settings import SlurmSettings
from tests.slurm_pool.cluster import PEOPLE, settings
from tests.slurm_pool.machines import REPOSITORY
from tests.slurm_pool.reconfigure import partition_with, reconfigured
from tests.support.wait import eventually


def findings(people=PEOPLE, **keys):
    origins = [Origin(owner=name, account=name) for name in people]
    return diagnose(SlurmSettings.parse(settings(**keys)), None, origins)


def servers_findings(slurm, people=PEOPLE):
    """As the server's own account, which unlike root is held to the sudo rule and to PrivateData."""
    code = f"""
import json
from {__name__} import findings
print(json.dumps([vars(one) for one in findings({people!r}, state_folder="/home/.muster")]))"""
    printed = slurm.output(sys.executable, "-c", code, account="muster", cwd=REPOSITORY)
    return [Finding(**one) for one in json.loads(printed)]


def troubles(found):
    """The test cluster has no cpuset controller."""
    assert all(one.fix for one in found if one.status != "ok")
    return [
        f"{one.status} {one.name}: {one.detail}" for one in found if one.status != "ok" and one.name != "cpu"
    ]


def names(found):
    return {line.partition(":")[0] for line in troubles(found)}


@contextmanager
def replaced(slurm, node, path, script):
    """On one node only, the path is what the script makes at $new."""
    slurm.shell(f"new=$(mktemp -u); {script}; chmod 755 $new; mount --bind $new {path}", on=node)
    try:
        yield
    finally:
        slurm.output("umount", "--lazy", path, on=node)


def test_a_sound_cluster_passes_and_keeps_no_trace(slurm):
    found = servers_findings(slurm)
    assert troubles(found) == []
    checked = {one.name for one in found if one.detail.endswith("on node1, node2, node3.")}
    assert checked == {"folders", "python", "uids", "clocks"}
    assert (slurm.queue(), slurm.shell("find /home -name '*muster-doctor*'")) == ([], "")


def test_each_difference_is_found_on_its_node(slurm):
    slurm.shell("mkdir -p /srv/data/set /srv/same/set; install -d -m 700 -o bob /srv/private")
    code = REPOSITORY / "muster/submitters/slurm/sizes.py"
    clock = "printf '#!/bin/sh\\necho $(($(%s +%%s) %s))' $new.real >$new; cp /usr/bin/date $new.real"
    with ExitStack() as stack:
        for node, path, script in [
            ("node1", "/home/ada", "cp -a /home/ada $new"),
            ("node1", "/usr/bin/date", clock.replace("%s))", "+ 60))")),
            ("node1", code, "touch $new"),
            ("node2", "/srv/data", "mkdir $new"),
            ("node2", "/home/bob", "cp -a /home/bob $new"),
            ("node2", "/etc/passwd", "sed 's/^bob:x:[0-9]*/bob:x:4321/' /etc/passwd >$new"),
            ("node2", "/usr/bin/date", clock.replace("%s))", "- 60))")),
            ("node2", Path(sys.executable).parent, "mkdir $new"),
            ("node3", "/home/.muster-root", "mkdir $new"),
        ]:
            stack.enter_context(replaced(slurm, node, path, script))
        found = troubles(findings(shared_folders=["/home", "/srv/data", "/srv/same", "/srv/private"]))
    expected = [
        "fault folders: On node1, /home is not the server's",
        "fault folders: On node1, /home/ada/muster-jobs is not the server's",
        "fault python: On node1, Muster's Python says 'Python 3",
        "warning clocks: On node1, the clock is about",
        "fault folders: On node2, /srv/data is not the server's",
        "fault folders: On node2, /home/bob is not the server's",
        "fault python: On node2, Muster's Python says",
        "fault uids: On node2, the uid of bob is '4321', but on the server 61002.",
        "warning clocks: On node2, the clock is about",
        "fault folders: On node3, a job of ada left nothing in /home/.muster-root.",
    ]
    assert len(found) == len(expected), "\n".join(found)
    assert [start for start in expected if not any(line.startswith(start) for line in found)] == []
    assert sorted(("node1" in line, "ahead" in line) for line in found if "clock" in line) == [(0, 0), (1, 1)]
    assert set(slurm.states().values()) == {"idle"}


@pytest.mark.slow
def test_busy_and_drained_nodes_are_named_and_their_jobs_cancelled(slurm, monkeypatch):
    monkeypatch.setattr(node_checks, "WAIT_SECONDS", 8)
    busy = slurm.submit("-wnode1", "--exclusive", "--wrap=sleep 1000", account="bob")
    slurm.output("scontrol", "update", "NodeName=node2", "State=DRAIN", "Reason=new fan")
    eventually(lambda: slurm.queue("%T") == [["RUNNING"]])
    [trouble] = troubles(found := findings())
    assert trouble.startswith("warning nodes: Not checked: node2 (DRAIN: new fan), node1 (its job is PENDING")
    assert any(one.name == "python" and one.detail.endswith("on node3.") for one in found)
    assert slurm.queue("%A") == [[str(busy)]]


@pytest.mark.slow
def test_someones_own_job_that_waits_in_the_partition_is_named(slurm, monkeypatch):
    monkeypatch.setattr(doctor_checks, "check_nodes", lambda *_: ())
    whole_node = ("--nodelist=node1", "--gres=gpu:4", "--wrap=sleep 600")
    slurm.submit("--hold", *whole_node, account="ada")
    slurm.submit(*whole_node, account="ada")
    waiting = slurm.submit(*whole_node, account="bob")
    eventually(lambda: ["Resources"] in slurm.queue("%r"), slurm.queue)
    [found] = (finding for finding in findings() if finding.name == "queue")
    assert found.detail.endswith(f"others that wait in muster: {waiting} of bob.")


def test_what_keeps_the_jobs_from_being_sent(slurm, monkeypatch):
    [refused] = troubles(findings(sbatch_options=["--constraint=none"]))
    assert refused.startswith("fault jobs: On node1, node2, node3, Slurm refuses a job.")
    assert "Invalid feature" in refused
    assert names(findings(state_folder="/home/missing")) == {"fault folders"}
    assert troubles(findings(partition="gpu")) == [
        "fault slurm: Slurm's scontrol failed: Partition gpu not found"
    ]
    with partition_with(slurm, "State=DOWN", "State=UP"):
        assert names(findings()) == {"fault slurm", "warning nodes"}
    assert names(servers_findings(slurm, people=["nobody"])) == {"fault sudo", "warning nodes"}
    [missing] = troubles(findings(shared_folders=["/srv/missing"]))
    assert missing.startswith("fault folders: On the server, ada gets:")
    slurm.output("gpasswd", "--add", "ada", "root")
    try:
        assert "fault group" in names(findings())
    finally:
        slurm.output("gpasswd", "--delete", "ada", "root")
    monkeypatch.setenv("PATH", "/nowhere")
    assert "not on the server's PATH: sbatch" in troubles(findings())[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (
            [
                *("SelectTypeParameters=CR_Core", "ProctrackType=proctrack/pgid", "TaskPlugin=task/none"),
                *("PreemptType=preempt/partition_prio", "PreemptMode=REQUEUE", "SchedulerParameters=defer"),
                "PartitionName=muster Nodes=ALL MaxTime=60 OverSubscribe=FORCE:4",
            ],
            {
                f"warning {name}"
                for name in (
                    "allocation",
                    "processes",
                    "devices",
                    "memory",
                    "preemption",
                    "speed",
                    "time",
                    "sharing",
                )
            },
        ),
        (
            ["SelectType=select/linear", "SelectTypeParameters=CR_Memory", "CompleteWait=30"],
            {"fault allocation", "warning speed"},
        ),
        (
            [
                "SelectTypeParameters=CR_Socket_Memory",
                "PartitionName=muster Nodes=ALL OverSubscribe=EXCLUSIVE",
            ],
            {"fault allocation", "fault sharing"},
        ),
        (
            [
                *("PreemptType=preempt/partition_prio", "PreemptMode=REQUEUE"),
                "PartitionName=muster Nodes=ALL PreemptMode=OFF ExclusiveUser=YES",
            ],
            {"fault sharing"},
        ),
    ],
)
def test_settings_that_break_a_promise(slurm, lines, expected):
    with reconfigured(slurm, *lines):
        assert names(findings(people=[])) - {"warning sudo", "warning nodes"} == expected


@pytest.mark.slow
def test_hidden_jobs(slurm):
    with reconfigured(slurm, "PrivateData=jobs"):
        assert troubles(servers_findings(slurm)) == [
            "fault privacy: Slurm hides other accounts' jobs from muster."
        ]
