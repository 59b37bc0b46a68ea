"""A Slurm job's first process. It starts the script, writes its output files, and sends its `--signal`."""

import json
import os
import pwd
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

from muster.submitters.local.slurm import supervisor_socket
from muster.submitters.local.slurm.allocation import (
    PASSED_ON,
    Allocation,
    Unsupported,
    exit_code,
    given_environment,
    open_output,
    unblock_signals,
    with_commands,
)
from muster.submitters.local.slurm.commands import install_commands
from muster.submitters.process_tree import ProcessTree

_LONGEST_SLEEP = 60
_BASH_ENV = "bash_env"
_USERS_BASH_ENV = "ORIGINAL_BASH_ENV"


def main() -> NoReturn:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    # A stop is the script's to handle.
    signal.pthread_sigmask(signal.SIG_BLOCK, (*PASSED_ON, signal.SIGCHLD))
    try:
        status = _run(json.load(sys.stdin), sys.argv[2:])
    except (Unsupported, OSError) as error:
        sys.exit(f"[muster] error: {error}")
    sys.exit(exit_code(status))


def _run(orders: dict[str, Any], arguments: list[str]) -> int:
    given = orders["allocation"]
    env = _without_earlier_script(given_environment(), Path(given["folder"]).name)
    given["variables"] |= {
        "SLURM_JOB_USER": pwd.getpwuid(os.getuid()).pw_name,
        "SLURM_JOB_UID": str(os.getuid()),
        "SLURM_JOB_GID": str(os.getgid()),
    }
    allocation = Allocation(**given, gpus=list(filter(None, env["CUDA_VISIBLE_DEVICES"].split(","))))
    env = (
        with_commands(env, allocation)
        | allocation.variables
        | _fill_folder(allocation, orders["script"], env)
    )
    with running_script(allocation, arguments, env) as script:
        if (wanted := orders["signal"]) and wait_for_warning(allocation, script, wanted["before"]):
            _warn(allocation, script.pid if wanted["to_script"] else None, signal.Signals[wanted["name"]])
        return script.wait()


def write_script(allocation: Allocation, text: str) -> None:
    shutil.rmtree(allocation.folder, ignore_errors=True)
    allocation.script.parent.mkdir(parents=True)
    allocation.script.write_text(text, encoding="utf-8")
    allocation.script.chmod(0o700)


@contextmanager
def running_script(
    allocation: Allocation, arguments: list[str], env: dict[str, str]
) -> Iterator["subprocess.Popen[bytes]"]:
    with _output_pipes(allocation) as (output, error):
        try:
            script = subprocess.Popen(
                [allocation.script, *arguments],
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=error,
                preexec_fn=unblock_signals,
            )
        except OSError as failure:
            line = allocation.script.read_text(encoding="utf-8").partition("\n")[0][:200]
            raise Unsupported(f"cannot run the script with {line}: {failure.strerror}") from None
        yield script


def _without_earlier_script(env: dict[str, str], folder_name: str) -> dict[str, str]:
    """A job that a script submitted inherits that script's stand-ins, which would pile up along a chain."""
    if "PATH" in env:
        entries = env["PATH"].split(":")
        env["PATH"] = ":".join(entry for entry in entries if not entry.endswith(f"/{folder_name}/bin"))
    if env.get("BASH_ENV", "").endswith(f"/{folder_name}/{_BASH_ENV}"):
        env["BASH_ENV"] = env.get(_USERS_BASH_ENV, "")
    return env


def _fill_folder(allocation: Allocation, text: str, env: dict[str, str]) -> dict[str, str]:
    """Returns variables that the script needs."""
    write_script(allocation, text)
    allocation.steps.mkdir()
    allocation.save()
    install_commands(allocation.commands)
    # For `#!/bin/bash -l`: Debian's profile replaces PATH, and bash reads BASH_ENV after the profile.
    users = env.get("BASH_ENV", "")
    earlier, commands = shlex.quote(users), shlex.quote(str(allocation.commands))
    (bash_env := Path(allocation.folder, _BASH_ENV)).write_text(
        f"if [ -r {earlier} ]; then . {earlier}; fi\n"
        f"case $PATH in {commands}:*) ;; *) PATH={commands}:$PATH ;; esac\n",
        encoding="utf-8",
        errors="surrogateescape",
    )
    return {"BASH_ENV": str(bash_env), _USERS_BASH_ENV: users}


@contextmanager
def _output_pipes(allocation: Allocation) -> Iterator[tuple[int, int]]:
    """Yields where standard output and error go: to their files, and to the task's log."""
    names = [allocation.output_path(pattern) for pattern in (allocation.output, allocation.error)]
    pipes, copiers = {}, []
    for name in dict.fromkeys(names):
        open_output(name, append=allocation.append).close()
        reader, pipes[name] = os.pipe()
        # It inherits the blocked signals, so it still writes what the script prints while it stops.
        copiers.append(subprocess.Popen(["tee", "-a", "--", name], stdin=reader, env={"PATH": os.defpath}))
        os.close(reader)
    yield pipes[names[0]], pipes[names[1]]
    for pipe in pipes.values():
        os.close(pipe)
    # The last lines give a failed job its reason. Processes that the script left behind keep a pipe open.
    with suppress(subprocess.TimeoutExpired):
        for copier in copiers:
            copier.wait(1)


def wait_for_warning(allocation: Allocation, script: "subprocess.Popen[bytes]", before: float) -> bool:
    """False if the script ends first."""
    if allocation.time_limit and before >= allocation.time_limit:
        # At the very start, no program has its handler yet.
        before = allocation.time_limit / 2
    while script.poll() is None:
        # Asked anew each time, since the limit may be raised.
        deadline = supervisor_socket.ask(allocation.supervisor, supervisor_socket.DEADLINE)
        if (left := deadline - before - time.time() if deadline else 1) <= 0:
            return True
        signal.sigtimedwait([signal.SIGCHLD], min(left, _LONGEST_SLEEP))
    return False


def _warn(allocation: Allocation, script: int | None, number: signal.Signals) -> None:
    """Signals the script, or else each `srun`, which passes it on to its tasks."""
    pids = {str(script)} if script else {step.read_text() for step in allocation.steps.iterdir()}
    targets = [process for process in ProcessTree().descendants(os.getpid()) if str(process.pid) in pids]
    what = "Sending" if targets else "No srun is running, and --signal has no B:, so nothing gets"
    print(f"[muster] The time limit is near. {what} {number.name}.", flush=True)
    for process in targets:
        process.send(number)
