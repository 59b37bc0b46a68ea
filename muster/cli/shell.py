"""`muster shell`: submits a job whose one task has the caller's shell, and connects the terminal to it.

The shell runs in a task, so its GPUs are free only when every process that it started is gone. On the
cluster's own machine the task is handed the terminal. Otherwise the shell is a stream through the server.
"""

import secrets
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from time import monotonic, sleep
from typing import Annotated, Any

import typer

from muster.cli import flags, shell_task
from muster.cli.follow import WaitReporter
from muster.cli.output import connect, port_lines, status_line, tell
from muster.cli.remote_shell import RemoteShell
from muster.cli.transfers import send_folder
from muster.client import ApiError, Client, ClientError
from muster.client.client import POLL_SECONDS
from muster.specs.document import printable
from muster.specs.durations import format_duration
from muster.specs.errors import Conflict
from muster.specs.machine_id import unix_user_name
from muster.specs.replies import Job
from muster.specs.reply_text import describe_amounts

GRACE_SECONDS = 5
WARNING_SECONDS = 300
WATCH_SECONDS = 15
# Windows has no SIGHUP.
_LEAVING = [getattr(signal, name) for name in ("SIGHUP", "SIGTERM") if hasattr(signal, name)]


def shell(
    gpu: flags.Gpus = "1",
    gpu_model: flags.GpuModels = None,
    time: flags.TimeLimit = None,
    queue: flags.Queue = None,
    cluster: str | None = None,
    node: flags.Nodes = None,
    cpu: flags.Cpus = None,
    memory: flags.Memory = None,
    image: flags.Image = None,
    secret: flags.Secrets = None,
    port: flags.Ports = None,
    upload: Annotated[bool, typer.Option("--upload", help="Start in a copy of this folder.")] = False,
    name: str = "shell",
) -> None:
    """Wait your turn, and open a shell with its devices set.

    They are freed when you exit, when the time is up, or when your terminal is gone. On the cluster's own
    machine the shell has your folder and variables.
    """
    flags.echo_bare_time(time)
    document = {
        "name": name,
        "queue": queue,
        "cluster": cluster,
        "nodes": node or None,
        "image": image,
        "secrets": flags.split(secret),
        "time_limit": time,
        "grace": GRACE_SECONDS,
        "roles": {"shell": flags.role_of(gpu, gpu_model, cpu, memory, port)},
    }
    for signal_number in _LEAVING:
        signal.signal(signal_number, lambda number, _: sys.exit(128 + number))
    with connect() as client, ExitStack() as opened:
        with flags.errors_by_flag():
            job, run_shell = _submit(client, document, upload, opened)
        code = None
        try:
            tell(*job.notes)
            if (code := run_shell()) is None:
                _await_report_of_stop(client, job.id)
        finally:
            # A terminal that closes can send SIGHUP twice. The second must not stop the cleanup.
            if hasattr(signal, "SIGHUP"):
                signal.signal(signal.SIGHUP, signal.SIG_IGN)
            _end(client, job.id, by_itself=code is not None)
    raise typer.Exit(1 if code is None else code)


def _submit(
    client: Client, document: dict[str, Any], upload: bool, opened: ExitStack
) -> tuple[Job, Callable[[], int | None]]:
    """Returns the job, and a function that runs its shell and gives the exit code, if the shell exited."""
    is_here = flags.has_cluster_here(client)
    if is_here and not upload and not document["image"]:
        # This shell needs no server once it is open, but it has to run as the caller's own account.
        address, listener = secrets.token_hex(16), opened.enter_context(shell_task.new_socket())
        listener.bind(shell_task.address_of(address))
        listener.listen()
        command = [sys.executable, "-P", "-m", shell_task.__name__, address]
        if job := _submit_in_place(
            client, document | {"command": command} | flags.in_place(unix_user_name())
        ):
            return job, partial(_run_on_own_terminal, client, job, listener)
    remote = RemoteShell()
    document = document | {
        "command": remote.command,
        "upload": send_folder(client, Path()) if upload else None,
    }
    job = None
    if is_here:
        callers = {"in_place": flags.caller(in_copy=True)} if upload else flags.in_place()
        job = _submit_in_place(client, document | callers)
    job = job or client.submit(document)
    return job, partial(_run_through_server, client, job, remote)


def _submit_in_place(client: Client, document: dict[str, Any]) -> Job | None:
    """None if the job's cluster is on another machine, or would not run it as this account."""
    try:
        return client.submit(document)
    except ApiError as error:
        if not any(problem.field.startswith("in_place") for problem in error.errors):
            raise
        return None


def _run_on_own_terminal(client: Client, job: Job, listener: socket.socket) -> int | None:
    from muster.cli.shell_terminal import attach_terminal  # It needs termios, which Windows lacks.

    waits = WaitReporter(client)
    while not (task := _accept_task(listener)):
        if (job := client.patiently(client.job, job.id, explain=False)).finished:
            return None
        waits.report(job)
    with task, _announced(client, job.id):
        return attach_terminal(task)


def _run_through_server(client: Client, job: Job, remote: RemoteShell) -> int | None:
    # A refusal should not have to wait for the job's turn.
    client.open_tasks(job.id)
    waits = WaitReporter(client)
    while (job := client.patiently(client.job, job.id, explain=False)).state != "running":
        if job.finished:
            return None
        waits.report(job)
        sleep(POLL_SECONDS)
    try:
        with _announced(client, job.id):
            return remote.attach(client, job.id)
    except ClientError as error:
        # The cursor is probably behind a prompt.
        tell("")
        if not isinstance(error, ApiError) or error.status != Conflict.status:
            raise
        # Most likely the job is being stopped, and its own words follow.
        tell(str(error))
        return None


@contextmanager
def _announced(client: Client, job_id: int) -> Iterator[None]:
    """Says what the shell has, and prints warnings while it is open."""
    job, closed = client.patiently(client.job, job_id, explain=False), threading.Event()
    until = f"for {format_duration(job.time_limit)}, or until" if job.time_limit else "until"
    tell(
        f"Job {job.id}: this shell has {describe_amounts(job.resources)} {until} you exit.", *port_lines(job)
    )
    threading.Thread(target=_warn, args=[client, job.id, closed], daemon=True).start()
    try:
        yield
    finally:
        closed.set()


def _accept_task(listener: socket.socket) -> socket.socket | None:
    """The connection from the job's task, if it arrives within one poll and is from this Unix user."""
    listener.settimeout(POLL_SECONDS)
    with suppress(TimeoutError):
        if shell_task.is_same_user(peer := listener.accept()[0]):
            return peer
        peer.close()
    return None


def _warn(client: Client, job_id: int, closed: threading.Event) -> None:
    warned = set()
    while not closed.wait(WATCH_SECONDS):
        with suppress(ClientError, OSError):
            for kind, words in warnings_for(client.job(job_id, explain=False), datetime.now(UTC)).items():
                if kind not in warned:
                    warned.add(kind)
                    print(f"\r\n[muster] {printable(words)}\r", file=sys.stderr, flush=True)


def warnings_for(job: Job, now: datetime) -> dict[str, str]:
    """The idle and time-limit warnings that are due. The keys let the caller print each only once."""
    warnings = (
        {f"idle {job.idle.since}": f"{job.reason} `muster extend {job.id}` keeps it."} if job.idle else {}
    )
    if job.time_limit and job.started_at:
        left = job.time_limit - (now - job.started_at).total_seconds()
        if 1 <= left <= min(WARNING_SECONDS, job.time_limit / 2):
            warnings[f"limit {job.time_limit}"] = f"This shell ends in {format_duration(round(left))}."
    return warnings


def _await_report_of_stop(client: Client, job_id: int) -> None:
    """At its time limit a shell stops before the server knows. A cancel sent then would hide the cause."""
    deadline = monotonic() + 2 * GRACE_SECONDS
    with suppress(ClientError):
        while client.job(job_id, explain=False).state in ("starting", "running") and monotonic() < deadline:
            sleep(POLL_SECONDS)


def _end(client: Client, job_id: int, *, by_itself: bool) -> None:
    """Waits for the job to end, and first cancels it unless the shell exited by itself.

    Without the cancel, a preempted job would wait to run again, with no terminal. A job whose shell exited is
    not cancelled, so that it keeps its outcome.
    """
    with suppress(ClientError, TimeoutError):
        if not by_itself:
            client.cancel(job_id)
        job = client.wait(job_id, timeout=2 * GRACE_SECONDS)
        with suppress(OSError):
            tell(
                *([f"Job {job.id} has ended, and its devices are free."] if by_itself else why_it_ended(job))
            )


def why_it_ended(job: Job) -> list[str]:
    """A job that was queued again before the cancel has the true cause only in its attempt."""
    causes = (attempt.reason for attempt in job.attempts if attempt.outcome in ("preempted", "node_lost"))
    return [*(cause for cause in causes if cause not in job.reason), status_line(job)]
