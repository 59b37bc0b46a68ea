"""Slurm scripts, submitted with `muster sbatch`, in one real allocation."""

import os
import shlex
import signal
import sys
from pathlib import Path
from textwrap import dedent

import pytest

from tests.slurm.scripts import script_job
from tests.slurm_pool.cluster import NODES
from tests.slurm_pool.user_checks import assert_nothing_is_left, ended, outcomes, printed
from tests.support.documents import job
from tests.support.wait import eventually

pytestmark = pytest.mark.usefixtures("slurm")

SAVES_ON = """
import os, signal, sys, time
def save(*_):
    time.sleep(0.5)
    print("saved", os.environ["SLURM_PROCID"], flush=True)
    sys.exit()
signal.signal(signal.SIG{}, save)
print("ready", flush=True)
time.sleep(600)
"""


def saving(name):
    return shlex.join([sys.executable, "-S", "-c", SAVES_ON.format(name)])


@pytest.fixture
def sbatch(lab):
    def submit(options, script):
        text = "#!/bin/bash\n" + "".join(f"#SBATCH {option}\n" for option in options.split()) + dedent(script)
        return int(lab.ada.cli("sbatch", "--parsable", stdin=text).stdout)

    return submit


def log(lab, job_id):
    return lab.server.client.log(job_id).text


def until_ready(lab, job_id, tasks):
    eventually(lambda: log(lab, job_id).count("ready") == tasks, lambda: log(lab, job_id))


def test_it_prints_what_it_prints_under_sbatch(lab, slurm, sbatch):
    options = "--nodes=2 --ntasks-per-node=2 --cpus-per-task=3 --gres=gpu:a100:2 --mem=1G --job-name=same"
    script = """
        echo $SLURM_JOB_NAME $SLURM_NNODES $SLURM_NTASKS $SLURM_TASKS_PER_NODE $SLURM_CPUS_PER_TASK
        echo $SLURM_SUBMIT_DIR
        echo $SLURM_CPUS_ON_NODE $SLURM_MEM_PER_NODE $CUDA_VISIBLE_DEVICES $SLURM_GPUS_ON_NODE $USER $PWD
        [ "$(scontrol show hostnames | head -1)" = "$(hostname)" ] && echo on the first node
        srun sh -c 'echo $SLURM_PROCID $SLURM_LOCALID $SLURM_NODEID $CUDA_VISIBLE_DEVICES $PWD' | sort
        srun hostname | sort -u | wc -l
    """
    lab.server.reach(job_id := sbatch(options, script), "succeeded")
    theirs, text = lab.ada.folder / "theirs.out", f"#!/bin/bash\n{script}"
    slurm.submit(*options.split(), f"-o{theirs}", account="ada", cwd=lab.ada.folder, input=text)
    slurm.wait_until_idle()
    assert log(lab, job_id) == (lab.ada.folder / f"slurm-{job_id}.out").read_text() == theirs.read_text()
    assert theirs.read_text().endswith(f"3 1 1 0,1 {lab.ada.folder}\n2\n")


def test_tasks_that_do_not_divide_among_the_nodes_each_get_their_gpu(lab, sbatch):
    script = (
        "srun sh -c 'echo $SLURM_PROCID $(ls /dev/nvidia? | while read f; do test -r $f && echo $f; done)'"
    )
    lab.server.reach(job_id := sbatch("--nodes=2 --ntasks=3 --gpus-per-task=1", script), "succeeded")
    lines = sorted(map(str.split, log(lab, job_id).splitlines()))
    assert [(line[0], len(line[1:])) for line in lines] == [("0", 1), ("1", 1), ("2", 1)]
    assert lines[0][1] != lines[1][1]


def test_srun_torchrun_sums_across_two_nodes(lab, sbatch):
    if not (python := Path(os.environ.get("TEST_FRAMEWORKS", "/none"), "pytorch/bin/python")).exists():
        pytest.skip("Run `make frameworks`.")
    (lab.ada.folder / "sum.py").write_text(
        "import torch, torch.distributed as d\n"
        "d.init_process_group('gloo')\n"
        "d.all_reduce(total := torch.tensor(d.get_rank() + 20))\n"
        "print('total', int(total))\n"
    )
    meeting = "--rdzv-backend c10d --rdzv-endpoint $(hostname):29500 --rdzv-id $SLURM_JOB_ID"
    script = f"srun {python} -m torch.distributed.run --nnodes 2 {meeting} sum.py"
    lab.server.reach(job_id := sbatch("--nodes=2 --mem=2G", script), "succeeded")
    assert log(lab, job_id).count("total 41") == 2


def test_its_exit_code_is_the_jobs(lab, sbatch):
    failed = lab.server.reach(sbatch("--nodes=2", "srun sh -c 'echo Error: no shard; exit 7'"), "failed")
    assert failed.exit_code == 7


def test_a_stop_lets_the_steps_on_every_node_save_before_the_trap(lab, sbatch):
    script = f"trap 'echo tidied; exit' TERM\nsrun {saving('TERM')}\necho went on"
    until_ready(lab, job_id := sbatch("--nodes=2", script), 2)
    assert lab.ada.cli("exec", job_id, "--task", "worker-1", "--", "whoami").stdout == "ada\n"
    lab.ada.cli("cancel", job_id)
    lab.server.reach(job_id, "cancelled")
    *saved, last = log(lab, job_id).splitlines()[2:]
    assert (sorted(saved), last) == (["saved 0", "saved 1"], "tidied")


def test_the_signal_before_the_time_limit_reaches_every_task(lab, sbatch):
    job_id = sbatch("--nodes=2 --time=1 --signal=USR1@55", f"srun {saving('USR1')}")
    lab.server.reach(job_id, "succeeded")
    assert log(lab, job_id).count("saved") == 2


def test_a_requeue_goes_back_to_musters_line_and_not_slurms(lab, slurm, sbatch):
    script = """
        echo attempt ${SLURM_RESTART_COUNT-0} of $SLURM_ARRAY_TASK_ID >>checkpoint-$SLURM_JOB_ID
        cat checkpoint-$SLURM_JOB_ID
        [ $SLURM_RESTART_COUNT ] && exit
        scontrol requeue ${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
        sleep 600
    """
    lab.server.reach(job_id := sbatch("--array=4", script), "succeeded")
    lines = (lab.ada.folder / f"slurm-{job_id}_4.out").read_text().splitlines()
    assert [line for line in lines if "attempt" in line] == ["attempt 0 of 4"] * 2 + ["attempt 1 of 4"]
    slurm.wait_until_idle()


def test_a_retry_has_the_same_slurm_job_id(lab):
    job_id = lab.ada.submit(script_job("echo $SLURM_JOB_ID; [ $SLURM_RESTART_COUNT ]", retries=1))
    assert outcomes(ended(lab, job_id)) == ["failed", "succeeded"]
    assert int(lab.server.client.log(job_id, attempt=1).text) == int(log(lab, job_id))


def test_a_script_that_slurm_cancels_has_not_succeeded(lab, slurm, sbatch):
    until_ready(lab, job_id := sbatch("--nodes=2", f"srun {saving('TERM')}\nexit 0"), 2)
    slurm.output("scancel", "--user=ada")
    assert "someone cancelled its Slurm job" in lab.server.reach(job_id, "cancelled").reason


def test_a_script_that_loses_a_node_runs_again(lab, slurm, sbatch):
    script = """
        [ -e begun-$SLURM_JOB_ID ] && exit
        touch begun-$SLURM_JOB_ID
        srun --kill-on-bad-exit sh -c 'echo ready $(hostname); sleep 600'
    """
    until_ready(lab, job_id := sbatch("--nodes=2", script), 2)
    with slurm.powered_off(max(log(lab, job_id).split()[1::2])):
        lab.server.reach(job_id, "succeeded")


@pytest.fixture
def preempt(lab, slurm):
    """Preempts a script once it is ready. Returns the ids of its Slurm job and of the job in its place."""
    client = lab.server.client
    client.replace_queue_tree({"queues": [{"name": "default"}, {"name": "owed", "guaranteed": {"gpu": 8}}]})

    def preempt(job_id):
        printed(lab, job_id, "ready")
        other = lab.server.reach(lab.bob.submit(job(queue="owed", replicas=2, gpu=4)), "running").id
        return eventually(lambda: slurm.queue("%i", "--states=SPECIAL_EXIT"), slurm.queue)[0][0], other

    yield preempt
    assert_nothing_is_left(lab, slurm)
    client.replace_queue_tree({"queues": [{"name": "default"}]})


FIRST_WAITS = "[ $SLURM_RESTART_COUNT ] || { echo ready; sleep 600; }\n"


def test_it_has_the_same_slurm_job_id_after_a_preemption_on_other_nodes(lab, sbatch, preempt):
    script = "srun sh -c 'echo $SLURM_JOB_ID $(hostname) $CUDA_VISIBLE_DEVICES' | sort"
    kept, other = preempt(job_id := sbatch("-pdefault --nodes=2 --gres=gpu:a100:1", FIRST_WAITS + script))
    closed = lab.server.client.job(job_id).tasks[0].node
    lab.server.stop(signal.SIGKILL)
    lab.server.start().client.drain(closed)
    lab.bob.cli("cancel", other)
    done = ended(lab, job_id)
    lab.server.client.resume(closed)
    assert outcomes(done) == ["preempted", "succeeded"]
    assert log(lab, job_id) == "".join(f"{kept} {node} 0\n" for node in NODES if node != closed)


def test_its_slurm_job_goes_if_it_is_cancelled_while_it_waits(lab, slurm, sbatch, preempt):
    kept, _ = preempt(job_id := sbatch("-pdefault --nodelist=node1 --gres=gpu:1", FIRST_WAITS))
    lab.ada.cli("cancel", job_id)
    eventually(lambda: [kept] not in slurm.queue("%i"), slurm.queue)


@pytest.mark.parametrize(
    ("change", "is_left"),
    # After a crash, another job may have its id. And only an admin can release what an admin has held.
    [("Comment=another job", True), ("Priority=0", False)],
)
def test_it_gets_a_new_slurm_job_and_says_so_if_its_own_is_of_no_use(
    lab, slurm, sbatch, preempt, change, is_left
):
    kept, other = preempt(
        job_id := sbatch("-pdefault --nodelist=node1 --gres=gpu:1", FIRST_WAITS + "echo $SLURM_JOB_ID")
    )
    slurm.output("scontrol", "update", f"JobId={kept}", change)
    lab.bob.cli("cancel", other)
    assert outcomes(ended(lab, job_id)) == ["preempted", "succeeded"]
    note, new = log(lab, job_id).splitlines()
    assert note.endswith(f"SLURM_JOB_ID is now {new}.")
    assert ([kept] in slurm.queue("%i")) == is_left
    slurm.run("scancel", kept)
