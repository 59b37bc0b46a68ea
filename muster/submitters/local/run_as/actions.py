"""Starts, runs and ends processes as a task's Unix account. An empty `account` is the server's own."""

import os
import signal
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from typing import IO

from muster.specs.errors import Refusal
from muster.submitters.graceful_stop import GracefulStop
from muster.submitters.local.process import process_settings
from muster.submitters.local.process.identity import ProcessIdentity
from muster.submitters.local.process.short_commands import Completed, run_to_end
from muster.submitters.local.process.spawn import NotStarted, Program, spawn
from muster.submitters.local.run_as import sudo_client
from muster.submitters.process_tree import signal_descendants


def start(
    account: str, program: Program, output: int, confine: Callable[[], None], code: IO[bytes] | None = None
) -> int:
    """Returns the pid of a child of this process, which the caller has to reap. Raises `NotStarted`."""
    if not account:
        return spawn(program, output, code, confine)
    # Another account's task could otherwise not write to /dev/stderr.
    os.fchmod(output, 0o622)
    # Through sudo, the owner's account may have been given higher limits than the server has.
    settings = program.settings and process_settings.clamp_to_current(program.settings)
    details = {"program": vars(program) | {"settings": settings}, "with_code": bool(code)}
    try:
        return int(sudo_client.call(account, "start", code=code, log=output, confine=confine, **details))
    except Refusal as refusal:
        raise NotStarted(str(refusal)) from None


def run(account: str, argv: Sequence[str], env: Mapping[str, str], seconds: float = 30) -> Completed:
    """Run a short command. A failure of sudo is returned as the command's own."""
    if not account:
        return run_to_end(argv, env, seconds)
    try:
        return Completed(*sudo_client.call(account, "run", argv=list(argv), env=dict(env), seconds=seconds))
    except Refusal as refusal:
        return Completed(126, "", str(refusal))


def stop_descendants(account: str, ancestor: int, grace: float, stop_signal: int) -> None:
    """Begin a graceful stop, and return."""
    if account:
        sudo_client.call(account, "terminate", supervisor=ancestor, grace=grace, stop_signal=stop_signal)
    else:
        threading.Thread(target=GracefulStop(ancestor, grace, stop_signal).run, daemon=True).start()


def kill_descendants(account: str, ancestor: int) -> None:
    if account:
        sudo_client.call(account, "signal", ancestor=ancestor, signals=[signal.SIGKILL])
    else:
        signal_descendants(ancestor)


def kill_strays(account: str, marker: str, leader: ProcessIdentity | None) -> bool:
    if not account:
        # Imported late: psutil would add 15 ms to every start on a Slurm node.
        from muster.submitters.local.process import strays

        return strays.kill_strays(marker, leader)
    return bool(sudo_client.call(account, "kill_strays", marker=marker, leader=leader and asdict(leader)))
