"""One scheduling pass."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from muster.scheduler.blockers import what_blocks
from muster.scheduler.placement import arrange
from muster.scheduler.quota import QuotaBook
from muster.scheduler.rooms import Room, rooms_now
from muster.scheduler.snapshot import Holding, Request, Snapshot, WaitingClass, WaitingJob
from muster.specs.launch import Member
from muster.specs.replies import Blocker

_Entry = tuple[WaitingJob, WaitingClass]


@dataclass(frozen=True)
class Start:
    job: int
    members: Sequence[Member]


@dataclass(frozen=True)
class Plan:
    starts: Sequence[Start]
    waits: Mapping[int, Sequence[Blocker]]
    """For each class that still has jobs waiting, what blocks it once the starts are made."""


def plan(snapshot: Snapshot) -> Plan:
    quota = QuotaBook(snapshot.queues, snapshot.holdings)
    rooms = {name: rooms_now(cluster) for name, cluster in snapshot.clusters.items()}
    starts: list[Start] = []
    started: Counter[int] = Counter()
    blocked: set[int] = set()

    def can_start(waiting: WaitingClass) -> bool:
        request = waiting.request
        if waiting.id in blocked or quota.exceeded(request) or not arrange(request, rooms[request.cluster]):
            blocked.add(waiting.id)
        return waiting.id not in blocked

    for job, waiting in _in_order(snapshot.waiting, can_start):
        request = waiting.request
        if waiting.id in blocked:
            continue
        if quota.exceeded(request) or not (members := _place(request, job, rooms[request.cluster])):
            blocked.add(waiting.id)
            continue
        quota.charge(Holding(request.queue, request.owner, 1, request.ask))
        starts.append(Start(job.id, members))
        started[waiting.id] += 1
    waits = {
        waiting.id: what_blocks(snapshot, waiting.request, quota, rooms[waiting.request.cluster])
        for waiting in snapshot.waiting
        if started[waiting.id] < waiting.count
    }
    return Plan(starts, waits)


def most_that_could_start(snapshot: Snapshot, requests: Sequence[tuple[Request, int]]) -> list[int]:
    """For each request and its count of jobs, how many of them a snapshot has to list."""
    quota = QuotaBook(snapshot.queues, snapshot.holdings)
    free: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for name, cluster in snapshot.clusters.items():
        for room in rooms_now(cluster):
            free[name].update(room.free)
    return [
        min(
            [count]
            + [bound.left // bound.need for bound in quota.bounds(request)]
            + [free[request.cluster][resource] // need for resource, need in request.ask.items()]
        )
        for request, count in requests
    ]


def _in_order(classes: Sequence[WaitingClass], can_start: Callable[[WaitingClass], bool]) -> Iterator[_Entry]:
    """Each queue lines up by priority, then age. Among queues, the one whose head is oldest goes next."""
    lines: defaultdict[str, list[_Entry]] = defaultdict(list)
    for waiting in classes:
        lines[waiting.request.queue] += [(job, waiting) for job in waiting.jobs]

    def heads(line: list[_Entry]) -> Iterator[_Entry]:
        line.sort(key=lambda entry: (-entry[1].request.priority, entry[0].id))
        for job, waiting in line:
            # A young job that is ahead by priority, and blocked, would make older ones miss their turn.
            if waiting.request.priority == line[-1][1].request.priority or can_start(waiting):
                yield job, waiting

    return heapq.merge(*map(heads, lines.values()), key=lambda entry: entry[0].id)


def _place(request: Request, job: WaitingJob, rooms: Sequence[Room]) -> list[Member] | None:
    preferred = job.avoid and arrange(request, [room for room in rooms if room.node not in job.avoid])
    if not (arrangement := preferred or arrange(request, rooms)):
        return None
    return [
        Member(role=role.name, index=index, node=room.node, size=role.size, devices=room.take(role.size))
        for role in request.roles
        for index, room in enumerate(arrangement[role.name])
    ]
