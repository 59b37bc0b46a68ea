"""Replacing the tree. Every edit goes through here, so each is checked and logged the same way."""

from collections.abc import Sequence
from typing import Any

from accounts.models import User
from muster.specs import replies
from muster.specs.errors import Forbidden
from muster.specs.queues import QueuesDocument, QueueSettings
from queues.models import Queue, QueueChange, Revision
from queues.tree import QueueTree

Declared = dict[str, dict[str, Any]]


def declared_in(document: QueuesDocument) -> Declared:
    return {
        path: queue.settings.model_dump(mode="json", exclude_defaults=True)
        for path, _, queue in document.walk()
    }


def changes_between(tree: QueueTree, wanted: Declared) -> list[QueueChange]:
    present = {path: queue.declared for path, queue in tree.queues.items()}
    return [
        QueueChange(path=path, before=present.get(path), after=wanted.get(path))
        for path in wanted | present
        if present.get(path) != wanted.get(path)
    ]


def check_allowed(tree: QueueTree, changes: Sequence[QueueChange], actor: User) -> None:
    """A queue's admins divide it as they like, and may narrow it, but cannot widen it."""
    if actor.is_superuser:
        return
    if not any(tree.is_admin(actor, path) for path in tree.queues):
        raise Forbidden.at("", "Only a site admin, or an admin of a queue, may change queues.")
    for change in changes:
        if tree.is_admin(actor, change.path.rpartition(".")[0]):
            continue
        if change.before is None or change.after is None or not tree.is_admin(actor, change.path):
            raise Forbidden.at("", f"{change.path} would be {change.action}, and is not yours to change.")
        if key := _widened(QueueSettings.parse(change.before), QueueSettings.parse(change.after)):
            raise Forbidden.at(
                key,
                f"As an admin of {change.path} you may lower its limits, choose its submitters and "
                "divide it. For this change, ask an admin above it.",
            )


def _widened(before: QueueSettings, after: QueueSettings) -> str | None:
    for key, was, now in (("max", before.max, after.max), ("user_max", before.user_max, after.user_max)):
        if any(resource not in now or now[resource] > limit for resource, limit in was.items()):
            return key
    if before.max_jobs is not None and (after.max_jobs is None or after.max_jobs > before.max_jobs):
        return "max_jobs"
    others = QueueSettings.model_fields.keys() - {"max", "user_max", "max_jobs", "submitters"}
    return next((key for key in sorted(others) if getattr(before, key) != getattr(after, key)), None)


def save_tree(tree: QueueTree, wanted: Declared, changes: Sequence[QueueChange], actor: User | None) -> None:
    """Call it in the transaction that loaded `tree`."""
    if not changes and list(wanted) == list(tree.queues):
        return
    revision = Revision.objects.create(number=tree.revision + 1, actor=actor)
    for change in changes:
        change.revision = revision
    QueueChange.objects.bulk_create(changes)
    Queue.objects.update(removed=True)
    Queue.objects.bulk_create(
        [Queue(path=path, position=place, declared=wanted[path]) for place, path in enumerate(wanted)],
        update_conflicts=True,
        unique_fields=["path"],
        update_fields=["position", "declared", "removed"],
    )


def describe_change(change: QueueChange) -> replies.QueueChange:
    revision = change.revision
    return replies.QueueChange(
        revision=revision.number,
        at=revision.at,
        actor=revision.actor.username if revision.actor else None,
        path=change.path,
        action=change.action,
        before=change.before,
        after=change.after,
    )
