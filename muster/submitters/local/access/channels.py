"""A two-way connection to a task's port, or to the agent that runs a command in it."""

import asyncio
import socket
from typing import Protocol


class Channel(Protocol):
    """Each call can raise `OSError`. What has arrived can still be received after a send has failed."""

    async def receive(self, most: int) -> bytes:
        """Empty once the other side has ended its output."""

    async def send(self, data: bytes) -> None: ...

    async def end_output(self) -> None: ...

    def close(self) -> None: ...


class SocketChannel:
    """Not asyncio's streams: once a write fails, as after the agent's exit, they drop unread data."""

    def __init__(self, connected: socket.socket) -> None:
        connected.setblocking(False)
        if connected.family != socket.AF_UNIX:
            connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket, self._loop = connected, asyncio.get_running_loop()

    async def receive(self, most: int) -> bytes:
        return await self._loop.sock_recv(self._socket, most)

    async def send(self, data: bytes) -> None:
        await self._loop.sock_sendall(self._socket, data)

    async def end_output(self) -> None:
        self._socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self._socket.close()
