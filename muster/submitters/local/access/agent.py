"""The process that serves one stream from inside a task, with the task's account and confinement.

Its stdout is a socket to the server. It starts for each stream and counts against the task's memory, so it
imports little.
"""

import json
import os
import queue
import signal
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from muster.submitters.local.access.frames import GREETING, HEADER, Kind, frame
from muster.submitters.local.access.listeners import connect_to_task
from muster.submitters.local.access.user_command import ContainerCommand, NotRun, UserCommand
from muster.submitters.process_tree import Process

# Not every build of Python has `pidfd_open`, so the task's first process is polled.
_POLL_SECONDS = 0.1
_LAST_WORDS_SECONDS = 0.3


class _Server:
    def __init__(self) -> None:
        self.socket, self._lock = socket.socket(fileno=os.dup(1)), threading.Lock()
        self._incoming = self.socket.makefile("rb")

    def send(self, kind: Kind, data: bytes = b"") -> None:
        with self._lock, suppress(OSError):
            self.socket.sendall(frame(kind, data))

    def receive(self) -> tuple[Kind, bytes] | None:
        """None once the server has gone."""
        with suppress(OSError):
            if len(header := self._incoming.read(HEADER.size)) == HEADER.size:
                kind, length = HEADER.unpack(header)
                if len(data := self._incoming.read(length)) == length:
                    return Kind(kind), data
        return None


class _Relay:
    """Connects a command to the server, until the command ends, the task ends or the server goes."""

    def __init__(self, server: _Server, command: UserCommand) -> None:
        self._server, self._command = server, command
        self._input: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._finished, self._server_gone = threading.Event(), False
        self._hanging_up = False

    def run(self, task_has_ended: Callable[[], bool]) -> None:
        for work in (self._read_server, self._write_input, self._report):
            _in_thread(work)
        while not self._finished.wait(_POLL_SECONDS):
            if self._server_gone or task_has_ended():
                self._hang_up()
                return

    def _hang_up(self) -> None:
        # The command may be what ended the task, and its exit code is then worth a short wait.
        if self._command.has_exited() and self._finished.wait(_LAST_WORDS_SECONDS):
            return
        self._hanging_up = True
        # In a thread, since a user who is not reading must not keep the task alive.
        last_words = _in_thread(lambda: self._server.send(Kind.TASK_ENDED))
        self._command.hang_up()
        last_words.join(_LAST_WORDS_SECONDS)

    def _read_server(self) -> None:
        while received := self._server.receive():
            kind, data = received
            if kind == Kind.INPUT:
                self._input.put(data)
            elif kind == Kind.RESIZE:
                self._command.resize(*json.loads(data))
            elif kind == Kind.SIGNAL:
                self._command.send_signal(data.decode())
        self._server_gone = True

    def _write_input(self) -> None:
        while data := self._input.get():
            self._command.write(data)
            self._server.send(Kind.TAKEN)
        self._command.end_input()

    def _report(self) -> None:
        try:
            self._command.await_start()
        except NotRun as error:
            self._send_last(Kind.FAILED, error.message.encode())
            return
        self._server.send(Kind.READY)
        for errors, data in self._command.output():
            self._server.send(Kind.ERRORS if errors else Kind.OUTPUT, data)
        self._send_last(Kind.EXIT, str(self._command.wait()).encode())

    def _send_last(self, kind: Kind, data: bytes) -> None:
        if not self._hanging_up:
            self._server.send(kind, data)
            self._finished.set()


def _in_thread(work: Callable[[], None]) -> threading.Thread:
    (thread := threading.Thread(target=work, daemon=True)).start()
    return thread


def _hand_over_connection(server: _Server, request: dict[str, Any]) -> None:
    """The server relays the connection itself, so nothing of Muster's stays in the task."""
    if connection := connect_to_task(request["port"], request["roots"], request["in_container"]):
        socket.send_fds(server.socket, [frame(Kind.READY)], [connection.fileno()])
    else:
        server.send(Kind.FAILED)


def _run_command(server: _Server, request: dict[str, Any], task_has_ended: Callable[[], bool]) -> None:
    argv, terminal, engine = request["argv"], request["terminal"], request["engine"]
    try:
        command = ContainerCommand(argv, terminal, **engine) if engine else UserCommand(argv, terminal)
    except NotRun as error:
        # As a shell reports it.
        line_end = "\r\n" if terminal else "\n"
        server.send(Kind.READY)
        server.send(Kind.ERRORS, f"muster: {error.message}{line_end}".encode())
        server.send(Kind.EXIT, str(error.code).encode())
    else:
        _Relay(server, command).run(task_has_ended)


def main() -> None:
    # People free a GPU with `pkill python`, which must not end their shell.
    with suppress(OSError):
        Path("/proc/self/comm").write_text("muster-agent")
    stopped = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stopped.set())
    server = _Server()
    server.socket.sendall(GREETING)
    if received := server.receive():
        request = json.loads(received[1])
        pid, start_ticks = request["leader"]
        leader = Process(pid, start_ticks, stat=[])
        if leader.has_ended():
            server.send(Kind.TASK_ENDED)
        elif "port" in request:
            _hand_over_connection(server, request)
        else:
            _run_command(server, request, lambda: stopped.is_set() or leader.has_ended())
    # A normal exit would wait for the lock of a file that a thread is reading.
    os._exit(0)
