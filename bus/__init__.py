"""Messages that leave after commit. Each is only a hint: lost, late or doubled, it changes no outcome."""

from bus.outbox import PAGES_GROUP, broadcast, nudge
from bus.topics import JOBS, WAITING, Work, job_topic, log_topic

__all__ = ["JOBS", "PAGES_GROUP", "WAITING", "Work", "broadcast", "job_topic", "log_topic", "nudge"]
