"""Opens a channel to a task of this machine."""

import asyncio
import json
import socket
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from muster.specs.errors import Conflict
from muster.submitters.local.access.channels import Channel, SocketChannel
from muster.submitters.local.access.frames import GREETING, HEADER, LONGEST_DATA, Kind, frame
from muster.submitters.local.access.listeners import connect_to_task
from muster.submitters.local.containers.container import Container
from muster.submitters.local.process.own_python import isolated_command
from muster.submitters.local.state.command_socket import start_in_task
from muster.submitters.local.state.run_records import RunRecord, record_path
from muster.submitters.streams import TaskRun

_AGENT = isolated_command(f"{__package__}.agent")
START_SECONDS = 60

Result = TypeVar("Result")


@dataclass
class TaskEntry:
    folder: Path
    stop_file: Path
    run: TaskRun
    other_roots: Callable[[], Sequence[int]] = list
    """Finds the pids above any processes of the task that are not below its supervisor."""
    in_container: bool = False
    """Known once it is open."""

    async def open(self, target: dict[str, Any] | int) -> Channel:
        """`target` is a port, or a command's `argv` and `terminal`. Raises `Conflict`."""
        record = await asyncio.to_thread(self._running_record)
        self.in_container = bool(record.container)
        connect = self._connect if isinstance(target, int) else self._start_command
        return SocketChannel(await in_own_thread(connect, record, target))

    async def check_running(self) -> None:
        await asyncio.to_thread(self._running_record)

    def _running_record(self) -> RunRecord:
        if not (path := record_path(self.folder, self.run.run)).exists() and not self.stop_file.exists():
            why = "An admin has to run the web server on the cluster's machine, with the same MUSTER_DATA"
            raise Conflict.at("", f"This web server cannot see the task {self.run.task}. {why}.")
        record = RunRecord.read(path)
        alive = all(process and process.is_alive() for process in (record.supervisor, record.root))
        if record.exit or self.stop_file.exists() or not (alive and record.started_at and record.leader):
            raise self.run.has_ended()
        return record

    def _start_agent(self, record: RunRecord, request: dict[str, Any]) -> socket.socket:
        """Returns the socket once the agent has greeted, and has been sent the request."""
        assert record.leader
        try:
            agent = start_in_task(self.folder, _AGENT)
        except FileNotFoundError:
            why = "an older release of Muster started it, or the disk was full then"
            raise Conflict.at("", f"The task {self.run.task} cannot be entered, because {why}.") from None
        except ConnectionError:
            raise self.run.has_ended() from None
        with _closed_on_error(agent):
            agent.settimeout(START_SECONDS)
            said = b""
            with suppress(OSError):
                while GREETING not in said and len(said) < LONGEST_DATA and (more := agent.recv(4096)):
                    said += more
                if GREETING in said:
                    request = request | {"leader": [record.leader.pid, record.leader.start_ticks]}
                    agent.sendall(frame(Kind.REQUEST, json.dumps(request).encode()))
                    return agent
            self._running_record()
            why = said.decode(errors="replace").strip().rpartition("\n")[2][:500]
            why = why or "The task's folder may be gone, or its memory used up."
            raise Conflict.at("", f"Muster could not start a process in the task {self.run.task}. {why}")

    def _start_command(self, record: RunRecord, command: dict[str, Any]) -> socket.socket:
        engine = None
        if record.container:
            start = Container.from_data(record.container).exec_command
            engine = {"start": start(terminal=bool(command["terminal"])), "control": start(terminal=False)}
        return self._start_agent(record, command | {"engine": engine})

    def _connect(self, record: RunRecord, port: int) -> socket.socket:
        assert record.root
        wanted: dict[str, Any] = {
            "port": port,
            "roots": [record.root.pid, *self.other_roots()],
            "in_container": bool(record.container),
        }
        # Under its own account the server can look by itself, which is quicker.
        connection = self._connect_as_owner(record, wanted) if record.account else connect_to_task(**wanted)
        if not connection:
            self._running_record()
            raise self.run.does_not_listen(port)
        return connection

    def _connect_as_owner(self, record: RunRecord, wanted: dict[str, Any]) -> socket.socket | None:
        with self._start_agent(record, wanted) as agent, suppress(OSError):
            for descriptor in socket.recv_fds(agent, HEADER.size, 1, socket.MSG_CMSG_CLOEXEC)[1]:
                return socket.socket(fileno=descriptor)
        return None


async def in_own_thread(call: Callable[..., Result], *arguments: object) -> Result:
    """A stuck task or disk can hold a thread for long, so it gets none that other streams share."""
    executor = ThreadPoolExecutor(1, "agent")
    try:
        return await asyncio.get_running_loop().run_in_executor(executor, call, *arguments)
    finally:
        executor.shutdown(wait=False)


@contextmanager
def _closed_on_error(opened: socket.socket) -> Iterator[None]:
    try:
        yield
    except BaseException:
        opened.close()
        raise
