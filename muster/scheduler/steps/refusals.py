"""Remembers the turns that have failed in a pass, so that later jobs of their class need not repeat them."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence, Set
from dataclasses import dataclass, field
from math import inf

from muster.scheduler.model.snapshot import Job, WaitingClass
from muster.scheduler.pass_state import PassState
from muster.scheduler.steps.backfill import SearchKey


@dataclass
class ClassRefusals:
    """Free room only shrinks during a pass, so later jobs of the class skip these searches."""

    tries: set[SearchKey] = field(default_factory=set)
    span: float | None = None
    """The shortest span (time limit plus grace) of a job that could not start."""
    could_not_reserve: bool = False

    def could_not_start(self, job: Job) -> None:
        self.span = min(job.span, inf if self.span is None else self.span)


class Refusals:
    def __init__(self, state: PassState, done: Set[int]) -> None:
        """`done` are the ids of the jobs that need no further turn. The caller adds to it."""
        self._by_time_limit, self._done = bool(state.bookings.by_cluster), done
        self._by_class = defaultdict[object, ClassRefusals](ClassRefusals)

    def of(self, waiting: WaitingClass) -> ClassRefusals:
        return self._by_class[self._key(waiting)]

    def _key(self, waiting: WaitingClass) -> object:
        """With bookings, a shorter job may reserve or preempt where a longer one could not."""
        return (waiting.id, waiting.jobs[0].time_limit) if self._by_time_limit else waiting.id

    def following(self, waiting: WaitingClass, start: int) -> int | None:
        """The position of the class's next job that is not done, and would not repeat a failure."""
        jobs, refusals = waiting.jobs, self._by_class.get(self._key(waiting))
        if not (refusals or waiting.reserving):
            return start if start < len(jobs) else None
        span_to_beat = refusals.span if refusals and refusals.could_not_reserve else None
        positions: Sequence[int] = range(start, len(jobs))
        if span_to_beat is not None and span_to_beat <= waiting.shortest_span:
            positions = waiting.reserving[bisect_left(waiting.reserving, start) :]
        for position in positions:
            job = jobs[position]
            if (
                job.id not in self._done
                if job.reservation
                else span_to_beat is None or job.span < span_to_beat
            ):
                return position
        return None
