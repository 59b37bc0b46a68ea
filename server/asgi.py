"""Import it after `django.setup()`."""

from channels.routing import ProtocolTypeRouter
from channels.sessions import CookieMiddleware
from django.core.handlers.asgi import ASGIHandler

from dashboard.sockets import PageSocket
from server.body_limit import limit_body

application = ProtocolTypeRouter(
    {"http": limit_body(ASGIHandler()), "websocket": CookieMiddleware(PageSocket.as_asgi())}
)
