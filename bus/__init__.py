"""Messages that leave after commit. Each is only a hint: lost, late or doubled, it changes no outcome."""

from bus.outbox import PAGES_GROUP, broadcast, nudge, nudge_now
from bus.topics import (
    HEALTH,
    JOBS,
    PEOPLE,
    POOL,
    QUEUES,
    READINGS,
    WAITING,
    Work,
    inbox_topic,
    job_topic,
    log_topic,
)

__all__ = [
    "HEALTH",
    "JOBS",
    "PAGES_GROUP",
    "PEOPLE",
    "POOL",
    "QUEUES",
    "READINGS",
    "WAITING",
    "Work",
    "broadcast",
    "inbox_topic",
    "job_topic",
    "log_topic",
    "nudge",
    "nudge_now",
]
