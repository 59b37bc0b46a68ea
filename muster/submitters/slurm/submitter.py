"""The `slurm` submitter's entry point. Each node of a gang gets a Slurm job that runs an agent."""

import asyncio
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from math import inf
from pathlib import Path

from muster.specs.errors import Refusal
from muster.specs.host_lists import host_names
from muster.specs.job import JobSpec
from muster.specs.launch import Address, Code, Gang, Launch, TaskLaunch
from muster.specs.quantities import GPU
from muster.submitters.local.run_as.accounts import OwnerAccount, owner_account
from muster.submitters.local.state import atomic_files, log_spool
from muster.submitters.local.state.upload_cache import UploadCache
from muster.submitters.local.supervised_submitter import MAX_TASKS, SupervisedSubmitter
from muster.submitters.protocol import (
    Caller,
    Command,
    Context,
    Finding,
    LogPage,
    NodeReport,
    Observation,
    Origin,
    Readings,
    Refused,
    Tailoring,
    TaskRun,
    TurnedAway,
    Unreachable,
)
from muster.submitters.slurm import admission, doctor_checks, job_commands, orders, readings, streams
from muster.submitters.slurm.attempt_records import AttemptRecord, locked
from muster.submitters.slurm.config_checks import what_holds
from muster.submitters.slurm.controller import Controller, JobList, SlurmJob
from muster.submitters.slurm.kept_jobs import KeptJobs
from muster.submitters.slurm.node import file_names
from muster.submitters.slurm.nodes import node_reports
from muster.submitters.slurm.settings import SlurmSettings
from muster.submitters.slurm.task_reports import AgentReport, AttemptStatus, has_ended, is_waiting

# How long after the end of a stop's grace an agent may still run, before Slurm is asked to end it.
_OVERDUE_SECONDS = 20
# How long a script's next attempt waits for its Slurm job to end, before it gets a new one.
_STUCK_SECONDS = 600
_OLD_NODES_SECONDS = 60
_STARTING_POLL_SECONDS = 0.05
_SBATCHES_AT_ONCE = 8


class SlurmSubmitter(SupervisedSubmitter):
    settings_model = SlurmSettings
    slurm_nodes = MAX_TASKS
    picks_devices = True
    settings: SlurmSettings

    def __init__(self, settings: SlurmSettings, context: Context) -> None:
        super().__init__(settings, context, settings.env)
        self._controller = Controller(settings)
        self._kept = KeptJobs(self._home / "kept", self._controller)
        self._upload_cache = UploadCache(Path(settings.state_folder, "uploads", "files"))
        self._mark = f"muster:{context.fingerprint(settings.name)}:"
        self._is_starting = False

    @classmethod
    def diagnose(cls, settings: SlurmSettings, context: Context, origins: Sequence[Origin]) -> list[Finding]:
        return list(doctor_checks.diagnose(settings, context, origins))

    def _account(self, of_owner: str) -> OwnerAccount:
        return owner_account(of_owner, self.settings.job_folders)

    def isolates_devices(self, spec: JobSpec) -> bool:
        # The tasks of one job can open each other's GPUs.
        if sum(role.replicas for role in spec.largest().roles.values() if role.resources.get(GPU)) > 1:
            return False
        with suppress(Unreachable):
            findings = what_holds(self._controller.config())
            return any((finding.name, finding.status) == ("devices", "ok") for finding in findings)
        return False

    def tailor(self, spec: JobSpec, origin: Origin) -> Tailoring:
        account, notes = self._account(origin.account), self._template_notes(spec)
        return admission.tailor(spec, account, self.settings, self._controller, notes)

    def nodes(self) -> Sequence[NodeReport]:
        ids = {job_id for record in self._records() if record.is_script for job_id in record.job_ids.values()}
        return node_reports(self._controller, lambda job: job.id in ids or self._is_marked(job))

    def _is_marked(self, job: SlurmJob) -> bool:
        """An attempt can be forgotten a moment before its job has ended in Slurm."""
        if not (found := re.match(rf"{self._mark}([\w-]+)", job.comment)):
            return False
        with suppress(OSError):
            is_open, recently = (self._attempts / found[1]).exists(), time.time() - 2 * _OVERDUE_SECONDS
            return is_open or (self._stops / found[1]).stat().st_mtime > recently
        return False

    def addresses(self, gang: Gang) -> Mapping[str, Address]:
        ports = self._ports_of(gang)
        # As on a workstation, the tasks of one machine need not listen on the network.
        is_spread = len({member.node for member in gang.members}) > 1
        return {
            member.name: Address(self._host(member.node) if is_spread else "127.0.0.1", ports[member.name])
            for member in gang.members
        }

    def _host(self, node: str) -> str:
        found = self._controller.nodes(max_age=_OLD_NODES_SECONDS).get(node)
        return found.address if found else node

    def _run_tasks(self, launch: Launch, tasks: Sequence[TaskLaunch], secrets: Mapping[str, str]) -> None:
        key = launch.gang.key
        try:
            with locked(self._attempts / key):
                if any(task.member.run for task in tasks):
                    self._restart(launch, tasks, secrets)
                else:
                    self._submit(launch, self._record(key) or self._prepare(launch, secrets))
        except Refusal as refusal:
            raise Refused(str(refusal)) from None
        finally:
            self._wake_pipe.wake()

    def _prepare(self, launch: Launch, secrets: Mapping[str, str]) -> AttemptRecord:
        """Fill the attempt's folder. Nothing is submitted before the record is saved."""
        account, by_node = self._account(launch.home.account if launch.home else ""), orders.nodes_of(launch)
        max_time = self._controller.max_time()
        limit = job_commands.longest_run(launch, max_time, self._controller.next_reservation(by_node))
        record = AttemptRecord(
            key=launch.gang.key,
            job_id=launch.gang.job_id,
            kept_as=job_commands.unchangeable(self.settings, launch),
            account=account.name,
            uid=account.entry.pw_uid,
            state_folder=self.settings.state_folder,
            is_script=bool(launch.batch),
            has_time_limit=bool(launch.time_limit),
            slurm_limit=limit,
            ends_for_reservation=limit != max_time,
            tasks={node: [task.member.name for task in tasks] for node, tasks in by_node.items()},
            hosts={node: self._host(node) for node in by_node},
        )
        folder = record.folder
        folder.create(account, *by_node, *(f"{task.member.node}/{task.member.name}" for task in launch.tasks))
        try:
            if launch.code:
                self._link_code(launch.code, record)
            code = str(folder.path / file_names.CODE) if launch.code else ""
            requests = self._task_requests(launch, secrets, code, on_one_machine=False)
            ports = self._ports_of(launch.gang)
            for node, tasks in by_node.items():
                content = orders.first_orders(requests, tasks, ports, self.settings) | {"slurm_limit": limit}
                folder.write(file_names.orders(node), content=content)
                # Room for a report, in case the owner's quota is used up.
                folder.write(node, file_names.REPORT, content=" " * file_names.REPORT_BYTES * len(tasks))
            record.save(self._attempts / record.key)
        except BaseException:
            folder.remove()
            raise
        return record

    def _link_code(self, code: Code, record: AttemptRecord) -> None:
        # Owners read the files through their links, so only this folder keeps them private.
        Path(record.state_folder, "uploads").mkdir(mode=0o700, exist_ok=True)
        with record.folder.opened() as folder:
            self._upload_cache.link(code, folder / file_names.CODE)

    def _submit(self, launch: Launch, record: AttemptRecord) -> None:
        by_node = orders.nodes_of(launch)
        groups = [list(by_node)] if launch.batch else [[node] for node in by_node]
        if not (groups := [group for group in groups if group[0] not in record.job_ids]):
            return
        nodes = self._controller.nodes(max_age=_OLD_NODES_SECONDS)
        # After a crash or a timeout, Slurm may have some of the jobs.
        earlier = self._jobs_of(record, self._controller.jobs()) if record.submitted_by else {}

        def submit(group: list[str]) -> None:
            first, tasks = group[0], {node: by_node[node] for node in group}
            if earlier.get(first) and earlier[first][0].state != "SPECIAL_EXIT":
                job_id = earlier[first][0].id
            elif (self._stops / record.key).exists():
                return
            else:
                job_id = self._job_for(launch, record, job_commands.job_options(launch, tasks, nodes), first)
            record.job_ids |= dict.fromkeys(group, job_id)
            record.submitted_by |= dict.fromkeys(group, time.time())

        latest = time.time() + job_commands.COMMAND_SECONDS * (len(groups) // _SBATCHES_AT_ONCE + 2)
        record.submitted_by |= {node: latest for group in groups for node in group}
        record.save(self._attempts / record.key)
        try:
            with ThreadPoolExecutor(_SBATCHES_AT_ONCE) as pool:
                list(pool.map(submit, groups))
        finally:
            record.save(self._attempts / record.key)

    def _job_for(self, launch: Launch, record: AttemptRecord, options: Sequence[str], node: str) -> str:
        """The id of the job that was kept from the attempt before, or else of a new one."""
        comment = self._comment(record, node)
        if record.kept_as and launch.gang.attempt > 1:
            # That attempt may not have been cleaned up yet.
            for other in self._records():
                if other.job_id == record.job_id and other.key != record.key:
                    self.keep_job(other.key)
            changes = job_commands.changes_for(self.settings, record, launch)
            if job_id := self._kept.reuse(record, comment, changes):
                return job_id
        return job_commands.submit(self.settings, record, node, [*options, f"--comment={comment}"])

    def _restart(self, launch: Launch, tasks: Sequence[TaskLaunch], secrets: Mapping[str, str]) -> None:
        if not (record := self._record(launch.gang.key)):
            return
        requests = self._task_requests(launch, secrets, "", on_one_machine=False)
        for task in (task for task in tasks if task.member.run > record.runs.get(task.member.name, 0)):
            name = file_names.orders(task.member.node, f"{task.member.name} {task.member.run}")
            record.folder.write(name, content=orders.restart_orders(requests, [task], self.settings))
            record.runs[task.member.name] = task.member.run
            record.save(self._attempts / record.key)

    def observe(self) -> Mapping[str, Observation]:
        records, found = list(self._records()), {}
        for folder in {record.state_folder for record in records}:
            # Otherwise every job that has ended would seem to have left no result.
            if not Path(folder, "accounts").is_dir():
                raise Unreachable(f"{folder} has lost its content. Is it mounted?")
        if records:
            listed = self._controller.jobs()
            ending = (job.node_list for job in listed.by_id.values() if job.state == "COMPLETING")
            clearing = {node for node_list in ending for node in host_names(node_list)}
            for record in records:
                is_stopped = (self._stops / record.key).exists()
                status = AttemptStatus(
                    record, self._jobs_of(record, listed), listed.asked_at, is_stopped, clearing
                )
                found[record.key] = status.tasks(self.settings.node_timeout)
        tasks = (task for observation in found.values() for task in observation.values())
        self._is_starting = any(not (task.started_at or task.exit or task.delay) for task in tasks)
        return found

    def wait(self, timeout: float) -> None:
        super().wait(min(timeout, _STARTING_POLL_SECONDS) if self._is_starting else timeout)

    def stop(self, key: str, grace: float) -> None:
        # The file has the time at which the first stop's grace ends, or an earlier one.
        stop_file, end = self._stops / key, time.time() + grace
        if not atomic_files.create_once(stop_file, end):
            atomic_files.update(stop_file, lambda earlier: min(earlier or end, end))
        self._wake_pipe.wake()
        if not (record := self._record(key)):
            return
        # First, since a shared folder that hangs may be why the agents have not stopped.
        if time.time() > atomic_files.read(stop_file) + _OVERDUE_SECONDS:
            self._cancel(record, running_too=True)
        try:
            record.folder.mark(f"{file_names.STOP}{float(grace)}")
        except OSError:
            # The shared folder is full, say. Only Slurm can stop the job now, with a grace of its own.
            self._cancel(record, running_too=True)
        if record.is_script or not all(AgentReport.read(record, node) for node in record.tasks):
            self._cancel(record, running_too=False)

    def _cancel(self, record: AttemptRecord, *, running_too: bool) -> None:
        listed = self._controller.jobs()
        # Read again, since the job may have been kept for the next attempt meanwhile.
        record = self._record(record.key) or record
        jobs = (job for jobs in self._jobs_of(record, listed).values() for job in jobs)
        wanted = (job for job in jobs if is_waiting(job) or (running_too and not has_ended(job)))
        if ids := {job.id for job in wanted if job.state != "COMPLETING"}:
            job_commands.cancel(self.settings, record.account, ids)

    def extend_time_limit(self, key: str, time_limit: float | None) -> None:
        if record := self._record(key):
            record.folder.mark(f"{file_names.TIME_LIMIT}{time_limit or inf}")

    def logs(self, key: str, task: str, cursor: str | None, size: int) -> LogPage:
        start, data = (offset := int(cursor or 0)), b""
        if (record := self._record(key)) and (place := _place_of_log(record, task)):
            with suppress(OSError), record.folder.opened(*place) as folder:
                start, data = log_spool.read(folder, offset, size)
        return LogPage(data=data, cursor=str(start + len(data)), skipped=start - offset)

    def keep_job(self, key: str) -> None:
        if not (record := self._record(key)) or not record.kept_as:
            return
        if not record.gave_up_job:
            jobs = next(iter(self._jobs_of(record, self._controller.jobs(max_age=0)).values()))
            job = min(jobs, key=lambda job: job.id not in record.job_ids.values(), default=None)
            if job and has_ended(job):
                self._kept.add(record, job)
            elif job and time.time() < (atomic_files.read(self._stops / key) or inf) + _STUCK_SECONDS:
                raise TurnedAway(f"The Slurm job {job.id} of its last attempt is still {job.state}.")
            with locked(self._attempts / key):
                replace(record, gave_up_job=True).save(self._attempts / key)
        self._kept.hold(record)

    def kept_jobs(self) -> list[int]:
        return self._kept.job_ids()

    def drop_job(self, job_id: int) -> None:
        self._kept.drop(job_id)

    def forget(self, key: str) -> None:
        if record := self._record(key):
            record.folder.remove()
        super().forget(key)
        self._upload_cache.clear_unused()

    def usage(self) -> Readings:
        return readings.read((record.folder, record.tasks) for record in self._records())

    async def serve_stream(self, run: TaskRun, target: Command | int, caller: Caller) -> int:
        record = await asyncio.to_thread(self._record, run.key)
        if not record or not (node := record.node_of(run.task)):
            raise run.has_ended()
        return await streams.serve(record.folder, node, record.hosts[node], run, target, caller)

    def _record(self, key: str) -> AttemptRecord | None:
        return AttemptRecord.read(self._attempts / key)

    def _records(self) -> Iterator[AttemptRecord]:
        return filter(None, map(self._record, atomic_files.names_in(self._attempts)))

    def _comment(self, record: AttemptRecord, node: str) -> str:
        return f"{self._mark}{record.key}{'' if record.is_script else f':{node}'}"

    def _jobs_of(self, record: AttemptRecord, listed: JobList) -> dict[str, list[SlurmJob]]:
        """By node, found by their comments: a controller that has crashed may give an id out again."""
        found = {}
        for node in record.tasks:
            jobs = listed.by_comment.get(self._comment(record, node), [])
            # A script may change its job's comment.
            is_listed = record.is_script and listed.asked_at > record.submitted_by.get(node, inf)
            same_id = listed.by_id.get(record.job_ids.get(node, "")) if is_listed else None
            if same_id and not same_id.comment.startswith(self._mark):
                jobs = [same_id]
            found[node] = [job for job in jobs if job.uid == record.uid and not record.gave_up_job]
        return found


def _place_of_log(record: AttemptRecord, task: str) -> tuple[str, str] | None:
    """The node and the task in whose folder the log is. A script's is on whichever node Slurm ran it."""
    node = record.node_of(task)
    if not record.is_script:
        return (node, task) if node else None
    reports = ((name, AgentReport.read(record, name)) for name in record.tasks if task.endswith("-0"))
    return next(
        ((name, record.tasks[name][0]) for name, report in reports if report and report.is_first), None
    )
