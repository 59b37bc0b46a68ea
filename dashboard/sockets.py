"""One socket for each open page. It says only that something changed, and the page refetches it."""

import asyncio
import re
from typing import Any

from channels.db import database_sync_to_async
from channels.generic.websocket import AsyncJsonWebsocketConsumer
from django.conf import settings
from django.contrib.auth import get_user
from django.contrib.sessions.backends.db import SessionStore
from django.http import HttpRequest

import bus
from accounts.models import User
from clusters.models import Cluster
from control.health import cluster_check, scheduler_check
from jobs.access import Viewer, all_jobs

HEARTBEAT_SECONDS = 5
SIGNED_OUT = 4401


class PageSocket(AsyncJsonWebsocketConsumer):  # type: ignore[misc]
    """/ws/jobs/ follows the list, and /ws/jobs/ID/ one job."""

    _heartbeat: asyncio.Task[None] | None = None

    async def connect(self) -> None:
        route = re.fullmatch(r"/ws/jobs/(?:([0-9]{1,18})/)?", self.scope["path"])
        self._job_id = int(route[1]) if route and route[1] else None
        if not route or not self._is_from_our_page() or not await self._authorize():
            await self.close()
            return
        await self.channel_layer.group_add(bus.PAGES_GROUP, self.channel_name)
        await self.accept()
        self._heartbeat = asyncio.create_task(self._beat())

    async def disconnect(self, code: int) -> None:
        if self._heartbeat:
            self._heartbeat.cancel()
        await self.channel_layer.group_discard(bus.PAGES_GROUP, self.channel_name)

    async def receive(self, *args: Any, **kwargs: Any) -> None:
        """Pages have nothing to say."""

    async def dispatch(self, message: dict[str, Any]) -> None:
        # Channels would hop to a thread for each message, to tidy database connections that these never use.
        if message["type"] != "changed":
            await super().dispatch(message)
        elif parts := {self._parts[topic] for topic in self._parts.keys() & message["topics"]}:
            await self.send_json({"changed": sorted(parts)})

    def _is_from_our_page(self) -> bool:
        """Browsers send cookies with another site's socket too, so the origin has to be checked."""
        headers = {name: value.decode("latin-1") for name, value in self.scope["headers"]}
        origin = headers.get(b"origin", "")
        return origin in settings.CSRF_TRUSTED_ORIGINS or origin.partition("://")[2] == headers.get(b"host")

    @database_sync_to_async  # type: ignore[untyped-decorator]
    def _authorize(self) -> bool:
        request = HttpRequest()
        request.session = SessionStore(self.scope["cookies"].get(settings.SESSION_COOKIE_NAME))
        if not isinstance(user := get_user(request), User):
            return False
        parts = {bus.WAITING: "page"}
        if self._job_id is None:
            parts[bus.JOBS] = "page"
        elif job := all_jobs().filter(pk=self._job_id).first():
            parts[bus.job_topic(job.pk)] = "page"
            if Viewer(user).manages(job):
                parts[bus.log_topic(job.pk)] = "log"
        else:
            return False
        self._parts = parts
        return True

    async def _beat(self) -> None:
        """Lets the page tell silence from a dead socket, and ends the socket of a user who has left."""
        while True:
            await self.send_json({"trouble": await database_sync_to_async(_trouble)()})
            await asyncio.sleep(HEARTBEAT_SECONDS)
            if not await self._authorize():
                await self.close(SIGNED_OUT)
                return
            # Membership of a group expires after a day.
            await self.channel_layer.group_add(bus.PAGES_GROUP, self.channel_name)


def _trouble() -> str:
    if not scheduler_check().ok:
        return "The scheduler has stalled, so waiting jobs will not start. Running jobs go on."
    return " ".join(
        f"The cluster {cluster} cannot be watched: {cluster.outage or 'it has gone silent'}."
        for cluster in Cluster.objects.filter(active=True)
        if not cluster_check(cluster).ok
    )
