"""Recent usage: amount-seconds that fade with a half-life of one day."""

from collections import defaultdict
from collections.abc import Mapping

from muster.scheduler.guarantees import capacity_of
from muster.scheduler.snapshot import Request, Snapshot
from muster.specs.gpu_models import model_of
from muster.specs.queue_paths import lineage
from muster.specs.usage import faded_seconds

# What a job holds now counts as if it were kept this much longer. Otherwise a start would not change
# anyone's usage until time had passed, and one queue would take all the room that comes free at once.
LOOKAHEAD = 3600


class FairShare:
    def __init__(self, snapshot: Snapshot) -> None:
        capacity = capacity_of(snapshot, all_nodes=True)
        self._capacity = {name: total for name, total in capacity.items() if total and model_of(name) is None}
        self._usage: defaultdict[tuple[str, str | None], dict[str, float]] = defaultdict(dict)
        by_user = defaultdict(dict, {key: dict(usage) for key, usage in snapshot.ledger.items()})
        for job in snapshot.running:
            seconds = faded_seconds(job.placed_at, snapshot.now, seen_at=snapshot.now)
            seconds += LOOKAHEAD if job.stop_at is None else 0
            _add(by_user[job.request.queue, job.request.owner], job.usage, seconds)
        for (queue, owner), usage in by_user.items():
            self._charge(queue, owner, usage, 1)

    def start(self, request: Request) -> None:
        self._charge(request.queue, request.owner, request.ask, LOOKAHEAD)

    def _charge(self, queue: str, owner: str, usage: Mapping[str, float], seconds: float) -> None:
        for key in [(queue, owner), *((path, None) for path in lineage(queue))]:
            _add(self._usage[key], usage, seconds)

    def of(self, queue: str, owner: str | None = None) -> float:
        """By dominant resource: for how many seconds it is as if they had had all of it."""
        usage = self._usage.get((queue, owner), {})
        return max((usage.get(name, 0) / total for name, total in self._capacity.items()), default=0)


def _add(sums: dict[str, float], usage: Mapping[str, float], seconds: float) -> None:
    for resource, amount in usage.items():
        sums[resource] = sums.get(resource, 0) + amount * seconds
