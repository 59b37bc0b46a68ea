"""The wrapper's main loop: waits for Muster's run request, runs the task, and records how it ended."""

from __future__ import annotations

import base64
import json
import os
import queue
import select
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from muster.submitters.graceful_stop import GracefulStop
from muster.submitters.process_tree import (
    LEFTOVER_SECONDS,
    describe_left_running,
    left_running,
    signal_descendants,
)

from . import CHUNK, PROGRAM, SETUP, SETUP_DONE, SETUP_GATE, control_server, processes, task_folders
from .log_files import Output, Status

_KILL_INTERVAL = 0.1
_NEVER = float("inf")


class Wrapper:
    def __init__(self, setup: dict[str, Any]) -> None:
        self._setup, self._work = setup, Path("work").absolute()
        self._setup_files = Path("setup").absolute()
        self._gang_is_set_up = False
        logs = Path(os.environ["LOG_DIR"])
        self._status, self._output = Status(logs, run=-1), Output(logs, setup["log_size"])
        self._runs: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        self._kill_at = _NEVER
        """When the grace of Muster's stop ends."""
        self._sigterm_at = float("-inf")
        self._wake_reader, self._wake_writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(self._wake_writer, warn_on_full_buffer=False)
        # A handler, unlike SIG_IGN, is not passed on to the task.
        for number in (signal.SIGCHLD, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
            signal.signal(number, lambda *_: None)
        signal.signal(signal.SIGTERM, self._note_sigterm)

    def serve(self) -> int:
        """Returns the container's exit code."""
        processes.adopt_orphans()
        try:
            self._folders = task_folders.prepare(self._setup, self._work)
            host = socket.gethostbyname(os.environ["NM_HOST"])
            ports = [control_server.free_port() for _ in range(1 + self._setup["ports"])]
            self._record(
                host=host,
                ports=ports,
                door=control_server.start_server(host, self._setup["token"], self._handle_request),
            )
        except OSError as error:
            self._refuse(f"its container could not be prepared: {error}", 126, cause="turned_away")
            return 126
        while True:
            request = self._next_run()
            if not request:
                break
            self._run(request)
            if not self._status.fields.get("holds"):
                break
        return int(self._status.fields.get("exit", {}).get("code") or 0)

    def _note_sigterm(self, *_: object) -> None:
        self._sigterm_at = time.monotonic()
        processes.leave_the_process_group()

    def _handle_request(self, request: dict[str, Any]) -> Any:
        """Runs in one of the control server's threads."""
        if request["do"] == "measure":
            return processes.measure(self._setup["gpus"])
        if request["do"] == "stop":
            self._kill_at = min(self._kill_at, time.monotonic() + request["grace"])
        elif request["do"] == "run":
            self._runs.put(request)
        elif request["do"] == "end_setup":
            self._gang_is_set_up = True
        with suppress(BlockingIOError):
            os.write(self._wake_writer, b"\0")
        return {}

    def _pause(self, sources: list[int], timeout: float | None) -> None:
        select.select([self._wake_reader, *sources], [], [], timeout)
        with suppress(BlockingIOError):
            os.read(self._wake_reader, 65536)

    def _next_run(self) -> dict[str, Any] | None:
        while self._kill_at == _NEVER:
            if self._runs.empty():
                self._pause([], None)
                continue
            request = self._runs.get()
            if request["run"] == self._status.fields["run"] + 1:
                return request
        return None

    def _run(self, request: dict[str, Any]) -> None:
        for field in ("started_at", "exit", "clear", "holds", "gone_at", "left_running", "setup"):
            self._status.fields.pop(field, None)
        self._status.fields["run"], self._output.last = request["run"], b""
        if request["run"]:
            self._output.notice(f"restart {request['run']}")
        env = {**self._cache_variables(request), **request["default_env"], **os.environ}
        env.update({**self._folders, **request["env"]})
        if request.get("setup_variable"):
            env[request["setup_variable"]] = str(self._setup_files)
            self._status.fields["setup"] = "running"
        output, log = os.pipe()
        try:
            # Keep a reference: a discarded Popen reaps its process, whose exit would then be lost.
            self._leader = processes.spawn(request["argv"], env, request["workdir"] or str(self._work), log)
        except processes.NotStarted as refusal:
            return self._refuse(*refusal.args)
        finally:
            os.close(log)
        self._status.fields["started_at"] = time.time()
        self._watch(output, request["grace"], request["stop_signal"])
        os.close(output)
        end, lowest = self._status.fields["exit"], request["restarts_from"]
        holds = end["cause"] == "exited" and lowest is not None and end["code"] >= lowest
        # `clear`: no process of this run is left. `holds`: the container stays, for a restart of the task.
        return self._record(clear=True, holds=holds, gone_at=time.time())

    def _cache_variables(self, request: dict[str, Any]) -> dict[str, str]:
        cache = request.get("cache")
        if not cache or "XDG_CACHE_HOME" in os.environ:
            return {}
        try:
            task_folders.make_private(Path(cache["folder"]))
        except OSError as error:
            self._output.notice(f"The task has no cache: {error}")
            return {}
        return dict(cache["variables"])

    def _follow_setup(self) -> bool:
        """Returns whether the task's command still waits for setup."""
        if "setup" not in self._status.fields or "exit" in self._status.fields:
            return False
        if (self._setup_files / SETUP_DONE).exists():
            self._status.fields["setup"] = "done"
        if self._gang_is_set_up and self._kill_at == _NEVER:
            # On a full disk, the next round tries again.
            with suppress(OSError):
                (self._setup_files / SETUP_GATE).write_text("\n")
                del self._status.fields["setup"]
        return True

    def _watch(self, output: int, grace: float, stop_signal: int) -> None:
        """Copy output and carry out stops, until no process of the task is left."""
        os.set_blocking(output, False)
        sources, leftovers_at, leftovers_killed_at = [output], _NEVER, _NEVER
        stopper: threading.Thread | None = None
        while True:
            setting_up = self._follow_setup()
            can_block = (
                self._status.save()
                and not setting_up
                and min(self._kill_at, leftovers_at, leftovers_killed_at) == _NEVER
            )
            self._pause(sources, None if can_block else _KILL_INTERVAL)
            status, children_left = processes.reap(self._leader.pid)
            if sources and not self._copy(output):
                sources = []
            if status is not None:
                self._note_exit(status)
                leftovers_at = _NEVER if stopper else time.monotonic() + LEFTOVER_SECONDS
            if not children_left and "exit" in self._status.fields:
                break
            now = time.monotonic()
            if now >= leftovers_at:
                self._note_leftovers()
                leftovers_at, leftovers_killed_at = _NEVER, now + grace
            grace_left = min(self._kill_at, leftovers_killed_at) - now
            if leftovers_at != _NEVER or grace_left == _NEVER:
                continue
            if not stopper:
                stopper = threading.Thread(target=GracefulStop(os.getpid(), grace_left, stop_signal).run)
                stopper.start()
            if grace_left <= 0:
                signal_descendants(os.getpid())
        if stopper:
            # Wait for the thread, or it would stop the task's next run too.
            stopper.join()

    def _note_leftovers(self) -> None:
        commands = [command for command in left_running(os.getpid()) if not processes.is_gpu_query(command)]
        if commands:
            self._status.fields["left_running"] = commands
            self._output.notice(describe_left_running(commands))

    def _copy(self, output: int) -> bool:
        """Copy the task's output from the pipe. Returns False once nobody can write to it."""
        try:
            data = os.read(output, CHUNK)
        except BlockingIOError:
            return True
        self._output.write(data)
        return bool(data)

    def _note_exit(self, status: int) -> None:
        killed_by = os.WTERMSIG(status) if os.WIFSIGNALED(status) else None
        code = processes.exit_code(status)
        end = {"cause": "exited", "at": time.time(), "code": code, "signal": killed_by}
        if self._kill_at != _NEVER:
            end["cause"] = "stopped"
        elif code:
            end["cause"] = "setup_failed" if "setup" in self._status.fields else "exited"
            end["last_output"] = self._output.last.decode(errors="replace")
        # YARN ends a container with SIGTERM for all, then SIGKILL. An exit in between is not the task's own.
        time.sleep(max(self._sigterm_at + self._setup["kill_delay"] - time.monotonic(), 0))
        self._status.fields["exit"] = end

    def _refuse(self, words: str, code: int, cause: str = "refused") -> None:
        self._output.notice(words)
        self._record(exit={"cause": cause, "at": time.time(), "code": code, "message": words}, clear=True)

    def _record(self, **fields: Any) -> None:
        self._status.fields.update(fields)
        while not self._status.save():
            time.sleep(1)


def main() -> None:
    del os.environ[PROGRAM]
    setup = json.loads(base64.b64decode(os.environ.pop(SETUP)))
    nodes = setup.get("nodes")
    if nodes and os.environ["NM_HOST"] not in nodes:
        sys.exit("The job does not name this node.")
    processes.fork_under_guard()
    code = Wrapper(setup).serve()
    # YARN replaces each failed container of a job that names nodes. Muster reads the task's own exit.
    sys.exit(0 if nodes else code)
