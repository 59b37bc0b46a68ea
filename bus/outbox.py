"""Gathers a transaction's messages, and sends each once when it commits."""

import threading

from asgiref.sync import async_to_sync
from celery import current_app
from channels.layers import get_channel_layer
from django.db import transaction

from bus.topics import Work

PAGES_GROUP = "pages"


class _Outbox(threading.local):
    # What a rolled-back transaction leaves here goes out with the next commit, as a harmless extra hint.
    def __init__(self) -> None:
        self.work: dict[tuple[Work, tuple[int, ...]], None] = {}
        self.topics: set[str] = set()


_outbox = _Outbox()


def nudge(work: Work, *ids: int) -> None:
    _outbox.work[work, ids] = None
    transaction.on_commit(_send_work, robust=True)


def broadcast(*topics: str) -> None:
    _outbox.topics.update(topics)
    transaction.on_commit(_send_topics, robust=True)


def _send_work() -> None:
    pending, _outbox.work = _outbox.work, {}
    for work, ids in pending:
        current_app.send_task(work.value, args=ids, ignore_result=True)


def _send_topics() -> None:
    topics, _outbox.topics = _outbox.topics, set()
    if topics:
        message = {"type": "changed", "topics": sorted(topics)}
        async_to_sync(get_channel_layer().group_send)(PAGES_GROUP, message)
