"""Turns each task of a launch into the request that its supervisor on this machine gets."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from secrets import token_hex

from muster.specs.errors import CannotRun
from muster.specs.launch import TaskLaunch
from muster.submitters.local.containers.engine import Engine, find_engine
from muster.submitters.local.containers.gpu_options import gpu_options
from muster.submitters.local.gpu.job_gpus import JobGpus
from muster.submitters.local.isolation.enforcement import Enforcement
from muster.submitters.local.slurm.program import with_script
from muster.submitters.local.supervisor import SupervisorRequest
from muster.submitters.local.task_requests import TaskRequests, own_folders
from muster.submitters.protocol import TurnedAway


@dataclass(frozen=True, kw_only=True)
class SupervisorRequests:
    tasks: TaskRequests
    private_folders: Sequence[Path]
    enforcement: Enforcement
    gpus: JobGpus
    attempt_folder: Path
    stop_file: Path
    wake_pipe: Path

    def for_task(self, task: TaskLaunch) -> SupervisorRequest:
        """Raises a `Refusal`."""
        launch, member = self.tasks.launch, task.member
        engine = self._engine if task.image else None
        isolated = bool(engine) or self.enforcement.isolates_gpus
        visible = self.gpus.visible_devices(member.name, isolated=isolated)
        program = self.tasks.program(task, visible, self.gpus.of_task(member.name), engine)
        script_socket = f"muster-{token_hex(16)}" if launch.batch else ""
        if launch.batch:
            program = with_script(program, launch, task, self.enforcement.settings.name, script_socket)
        confinement = self.enforcement.confinement(
            job_id=launch.gang.job_id,
            size=member.size,
            limits=self.tasks.limits(task),
            own_gpu_files=self.gpus.files,
            private_folders=self._hidden_folders,
            kept_folders=[*own_folders(program), *program.inputs.values()],
            in_container=bool(engine),
        )
        container = None
        if engine:
            plan = self.tasks.container(task, program, engine, self._hidden_folders)
            container = vars(replace(plan, gpu_options=self._gpu_options(engine)))
        return SupervisorRequest(
            **self.tasks.fields(task),
            program=vars(program),
            confinement=vars(confinement),
            container=container,
            awaited=[] if member.run else self._awaited,
            account=self.tasks.account.name,
            gang_size=len(launch.tasks),
            attempt_folder=str(self.attempt_folder),
            task_folder=str(self.attempt_folder / "tasks" / member.name),
            stop_file=str(self.stop_file),
            wake_pipe=str(self.wake_pipe),
            script_socket=script_socket,
        )

    @cached_property
    def _awaited(self) -> list[str]:
        tasks = self.tasks.launch.tasks
        return [task.member.name for task in tasks] if any(task.image for task in tasks) else []

    @property
    def _hidden_folders(self) -> Sequence[Path]:
        """An owner's own account cannot read them anyway."""
        return [] if self.tasks.launch.by_admin or self.tasks.account.name else self.private_folders

    @cached_property
    def _engine(self) -> Engine:
        try:
            engine = find_engine(self.tasks.account.name, self.tasks.machine_env, self._gpu_options)
            engine.warm_up()
        except CannotRun as refusal:
            # The job was accepted, so it waits for an admin, or for a daemon that is restarting.
            raise TurnedAway(refusal.problems[0].message) from None
        return engine

    def _gpu_options(self, engine: Engine) -> list[str]:
        return gpu_options(engine, self.gpus.uuids, self.gpus.files or set())
