"""A Slurm script's first process. It starts the script, and signals its steps on every node.

The real `srun` kills its tasks when it gets SIGTERM, so a stop must go to those tasks, and not to it.
"""

import json
import os
import pwd
import shlex
import shutil
import signal
import sys
import threading
from pathlib import Path
from typing import Any, NoReturn

from muster.submitters.graceful_stop import GracefulStop
from muster.submitters.local.slurm.allocation import (
    PASSED_ON,
    Allocation,
    Unsupported,
    exit_code,
    given_environment,
)
from muster.submitters.local.slurm.batch import running_script, wait_for_warning, write_script
from muster.submitters.process_tree import Process, ProcessTree
from muster.submitters.slurm.node import steps

# Each calls the real command, with the Slurm job's id in place of the array's name for it.
_IN_AN_ARRAY = """#!/bin/sh
for word; do
    shift
    case $word in
        {own}) word=$SLURM_JOB_ID ;;
        {array} | {array}_*) echo "$word is Muster's id, not Slurm's. See muster sweep --help." >&2; exit 1 ;;
    esac
    set -- "$@" "$word"
done
exec {real} "$@"
"""


class _Script:
    def __init__(self, orders: dict[str, Any]) -> None:
        self._orders, self._is_stopping = orders, False

    def run(self, arguments: list[str]) -> int:
        orders, env = self._orders, given_environment()
        for name in orders["unset"]:
            env.pop(name, None)
        if env.pop(steps.NEW_JOB_ID, None):
            print(
                f"[muster] This attempt has a new Slurm job, so SLURM_JOB_ID is now {env['SLURM_JOB_ID']}.",
                flush=True,
            )
        given = orders["allocation"]
        given["variables"] |= {"SLURM_JOB_USER": pwd.getpwuid(os.getuid()).pw_name}
        given["variables"] |= {"SLURMD_NODENAME": env["SLURMD_NODENAME"]}
        write_script(allocation := Allocation(**given, gpus=[]), orders["script"])
        if array := env.get("SLURM_ARRAY_JOB_ID"):
            env["PATH"] = f"{_wrap_commands(allocation, array, env)}:{env['PATH']}"
        with running_script(allocation, arguments, env) as script:
            # With a handler, this process is the only one that the supervisor signals.
            signal.signal(orders["stop_signal"], lambda *_: self._stop())
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [orders["stop_signal"]])
            if (wanted := orders["signal"]) and wait_for_warning(allocation, script, wanted["before"]):
                number = signal.Signals[wanted["name"]]
                print(f"[muster] The time limit is near. Sending {number.name}.", flush=True)
                script.send_signal(number) if wanted["to_script"] else self._signal_steps("warn", number)
            return script.wait()

    def _stop(self) -> None:
        if not self._is_stopping:
            self._is_stopping, number, grace = True, self._orders["stop_signal"], self._orders["grace"]
            if _sruns():
                self._signal_steps("stop", number, grace)
            stop = GracefulStop(os.getpid(), grace, number, stopping=_sruns())
            threading.Thread(target=stop.run, daemon=True).start()

    def _signal_steps(self, action: str, number: int, grace: float = 0) -> None:
        command = [*steps.agent_command(steps.__name__), action, str(int(number)), str(grace)]
        steps.srun_on_nodes(self._orders["nodes"], command, self._orders["path"])


def _sruns() -> list[Process]:
    below = ProcessTree().descendants(os.getpid())
    return [process for process in below if Path(process.argv()[0]).name == "srun"]


def _wrap_commands(allocation: Allocation, array: str, env: dict[str, str]) -> Path:
    """To Slurm, an array's jobs are ordinary ones. Its id would name another job, or none."""
    allocation.commands.mkdir()
    for name in ("scontrol", "scancel"):
        if real := shutil.which(name, path=env["PATH"]):
            own = shlex.quote(f"{array}_{env['SLURM_ARRAY_TASK_ID']}")
            text = _IN_AN_ARRAY.format(own=own, array=shlex.quote(array), real=shlex.quote(real))
            (allocation.commands / name).write_text(text)
            (allocation.commands / name).chmod(0o700)
    return allocation.commands


def main() -> NoReturn:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_BLOCK, (*PASSED_ON, signal.SIGCHLD))
    try:
        status = _Script(json.load(sys.stdin)).run(sys.argv[2:])
    except (Unsupported, OSError) as error:
        sys.exit(f"[muster] error: {error}")
    sys.exit(exit_code(status))
