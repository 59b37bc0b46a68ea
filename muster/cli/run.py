"""`muster run`: one command as a job, in the caller's own folder and environment."""

import os
import re
import signal
from pathlib import Path
from typing import Annotated, Any

import typer

from muster.cli.follow import follow_job
from muster.cli.output import AsJson, connect, exit_status, print_json, status_line, tell
from muster.client import ApiError
from muster.specs.errors import Malformed, Problem
from muster.specs.frameworks import FRAMEWORKS, Framework
from muster.specs.job import task_name
from muster.specs.machine import machine_id

_FLAGS = {
    "replicas": "--workers",
    "resources.gpu": "--gpu",
    "resources.cpu": "--cpu",
    "resources.memory": "--memory",
    "gpu_model": "--gpu-model",
    "time_limit": "--time",
    "in_place": "",
    "roles": "",
} | {key: f"--{key}" for key in ("name", "framework", "priority", "retries", "preemption")}


def run(
    command: Annotated[list[str], typer.Argument(metavar="COMMAND", help="Put -- before it.")],
    gpu: Annotated[str | None, typer.Option(metavar="N", help="GPUs for each worker.")] = None,
    gpu_model: Annotated[
        list[str] | None, typer.Option(help="Such as A100. Repeat it to allow several.")
    ] = None,
    workers: Annotated[int, typer.Option(min=1, metavar="N")] = 1,
    framework: Annotated[str | None, typer.Option(help=", ".join(FRAMEWORKS) + ".")] = None,
    queue: str | None = None,
    cluster: str | None = None,
    time: Annotated[str | None, typer.Option(help="The time limit, such as 2h.")] = None,
    cpu: Annotated[str | None, typer.Option(metavar="N", help="Cores for each worker.")] = None,
    memory: Annotated[str | None, typer.Option(help="For each worker, such as 16Gi.")] = None,
    name: Annotated[str | None, typer.Option(help="By default, the program and its script.")] = None,
    priority: int = 0,
    retries: Annotated[int, typer.Option(min=0)] = 0,
    preemption: Annotated[str | None, typer.Option(help="never, borrowed (the default) or anytime.")] = None,
    detach: Annotated[bool, typer.Option("--detach", "-d", help="Print the job's id and return.")] = False,
    as_json: AsJson = False,
) -> None:
    """Run a command as a job, in this folder and environment. Prints its output and exits as it does."""
    if workers > 1 and not framework:
        raise Malformed.at(
            "--framework",
            f"Say how the {workers} workers relate: a framework such as pytorch for one distributed run, "
            "or generic for copies that find each other through MUSTER_HOSTS.",
        )
    if as_json and not detach:
        raise Malformed.at("--json", "The job's output goes to standard output, so add --detach.")
    resources = {key: value for key, value in {"gpu": gpu, "cpu": cpu, "memory": memory}.items() if value}
    each: dict[str, Any] = {"resources": resources, "gpu_model": gpu_model or None}
    # The server says what is wrong with an unknown one.
    known = FRAMEWORKS.get((framework or "").lower(), Framework())
    roles = {role: each | {"replicas": count} for role, count in known.roles_for(workers).items()}
    roles |= {role: {"replicas": 1} for role in known.companions}
    document: dict[str, Any] = {
        "name": name or _name_for(command),
        "queue": queue,
        "cluster": cluster,
        "framework": framework,
        "command": command,
        "workdir": str(Path.cwd()),
        "priority": priority,
        "retries": retries,
        "time_limit": time,
        "preemption": preemption,
        "roles": roles,
        "in_place": {"machine": machine_id(), "env": _callers_environment()},
    }
    with connect() as client:
        # The environment may hold secrets, so it is not sent to a server that could not use it.
        if all(found.machine != machine_id() for found in client.clusters()):
            raise Malformed.at(
                "",
                "`muster run` works in place, and no cluster runs tasks on this machine. "
                "Run it on the server's machine, or submit a job file with `muster apply`.",
            )
        try:
            job = client.submit(document)
        except ApiError as error:
            if not error.errors:
                raise
            raise Malformed(
                *dict.fromkeys(Problem(_flag_for(e.field), e.message) for e in error.errors)
            ) from None
        tell(f"Submitted job {job.id} to {job.queue}: {client.url}/jobs/{job.id}/", *job.notes)
        if detach:
            print_json(job if as_json else job.id)
            return
        shown = (role for role in roles if role not in known.daemons)
        try:
            job = follow_job(
                client, job, [task_name(role, n) for role in shown for n in range(roles[role]["replicas"])]
            )
        except KeyboardInterrupt:
            tell("", f"Detached. The job goes on: `muster logs -f {job.id}`, or `muster cancel {job.id}`.")
            raise typer.Exit(128 + signal.SIGINT) from None
    tell(status_line(job))
    raise typer.Exit(exit_status(job))


def _flag_for(field: str) -> str:
    return _FLAGS.get(re.sub(r"^roles\.\w+\.|\[.*", "", field), field)


def _name_for(command: list[str]) -> str:
    """Everyone sees a job's name, so it leaves out the arguments, which may hold secrets."""
    script = next((word for word in command[1:] if re.fullmatch(r"[\w./-]+\.(py|sh|ipynb|jl|R)", word)), "")
    program = command[0] if re.fullmatch(r"[\w./+-]+", command[0]) else ""
    return f"{Path(program).name} {Path(script).name}"[:100].strip() or "run"


def _callers_environment() -> dict[str, str]:
    """Without Muster's own settings, the token among them, and without what a document cannot carry."""
    return {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("MUSTER_")
        and re.fullmatch(r"[^=\s]+", name)
        and not re.search("[\ud800-\udfff]", name + value)
    }
