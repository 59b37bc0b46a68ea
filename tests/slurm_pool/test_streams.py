"""`muster exec`, `port-forward` and `shell`, and readings, through the server and on real Slurm nodes."""

import re
import signal
import sys
from pathlib import Path
from textwrap import dedent
from types import SimpleNamespace

import pynvml
import pytest

from muster.client import ApiError, Client
from tests.slurm_pool.cluster import NODES, Cluster
from tests.slurm_pool.lab import running_lab
from tests.slurm_pool.user_checks import ended, printed
from tests.stories import stream_checks
from tests.stories.stream_checks import DIGEST_SERVER, EVERY_BYTE, digest, run
from tests.stories.terminal import Terminal
from tests.stories.test_exec_and_port_forward import ask_digest
from tests.support.wait import PATIENCE, eventually

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("nothing_is_left")]

# As the driver does, it lists only the cards that the device cgroup allows. Card N is 10 * N percent busy.
NVML_OF_A_NODE = """
def _nvmlGetFunctionPointer(name): raise NVMLError(NVML_ERROR_NOT_SUPPORTED)
def _cards(): return [n for n in range(4) if os.access(f"/dev/nvidia{n}", os.R_OK)]
nvmlInit = lambda: None
nvmlDeviceGetCount = lambda: len(_cards())
nvmlDeviceGetHandleByIndex = lambda index: _cards()[index]
nvmlDeviceGetUUID = nvmlDeviceGetName = lambda card: f"GPU-{card}"
nvmlDeviceGetUtilizationRates = lambda card: c_nvmlUtilization_t(gpu=10 * card)
nvmlDeviceGetMemoryInfo = lambda card, version=None: c_nvmlMemory_t(total=40 << 30, used=card << 32)
"""


@pytest.fixture(scope="module")
def lab():
    (fake := Path("/home/pynvml.py")).write_text(Path(pynvml.__file__).read_text() + NVML_OF_A_NODE)
    cluster = Cluster()
    for node in NODES:
        cluster.output("mount", "--bind", fake, pynvml.__file__, on=node)
    with running_lab(cluster, sample_interval=0.5) as lab:
        with Client(lab.server.url, lab.server.client.create_token("ada").token) as lab.client:
            yield lab
        lab.server.assert_healthy()
    for node in NODES:
        cluster.output("umount", "--lazy", pynvml.__file__, on=node)


@pytest.fixture
def gang(lab):
    """Two tasks that listen, each on a node of its own."""
    role = {"replicas": 2, "resources": {"gpu": 3, "memory": "1Gi"}, "gpu_model": "a100", "ports": ["web"]}
    command = [sys.executable, "-c", DIGEST_SERVER, "127.0.0.1"]
    job_id = lab.client.submit({"name": "gang", "command": command, "roles": {"worker": role}}).id
    tasks = lab.server.reach(job_id, "running").tasks
    for task in tasks:
        printed(lab, job_id, "listening", task.name)
    return SimpleNamespace(id=job_id, first=tasks[0], second=tasks[1])


def test_a_command_runs_in_its_task_as_on_a_workstation(lab, gang):
    script = "echo $(hostname) $(whoami) $MUSTER_INDEX $CUDA_VISIBLE_DEVICES; grep -c job_ /proc/self/cgroup"
    ran = lab.ada.cli("exec", gang.id, "--task", "worker-1", "--", "sh", "-c", script)
    assert ran.stdout == f"{gang.second.node} ada 1 0,1,2\n3\n"
    stream_checks.check_pipes(lab.client, gang.id)
    stream_checks.check_leaving_ends_the_command(lab.client, gang.id)
    stream_checks.check_ctrl_c_without_a_terminal(lab.ada, gang.id)
    with Terminal(lab.ada, "exec", gang.id, "--task", "worker-1") as terminal:
        stream_checks.check_terminal(terminal)
    with lab.client.exec(gang.id, ["sleep", "1000"]) as stream:
        lab.client.cancel(gang.id)
        with pytest.raises(ApiError, match="worker-0 has ended, or is being stopped"):
            stream.wait()


def test_streams_need_no_controller_and_work_after_a_restart_of_muster(lab, slurm, gang):
    cli = lab.ada.begin("port-forward", gang.id, "0:web", "--task", "worker-1")
    port = int(re.search(r":(\d+)/\n", cli.stdout.readline())[1])
    assert ask_digest(port, EVERY_BYTE) == digest(EVERY_BYTE)
    with pytest.raises(ApiError, match="worker-1 does not listen on port 6818"):
        lab.client.connect_to_port(gang.id, 6818, task="worker-1")
    with slurm.stopped():
        lab.server.stop(signal.SIGKILL)
        lab.server.start()
        assert ask_digest(port, b"again") == digest(b"again")
        assert run(lab.client, gang.id, "hostname").stdout.decode() == f"{gang.first.node}\n"
    cli.send_signal(signal.SIGINT)
    cli.communicate(timeout=PATIENCE)


def test_a_shell_on_the_servers_machine_opens_on_a_node_with_the_callers_folder(lab, project):
    with Terminal(lab.ada, "shell", cwd=project, env={"MINE": "x"}) as terminal:
        terminal.expect(r"this shell has 1 GPU(?s:.*)[#$] ")
        node, *words = terminal.ask("$(hostname) $(whoami) $PWD $MINE $CUDA_VISIBLE_DEVICES").split()
        assert (node in NODES, words) == (True, ["ada", str(project), "x", "0"])
        stream_checks.check_terminal(terminal)
        assert "its devices are free" in terminal.text
    assert next(lab.client.jobs(search="shell")).state == "succeeded"


def test_a_shell_whose_cli_is_killed_frees_its_node(lab):
    with Terminal(lab.ada, "shell") as terminal:
        terminal.expect(r"this shell has(?s:.*)[#$] ")
        terminal.ask("$(trap '' HUP TERM; sleep 1000 >/dev/null &)")
    ended(lab, next(lab.client.jobs(search="shell")).id)


def test_an_idle_shell_is_stopped_for_a_job_that_waits(lab):
    lab.server.client.edit_queue("root.default", {"idle_timeout": 1})
    try:
        with Terminal(lab.ada, "shell", "--gpu-model", "a100") as terminal:
            terminal.expect(r"this shell has(?s:.*)[#$] ")
            role = {"replicas": 5, "resources": {"gpu": 2}, "gpu_model": "a100"}
            job_id = lab.client.submit({"name": "all", "command": "true", "roles": {"w": role}}).id
            assert (terminal.exit_code(), "idle" in terminal.text) == (1, True), terminal.text
    finally:
        lab.server.client.edit_queue("root.default", {"idle_timeout": None})
    lab.server.reach(job_id, "succeeded")


def readings_of(lab, job_id, is_wanted):
    def wanted():
        found = [task.reading for task in lab.client.job(job_id).tasks]
        return all(one and one.cpu is not None and is_wanted(one) for one in found) and found

    return eventually(wanted, lambda: lab.client.job(job_id).tasks)


def test_each_task_has_the_readings_of_the_cards_that_slurm_gave_it(lab, slurm):
    slurm.submit("--nodelist=node1", "--gres=gpu:1", "--wrap=sleep 1000", account="bob")
    eventually(lambda: any(node.external for node in lab.client.nodes()))
    role = {"replicas": 9, "resources": {"gpu": 1, "memory": "1Gi"}, "gpu_model": "a100"}
    job_id = lab.client.submit({"name": "many", "command": "sleep 1000", "roles": {"w": role}}).id
    found = readings_of(lab, job_id, lambda reading: reading.utilization is not None)
    nodes = [task.node for task in lab.client.job(job_id).tasks]
    assert sorted(zip(nodes, (reading.utilization for reading in found), strict=True)) == [
        *(("node1", level) for level in (10, 20, 30)),
        *(("node2", level) for level in (0, 10, 20, 30)),
        *(("node3", level) for level in (0, 10)),
    ]
    slurm.output("scancel", "--user=bob")


def test_a_scripts_steps_count_in_its_readings_and_their_ports_can_be_reached(lab, project):
    (project / "serve.py").write_text(f"data = b'x' * (100 << 20)\n{DIGEST_SERVER}")
    script = f"""\
        #!/bin/sh
        #SBATCH --nodes=2 --mem=1G
        MUSTER_PORT_WEB=6006 srun {sys.executable} serve.py 127.0.0.1
    """
    job_id = int(lab.ada.cli("sbatch", "--parsable", stdin=dedent(script), cwd=project).stdout)
    printed(lab, job_id, "listening\nlistening")
    readings_of(lab, job_id, lambda reading: 100 << 20 < reading.host_memory < 150 << 20)
    for task in lab.client.job(job_id).tasks:
        assert run(lab.client, job_id, "hostname", task=task.name).stdout.decode() == f"{task.node}\n"
        assert lab.client.connect_to_port(job_id, 6006, task=task.name).communicate(b"a").stdout == digest(
            b"a"
        )
