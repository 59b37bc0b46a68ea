"""`muster rerun`: a finished job again, with any option of `muster run` changed."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from muster.cli import flags
from muster.cli.command_notes import note_surprises
from muster.cli.output import JobId, connect, tell
from muster.cli.run import report
from muster.cli.run_options import RunOptions, framework_for, framework_named, role_sizes, with_run_options
from muster.cli.transfers import send_folder
from muster.client import ApiError, Client
from muster.specs.errors import Malformed
from muster.specs.frameworks import Framework
from muster.specs.frameworks.base import WORKER
from muster.specs.merge_patch import patch_between, patched
from muster.specs.replies import Job

# In a job file, the first of the workers may have a role of its own.
_FIRST_WORKERS = ("master", "chief")

_Roles = dict[str, dict[str, Any]]


@with_run_options
def rerun(
    job_id: JobId,
    command: Annotated[
        list[str] | None, typer.Argument(metavar="COMMAND", help="A new one. Put -- before it.")
    ] = None,
    fresh: flags.Fresh = False,
    *,
    options: RunOptions,
) -> None:
    """Run a finished job of yours again, as a new job that continues in its outputs.

    It is the same but for the options that you give. --upload sends this folder in place of the job's own.
    """
    # Without the --, the command's own options would be taken for the job's.
    if command and sys.argv[-len(command) - 1] != "--":
        raise Malformed.at("", "This takes one job. A new command goes last, after --.")
    with connect() as client:
        old = client.job(job_id, explain=False)
        # Without a spec there is nothing to change, and the server says why it cannot be rerun.
        changes = changes_for(old.spec, command, options) if old.spec and not old.workload else {}
        if command:
            note_surprises(command, changes)
        with flags.errors_by_flag():
            job = _submit(client, old, changes, fresh=fresh, upload=options.upload)
        others = client.jobs(sweep=job.sweep) if "sweep" in changes else ()
        ids = sorted(other.id for other in others if other.id != job.id)
        report(client, [job, *(client.job(key, explain=False) for key in ids)], options)


def _submit(client: Client, old: Job, changes: dict[str, Any], *, fresh: bool, upload: bool) -> Job:
    """Only the server knows whether the job had its caller's variables, and where its queue leads."""
    if upload:
        changes = changes | {"upload": send_folder(client, Path()), "workdir": None}
    is_here = flags.has_cluster_here(client)
    with_variables = changes | {"in_place": flags.caller(in_copy=upload)} if is_here else None
    # On another machine, an upload runs without them.
    is_moved_copy = (old.spec or {}).get("upload") and changes.get("cluster", old.cluster) != old.cluster
    patches = [
        *([] if upload else [changes]),
        *([with_variables] if with_variables else []),
        *([changes | {"in_place": None}] if upload or is_moved_copy else []),
    ]
    while True:
        try:
            job = client.rerun(old.id, patch := patches.pop(0), fresh=fresh)
        except ApiError as error:
            if not (patches and flags.is_about_in_place(error)):
                raise
        else:
            if patch is with_variables:
                tell("It has your variables as they are now.")
            return job


def changes_for(spec: Mapping[str, Any], command: list[str] | None, options: RunOptions) -> dict[str, Any]:
    """The merge patch that the options make of a job's stored document."""
    changes = options.job_keys()
    # An empty value removes what the job had.
    changes |= {key: None for key, value in changes.items() if value in ("", [])}
    if command and spec.get("slurm"):
        raise Malformed.at("", "This job runs a batch script. For another script, use `muster sbatch`.")
    if command:
        changes |= {"command": command, "args": None}
    roles: _Roles = {name: dict(role) for name, role in spec["roles"].items()}
    if options.workers or options.max_workers or options.resize_after or options.framework:
        framework = options.framework or _framework_to_grow(spec, command, options)
        changes |= {"framework": framework} if framework else {}
        roles = _resized(
            roles,
            framework_named(spec["framework"]),
            framework_named(framework or spec["framework"]),
            options,
        )
    framework_now = framework_named(changes.get("framework") or spec["framework"])
    if command or any(options.role_keys().values()):
        for name in _worker_roles(roles, framework_now):
            roles[name] = patched(roles[name], _role_changes(roles[name], command, options))
    # As in `muster run`, a port is also for the task that runs the command.
    if options.port and framework_now.runs_itself:
        for name in roles.keys() & framework_now.companions:
            roles[name]["ports"] = options.port
    # What a role sets would hide the job's new value.
    hidden = {"env": dict.fromkeys(changes.get("env") or ())} | (
        {"image": None} if "image" in changes else {}
    )
    roles = {name: patched(role, hidden) for name, role in roles.items()}
    return changes | ({"roles": patch} if (patch := patch_between(spec["roles"], roles)) else {})


def _framework_to_grow(spec: Mapping[str, Any], command: list[str] | None, options: RunOptions) -> str | None:
    """As in `muster run`, one task does not become several unless it is clear how they relate."""
    most = options.max_workers or options.workers or 1
    tasks = sum(role.get("max_replicas", role["replicas"]) for role in spec["roles"].values())
    if spec["framework"] != Framework.name or tasks > 1 or most == 1:
        return None
    words = command or spec.get("command") or [""]
    return framework_for(words.split() if isinstance(words, str) else words, most)


def _worker_roles(roles: _Roles, framework: Framework) -> list[str]:
    """The roles that the options for each worker are about."""
    if names := [name for name in roles if name in (*_FIRST_WORKERS, *framework.roles_for(2))]:
        return names
    if len(roles) > 1:
        raise Malformed.at(
            "", f"It is not clear which of {', '.join(roles)} are the workers. Use Clone on the job's page."
        )
    return list(roles)


def _resized(roles: _Roles, before: Framework, framework: Framework, options: RunOptions) -> _Roles:
    olds = _worker_roles(roles, before)
    elastic = next((roles[name] for name in olds if "max_replicas" in roles[name]), {})
    workers = options.workers or sum(roles[name]["replicas"] for name in olds)
    most_before = sum(roles[name].get("max_replicas") or roles[name]["replicas"] for name in olds)
    most = options.max_workers or max(workers, most_before if elastic else 0)
    resize_after = options.resize_after or (elastic.get("resize_after") if most > workers else None)
    # A master that the framework would not have made stays, and counts as one of the workers.
    firsts = [name for name in olds if name in _FIRST_WORKERS and name not in framework.roles_for(2)]
    firsts = firsts if framework is before else []
    sizes = role_sizes(framework, workers, most, resize_after)
    if not framework.roles and olds[-1] not in firsts:
        sizes = {olds[-1]: sizes[WORKER]}
    kept = {
        name: role
        for name, role in roles.items()
        if name in firsts or (name not in olds and framework is before)
    }
    for name, size in sizes.items():
        counts = {key: size[key] - len(firsts) for key in ("replicas", "max_replicas") if key in size}
        if counts["replicas"] or "max_replicas" in counts:
            like = roles[name if name in olds else olds[-1]]
            kept[name] = patched(like, {"max_replicas": None, "resize_after": None} | size | counts)
    return {name: {"replicas": 1} for name in framework.companions} | kept


def _role_changes(role: Mapping[str, Any], command: list[str] | None, options: RunOptions) -> dict[str, Any]:
    changes = {key: value for key, value in options.role_keys().items() if value}
    if limited := {
        key: amount for key, amount in changes.get("resources", {}).items() if key in role.get("limits", ())
    }:
        changes["limits"] = limited
    if options.gpu == "0":
        changes.setdefault("gpu_model", None)
    return changes | ({"command": None, "args": None} if command else {})
