"""The mutable state of one pass: running jobs, free capacity, quota usage and reservations.

It also has the rules on who may use a reservation's room or take the reservation over.
"""

from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from functools import cache, cached_property, partial
from itertools import chain
from math import inf
from typing import Literal

from muster.scheduler.active_reservation import ActiveReservation, Candidate
from muster.scheduler.held_guarantee import HeldGuarantee
from muster.scheduler.model.families import SizeRange, families_of
from muster.scheduler.model.free_capacity import free_capacity, vacant_capacity, with_shares
from muster.scheduler.model.node_capacity import NO_DEVICES, Batch, DeviceGroup, NodeCapacity
from muster.scheduler.model.snapshot import Job, Request, Running, Snapshot
from muster.scheduler.model.task_mix import mix_of
from muster.scheduler.placement.fragmentation import Scorer
from muster.scheduler.placement.gangs import Placement, place
from muster.scheduler.placement.gpu_variants import Variant, variants_of
from muster.scheduler.placement.node_sets import NodeSet
from muster.scheduler.policy.bookings import NONE_CLOSED, Bookings, Closed
from muster.scheduler.policy.budgets import Budgets
from muster.scheduler.policy.closed_room import ClosedRoom, closed_room
from muster.scheduler.policy.fair_share import FairShare
from muster.scheduler.policy.feasibility import EmptyPool
from muster.scheduler.policy.guarantees import Guarantees
from muster.scheduler.policy.non_preemptible import NonPreemptibleUsage
from muster.scheduler.policy.occupancy import Change, first_accepted
from muster.scheduler.policy.quota import Quotas, UsageTotals
from muster.specs.queue_inheritance import inherited, priorities_are_shared
from muster.specs.queue_paths import branch

# A stalled reservation cannot be taken over until it is this old (seconds), so that two jobs do not keep
# taking it from each other.
SHORTEST_TURN = 3600
# For this many seconds after a job has stopped to be resized, it gets its room back before other jobs.
RESUME_SECONDS = 60


class PassState:
    """The pool during one pass. Each start, eviction and reservation changes it.

    To ask what a job could do without certain reservations, callers pass their job ids to `set_ignored`. That
    setting lasts until the next call, so set it before reading free capacity or quota. In the same way,
    `set_closed` says which bookings' room is taken out of the free capacity.
    """

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot, self.now = snapshot, snapshot.now
        self.running = {running.job.id: running for running in snapshot.running}
        self.started: set[int] = set()
        stopping = [running for running in snapshot.running if running.stop_at is not None]
        self.stopping = {running.job.id for running in stopping if not running.is_stuck(self.now)}
        """The ids of the stopping jobs, without the stuck ones."""
        self._stuck = [running for running in stopping if running.is_stuck(self.now)]
        self.budgets, self.bookings = Budgets(snapshot), Bookings(snapshot)
        self.first_to_go: dict[int, Literal["idle", "bypassed", "budget"]] = {
            running.job.id: "budget" for running in self.budgets.overspending() if running.stop_at is None
        }
        """By job id, why any job may preempt it."""
        self.first_to_go |= {
            running.job.id: running.first_to_go
            for running in snapshot.running
            if running.first_to_go and running.stop_at is None
        }
        self.closed, self.closed_room = NONE_CLOSED, ClosedRoom()
        self.room_closed_by = cache(partial(closed_room, self.bookings))
        self._backfilled = [running.job.id for running in snapshot.running if running.hosts]
        self._ends: list[tuple[float, int]] | None = None
        self._ends_missing: list[Running] = []
        self.min_runtime = cache(lambda queue: float(inherited(snapshot.queues, queue, "min_runtime")))
        self._priorities_are_shared = cache(lambda queue: priorities_are_shared(snapshot.queues, queue))
        self.fair_share = FairShare(snapshot)
        used = UsageTotals()
        used.add_alike(snapshot.running_by_request)
        self.quota = Quotas(snapshot.queues, used)
        self.guarantees = Guarantees(snapshot, used, stopping)
        never = (jobs for jobs in snapshot.running_by_request if jobs[0].request.preemption == "never")
        self.non_preemptible = NonPreemptibleUsage(snapshot, [job for jobs in never for job in jobs])
        self.reservations: dict[int, ActiveReservation] = {}
        """By job id, those that can be lent or taken over. Claims are apart, and charged as if they ran."""
        self.claims: dict[int, ActiveReservation] = {}
        self.held_guarantees: dict[str, HeldGuarantee] = {}
        self._ignored: Set[int] = frozenset()
        self._breaches_when_empty: dict[Variant, bool] = {}
        self._node_sets: dict[str, NodeSet] = {}
        self._vacant: dict[tuple[str, bool, Closed], NodeSet] = {}
        self._fits: dict[tuple[str, bool, Closed, Batch, str], bool] = {}

    @cached_property
    def families(self) -> dict[str, SizeRange]:
        return families_of(self.snapshot)

    def variants(self, request: Request) -> list[Variant]:
        """The request's choices of GPU models."""
        return variants_of(request, self.snapshot.clusters[request.cluster])

    def device_groups(self, request: Request) -> set[DeviceGroup]:
        """All that the request could use, in any of its variants."""
        return {group for variant in self.variants(request) for group in variant.device_groups}

    def permitted_variants(self, request: Request) -> list[Variant]:
        """The variants that have budget left, and in which a `preemption: never` job blocks no guarantee."""
        variants = self.variants(request)
        if self.budgets:
            variants = [variant for variant in variants if not self.budgets.exhausted(request, variant.usage)]
        if request.preemption != "never":
            return variants
        self.set_ignored(frozenset())
        variants = [
            variant for variant in variants if not self.non_preemptible.breach(request, variant.usage)
        ]
        for variant in variants:
            if variant not in self._breaches_when_empty:
                self._breaches_when_empty[variant] = bool(self.empty_pool.breach_on_nodes(request, variant))
        return [variant for variant in variants if not self._breaches_when_empty[variant]]

    def hold_over(self, request: Request) -> HeldGuarantee | None:
        """The hold on the request's nearest guarantee, unless the request has booked room."""
        held = self.held_guarantees and self.held_guarantees.get(self.guarantees.nearest(request.queue))
        return held if held and not self.bookings.held_by(request) else None

    def permits(self, request: Request, placement: Placement) -> bool:
        """The check of `permitted_variants` for one placement, since occupancy depends on the nodes."""
        if not self.non_preemptible.guards_devices_from(request):
            return True
        ignored = self._ignored
        self.set_ignored(frozenset())
        breach = self.non_preemptible.breach_on_nodes(request, placement)
        self.set_ignored(ignored)
        return not breach

    def narrower_node_sets(self, node_set: NodeSet, request: Request) -> Iterator[NodeSet]:
        """Subsets of the nodes to try when the best placement would occupy too many devices."""
        policy = self.non_preemptible if request.preemption == "never" else self.guarantees
        return policy.narrower_node_sets(node_set, request)

    @cached_property
    def empty_pool(self) -> EmptyPool:
        return EmptyPool(self.snapshot)

    def node_set(self, name: str) -> NodeSet:
        """The free capacity of a cluster's nodes, minus all reservations but those given to `set_ignored`."""
        if name not in self._node_sets:
            cluster = self.snapshot.clusters[name]
            here = [jobs for jobs in self.snapshot.running_by_request if jobs[0].request.cluster == name]
            mixes = [mix_of((jobs[0].request, len(jobs)) for jobs in here)]
            families = self.families.values()
            mixes += [family.task_mix for family in families if family.classes[0].request.cluster == name]
            free = free_capacity(cluster, list(chain.from_iterable(here)))
            self._node_sets[name] = NodeSet(cluster, free, Scorer(cluster, mixes))
        return self._node_sets[name]

    def free_without(self, cluster: str, leaving: Iterable[Running]) -> Mapping[str, NodeCapacity]:
        """Each node's free capacity if the `leaving` jobs were gone."""
        free = self.node_set(cluster).all_nodes.free
        shares = (share for job in leaving if job.request.cluster == cluster for share in job.shares)
        return ChainMap(with_shares(free, shares, 1), free)

    def set_closed(self, closed: Closed) -> None:
        """Takes the room of exactly these bookings, which are of one cluster, out of the free capacity."""
        if closed == self.closed:
            return
        if closed and self.closed and next(iter(closed)).cluster != next(iter(self.closed)).cluster:
            self.set_closed(NONE_CLOSED)
        earlier, room = self.closed_room, self.room_closed_by(closed)
        room.replace(earlier, self.node_set(next(iter(closed or self.closed)).cluster))
        for quota, sign in ((earlier.quota, -1), (room.quota, 1)):
            for path, usage in quota.items():
                self.quota.reserved.add_in(path, usage, sign)
        self.closed, self.closed_room = closed, room

    def close_to(self, request: Request, job: Job, *, lent: bool = False) -> None:
        """Closes the bookings that the job would run into if it started now."""
        if self.bookings.by_cluster:
            self.set_closed(self.bookings.closed_to(request, job, self.now, lent=lent))

    def fits_when_vacant(
        self,
        request: Request,
        variant: Variant,
        closed: Closed | None = None,
        *,
        without_devices: bool = False,
    ) -> bool:
        """Whether the gang would fit on the nodes in service if all but the stuck jobs left.

        It keeps out of the `closed` bookings, by default those given to `set_closed`.
        """
        closed = self.closed if closed is None else closed
        if (key := ((name := request.cluster), without_devices, closed)) not in self._vacant:
            stuck = [running for running in self._stuck if running.request.cluster == name]
            node_set = self.node_set(name).with_free(vacant_capacity(self.snapshot.clusters[name], stuck))
            self.room_closed_by(closed, vacant=True).replace(ClosedRoom(), node_set)
            self._vacant[key] = node_set.without_devices() if without_devices else node_set
        if (asked := (*key, variant.batch, request.within)) not in self._fits:
            self._fits[asked] = place(self._vacant[key], [variant], request.within) is not None
        return self._fits[asked]

    def running_on(self, cluster: str) -> list[Running]:
        return [job for job in self.running.values() if job.request.cluster == cluster]

    def protected_for(self, running: Running) -> float:
        """For how many more seconds its queue's `min_runtime` protects the job from preemption."""
        ran_for = 0 if running.started_at is None else max(self.now - running.started_at, 0)
        return max(self.min_runtime(running.request.queue) - ran_for, 0)

    def backfilled_into(self, job: Job) -> list[Running]:
        """The running jobs that were backfilled into this job's reserved room."""
        backfilled = (self.running[job_id] for job_id in self._backfilled) if job.reservation else ()
        return [running for running in backfilled if job.id in running.hosts]

    def ends(self) -> list[tuple[float, int]]:
        """When each running job will have left, and its id, the earliest first. Without the unknown times."""
        if self._ends is None:
            self._ends, self._ends_missing = [], list(self.running.values())
        if self._ends_missing:
            now = self.now
            new = [(end, job.job.id) for job in self._ends_missing if (end := job.gone_by(now)) < inf]
            self._ends, self._ends_missing = sorted(self._ends + new), []
        return self._ends

    def find_placement(
        self,
        request: Request,
        job: Job,
        variants: Iterable[Variant],
        against: Sequence[str] = (),
        *,
        room: NodeSet | None = None,
    ) -> Placement | None:
        """Where the job could start now, within its quota. `room` is a part of its cluster to keep to.

        If `against` names queues, the job must also stay within its guarantee against each of them.
        """
        if not (
            allowed := [variant for variant in variants if not self.quota.exceeded(request, variant.usage)]
        ):
            return None

        def accept(placement: Placement) -> bool:
            within = not against or self.guarantees.occupies_within(request, placement, against)
            return within and self.permits(request, placement)

        def search(node_set: NodeSet) -> Placement | None:
            narrower = self.narrower_node_sets(node_set, request)
            return first_accepted(partial(place, within=request.within), accept, node_set, allowed, narrower)

        node_set = room or self.node_set(request.cluster)
        if not (against or job.avoid or request.preemption == "never"):
            return place(node_set, allowed, request.within)
        if (found := search(node_set)) and not found.nodes.isdisjoint(job.avoid):
            others = {node: capacity for node, capacity in node_set.free.items() if node not in job.avoid}
            return search(node_set.with_free(others)) or found
        return found

    def start(self, job: Running) -> None:
        self.running[job.job.id] = job
        self.started.add(job.job.id)
        self._ends_missing.append(job)
        if job.hosts:
            self._backfilled.append(job.job.id)
        self.fair_share.start(job.request)
        self.take(job, 1)

    def take(self, job: Running, sign: int) -> None:
        """Takes (sign 1) or gives back (sign -1) the job's room, quota and budget."""
        self.node_set(job.request.cluster).add(job.shares, -sign)
        self.quota.used.add(job.request, job.usage, sign)
        self.guarantees.keep(job.request, job.usage, job.shares, sign)
        self.non_preemptible.add(job.request, job.usage, job.shares, sign)
        self.budgets.commit(job, sign)

    def evict(self, job_id: int) -> None:
        """Marks the job as stopping. It keeps its room until it has stopped."""
        victim = self.running[job_id]
        self.running[job_id] = victim._replace(
            job=victim.job._replace(interrupted=True), stop_at=self.now, requeues=victim.first_to_go != "idle"
        )
        self.stopping.add(job_id)
        self._ends = None
        self.guarantees.keep(victim.request, victim.usage, victim.shares, -1)

    def mark_resizing(self, job_id: int) -> None:
        """For a job that `evict` has stopped."""
        running = self.running[job_id]
        job = running.job._replace(
            resizes=running.job.resizes + 1,
            resumes_until=self.now + running.job.grace + RESUME_SECONDS,
            resumes_on=[share.node for share in running.shares],
        )
        self.running[job_id] = running._replace(job=job)

    def add_reservation(self, reservation: ActiveReservation) -> None:
        (self.claims if reservation.record.claim else self.reservations)[reservation.job.id] = reservation
        self.fair_share.add_reservation(
            reservation.job.id, reservation.request, reservation.unused, reservation.record.since
        )
        self._charge(reservation, 1)

    def remove_reservation(self, job_id: int) -> ActiveReservation | None:
        self.set_ignored(self._ignored - {job_id})
        if reservation := self.reservations.pop(job_id, None) or self.claims.pop(job_id, None):
            self.fair_share.remove_reservation(job_id)
            self._charge(reservation, -1)
        return reservation

    def set_ignored(self, job_ids: Set[int]) -> None:
        """Treats the reservations of exactly these jobs as absent. An empty set restores them all."""
        if job_ids == self._ignored:
            return
        for job_id in sorted(self._ignored ^ job_ids):
            self._charge(self.reservations[job_id], -1 if job_id in job_ids else 1)
        self._ignored = job_ids

    @property
    def reservations_in_force(self) -> frozenset[ActiveReservation]:
        """The claims, and the reservations that are not ignored."""
        return frozenset(
            reservation
            for key, reservation in (self.claims | self.reservations).items()
            if key not in self._ignored
        )

    def _charge(self, reservation: ActiveReservation, sign: int) -> None:
        """Takes (sign 1) or gives back (sign -1) the reservation's nodes and quota."""
        request, usage = reservation.request, reservation.variant.usage
        if reservation.placement:
            self.node_set(request.cluster).add(reservation.placement.shares, -sign)
        if reservation.record.claim:
            self.quota.used.add(request, usage, sign)
            self.guarantees.keep(request, usage, reservation.shares, sign)
            self.budgets.commit(Running(reservation.job, request, (), usage, self.now), sign)
        else:
            self.quota.reserved.add(request, usage, sign, up_to=reservation.record.queue)
        self.non_preemptible.add(request, usage, reservation.shares, sign)

    def lenders(self, request: Request, job: Job) -> frozenset[int]:
        """The ids of the reserving jobs into whose room this job may be backfilled."""
        return frozenset(
            key
            for key, reservation in self.reservations.items()
            if reservation.lends_to(request, job, self.now)
            or self._gives_way(reservation, request, reservation.record.since)
        )

    def stalled_yielding_to(self, request: Request) -> frozenset[int]:
        """The ids of the jobs whose stalled reservation the request may take over."""
        # Losing a reservation resets `since`, so this wait is counted from the job's submit.
        return frozenset(
            key
            for key, reservation in self.reservations.items()
            if self.now >= reservation.record.since + SHORTEST_TURN
            and self._gives_way(reservation, request, reservation.job.queued_at)
        )

    def _gives_way(self, reservation: ActiveReservation, request: Request, waiting_since: float) -> bool:
        """Whether the reservation is stalled, and must give way to the request by fair share.

        It need not if it has a higher priority in the same queue, or is within its guarantee.
        """
        if not (reservation.job.reservation and reservation.is_stalled(waiting_since, self.now)):
            return False
        if reservation.request.queue == request.queue:
            if self.queue_priority(reservation.request) > self.queue_priority(request):
                return False
        elif self.guarantees.within(
            branch(reservation.request.queue, request.queue), reservation.variant.usage
        ):
            return False
        return self.fair_share.has_had_less(request, reservation.request)

    def queue_priority(self, request: Request) -> int:
        """The request's priority against other users' jobs.

        A positive one counts only if an admin set it or the queue shares priorities. Anyone may lower their
        own.
        """
        if request.priority <= 0 or request.admin_priority or self._priorities_are_shared(request.queue):
            return request.priority
        return 0

    def priority_lead(self, request: Request, other: Request) -> int:
        """Compares two requests of one queue by priority.

        The result is above 0 if the first is ahead, and below 0 if it is behind.
        """
        owners_lead = request.priority - other.priority if request.owner == other.owner else 0
        return self.queue_priority(request) - self.queue_priority(other) or owners_lead

    def not_delayed_by(self, job: Job) -> frozenset[int]:
        """The ids of the reserving jobs that have no estimated start, or start after this job must end."""
        ready = ((key, reservation.record.ready_at) for key, reservation in self.reservations.items())
        return frozenset(
            key for key, ready_at in ready if ready_at is None or self.now + job.span <= ready_at
        )

    def variants_by_outranked(
        self, request: Request, job: Job, variants: Iterable[Variant]
    ) -> dict[frozenset[int], list[Variant]]:
        """Groups the variants by the ids of the reserving jobs that they outrank.

        Variants can differ in this, because a guarantee may cover only one GPU model.
        """
        by_outranked: dict[frozenset[int], list[Variant]] = {}
        for variant in variants:
            candidate = Candidate(request, job, variant)
            outranked = (
                key
                for key, reservation in self.reservations.items()
                if self.outranks(candidate, reservation.candidate)
            )
            by_outranked.setdefault(frozenset(outranked), []).append(variant)
        return by_outranked

    def over_occupying_reservations(self, request: Request, variants: Sequence[Variant]) -> frozenset[int]:
        """The ids of the reserving jobs that are within their guarantee by amount, but not by occupancy.

        Only those count against which the request is within its own guarantee.
        """
        guarantees = self.guarantees

        def is_over(reservation: ActiveReservation) -> bool:
            request_branch, reserved_branch = (
                branch(request.queue, reservation.request.queue),
                branch(reservation.request.queue, request.queue),
            )
            return (
                guarantees.within(reserved_branch, reservation.variant.usage)
                and any(guarantees.within(request_branch, variant.usage) for variant in variants)
                and any(
                    guarantees.over_occupied(path, [Change(reservation.request, reservation.shares)])
                    for path in reserved_branch
                )
            )

        reservations = self.reservations.items() if guarantees.covering(request.queue) else ()
        return frozenset(
            key
            for key, reservation in reservations
            if reservation.nodes_in(request.cluster) and is_over(reservation)
        )

    def outranks(self, candidate: Candidate, rival: Candidate) -> bool:
        """Whether the candidate may take the rival's reservation.

        Across queues, guarantees decide. Inside a queue, priority does.
        """
        queue, rival_queue, within = candidate.request.queue, rival.request.queue, self.guarantees.within
        if queue != rival_queue:
            return (
                bool(self.guarantees.covering(queue))
                and within(branch(queue, rival_queue), candidate.variant.usage)
                and not within(branch(rival_queue, queue), rival.variant.usage)
            )
        if lead := self.priority_lead(candidate.request, rival.request):
            return lead > 0
        # An interrupted job was running when the newer job reserved, so it had no chance to reserve first.
        return candidate.job.interrupted and candidate.job.id < rival.job.id

    def is_challenged(self, candidate: Candidate, unlike: Candidate | None = None) -> bool:
        """Whether a waiting job outranks the candidate and contends with it.

        Jobs that also outrank `unlike` do not count.
        """
        return any(self._challenges(family, candidate, unlike) for family in self.families.values())

    def _challenges(self, sizes: SizeRange, candidate: Candidate, unlike: Candidate | None) -> bool:
        if sizes.is_small:
            return any(
                self.outranks(other, candidate)
                and not (unlike and self.outranks(other, unlike))
                and self.contends(other, candidate)
                for waiting in sizes.classes
                for job in (waiting.interrupted or waiting.jobs)[:1]
                for other in self.candidates(waiting.request, job)
            )
        # A smaller request outranks and contends with every job that a larger one does.
        if not (leader := sizes.leader):
            return False
        strongest = self.candidates(sizes.smallest, leader)
        weakest = self.candidates(sizes.largest, leader._replace(interrupted=False))
        return any(
            self.outranks(strong, candidate)
            and not (unlike and self.outranks(weak, unlike))
            and self.contends(strong, candidate)
            for strong, weak in zip(strongest, weakest, strict=True)
        ) and any(self._challenges(half, candidate, unlike) for half in sizes.halves)

    def candidates(self, request: Request, job: Job) -> list[Candidate]:
        return [Candidate(request, job, variant) for variant in self.variants(request)]

    def contends(self, other: Candidate, candidate: Candidate) -> bool:
        """Whether the two want the same quota limit or device group, and `other` could use it."""
        request, variant = other.request, other.variant
        shares_limit = any(
            bound.counts(request, candidate.request) for bound in self.quota.bounds(request, variant.usage)
        )
        # Work without devices may take the CPUs of any node.
        shares_devices = request.cluster == candidate.request.cluster and (
            not variant.device_groups.isdisjoint(candidate.variant.device_groups)
            or NO_DEVICES in variant.device_groups | candidate.variant.device_groups
        )
        return (shares_limit or shares_devices) and self.competes(other, candidate.request.owner)

    def competes(self, candidate: Candidate, with_owner: str) -> bool:
        """Whether the candidate is a real rival to the jobs of `with_owner`.

        It is not if it waits for its own user's cap or for a budget, exceeds a limit by itself, or needs
        nodes that are booked or not there.
        """
        request, job, variant = candidate
        other_owner, closed = request.owner != with_owner, self.bookings.closed_to(request, job, self.now)
        if not self.fits_when_vacant(request, variant, closed) or self.budgets.exhausted(
            request, variant.usage
        ):
            return False
        return not any(
            bound.need > (bound.left if bound.kind == "user_max" and other_owner else bound.limit)
            for bound in self.quota.bounds(request, variant.usage)
        )
