"""Finds a node for every task of a gang, or for none."""

from collections import Counter
from collections.abc import Sequence

from muster.scheduler.rooms import Room, total_free
from muster.scheduler.snapshot import Request, Role
from muster.specs.quantities import CPU, MEMORY, Resources, is_device

Arrangement = dict[str, list[Room]]
"""For each role, the room of each of its tasks."""

# Packing tasks of mixed sizes is NP-hard, so the exact search is bounded.
SEARCH_TASKS = 200
SEARCH_NODE_VISITS = 200_000


def arrange(request: Request, rooms: Sequence[Room]) -> Arrangement | None:
    """Place the gang on few nodes, and on the fullest that will do. The rooms are left unchanged."""
    if whole := [room for room in rooms if how_many_fit(request.ask, room.free, 1)]:
        tightest = min(whole, key=lambda room: _bulk(room.free))
        return {role.name: [tightest] * role.replicas for role in request.roles}
    if any(total_free(rooms, resource) < need for resource, need in request.ask.items()):
        return None
    if any(room_for(role, rooms) < role.replicas for role in request.roles):
        return None
    largest_first = sorted(request.roles, key=lambda role: _bulk(role.size), reverse=True)
    return _greedy(largest_first, rooms) or _search(largest_first, rooms)


def how_many_fit(size: Resources, free: Resources, wanted: int) -> int:
    return min([wanted, *(free.get(resource, 0) // amount for resource, amount in size.items())])


def room_for(role: Role, rooms: Sequence[Room]) -> int:
    """How many of the role's tasks the rooms could take, leaving other roles aside."""
    return min(role.replicas, sum(how_many_fit(role.size, room.free, role.replicas) for room in rooms))


def _bulk(resources: Resources) -> tuple[int, int, int]:
    devices = sum(amount for resource, amount in resources.items() if is_device(resource))
    return devices, resources.get(CPU, 0), resources.get(MEMORY, 0)


def _less(free: Resources, size: Resources, count: int = 1) -> dict[str, int]:
    return {resource: amount - size.get(resource, 0) * count for resource, amount in free.items()}


def _greedy(roles: Sequence[Role], rooms: Sequence[Room]) -> Arrangement | None:
    free: dict[Room, Resources] = {room: room.free for room in rooms}
    in_use: set[Room] = set()
    arrangement: Arrangement = {}
    for role in roles:
        fit = {room: n for room in rooms if (n := how_many_fit(role.size, free[room], role.replicas))}
        chosen = arrangement[role.name] = []
        while left := role.replicas - len(chosen):
            if not fit:
                return None
            best = min(fit, key=lambda room: (room not in in_use, -min(fit[room], left), _bulk(free[room])))
            count = min(fit.pop(best), left)
            chosen += [best] * count
            free[best] = _less(free[best], role.size, count)
            in_use.add(best)
    return arrangement


def _search(roles: Sequence[Role], rooms: Sequence[Room]) -> Arrangement | None:
    """Backtrack, for gangs where the best choice for one role leaves no room for another."""
    if sum(role.replicas for role in roles) > SEARCH_TASKS:
        return None
    tasks = [role for role in roles for _ in range(role.replicas)]
    free: dict[Room, Resources] = {room: room.free for room in rooms}
    arrangement: Arrangement = {role.name: [] for role in roles}
    dead_ends: set[object] = set()
    visits = 0

    def place(position: int) -> bool:
        nonlocal visits
        if position == len(tasks):
            return True
        visits += len(rooms)
        # Nodes with equal room are interchangeable, so only one of each is tried.
        states = {room: tuple(sorted(free[room].items())) for room in rooms}
        situation = (position, frozenset(Counter(states.values()).items()))
        if situation in dead_ends:
            return False
        role = tasks[position]
        distinct = {states[room]: room for room in reversed(rooms) if how_many_fit(role.size, free[room], 1)}
        for room in sorted(distinct.values(), key=lambda room: _bulk(free[room])):
            if visits > SEARCH_NODE_VISITS:
                return False
            before, free[room] = free[room], _less(free[room], role.size)
            arrangement[role.name].append(room)
            if place(position + 1):
                return True
            arrangement[role.name].pop()
            free[room] = before
        dead_ends.add(situation)
        return False

    return arrangement if place(0) else None
