"""Editing the queue tree, which concerns jobs and clusters too, and reporting its use."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from django.conf import settings
from django.db import transaction

import bus
from accounts.models import User
from clusters.models import Cluster
from jobs.states import PLACED, UNFINISHED, State
from jobs.usage import count_jobs, used_by
from muster.specs import replies
from muster.specs.errors import Conflict, Malformed, TooLarge, quoted, suggest
from muster.specs.limits import how_to_raise
from muster.specs.quantities import as_numbers
from muster.specs.queues import QueuesDocument, QueueSettings, ancestors, lineage
from queues.edits import Declared, changes_between, check_allowed, declared_in, save_tree
from queues.models import Queue
from queues.tree import QueueTree


def replace_tree(data: Any, *, actor: User | None, if_revision: int | None = None) -> QueueTree:
    document = QueuesDocument.parse(data)
    if len(wanted := declared_in(document)) > (most := settings.MUSTER_LIMITS.queues):
        raise TooLarge.at("queues", f"There are more than {most:,} queues. {how_to_raise('queues')}")
    with transaction.atomic():
        tree = QueueTree.load()
        if if_revision not in (None, tree.revision):
            message = f"The queues have changed since you read them, and are now at revision {tree.revision}."
            raise Conflict.at("If-Match", f"{message} Read them again and redo the edit.")
        changes = changes_between(tree, wanted)
        if actor:
            check_allowed(tree, changes, actor)
        _check_clusters(document, tree)
        _check_jobs_keep_their_queues(wanted)
        save_tree(tree, wanted, changes, actor)
        bus.nudge(bus.Work.SCHEDULE)
        return QueueTree.load()


@transaction.atomic
def edit_queue(path: str, changes: Any, *, actor: User, if_revision: int | None = None) -> QueueTree:
    """Only what is named changes, down to one resource of a limit. Null clears it."""
    tree = QueueTree.load()
    queue = tree.find(path)
    declared = QueueSettings.parse(_merged(queue.declared, changes))
    try:
        return replace_tree(
            tree.as_data({queue.path: declared.as_data()}), actor=actor, if_revision=if_revision
        )
    except Malformed as refusal:
        # The caller sent one queue's keys, so a place in the whole document would mean nothing.
        problem = refusal.problems[0]
        raise Malformed.at(problem.field.rpartition("].")[2], problem.message) from None


def _merged(present: Any, changes: Any) -> Any:
    if not isinstance(changes, dict):
        return changes
    merged = present | changes
    # Replacing the map would let someone who lowers one limit lift all the others.
    for key in ("max", "user_max"):
        if (amounts := changes.get(key)) and isinstance(amounts, dict):
            named = {resource.lower() for resource in amounts}
            kept = {name: amount for name, amount in present.get(key, {}).items() if name not in named}
            merged[key] = kept | {name: amount for name, amount in amounts.items() if amount is not None}
    return merged


def _check_clusters(document: QueuesDocument, tree: QueueTree) -> None:
    names = list(Cluster.objects.filter(active=True).values_list("name", flat=True))
    for path, field, queue in document.walk():
        unchanged = path in tree.queues and tree.queues[path].declared.get("cluster") == queue.cluster
        if queue.cluster and queue.cluster not in names and not unchanged:
            message = f"There is no cluster {quoted(queue.cluster)}. {suggest(queue.cluster, names)}"
            raise Malformed.at(f"{field}.cluster", message)


def _check_jobs_keep_their_queues(wanted: Declared) -> None:
    parents = {above for path in wanted for above in ancestors(path)}
    for (path,), count in count_jobs(UNFINISHED, "queue__path").items():
        if path not in wanted or path in parents:
            fate = "be given child queues" if path in wanted else "be removed"
            jobs = "1 unfinished job" if count == 1 else f"{count:,} unfinished jobs"
            raise Conflict.at("queues", f"{path} cannot {fate} while it has {jobs}. Wait, or cancel them.")


def describe_queues(tree: QueueTree, queues: Iterable[Queue]) -> Sequence[replies.Queue]:
    used: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for (leaf,), resources in used_by("job__queue__path").items():
        for path in lineage(leaf):
            used[path].update(resources)
    running = _rolled_up(count_jobs(PLACED, "queue__path"))
    waiting = _rolled_up(count_jobs((State.QUEUED,), "queue__path"))
    return [
        replies.Queue(
            **queue.settings.model_dump(mode="json"),
            path=queue.path,
            name=queue.name,
            leaf=tree.is_leaf(queue.path),
            used=as_numbers(
                dict.fromkeys([*queue.settings.max, "cpu", "memory", "gpu"], 0) | used[queue.path]
            ),
            running_jobs=running[queue.path],
            waiting_jobs=waiting[queue.path],
        )
        for queue in queues
    ]


def _rolled_up(by_leaf: Mapping[tuple[Any, ...], int]) -> Counter[str]:
    totals: Counter[str] = Counter()
    for (leaf,), count in by_leaf.items():
        totals.update(dict.fromkeys(lineage(leaf), count))
    return totals
