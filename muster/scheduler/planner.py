"""One scheduling pass: `plan` turns a snapshot into starts, evictions and reservations.

A pass has these steps (see `_Pass.run`):

1. Set aside the reserving jobs of clusters that do not answer.
2. Renew each claim, which is the room kept for a job whose victims are stopping.
3. Start the jobs that have stopped in order to be resized.
4. Renew the other reservations of earlier passes.
5. Give each waiting job its turn, in which it tries to start, then to preempt, then to reserve.
   If a job gives up its reservation, those that were refused before it get another turn.
6. Give the room that is left to elastic jobs, and to `anytime` jobs that have no budget.
7. Stop the jobs that are in the way of a booking.
"""

from collections.abc import Sequence, Set
from dataclasses import replace
from functools import partial
from operator import itemgetter

from muster.scheduler.active_reservation import ActiveReservation, Candidate
from muster.scheduler.decisions import EndedReservation, Plan, Start, move_start, start_on
from muster.scheduler.held_guarantee import HeldGuarantee, not_held
from muster.scheduler.model.families import SizeRange
from muster.scheduler.model.snapshot import Job, Request, Running, Snapshot, WaitingClass
from muster.scheduler.pass_state import PassState
from muster.scheduler.placement.gangs import Placement, place_on
from muster.scheduler.placement.gpu_variants import Variant
from muster.scheduler.policy.bookings import NONE_CLOSED
from muster.scheduler.steps.backfill import SearchKey, find_spare_room, find_start_option, lenders_used_by
from muster.scheduler.steps.booked_room import booked_room
from muster.scheduler.steps.futility import Futility
from muster.scheduler.steps.order import Order
from muster.scheduler.steps.own_guarantee import GuaranteeHolds
from muster.scheduler.steps.preemption import Eviction, could_preempt, find_claim, renew_claim
from muster.scheduler.steps.refusals import Refusals
from muster.scheduler.steps.renewal import LaterReservations
from muster.scheduler.steps.renewal_order import renewal_order, with_positions
from muster.scheduler.steps.reservation import Reserver, find_reservation
from muster.scheduler.steps.resizing import Resizer, only_shrinks, resume, resuming, wait_before_growing
from muster.scheduler.steps.ruled_out import RuledOut
from muster.scheduler.steps.scopes import (
    Scope,
    could_reserve_in,
    quota_to_clear,
    scopes_awaited,
    scopes_of,
    scopes_taken,
)
from muster.scheduler.steps.victims import Victims

# Choosing victims is the most expensive part of a pass. Jobs over this limit preempt in the next pass.
MAX_CLAIMS_PER_PASS = 32

_WaitingJobs = Sequence[tuple[WaitingClass, Job]]


def plan(snapshot: Snapshot) -> Plan:
    return _Pass(snapshot).run()


class _Pass:
    def __init__(self, snapshot: Snapshot) -> None:
        self._state = PassState(snapshot)
        self._victims = Victims(self._state)
        self._starts: list[Start] = []
        self._evictions: list[Eviction] = []
        self._ended: dict[int, EndedReservation] = {}
        self._done: set[int] = set()
        """The ids of the jobs that need no further turn in this pass."""
        self._refusals = Refusals(self._state, self._done)
        self._new_claims = 0
        self._awaited_scopes = frozenset[Scope]()
        """No job may begin to reserve in these scopes, because a job ahead needs them all at once."""
        self._refused: list[tuple[WaitingClass, Job, frozenset[Scope]]] = []
        """In order, the jobs that could reserve no nodes, each with the scopes that those ahead await."""
        self._ruled_out = RuledOut(self._state)
        self._holds = GuaranteeHolds(self._state)
        self._later = LaterReservations(self._state)

    def run(self) -> Plan:
        reserving = sorted(self._state.snapshot.reserving_jobs, key=renewal_order)
        renewable, paused = self._set_aside_jobs_in_outage(reserving)
        self._renew_claims(renewable)
        for waiting, job in resuming(self._state):
            if placement := resume(self._state, waiting.request, job):
                self._start(waiting, job, placement)
        self._renew_reservations(renewable)
        self._give_turns()
        resizer = Resizer(self._state, (start.waiting for start in self._starts))
        for at, start in enumerate(self._starts):
            if placement := resizer.larger_start(start.running):
                self._starts[at] = move_start(self._state, start, placement)
        self._start_jobs_without_budget()
        return self._build_plan(reserving, paused, resizer.could_grow())

    def _set_aside_jobs_in_outage(self, reserving: _WaitingJobs) -> tuple[_WaitingJobs, list[Job]]:
        """Splits off the jobs whose cluster does not answer, as after a restart.

        They reserve nothing in this pass, but their stored reservations stay, so they keep their turn.
        """
        clusters = self._state.snapshot.clusters
        renewable = [pair for pair in reserving if not clusters[pair[0].request.cluster].outage]
        paused = [job for waiting, job in reserving if clusters[waiting.request.cluster].outage]
        self._done.update(job.id for job in paused)
        return renewable, paused

    def _renew_claims(self, renewable: _WaitingJobs) -> None:
        for waiting, job in renewable:
            if job.reservation and job.reservation.claim:
                self._renew_claim(waiting, job)

    def _renew_reservations(self, renewable: _WaitingJobs) -> None:
        """Renews reservations of quota and of nodes. A claim that was not renewed counts as one of nodes."""
        for position, (waiting, job) in enumerate(renewable):
            if job.id in self._done or job.id in self._state.claims:
                continue
            if job.reservation and job.reservation.queue:
                self._renew_quota_reservation(waiting, job)
            else:
                self._later = LaterReservations(self._state, renewable[position + 1 :])
                self._renew_node_reservation(waiting, job)
        self._later = LaterReservations(self._state)

    def _give_turns(self) -> None:
        turns = Order(self._state).turns(self._refusals.following, self._ruled_out, self._pass_over)
        for waiting, job in turns:
            self._give_turn(waiting, job)

    def _give_turn(self, waiting: WaitingClass, job: Job) -> set[Scope]:
        """Returns the scopes that the job has given up, and that no job ahead of it has taken."""
        state, awaited = self._state, self._awaited_scopes
        before = state.reservations.get(job.id)
        failed = self._take_turn(waiting, job)
        if job.id not in self._done:
            self._hold_guarantee(waiting.request, job)
        if not failed or self._awaited_scopes != awaited:
            self._ruled_out.forget()
        if failed:
            self._ruled_out.extend(waiting, job, self._all_fail)
        after = state.reservations.get(job.id)
        still_wants_nodes = job.reservation and job.id not in self._done and not (after and after.placement)
        freed = scopes_of(before) - scopes_taken(state) if before else set()
        freed = freed and self._offer(freed)
        if still_wants_nodes or (failed and job.reserves_after <= state.now):
            self._refused.append((waiting, job, awaited))
        return freed

    def _offer(self, freed: set[Scope]) -> set[Scope]:
        """Gives the refused jobs another turn until the scopes are taken. Returns those that are left.

        Otherwise a reservation would always pass to a job behind its holder, and never to one ahead of it.
        """
        state, refused, awaited = self._state, self._refused, self._awaited_scopes
        self._refused, self._awaited_scopes = [], frozenset()
        for waiting, job, awaited_ahead in refused:
            is_ruled_out = self._ruled_out.standing_of(waiting, job) is not None
            if is_ruled_out or not could_reserve_in(waiting.request, freed):
                self._refused.append((waiting, job, awaited_ahead))
                continue
            self._awaited_scopes |= awaited_ahead
            if not job.reservation:
                self._refusals.of(waiting).could_not_reserve = False
            freed |= self._give_turn(waiting, job)
            if job.id in state.reservations:
                freed -= scopes_taken(state)
        self._awaited_scopes |= awaited
        self._ruled_out.forget()
        return freed

    def _hold_guarantee(self, request: Request, job: Job) -> None:
        if held := self._holds.hold_for(request, job):
            self._awaited_scopes |= {held}

    def _hold_ahead_of(self, request: Request) -> HeldGuarantee | None:
        held = self._state.hold_over(request)
        return held if held and held in self._awaited_scopes else None

    def _start_jobs_without_budget(self) -> None:
        state, full = self._state, set[int]()

        def following(waiting: WaitingClass, start: int) -> int | None:
            request, jobs = waiting.request, waiting.jobs
            if request.preemption != "anytime" or waiting.id in full:
                return None
            if not any(
                state.budgets.exhausted(request, variant.usage) for variant in state.variants(request)
            ):
                return None
            served = state.started, state.claims, state.reservations
            return next(
                (at for at in range(start, len(jobs)) if not any(jobs[at].id in ids for ids in served)), None
            )

        for waiting, job in (
            Order(state).turns(following, RuledOut(state), following) if state.budgets else ()
        ):
            if option := find_spare_room(state, waiting.request, job):
                hosts = lenders_used_by(state, waiting.request, option.placement, option.lenders)
                self._start(waiting, job, option.placement, hosts)
            else:
                full.add(waiting.id)

    def _all_fail(self, sizes: SizeRange, job: Job) -> bool:
        if self._state.bookings.held_by(sizes.smallest) or self._holds.could_hold_for(sizes):
            return False
        if held := self._hold_ahead_of(request := sizes.smallest):
            variants = self._state.variants(request)
            if len(not_held(held, request, Job(0), variants)) < len(variants):
                return not not_held(held, request, job, variants)
        futility = Futility(self._state, sizes, job)
        return (
            futility.cannot_start()
            and futility.cannot_reserve(self._awaited_scopes)
            and (self._new_claims >= MAX_CLAIMS_PER_PASS or futility.cannot_preempt(self._victims))
        )

    def _pass_over(self, waiting: WaitingClass, position: int) -> int | None:
        """Notes what the job's turn would have found, and names the next job of its class."""
        job = waiting.jobs[position]
        self._refused.append((waiting, job, self._awaited_scopes))
        if waiting.count == 1:
            return None
        refusals = self._refusals.of(waiting)
        refusals.could_not_start(job)
        refusals.could_not_reserve = True
        return self._refusals.following(waiting, position + 1)

    def _build_plan(
        self, reserving: _WaitingJobs, paused: Sequence[Job], could_grow: Sequence[Running]
    ) -> Plan:
        state = self._state
        for_bookings = {
            key: why for key, why in state.bookings.due_to_stop().items() if key not in state.stopping
        }
        since = {
            one.job.id: state.now if one.could_grow_since is None else one.could_grow_since
            for one in could_grow
        }
        due = (one.job.id for one in could_grow if state.now >= since[one.job.id] + wait_before_growing(one))
        to_grow = [job_id for job_id in due if job_id not in for_bookings]
        for job_id in (*for_bookings, *to_grow):
            state.evict(job_id)
        leaving = [state.running[job_id] for job_id in for_bookings]
        for job_id in (*to_grow, *(one.job.id for one in leaving if only_shrinks(state, one, [one]))):
            state.mark_resizing(job_id)
        state.set_ignored(frozenset())
        state.set_closed(NONE_CLOSED)
        earlier = {job.id: job.reservation for _, job in reserving}
        reservations = with_positions(state.claims | state.reservations, earlier)
        reservations |= {
            job.id: job.reservation for job in paused if job.reservation and not self._times_out(job)
        }
        lost = (job.id for _, job in reserving if job.id not in reservations and job.id not in state.started)
        ended = {job_id: self._ended.get(job_id, EndedReservation("cancelled")) for job_id in lost}
        return Plan(
            self._starts,
            self._evictions,
            reservations,
            ended,
            for_bookings,
            since,
            to_grow,
            state,
            self._victims.searched_in_vain,
        )

    def _renew_claim(self, waiting: WaitingClass, job: Job) -> None:
        """Starts the job if its victims have left, or else keeps its claim if that is still valid."""
        state, request = self._state, waiting.request
        if not (claim := renew_claim(state, waiting, job)):
            return
        rooms = [booked_room(state, request)] if state.bookings.held_by(request) else []
        placements = (
            place_on(room.free, claim.variant, claim.record.nodes, {})
            for room in (*rooms, state.node_set(request.cluster))
        )
        placement = next(filter(None, placements), None)
        if placement and not state.quota.exceeded(request, claim.variant.usage):
            self._start(waiting, job, placement)
        else:
            state.add_reservation(claim)

    def _renew_quota_reservation(self, waiting: WaitingClass, job: Job) -> None:
        """Renews a reservation of quota. To get nodes, the job must wait for its turn in the order.

        Otherwise the queues that have a max would always reserve nodes ahead of the others.
        """
        state = self._state
        variants = state.permitted_variants(waiting.request)
        state.set_ignored(frozenset())
        if reservation := Reserver(state, waiting, job).reserve(variants, quota_only=True):
            state.add_reservation(reservation)

    def _renew_node_reservation(self, waiting: WaitingClass, job: Job) -> None:
        """Lets a job that reserved nodes earlier start, preempt or reserve again, before all other jobs.

        It keeps out of what the later jobs have reserved. If a waiting job outranks it, it only reserves
        here, and may start when its turn comes.
        """
        state = self._state
        variants = state.permitted_variants(waiting.request)
        apart = self._later.apart(waiting.request, variants)
        state.set_ignored(frozenset())
        unchallenged = [
            variant for variant in apart if not state.is_challenged(Candidate(waiting.request, job, variant))
        ]
        challenged = len(unchallenged) < len(apart)
        if not challenged and (self._try_start(waiting, job, apart) or self._try_claim(waiting, job, apart)):
            return
        # Prefer the variants in which no waiting job outranks it. If it moved off the GPU model that its
        # queue is guaranteed, it would lose the reservation that it won by that guarantee.
        if not (challenged and unchallenged and self._try_reserve(waiting, job, unchallenged)):
            self._try_reserve(waiting, job, apart)
        if not challenged and len(apart) == len(variants) and job.id in state.reservations:
            self._done.add(job.id)
            self._hold_guarantee(waiting.request, job)

    def _take_turn(self, waiting: WaitingClass, job: Job) -> bool:
        """Tries to start the job, then to preempt, then to reserve. True if that surely changed nothing."""
        state, refusals = self._state, self._refusals.of(waiting)
        if job.id in self._done:
            return False
        if job.reservation:
            self._take_turn_while_reserving(waiting, job)
            return False
        # Another part of its class may have failed since this job was put in the order.
        if refusals.could_not_reserve and refusals.span is not None and job.span >= refusals.span:
            return True
        request = waiting.request
        variants = not_held(self._hold_ahead_of(request), request, job, state.permitted_variants(request))
        if self._try_start(waiting, job, variants, refusals.tries):
            return False
        refusals.could_not_start(job)
        if refusals.could_not_reserve:
            return True
        if self._try_claim(waiting, job, variants):
            return False
        if job.reserves_after <= state.now:
            if self._try_reserve(waiting, job, variants):
                return False
            refusals.could_not_reserve = True
        return True

    def _take_turn_while_reserving(self, waiting: WaitingClass, job: Job) -> None:
        state, request = self._state, waiting.request
        has_only_quota = job.id in state.reservations and not state.reservations[job.id].placement
        held = self._hold_ahead_of(request) if has_only_quota else None
        if held and not not_held(held, request, job, state.variants(request)):
            return
        previous = state.remove_reservation(job.id)
        variants = not_held(held, request, job, state.permitted_variants(request))
        claimed = previous and previous.record.claim
        if self._try_start(waiting, job, variants) or (
            not claimed and self._try_claim(waiting, job, variants)
        ):
            return
        if previous and previous.placement:
            state.add_reservation(previous)
        else:
            self._try_reserve(waiting, job, variants)

    def _try_start(
        self,
        waiting: WaitingClass,
        job: Job,
        variants: Sequence[Variant],
        refused: set[SearchKey] | None = None,
    ) -> bool:
        """Starts the job if there is room that it may use now."""
        state, request = self._state, waiting.request
        if not (
            option := find_start_option(state, request, job, variants, set() if refused is None else refused)
        ):
            return False
        placement, lenders, outranked = option
        self._start(waiting, job, placement, lenders_used_by(state, request, placement, lenders))
        self._displace(outranked, job, request)
        return True

    def _start(
        self, waiting: WaitingClass, job: Job, placement: Placement, hosts: frozenset[int] = frozenset()
    ) -> None:
        """Records a start. `hosts` are the ids of the jobs whose reserved room it is backfilled into."""
        self._starts.append(start := start_on(self._state, waiting, job, placement, hosts))
        self._state.start(start.running)
        self._done.add(job.id)

    def _try_claim(self, waiting: WaitingClass, job: Job, variants: Sequence[Variant]) -> bool:
        """Stops victims for the job and claims their room, if the job may preempt and then fits."""
        state, request = self._state, waiting.request
        if self._new_claims >= MAX_CLAIMS_PER_PASS or not could_preempt(state, request, job, variants):
            return False
        if not (found := find_claim(state, self._victims, waiting, job, variants)):
            return False
        claim, evictions, ignored = found
        for eviction in evictions:
            state.evict(eviction.victim)
        state.add_reservation(claim)
        state.fair_share.start(request)
        leaving = [state.running[job_id] for job_id in claim.record.awaits]
        for eviction in evictions:
            if shrinks := only_shrinks(state, state.running[eviction.victim], leaving):
                state.mark_resizing(eviction.victim)
            self._evictions.append(replace(eviction, shrinks=shrinks))
        self._new_claims += 1
        self._done.add(job.id)
        self._displace(ignored, job, request)
        return True

    def _try_reserve(self, waiting: WaitingClass, job: Job, variants: Sequence[Variant]) -> bool:
        """Reserves nodes or quota for the job. If it gets no nodes, notes the scopes that it waits for."""
        state = self._state
        if self._times_out(job):
            return False
        awaited_scopes = self._awaited_scopes
        # A job that has reserved nodes ignores the awaited scopes. One that has reserved only quota must
        # still keep out of the awaited device groups.
        if job.reservation:
            awaited_scopes = frozenset(
                scope for scope in awaited_scopes if job.reservation.queue and not isinstance(scope, str)
            )
        search = partial(find_reservation, state, waiting, job, variants, awaited_scopes)
        found = self._later.sparing(waiting.request.cluster, search, itemgetter(0))
        if not (found and found[0].placement):
            state.close_to(waiting.request, job)
            self._awaited_scopes |= scopes_awaited(state, waiting.request, variants)
            self._awaited_scopes |= quota_to_clear(state, waiting.request, job, variants)
        if not found:
            return False
        reservation, outranked = found
        state.add_reservation(reservation)
        self._displace(outranked, job)
        return True

    def _times_out(self, job: Job) -> bool:
        """Whether the job has reserved for its whole `gang.timeout`. If so, records that as the cause."""
        if (
            job.reservation
            and job.gang_timeout
            and self._state.now >= job.reservation.since + job.gang_timeout
        ):
            self._ended[job.id] = EndedReservation("timed_out")
            return True
        return False

    def _displace(self, outranked: Set[int], by: Job, served: Request | None = None) -> None:
        """Makes the `outranked` jobs reserve again, since the job `by` may have taken their room.

        A job that cannot do so loses its reservation. `served` is the request of `by` if that job starts or
        preempts, and None if it only reserves.
        """
        state = self._state
        displaced = [
            reservation
            for job_id in list(state.reservations)
            if job_id in outranked and (reservation := state.remove_reservation(job_id))
        ]
        for reservation in displaced:
            state.set_ignored(frozenset())
            job = reservation.job._replace(reservation=reservation.record)
            if served and self._uses_up_turn(served, reservation):
                self._awaited_scopes |= scopes_of(reservation)
                self._done.add(job.id)
                self._ended[job.id] = EndedReservation("preempted", by.id)
            elif renewed := self._reserve_again(reservation, job):
                state.add_reservation(renewed)
            else:
                self._ended[job.id] = EndedReservation("preempted", by.id)

    def _reserve_again(self, displaced: ActiveReservation, job: Job) -> ActiveReservation | None:
        state, request = self._state, displaced.request
        variants = self._later.apart(request, state.permitted_variants(request))
        reserver = Reserver(state, displaced.waiting, job)
        search = partial(reserver.reserve, variants, quota_only=not displaced.placement)
        return self._later.sparing(request.cluster, search, lambda reservation: reservation)

    def _uses_up_turn(self, served: Request, reservation: ActiveReservation) -> bool:
        """Whether the reservation ends because a higher priority of its queue used it while others waited.

        Otherwise a stream of high-priority jobs could all start on one reservation, ahead of everyone else.
        """
        state = self._state
        if served.queue != reservation.request.queue or state.priority_lead(served, reservation.request) <= 0:
            return False

        def is_no_higher(request: Request) -> bool:
            return request.queue != served.queue or state.priority_lead(request, reservation.request) <= 0

        return any(
            state.contends(Candidate(waiting.request, job, variant), reservation.candidate)
            for waiting, job, _ in self._refused
            if not job.reservation and is_no_higher(waiting.request)
            for variant in state.permitted_variants(waiting.request)
        )
