"""Checks that a cluster and a queue can take a job, and that a request is valid as a whole."""

from collections.abc import Sequence
from dataclasses import replace

from django.conf import settings

from accounts.models import User
from clusters.models import Cluster
from control.admission.dependencies import link_documents
from control.admission.resolved_document import ResolvedDocument
from control.backends.submitters import submitter_for
from muster.specs.document_limits import check_sweeps
from muster.specs.durations import format_duration
from muster.specs.errors import (
    CannotRun,
    Forbidden,
    Problem,
)
from muster.specs.frameworks.launchers import gpu_overrides
from muster.specs.importers import Imported
from muster.specs.job import JobSpec
from muster.specs.quantities import WHOLE, is_device
from muster.specs.queue_inheritance import inherited
from muster.submitters.protocol import Submitter
from muster.submitters.registry import BrokenPlugin
from queues.tree import QueueTree


def check_request(
    sources: Sequence[Imported], resolved: Sequence[ResolvedDocument]
) -> list[ResolvedDocument]:
    """Check the size of the sweeps and the dependencies. Returns the documents with `after` filled in."""
    check_sweeps((document.spec for document in resolved), settings.MUSTER_LIMITS)
    specs = [(document.spec, document.job_count) for document in resolved]
    prerequisites = link_documents(sources, specs, resolved[0].job_class.owner)
    return [replace(document, after=after) for document, after in zip(resolved, prerequisites, strict=True)]


def open_submitter(cluster: Cluster, user: User) -> Submitter:
    """The cluster's submitter, if it works and the user may use it."""
    try:
        submitter = submitter_for(cluster)
    except BrokenPlugin:
        message = f"The cluster {cluster.name} is broken: its submitter failed to load. Tell an admin."
        raise CannotRun.at("cluster", message) from None
    if not user.is_superuser and (why := submitter.admins_only()):
        message = f"The cluster {cluster.name} takes jobs only from site admins, because {why}."
        raise Forbidden.at("cluster", message)
    return submitter


def check_submitter_supports(spec: JobSpec, cluster: Cluster, submitter: Submitter) -> None:
    if spec.in_place and spec.in_place.machine != submitter.machine():
        raise CannotRun.at(
            "in_place",
            f"The cluster {cluster.name} does not run tasks on the machine that this came from, so the "
            "job cannot run in place. Run the command on the server's machine, or upload its folder.",
        )
    if spec.slurm and not submitter.slurm_nodes:
        message = f"The cluster {cluster.name} cannot run Slurm scripts. A local or slurm one can."
        raise CannotRun.at("slurm", message)
    if spec.slurm and spec.task_count > submitter.slurm_nodes:
        raise CannotRun.at(
            "roles.worker.replicas",
            f"The script asks for {spec.task_count:,} nodes, but the cluster {cluster.name} runs a Slurm "
            f"script on {submitter.slurm_nodes}. For several, write a job with a framework such as pytorch.",
        )
    if spec.upload and not submitter.takes_uploads:
        raise CannotRun.at("upload", f"The cluster {cluster.name} cannot give its tasks an uploaded folder.")
    if spec.has_own_stop_signal and not submitter.sends_stop_signal:
        raise CannotRun.at("stop_signal", f"The cluster {cluster.name} cannot send {spec.stop_signal}.")
    if spec.setup and not submitter.runs_setup:
        raise CannotRun.at("setup", f"The cluster {cluster.name} runs no setup. Put it in the command.")
    if spec.setup and any(map(spec.runs_entry_point, spec.roles)):
        raise CannotRun.at("setup", "It cannot come before an image's own program. Give a command.")
    if (problems := list(dict.fromkeys(gpu_overrides(spec)))) and not submitter.isolates_devices(spec):
        raise CannotRun(*problems)
    for name, role in spec.roles.items():
        if role.ports and not submitter.opens_ports:
            raise CannotRun.at(f"roles.{name}.ports", f"The cluster {cluster.name} gives out no ports.")
        if spec.runs_entry_point(name) and not submitter.runs_images:
            message = f"The cluster {cluster.name} runs no images, so it cannot use the image's own program."
            raise CannotRun.at(f"roles.{name}.command", f"{message} Give a command.")
        for kind, amount in role.resources.items():
            if is_device(kind) and amount % WHOLE and not submitter.shares_devices:
                message = (
                    f"The cluster {cluster.name} cannot share a device among tasks. Ask for a whole one."
                )
                raise CannotRun.at(f"roles.{name}.resources.{kind}", message)


def time_limit_problems(tree: QueueTree, path: str, time_limit: float | None) -> list[Problem]:
    longest = inherited(tree.settings, path, "max_time_limit")
    if not longest or (time_limit and time_limit <= longest):
        return []
    asked = f"a time limit of {format_duration(time_limit)}" if time_limit else "no time limit"
    return [
        Problem("time_limit", f"The job has {asked}, but {path} allows at most {format_duration(longest)}.")
    ]
