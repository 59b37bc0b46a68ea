"""The parts of a supervisor's request that do not depend on the task's machine."""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from muster.specs import pod_templates_without_kubernetes
from muster.specs.launch import Home, Launch, TaskLaunch
from muster.specs.machine_id import unix_user_name
from muster.specs.stop_signals import STOP_SIGNALS
from muster.submitters import user_caches
from muster.submitters.local.callers_copy import is_in_copy, variables_in_copy
from muster.submitters.local.containers.container import Container, ContainerPlan
from muster.submitters.local.containers.engine import Engine
from muster.submitters.local.containers.folders import covered_in
from muster.submitters.local.gang_setup import GangSetup
from muster.submitters.local.gpu.monitor import GivenGpu
from muster.submitters.local.process.identity import MARKER, marker_of
from muster.submitters.local.process.spawn import Program
from muster.submitters.local.run_as.accounts import OwnerAccount, ServerAccount
from muster.submitters.local.size_variables import size_variables
from muster.submitters.local.state.job_folders import INPUTS, OUTPUT, SETUP
from muster.submitters.setup_script import FOLDER_VARIABLE

# Keys of a launch's `details`.
LIMITS_KEY, MOUNTS_WORKDIR_KEY = "limits", "mounts_workdir"
# These name folders of the machine, which would hide those of an image.
_NOT_FOR_AN_IMAGE = ("PATH", "LD_LIBRARY_PATH")


@dataclass(frozen=True, kw_only=True)
class TaskRequests:
    launch: Launch
    secrets: Mapping[str, str]
    account: ServerAccount | OwnerAccount
    inherited: Mapping[str, str]
    """The variables that every task on the machine itself starts with."""
    cluster_env: Mapping[str, str]
    setup: GangSetup
    code: str
    """The path of the uploaded folder's tar file, or empty."""
    log_size: int

    @property
    def machine_env(self) -> dict[str, str]:
        return {**self.inherited, **self.account.variables, **self.cluster_env}

    def limits(self, task: TaskLaunch) -> Mapping[str, int]:
        return dict(self.launch.details.get(LIMITS_KEY, {}).get(task.member.role, {}))

    def fields(self, task: TaskLaunch) -> dict[str, Any]:
        """Some fields of a `SupervisorRequest`."""
        member = task.member
        # Do not unpack again for a restart: the task finds its folder as it left it.
        unpacks = not member.run and self.setup.owner_of_folder(task) == member.name
        return {
            "code": self.code if unpacks else "",
            "sets_up": self.setup.comes_before(task),
            "run": member.run,
            "time_limit": self.launch.time_limit,
            "grace": self.launch.grace,
            "stop_signal": STOP_SIGNALS[task.stop_signal],
            "log_size": self.log_size,
        }

    def program(
        self,
        task: TaskLaunch,
        visible_devices: str = "",
        gpus: Sequence[GivenGpu] = (),
        engine: Engine | None = None,
    ) -> Program:
        launch, account, name = self.launch, self.account, task.member.name
        gang, in_container = launch.gang, bool(task.image)
        place = launch.home or Home(job_id=gang.job_id, label=str(gang.job_id))
        home, marker = account.home_of(place), marker_of(gang.key, name)
        # With this order, CUDA numbers GPUs as NVML does, so a number means the right card.
        fixed = {MARKER: marker, "CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": visible_devices}
        fixed["MUSTER_OUTPUT"] = str(home / OUTPUT)
        fixed |= {"MUSTER_INPUTS": str(home / INPUTS)} if launch.inputs else {}
        of_attempt = home / str(place.earlier_attempts + gang.attempt)
        fixed |= {FOLDER_VARIABLE: str(of_attempt / SETUP)} if self.setup.comes_before(task) else {}
        of_cluster = self.machine_env
        if in_container:
            named = {key: value for key, value in self.cluster_env.items() if key not in _NOT_FOR_AN_IMAGE}
            of_cluster = (engine.user_variables if engine else {}) | named
        given, of_job = {**task.default_env, **of_cluster}, {**self.secrets, **task.env, **fixed}
        defaults = size_variables(task.member.size, gpus, {*given, *of_job}) | given
        of_template = pod_templates_without_kubernetes.pod_variables(launch, task, defaults | of_job)
        named_folder = task.workdir if not in_container or launch.details.get(MOUNTS_WORKDIR_KEY) else None
        new_folder = of_attempt / self.setup.owner_of_folder(task)
        cache = self._cache(home, {*self.cluster_env, *of_template, *of_job}, in_container)
        of_cache = user_caches.cache_variables(cache, has_image=in_container) if cache else {}
        env = of_cache | defaults | of_template | of_job
        return Program(
            argv=list(self.setup.argv(task, in_new_folder=not named_folder)),
            env=variables_in_copy(env, new_folder) if is_in_copy(launch, self.secrets) else env,
            workdir=str(account.expand(named_folder) if named_folder else new_folder),
            fresh=not named_folder,
            home=str(home),
            own_from=str(account.own_from(place)),
            cache=cache,
            inputs={
                label: str(account.home_of(input_home) / OUTPUT)
                for label, input_home in launch.inputs.items()
            },
            settings=launch.process.as_data() if launch.process else None,
            marker=marker,
        )

    def _cache(self, home: Path, variables: Collection[str], in_container: bool) -> str:
        """The owner's cache, unless the task has their home folder. A job that runs in place has its HOME."""
        owner, place = self.launch.owner, self.launch.home
        if not owner or not user_caches.is_wanted(variables):
            return ""
        is_servers = owner.runs_the_server or (place and place.account and place.account == unix_user_name())
        has_home = self.account.name or is_servers
        return "" if has_home and not in_container else str(home.with_name(user_caches.PREFIX + owner.label))

    def container(
        self, task: TaskLaunch, program: Program, engine: Engine, private_folders: Sequence[Path] = ()
    ) -> ContainerPlan:
        """It has no GPUs yet."""
        assert task.image
        digest = hashlib.sha256(f"{program.marker}/{task.member.run}".encode()).hexdigest()[:12]
        container = Container(engine=engine, name=f"muster-job-{self.launch.gang.job_id}-{digest}")
        in_own_folder = self.launch.code or not program.fresh
        return ContainerPlan(
            container=container.as_data(),
            image=task.image,
            to_entry_point=task.to_entry_point,
            workdir=program.workdir if in_own_folder else task.workdir or "",
            folders=[*own_folders(program), *([] if program.fresh else [program.workdir])],
            covered=[] if program.fresh else covered_in(Path(program.workdir), private_folders),
        )


def own_folders(program: Program) -> list[str]:
    return [program.home, program.cache] if program.cache else [program.home]
