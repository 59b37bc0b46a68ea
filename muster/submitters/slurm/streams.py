"""The server's side of a stream to a task on a Slurm node."""

import asyncio
import ssl
import time
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from muster.specs.errors import Conflict
from muster.submitters.local.access.streams import TaskStream
from muster.submitters.local.access.task_entry import START_SECONDS, in_own_thread
from muster.submitters.slurm.attempt_folder import AttemptFolder
from muster.submitters.slurm.node.tunnel import ACCESS, Tunnel, tls_context
from muster.submitters.streams import Caller, Command, TaskRun

CONNECT_SECONDS = 20
"""Enough for the node's process to start, which it does after the tasks, and again if it is killed."""
_RETRY_SECONDS = 0.1
# A port that has ended its output may be slow to take the rest of its input.
_CLOSE_SECONDS = 3600


class _Access(BaseModel):
    port: int = Field(gt=0, lt=65536)
    certificate: str = Field(max_length=4096)
    key: str = Field(max_length=4096)


class _Reply(BaseModel):
    refusal: str = Field("", max_length=2000)
    in_container: bool = False


async def serve(
    folder: AttemptFolder, node: str, address: str, run: TaskRun, target: Command | int, caller: Caller
) -> int:
    return await TaskStream(_NodeEntry(folder, node, address, run), caller).serve(target)


@dataclass
class _NodeEntry:
    folder: AttemptFolder
    node: str
    address: str
    run: TaskRun
    in_container: bool = False

    async def open(self, target: dict[str, Any] | int) -> Tunnel:
        return await self._ask(await self._connect_patiently(), target)

    async def check_running(self) -> None:
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                tunnel = await self._connect()
        except (OSError, ValueError):
            raise self.run.has_ended() from None
        (await self._ask(tunnel, None)).close()

    async def _ask(self, tunnel: Tunnel, target: dict[str, Any] | int | None) -> Tunnel:
        """Never repeated, since the command may have run."""
        with ExitStack() as on_error:
            on_error.enter_context(closing(tunnel))
            try:
                async with asyncio.timeout(START_SECONDS + CONNECT_SECONDS):
                    await tunnel.send_message({"run": asdict(self.run), "target": target})
                    reply = _Reply.model_validate(await tunnel.receive_message())
            except (OSError, ValueError):
                raise Conflict.at("", f"{self.node} did not answer. The task may have ended.") from None
            if reply.refusal:
                raise Conflict.at("", reply.refusal)
            self.in_container = reply.in_container
            on_error.pop_all()
        return tunnel

    async def _connect_patiently(self) -> Tunnel:
        firewall = f"No firewall may keep the server from any TCP port of {self.address}"
        why = f"That node or the shared folder does not answer. {firewall}"
        deadline = time.monotonic() + CONNECT_SECONDS
        while (left := deadline - time.monotonic()) > 0:
            try:
                async with asyncio.timeout(left):
                    return await self._connect()
            except TimeoutError:
                pass
            except ValidationError:
                why = "That node has not written its port in the shared folder, which may be full"
            except (ssl.SSLError, ValueError):
                why = f"Its {ACCESS} in the shared folder is damaged, or out of date"
            except OSError as error:
                why = f"The connection failed: {error.strerror or 'it was closed'}. {firewall}"
            await asyncio.sleep(_RETRY_SECONDS)
        raise Conflict.at("", f"The task {self.run.task} on {self.node} cannot be entered. {why}.")

    async def _connect(self) -> Tunnel:
        """Raises `OSError` or `ValueError`."""
        access = _Access.model_validate(await in_own_thread(self.folder.read, self.node, ACCESS))
        certificate = ssl.PEM_cert_to_DER_cert(access.certificate)
        context = tls_context(ssl.DER_cert_to_PEM_cert(certificate), access.key, listens=False)
        reader, writer = await asyncio.open_connection(
            self.address, access.port, ssl=context, ssl_shutdown_timeout=_CLOSE_SECONDS
        )
        try:
            # The owner chose the port and the certificate. Only a process with the same key gets any data.
            if writer.get_extra_info("ssl_object").getpeercert(binary_form=True) != certificate:
                raise ConnectionRefusedError
            # In TLS 1.3, only this shows that the node has accepted the connection.
            await (tunnel := Tunnel(reader, writer)).receive_message()
        except BaseException:
            writer.transport.abort()
            raise
        return tunnel
