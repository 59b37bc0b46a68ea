"""What the server makes of its agents' reports and of Slurm's states, and of a folder's odd content."""

import json
import os
import time
from types import SimpleNamespace

import pytest

from muster.submitters.local.state import log_spool
from muster.submitters.local.state.upload_cache import UploadCache
from muster.submitters.outcomes import Cause
from muster.submitters.slurm.attempt_records import AttemptRecord
from muster.submitters.slurm.controller import SlurmJob
from muster.submitters.slurm.task_reports import PENDING_SECONDS, AttemptStatus

NOW = time.time()
SUBMITTED = NOW - 100


class Attempt:
    """Task w-0 is on node a, and w-1 on node b."""

    def __init__(self, folder, is_script):
        self.record = AttemptRecord(
            key="k",
            account="ada",
            uid=1,
            state_folder=str(folder),
            is_script=is_script,
            tasks={"a": ["w-0"], "b": ["w-1"]},
            job_ids={"a": "7", "b": "7"},
            submitted_by={"a": SUBMITTED, "b": SUBMITTED},
        )
        for node in "ab":
            (self.record.folder.path / node).mkdir(parents=True)

    def report(self, node, /, code=None, cause="exited", at=NOW, is_first=None, ending_at=None, **fields):
        end = None if code is None else {"cause": cause, "at": at, "code": code}
        restarts = fields.pop("restarts", 0)
        task = {"started_at": SUBMITTED, "exit": end, "gone": bool(end)} | fields
        content = {"job": "7", "at": at, "is_first": node == "a" if is_first is None else is_first}
        content["restarts"] = restarts
        content |= {"ending_at": ending_at, "is_over": bool(end), "tasks": {self.record.tasks[node][0]: task}}
        (self.record.folder.path / node / "report.json").write_text(json.dumps(content))

    def tasks(self, a="RUNNING", b=None, *, asked_at=NOW, is_stopped=False, clearing=(), **job):
        states = {"a": a, "b": b or a}
        jobs = {
            node: [SlurmJob("7", 1, "ada", state, **job)] * (state != "-") for node, state in states.items()
        }
        return AttemptStatus(self.record, jobs, asked_at, is_stopped, clearing).tasks(300)

    def causes(self, *states, **options):
        return [task.exit and task.exit.cause for task in self.tasks(*states, **options).values()]


@pytest.fixture
def gang(tmp_path):
    return Attempt(tmp_path, is_script=False)


@pytest.fixture
def script(tmp_path):
    return Attempt(tmp_path, is_script=True)


def test_a_list_from_before_the_submit_says_nothing(gang):
    assert gang.causes("-", asked_at=SUBMITTED - 1) == [None, None]
    assert gang.causes("-") == [Cause.TURNED_AWAY] * 2


def test_a_job_that_waits_in_slurm_is_turned_away_but_holds_its_room(gang):
    early = gang.tasks("PENDING", reason="Resources", asked_at=SUBMITTED + PENDING_SECONDS - 1)["w-0"]
    assert (early.exit, early.delay) == (None, "Slurm says Resources")
    late = gang.tasks("PENDING", reason="Resources")["w-0"]
    assert (late.exit.cause, late.gone) == (Cause.TURNED_AWAY, False)
    assert gang.causes("PENDING", reason="None") == [None, None]


def test_a_job_that_slurm_drops_by_itself_is_not_cancelled(gang):
    gang.report("a")
    assert gang.causes("CANCELLED") == [Cause.LOST, Cause.TURNED_AWAY]


def test_an_agent_that_fails_gives_its_last_words(gang):
    (gang.record.folder.path / "a/agent.txt").write_text("Traceback\nport 20001 cannot be used\n")
    assert gang.tasks("FAILED")["w-0"].exit.message.endswith(
        "on a has ended as FAILED: port 20001 cannot be used"
    )


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        ("COMPLETING", None),
        ("CANCELLED", Cause.WITHDRAWN),
        ("TIMEOUT", Cause.EXITED),
        ("PREEMPTED", Cause.LOST),
        ("COMPLETED", Cause.LOST),
        ("-", Cause.LOST),
    ],
)
def test_slurm_explains_a_stop_that_was_not_musters_before_any_peer_fails(gang, state, cause):
    gang.report("a", 0, "stopped", at=NOW - 1, ending_at=NOW - 2)
    gang.report("b", 1)
    assert gang.causes(state, "COMPLETED") == [cause, cause and Cause.EXITED]
    assert gang.causes(state, "COMPLETED", is_stopped=True) == [Cause.STOPPED, Cause.EXITED]


def test_a_job_that_slurm_ends_for_a_reservation_runs_again(gang):
    gang.report("a", 0, "stopped")
    gang.record.ends_for_reservation = True
    assert gang.causes("TIMEOUT")[0] == Cause.LOST


@pytest.mark.parametrize("code", [0, 1])
def test_no_exit_decides_while_slurm_ends_a_peer_that_is_still_saving(gang, code):
    gang.report("a", code, at=NOW - 5)
    gang.report("b", ending_at=NOW - 6)
    assert gang.causes("COMPLETED", "COMPLETING") == [None, None]
    gang.report("b", 0, "stopped", ending_at=NOW - 6)
    caused, lost = (task.exit for task in gang.tasks("COMPLETED", "PREEMPTED").values())
    assert (lost.cause, lost.at < caused.at) == (Cause.LOST, True)


@pytest.mark.parametrize("code", [0, 143])
def test_a_script_whose_second_node_shuts_down_is_lost(script, code):
    script.report("a", code)
    script.report("b", 143, "stopped", ending_at=NOW - 1)
    assert script.causes("COMPLETED") == [Cause.LOST] * 2


def test_slurms_time_limit_counts_as_the_jobs_own(gang):
    gang.report("a", 0, "stopped")
    gang.record.has_time_limit = True
    assert gang.causes("TIMEOUT")[0] == Cause.TIME_LIMIT


def test_a_job_may_wait_for_the_epilog_of_the_one_before(gang):
    assert gang.causes("PENDING", reason="Resources", clearing={"a"}) == [None, Cause.TURNED_AWAY]


def test_a_write_that_is_repeated_after_a_failure_doubles_nothing(tmp_path):
    (tmp_path / "0.log").write_text("abc")
    (spool := log_spool.LogSpool(tmp_path, 1000)).skip_to(0)
    assert spool.write(b"abcdef")
    assert log_spool.read(tmp_path, 0, 100) == (0, b"abcdef")


def test_a_link_in_place_of_the_upload_changes_nothing_of_the_servers(tmp_path):
    (private := tmp_path / "private").mkdir(0o700)
    (tmp_path / "code.tar").symlink_to(private)
    UploadCache(tmp_path / "cache").link(SimpleNamespace(name="a", read=lambda: [b""]), tmp_path / "code.tar")
    assert private.stat().st_mode & 0o777 == 0o700


def test_a_failure_counts_once_the_other_nodes_have_shown_that_they_live(gang):
    gang.report("a", 1)
    gang.report("b", at=NOW - 1)
    assert gang.causes("FAILED", "RUNNING") == [None, None]
    failed, lost = (task.exit for task in gang.tasks("FAILED", "NODE_FAIL").values())
    assert (lost.cause, lost.at < failed.at) == (Cause.LOST, True)
    gang.report("b", at=NOW + 1)
    assert gang.causes("FAILED", "RUNNING") == [Cause.EXITED, None]


def test_a_restart_that_its_agent_never_saw_is_lost(gang):
    gang.report("a", 1)
    gang.record.runs["w-0"] = 1
    assert (gang.tasks()["w-0"].run, gang.causes()[0], gang.causes("-")[0]) == (1, None, Cause.LOST)


@pytest.mark.parametrize(
    ("state", "restarts", "cause"),
    [
        ("RUNNING", 0, None),
        ("COMPLETING", 1, None),
        ("COMPLETED", 0, Cause.EXITED),
        ("-", 0, Cause.EXITED),
        ("CANCELLED", 0, Cause.WITHDRAWN),
        ("NODE_FAIL", 0, Cause.LOST),
        ("PENDING", 1, Cause.REQUEUED),
        ("COMPLETED", 1, Cause.REQUEUED),
    ],
)
def test_a_script_that_exits_with_0_has_succeeded_only_if_slurm_did_not_end_it(
    script, state, restarts, cause
):
    script.report("a", 0)
    script.report("b", 143, "stopped")
    assert script.causes(state, restarts=restarts) == [cause] * 2


def test_the_restarts_of_a_kept_slurm_job_are_no_requeue_of_this_attempt(script):
    script.report("a", is_first=False)
    assert script.causes(restarts=2) == [None] * 2
    script.report("b", is_first=True, restarts=2)
    assert script.causes(restarts=2) == [None] * 2
    script.report("a", 143, is_first=False)
    script.report("b", 143, is_first=True, restarts=2)
    assert script.causes("PENDING", restarts=3) == [Cause.REQUEUED] * 2


@pytest.mark.parametrize(("silent_for", "cause"), [(1, Cause.REQUEUED), (10, Cause.LOST)])
def test_agents_that_slurm_kills_in_a_requeue_are_no_lost_nodes(script, silent_for, cause):
    script.report("a", ending_at=NOW)
    script.report("b", at=NOW - silent_for)
    assert script.causes("PENDING", restarts=1) == [cause] * 2


@pytest.mark.parametrize("state", ["CANCELLED", "SPECIAL_EXIT"])
def test_a_kept_job_that_was_replaced_does_not_end_the_attempt(script, state):
    script.record.job_ids = {"a": "8", "b": "8"}
    assert script.causes(state, restarts=1, asked_at=SUBMITTED - 1) == [None] * 2
    script.report("a")
    assert script.causes(state, restarts=1, asked_at=SUBMITTED - 1) == [None] * 2


def test_a_script_may_requeue_in_the_grace_after_its_time_limit(script):
    script.report("a", 0, "time_limit")
    script.report("b", 143, "time_limit")
    assert script.causes("CANCELLED", restarts=1, is_stopped=True) == [Cause.REQUEUED] * 2
    assert script.causes("COMPLETED", is_stopped=True) == [Cause.TIME_LIMIT] * 2


def test_a_script_that_fails_beside_a_silent_node_is_lost(script):
    script.report("b", 1, is_first=True, log_end="9")
    script.report("a", is_first=False)
    first, second = script.tasks("FAILED").values()
    assert (first.exit.message, first.log_end, second.log_end) == ("a stopped answering", "9", "")
    assert script.causes("PENDING", restarts=1) == [Cause.LOST] * 2


@pytest.mark.parametrize("content", ["", "[", "[" * 100_000, '{"tasks": 1}', "null", "\0\xff"], ids=len)
def test_a_report_that_is_none_counts_as_missing(gang, content):
    (gang.record.folder.path / "a/report.json").write_text(content)
    assert gang.tasks()["w-0"].started_at is None


def test_a_report_keeps_to_what_an_agent_says(gang):
    gang.report("a", 10**30 + 1, peak_memory=10**30, chore="x", node="b", pod=["a", "b"])
    gang.report("b", started_at=float("nan"))
    tasks = gang.tasks("FAILED")
    assert (tasks["w-0"].exit.code, tasks["w-0"].peak_memory) == (1, 2**62)
    assert (tasks["w-0"].chore, tasks["w-0"].node, tasks["w-0"].pod) == ("", "", None)
    assert tasks["w-1"].started_at is None


def test_no_link_or_pipe_in_the_folder_is_read_or_written_through(gang, tmp_path):
    (private := tmp_path / "private").mkdir()
    for name in ("agent.txt", "0.log"):
        (private / name).write_text("the admin's token")
    folder = gang.record.folder
    for name in ("agent.txt", "0.log", "stop 0"):
        (folder.path / "a" / name).symlink_to(private / name)
    os.mkfifo(folder.path / "a/report.json")
    (folder.path / "b").rmdir()
    (folder.path / "b").symlink_to(private)
    (folder.path / "stop 0").symlink_to(private / "made")
    assert folder.last_line("a", "agent.txt") == folder.last_line("b", "agent.txt") == ""
    assert folder.read("a", "report.json") is None
    with pytest.raises(OSError, match="symbolic links"):
        log_spool.read(folder.path / "a", 0, 100)
    folder.mark("stop 0")
    folder.write("a", "agent.txt", content=1)
    folder.remove()
    assert not folder.path.exists()
    assert {path.read_text() for path in private.iterdir()} == {"the admin's token"}
