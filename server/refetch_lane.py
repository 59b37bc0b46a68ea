"""Open pages refetch through one lane, so that however many there are, people's own requests go first."""

import asyncio
import time
from contextlib import suppress
from typing import Any

from server.body_limit import Application, Receive, Send

HEADER = b"muster-refetch"
# No refetch waits longer than this for other requests, or for one slow refetch ahead of it.
PATIENCE_SECONDS = 0.5
LONGEST_REST_SECONDS = 0.2


class RefetchLane:
    def __init__(self, application: Application) -> None:
        self._application, self._lane = application, asyncio.Lock()
        self._others, self._none_else = 0, asyncio.Event()
        self._none_else.set()

    async def __call__(self, scope: dict[str, Any], receive: Receive, send: Send) -> None:
        if any(name == HEADER for name, _ in scope["headers"]):
            await self._refetch(scope, receive, send)
            return
        self._others += 1
        self._none_else.clear()
        try:
            await self._application(scope, receive, send)
        finally:
            self._others -= 1
            if not self._others:
                self._none_else.set()

    async def _refetch(self, scope: dict[str, Any], receive: Receive, send: Send) -> None:
        async with self._lane:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._none_else.wait(), PATIENCE_SECONDS)
            began, work = time.monotonic(), asyncio.ensure_future(self._application(scope, receive, send))
            await asyncio.wait([work], timeout=PATIENCE_SECONDS)
            # The scheduler shares this process, and gets at least as much time as the pages.
            await asyncio.sleep(min(time.monotonic() - began, LONGEST_REST_SECONDS))
        await work
