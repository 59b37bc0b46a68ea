"""What a Slurm cluster checks and works out when it accepts a job."""

import os
import socket
from collections.abc import Mapping, Sequence
from contextlib import suppress
from math import inf
from pathlib import Path

from muster.specs import pod_templates_without_kubernetes
from muster.specs.durations import format_duration
from muster.specs.errors import CannotRun
from muster.specs.job import JobSpec
from muster.specs.node_rules import NodeRules
from muster.submitters.local import admission
from muster.submitters.local.containers.folders import is_on_the_machine
from muster.submitters.local.run_as.accounts import OwnerAccount
from muster.submitters.local.task_requests import MOUNTS_WORKDIR_KEY
from muster.submitters.protocol import Tailoring, Unreachable
from muster.submitters.slurm.controller import Controller, SlurmNode
from muster.submitters.slurm.settings import SlurmSettings
from muster.submitters.slurm.sizes import task_sizes


def tailor(
    spec: JobSpec,
    account: OwnerAccount,
    settings: SlurmSettings,
    controller: Controller,
    notes: Sequence[str],
) -> Tailoring:
    nodes: Mapping[str, SlurmNode] = {}
    max_time = None
    with suppress(Unreachable):
        # A controller that is silent must not hold up the submit. The observer keeps this answer fresh.
        nodes = controller.nodes(max_age=inf)
        max_time = controller.max_time()
    if max_time and (spec.time_limit or 0) > max_time:
        longest = format_duration(max_time)
        raise CannotRun.at("time_limit", f"On {settings.name}, Slurm allows at most {longest}.")
    if spec.in_place and spec.in_place.account:
        why = "runs tasks on other machines, so none can be handed your terminal"
        raise CannotRun.at("in_place.account", f"The cluster {settings.name} {why}.")
    if spec.in_place and spec.workdir and not _stays_on_this_machine(spec):
        _check_is_shared(account.expand(spec.workdir), settings)
    sizes, of_sizes = task_sizes(spec, settings, nodes)
    details = pod_templates_without_kubernetes.check_templates(
        spec, settings.per_gpu, settings.name, on_one_machine=spec.largest().task_count == 1
    )
    details |= admission.limit_details(spec, settings.per_gpu)
    if admission.has_image(spec) and spec.workdir:
        details[MOUNTS_WORKDIR_KEY] = bool(spec.in_place) or is_on_the_machine(spec.workdir)
    if spec.slurm and any(role.restarts_from(0) is not None for role in spec.roles.values()):
        raise CannotRun.at("roles.worker.restart", "A script cannot restart in its Slurm job. Use retries.")
    # A script has one task for each of its nodes.
    rules = {name: NodeRules(apart=True) for name in spec.roles if spec.slurm and spec.task_count > 1}
    return Tailoring(sizes=sizes, rules=rules, details=details, notes=[*notes, *of_sizes])


def _stays_on_this_machine(spec: JobSpec) -> bool:
    return list(spec.nodes or ()) == [socket.gethostname().partition(".")[0]]


def _check_is_shared(folder: Path, settings: SlurmSettings) -> None:
    """A node may have a folder of the same name, with other files in it."""
    shared = [*settings.shared_folders, *map(os.path.realpath, settings.shared_folders)]
    if not any(Path(os.path.normpath(folder)).is_relative_to(parent) for parent in shared):
        advice = "Work in a folder that they share, such as your home, or send a copy with --upload."
        raise CannotRun.at("workdir", f"The nodes do not share {folder}. {advice}")
