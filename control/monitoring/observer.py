"""The loop that watches one cluster. It turns reports into transitions, and governs workloads."""

import logging
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

from django.db import connection, transaction
from django.utils import timezone

import bus
from bus.batch_errors import logging_failure
from bus.pacing import Pacer
from clusters.models import Cluster, ClusterState
from control.admission import external_jobs
from control.backends.submitters import submitter_for
from control.execution import autoscaler
from control.execution.orphans import needlessly_kept
from control.leases import HeldLease, LeaseLost
from control.monitoring import rebind
from control.monitoring.changed_reports import ChangedReports
from control.monitoring.open_attempts import OpenAttempt, OpenAttempts
from control.pool.nodes import has_silent_nodes, lost_nodes, replan, store_nodes
from control.pool.pool_state import read_transaction
from control.workloads.messages import Messages
from control.workloads.sync import WorkloadSync
from muster.submitters.protocol import NodeReport, Observation, Submitter
from muster.submitters.registry import BrokenPlugin

ROUND_SECONDS = 0.25
IDLE_ROUND_SECONDS = 1
NODE_SECONDS = 2
COMPARISON_SECONDS = 2
HEARTBEAT_SECONDS = 5
RETRY_SECONDS = 2
CHECK_SECONDS = 60
MESSAGE_SECONDS = 0.5
REST_PER_SECOND_OF_MESSAGES = 19

logger = logging.getLogger(__name__)


class Observer:
    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self._open = OpenAttempts(cluster.pk)
        self._reports: ChangedReports | None = None
        """Set while it has the lease."""
        self._workloads: WorkloadSync | None = None
        self._messages = Messages()
        self._listing: Mapping[str, Observation] = {}
        self._nodes: Sequence[NodeReport] | None = None
        self._has_silent_nodes = True
        self._caught_up: Mapping[str, object] = {}
        self._nodes_due = self._heartbeat_due = self._comparison_due = 0.0

    def has_lease(self) -> bool:
        return self._reports is not None

    def run(self, stopping: threading.Event) -> None:
        pacer, check_due = Pacer(), time.monotonic() + CHECK_SECONDS
        try:
            while not stopping.is_set():
                try:
                    with pacer.round():
                        pause = self.look()
                    if pause is None:
                        stopping.wait(RETRY_SECONDS)
                        continue
                    if time.monotonic() >= check_due:
                        check_due = time.monotonic() + CHECK_SECONDS
                        self.check_cache()
                    submitter_for(self.cluster).wait(pause)
                    pacer.rest()
                except Exception:
                    logger.exception("Observing the cluster %s failed, and will be repeated.", self.cluster)
                    stopping.wait(RETRY_SECONDS)
            if self._reports:
                self._reports.lease.give_up()
        finally:
            connection.close()

    def run_log_copies(self, stopping: threading.Event) -> None:
        """The loop of a second thread."""
        try:
            while not stopping.is_set():
                try:
                    stopping.wait(0 if self.copy_logs() else ROUND_SECONDS)
                except Exception:
                    logger.exception("Copying the logs of %s failed, and will be repeated.", self.cluster)
                    stopping.wait(RETRY_SECONDS)
        finally:
            connection.close()

    def run_messages(self, stopping: threading.Event) -> None:
        """The loop of a third thread. It rests in proportion to its work, since estimates are costly."""
        try:
            while not stopping.is_set():
                began = time.thread_time()
                try:
                    self.send_messages()
                except Exception as error:
                    logger.warning(
                        "Writing to the workloads of %s failed, and will be repeated: %r", self.cluster, error
                    )
                    stopping.wait(RETRY_SECONDS)
                stopping.wait(
                    max(MESSAGE_SECONDS, REST_PER_SECOND_OF_MESSAGES * (time.thread_time() - began))
                )
        finally:
            connection.close()

    def send_messages(self) -> None:
        if self._reports and self._workloads and self._workloads.workloads:
            self._messages.send_some(self._workloads, submitter_for(self.cluster))

    def copy_logs(self) -> bool:
        """Copy the new output that the last round listed. Returns whether an ended task has more."""
        with suppress(LeaseLost):
            if (reports := self._reports) and (listing := self._listing):
                return reports.logs.copy_all(submitter_for(self.cluster), listing)
        return False

    def check_cache(self) -> bool:
        """Compare the cached attempts with a fresh read, and drop them if they differ. True if they agree."""
        with read_transaction():
            if not self._open.is_stale():
                return True
        logger.error(
            "The cached attempts of %s differed from the database, and are read again.", self.cluster
        )
        self._open.forget()
        return False

    def look(self) -> float | None:
        """Run one round.

        Returns how long to wait for changes, or None if the back end could not be watched.
        """
        if not self._reports:
            if not (lease := HeldLease.acquire(f"observer.{self.cluster.name}")):
                return None
            self._listing, self._nodes, self._nodes_due = {}, None, 0.0
            self._reports, self._workloads = (
                ChangedReports(self.cluster, lease),
                WorkloadSync(self.cluster, lease),
            )
        try:
            assert self._workloads
            return self._look(self._reports.lease, self._reports, self._workloads)
        except LeaseLost:
            self._reports = None
            return None

    def _look(self, lease: HeldLease, reports: ChangedReports, workloads: WorkloadSync) -> float | None:
        self._open.refresh()
        open_attempts, began = self._open.by_key, timezone.now()
        try:
            submitter = submitter_for(self.cluster)
            own = self._list_tasks(submitter, open_attempts)
            governed = workloads.govern(submitter).attempts if submitter.governs else {}
            listing = self._listing = {**own, **governed} if governed else own
            nodes, provisioned, arrivals = (
                self._fresh_nodes(submitter),
                submitter.provisioned(),
                submitter.arrivals(),
            )
        except LeaseLost:
            raise
        except Exception as error:
            self._listing = {}
            state = ClusterState.BROKEN if isinstance(error, BrokenPlugin) else ClusterState.DOWN
            self._store_state(lease, state=state, fault=str(error) or repr(error))
            return None
        if nodes != self._nodes:
            with logging_failure(f"Storing the nodes of {self.cluster}"):
                with transaction.atomic():
                    lease.renew()
                    store_nodes(self.cluster, nodes, self._nodes)
                self._nodes, self._has_silent_nodes = nodes, has_silent_nodes(self.cluster)
        if submitter.picks_nodes:
            with logging_failure(f"Moving the tasks on {self.cluster} to their nodes"):
                rebind.move_to_reported_nodes(self.cluster, listing, lease)
        lost = lost_nodes(self.cluster, began) if open_attempts and self._has_silent_nodes else {}
        reports.apply(submitter, self._open, listing, lost, began)
        has_more = submitter.governs and workloads.apply()
        if workloads.moved_pods:
            # Those pods no longer count as use from outside Muster.
            workloads.moved_pods, self._nodes_due = False, 0
        self._store_state(
            lease,
            state=ClusterState.UP,
            fault="",
            simulated=submitter.simulated,
            machine=submitter.machine() or "",
            orphans=self._orphans(submitter, own),
        )
        if time.monotonic() >= self._comparison_due:
            self._comparison_due = time.monotonic() + COMPARISON_SECONDS
            if provisioned is not None and not autoscaler.has_wanted_placeholders(self.cluster, provisioned):
                bus.nudge(bus.Work.PROVISION, self.cluster.pk)
            if arrivals is not None and external_jobs.has_changes(self.cluster, arrivals):
                bus.nudge(bus.Work.TAKE_IN, self.cluster.pk)
            if needlessly_kept(submitter):
                bus.nudge(bus.Work.CLEAR_ORPHANS, self.cluster.pk)
        return (
            0
            if has_more
            else ROUND_SECONDS
            if listing or open_attempts or workloads.jobs
            else IDLE_ROUND_SECONDS
        )

    def _list_tasks(
        self, submitter: Submitter, attempts: Mapping[str, OpenAttempt]
    ) -> Mapping[str, Observation]:
        """If the back end's listing lags, wait until it shows Muster's latest launches and stops.

        Otherwise a task that is only not listed yet would count as lost.
        """
        listing = submitter.observe()
        if not submitter.lags:
            return listing
        calls = {
            key: (attempt.launched_at, attempt.stop_sent_at)
            for key, attempt in attempts.items()
            if (attempt.launched_at or attempt.stop_sent_at) and not attempt.of_workload
        }
        new = (attempts[key] for key in calls if self._caught_up.get(key) != calls[key])
        if unsure := [
            attempt.key
            for attempt in new
            if attempt.stop_sent_at or len(listing.get(attempt.key, ())) < attempt.task_count
        ]:
            submitter.catch_up(unsure)
            listing = submitter.observe()
        self._caught_up = calls
        return listing

    def _orphans(self, submitter: Submitter, listing: Mapping[str, Observation]) -> list[str]:
        """The keys on the back end that belong to no open attempt."""
        if orphans := listing.keys() - self._open.by_key.keys():
            # An attempt placed since the round began is in the listing, and is no orphan.
            self._open.refresh()
            orphans -= self._open.by_key.keys()
        # A lagging listing may still show an attempt that another process has just cleaned up.
        if submitter.lags and (new := orphans - set(self.cluster.orphans)):
            submitter.catch_up(new)
            orphans &= submitter.observe().keys()
        return sorted(orphans)

    def _fresh_nodes(self, submitter: Submitter) -> Sequence[NodeReport]:
        if self._nodes is not None and time.monotonic() < self._nodes_due:
            return self._nodes
        self._nodes_due = time.monotonic() + NODE_SECONDS
        nodes = submitter.nodes()
        # One that governs workloads is told which devices Muster has given out, and marks others itself.
        only_counts = submitter.picks_nodes or (submitter.picks_devices and not submitter.governs)
        return rebind.with_external_devices(self.cluster, nodes) if only_counts else nodes

    def _store_state(self, lease: HeldLease, **fields: object) -> None:
        changed = {name for name, value in fields.items() if getattr(self.cluster, name) != value}
        if not changed and time.monotonic() < self._heartbeat_due:
            return
        with transaction.atomic():
            lease.renew()
            Cluster.objects.filter(pk=self.cluster.pk).update(**fields, observed_at=timezone.now())
            if "state" in changed:
                replan(self.cluster)
            if fields.get("orphans"):
                bus.nudge(bus.Work.CLEAR_ORPHANS, self.cluster.pk)
        if "fault" in changed:
            logger.warning("The cluster %s is %s. %s", self.cluster, fields["state"], fields["fault"])
        self.cluster.refresh_from_db()
        self._heartbeat_due = time.monotonic() + HEARTBEAT_SECONDS
