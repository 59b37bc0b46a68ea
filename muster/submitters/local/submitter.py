"""The `local` submitter's entry point. All its state is in files, so any process can take over."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from muster.specs import pod_templates_without_kubernetes
from muster.specs.errors import CannotRun, Refusal
from muster.specs.job import JobSpec
from muster.specs.launch import Address, Gang, Launch, TaskLaunch
from muster.specs.machine_id import unix_user_name
from muster.specs.quantities import GPU
from muster.submitters.local import admission, doctor_checks
from muster.submitters.local.access.streams import LocalStream
from muster.submitters.local.forkserver import ForkServer
from muster.submitters.local.gpu.gpu_users import RunningTask
from muster.submitters.local.gpu.job_gpus import JobGpus
from muster.submitters.local.gpu.monitor import GpuMonitor
from muster.submitters.local.isolation import gpu_files
from muster.submitters.local.isolation.enforcement import Enforcement
from muster.submitters.local.isolation.findings import what_holds
from muster.submitters.local.listing import Listing
from muster.submitters.local.nodes import local_nodes, readings_by_node
from muster.submitters.local.run_as.accounts import OwnerAccount, ServerAccount, owner_account
from muster.submitters.local.settings import LocalSettings
from muster.submitters.local.state import atomic_files, log_spool
from muster.submitters.local.state.run_records import RunRecord, record_path
from muster.submitters.local.state.time_limits import LimitsFile
from muster.submitters.local.state.upload_cache import UploadCache
from muster.submitters.local.supervised_submitter import SupervisedSubmitter
from muster.submitters.local.supervisor_requests import SupervisorRequests
from muster.submitters.local.task_meter import TaskMeter
from muster.submitters.local.task_stops import stop_tasks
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
    Unreachable,
)


class LocalSubmitter(SupervisedSubmitter):
    settings_model = LocalSettings
    slurm_nodes = 1
    shares_devices = True
    settings: LocalSettings

    def __init__(self, settings: LocalSettings, context: Context) -> None:
        super().__init__(settings, context, settings.env)
        self._listing = Listing(self._attempts)
        self._gpus, self._task_meter = GpuMonitor(), TaskMeter()
        self._fork_server, self._upload_cache = ForkServer(), UploadCache(self._home / "code")

    @classmethod
    def diagnose(cls, settings: LocalSettings, context: Context, origins: Sequence[Origin]) -> list[Finding]:
        return doctor_checks.diagnose(settings, origins)

    def isolates_devices(self, spec: JobSpec) -> bool:
        # The tasks of one job can open each other's GPUs.
        roles = [role for role, _ in spec.tasks() if spec.roles[role].resources.get(GPU)]
        if len(roles) > 1 or not gpu_files.existing():
            return False
        in_containers = all(admission.image_of(spec, role) for role in roles)
        return in_containers or Enforcement.of(self.settings).isolates_gpus

    def tailor(self, spec: JobSpec, origin: Origin) -> Tailoring:
        runs_as = (account := self._account(origin.account)).name
        if spec.in_place and spec.in_place.account and spec.in_place.account != (runs_as or unix_user_name()):
            why = "your Muster user's Unix account" if runs_as else "because it does not have run_as: owner"
            message = (
                f"The cluster {self.settings.name} would run this as {runs_as or unix_user_name()}, {why}"
            )
            raise CannotRun.at("in_place.account", f"{message}, and not as {spec.in_place.account}.")
        details = pod_templates_without_kubernetes.check_templates(
            spec, self.settings.per_gpu, self.settings.name
        )
        details |= admission.limit_details(spec, self.settings.per_gpu)
        if admission.has_image(spec):
            env = self._inherited | account.variables | self.settings.env
            details |= admission.container_details(spec, runs_as, env, self._gpus.usable())
        sizes = {name: spec.task_size(name, self.settings.per_gpu) for name in spec.roles}
        return Tailoring(sizes=sizes, details=details, notes=self._template_notes(spec))

    def _account(self, of_owner: str) -> ServerAccount | OwnerAccount:
        """Choose the account by the cluster's settings now, not by those when the job was accepted."""
        if self.settings.run_as == "owner":
            return owner_account(of_owner, self.settings.job_folders)
        return ServerAccount(self.context.work_dir)

    def admins_only(self) -> str | None:
        if self.settings.trust_users or self.settings.run_as == "owner":
            return None
        return "its tasks could read the server's files. An admin can set run_as: owner, or trust_users: true"

    def nodes(self) -> Sequence[NodeReport]:
        enforcement = tuple(what_holds(Enforcement.of(self.settings)))
        nodes = local_nodes(self.settings.nodes, self._gpus.survey(self._gpu_tasks(self._listing.running())))
        return [replace(node, enforcement=enforcement) for node in nodes]

    def usage(self) -> Readings:
        running = self._listing.running()
        return Readings(
            devices=readings_by_node(self.settings.nodes, self._gpus.readings(self._gpu_tasks(running))),
            tasks=self._task_meter.read(running),
        )

    def _gpu_tasks(self, running: Mapping[tuple[str, str], RunRecord]) -> list[RunningTask]:
        keys = {key for key, _ in running}
        gpus = {key: atomic_files.read(self._attempts.joinpath(key, "gpus.json")) or {} for key in keys}
        return [
            RunningTask(key, task, record.root.pid, gpus[key].get(task, ()))
            for (key, task), record in running.items()
            if record.root
        ]

    def addresses(self, gang: Gang) -> Mapping[str, Address]:
        ports = self._ports_of(gang)
        return {member.name: Address("127.0.0.1", ports[member.name]) for member in gang.members}

    async def serve_stream(self, run: TaskRun, target: Command | int, caller: Caller) -> int:
        return await LocalStream(self._folder(run.key, run.task), self._stops / run.key, run, caller).serve(
            target
        )

    def _run_tasks(self, launch: Launch, tasks: Sequence[TaskLaunch], secrets: Mapping[str, str]) -> None:
        key, stop_file = launch.gang.key, self._stops / launch.gang.key
        tasks = [
            task
            for task in tasks
            if not record_path(self._folder(key, task.member.name), task.member.run).exists()
        ]
        if not tasks:
            return
        members = (task.member for task in launch.tasks)
        gpus = self._gpus.for_tasks(
            {member.name: member.devices[GPU] for member in members if member.devices.get(GPU)}
        )
        uuids = {name: [gpu.uuid for gpu in given if gpu.uuid] for name, given in gpus.items()}
        if any(uuids.values()):
            atomic_files.create_once(self._attempts / key / "gpus.json", uuids)
        code = self._upload_cache.link(launch.code, self._attempts / key / "code.tar") if launch.code else ""
        try:
            requests = SupervisorRequests(
                tasks=self._task_requests(launch, secrets, str(code), on_one_machine=True),
                private_folders=self.context.private_folders,
                enforcement=Enforcement.of(self.settings),
                gpus=JobGpus(gpus),
                attempt_folder=self._attempts / key,
                stop_file=stop_file,
                wake_pipe=self._wake_pipe.path,
            )
            for task in tasks:
                # Check for a stop before each task, since an upload or a large gang takes seconds.
                if stop_file.exists():
                    return
                if not self._fork_server.supervise(requests.for_task(task)):
                    raise Unreachable(f"no supervisor could start for {task.member.name}. Is the disk full?")
        except Refusal as refusal:
            raise Refused(str(refusal)) from None

    def observe(self) -> Mapping[str, Observation]:
        return self._listing.observe()

    def stop(self, key: str, grace: float) -> None:
        supervisors_know = self._limits(key).note_stop(grace)
        try:
            if not (self._stops / key).exists():
                atomic_files.create_once(self._stops / key, grace)
        except OSError as error:
            if error.errno not in atomic_files.DISK_FULL or not supervisors_know:
                raise
        stop_tasks(self._attempts / key, key, grace)
        self._wake_pipe.wake()

    def extend_time_limit(self, key: str, time_limit: float | None) -> None:
        self._limits(key).extend(time_limit)

    def logs(self, key: str, task: str, cursor: str | None, size: int) -> LogPage:
        offset = int(cursor or 0)
        # A reader that keeps up needs only the last file, and no listing of the folder.
        start, last = offset, self._listing.last_segment(key, task)
        if not (data := last.read(offset, size) if last else b""):
            start, data = log_spool.read(self._folder(key, task), offset, size)
        return LogPage(data=data, cursor=str(start + len(data)), skipped=start - offset)

    def forget(self, key: str) -> None:
        super().forget(key)
        self._upload_cache.clear_unused()

    def close(self) -> None:
        self._fork_server.close()
        self._gpus.close()
        self._listing.close()
        super().close()

    def _limits(self, key: str) -> LimitsFile:
        return LimitsFile(self._attempts / key)

    def _folder(self, key: str, task: str) -> Path:
        return self._attempts.joinpath(key, "tasks", task)
