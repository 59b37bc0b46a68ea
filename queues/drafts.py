"""The tree as it would be after one thing that a person does. Nothing here checks or saves it."""

from typing import Any

from muster.specs.errors import Conflict, NotFound
from muster.specs.queue_paths import ROOT, lineage, parent_of
from queues.models import QueueChange
from queues.tree import Declared, QueueTree


def without_queue(tree: QueueTree, path: str) -> Declared:
    return {one: settings for one, settings in tree.declared.items() if path not in lineage(one)}


def before_revision(tree: QueueTree, number: int) -> Declared:
    """That one edit is undone, and later ones stay."""
    if not (changes := list(QueueChange.objects.filter(revision=number))):
        raise NotFound.at("", f"There is no revision {number} that changed a queue.")
    draft: dict[str, Any] = dict(tree.declared)
    for change in changes:
        draft[change.path] = _undone(change, draft.get(change.path))
    kept = {path: settings for path, settings in draft.items() if settings is not None}
    for path in kept:
        if parent_of(path) not in (ROOT, *kept):
            raise Conflict.at(
                "", f"{path} would be left without {parent_of(path)}. Undo the later edit first."
            )
    return kept


def _undone(change: QueueChange, present: dict[str, Any] | None) -> dict[str, Any] | None:
    if present in (change.after, change.before):
        return None if change.before is None else dict(change.before)
    if present is None or change.before is None or change.after is None:
        raise Conflict.at("", f"{change.path} has been changed since. Undo the later edit first.")
    undone = dict(present)
    for key in change.before | change.after:
        if (was := change.before.get(key)) == change.after.get(key):
            continue
        if present.get(key) not in (was, change.after.get(key)):
            raise Conflict.at(
                "", f"The {key} of {change.path} has been changed since. Undo the later edit first."
            )
        undone[key] = was
    return {key: value for key, value in undone.items() if value is not None}
