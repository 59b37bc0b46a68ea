"""Watches over one run of one task. It outlives the server, and leaves only when every descendant has."""

import ctypes
import os
import select
import signal
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from muster.specs.errors import Refusal
from muster.submitters.local import files, owners
from muster.submitters.local.pipes import WakePipe
from muster.submitters.local.processes import Identity, signal_descendants
from muster.submitters.local.records import Record, record_path
from muster.submitters.local.spawning import NotStarted, Program, spawn
from muster.submitters.local.spool import Spool
from muster.submitters.outcomes import Cause, Exit

_PR_SET_CHILD_SUBREAPER = 36
_LAST_OUTPUT_BYTES = 16 * 1024
_READ_BYTES = 1024 * 1024
_KILL_INTERVAL = 0.1
_SUDO_INTERVAL = 2
_SHUTDOWN_WINDOW = 60


@dataclass(frozen=True, kw_only=True)
class Order:
    program: dict[str, Any]
    """The fields of a `Program`."""
    account: str
    """Who runs it, if not the server's own account."""
    code: str
    """A tar file to unpack into its folder, if there is one."""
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
        self._record = self._saved = Record(supervisor=Identity.of(os.getpid()), account=order.account)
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
        elif started := self._spawn():
            self._watch(*started, signals)
        self._record = replace(self._record, gone=True)
        # On a full disk the exit status is worth waiting for.
        while not self._save() and self._path.parent.exists():
            time.sleep(1)

    def _spawn(self) -> tuple[int, int] | None:
        """The leader's PID, and the pipe that has its output."""
        if self._order.run:
            self._spool.write(f"[muster] restart {self._order.run}\n".encode())
        output, log = os.pipe()
        try:
            leader = self._start_leader(log)
        except NotStarted as error:
            # What sudo said is in the pipe.
            os.set_blocking(output, False)
            self._copy(output)
            self._spool.write(f"[muster] {error.message}\n".encode())
            cause = Cause.LOST if error.passing else Cause.REFUSED
            self._note_exit(Exit(cause=cause, at=time.time(), code=error.code, message=error.message))
            return None
        finally:
            os.close(log)
        self._record = replace(self._record, leader=Identity.of(leader), started_at=time.time())
        return leader, output

    def _start_leader(self, log: int) -> int:
        order = self._order
        with Path(order.code).open("rb") if order.code else nullcontext() as code:
            if not order.account:
                self._leader = spawn(Program(**order.program), log, code)
                return self._leader.pid
            # Another account's task could otherwise not write to /dev/stderr.
            os.fchmod(log, 0o622)
            details = {"program": order.program, "with_code": bool(code)}
            try:
                return int(owners.ask(order.account, "start", code=code, log=log, **details))
            except Refusal as refusal:
                raise NotStarted(str(refusal)) from None

    def _watch(self, leader: int, output: int, signals: int) -> None:
        os.set_blocking(output, False)
        sources = [signals, output]
        while True:
            saved = self._save()
            select.select(sources, [], [], None if saved and not self._kill_at else _KILL_INTERVAL)
            self._read_signals(signals)
            status, children_left = _reap(leader)
            if output in sources and not self._copy(output):
                sources.remove(output)
            if status is not None:
                # A shutdown signals us and the task at once, and ours may have come since the last look.
                self._read_signals(signals)
                self._note_exit(self._exit_from(status))
            if not children_left:
                if not self._record.exit:
                    self._note_exit(Exit(cause=Cause.LOST, at=time.time(), message="its exit was not seen"))
                return
            if status is not None:
                self._terminate(self._order.grace)
            if self._kill_at and time.monotonic() >= self._kill_at:
                self._signal_all(signal.SIGKILL)
                # Each use of sudo is a line in the system's log.
                self._kill_at = time.monotonic() + (_SUDO_INTERVAL if self._order.account else 0)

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
            self._signal_all(signal.SIGTERM, signal.SIGCONT)
        self._kill_at = min(deadline, self._kill_at or deadline)

    def _signal_all(self, *signals: int) -> None:
        if not self._order.account:
            signal_descendants(os.getpid(), signals)
            return
        try:
            owners.ask(self._order.account, "signal", ancestor=os.getpid(), signals=signals)
        except (Refusal, OSError) as error:
            self._spool.write(f"[muster] The task could not be stopped. {error}\n".encode())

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
