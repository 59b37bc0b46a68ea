"""The pool's totals. A pass has them at hand, and a page would have to read every device for them."""

from dataclasses import asdict

import bus
from control.models import Digest
from muster.scheduler.census import Census, PoolCount

__all__ = ["Census", "PoolCount", "last_census", "store_census"]

_NAME = "census"


def store_census(census: Census) -> None:
    if (data := asdict(census)) != Digest.read(_NAME):
        Digest.write(_NAME, data)
        bus.broadcast(bus.POOL)


def last_census() -> Census:
    data = Digest.read(_NAME) or {}
    return Census(**data | {"pools": [PoolCount(**pool) for pool in data.get("pools", ())]})
