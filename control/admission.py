"""Whether one job document can be accepted, and as what. Nothing here writes."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from django.conf import settings

from accounts.models import User
from clusters.models import Cluster
from control.backends import submitter_for
from control.snapshot import World, request_of
from jobs.models import JobClass
from muster.scheduler import never_fits
from muster.specs import frameworks
from muster.specs.durations import format_duration
from muster.specs.errors import CannotRun, Forbidden, Malformed, NotFound, TooLarge, quoted, suggest
from muster.specs.job import JobSpec
from muster.specs.limits import how_to_raise
from muster.submitters.protocol import Submitter
from muster.submitters.registry import BrokenPlugin
from queues.models import Queue
from queues.tree import default_among


@dataclass(frozen=True)
class Admitted:
    spec: JobSpec
    job_class: JobClass
    """Not saved yet."""
    notes: Sequence[str]
    private_env: dict[str, str] | None


class Admission:
    """Checks one user's documents against one reading of the queues and clusters."""

    def __init__(self, owner: User) -> None:
        self.world = World.load()
        self._owner = owner
        self._idle = self.world.when_idle()
        self._known_to_fit: set[str] = set()

    def admit(self, data: Any) -> Admitted:
        spec, notes = frameworks.prepare(_parse(data))
        queue = self._queue(spec)
        cluster = self._cluster(spec, queue)
        submitter = self._submitter(cluster)
        notes += submitter.check(spec)
        if spec.in_place and spec.in_place.machine != submitter.machine():
            raise CannotRun.at(
                "in_place",
                f"The cluster {cluster.name} does not run tasks on the machine that this came from, so the "
                "job cannot run in place. Run the command on the server's machine, or apply a job file.",
            )
        job_class = self._job_class(spec, queue, cluster, submitter)
        if job_class.digest not in self._known_to_fit:
            if problems := never_fits(self._idle, request_of(job_class)):
                raise CannotRun(*problems)
            self._known_to_fit.add(job_class.digest)
        stored = spec.model_copy(update={"queue": queue.path, "cluster": cluster.name, "in_place": None})
        return Admitted(stored, job_class, notes, spec.in_place.env if spec.in_place else None)

    @cached_property
    def _default_queue(self) -> str:
        if not (mine := self.world.tree.open_to(self._owner)):
            raise Forbidden.at("queue", f"No queue takes jobs from {self._owner.username}. Ask an admin.")
        if not (path := default_among(mine)):
            raise CannotRun.at("queue", f"Say which queue to use. {suggest('', mine)}")
        return path

    def _queue(self, spec: JobSpec) -> Queue:
        tree, owner = self.world.tree, self._owner
        try:
            queue = tree.find(spec.queue or self._default_queue)
        except NotFound as missing:
            raise CannotRun.at("queue", str(missing)) from None
        if not tree.is_leaf(queue.path):
            below = [path for path in tree.queues if path.startswith(f"{queue.path}.") and tree.is_leaf(path)]
            message = f"{queue.path} only holds other queues, and takes no jobs. {suggest('', below)}"
            raise CannotRun.at("queue", message)
        if not tree.may_submit(owner, queue.path):
            raise Forbidden.at("queue", f"{owner.username} is not among the submitters of {queue.path}.")
        return queue

    def _cluster(self, spec: JobSpec, queue: Queue) -> Cluster:
        clusters = self.world.clusters
        name = spec.cluster or self.world.tree.default_cluster(queue.path) or next(iter(clusters))
        if name not in clusters:
            raise CannotRun.at("cluster", f"There is no cluster {quoted(name)}. {suggest(name, clusters)}")
        return clusters[name]

    def _submitter(self, cluster: Cluster) -> Submitter:
        try:
            submitter = submitter_for(cluster)
        except BrokenPlugin:
            message = f"The cluster {cluster.name} is broken: its submitter failed to load. Tell an admin."
            raise CannotRun.at("cluster", message) from None
        if not self._owner.is_superuser and (why := submitter.admins_only()):
            message = f"The cluster {cluster.name} takes jobs only from site admins, because {why}."
            raise Forbidden.at("cluster", message)
        return submitter

    def _job_class(self, spec: JobSpec, queue: Queue, cluster: Cluster, submitter: Submitter) -> JobClass:
        roles = [
            {"name": name, "replicas": role.replicas, "size": role.task_size(submitter.settings.per_gpu)}
            for name, role in spec.roles.items()
        ]
        identity = json.dumps([self._owner.pk, queue.pk, cluster.pk, spec.priority, roles], sort_keys=True)
        return JobClass(
            digest=hashlib.sha256(identity.encode()).hexdigest(),
            owner=self._owner,
            queue=queue,
            cluster=cluster,
            priority=spec.priority,
            roles=roles,
        )


def _parse(data: Any) -> JobSpec:
    if isinstance(data, dict) and "roles" not in data:
        if "queues" in data:
            raise Malformed.at("queues", "This is a queues document, not a job. Send it with `muster apply`.")
        if "apiVersion" in data:
            raise Malformed.at(
                "apiVersion", "Kubernetes manifests are not supported yet. Write a Muster job."
            )
    spec = JobSpec.parse(data)
    if spec.task_count > (most := settings.MUSTER_LIMITS.tasks_per_job):
        message = f"The job has {spec.task_count:,} tasks, and the most is {most:,}."
        raise TooLarge.at("roles", f"{message} {how_to_raise('tasks_per_job')}")
    # A job holds its resources through its grace, even after an admin has cancelled it.
    if spec.grace > (longest := settings.MUSTER_LIMITS.grace_seconds):
        raise CannotRun.at(
            "grace", f"The most is {format_duration(longest)}. {how_to_raise('grace_seconds')}"
        )
    return spec
