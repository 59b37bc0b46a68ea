"""The options that `muster run` and `muster rerun` share, and the job keys that they stand for."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields
from datetime import UTC, datetime
from functools import wraps
from typing import Annotated, Any

import typer

from muster.cli import flags
from muster.cli.output import AsJson
from muster.cli.sweeps import grid_of
from muster.specs.errors import Malformed, quoted
from muster.specs.frameworks import FRAMEWORKS, Framework
from muster.specs.frameworks.launchers import Launcher
from muster.specs.frameworks.pytorch import PyTorch
from muster.specs.moments import typed_moment
from muster.specs.sweep_values import parse_point


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """None stands for an option that was not given."""

    gpu: flags.Gpus = None
    gpu_model: flags.GpuModels = None
    workers: Annotated[int | None, typer.Option(min=1, metavar="N")] = None
    max_workers: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Restart with up to this many, as room allows.")
    ] = None
    resize_after: Annotated[
        str | None, typer.Option(help="How long room is idle before it grows. By default 5m.")
    ] = None
    framework: Annotated[str | None, typer.Option(help=", ".join(FRAMEWORKS) + ".")] = None
    queue: flags.Queue = None
    cluster: str | None = None
    node: flags.Nodes = None
    time: flags.TimeLimit = None
    on_time_limit: Annotated[str | None, typer.Option(help="fail (the default) or requeue.")] = None
    begin: Annotated[str | None, typer.Option(metavar="TIME", help="Not before, such as 22:00 or +2h.")] = (
        None
    )
    stop_signal: Annotated[str | None, typer.Option(help="Such as USR1. By default TERM.")] = None
    grace: Annotated[str | None, typer.Option(help="The time to save when stopped. By default 30s.")] = None
    cpu: flags.Cpus = None
    memory: flags.Memory = None
    name: Annotated[str | None, typer.Option(help="By default, the program and its script.")] = None
    priority: int | None = None
    retries: Annotated[int | None, typer.Option(min=0)] = None
    preemption: Annotated[str | None, typer.Option(help="never, borrowed (the default) or anytime.")] = None
    image: flags.Image = None
    setup: Annotated[
        str | None,
        typer.Option(metavar="COMMAND", help="Runs first, once on each machine. Such as 'uv sync'."),
    ] = None
    env: Annotated[list[str] | None, typer.Option("--env", "-e", metavar="NAME=VALUE")] = None
    secret: flags.Secrets = None
    port: flags.Ports = None
    after: Annotated[list[str] | None, typer.Option(metavar="ID", help="It has to succeed first.")] = None
    sweep: Annotated[
        list[str] | None, typer.Option(metavar="NAME=A,B", help="A job for each value. Repeat it for a grid.")
    ] = None
    point: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=A,NAME=B", help="One job of a sweep. Repeat it for each."),
    ] = None
    max_parallel: Annotated[int | None, typer.Option(min=1, metavar="N", help="Of the sweep's jobs.")] = None
    upload: Annotated[bool, typer.Option("--upload", help="Send this folder, even to this machine.")] = False
    detach: Annotated[bool, typer.Option("--detach", "-d", help="Print each job's id and return.")] = False
    as_json: AsJson = False

    def __post_init__(self) -> None:
        if self.as_json and not self.detach:
            raise Malformed.at("--json", "The job's output goes to standard output, so add --detach.")
        if self.max_parallel and not (self.sweep or self.point):
            raise Malformed.at("--max-parallel", "This is for a sweep. Add --sweep NAME=A,B.")

    def job_keys(self) -> dict[str, Any]:
        """The keys, other than `roles`, of the options that were given."""
        grid, points = grid_of(_assignments("--sweep", self.sweep)), list(map(_point, self.point or ()))
        sweep = {"grid": grid or None, "points": points or None, "max_parallel": self.max_parallel}
        keys = {
            "name": self.name or None,
            "queue": self.queue,
            "cluster": self.cluster,
            "nodes": [] if self.node == [""] else self.node or None,
            "framework": self.framework,
            "image": self.image,
            "setup": self.setup,
            "env": _assignments("--env", self.env) or None,
            "secrets": flags.split(self.secret),
            "priority": self.priority,
            "retries": self.retries,
            "time_limit": self.time,
            "on_time_limit": self.on_time_limit,
            "not_before": _moment_to_begin(self.begin),
            "stop_signal": self.stop_signal,
            "grace": self.grace,
            "preemption": self.preemption,
            "after": flags.split(self.after),
            "sweep": sweep if grid or points else None,
        }
        return {key: value for key, value in keys.items() if value is not None}

    def role_keys(self) -> dict[str, Any]:
        return flags.role_of(self.gpu, self.gpu_model, self.cpu, self.memory, self.port)


def with_run_options(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command each of the options. It gets them together, as its parameter `options`."""

    @wraps(command)
    def with_options(**given: Any) -> None:
        options = RunOptions(**{field.name: given.pop(field.name) for field in fields(RunOptions)})
        flags.echo_bare_time(options.time)
        command(**given, options=options)

    own = (one for one in inspect.signature(command).parameters.values() if one.name != "options")
    parameters = [*own, *inspect.signature(RunOptions).parameters.values()]
    vars(with_options)["__signature__"] = inspect.Signature(parameters)
    with_options.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return with_options


def framework_named(typed: str | None) -> Framework:
    """An unknown one is left for the server to refuse."""
    return FRAMEWORKS.get((typed or "").lower(), Framework())


def framework_for(command: list[str], workers: int) -> str:
    if (launcher := Launcher.of(command)) and not launcher.says_which_machines:
        return PyTorch.name
    raise Malformed.at(
        "--framework",
        f"Say how the {workers} workers relate: a framework such as pytorch for one distributed run, "
        "or generic for copies that find each other through MUSTER_HOSTS.",
    )


def role_sizes(
    framework: Framework, workers: int, most: int, resize_after: object
) -> dict[str, dict[str, Any]]:
    """The keys that say how many tasks each role has, for from `workers` to `most` workers."""
    if most < workers:
        raise Malformed.at("--max-workers", f"This is less than the {workers:,} of --workers.")
    if resize_after and most == workers:
        raise Malformed.at(
            "--resize-after", "This is for an elastic job. Add --max-workers, above --workers."
        )
    roles: dict[str, dict[str, Any]] = {
        role: {"replicas": count} for role, count in framework.roles_for(workers).items()
    }
    for role, count in framework.roles_for(most).items():
        if role not in roles:
            raise Malformed.at("--workers", f"With so few, the job has no {role} that could grow. Give more.")
        if count > roles[role]["replicas"]:
            roles[role] |= {"max_replicas": count, "resize_after": resize_after}
    return roles


def _moment_to_begin(typed: str | None) -> str | None:
    try:
        return None if typed is None else typed_moment(typed, datetime.now(UTC)).isoformat(timespec="seconds")
    except ValueError as error:
        raise Malformed.at("--begin", str(error)) from None


def _assignments(flag: str, typed: list[str] | None) -> dict[str, str]:
    values: dict[str, str] = {}
    for key, equals, value in (item.partition("=") for item in typed or ()):
        if not (key and equals):
            raise Malformed.at(flag, f"Write NAME=VALUE, and not {quoted(key + equals + value)}.")
        if key in values:
            raise Malformed.at(flag, f"{quoted(key)} is given twice. Keep one.")
        values[key] = value
    return values


def _point(typed: str) -> dict[str, str]:
    try:
        return parse_point(typed)
    except ValueError as error:
        raise Malformed.at("--point", str(error)) from None
