"""Django copies a whole request to disk before any view can refuse it, so the refusal has to come first."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from django.conf import settings

from api.errors import refusal_response
from muster.specs.parsing import too_large

Message = Mapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
Application = Callable[..., Awaitable[None]]


def limit_body(application: Application) -> Application:
    async def limited(scope: dict[str, Any], receive: Receive, send: Send) -> None:
        room = settings.DATA_UPLOAD_MAX_MEMORY_SIZE

        async def receive_within_limit() -> Message:
            nonlocal room
            message = await receive()
            room -= len(message.get("body", b""))
            if room >= 0:
                return message
            response = refusal_response(too_large(settings.MUSTER_LIMITS))
            headers = [(b"content-type", b"application/json")]
            await send({"type": "http.response.start", "status": response.status_code, "headers": headers})
            await send({"type": "http.response.body", "body": response.content})
            return {"type": "http.disconnect"}

        await application(scope, receive_within_limit, send)

    return limited
