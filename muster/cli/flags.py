"""The flags that several commands share, and the server's errors in terms of flags."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from muster.cli.completion import node_names, queue_paths
from muster.cli.output import tell
from muster.client import ApiError, Client
from muster.specs import default_variables
from muster.specs.durations import format_duration, parse_duration
from muster.specs.errors import Malformed, Problem
from muster.specs.machine_id import machine_id
from muster.specs.process_settings import ProcessSettings
from muster.specs.uploads import UPLOADED_FROM

Gpus = Annotated[str | None, typer.Option(metavar="N", help="GPUs for each worker.")]
GpuModels = Annotated[list[str] | None, typer.Option(help="Such as A100. Repeat it to allow several.")]
Cpus = Annotated[str | None, typer.Option(metavar="N", help="Cores for each worker.")]
Memory = Annotated[str | None, typer.Option(help="For each worker, such as 16Gi.")]
Queue = Annotated[str | None, typer.Option(autocompletion=queue_paths)]
Nodes = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME", autocompletion=node_names, help="Run only there. Repeat it to allow several."
    ),
]
TimeLimit = Annotated[str | None, typer.Option(help="The time limit, such as 2h.")]
Secrets = Annotated[list[str] | None, typer.Option(metavar="NAME", help="One of yours, as a variable.")]
Ports = Annotated[list[str] | None, typer.Option(metavar="NAME", help="A free port, in MUSTER_PORT_NAME.")]
Image = Annotated[str | None, typer.Option(help="Run in this container image, without your variables.")]
Fresh = Annotated[bool, typer.Option("--fresh", help="Start with no outputs, and leave the earlier ones.")]
InStates = Annotated[str | None, typer.Option(help="A comma list, such as queued,running.")]
InQueue = Annotated[str | None, typer.Option(help="The queue, and those below it.")]
Search = Annotated[str | None, typer.Option(help="Part of the name.")]
Task = Annotated[str | None, typer.Option(help="Such as worker-1. By default the first.")]

_SCHEDULING_KEYS = ("queue", "cluster", "priority", "retries", "preemption", "grace", "after")
_FLAGS = {
    "replicas": "--workers",
    "max_replicas": "--max-workers",
    "resize_after": "--resize-after",
    "on_time_limit": "--on-time-limit",
    "stop_signal": "--stop-signal",
    "not_before": "--begin",
    "resources.gpu": "--gpu",
    "resources.cpu": "--cpu",
    "resources.memory": "--memory",
    "gpu_model": "--gpu-model",
    "nodes": "--node",
    "time_limit": "--time",
    "secrets": "--secret",
    "ports": "--port",
    "sweep.max_parallel": "--max-parallel",
    "sweep.points": "--point",
    "state": "--state",
    "kinds": "--on",
    "long_wait": "--long-wait",
    "in_place": "",
    "upload": "",
    "roles": "",
    "command": "",
} | {key: f"--{key}" for key in (*_SCHEDULING_KEYS, "name", "framework", "sweep", "env", "image", "setup")}


def split(typed: list[str] | None) -> list[str] | None:
    """The values of a flag that may be repeated, and may hold a comma list."""
    return ",".join(typed).replace(",", " ").split() if typed else None


def role_of(
    gpu: str | None, gpu_model: list[str] | None, cpu: str | None, memory: str | None, ports: list[str] | None
) -> dict[str, Any]:
    resources = {key: value for key, value in {"gpu": gpu, "cpu": cpu, "memory": memory}.items() if value}
    return {"resources": resources, "gpu_model": gpu_model or None, "ports": ports or None}


def echo_bare_time(typed: str | None) -> None:
    """Slurm reads a bare number as minutes, and a job that is stopped after 60 seconds is a surprise."""
    with suppress(ValueError):
        if (
            typed
            and (seconds := parse_duration(typed)) > 0
            and re.fullmatch(r"[\d.e+]+", number := typed.strip())
        ):
            means = f"{number} seconds" + (f" ({format_duration(seconds)})" if seconds >= 60 else "")
            tell(f"Note: --time {number} is {means}. For minutes, write {number}m.")


def in_place(account: str | None = None) -> dict[str, Any]:
    """The job keys that make a job run in the caller's folder, with the caller's variables."""
    return {"workdir": str(Path.cwd()), "in_place": caller(account)}


def caller(account: str | None = None, *, in_copy: bool = False) -> dict[str, Any]:
    """A job's `in_place`: the caller's variables and process settings.

    Muster's own variables are left out, the token among them, and so are those that a document cannot carry.
    Inside a task, so are those that told it its size: the new job has a size of its own.
    """
    env = {
        name: value
        for name, value in default_variables.without_defaults(os.environ).items()
        if not name.startswith("MUSTER_")
        and re.fullmatch(r"[^=\s]+", name)
        and not re.search("[\ud800-\udfff]", name + value)
    }
    # A program that starts this one in another folder leaves PWD as it was.
    if Path(env.get("PWD", "/")).resolve() != (here := Path.cwd()):
        env["PWD"] = str(here)
    env |= {UPLOADED_FROM: str(here)} if in_copy else {}
    process = ProcessSettings.of_this_process().as_data()
    return {"machine": machine_id(), "env": env, "account": account, "process": process}


def has_cluster_here(client: Client) -> bool:
    """The variables may hold secrets, so they are not sent to a server that could not use them."""
    return any(cluster.machine == machine_id() for cluster in client.clusters())


def is_about_in_place(error: ApiError) -> bool:
    return any(problem.field == "in_place" for problem in error.errors)


@contextmanager
def errors_by_flag() -> Iterator[None]:
    """Rewrites the server's errors to name a flag, such as --gpu, in place of the document's field."""
    try:
        yield
    except ApiError as error:
        if not error.errors or error.status == 401:
            raise
        raise Malformed(
            *dict.fromkeys(Problem(_flag_for(e.field), e.message) for e in error.errors)
        ) from None


def _flag_for(field: str) -> str:
    key = re.sub(r"^roles\.\w+\.|\[.*|(?<=^sweep\.points)\..*", "", field)
    return _FLAGS.get(key, _FLAGS.get(key.partition(".")[0], field))
