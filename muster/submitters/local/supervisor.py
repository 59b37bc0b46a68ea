"""The process that supervises one run of one task at a time.

It outlives the server, and all of the task's processes.
"""

import ctypes
import os
import select
import signal
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from muster.specs.errors import Refusal
from muster.submitters import setup_script
from muster.submitters.local.isolation.confinement import Confinement
from muster.submitters.local.process.identity import ProcessIdentity
from muster.submitters.local.process.spawn import NotStarted, Program
from muster.submitters.local.slurm import supervisor_socket
from muster.submitters.local.state import atomic_files, command_socket
from muster.submitters.local.state.log_spool import LogSpool
from muster.submitters.local.state.run_records import RunRecord, record_path
from muster.submitters.local.state.time_limits import LimitsFile
from muster.submitters.local.state.wake_pipe import WakePipe
from muster.submitters.local.task_processes import TaskProcesses
from muster.submitters.outcomes import Cause, Exit
from muster.submitters.process_tree import LEFTOVER_SECONDS, describe_left_running, left_running

_PR_SET_CHILD_SUBREAPER = 36
_LAST_OUTPUT_BYTES = 16 * 1024
_READ_BYTES = 1024 * 1024
_KILL_INTERVAL = 0.1
_SUDO_INTERVAL = 2
_SHUTDOWN_WINDOW = 60
# Wake at least this often: a deadline is a time of day, and the clock may be set or the machine suspended.
_LONGEST_SLEEP = 60
_GANG_INTERVAL = 1
_PROGRESS_INTERVAL = 2


@dataclass(frozen=True, kw_only=True)
class SupervisorRequest:
    program: dict[str, Any]
    """The fields of a `Program`."""
    confinement: dict[str, Any]
    """The fields of a `Confinement`."""
    container: dict[str, Any] | None
    """The fields of a `ContainerPlan`, if the task has an image."""
    awaited: list[str]
    """The tasks that have to be ready before it starts, since some of them may have to pull an image."""
    account: str
    """The Unix account that runs the task. Empty for the server's own."""
    code: str
    """The path of a tar file to unpack into the task's folder, or empty."""
    sets_up: bool
    """Whether the program is a script from `with_setup`."""
    run: int
    gang_size: int
    time_limit: float | None
    grace: float
    stop_signal: int
    log_size: int
    attempt_folder: str
    task_folder: str
    stop_file: str
    wake_pipe: str
    script_socket: str
    """For a Slurm script, the address of the socket for its requests. Else empty."""

    def processes(self) -> TaskProcesses:
        common = self.account, Program(**self.program), Confinement(**self.confinement)
        if self.container:
            # Imported late: it would add 20 ms to every start on a Slurm node.
            from muster.submitters.local.container_processes import ContainerProcesses
            from muster.submitters.local.containers.container import ContainerPlan

            return ContainerProcesses(*common, ContainerPlan(**self.container))
        return TaskProcesses(*common)


class Supervisor:
    def __init__(self, request: SupervisorRequest, signals: int) -> None:
        self._request, self._signals = request, signals
        self._path = record_path(Path(request.task_folder), request.run)
        self._limits = LimitsFile(Path(request.attempt_folder))
        self._task = request.processes()
        self._record = self._saved = RunRecord(
            supervisor=ProcessIdentity.of(os.getpid()),
            account=request.account,
            reads_limits=True,
            setting_up=request.sets_up,
            container=self._task.container.as_data() if self._task.container else None,
        )
        self._last_output = b""
        self._spawned_at = self._check_limit_at = 0.0
        self._stopped_for: Cause | None = None
        self._leftovers_at: float | None = None
        self._terminated = False
        self._kill_at: float | None = None
        self._stray_sigterm_at = float("-inf")
        self._script_socket: socket.socket | None = None

    def lock_run(self) -> bool:
        """False if another supervisor came first."""
        # Signals from before the lock were not meant for this run.
        with suppress(BlockingIOError):
            os.read(self._signals, 65536)
        self._limits.create(self._request.gang_size, self._request.time_limit)
        return self._record.create_once(self._path)

    def run(self) -> bool:
        """Run the task until nothing of it is left. Returns whether this process may take another."""
        self._spool = LogSpool(self._path.parent, self._request.log_size)
        with ExitStack() as opened:
            output, log = os.pipe()
            opened.callback(os.close, output)
            os.set_blocking(output, False)
            commands = command_socket.listen(self._path.parent)
            if commands:
                opened.enter_context(commands)
            if self._request.script_socket:
                self._script_socket = opened.enter_context(
                    supervisor_socket.listen(self._request.script_socket)
                )
            if not (leader := self._start(output, log)):
                # An image may be half pulled.
                self._kill_within(0)
            self._watch(leader, output, commands)
        self._task.clean_up()
        self._update(gone=True, gone_at=time.time())
        # On a full disk, keep trying, so that the exit status is not lost.
        while not self._save() and self._path.parent.exists():
            time.sleep(1)
        # A stop or a failed start may leave a thread, a sudo or a late signal, which no other task must meet.
        # A stop that is written after this look finds the task gone, and sends no signal. A scope is for one
        # task.
        is_unchanged = not self._terminated and not self._task.cgroup
        return bool(leader) and is_unchanged and self._grace_of_stop() is None

    def _start(self, output: int, log: int) -> int | None:
        """Returns the pid of the task's first process. Without one, the task's exit is noted."""
        if self._request.run:
            self._log_notice(f"restart {self._request.run}")
        try:
            for delay in self._get_ready():
                # We create the run's record and then look for a stop; `stop` writes the stop and then looks
                # for records. Whatever the timing, at least one of us sees the other.
                if self._grace_of_stop() is not None:
                    self._update(exit=Exit(cause=Cause.STOPPED, at=time.time()))
                    return None
                self._note_delay(delay)
            leader = self._task.start(log, self._request.code)
        except NotStarted as error:
            # Copy sudo's error message, which is in the pipe.
            self._copy(output)
            self._log_notice(error.message)
            cause = Cause.LOST if error.transient else Cause.REFUSED
            self._update(exit=Exit(cause=cause, at=time.time(), code=error.code, message=error.message))
            return None
        finally:
            os.close(log)
        self._spawned_at = time.time()
        self._update(leader=ProcessIdentity.of(leader), delay="")
        return leader

    def _get_ready(self) -> Iterator[str]:
        """Yields often, with the progress if there is any, and once more at the end."""
        yield from self._task.prepare()
        if cgroup := self._task.cgroup:
            self._update(cgroup=str(cgroup.folder))
            self._save()
        if self._request.awaited:
            self._update(ready=True, delay="")
        began = time.monotonic()
        for name in self._request.awaited:
            path = record_path(self._path.parent.with_name(name), 0)
            while not (self._save() and RunRecord.read(path).ready):
                # Most waits are short, and add to the gang's time to start.
                time.sleep(min((time.monotonic() - began) / 10 + 0.002, _KILL_INTERVAL))
                yield ""
        yield ""

    def _note_delay(self, delay: str) -> None:
        now, record = time.time(), self._record
        if delay and delay != record.delay and now >= (record.progress_at or 0) + _PROGRESS_INTERVAL:
            self._log_notice(delay)
            self._update(delay=delay, progress_at=now)
            self._save()

    def _watch(self, leader: int | None, output: int, commands: socket.socket | None) -> None:
        sources = [self._signals, output, *(s.fileno() for s in (commands, self._script_socket) if s)]
        readable: list[int] = []
        while True:
            self._read_signals()
            status, children_left = self._reap(leader)
            if leader and not self._record.started_at:
                self._note_start(has_ended=status is not None)
            self._enforce_time_limit()
            if output in sources and not self._copy(output):
                sources.remove(output)
            if status is not None:
                # A shutdown signals us and the task at once. Our SIGTERM may have come since the last read.
                self._read_signals()
                self._update(exit=self._exit_from(status), peak_memory=self._task.memory.peak or None)
                if not self._terminated:
                    self._leftovers_at = time.monotonic() + LEFTOVER_SECONDS
            if not children_left:
                if not self._record.exit:
                    self._update(exit=Exit(cause=Cause.LOST, at=time.time(), message="its exit was not seen"))
                return
            if commands and commands.fileno() in readable:
                self._start_command(commands)
            if self._script_socket:
                supervisor_socket.answer(self._script_socket, self._reply_to_script)
            if leader and self._task.memory.is_exceeded():
                self._kill_within(0)
            if self._leftovers_at and time.monotonic() >= self._leftovers_at:
                self._note_leftovers()
            if self._kill_at and not self._leftovers_at:
                self._end_processes(self._kill_at - time.monotonic())
            readable = select.select(
                sources, [], [], self._select_timeout() if self._save() else _KILL_INTERVAL
            )[0]

    def _note_start(self, *, has_ended: bool) -> None:
        """A container counts as started once it runs, so that the time limit is all the task's own."""
        if not self._task.root and not has_ended:
            self._task.find_root()
        if not self._task.container or has_ended:
            self._update(started_at=self._spawned_at)
        elif self._task.root:
            self._update(started_at=time.time(), container_init=self._task.root)

    def _start_command(self, commands: socket.socket) -> None:
        # The caller sees its socket close.
        with suppress(OSError, ValueError, NotStarted), command_socket.next_request(commands) as request:
            if not self._record.exit and not self._kill_at:
                self._task.start_another(*request)

    def _reply_to_script(self, word: str) -> float | None:
        """The deadline, or else whether the request is granted."""
        if word not in supervisor_socket.ENDINGS:
            return self._limits.deadline()
        if self._record.exit:
            return self._record.exit.cause == supervisor_socket.ENDINGS[word]
        # The exit is reported at once, or the time limit could pass during the grace and fail the job.
        self._stopped_for = cause = supervisor_socket.ENDINGS[word]
        self._update(exit=Exit(cause=cause, at=time.time(), message=f"its script ran {word}"))
        self._kill_within(self._request.grace)
        return True

    def _select_timeout(self) -> float | None:
        if self._kill_at or self._leftovers_at or not self._record.started_at:
            return _KILL_INTERVAL
        seconds = min(self._check_limit_at - time.time(), self._task.memory.check_at - time.monotonic())
        return None if seconds == float("inf") else min(max(seconds, 0), _LONGEST_SLEEP)

    def _reap(self, leader: int | None) -> tuple[int | None, bool]:
        """The leader's wait status if it has just ended, and whether any child remains."""
        leader_status = None
        try:
            while (ended := os.wait3(os.WNOHANG))[0]:
                if leader and not self._record.exit:
                    self._task.note_reaped(ended[2].ru_maxrss * 1024)
                if ended[0] == leader:
                    leader_status = ended[1]
        except ChildProcessError:
            return leader_status, False
        return leader_status, True

    def _copy(self, output: int) -> bool:
        """Move all that is in the pipe to the spool. False once nobody can write to it."""
        try:
            data = os.read(output, _READ_BYTES)
        except BlockingIOError:
            return True
        self._spool.write(data)
        # The script's files may be another account's, so its output has to tell.
        if self._record.setting_up and setup_script.SUCCEEDED.encode() in self._last_output + data:
            self._update(setting_up=False)
        self._last_output = (self._last_output + data)[-_LAST_OUTPUT_BYTES:]
        return bool(data)

    def _read_signals(self) -> None:
        with suppress(BlockingIOError):
            if signal.SIGTERM in os.read(self._signals, 65536):
                self._on_sigterm()

    def _on_sigterm(self) -> None:
        """Stop the task only if Muster has recorded a stop, so that `pkill -f muster` does not end it."""
        if (grace := self._grace_of_stop()) is None:
            self._stray_sigterm_at = time.monotonic()
        else:
            self._stopped_for = self._stopped_for or Cause.STOPPED
            self._kill_within(grace)

    def _grace_of_stop(self) -> float | None:
        grace, stop_file = self._limits.read().stop_grace, Path(self._request.stop_file)
        return (atomic_files.read(stop_file) or 0) if grace is None and stop_file.exists() else grace

    def _enforce_time_limit(self) -> None:
        if self._stopped_for or self._record.exit or time.time() < self._check_limit_at:
            return
        self._save()
        # The deadline can only move later, so it is read again only when it seems to have come.
        self._check_limit_at = self._limits.deadline() or time.time() + _GANG_INTERVAL
        if time.time() >= self._check_limit_at:
            self._stopped_for = Cause.TIME_LIMIT
            self._kill_within(self._request.grace)

    def _note_leftovers(self) -> None:
        # A container ends whole, so only the engine can be left.
        if not self._task.container and (commands := left_running(os.getpid())):
            self._update(left_running=tuple(commands))
            self._log_notice(describe_left_running(commands))
        self._leftovers_at = None
        self._kill_within(self._request.grace)

    def _kill_within(self, grace: float) -> None:
        deadline = time.monotonic() + grace
        self._kill_at = min(deadline, self._kill_at or deadline)

    def _end_processes(self, grace_left: float) -> None:
        try:
            if grace_left <= 0:
                # Repeat the kill less often through sudo, since each call adds a line to the system's log.
                self._kill_at = time.monotonic() + (_SUDO_INTERVAL if self._request.account else 0)
                self._task.kill()
            elif not self._terminated:
                self._task.stop(grace_left, self._request.stop_signal)
        except (Refusal, OSError, RuntimeError) as error:
            self._log_notice(f"The task could not be stopped. {error}")
        self._terminated = True

    def _log_notice(self, words: str) -> None:
        self._spool.write(f"[muster] {words}\n".encode())

    def _exit_from(self, status: int) -> Exit:
        result = os.waitstatus_to_exitcode(status)
        code, killed_by = (128 - result, -result) if result < 0 else (result, None)
        cause = Cause.SETUP_FAILED if self._record.setting_up and code else Cause.EXITED
        end = Exit(cause=cause, at=time.time(), code=code, signal=killed_by)
        if self._stopped_for:
            return self._record.exit or replace(end, cause=self._stopped_for)
        if code == 128 + signal.SIGTERM and time.monotonic() - self._stray_sigterm_at < _SHUTDOWN_WINDOW:
            return replace(end, cause=Cause.LOST, message="the machine shut down")
        if message := self._task.explain_exit(code):
            self._log_notice(f"The task {message}.")
            return replace(end, message=message)
        return replace(end, last_output=self._last_output.decode(errors="replace") if code else "")

    def _update(self, **changes: Any) -> None:
        self._record = replace(self._record, **changes)

    def _save(self) -> bool:
        if self._saved is not self._record:
            try:
                self._record.save(self._path)
            except OSError:
                return False
            self._saved = self._record
            WakePipe(Path(self._request.wake_pipe)).wake()
        return True


def prepare_process() -> int:
    """Make this process fit to supervise. Returns a pipe from which its signals are read, as bytes."""
    # Orphans of the task become our children, so none can slip away by forking twice.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    # A handler, unlike SIG_IGN, is not passed on to the task.
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, lambda *_: None)
    # Whatever the server's thread had blocked would stay blocked here, and in the task.
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    return reader
