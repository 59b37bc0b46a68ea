"""Suggests a change to a waiting job (shorter, preemptible or smaller) with which it would start now."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import replace

from muster.scheduler.active_reservation import SHORT_JOB
from muster.scheduler.held_guarantee import not_held
from muster.scheduler.model.snapshot import Job, Request, Role
from muster.scheduler.pass_state import PassState
from muster.scheduler.steps.backfill import find_spare_room, find_start_option
from muster.specs.durations import format_duration, typeable_limit
from muster.specs.quantities import GPU, MEMORY, MIB, WHOLE, devices_first, format_amount


def suggest_start(state: PassState, request: Request, job: Job) -> str | None:
    """The suggestion as a sentence, or None.

    `state` is the result of a pass without the job, so the suggestion is true even if the job is last in the
    order.
    """
    options = list(_Suggestions(state, request, job).all())
    if not options:
        return None
    listed = options[0] if len(options) == 1 else f"{', '.join(options[:-1])}, or {options[-1]}"
    return f"It would start now if submitted {listed}."


class _Suggestions:
    def __init__(self, state: PassState, request: Request, job: Job) -> None:
        self._state, self._request, self._job = state, request, job

    def all(self) -> Iterator[str]:
        request = self._request
        # If it could start unchanged, it only waits for its turn, and no change would be what made it start.
        if self._starts(request):
            return
        if limit := self._longest_limit():
            yield f"with time_limit: {format_duration(limit).replace(' ', '')} or less"
        for mode in ("borrowed", "anytime"):
            if self._starts(replace(request, preemption=mode)):
                yield f"with preemption: {mode}"
                break
        if request.within and self._starts(replace(request, within="")):
            yield "without within"
        any_node = [replace(role, nodes=()) for role in request.roles]
        if request.nodes and self._starts(replace(request, roles=any_node)):
            yield "without nodes"
        any_model = [replace(role, gpu_models=()) for role in request.roles]
        if any_model != list(request.roles) and self._starts(replace(request, roles=any_model)):
            yield "without gpu_model"
        if smaller := next(self._smaller(), None):
            yield smaller

    def _starts(self, request: Request, job: Job | None = None) -> bool:
        state, job = self._state, job or self._job
        variants = not_held(state.hold_over(request), request, job, state.permitted_variants(request))
        if find_start_option(state, request, job, variants, set()):
            return True
        return bool(
            state.budgets and request.preemption == "anytime" and find_spare_room(state, request, job)
        )

    def _longest_limit(self) -> float | None:
        state, job = self._state, self._job
        ready = [reservation.record.ready_at for reservation in state.reservations.values()]
        ready += (held.ready_at for held in state.held_guarantees.values())
        ready += (booking.start for booking in state.bookings.by_cluster.get(self._request.cluster, ()))
        windows = {SHORT_JOB if at is None else typeable_limit(at - state.now - job.grace) for at in ready}
        limits = sorted((limit for limit in windows if limit > 0), reverse=True)
        at = bisect_left(
            limits, True, key=lambda limit: self._starts(self._request, job._replace(time_limit=limit))
        )
        return limits[at] if at < len(limits) else None

    def _smaller(self) -> Iterator[str]:
        roles = sorted(self._request.roles, key=lambda role: -role.replicas * (role.size.get(GPU, 0) + 1))
        for role in roles[:3]:
            if count := self._most(role, role.replicas, lambda role, count: replace(role, replicas=count)):
                yield f"with {count:,} {role.name} task{'' if count == 1 else 's'}"
            for resource in devices_first(role.size):
                if amount := self._most_of(role, resource):
                    yield f"with {format_amount(resource, amount)} for each {role.name} task"

    def _most_of(self, role: Role, resource: str) -> int:
        step = 1024 * MIB if resource == MEMORY else WHOLE

        def resized(role: Role, steps: int) -> Role:
            return replace(role, size={**role.size, resource: steps * step})

        return step * self._most(role, -(-role.size[resource] // step), resized)

    def _most(self, role: Role, too_many: int, changed: Callable[[Role, int], Role]) -> int:
        """The highest number below `too_many` with which the job starts, or 0."""
        enough = 0
        while too_many - enough > 1:
            count = (enough + too_many) // 2
            roles = [changed(other, count) if other is role else other for other in self._request.roles]
            starts = self._starts(replace(self._request, roles=roles))
            enough, too_many = (count, too_many) if starts else (enough, count)
        return enough
