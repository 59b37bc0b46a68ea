"""Builds a job's class from its spec and from the task sizes that its submitter's `tailor` returned."""

import hashlib
import json
from collections.abc import Iterable
from typing import Any

from django.db import transaction
from django.db.models import Exists, OuterRef, TextField

from accounts.models import User
from clusters.models import Cluster
from jobs.models import Job, JobClass
from muster.specs.job import DEFAULT_RESIZE_AFTER, JobSpec, Preemption, RoleSpec
from muster.specs.node_rules import NodeRules
from muster.specs.queue_inheritance import inherited
from muster.specs.queue_paths import lineage
from muster.submitters.protocol import Origin, Tailoring
from queues.models import Queue
from queues.tree import QueueTree
from store import Params, Select, create

MOST_FORGOTTEN = 500

_by_digest = Select(JobClass.objects.filter(digest__in=Params("digests", TextField())))


def origin_of(tree: QueueTree, path: str, owner: User) -> Origin:
    """What a submitter is told about a job's owner and queue."""
    layers = (tree.settings[above].pod_defaults for above in reversed(lineage(path)))
    return Origin(
        owner=owner.username,
        account=owner.unix,
        queue=path,
        namespace=inherited(tree.settings, path, "namespace"),
        pod_defaults=list(filter(None, layers)),
        pod_allow=frozenset(inherited(tree.settings, path, "pod_allow") or ()),
        yarn_queue=inherited(tree.settings, path, "yarn_queue"),
    )


def class_for(
    spec: JobSpec, tailoring: Tailoring, *, owner: User, queue: Queue, cluster: Cluster, admin_priority: bool
) -> JobClass:
    """Build an unsaved job class. Equal classes have the same digest."""
    roles = [
        {"name": name, "replicas": role.replicas, "size": dict(tailoring.sizes[name])}
        | ({"gpu_models": role.gpu_model} if role.gpu_model else {})
        | (_elastic_keys(role) if role.is_elastic else {})
        | ({"rules": tailoring.rules[name]} if name in tailoring.rules else {})
        for name, role in spec.roles.items()
    ]
    helpers = (name for name in tailoring.sizes if name not in spec.roles)
    roles += ({"name": name, "replicas": 1, "size": dict(tailoring.sizes[name])} for name in helpers)
    if spec.nodes:
        # Helpers too: a back end that picks nodes may put one there, and the tasks have to fit beside it.
        roles = [role | {"nodes": sorted(spec.nodes)} for role in roles]
    shape: dict[str, Any] = {
        "priority": spec.priority,
        "roles": roles,
        "preemption": spec.preemption,
        "within": spec.within or "",
    }
    if admin_priority and spec.priority:
        shape["admin_priority"] = True
    identity = json.dumps([owner.pk, queue.pk, cluster.pk, shape], sort_keys=True)
    digest = hashlib.sha256(identity.encode()).hexdigest()
    return JobClass(digest=digest, owner=owner, queue=queue, cluster=cluster, **shape)


def _elastic_keys(role: RoleSpec) -> dict[str, Any]:
    resize_after = DEFAULT_RESIZE_AFTER if role.resize_after is None else role.resize_after
    return {"max_replicas": role.max_replicas, "resize_after": resize_after}


def save_classes(classes: Iterable[JobClass]) -> dict[str, JobClass]:
    """Store the classes that are new, and return all by digest. Call it in a transaction."""
    distinct = {job_class.digest: job_class for job_class in classes}
    stored = {job_class.digest: job_class for job_class in _by_digest(digests=distinct)}
    create([job_class for digest, job_class in distinct.items() if digest not in stored])
    return distinct | stored


def forget_unused_classes() -> None:
    """Remove the classes that edited or resized jobs have left. A finished job keeps its class."""
    unused = JobClass.objects.filter(blockers__isnull=True).exclude(
        Exists(Job.objects.filter(job_class=OuterRef("pk")))
    )
    if ids := list(unused.values_list("pk", flat=True)[:MOST_FORGOTTEN]):
        with transaction.atomic():
            unused.filter(pk__in=ids).delete()


def tailoring_of(job: Job) -> Tailoring:
    """Rebuild what `tailor` returned for a stored job."""
    roles = job.job_class.roles
    return Tailoring(
        sizes={role["name"]: role["size"] for role in roles},
        rules={role["name"]: NodeRules.from_data(role["rules"]) for role in roles if "rules" in role},
        details=job.details,
    )


def update_class(
    job: Job, tailoring: Tailoring, *, admin_priority: bool, preemption: Preemption | None = None
) -> None:
    """Give a locked job the class that fits its current spec and queue. The caller saves the job."""
    wanted = class_for(
        job.spec.model_copy(update={"preemption": preemption}) if preemption else job.spec,
        tailoring,
        owner=job.owner,
        queue=job.queue,
        cluster=job.cluster,
        admin_priority=admin_priority,
    )
    job.job_class, job.details = save_classes([wanted])[wanted.digest], tailoring.details
