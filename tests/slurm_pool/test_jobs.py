"""People's jobs on a real Slurm, through the server and the CLI."""

import json
import os
import shutil
import time
from pathlib import Path

import pytest

from tests.frameworks.real_frameworks import EXAMPLES, environment_of
from tests.frameworks.test_pytorch import assert_trained_together
from tests.slurm_pool.cluster import LOGS, NODES, SERVER, SLURM_STATE
from tests.slurm_pool.user_checks import ended, outcomes, printed
from tests.support.documents import job, until
from tests.support.wait import eventually

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("nothing_is_left")]

ALLOWED_GPUS = "$(for gpu in /dev/nvidia?; do test -r $gpu && printf %s ${gpu#/dev/nvidia}; done)"


def test_a_pytorch_gang_trains_together_on_two_nodes(lab, project):
    shutil.copy(EXAMPLES / "pytorch/train.py", project)
    options = ["--workers", 2, "--gpu", 3, "--framework", "pytorch", "--name", "ddp"]
    env = environment_of("pytorch") | {"TMPDIR": str(project)}
    ran = lab.ada.cli("run", *options, "python", "train.py", cwd=project, env=env)
    assert_trained_together(ran.stdout, ranks=2)
    [listed] = [listed for listed in lab.server.client.jobs() if listed.name == "ddp"]
    assert len({task.node for task in lab.server.client.job(listed.id).tasks}) == 2


def uneven_gang(project):
    """It needs some of every node."""
    roles = {
        "chief": {"resources": {"cpu": 4, "memory": "4Gi", "gpu": 4}, "gpu_model": "a100"},
        "worker": {"replicas": 3, "resources": {"cpu": 2, "memory": "1Gi", "gpu": 2}, "gpu_model": "a100"},
        "reader": {"resources": {"cpu": 1, "memory": "512Mi", "gpu": 1}, "gpu_model": "t4"},
    }
    command = f"echo $MUSTER_ROLE $CUDA_VISIBLE_DEVICES >>ran; {until('gate')}"
    return {"name": "uneven", "command": command, "workdir": str(project), "roles": roles}


def assert_starts_whole(lab, slurm, project, job_id):
    lab.server.reach(job_id, "running")
    eventually(lambda: (project / "ran").exists() and len((project / "ran").read_text().splitlines()) == 5)
    ran = [line.split() for line in (project / "ran").read_text().splitlines()]
    sizes = sorted((role, len(gpus.split(","))) for role, gpus in ran)
    assert sizes == [("chief", 4), ("reader", 1), *[("worker", 2)] * 3]
    assert sorted(slurm.queue("%C %m")) == [["3", "1.50G"], ["4", "2G"], ["4", "4G"]]
    (project / "gate").touch()
    assert ended(lab, job_id).state == "succeeded"


def test_a_gang_waits_in_muster_while_a_job_of_slurms_own_has_a_nodes_gpu(lab, slurm, project):
    outside = slurm.submit("--nodelist=node2", "--gres=gpu:1", "--wrap=sleep 1000", account="bob")
    eventually(lambda: [node.name for node in lab.server.client.nodes() if node.external] == ["node2"])
    assert "bob" in lab.ada.cli("nodes").stdout
    job_id = lab.ada.submit(uneven_gang(project))
    eventually(lambda: lab.server.client.job(job_id).waiting.blockers)
    assert "GPU" in lab.ada.cli("why", job_id).stdout
    assert (slurm.queue("%u"), lab.server.client.job(job_id).attempts) == ([["bob"]], [])
    slurm.output("scancel", outside)
    assert_starts_whole(lab, slurm, project, job_id)


@pytest.fixture
def overtaken(project):
    """Just before Muster's first sbatch for node2, someone else's takes a GPU there."""
    script = f"""#!/bin/sh
case "$*" in *node2*)
    mkdir {project}/once 2>/dev/null && /usr/bin/sbatch --job-name=outside --nodelist=node2 --gres=gpu:1 \\
        --output=/dev/null --wrap='sleep 1000' >/dev/null
esac
exec /usr/bin/sbatch "$@"
"""
    (first_on_path := Path("/usr/local/bin/sbatch")).write_text(script)
    first_on_path.chmod(0o755)
    yield
    first_on_path.unlink()


def test_no_task_of_a_gang_starts_if_slurm_gives_one_nodes_room_away_first(lab, slurm, project, overtaken):
    client, job_id = lab.server.client, lab.ada.submit(uneven_gang(project))
    eventually((project / "once").exists, lambda: client.job(job_id))
    eventually(lambda: client.job(job_id).state in ("queued", "reserving"), lambda: client.job(job_id))
    eventually(lambda: slurm.queue("%j %T") == [["outside", "RUNNING"]], slurm.queue)
    assert not (project / "ran").exists()
    slurm.output("scancel", "--name=outside")
    assert_starts_whole(lab, slurm, project, job_id)


def test_tasks_run_as_their_owners_with_only_their_gpus_and_none_of_slurms_variables(lab, slurm):
    report = f"echo $(id -un) $(id -Gn) $HOME {ALLOWED_GPUS}; env; echo reported; sleep 1000"
    with_gpu = job(report, gpu=1, role={"gpu_model": "t4"})
    ids = {person.name: person.submit(with_gpu) for person in (lab.ada, lab.bob)}
    without_gpu = lab.bob.submit(job(report))
    gpus = []
    for name, job_id in ids.items():
        first, *variables = printed(lab, job_id, "reported").splitlines()
        *identity, allowed = first.split()
        assert identity == [name, name, "muster-users", f"/home/{name}"]
        assert [line for line in variables if line.startswith(("SLURM", "SBATCH", "SRUN"))] == []
        assert lab.server.client.job(job_id).tasks[0].node == "node3"
        gpus.append(allowed)
    assert sorted(gpus) == ["2", "3"]
    assert printed(lab, without_gpu, "reported").splitlines()[0] == "bob bob muster-users /home/bob"
    assert sorted(slurm.queue("%u")) == [["ada"], ["bob"], ["bob"]]


def test_a_task_is_killed_above_its_memory_and_is_told_why(lab):
    fill = ["--", "python", "-c", "import sys; print(len(b'x' * (int(sys.argv[1]) << 20)) >> 20)"]
    below = lab.ada.begin("run", "--memory", "512Mi", *fill, 400)
    assert "memory" in lab.ada.cli("run", "--memory", "512Mi", *fill, 700, status=137).stderr
    assert (below.communicate()[0], below.returncode) == ("400\n", 0)


def test_a_job_runs_in_place_on_a_node_with_its_callers_variables(lab, project):
    script = "echo $(hostname) $PWD $MINE; echo made >here; exit 7"
    ran = lab.ada.cli("run", "--", "sh", "-c", script, cwd=project, env={"MINE": "hers"}, status=7)
    node, *rest = ran.stdout.split()
    assert (node in NODES, rest) == (True, [str(project), "hers"])
    assert ((project / "here").read_text(), (project / "here").owner()) == ("made\n", "ada")


def test_a_folder_that_nodes_lack_has_to_be_sent_and_each_nodes_outputs_come_back(lab, slurm, project):
    folder = slurm.shell("cd $(mktemp -d); echo code >train.py; pwd", account="ada").strip()
    script = "cat train.py - >$MUSTER_OUTPUT/$(hostname) <<END\n$MUSTER_ROLE\nEND"
    options = ["--detach", "--framework=generic", "--workers", 2, "--gpu", 4, "--gpu-model", "a100"]
    assert "send a copy with --upload" in lab.ada.cli("run", "true", cwd=folder, status=1).stderr
    job_id = int(lab.ada.cli("run", "--upload", *options, "--", "sh", "-c", script, cwd=folder).stdout)
    lab.ada.cli("wait", job_id)
    lab.ada.cli("download", job_id, project / "got")
    got = {path.name: path.read_text() for path in (project / "got").iterdir()}
    assert got == dict.fromkeys(("node1", "node2"), "code\nworker\n")


def test_a_secret_reaches_its_task_and_nobody_else_and_no_file_keeps_it(lab, slurm, project):
    secret = os.urandom(12).hex()
    lab.ada.cli("secret", "set", "TOKEN", stdin=secret)
    (project / "train.py").write_text("private code")
    script = "echo $TOKEN | rev; echo private output >$MUSTER_OUTPUT/model; echo private log; sleep 1000"
    (project / "run.sh").write_text(script)
    options = ["--upload", "--detach", "--secret", "TOKEN", "--framework=generic", "--workers", 2, "--gpu", 3]
    job_id = int(lab.ada.cli("run", *options, "sh", "run.sh", cwd=project).stdout)
    for task in ("worker-0", "worker-1"):
        assert printed(lab, job_id, "private log", task).split()[0] == secret[::-1]

    def files_with(text, *folders, **options):
        # grep gets the text from its input, so that ps does not show it.
        return slurm.run("grep", "-rlsFf-", "--devices=skip", *folders, input=text, **options).stdout.split()

    assert secret not in slurm.shell("ps -eww -o args; scontrol -d show jobs; scontrol show steps")
    assert files_with(secret, SLURM_STATE.parent, LOGS, "/home") == []
    for on in (SERVER, *NODES):
        own_disk = ["/dev/shm", "/var/tmp", *slurm.shell("find /tmp -maxdepth 1 -user ada", on=on).split()]
        assert files_with(secret, *own_disk, on=on) == []
        for text in ("private code", "private output", "private log"):
            assert files_with(text, "/home", *own_disk, on=on, account="bob") == []
            assert files_with(text, "/home/.muster", "/home/ada/muster-jobs", *own_disk, on=on)
    assert slurm.run("ls", *Path("/home/.muster/accounts/ada").iterdir(), account="bob").returncode
    assert "You may not" in lab.bob.cli("logs", job_id, status=1).stderr


def test_setup_runs_once_on_each_node_before_any_command_and_logs_are_live(lab, project):
    # Setups in one folder take turns, in either order. The second waits.
    setup = f"hostname >>set-up; echo setting up; [ $(wc -l <set-up) = 1 ] || {{ {until('first')}; }}"
    script = f"echo >>began; echo $(sort set-up); {until('second')}; echo done"
    options = ["--framework=generic", "--workers", 4, "--gpu", 2, "--gpu-model", "a100", "--setup", setup]
    # That leaves node1 and node2.
    lab.server.client.drain("node3")
    try:
        run = lab.ada.begin("run", *options, "--", "sh", "-c", script, cwd=project)
        lines = (line.partition("] ")[2] for line in run.stdout if "muster" not in line.lower())
        assert [next(lines), next(lines)] == ["setting up\n"] * 2
        assert not (project / "began").exists()
        (project / "first").touch()
        assert [next(lines) for _ in range(4)] == ["node1 node2\n"] * 4
        (project / "second").touch()
        assert (list(lines), run.wait()) == (["done\n"] * 4, 0)
    finally:
        lab.server.client.resume("node3")


CHECKPOINTING = """
import os, pathlib, signal, sys, time
saved = pathlib.Path(os.environ["MUSTER_OUTPUT"], os.environ["MUSTER_INDEX"])
if saved.exists():
    sys.exit(print("resumed from", saved.read_text()))
def save(*_):
    time.sleep(float(sys.argv[1]))
    sys.exit(saved.write_text(f"step {41 + int(saved.name)}") and 1)
signal.signal(signal.SIGUSR1, save)
print("training")
time.sleep(1000)
"""


def test_a_preempted_gang_saves_for_longer_than_slurms_killwait_and_resumes(lab, slurm):
    client = lab.server.client
    queues = [{"name": "default"}, {"name": "owners", "guaranteed": {"gpu": 8}}]
    client.replace_queue_tree({"queues": queues})
    whole_nodes = {"replicas": 2, "gpu": 4, "role": {"gpu_model": "a100"}}
    kill_wait = int(slurm.shell("scontrol show config | grep KillWait").split()[2])
    command = [shutil.which("python"), "-c", CHECKPOINTING, str(kill_wait + 1)]
    victim = lab.ada.submit(job(command, queue="default", stop_signal="SIGUSR1", grace="1m", **whole_nodes))
    for task in ("worker-0", "worker-1"):
        printed(lab, victim, "training", task)
    assert outcomes(ended(lab, lab.bob.submit(job("true", queue="owners", **whole_nodes)))) == ["succeeded"]
    assert outcomes(ended(lab, victim)) == ["preempted", "succeeded"]
    for index in (0, 1):
        assert printed(lab, victim, "resumed", f"worker-{index}") == f"resumed from step {41 + index}\n"


def test_the_controller_gets_no_more_questions_for_twelve_jobs_than_for_one(lab, slurm):
    def questions_a_second(jobs):
        documents = json.dumps([job(queue="default")] * jobs)
        for reply in json.loads(lab.ada.cli("apply", "-f", "-", "--json", stdin=documents).stdout):
            lab.server.reach(reply["id"], "running")
        began, before = time.monotonic(), sum(slurm.rpcs().values())
        time.sleep(4)
        return (sum(slurm.rpcs().values()) - before) / (time.monotonic() - began)

    rates = [questions_a_second(1), questions_a_second(11)]
    assert len(slurm.queue()) == 12
    # At most a squeue and an scontrol each second, of two requests each, and now and then the settings.
    assert all(0 < rate <= 6 for rate in rates), rates
