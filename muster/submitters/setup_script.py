"""Wraps a task's command in a shell script that first runs the job's setup, and waits for the gang's others.

Setup runs inside the task, so it has the task's account, container, limits and log, and stops with it.
The script and its back end tell each other of progress by files, which count once they are not empty.
"""

import shlex
from collections.abc import Sequence
from enum import Enum

FOLDER_VARIABLE = "MUSTER_SETUP_FOLDER"
"""The back end sets it to the folder of those files."""
FIRST_COMMAND = "first-command"
"""The script creates this in the folder just before the first command starts."""
STARTED, SUCCEEDED = "[muster] Running setup.", "[muster] Setup has succeeded."
_WAITING_FOR_LOCK = "[muster] Waiting for another setup in this folder."
_WAITING_FOR_GANG = "[muster] Waiting for the setup of other tasks."


class Lock(Enum):
    """How setups that share a working folder take turns. Each value opens what is locked."""

    NONE = ""
    FOLDER = "9<."
    """It leaves no file, but on NFS it holds only within one machine."""
    FILE = "9>>.muster-setup.lock"


def with_setup(
    argv: Sequence[str], setup: Sequence[str] | None, *, done: str, awaited: Sequence[str], lock: Lock
) -> list[str]:
    """Run `setup` and write the file `done`, wait for the `awaited` files, and then become `argv`.

    Without `setup`, the task only waits.
    """
    lines = [f"muster_folder=${FOLDER_VARIABLE}", f"unset {FOLDER_VARIABLE}"]
    if setup:
        lines += [
            f"muster_setup() {{ echo '{STARTED}'; (exec {shlex.join(setup)}) 9>&-; }}",
            f'mkdir -p "$muster_folder" && {_in_turn(lock)} || exit',
            f'echo >"$muster_folder"/{shlex.quote(done)} || exit',
        ]
    lines += [
        "muster_told=",
        f"for muster_file in {shlex.join(awaited)}; do",
        'until [ -s "$muster_folder/$muster_file" ]; do',
        *([f"[ $muster_told ] || echo '{_WAITING_FOR_GANG}'"] if len(awaited) > 1 or not setup else []),
        "muster_told=1; sleep 0.2 2>/dev/null || sleep 1",
        # Until a folder is opened again, NFS remembers for up to a minute that a file in it is missing.
        ': "$muster_folder"/*',
        "done; done",
        f'mkdir "$muster_folder/{FIRST_COMMAND}" 2>/dev/null',
        f"echo '{SUCCEEDED}'",
        'exec "$@"',
    ]
    return ["/bin/sh", "-c", "\n".join(lines), "muster", *argv]


def _in_turn(lock: Lock) -> str:
    if lock is Lock.NONE:
        return "muster_setup"
    locked = f"(flock -n 9 || {{ echo '{_WAITING_FOR_LOCK}'; flock 9; }}; muster_setup) {lock.value}"
    can_open = "[ -r . ]" if lock is Lock.FOLDER else "(true >>.muster-setup.lock) 2>/dev/null"
    return f"if command -v flock >/dev/null && {can_open}; then {locked}; else muster_setup; fi"


def latest_output(output: str) -> str:
    """What was printed after the script's last line: by the command, or by a setup that has not succeeded."""
    for line in (_WAITING_FOR_LOCK, STARTED, _WAITING_FOR_GANG, SUCCEEDED):
        output = output.rpartition(line)[2]
    return output
