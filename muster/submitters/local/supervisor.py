"""Watches over one run of one task. It outlives the server, and leaves only when every descendant has."""

import ctypes
import os
import select
import shutil
import signal
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from muster.submitters.local import files
from muster.submitters.local.pipes import WakePipe
from muster.submitters.local.processes import Identity, signal_all
from muster.submitters.local.records import Record, record_path
from muster.submitters.local.spool import Spool
from muster.submitters.outcomes import Cause, Exit

_PR_SET_CHILD_SUBREAPER = 36
_LAST_OUTPUT_BYTES = 16 * 1024
_READ_BYTES = 1024 * 1024
_KILL_INTERVAL = 0.1
_SHUTDOWN_WINDOW = 60


@dataclass(frozen=True, kw_only=True)
class Order:
    argv: list[str]
    env: dict[str, str]
    workdir: str
    run: int
    grace: float
    log_size: int
    task_folder: str
    stop_file: str
    wake_pipe: str


class Supervisor:
    def __init__(self, order: Order) -> None:
        self._order = order
        self._path = record_path(Path(order.task_folder), order.run)
        self._record = self._saved = Record(supervisor=Identity.of(os.getpid()))
        self._last_output = b""
        self._stop_requested = False
        self._kill_at: float | None = None
        self._stray_sigterm_at = float("-inf")

    def run(self, on_claim_settled: Callable[[], None]) -> None:
        # Orphans of the task become our children, so none can slip away by forking twice.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        signals = _signal_pipe()
        claimed = self._record.claim(self._path)
        on_claim_settled()
        if not claimed:
            return
        self._spool = Spool(self._path.parent, self._order.log_size)
        # We claim and then look for the stop file; `stop` writes that and then looks for claims.
        # Whatever the timing, at least one of us sees the other.
        if Path(self._order.stop_file).exists():
            self._note_exit(Exit(cause=Cause.STOPPED, at=time.time()))
        elif leader := self._spawn():
            self._watch(leader, signals)
        self._record = replace(self._record, gone=True)
        # On a full disk the exit status is worth waiting for.
        while not self._save() and self._path.parent.exists():
            time.sleep(1)

    def _spawn(self) -> subprocess.Popen[bytes] | None:
        order = self._order
        if order.run:
            self._spool.write(f"[muster] restart {order.run}\n".encode())
        try:
            leader = subprocess.Popen(
                order.argv,
                cwd=order.workdir,
                env=order.env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except (OSError, ValueError) as error:
            message, code = _why_not_started(error, order)
            self._spool.write(f"[muster] {message}\n".encode())
            # An error that names no file came from fork: the machine is short of something, for now.
            cause = Cause.LOST if isinstance(error, OSError) and not error.filename else Cause.REFUSED
            self._note_exit(Exit(cause=cause, at=time.time(), code=code, message=message))
            return None
        self._record = replace(self._record, leader=Identity.of(leader.pid), started_at=time.time())
        return leader

    def _watch(self, leader: subprocess.Popen[bytes], signals: int) -> None:
        assert leader.stdout is not None
        output = leader.stdout.fileno()
        os.set_blocking(output, False)
        sources = [signals, output]
        while True:
            saved = self._save()
            select.select(sources, [], [], None if saved and not self._kill_at else _KILL_INTERVAL)
            self._read_signals(signals)
            status, children_left = _reap(leader.pid)
            if output in sources and not self._copy(output):
                sources.remove(output)
            if status is not None:
                # A shutdown signals us and the task at once, and ours may have come since the last look.
                self._read_signals(signals)
                self._note_exit(self._exit_from(status))
            if not children_left:
                return
            if status is not None:
                self._terminate(self._order.grace)
            if self._kill_at and time.monotonic() >= self._kill_at:
                signal_all(psutil.Process().children(recursive=True), signal.SIGKILL)

    def _copy(self, output: int) -> bool:
        """Move all that is in the pipe to the spool. False once nobody can write to it."""
        try:
            data = os.read(output, _READ_BYTES)
        except BlockingIOError:
            return True
        self._spool.write(data)
        self._last_output = (self._last_output + data)[-_LAST_OUTPUT_BYTES:]
        return bool(data)

    def _read_signals(self, signals: int) -> None:
        with suppress(BlockingIOError):
            if signal.SIGTERM in os.read(signals, 65536):
                self._on_sigterm()

    def _on_sigterm(self) -> None:
        """Only Muster's stop file ends a task. A `pkill -f muster` does not."""
        if not (stop_file := Path(self._order.stop_file)).exists():
            self._stray_sigterm_at = time.monotonic()
        elif not self._stop_requested:
            self._stop_requested = True
            self._terminate(files.read(stop_file) or 0)

    def _terminate(self, grace: float) -> None:
        deadline = time.monotonic() + grace
        if self._kill_at is None:
            descendants = psutil.Process().children(recursive=True)
            signal_all(descendants, signal.SIGTERM)
            signal_all(descendants, signal.SIGCONT)
        self._kill_at = min(deadline, self._kill_at or deadline)

    def _exit_from(self, status: int) -> Exit:
        result = os.waitstatus_to_exitcode(status)
        code, killed_by = (128 - result, -result) if result < 0 else (result, None)
        end = Exit(cause=Cause.EXITED, at=time.time(), code=code, signal=killed_by)
        if self._stop_requested:
            return replace(end, cause=Cause.STOPPED)
        if code == 128 + signal.SIGTERM and time.monotonic() - self._stray_sigterm_at < _SHUTDOWN_WINDOW:
            return replace(end, cause=Cause.LOST, message="the machine shut down")
        return replace(end, last_output=self._last_output.decode(errors="replace") if code else "")

    def _note_exit(self, end: Exit) -> None:
        self._record = replace(self._record, exit=end)

    def _save(self) -> bool:
        if self._saved is not self._record:
            try:
                self._record.save(self._path)
            except OSError:
                return False
            self._saved = self._record
            WakePipe(Path(self._order.wake_pipe)).wake()
        return True


def _signal_pipe() -> int:
    """Turn signals into bytes to read. A handler, unlike SIG_IGN, is not passed on to the task."""
    reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, lambda *_: None)
    # Whatever the server's thread had blocked would stay blocked here, and in the task.
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    return reader


def _reap(leader: int) -> tuple[int | None, bool]:
    """The leader's wait status if it has just ended, and whether any child remains."""
    leader_status = None
    try:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == leader:
                leader_status = ended[1]
    except ChildProcessError:
        return leader_status, False
    return leader_status, True


def _why_not_started(error: OSError | ValueError, order: Order) -> tuple[str, int]:
    program = order.argv[0]
    if not isinstance(error, OSError):
        return f"cannot run {program}: its command or environment is not valid ({error})", 126
    if error.filename == order.workdir:
        return f"cannot enter the workdir {order.workdir}: {error.strerror}", 126
    if isinstance(error, FileNotFoundError):
        path = str(Path(order.workdir, program)) if "/" in program else program
        if shutil.which(path, path=order.env.get("PATH", os.defpath)):
            advice = "Check its #! line, and that it has Unix line endings"
            return f"cannot run {program}: its interpreter was not found. {advice}", 126
        hint = " (in a list, each argument is an item of its own)" if " " in program else ""
        return f"command not found: {program}{hint}", 127
    return f"cannot run {program}: {error.strerror}", 126
