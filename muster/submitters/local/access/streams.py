"""The server's side of a stream to a task that one of Muster's supervisors runs."""

import asyncio
import json
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, Protocol

from muster.specs.errors import Conflict
from muster.specs.streams import PIECE, WindowSize
from muster.submitters.local.access.channels import Channel
from muster.submitters.local.access.frames import HEADER, LONGEST_DATA, Kind, frame
from muster.submitters.local.access.task_entry import TaskEntry
from muster.submitters.streams import Caller, Command, TaskRun, in_background


class Entry(Protocol):
    """A `TaskEntry`, or what stands for one on another machine."""

    run: TaskRun
    in_container: bool

    async def open(self, target: dict[str, Any] | int) -> Channel: ...

    async def check_running(self) -> None: ...


class _AgentFrames:
    def __init__(self, channel: Channel) -> None:
        self._channel, self._sending = channel, asyncio.Lock()

    async def send(self, kind: Kind, data: bytes) -> None:
        async with self._sending:
            await self._channel.send(frame(kind, data))

    async def receive(self) -> tuple[int, bytes]:
        """Raises `OSError`."""
        kind, length = HEADER.unpack(await self._read(HEADER.size))
        # The agent runs as the task's owner, so the server does not trust it.
        if length > LONGEST_DATA:
            raise ConnectionAbortedError
        return kind, await self._read(length)

    async def _read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (more := await self._channel.receive(size - len(data))):
                raise ConnectionResetError
            data += more
        return data


class TaskStream:
    def __init__(self, entry: Entry, caller: Caller) -> None:
        self._entry, self._run, self._caller = entry, entry.run, caller

    async def serve(self, target: Command | int) -> int:
        if isinstance(target, Command):
            return await self._run_command(target)
        with closing(await self._entry.open(target)) as connection:
            await self._relay(connection)
        return 0

    async def _run_command(self, command: Command) -> int:
        request = {"argv": list(command.argv), "terminal": command.terminal and command.terminal.as_data()}
        # When the channel closes, the agent ends the command if it still runs.
        with closing(await self._entry.open(request)) as agent:
            code = await self._talk_to(_AgentFrames(agent))
        if code and self._entry.in_container:
            # A container's end kills the command, which the agent cannot tell from the command's own exit.
            await self._entry.check_running()
        return code

    async def _talk_to(self, agent: _AgentFrames) -> int:
        caller, taken = self._caller, asyncio.Event()

        async def copy_input() -> None:
            while data := await caller.read():
                taken.clear()
                await agent.send(Kind.INPUT, data)
                await taken.wait()
            await agent.send(Kind.INPUT, b"")

        async def copy_controls() -> None:
            while control := await caller.next_control():
                if isinstance(control, WindowSize):
                    await agent.send(Kind.RESIZE, json.dumps([control.rows, control.columns]).encode())
                else:
                    await agent.send(Kind.SIGNAL, control.encode())

        await self._next_frame(agent)
        await caller.ready()
        async with in_background(copy_input(), copy_controls()):
            while True:
                kind, data = await self._next_frame(agent)
                if kind == Kind.EXIT:
                    return int(data)
                if kind == Kind.TAKEN:
                    taken.set()
                else:
                    await caller.write(data, errors=kind == Kind.ERRORS)

    async def _next_frame(self, agent: _AgentFrames) -> tuple[int, bytes]:
        try:
            kind, data = await agent.receive()
        except OSError:
            why = "The task has ended, or Muster's process in it was killed"
            raise Conflict.at("", f"The connection to {self._run.task} broke. {why}.") from None
        if kind == Kind.TASK_ENDED:
            raise self._run.has_ended()
        if kind == Kind.FAILED:
            why = data.decode(errors="replace")
            raise Conflict.at("", f"Nothing could be run in the task {self._run.task}. {why}")
        return kind, data

    async def _relay(self, connection: Channel) -> None:
        caller = self._caller

        async def copy_input() -> None:
            # A server may answer and close before it has read all. Its answer still has to arrive.
            with suppress(OSError):
                while data := await caller.read():
                    await connection.send(data)
                await connection.end_output()

        await caller.ready()
        async with in_background(copy_input()) as [copying]:
            try:
                while data := await connection.receive(PIECE):
                    await caller.write(data)
            except OSError:
                raise Conflict.at("", f"The task {self._run.task} broke off the connection.") from None
            await caller.end_output()
            await copying


class LocalStream(TaskStream):
    def __init__(self, task_folder: Path, stop_file: Path, run: TaskRun, caller: Caller) -> None:
        super().__init__(TaskEntry(task_folder, stop_file, run), caller)
