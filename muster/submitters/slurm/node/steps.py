"""The steps of a Slurm script: what its `srun` commands start. They are not below the script's supervisor.

As a program, it signals this node's steps: `stop SIGNAL GRACE` gracefully, `warn SIGNAL` only their tasks.
"""

import os
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from muster.submitters.graceful_stop import GracefulStop
from muster.submitters.process_tree import Process, ProcessTree

OWN_STEP = "MUSTER_OWN_STEP"
"""Set in the steps that Muster starts, such as the agents on all but a script's first node."""
NEW_JOB_ID = "MUSTER_NEW_SLURM_JOB"
"""Tells a script's first process that the Slurm job of the attempt before could not be kept."""


def agent_command(module: str) -> list[str]:
    return [sys.executable, "-I", "-X", "utf8", "-m", module]


def srun_on_nodes(nodes: Sequence[str], argv: Sequence[str], path: str) -> "subprocess.Popen[bytes]":
    """Run a command once on each node, as a step that takes nothing from the script's own."""
    # The job's other variables would be read as options.
    env = {name: os.environ[name] for name in ("SLURM_JOB_ID", "SLURM_CONF") if name in os.environ}
    options = [f"--nodelist={','.join(nodes)}", f"--nodes={len(nodes)}", f"--ntasks={len(nodes)}"]
    options += ["--overlap", "--whole", "--mpi=none", "--kill-on-bad-exit=0", "--wait=0", "--quiet"]
    command = ["srun", *options, "--job-name=muster", "--chdir=/", *argv]
    return subprocess.Popen(command, env=env | {"PATH": path, OWN_STEP: "1"}, stdin=subprocess.DEVNULL)


def step_roots(job_id: str) -> list[int]:
    """The pid of the slurmstepd of each of the script's steps on this node."""
    roots, of_job = set(), f"SLURM_JOB_ID={job_id}".encode()
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if folder.stat().st_uid != os.getuid() or not (process := Process.read(int(folder.name))):
                continue
            if Path(f"/proc/{process.parent}/comm").read_text().strip() == "slurmstepd":
                env = (folder / "environ").read_bytes().split(b"\0")
                # Not SLURM_STEP_ID, which newer releases give the batch script too.
                is_step = any(entry.startswith(b"SLURM_STEP_NODELIST=") for entry in env)
                if is_step and of_job in env and f"{OWN_STEP}=1".encode() not in env:
                    roots.add(process.parent)
    return sorted(roots)


def main(action: str, number: str, grace: str = "0") -> None:
    for root in step_roots(os.environ["SLURM_JOB_ID"]):
        if action == "stop":
            threading.Thread(target=GracefulStop(root, float(grace), int(number)).run).start()
        else:
            for task in ProcessTree().children(root):
                task.send(int(number))


if __name__ == "__main__":
    main(*sys.argv[1:])
