"""Takes the server's connections on a node, and joins each to a task."""

import asyncio
import socket
import ssl
import time
from collections.abc import Callable
from contextlib import closing, nullcontext, suppress

from muster.specs.errors import Conflict
from muster.submitters.local.access.channels import Channel
from muster.submitters.local.access.frames import LONGEST_DATA
from muster.submitters.local.access.task_entry import TaskEntry
from muster.submitters.slurm.node.tunnel import Tunnel
from muster.submitters.streams import TaskRun, in_background

# Anyone can connect, and each handshake takes 256 KiB of the job's memory.
MOST_HANDSHAKES = 32
_HANDSHAKE_SECONDS = 10
_CROWDED_SECONDS = 1
"""How long a handshake may take while another waits for its place."""


class StreamListener:
    def __init__(self, context: ssl.SSLContext, entry_of: Callable[[TaskRun], TaskEntry]) -> None:
        self._context, self._entry_of = context, entry_of
        both = socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both else socket.AF_INET
        self._socket = socket.create_server(("", 0), family=family, dualstack_ipv6=both, backlog=256)
        self._socket.setblocking(False)
        self.port: int = self._socket.getsockname()[1]
        # Each search for a port reads all of /proc, and many threads of that would starve the loop.
        self._searches = asyncio.Semaphore(4)
        self.streams: set[asyncio.Task[None]] = set()

    async def run(self) -> None:
        due: dict[asyncio.Task[None], float] = {}
        while True:
            try:
                connection, _ = await asyncio.get_running_loop().sock_accept(self._socket)
            except OSError:
                await asyncio.sleep(_CROWDED_SECONDS)
                continue
            while len(due) >= MOST_HANDSHAKES:
                left = due[oldest := next(iter(due))] - time.monotonic()
                if not (await asyncio.wait(due, timeout=left, return_when=asyncio.FIRST_COMPLETED))[0]:
                    oldest.cancel()
            handshake = asyncio.create_task(self._shake_hands(connection))
            due[handshake] = time.monotonic() + _CROWDED_SECONDS
            handshake.add_done_callback(due.pop)

    async def _shake_hands(self, connection: socket.socket) -> None:
        def begin(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            self.streams.add(stream := asyncio.create_task(self._serve(Tunnel(reader, writer))))
            stream.add_done_callback(self.streams.discard)

        with suppress(OSError):
            await asyncio.get_running_loop().connect_accepted_socket(
                lambda: asyncio.StreamReaderProtocol(asyncio.StreamReader(), begin),
                connection,
                ssl=self._context,
                ssl_handshake_timeout=_HANDSHAKE_SECONDS,
            )

    async def _serve(self, server: Tunnel) -> None:
        with closing(server), suppress(OSError):
            await server.send_message("ready")
            request = await server.receive_message()
            entry = self._entry_of(TaskRun(**request["run"]))
            try:
                if (target := request["target"]) is None:
                    await entry.check_running()
                    await server.send_message({})
                    return
                async with self._searches if isinstance(target, int) else nullcontext():
                    task = await entry.open(target)
                with closing(task):
                    await server.send_message({"in_container": entry.in_container})
                    await _join(server, task)
            except Conflict as refusal:
                await server.send_message({"refusal": str(refusal)})


async def _join(server: Tunnel, task: Channel) -> None:
    """Copy both ways until the server closes. To close first could lose what it has not yet read."""
    output_ended = asyncio.Event()

    async def copy_output() -> None:
        try:
            while data := await task.receive(LONGEST_DATA):
                await server.send(data)
            await server.end_output()
        except OSError:
            await server.report_break()
        output_ended.set()

    async def copy_input() -> None:
        while data := await server.receive(LONGEST_DATA):
            try:
                await task.send(data)
            except OSError:
                await output_ended.wait()
                await server.report_break()
                while await server.receive(LONGEST_DATA):
                    pass
                break
        with suppress(OSError):
            await task.end_output()
        assert server.broken
        await server.broken
        raise ConnectionResetError

    async with in_background(copy_output(), copy_input()) as copying:
        await asyncio.wait(copying, return_when=asyncio.FIRST_EXCEPTION)
