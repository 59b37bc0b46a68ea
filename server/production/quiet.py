"""While a service is away every loop fails each second. The log says so briefly, and seldom."""

import logging
import time

import kombu.exceptions
import redis
from django.db import InterfaceError, OperationalError

SECONDS_BETWEEN = 30
_SERVICES = {
    "The database": (OperationalError, InterfaceError),
    "Redis": (redis.ConnectionError, redis.TimeoutError, kombu.exceptions.OperationalError),
}


class BriefOutages(logging.Filter):
    def __init__(self) -> None:
        super().__init__()
        self._quiet_until = dict.fromkeys(_SERVICES, 0.0)

    def filter(self, record: logging.LogRecord) -> bool:
        error = record.exc_info[1] if record.exc_info else None
        service = next((name for name, errors in _SERVICES.items() if isinstance(error, errors)), None)
        if not service:
            return True
        if (now := time.monotonic()) < self._quiet_until[service]:
            return False
        self._quiet_until[service] = now + SECONDS_BETWEEN
        record.msg, record.args = "%s is not answering: %s", (service, str(error).partition("\n")[0])
        record.exc_info = record.exc_text = None
        return True
