"""One task's container: the engine's commands that run it, inspect it and remove it."""

import csv
import io
import json
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from muster.submitters.local.containers.engine import Engine
from muster.submitters.local.isolation.confinement import Confinement
from muster.submitters.local.process.short_commands import Completed
from muster.submitters.local.process.spawn import Program
from muster.submitters.local.run_as import actions

# Both engines refuse a longer line in a file of variables.
_LONGEST_LINE = 60_000
_SHARES_OF_A_CORE = 1024


@dataclass(frozen=True, kw_only=True)
class Container:
    engine: Engine
    name: str

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> Self:
        return cls(engine=Engine(**data["engine"]), name=data["name"])

    def as_data(self) -> dict[str, Any]:
        return {"engine": vars(self.engine), "name": self.name}

    def state(self) -> dict[str, Any]:
        """The engine's `State`, with `Pid` and `OOMKilled`. Empty if there is no such container."""
        answer = self.engine.run("container", "inspect", "--format={{json .State}}", self.name)
        return {} if answer.code else dict(json.loads(answer.output))

    def exec_command(self, *, terminal: bool) -> list[str]:
        """The start of a command that runs another in the container."""
        return self.engine.command(
            "exec", "--interactive", *["--tty", "--detach-keys="] * terminal, self.name
        )

    def remove(self) -> Completed:
        """Kill it if it runs."""
        at_once = [] if self.engine.is_docker else ["--time=0", "--ignore"]
        return self.engine.run("rm", "--force", "--volumes", *at_once, self.name)


@dataclass(frozen=True, kw_only=True)
class ContainerPlan:
    container: dict[str, Any]
    """A `Container`, as data."""
    image: str
    to_entry_point: bool = False
    workdir: str = ""
    """Empty for the image's own, or else the task's new folder if the image names none."""
    folders: list[str] = field(default_factory=list)
    """The folders that it gets, each at the same path as on the machine."""
    covered: list[str] = field(default_factory=list)
    """Folders within those that it must not see."""
    gpu_options: list[str] = field(default_factory=list)

    def program(self, task: Program, image: dict[str, Any], confinement: Confinement) -> Program:
        """The engine's command that runs the task, and exits as it does. `image` is the engine's record."""
        container = Container.from_data(self.container)
        engine = container.engine
        # Variables go by stdin, since everyone can read arguments. A value that fits no line goes by name.
        awkward = {name: value for name, value in task.env.items() if not _fits_a_line(name, value)}
        lines = "".join(f"{name}={value}\n" for name, value in task.env.items() if name not in awkward)
        options = [
            *("--name", container.name, "--pull=never", "--log-driver=none", "--init"),
            # The gang's tasks share ports and shared memory, as they do outside a container.
            *("--network=host", "--ipc=host", "--security-opt=label=disable"),
            *(f"--user={engine.user}", *self._workdir_options(engine, task, image), "--sig-proxy=false"),
            *("--env-file=/dev/stdin", *(f"--env={name}" for name in awkward)),
            f"--oom-score-adj={confinement.oom_score_adj}",
            *(_docker_options(engine, confinement) if engine.is_docker else _podman_options()),
            *self.gpu_options,
            *self._mounts(engine, _existing_inputs(task, engine.account)),
            *([] if self.to_entry_point else [f"--entrypoint={task.argv[0]}"]),
        ]
        arguments = task.argv if self.to_entry_point else task.argv[1:]
        argv = engine.command("run", *options, "--", image["Id"], *arguments)
        return replace(task, argv=argv, env=awkward | engine.env, stdin=lines)

    def _workdir_options(self, engine: Engine, task: Program, image: dict[str, Any]) -> list[str]:
        of_image = (image.get("Config") or {}).get("WorkingDir")
        if (workdir := self.workdir or of_image or task.workdir) == of_image:
            return []
        options = [f"--workdir={workdir}"]
        # Docker and Kubernetes create a folder that the image lacks, and Podman does not.
        if workdir != task.workdir and not engine.is_docker:
            trial = ["--rm", "--network=none", *_podman_options(), *options, "--entrypoint=/dev/null"]
            if "does not exist" in engine.run("run", *trial, image["Id"]).errors:
                options.append(_mount("type=bind", f"source={task.workdir}", f"destination={workdir}"))
        return options

    def _mounts(self, engine: Engine, inputs: list[str]) -> Iterator[str]:
        for folder in self.covered:
            # By default Podman would copy what the folder has into its cover.
            yield _mount("type=tmpfs", f"destination={folder}", *["notmpcopyup"] * (not engine.is_docker))
        for folder in dict.fromkeys([*self.folders, *inputs]):
            yield _mount("type=bind", f"source={Path(folder)}", f"destination={Path(folder)}")


def _existing_inputs(task: Program, account: str) -> list[str]:
    """An earlier job that wrote nothing has no folder. Only its account may be able to see that."""
    script = 'for folder; do [ -d "$folder" ] && printf "%s\\0" "$folder"; done'
    argv = ["/bin/sh", "-c", script, "sh", *task.inputs.values()]
    return actions.run(account, argv, {}).output.split("\0")[:-1] if task.inputs else []


def _podman_options() -> list[str]:
    """It stays in the task's cgroup, with the account's groups and the supervisor's resource limits."""
    return ["--cgroups=disabled", "--group-add=keep-groups", "--ulimit=host", "--http-proxy=false"]


def _docker_options(engine: Engine, confinement: Confinement) -> Iterator[str]:
    """Docker's daemon starts the container, outside the task's cgroup, and perhaps as root."""
    yield from ("--security-opt=no-new-privileges", *(f"--group-add={group}" for group in engine.groups))
    yield f"--cpu-shares={max(confinement.scope['cpu'] * _SHARES_OF_A_CORE // 1000, 2)}"
    if millicores := confinement.scope["cpu_limit"]:
        yield from ("--cpu-period=100000", f"--cpu-quota={max(millicores * 100, 1000)}")
    if limit := confinement.memory_limit:
        yield from (f"--memory={limit}", f"--memory-swap={limit}")


def _mount(*fields: str) -> str:
    """The engines read this option as CSV, so a comma in a path stays part of the path."""
    csv.writer(line := io.StringIO(), lineterminator="\r\n").writerow(fields)
    return "--mount=" + line.getvalue().removesuffix("\r\n")


def _fits_a_line(name: str, value: str) -> bool:
    line = f"{name}={value}"
    return line.isprintable() and not name.startswith("#") and len(line.encode()) < _LONGEST_LINE
