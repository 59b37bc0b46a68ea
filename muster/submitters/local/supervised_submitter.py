"""What the `local` and `slurm` submitters share. Both run each task under a `Supervisor`."""

import os
import sys
import time
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from muster.specs.clusters import ClusterSpec
from muster.specs.errors import CannotRun, Refusal, quoted
from muster.specs.job import JobSpec
from muster.specs.launch import Gang, Home, Launch, Port, TaskLaunch
from muster.specs.machine_id import machine_id
from muster.specs.streams import forward_command
from muster.submitters.folder_sizes import FolderSize, measure
from muster.submitters.local import admission
from muster.submitters.local.callers_copy import is_in_copy, launch_in_copy
from muster.submitters.local.gang_setup import GangSetup
from muster.submitters.local.run_as import sudo_client
from muster.submitters.local.run_as.accounts import (
    OwnerAccount,
    ServerAccount,
    inherited_variables,
)
from muster.submitters.local.run_as.sudo_client import OwnerOutputs
from muster.submitters.local.state import atomic_files, job_folders
from muster.submitters.local.state.job_folders import OUTPUT
from muster.submitters.local.state.ports import Ports
from muster.submitters.local.state.wake_pipe import WakePipe
from muster.submitters.local.task_requests import TaskRequests
from muster.submitters.protocol import (
    STOP_KEPT_SECONDS,
    Context,
    OutputFolder,
    Outputs,
    Submitter,
    Unreachable,
)

# MUSTER_HOSTS names every task, and Linux caps one variable at 128 KiB.
MAX_TASKS = 6000


class SupervisedSubmitter(Submitter):
    """It keeps a folder for each attempt, and a file for each stop, in the server's data folder."""

    takes_uploads = opens_ports = runs_images = sends_stop_signal = runs_setup = True

    def __init__(self, settings: ClusterSpec, context: Context, env: Mapping[str, str]) -> None:
        if sys.platform != "linux":
            raise Unreachable(f"{settings.submitter} clusters need Linux")
        super().__init__(settings, context)
        self._home, self._env = context.state_dir / "clusters" / settings.name, env
        self._attempts, self._stops = self._home / "attempts", self._home / "stops"
        for folder in (self._attempts, self._stops):
            folder.mkdir(parents=True, exist_ok=True)
        self._wake_pipe, self._ports = WakePipe(self._home / "wake"), Ports(context.state_dir / "ports")
        self._inherited, self._pruned_in = inherited_variables(), 0

    @abstractmethod
    def _account(self, of_owner: str) -> ServerAccount | OwnerAccount:
        """The account that runs the tasks of an owner with this Unix account. Raises a `Refusal`."""

    @abstractmethod
    def _run_tasks(self, launch: Launch, tasks: Sequence[TaskLaunch], secrets: Mapping[str, str]) -> None:
        """Start the runs of these tasks, unless they have been started."""

    def check(self, spec: JobSpec) -> list[str]:
        if spec.workdir is not None and not (spec.workdir + "/").startswith(("/", "~/")):
            raise CannotRun.at("workdir", f"{quoted(spec.workdir)} is relative. Start it with / or ~/.")
        if spec.task_count > MAX_TASKS:
            raise CannotRun.at(
                "roles", f"The cluster {self.settings.name} runs at most {MAX_TASKS:,} tasks in one job."
            )
        admission.check_images(spec)
        return []

    def _template_notes(self, spec: JobSpec) -> list[str]:
        return [
            f"roles.{name}.pod_template gives only variables: {self.settings.name} is not Kubernetes."
            for name, role in spec.roles.items()
            if role.pod_template
        ]

    def machine(self) -> str:
        return machine_id()

    def ports(self, gang: Gang, details: Mapping[str, Any]) -> Mapping[str, Mapping[str, Port]]:
        ports = self._ports_of(gang)

        def port(task: str, name: str) -> Port:
            tunnel = forward_command(gang.job_id, task, name, is_only_task=len(gang.members) == 1)
            return Port(ports[f"{task} {name}"], tunnel)

        return {
            member.name: {name: port(member.name, name) for name in member.ports} for member in gang.members
        }

    def why_no_streams(self) -> None:
        return None

    def _ports_of(self, gang: Gang) -> dict[str, int]:
        path = self._ports_file(gang.key)
        names = [f"{member.name} {name}".strip() for member in gang.members for name in ("", *member.ports)]
        if not path.exists() and not (self._stops / gang.key).exists():
            taken = dict(zip(names, self._ports.take(gang.key, len(names)), strict=True))
            if atomic_files.create_once(path, taken):
                return taken
            self._ports.free(gang.key, taken.values())
        ports = atomic_files.read(path)
        if ports is None and (self._stops / gang.key).exists():
            # The attempt is stopped, so take no ports: those taken after `forget` would never be freed.
            ports = dict.fromkeys(names, 0)
        if ports is None:
            raise Unreachable(f"{path} was emptied by a power cut")
        return dict(ports)

    def start(self, launch: Launch, secrets: Mapping[str, str]) -> None:
        self._start_unless_stopped(launch, launch.tasks, secrets)

    def restart(self, launch: Launch, task: str, secrets: Mapping[str, str]) -> None:
        self._start_unless_stopped(
            launch, [candidate for candidate in launch.tasks if candidate.member.name == task], secrets
        )

    def _start_unless_stopped(
        self, launch: Launch, tasks: Sequence[TaskLaunch], secrets: Mapping[str, str]
    ) -> None:
        if (self._stops / launch.gang.key).exists():
            return
        if is_in_copy(launch, secrets):
            launch, names = launch_in_copy(launch), {task.member.name for task in tasks}
            tasks = [task for task in launch.tasks if task.member.name in names]
        self._run_tasks(launch, tasks, secrets)

    def _task_requests(
        self, launch: Launch, secrets: Mapping[str, str], code: str, *, on_one_machine: bool
    ) -> TaskRequests:
        return TaskRequests(
            launch=launch,
            secrets=secrets,
            account=self._account(launch.home.account if launch.home else ""),
            inherited=self._inherited,
            cluster_env=self._env,
            setup=GangSetup(launch, on_one_machine=on_one_machine),
            code=code,
            log_size=self.context.log_size,
        )

    def wait(self, timeout: float) -> None:
        self._wake_pipe.wait(timeout)

    def forget(self, key: str) -> None:
        # An empty stop file gives no grace.
        os.close(os.open(self._stops / key, os.O_RDONLY | os.O_CREAT, 0o666))
        self._ports.free(key, (atomic_files.read(self._ports_file(key)) or {}).values())
        atomic_files.remove_folder(self._attempts / key)
        if (hour := int(time.time() // 3600)) != self._pruned_in:
            self._pruned_in = hour
            self._prune()

    def _prune(self) -> None:
        forgotten = {*atomic_files.names_in(self._stops)} - {*atomic_files.names_in(self._attempts)}
        # `forget` misses ports that a crash or a power cut kept out of their attempt's file.
        self._ports.free_all(lambda key: key in forgotten)
        long_ago = time.time() - STOP_KEPT_SECONDS
        for key in forgotten:
            with suppress(FileNotFoundError):
                if (stop := self._stops / key).stat().st_mtime < long_ago:
                    stop.unlink()

    def outputs(self, home: Home) -> Outputs:
        account = self._account(home.account)
        path = account.home_of(home)
        folder = OutputFolder(str(path.parent), (path.name, OUTPUT), str(path / OUTPUT))
        return OwnerOutputs(account.name, folder) if account.name else folder

    def folder_sizes(self, accounts: Sequence[str], device: int, seconds: float) -> Mapping[str, FolderSize]:
        deadline = time.monotonic() + seconds
        sizes = measure(str(self.context.work_dir), OUTPUT, device, seconds)
        for name in accounts:
            with suppress(Refusal):
                account, left = self._account(name), deadline - time.monotonic()
                if isinstance(account, OwnerAccount) and left > 0:
                    parent = str(account.parent_of_homes)
                    measured = sudo_client.call(
                        name, "measure", parent=parent, output=OUTPUT, device=device, seconds=left
                    )
                    sizes |= {folder: FolderSize(*size) for folder, size in measured.items()}
        return sizes

    def tidy(self, home: Home, attempt: int, *, last: bool) -> None:
        attempt += home.earlier_attempts
        if (account := self._account(home.account)).name:
            sudo_client.call(
                account.name, "tidy", home=str(account.home_of(home)), attempt=attempt, last=last
            )
        else:
            job_folders.tidy(account.home_of(home), attempt, last)

    def leave_login(self, account: str, url: str, token: str) -> bool:
        if name := self._account(account).name:
            sudo_client.call(name, "leave_login", url=url, token=token)
        return bool(name)

    def close(self) -> None:
        self._wake_pipe.close()

    def _ports_file(self, key: str) -> Path:
        return self._attempts.joinpath(key, "ports.json")
