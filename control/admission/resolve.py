"""Works out each document's queue, cluster, defaults and job class. It writes nothing."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from django.conf import settings

from accounts.encryption import seal
from accounts.models import User
from accounts.secrets import no_such_secret
from clusters.models import Cluster
from control.admission.cluster_choice import choose_cluster
from control.admission.grace_limits import with_capped_grace
from control.admission.job_checks import check_submitter_supports, open_submitter, time_limit_problems
from control.admission.job_classes import class_for, origin_of
from control.admission.parse import check_job_count, parse_spec
from control.admission.resolved_document import ResolvedDocument
from control.pool.job_rows import request_of
from control.pool.pool_state import PoolState
from jobs.lifecycle.reruns import latest_reruns
from jobs.uploads.serve import find_upload
from muster.specs import frameworks
from muster.specs.durations import format_duration
from muster.specs.errors import (
    CannotRun,
    Forbidden,
    NotFound,
    Problem,
    suggest,
)
from muster.specs.importers import Imported
from muster.specs.job import DEFAULT_FINISH_TIMEOUT, InPlace, JobSpec
from muster.specs.queue_inheritance import default_time_limit
from muster.specs.queue_paths import full_path
from muster.specs.uploads import UPLOADED_FROM
from muster.submitters.protocol import Arrival
from queues.models import Queue
from queues.tree import QueueTree, default_among


def resolve_documents(
    sources: Sequence[Imported],
    owner: User,
    pool_state: PoolState,
    *,
    arrival: tuple[Cluster, Arrival] | None = None,
    must_fit: bool = True,
) -> list[ResolvedDocument]:
    """Resolve each document in order, and refuse the first that cannot run.

    Without `must_fit`, a job that could never start is returned with its `misfits`.
    """
    resolver, resolved, job_count = _Resolver(owner, pool_state, arrival), [], 0
    for source in sources:
        with source.errors_at_source_paths():
            document = resolver.resolve(source.document, must_fit)
        # An arrival runs as it was written, so it gets no notes on what the import left out.
        import_notes = [] if arrival else source.notes
        notes = [*import_notes, *dict.fromkeys(map(source.reworded, document.notes))]
        resolved.append(replace(document, notes=notes))
        # Count after each document, since a sweep's range of a few bytes is thousands of jobs.
        job_count += document.job_count
        check_job_count(job_count, "This makes")
    return resolved


class _Resolver:
    """Resolves the documents of one request, and caches what they have in common."""

    def __init__(self, owner: User, pool_state: PoolState, arrival: tuple[Cluster, Arrival] | None) -> None:
        self._owner, self._pool_state = owner, pool_state
        self._arrival = arrival[1].id if arrival else ""
        self._set_by_arrival = {"cluster": arrival[0].name, "queue": arrival[1].queue} if arrival else {}
        self._misfits: dict[str, list[Problem]] = {}

    def resolve(self, data: Any, must_fit: bool) -> ResolvedDocument:
        spec, notes = frameworks.prepare(parse_spec(data).model_copy(update=self._set_by_arrival))

        # Choose the queue and the cluster, and check that they can take the job.
        queue, tree = self._queue(spec), self._pool_state.tree
        cluster = self._pool_state.clusters[choose_cluster(spec, queue.path, self._pool_state)]
        submitter = open_submitter(cluster, self._owner)
        notes += submitter.check(spec.largest())
        check_submitter_supports(spec.largest(), cluster, submitter)
        for name in spec.secrets or ():
            if name not in self._secrets:
                raise CannotRun.at("secrets", no_such_secret(name, self._secrets))
        if spec.gang.on_timeout == "fail" and not spec.gang.timeout:
            notes.append("gang.on_timeout has no effect, because there is no gang.timeout.")
        if spec.wait_for and spec.finish_timeout != DEFAULT_FINISH_TIMEOUT:
            notes.append("finish_timeout has no effect, because wait_for says which tasks to wait for.")

        # Apply the queue's default time limit and its cap on grace.
        if not spec.time_limit and (limit := default_time_limit(tree.settings, queue.path)):
            spec = spec.model_copy(update={"time_limit": limit})
            notes.append(f"It has no time limit, so it gets {format_duration(limit)} from {queue.path}.")
        if spec.on_time_limit == "requeue" and not spec.time_limit:
            notes.append("on_time_limit has no effect, because the job has no time limit.")
        spec, grace_notes = with_capped_grace(spec, tree.settings, queue.path)
        notes += grace_notes

        # Have the submitter size the tasks, and check that they would fit an empty pool.
        tailoring = submitter.tailor(
            spec, replace(origin_of(tree, queue.path, self._owner), arrival=self._arrival)
        )
        notes += tailoring.notes
        by_admin = bool(spec.priority) and tree.is_admin(self._owner, queue.path)
        job_class = class_for(
            spec, tailoring, owner=self._owner, queue=queue, cluster=cluster, admin_priority=by_admin
        )
        if job_class.digest not in self._misfits:
            self._misfits[job_class.digest] = self._pool_state.misfits(request_of(job_class))
        misfits = self._misfits[job_class.digest] + time_limit_problems(tree, queue.path, spec.time_limit)
        if misfits and must_fit:
            raise CannotRun(*misfits)

        spec, after_notes = self._after_reruns(spec)
        notes += after_notes
        stored = spec.model_copy(update={"queue": queue.path, "cluster": cluster.name, "in_place": None})
        sealed = _sealed(spec.in_place, self._owner) if spec.in_place else ""
        upload = find_upload(self._owner, spec.upload) if spec.upload else None
        folder = spec.in_place.env.get(UPLOADED_FROM, "") if spec.in_place else ""
        return ResolvedDocument(
            stored, job_class, tailoring.details, notes, submitter.simulated, sealed, misfits, upload, folder
        )

    def _after_reruns(self, spec: JobSpec) -> tuple[JobSpec, list[str]]:
        """A job must not read inputs that a rerun is still writing, so it waits for that rerun."""
        ids = [earlier for earlier in spec.after or () if isinstance(earlier, int)]
        if not 0 < len(ids) <= settings.MUSTER_LIMITS.dependencies_per_request:
            return spec, []
        latest = latest_reruns(ids, fresh_too=False)
        after = [latest.get(key, key) if isinstance(key, int) else key for key in spec.after or ()]
        notes = [
            f"It runs after job {new}, which has the outputs of job {old}." for old, new in latest.items()
        ]
        return spec.model_copy(update={"after": after}), notes

    def _queue(self, spec: JobSpec) -> Queue:
        tree, owner = self._pool_state.tree, self._owner
        queue = find_leaf(tree, spec.queue or self._default_queue)
        if not tree.may_submit(owner, queue.path):
            raise Forbidden.at("queue", f"{owner.username} is not among the submitters of {queue.path}.")
        return queue

    @cached_property
    def _default_queue(self) -> str:
        if not (open_queues := self._pool_state.tree.open_to(self._owner)):
            raise Forbidden.at("queue", f"No queue takes jobs from {self._owner.username}. Ask an admin.")
        if not (path := default_among(open_queues)):
            raise CannotRun.at("queue", f"Say which queue to use. {suggest('', open_queues)}")
        return path

    @cached_property
    def _secrets(self) -> set[str]:
        return set(self._owner.secrets.values_list("name", flat=True))


def _sealed(in_place: InPlace, owner: User) -> str:
    return seal(owner.pk, in_place.model_dump(mode="json", include={"env", "process"}))


def find_leaf(tree: QueueTree, typed: str) -> Queue:
    # No two queues differ only in case, and YuniKorn's labels may be in any.
    alike = (path for path in tree.queues if path.lower() == full_path(typed.lower()))
    try:
        queue = tree.find(typed if full_path(typed) in tree.queues else next(alike, typed))
    except NotFound as missing:
        raise CannotRun.at("queue", str(missing)) from None
    if not tree.is_leaf(queue.path):
        below = [path for path in tree.queues if path.startswith(f"{queue.path}.") and tree.is_leaf(path)]
        message = f"{queue.path} only holds other queues, and takes no jobs. {suggest('', below)}"
        raise CannotRun.at("queue", message)
    return queue
