"""Makes the document of a rerun from that of a finished job, and the changes that its owner asks for."""

from collections.abc import Mapping
from typing import Any

from django.utils import timezone

from accounts.encryption import unseal
from control.pool.pool_state import PoolState
from jobs.lifecycle.reruns import latest_reruns
from jobs.models import Caller, Job
from jobs.states import State
from muster.specs.errors import Conflict
from muster.specs.job import JobSpec
from muster.specs.merge_patch import patched
from muster.specs.queue_inheritance import inherited
from muster.specs.uploads import UPLOADED_FROM


def rerun_document(job: Job, changes: Mapping[str, Any], pool_state: PoolState) -> dict[str, Any]:
    document: dict[str, Any] = dict(job.document)
    if job.spec.not_before and job.spec.not_before <= timezone.now():
        del document["not_before"]
    if job.spec.after:
        document["after"] = _after_reruns(job)
    # The stored document names its cluster even if nobody chose one, and another queue may have another.
    if "queue" in changes and job.cluster.name == _cluster_of_its_queue(job, pool_state):
        del document["cluster"]
    if changes.get("nodes") and not _are_nodes_of_its_cluster(changes["nodes"], job, pool_state):
        document.pop("cluster", None)
    caller = Caller.objects.filter(job=job).first()
    if caller and "in_place" not in changes:
        document["in_place"] = _kept_variables(job)
    document = dict(patched(document, changes))
    if caller and isinstance(in_place := document.get("in_place"), dict) and "upload" not in changes:
        # The variables may now come from another folder than the job's.
        folder = {UPLOADED_FROM: caller.uploaded_from or None, "PWD": document.get("workdir")}
        document["in_place"] = patched(in_place, {"env": folder})
    return document


def _after_reruns(job: Job) -> list[int | str]:
    """An earlier job that did not succeed may have been rerun, and that rerun is the one to wait for."""
    after = job.spec.after or []
    unsuccessful = Job.objects.filter(pk__in=after, state__in=(State.FAILED, State.CANCELLED))
    latest = latest_reruns(list(unsuccessful.values_list("pk", flat=True)), fresh_too=True)
    return [latest.get(key, key) if isinstance(key, int) else key for key in after]


def _cluster_of_its_queue(job: Job, pool_state: PoolState) -> str | None:
    settings, path = pool_state.tree.settings, job.queue.path
    named = inherited(settings, path, "cluster") if path in settings else None
    return named or next(iter(pool_state.clusters), None)


def _are_nodes_of_its_cluster(typed: object, job: Job, pool_state: PoolState) -> bool:
    nodes = JobSpec.parse(job.document | {"nodes": typed}).nodes or ()
    return all(node in pool_state.nodes.get(job.cluster.name, ()) for node in nodes)


def _kept_variables(job: Job) -> dict[str, Any]:
    """Only a sweep keeps its caller's variables, and only for its failures. Without them it would differ."""
    if job.sweep and job.sweep.sealed_in_place and (kept := unseal(job.owner_id, job.sweep.sealed_in_place)):
        return {**kept, "machine": job.cluster.machine}
    raise Conflict.at(
        "in_place",
        f"Job {job.pk} ran with its caller's variables, which are no longer stored. "
        f"Start it again on the machine that it ran on, with `muster rerun {job.pk}`.",
    )
