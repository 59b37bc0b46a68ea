"""Sets up the database when the server starts: the first admin, the default queue and the clusters."""

from contextlib import suppress
from typing import Any

from django.db import transaction
from django.db.models import F
from django.utils import timezone

from accounts.models import FIRST_ADMIN, Kind, User
from clusters.models import Cluster, ClusterHistory, ClusterState, Node
from control.backends.submitters import close_submitters, common_settings, ensure_installation_id
from control.models import Lease, Note
from control.pool.nodes import replan
from control.queues.tree_edits import replace_tree
from jobs.lifecycle.cancel import how_to_end_workloads
from jobs.models import Attempt, Job
from jobs.states import UNFINISHED
from muster.specs.clusters import ClustersDocument, ClusterSpec
from muster.specs.errors import Conflict, Malformed, Refusal, join_field
from muster.submitters.registry import BrokenPlugin, load_submitter
from queues.models import Revision
from queues.tree import QueueTree

_UNKNOWN_STATE = {"state": ClusterState.UNKNOWN, "fault": ""}


@transaction.atomic
def ensure_admin_and_queue(*, admins_only: bool = False) -> User:
    """Create `root.default` and a site admin if this is the first start. Returns the first admin."""
    if not Revision.current():
        access: dict[str, Any] = {"submitters": []} if admins_only else {}
        replace_tree({"queues": [{"name": "default"} | access]}, actor=None)
    return first_admin()


def first_admin() -> User:
    """The oldest active local site admin. One is created if there is none."""
    admin = User.objects.filter(is_superuser=True, is_active=True, kind=Kind.LOCAL).order_by("pk").first()
    return admin or User.objects.create_superuser(FIRST_ADMIN)


def expire_old_locks() -> None:
    """Expire the leases and the locks on attempts that an earlier process left, without waiting for them.

    Call it only when no other server process can be running.
    """
    now = timezone.now()
    with transaction.atomic():
        Lease.objects.update(expires_at=now)
        Cluster.objects.update(**_UNKNOWN_STATE, revision=F("revision") + 1)
        Attempt.objects.filter(cleaned=False, due_at__gt=now).update(due_at=now)


@transaction.atomic
def configure_clusters(data: Any) -> None:
    """Make the stored clusters match a clusters document.

    An unchanged cluster is not written, since other processes may be working on it.
    """
    listed = checked_clusters(data)
    ensure_installation_id()
    present = {cluster.name: cluster for cluster in Cluster.objects.filter(active=True)}
    for cluster in Cluster.objects.all():
        fields = listed.get(cluster.name)
        if fields and fields["submitter"] != cluster.submitter:
            _check_unused(cluster, f"is now listed with the submitter {fields['submitter']}")
            _forget_back_end(cluster, simulated=fields.get("simulated", False))
        elif cluster.active and not fields:
            _check_unused(cluster, "is no longer listed")
            Node.objects.filter(cluster=cluster).update(present=False)
            _change(cluster.name, active=False, **_UNKNOWN_STATE)
    for name, fields in listed.items():
        if name not in present or present[name].settings != fields["settings"]:
            _change(name, active=True, **fields, **_UNKNOWN_STATE)
        elif any(getattr(present[name], key) != value for key, value in fields.items()):
            _change(name, **fields)
    close_submitters()


def _forget_back_end(cluster: Cluster, *, simulated: bool) -> None:
    """Drop what only the earlier submitter could use. The cluster keeps its jobs, queues and bookings."""
    Node.objects.filter(cluster=cluster).update(present=False)
    Note.objects.filter(cluster=cluster).delete()
    # Simulated figures must not pass for real ones.
    if cluster.simulated != simulated:
        ClusterHistory.objects.filter(cluster=cluster).delete()


def _change(name: str, **fields: Any) -> None:
    replan(Cluster.objects.update_or_create(name=name, defaults=fields)[0])


def checked_clusters(data: Any) -> dict[str, dict[str, Any]]:
    listed: dict[str, dict[str, Any]] = {}
    for position, entry in enumerate(ClustersDocument.parse(data).clusters):
        try:
            if (spec := _checked(entry)).name in listed:
                raise Malformed.at("name", f"There are two clusters named {spec.name}. Rename one.")
        except Refusal as refusal:
            raise refusal.under(join_field("clusters", position)) from None
        listed[spec.name] = {"submitter": spec.submitter, "settings": entry, "position": position}
        with suppress(BrokenPlugin):
            listed[spec.name]["simulated"] = load_submitter(spec.submitter).simulated
    return listed


def _checked(entry: dict[str, Any]) -> ClusterSpec:
    common = common_settings(entry)
    # A plugin that fails to load breaks its own cluster, which its observer reports, and nothing else.
    with suppress(BrokenPlugin):
        load_submitter(common.submitter).settings_model.parse(entry)
    return common


def _check_unused(cluster: Cluster, change: str) -> None:
    """Even a waiting job counts, since its submitter settled its sizes and details."""
    opening = f"The {cluster.submitter} cluster '{cluster.name}' {change}, but"
    unfinished = Job.objects.filter(cluster=cluster, state__in=UNFINISHED)
    if job := unfinished.order_by("pk").first():
        raise Conflict.at(
            "",
            f"{opening} has unfinished jobs, such as {job}. "
            f"List it again as it was, and let them end or cancel them.{how_to_end_workloads(unfinished)}",
        )
    uncopied = Attempt.objects.filter(cleaned=False, job__cluster=cluster, tasks__log__done=False)
    if cluster.active and (attempt := uncopied.first()):
        raise Conflict.at(
            "",
            f"{opening} still has a part of the log of {attempt.job}. "
            "List it again as it was, until Muster has copied the log.",
        )


def queues_with_missing_clusters() -> list[tuple[str, str]]:
    active = set(Cluster.objects.filter(active=True).values_list("name", flat=True))
    named = ((path, queue.cluster) for path, queue in QueueTree.load().settings.items())
    return [(path, cluster) for path, cluster in named if cluster and cluster not in active]
