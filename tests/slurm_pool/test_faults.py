"""What happens to people's jobs when a part of the cluster fails, or an owner goes around Muster."""

import signal
import sys
from contextlib import suppress

import pytest

from tests.slurm_pool.cluster import NODES, SERVER, SLURM_STATE
from tests.slurm_pool.user_checks import ended, leftovers, outcomes, printed
from tests.support.documents import job, until
from tests.support.wait import eventually

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("nothing_is_left")]

TASKS = ("worker-0", "worker-1")


def running_gang(lab, project, first=":", then="echo finished", **keys):
    """Two tasks on two nodes, which wait for the file `gate`. Returns the job."""
    command = f"{first}; echo started; {until('gate')}; {then}"
    job_id = lab.ada.submit(job(command, replicas=2, gpu=2, cpu=10, workdir=str(project), **keys))
    for task in TASKS:
        printed(lab, job_id, "started", task)
    return lab.server.reach(job_id, "running")


def assert_finishes_undisturbed(lab, project, gang):
    (project / "gate").touch()
    assert outcomes(ended(lab, gang.id)) == ["succeeded"]
    assert [printed(lab, gang.id, "finished", task) for task in TASKS] == ["started\nfinished\n"] * 2


def saved_jobs():
    with suppress(FileNotFoundError):
        return (SLURM_STATE / "job_state").read_bytes()
    return b""


def cluster_state(lab):
    return lab.server.client.clusters()[0].state


def test_a_gang_outlives_a_crash_of_muster_of_slurmctld_and_of_each_slurmd(lab, slurm, project):
    gang = running_gang(lab, project)
    before = sorted(slurm.queue())
    # Slurm saves its state up to five seconds late. After an earlier crash, it kills the jobs itself.
    marks = [mark.encode() for [mark] in slurm.queue("%k")]
    eventually(lambda: all(mark in saved_jobs() for mark in marks))
    lab.server.stop(signal.SIGKILL)
    lab.server.start()
    slurm.restart_daemon(SERVER, signal.SIGKILL)
    for task, how in zip(gang.tasks, (signal.SIGTERM, signal.SIGKILL), strict=True):
        slurm.restart_daemon(task.node, how)
    # A job that has come and gone shows that Muster has heard from all of them since.
    assert outcomes(ended(lab, lab.bob.submit(job("true", replicas=3, gpu=2, cpu=6)))) == ["succeeded"]
    eventually(lambda: sorted(slurm.queue()) == before, slurm.queue)
    assert_finishes_undisturbed(lab, project, gang)


def test_a_silent_controller_ends_no_job_and_a_new_one_waits_for_it(lab, slurm, project):
    gang = running_gang(lab, project)
    with slurm.frozen():
        late = lab.bob.submit(job(f"echo ran >>{lab.bob.folder}/{project.name}"))
        eventually(lambda: cluster_state(lab) != "up", lambda: cluster_state(lab))
        assert "timed out" in slurm.run("squeue").stderr
        job_now = lab.server.client.job(gang.id)
        assert (job_now.state, outcomes(job_now)) == ("running", [None])
    assert ended(lab, late).state == "succeeded"
    assert (lab.bob.folder / project.name).read_text() == "ran\n"
    assert_finishes_undisturbed(lab, project, gang)


def test_jobs_that_slurm_has_forgotten_get_their_true_results_and_logs(lab, slurm, project):
    good = running_gang(lab, project)
    bad = lab.ada.submit(job(f"{until(project / 'gate')}; echo No data; exit 5"))
    lab.server.reach(bad, "running")
    lab.server.stop()
    try:
        (project / "gate").touch()
        eventually(lambda: not slurm.queue("%i", "--states=all"), slurm.queue)
    finally:
        lab.server.start()
    assert_finishes_undisturbed(lab, project, good)
    assert "exited with code 5: No data" in lab.ada.cli("wait", bad, status=5).stdout


def test_a_cancel_stops_a_gang_while_the_controller_is_down(lab, slurm, project):
    gang = running_gang(lab, project)
    with slurm.stopped():
        lab.ada.cli("cancel", gang.id)
        eventually(lambda: "gate" not in slurm.output("ps", "-eww", "-o", "args"))
    assert outcomes(ended(lab, gang.id)) == ["cancelled"]


@pytest.mark.parametrize("fault", ["powered_off", "cut_off"])
def test_a_lost_node_requeues_only_its_gang_even_if_a_peer_fails_first(lab, slurm, project, fault):
    crash = (
        f"[ $MUSTER_ATTEMPT$MUSTER_INDEX != 11 ] || ({until('lost')}; echo Connection reset; kill $$) &\n:"
    )
    gang, client = running_gang(lab, project, first=crash), lab.server.client
    client.drain(lost := gang.tasks[0].node)
    bystander = lab.ada.submit(job(until(project / "gate")))
    lab.server.reach(bystander, "running")
    client.resume(lost)
    with getattr(slurm, fault)(lost):
        # A node that is only cut off can still write to /home here, so its gang seems whole.
        if fault == "powered_off":
            (project / "lost").touch()
            printed(lab, gang.id, "Connection reset", "worker-1", attempt=1)
        eventually(lambda: outcomes(client.job(gang.id)) == ["node_lost", None], lambda: client.job(gang.id))
        again = lab.server.reach(gang.id, "running")
        assert {task.node for task in again.tasks} == set(NODES) - {lost}
        assert lost in again.attempts[0].reason
    eventually(lambda: not any(left.startswith(lost) for left in leftovers(slurm)), lambda: leftovers(slurm))
    (project / "gate").touch()
    assert outcomes(ended(lab, gang.id)) == ["node_lost", "succeeded"]
    assert outcomes(ended(lab, bystander)) == ["succeeded"]


def test_an_owners_scancel_of_one_nodes_job_cancels_the_gang_and_lets_each_task_save(lab, slurm, project):
    gang = running_gang(lab, project, first="trap 'echo saved; exit' TERM", retries=1)
    [one], _ = slurm.queue("%i")
    slurm.output("scancel", one, account="ada")
    cancelled = ended(lab, gang.id)
    assert (outcomes(cancelled), f"its Slurm job {one}" in cancelled.reason) == (["cancelled"], True)
    for task in TASKS:
        printed(lab, gang.id, "saved", task)


def test_a_gang_whose_agent_is_killed_is_requeued(lab, slurm, project):
    node = (gang := running_gang(lab, project)).tasks[0].node
    agent = slurm.output("pgrep", "--uid", "ada", "--oldest", on=node)
    slurm.shell(f"kill -KILL {agent}", on=node, account="ada")
    eventually(lambda: outcomes(lab.server.client.job(gang.id))[0], lambda: lab.server.client.job(gang.id))
    (project / "gate").touch()
    assert outcomes(ended(lab, gang.id)) == ["node_lost", "succeeded"]


@pytest.mark.parametrize("how", ["TERM", "KILL"])
def test_an_owner_who_ends_their_python_processes_by_name_ends_only_their_python_job(
    lab, slurm, project, how
):
    gang = running_gang(lab, project)
    training = lab.ada.submit(job([sys.executable, "-c", "import time; print('started'); time.sleep(1000)"]))
    printed(lab, training, "started")
    for node in NODES:
        # The processes that `pkill python` would choose on this node, all of which are this test's.
        if pids := slurm.run("pgrep", "--uid", "ada", "python", on=node).stdout.split():
            slurm.run("sh", "-c", f"kill -{how} {' '.join(pids)}", on=node, account="ada")
    killed = ended(lab, training)
    assert (outcomes(killed), f"killed by SIG{how}" in killed.reason) == (["failed"], True)
    assert_finishes_undisturbed(lab, project, gang)
