"""A typed client for Muster's REST API."""

from muster.client.client import Client
from muster.client.errors import ApiError, ClientError, Unavailable

__all__ = ["ApiError", "Client", "ClientError", "Unavailable"]
