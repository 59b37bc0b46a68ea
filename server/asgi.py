"""Import it after `django.setup()`."""

from channels.routing import ProtocolTypeRouter
from channels.sessions import CookieMiddleware
from django.core.handlers.asgi import ASGIHandler

from dashboard.sockets import PageSocket
from server.body_limit import limit_body
from server.refetch_lane import RefetchLane

application = ProtocolTypeRouter(
    {"http": RefetchLane(limit_body(ASGIHandler())), "websocket": CookieMiddleware(PageSocket.as_asgi())}
)
