"""What `Submitter.serve_stream` takes: the run to reach, the command, and the user's end of the stream."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Coroutine, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from muster.specs.errors import Conflict

# A Slurm job's nodes import this file, and pydantic would count against the job's memory.
if TYPE_CHECKING:
    from muster.specs.streams import Signal, Terminal, WindowSize


@dataclass(frozen=True, kw_only=True)
class TaskRun:
    key: str
    task: str
    run: int

    def has_ended(self) -> Conflict:
        return Conflict.at("", f"The task {self.task} has ended, or is being stopped.")

    def does_not_listen(self, port: int) -> Conflict:
        return Conflict.at("", f"The task {self.task} does not listen on port {port}, or not on loopback.")


@dataclass(frozen=True, kw_only=True)
class Command:
    argv: Sequence[str]
    """Empty for a shell."""
    terminal: Terminal | None = None


class Caller(Protocol):
    """The user's end of a stream."""

    async def ready(self) -> None:
        """Call this first, once the command runs or the port is connected."""

    async def read(self) -> bytes:
        """Wait for input. Empty at its end."""

    async def next_control(self) -> WindowSize | Signal:
        """Wait for a new window size or a signal. Pass it on even while the command takes no input."""

    async def write(self, data: bytes, *, errors: bool = False) -> None:
        """Send output. It waits while the user is not reading."""

    async def end_output(self) -> None:
        """Say that the port will send no more, though it may still take input."""


@asynccontextmanager
async def in_background(*work: Coroutine[Any, Any, object]) -> AsyncIterator[list[asyncio.Task[object]]]:
    """Run the coroutines until the block ends. A failure shows only to code that awaits its task."""
    tasks = [asyncio.create_task(one) for one in work]
    try:
        yield tasks
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
