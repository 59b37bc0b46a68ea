"""The `local` submitter. All that it knows is in files, so any process can take over from another."""

import os
import shutil
import signal
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

from muster.specs.clusters import DeclaredClusterSpec
from muster.specs.errors import CannotRun, quoted
from muster.specs.fields import Environment
from muster.specs.job import JobSpec
from muster.specs.launch import Address, Gang, Launch, TaskLaunch
from muster.specs.machine import machine_id
from muster.submitters.local import files, spool
from muster.submitters.local.forkserver import ForkServer
from muster.submitters.local.gpus import Gpus
from muster.submitters.local.inventory import local_nodes, on_local_nodes
from muster.submitters.local.meters import TaskMeter
from muster.submitters.local.pipes import WakePipe
from muster.submitters.local.ports import Ports
from muster.submitters.local.processes import MARKER, kill_strays
from muster.submitters.local.records import LatestRun, latest_run, record_path
from muster.submitters.local.supervisor import Order
from muster.submitters.protocol import (
    Context,
    LogPage,
    NodeReport,
    Observation,
    Readings,
    Submitter,
    TaskReport,
    Unreachable,
)

INHERITED_VARIABLES = ("PATH", "HOME", "USER", "LANG")
# MUSTER_HOSTS names every task, and Linux caps one variable at 128 KiB.
MAX_TASKS = 6000


class LocalSettings(DeclaredClusterSpec):
    env: Environment = {}


class LocalSubmitter(Submitter):
    settings_model = LocalSettings
    shares_devices = True
    settings: LocalSettings

    def __init__(self, settings: LocalSettings, context: Context) -> None:
        if sys.platform != "linux":
            raise Unreachable("local clusters need Linux")
        super().__init__(settings, context)
        home = context.state_dir / "clusters" / settings.name
        self._attempts, self._stops = home / "attempts", home / "stops"
        self._attempts.mkdir(parents=True, exist_ok=True)
        self._wake_pipe = WakePipe(home / "wake")
        self._env = {
            name: os.environ[name] for name in INHERITED_VARIABLES if name in os.environ
        } | settings.env
        self._ports = Ports(context.state_dir / "ports")
        self._gpus, self._task_meter = Gpus(), TaskMeter()
        self._fork_server = ForkServer()

    def check(self, spec: JobSpec) -> list[str]:
        if spec.workdir is not None and not (spec.workdir + "/").startswith(("/", "~/")):
            raise CannotRun.at("workdir", f"{quoted(spec.workdir)} is relative. Start it with / or ~/.")
        if spec.task_count > MAX_TASKS:
            raise CannotRun.at("roles", f"A local cluster runs at most {MAX_TASKS:,} tasks in one job.")
        if spec.image or any(role.image for role in spec.roles.values()):
            return ["The image is ignored: a local cluster runs the command on its own machine."]
        return []

    def admins_only(self) -> str | None:
        if self.settings.trust_users:
            return None
        return "its tasks could read the server's files. An admin can set trust_users: true on the cluster"

    def machine(self) -> str:
        return machine_id()

    def nodes(self) -> Sequence[NodeReport]:
        return local_nodes(self.settings.nodes, self._gpus.survey(set(self._supervisors().values())))

    def usage(self) -> Readings:
        return Readings(
            devices=on_local_nodes(self.settings.nodes, self._gpus.readings()),
            tasks=self._task_meter.read(self._supervisors()),
        )

    def _supervisors(self) -> dict[tuple[str, str], int]:
        return {
            (key, task): run.record.supervisor.pid
            for key in files.names_in(self._attempts)
            for task, run in self._runs(key)
            if run.record.supervisor and not run.abandoned and not run.record.gone
        }

    def addresses(self, gang: Gang) -> Mapping[str, Address]:
        path = self._attempts / gang.key / "ports.json"
        names = [member.name for member in gang.members]
        if not path.exists() and not (self._stops / gang.key).exists():
            files.create_once(path, dict(zip(names, self._ports.take(gang.key, len(names)), strict=True)))
        ports = files.read(path)
        if ports is None and (self._stops / gang.key).exists():
            # Nothing will listen, and ports taken after `forget` would never be given back.
            ports = dict.fromkeys(names, 0)
        if ports is None:
            raise Unreachable(f"{path} was emptied by a power cut")
        return {name: Address("127.0.0.1", ports[name]) for name in names}

    def start(self, launch: Launch, secrets: Mapping[str, str]) -> None:
        self._supervise(launch, launch.tasks, secrets)

    def restart(self, launch: Launch, task: str, secrets: Mapping[str, str]) -> None:
        self._supervise(launch, [one for one in launch.tasks if one.member.name == task], secrets)

    def _supervise(self, launch: Launch, tasks: Sequence[TaskLaunch], secrets: Mapping[str, str]) -> None:
        key = launch.gang.key

        def unclaimed() -> list[TaskLaunch]:
            if (self._stops / key).exists():
                return []
            return [
                t for t in tasks if not record_path(self._folder(key, t.member.name), t.member.run).exists()
            ]

        # A large gang takes seconds to start, and a stop meanwhile spares the rest of it.
        wanted = takewhile(lambda _: not (self._stops / key).exists(), unclaimed())
        self._fork_server.supervise(self._order(launch, task, secrets) for task in wanted)
        if missing := unclaimed():
            raise Unreachable(f"no supervisor could start for {missing[0].member.name}. Is the disk full?")

    def _order(self, launch: Launch, task: TaskLaunch, secrets: Mapping[str, str]) -> Order:
        gang, name = launch.gang, task.member.name
        # With this order, CUDA numbers GPUs as NVML does, so a declared address means the right card.
        fixed = {MARKER: _marker(gang.key, name), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
        if task.workdir is None:
            workdir = self.context.work_dir / str(gang.job_id) / str(gang.attempt) / name
            workdir.mkdir(parents=True, exist_ok=True)
            files.create_once(self._attempts / gang.key / "work.json", str(workdir.parent))
        else:
            workdir = Path(task.workdir).expanduser()
        return Order(
            argv=list(task.argv),
            env={**task.default_env, **self._env, **secrets, **task.env, **fixed},
            workdir=str(workdir),
            run=task.member.run,
            grace=launch.grace,
            log_size=self.context.log_size,
            task_folder=str(self._folder(gang.key, name)),
            stop_file=str(self._stops / gang.key),
            wake_pipe=str(self._wake_pipe.path),
        )

    def observe(self) -> Mapping[str, Observation]:
        return {
            key: {
                task: TaskReport(
                    run=run.number,
                    started_at=run.record.started_at,
                    exit=run.record.exit,
                    gone=run.record.gone,
                    log_end=str(spool.end_of(self._folder(key, task))),
                )
                for task, run in self._runs(key)
            }
            for key in files.names_in(self._attempts)
        }

    def wait(self, timeout: float) -> None:
        self._wake_pipe.wait(timeout)

    def stop(self, key: str, grace: float) -> None:
        files.create_once(self._stops / key, grace)
        for task, run in self._runs(key):
            if run.abandoned:
                if kill_strays(_marker(key, task), run.record.leader):
                    replace(run.record, gone=True).save(record_path(self._folder(key, task), run.number))
            elif run.record.supervisor:
                run.record.supervisor.send(signal.SIGTERM)
        self._wake_pipe.wake()

    def logs(self, key: str, task: str, cursor: str | None, size: int) -> LogPage:
        offset = int(cursor or 0)
        start, data = spool.read(self._folder(key, task), offset, size)
        return LogPage(data=data, cursor=str(start + len(data)), skipped=start - offset)

    def forget(self, key: str) -> None:
        files.create_once(self._stops / key, 0)
        self._ports.release(key)
        if work := files.read(self._attempts / key / "work.json"):
            _remove_if_empty(Path(work))
        with suppress(FileNotFoundError):
            shutil.rmtree(self._attempts / key)

    def close(self) -> None:
        self._fork_server.close()
        self._gpus.close()
        self._wake_pipe.close()

    def _folder(self, key: str, task: str) -> Path:
        return self._attempts / key / "tasks" / task

    def _runs(self, key: str) -> Iterator[tuple[str, LatestRun]]:
        for task in files.names_in(self._attempts / key / "tasks"):
            if run := latest_run(self._folder(key, task)):
                yield task, run


def _marker(key: str, task: str) -> str:
    return f"{key}/{task}"


def _remove_if_empty(attempt_folder: Path) -> None:
    """Whatever a task wrote in its fresh folder is its owner's, and stays."""
    task_folders = [attempt_folder / name for name in files.names_in(attempt_folder)]
    for folder in [*task_folders, attempt_folder, attempt_folder.parent]:
        with suppress(OSError):
            folder.rmdir()
