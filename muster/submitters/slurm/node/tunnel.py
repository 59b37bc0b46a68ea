"""The TLS connection that carries one stream between the server and a node.

Both ends prove that they have the key in the node's ACCESS file, which only the owner and the server can
read. Python's TLS cannot close one direction alone, so the data is in frames, and an empty one ends it.
"""

import asyncio
import json
import socket
import ssl
import tempfile
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from muster.submitters.local.access.frames import HEADER, Kind, frame

ACCESS = "access.json"
"""In the node's folder: its `port`, and the `certificate` and `key` as PEM."""
_LONGEST_MESSAGE = 1024 * 1024
# A machine that has lost its power or its network is given up after 30 seconds.
_KEEP_ALIVE = {socket.TCP_KEEPIDLE: 10, socket.TCP_KEEPINTVL: 5, socket.TCP_KEEPCNT: 4}


def new_credentials() -> dict[str, str]:
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=muster")
    # It ends with the process that listens, so no clock has to be right.
    always = datetime(1970, 1, 1, tzinfo=UTC), datetime(9999, 1, 1, tzinfo=UTC)
    certificate = x509.CertificateBuilder(name, name, key.public_key(), 1, *always).sign(key, SHA256())
    return {
        "certificate": certificate.public_bytes(Encoding.PEM).decode(),
        "key": key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()).decode(),
    }


@lru_cache(maxsize=64)
def tls_context(certificate: str, key: str, *, listens: bool) -> ssl.SSLContext:
    """Raises `OSError` or `ValueError`."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if listens else ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_REQUIRED
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.load_verify_locations(cadata=certificate)
    with tempfile.TemporaryFile("w") as file:
        print(certificate, key, sep="\n", file=file, flush=True)
        # Without a password, OpenSSL would ask on the terminal for that of an encrypted key.
        context.load_cert_chain(f"/proc/self/fd/{file.fileno()}", password="")
    return context


class Tunnel:
    """A `Channel`, after one message in each direction. A failed send drops what is unread."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer, self._left_of_frame = reader, writer, 0
        self._output_ended = False
        self.broken: asyncio.Task[None] | None = None
        """Set at the end of the input. It ends when the other side closes, or takes no more."""
        connection = writer.get_extra_info("socket")
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in (_KEEP_ALIVE | {socket.TCP_NODELAY: 1}).items():
            connection.setsockopt(socket.IPPROTO_TCP, option, value)

    async def send_message(self, message: object) -> None:
        await self._send(Kind.REQUEST, json.dumps(message).encode())

    async def receive_message(self) -> Any:
        """Raises `OSError` or `ValueError`."""
        return json.loads(await self._read(min(await self._next_length(), _LONGEST_MESSAGE)))

    async def receive(self, most: int) -> bytes:
        self._left_of_frame = self._left_of_frame or await self._next_length()
        data = await self._read(min(most, self._left_of_frame))
        self._left_of_frame -= len(data)
        if not data:
            self.broken = asyncio.create_task(self._close_at_break())
        return data

    async def send(self, data: bytes) -> None:
        await self._send(Kind.OUTPUT, data)

    async def end_output(self) -> None:
        await self._send(Kind.OUTPUT, b"")
        self._output_ended = True

    async def report_break(self) -> None:
        """Make the other side's calls fail, once it has received all that was sent."""
        await self._send(Kind.FAILED, b"")

    def close(self) -> None:
        if self._output_ended and self.broken:
            self._writer.close()
        else:
            # With both directions full, `close` would wait forever to send what nobody wants.
            self._writer.transport.abort()

    async def _close_at_break(self) -> None:
        with suppress(OSError):
            await self._next_length()
        self.close()

    async def _send(self, kind: Kind, data: bytes) -> None:
        if self._writer.is_closing():
            raise ConnectionResetError
        self._writer.write(frame(kind, data))
        await self._writer.drain()
        # `drain` need not yield, and only the loop notices that the connection is lost.
        await asyncio.sleep(0)

    async def _next_length(self) -> int:
        kind, length = HEADER.unpack(await self._read(HEADER.size))
        if kind == Kind.FAILED:
            raise ConnectionResetError
        return int(length)

    async def _read(self, size: int) -> bytes:
        try:
            return await self._reader.readexactly(size)
        except asyncio.IncompleteReadError:
            raise ConnectionResetError from None
