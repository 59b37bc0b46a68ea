"""What `muster-as-owner` can do, other than run a short command."""

import os
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from muster.specs.errors import Refusal
from muster.submitters.folder_sizes import measure
from muster.submitters.graceful_stop import GracefulStop
from muster.submitters.local.process import identity
from muster.submitters.local.process.spawn import NotStarted, Program, spawn
from muster.submitters.local.state import job_folders
from muster.submitters.outputs import OutputFolder
from muster.submitters.process_tree import signal_descendants


def _start(program: dict[str, Any], with_code: bool) -> int:
    """Start the task and return its pid. When this process and sudo exit, the supervisor adopts it.

    So no root process stays, and the exit is recorded by the supervisor, where the owner cannot forge it.
    """
    return spawn(Program(**program), sys.stderr.fileno(), sys.stdin.buffer if with_code else None)


def _terminate(supervisor: int, grace: float, stop_signal: int = signal.SIGTERM) -> None:
    """Stop the task gracefully. That takes a while, so a child does it, which the supervisor adopts."""
    if os.fork() == 0:
        try:
            os.closerange(0, 3)
            GracefulStop(supervisor, grace, stop_signal).run()
        finally:
            os._exit(0)


def _kill_strays(marker: str, leader: dict[str, Any] | None) -> bool:
    # Imported late: psutil would add 20 ms to every start.
    from muster.submitters.local.process.strays import kill_strays

    return kill_strays(marker, identity.ProcessIdentity(**leader) if leader else None)


def _outputs(folder: dict[str, Any], method: str, arguments: list[Any]) -> object:
    return getattr(OutputFolder(**folder), method)(*arguments)


def _leave_login(url: str, token: str) -> None:
    from muster.specs.cli_login_file import Login, save_login

    save_login(Login(url, token))


_ACTIONS: dict[str, Callable[..., object]] = {
    "start": _start,
    "terminate": _terminate,
    "signal": signal_descendants,
    "kill_strays": _kill_strays,
    "tidy": lambda home, attempt, last: job_folders.tidy(Path(home), attempt, last),
    "outputs": _outputs,
    "measure": measure,
    "leave_login": _leave_login,
}


def perform(request: dict[str, Any]) -> tuple[dict[str, object], Iterable[bytes]]:
    """Returns the answer, and the bytes that follow it."""
    try:
        if isinstance(result := _ACTIONS[request.pop("do")](**request), Iterator):
            return {"result": None}, chain([next(result, b"")], result)
        return {"result": result}, ()
    except NotStarted as error:
        return {"not_started": error.args}, ()
    except Refusal as refusal:
        return {"refused": str(refusal), "status": refusal.status}, ()
    except OSError as error:
        return {"refused": str(error)}, ()
