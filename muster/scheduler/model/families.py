"""Families: job classes that differ only in the CPU and memory of their tasks.

Thousands of such classes may wait. What holds for both the smallest and the largest request of a range of
them is worked out once, and not for each class.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from math import inf
from operator import attrgetter, is_
from typing import TypeVar

from muster.scheduler.model.snapshot import Job, Request, Snapshot, WaitingClass
from muster.scheduler.model.task_mix import TaskMix, mix_of

# The classes of a family up to this size are looked at one by one.
SMALL_FAMILY = 8

Fact = TypeVar("Fact")
_sizes_of = attrgetter("request.sizes")


class SizeRange:
    """Some classes of one family. None asks for less than `smallest`, or for more than `largest`."""

    def __init__(self, classes: Sequence[WaitingClass]) -> None:
        self.classes = classes

    @property
    def is_small(self) -> bool:
        return len(self.classes) <= SMALL_FAMILY

    @cached_property
    def ids(self) -> frozenset[int]:
        return frozenset(map(attrgetter("id"), self.classes))

    @cached_property
    def task_mix(self) -> TaskMix:
        return mix_of((waiting.request, waiting.count) for waiting in self.classes)

    @cached_property
    def _amounts(self) -> list[tuple[int, ...]]:
        """For each position in `Request.sizes`, the amount that each class asks for."""
        sizes = list(map(_sizes_of, self.classes))
        return [tuple([size[at] for size in sizes]) for at in range(len(sizes[0]))]

    @cached_property
    def smallest(self) -> Request:
        return self.classes[0].request.resized(tuple(map(min, self._amounts)))

    @cached_property
    def largest(self) -> Request:
        return self.classes[0].request.resized(tuple(map(max, self._amounts)))

    @cached_property
    def leader(self) -> Job | None:
        """The job that outranks the most others: the oldest interrupted one, or else any."""
        interrupted = [job for waiting in self.classes for job in waiting.interrupted[:1]]
        any_job = next((waiting.jobs[0] for waiting in self.classes if waiting.jobs), None)
        return min(interrupted, key=attrgetter("id"), default=any_job)

    @cached_property
    def first_queued_at(self) -> float:
        return min((job.queued_at for waiting in self.classes for job in waiting.jobs), default=inf)

    @cached_property
    def halves(self) -> tuple["SizeRange", "SizeRange"]:
        """The lower and the upper half, by the amount that varies by the largest factor."""
        widest = max(self._amounts, key=lambda amounts: max(amounts) / max(min(amounts), 1))
        ordered = [self.classes[at] for at in sorted(range(len(widest)), key=widest.__getitem__)]
        middle = len(ordered) // 2
        return SizeRange(ordered[:middle]), SizeRange(ordered[middle:])

    def by_fact(self, fact_of: Callable[[Request], Fact]) -> Iterator[tuple["SizeRange", Fact]]:
        """Every class, in groups that share a fact.

        A fact that holds for two requests must hold for all the sizes between them.
        """
        if len(self.classes) == 1:
            yield self, fact_of(self.classes[0].request)
        elif (fact := fact_of(self.smallest)) == fact_of(self.largest):
            yield self, fact
        else:
            for half in self.halves:
                yield from half.by_fact(fact_of)


def families_of(snapshot: Snapshot) -> dict[str, SizeRange]:
    """The whole families, by `Request.family`. One that has not changed keeps its `SizeRange`."""
    members = defaultdict(list)
    for waiting in snapshot.waiting:
        members[waiting.request.family].append(waiting)
    families = {}
    by_cluster: dict[str, dict[str, SizeRange]] = {name: {} for name in snapshot.clusters}
    for key, classes in members.items():
        cluster = classes[0].request.cluster
        earlier = snapshot.clusters[cluster].memo.get(SizeRange, {}).get(key)
        same = earlier and len(earlier.classes) == len(classes) and all(map(is_, earlier.classes, classes))
        families[key] = by_cluster[cluster][key] = earlier if same else SizeRange(classes)
    for cluster, latest in by_cluster.items():
        snapshot.clusters[cluster].memo[SizeRange] = latest
    return families
