"""The `yarn` submitter's entry point. YARN has no gangs, so each container waits until all are up."""

import logging
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from muster.specs.errors import CannotRun, Conflict
from muster.specs.job import JobSpec
from muster.specs.launch import Address, Gang, Home, Launch, Port, TaskLaunch
from muster.submitters.protocol import (
    Context,
    Finding,
    LogPage,
    NodeReport,
    Observation,
    Origin,
    OutputFolder,
    Outputs,
    Readings,
    Refused,
    Submitter,
    Tailoring,
    TaskReport,
    TurnedAway,
    Unreachable,
)
from muster.submitters.yarn import (
    cluster_nodes,
    control_client,
    doctor_checks,
    service_spec,
    task_reports,
    wrapper_reader,
)
from muster.submitters.yarn.applications import Applications
from muster.submitters.yarn.attempt_records import AttemptRecord, AttemptRecords
from muster.submitters.yarn.attempt_status import AttemptStatus, Probe
from muster.submitters.yarn.job_resolver import JobResolver
from muster.submitters.yarn.node_managers import NodeManagers
from muster.submitters.yarn.poller import Poller
from muster.submitters.yarn.rest_client import NotDelivered, Object, Rest
from muster.submitters.yarn.service_files import ServiceFiles
from muster.submitters.yarn.settings import YarnSettings
from muster.submitters.yarn.task_meter import TaskMeter

logger = logging.getLogger(__name__)

OVERDUE_SECONDS = 10
"""The application is killed this long after the grace, since its wrappers may have missed the stop."""
KILL_SECONDS = 10
REFUSAL_SECONDS = 30 * 86400
"""For this long after a queue has refused a user, it is tried before each of their submits."""


class YarnSubmitter(Submitter):
    settings_model = YarnSettings
    picks_devices = picks_nodes = takes_uploads = opens_ports = sends_stop_signal = runs_setup = True
    settings: YarnSettings

    def __init__(self, settings: YarnSettings, context: Context) -> None:
        super().__init__(settings, context)
        self._server_url = (settings.server_url or context.public_url).rstrip("/")
        rest = self._rest = Rest(settings.url, settings.user)
        self._applications = Applications(rest, context.fingerprint(settings.name))
        self._managers, self._records = NodeManagers(rest), AttemptRecords(context.notes)
        self._resolver, self._meter = JobResolver(rest, settings), TaskMeter()
        self._writer = service_spec.ServiceWriter(
            settings, self._resolver, log_size=context.log_size, server_url=self._server_url
        )
        self._probe = Probe(rest, self._applications, self._managers, settings.node_timeout)
        self._poller, self._observing = Poller(self._probe), threading.Lock()
        self._running: Mapping[str, Sequence[str]] = {}

    @classmethod
    def diagnose(
        cls, settings: YarnSettings, context: Context, origins: Sequence[Origin]
    ) -> Iterator[Finding]:
        return doctor_checks.diagnose(settings, origins)

    def check(self, spec: JobSpec) -> list[str]:
        cluster = f"cluster {self.settings.name}"
        if spec.upload and not self._server_url:
            message = f"The containers of the {cluster} do not know where to fetch it from."
            raise CannotRun.at("upload", f"{message} An admin can set the cluster's server_url.")
        if spec.upload and not self.settings.outputs:
            return [f"The {cluster} has no folder for outputs: files go with their container."]
        return []

    def tailor(self, spec: JobSpec, origin: Origin) -> Tailoring:
        return self._resolver.tailor(spec, origin)

    def nodes(self) -> Sequence[NodeReport]:
        used_by_muster: defaultdict[str, Counter[str]] = defaultdict(Counter)
        for attempt in self._poller.statuses.values():
            for host, allocated in attempt.allocated.items():
                used_by_muster[host] += allocated
        return cluster_nodes.node_reports(cluster_nodes.read_nodes(self._rest), used_by_muster, self.settings)

    def addresses(self, gang: Gang) -> Mapping[str, Address]:
        addresses = record.addresses if (record := self._records.of(gang.key)) else {}
        stand_ins = {member.name: Address(f"{member.name}.{gang.key}.invalid", 0) for member in gang.members}
        return stand_ins | {
            task: Address(address.host, address.ports[0]) for task, address in addresses.items()
        }

    def ports(self, gang: Gang, details: Mapping[str, Any]) -> Mapping[str, Mapping[str, Port]]:
        addresses = record.addresses if (record := self._records.of(gang.key)) else {}
        return {
            member.name: {
                name: Port(number, f"ssh -N -L {number}:localhost:{number} {address.container.node}")
                for name, number in zip(member.ports, address.ports[1:], strict=True)
            }
            for member in gang.members
            if (address := addresses.get(member.name))
        }

    def outputs(self, home: Home) -> Outputs | None:
        if not (folder := self.settings.outputs):
            return None
        if not Path(folder).is_dir():
            raise Conflict.at("", f"They are in {folder}/{home.label}, which the server has not mounted.")
        return OutputFolder(folder, (home.label,), f"{folder}/{home.label}")

    def start(self, launch: Launch, secrets: Mapping[str, str]) -> None:
        key, submission = launch.gang.key, service_spec.submission_of(launch, self.settings)
        body = self._writer.write(self._applications.name_of(key), launch, submission)
        # Only one caller may submit: YARN would accept two services of one name that came at the same time.
        if not self._records.create(key, submission):
            return
        try:
            self._submit(body, submission.user)
        except (NotDelivered, Refused, TurnedAway):
            self._records.drop(key)
            raise

    def _submit(self, service: Object, user: str) -> None:
        notes, refused = self.context.notes, f"refused/{user}/{service.get('queue', '')}/"
        notes.remove(refused, older_than=REFUSAL_SECONDS)
        if notes.read(refused):
            self._applications.try_queue(service.get("queue"), user)
        try:
            self._applications.submit(service, user)
        except (Refused, TurnedAway):
            notes.add(refused, True)
            raise

    def observe(self) -> Mapping[str, Observation]:
        with self._observing:
            # List applications before records, so that a new application never seems to lack a record.
            live, records = self._applications.live(), self._records.all()
            statuses = self._poller.refresh(records, live)
        # Read the records again: a status may show the effect of a stop that was recorded meanwhile.
        records = self._records.all()
        listing = {
            key: task_reports.task_reports(record, statuses.get(key, AttemptStatus()))
            for key, record in records.items()
        }
        self._running = {
            key: [task for task, report in tasks.items() if report.started_at and not report.exit]
            for key, tasks in listing.items()
        }
        return {key: {task_reports.MASTER_TASK: TaskReport()} for key in live} | listing

    def tend(self, key: str) -> bool:
        if not (record := self._records.of(key)) or record.stop_at:
            return False
        if not record.addresses and (
            addresses := self._probe.read(record, None, AttemptStatus()).ready_addresses(record)
        ):
            self._records.save_addresses(key, addresses)
            return True
        if record.addresses and record.submission.has_setup:
            self._end_setup(record)
        return bool(record.addresses)

    def _end_setup(self, record: AttemptRecord) -> None:
        status = self._probe.read(record, None, AttemptStatus())
        # Muster repeats the call only after an error.
        for probed in (probed for probed in status.tasks.values() if probed.problem):
            raise Unreachable(probed.problem)
        requests = {task: {"do": "end_setup"} for task in status.past_setup()}
        answers = control_client.send(record.submission.token, record.addresses, requests)
        if silent := requests.keys() - answers.keys():
            raise Unreachable(f"The container of {min(silent)} does not answer.")

    def release(self, launch: Launch, secrets: Mapping[str, str]) -> None:
        self._run(launch, [task for task in launch.tasks if not task.member.run], secrets)

    def restart(self, launch: Launch, task: str, secrets: Mapping[str, str]) -> None:
        if (record := self._records.of(launch.gang.key)) and not record.stop_at:
            [again] = (candidate for candidate in launch.tasks if candidate.member.name == task)
            self._records.save_run(record.key, task, again.member.run)
            self._run(launch, [again], secrets)

    def _run(self, launch: Launch, tasks: Sequence[TaskLaunch], secrets: Mapping[str, str]) -> None:
        if not (record := self._records.of(launch.gang.key)) or record.stop_at:
            return
        requests = {
            task.member.name: control_client.run_request(launch, task, secrets, self.settings)
            for task in tasks
        }
        if (
            silent := requests.keys()
            - control_client.send(record.submission.token, record.addresses, requests).keys()
        ):
            # In a repeated call, these tasks may have run and ended. `observe` reports those, and lost ones.
            probed = self._probe.read(record, None, AttemptStatus()).tasks
            if not all(probed[task].left_at for task in silent):
                raise Unreachable(f"The container of {min(silent)} does not answer.")

    def usage(self) -> Readings:
        return self._meter.read(self._records.all(), self._running)

    def logs(self, key: str, task: str, cursor: str | None, size: int) -> LogPage:
        position, record = int(cursor or 0), self._records.of(key)
        if task == task_reports.MASTER_TASK:
            data = task_reports.master_log(self._poller.statuses.get(key, AttemptStatus()))[position:][:size]
            return LogPage(data=data, cursor=str(position + len(data)))
        if record and (address := record.addresses.get(task)):
            try:
                return wrapper_reader.read_output(
                    self._managers, address.container, record.submission.user, position, size
                )
            except Unreachable:
                if self._managers.silent_for(address.container) < self.settings.node_timeout:
                    raise
        return LogPage(data=b"", cursor=str(position))

    def stop(self, key: str, grace: float) -> None:
        record = self._records.end(key, grace)
        if record and record.addresses and record.stop_at:
            self._send_stop(record, grace)
            if time.time() < record.stop_at + OVERDUE_SECONDS:
                return
        if (application := self._applications.find(key)) and application.is_live:
            self._applications.kill(application, "Stopped by Muster.")

    def _send_stop(self, record: AttemptRecord, grace: float) -> None:
        control_client.send(
            record.submission.token,
            record.addresses,
            {task: {"do": "stop", "grace": grace} for task in record.addresses},
        )

    def forget(self, key: str) -> None:
        if record := self._records.end(key, 0):
            # A wrapper outlives a NodeManager that was killed.
            self._send_stop(record, 0)
        deadline = time.monotonic() + KILL_SECONDS
        while (application := self._applications.find(key)) and application.is_live:
            if time.monotonic() > deadline:
                raise Unreachable(f"YARN has not killed {application.id} yet.")
            self._applications.kill(application, "Its tasks have ended. Muster has their outcome.")
            time.sleep(0.2)
        if user := (application and application.user) or (record and record.submission.user):
            self._remove_files(self._applications.name_of(key), user)
        self._records.drop(key)

    def _remove_files(self, service: str, user: str) -> None:
        try:
            ServiceFiles(self._rest, self._resolver.configuration().values).remove(service, user)
        except Unreachable as error:
            # Not raised: a rerun waits for `forget`, and the NameNodes may never be within reach.
            logger.warning("The files of the YARN service %s are not removed. %s", service, error)

    def close(self) -> None:
        self._poller.close()
        self._rest.close()
