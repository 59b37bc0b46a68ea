"""Usage against the limits on a queue's path."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from muster.scheduler.snapshot import Holding, Request
from muster.specs.queues import QueueSettings, lineage

JOBS = "jobs"


@dataclass(frozen=True)
class Bound:
    """One limit that a request counts against."""

    kind: Literal["queue_max", "user_max", "max_jobs"]
    queue: str
    resource: str
    limit: int
    used: int
    need: int

    @property
    def left(self) -> int:
        return max(self.limit - self.used, 0)


class QuotaBook:
    def __init__(self, queues: Mapping[str, QueueSettings], holdings: Iterable[Holding]) -> None:
        self._queues = queues
        self._used: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._used_by: defaultdict[tuple[str, str], Counter[str]] = defaultdict(Counter)
        self._jobs: Counter[str] = Counter()
        for holding in holdings:
            self.charge(holding)

    def charge(self, holding: Holding) -> None:
        for path in lineage(holding.queue):
            self._used[path].update(holding.resources)
            self._used_by[path, holding.owner].update(holding.resources)
            self._jobs[path] += holding.jobs

    def bounds(self, request: Request) -> Iterator[Bound]:
        for path in lineage(request.queue):
            queue = self._queues[path]
            for resource, need in request.ask.items():
                if (limit := queue.max.get(resource)) is not None:
                    yield Bound("queue_max", path, resource, limit, self._used[path][resource], need)
                if (limit := queue.user_max.get(resource)) is not None:
                    used = self._used_by[path, request.owner][resource]
                    yield Bound("user_max", path, resource, limit, used, need)
            if queue.max_jobs is not None:
                yield Bound("max_jobs", path, JOBS, queue.max_jobs, self._jobs[path], 1)

    def exceeded(self, request: Request) -> list[Bound]:
        return [bound for bound in self.bounds(request) if bound.need > bound.left]
