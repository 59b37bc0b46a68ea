"""The queues document: a tree of queues below `root`."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Self

from pydantic import BeforeValidator, model_validator

from muster.specs.document import Document, InvalidParts
from muster.specs.errors import Problem, join_field
from muster.specs.fields import Count, Line, ResourceMap, Text, matching, one_or_many
from muster.specs.quantities import format_amount, format_figure

ROOT = "root"
DEFAULT_QUEUE = "root.default"

QueueName = Annotated[
    Text,
    matching(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}", "Use up to 64 letters, digits, '-' and '_', and no dots."),
]
Principal = Annotated[Text, matching(r"(?!@$)[\w.@+-]{1,151}", "Write one user, or @group, per list item.")]
Principals = Annotated[list[Principal], BeforeValidator(one_or_many)]


class QueueSettings(Document):
    not_yet = {
        "guaranteed": "A guaranteed share",
        "weight": "Weighted fair share",
        "order": "Choosing the order of a queue",
        "min_runtime": "Preemption",
        "preempt_lower_priority": "Preemption",
        "default_time_limit": "A queue's time limit",
        "max_time_limit": "A queue's time limit",
        "idle_timeout": "Stopping idle jobs",
    }

    max: ResourceMap = {}
    user_max: ResourceMap = {}
    max_jobs: Count | None = None
    submitters: Principals | None = None
    admins: Principals = []
    cluster: Line | None = None


class QueueSpec(QueueSettings):
    # Otherwise, deleting the last name from the list would open the queue to everyone.
    never_blank = {"submitters": "Write [] for admins only, or remove the key to inherit who may submit."}

    name: QueueName
    queues: list["QueueSpec"] = []

    @property
    def settings(self) -> QueueSettings:
        return QueueSettings.model_construct(
            **{key: getattr(self, key) for key in QueueSettings.model_fields}
        )


class QueuesDocument(Document):
    queues: list[QueueSpec]

    def walk(self) -> Iterator[tuple[str, str, QueueSpec]]:
        """Each queue, parents first, with its path and its field in the document."""
        return _walk(self.queues, ROOT, "")

    @model_validator(mode="after")
    def _tree_is_consistent(self) -> Self:
        problems = []
        seen: dict[str, QueueSpec] = {}
        for path, field, queue in self.walk():
            if path.lower() in seen:
                problems.append(Problem(f"{field}.name", f"There are two queues named {path}. Rename one."))
            if path.lower() == f"{ROOT}.{ROOT}":
                problems.append(Problem(f"{field}.name", "'root' is implied. List its children at the top."))
            seen[path.lower()] = queue
            for above in ancestors(path):
                problems += _above_ancestor(field, queue, above, seen[above.lower()])
        if problems:
            raise InvalidParts(*problems)
        return self


def _walk(
    queues: Sequence[QueueSpec], parent: str, parent_field: str
) -> Iterator[tuple[str, str, QueueSpec]]:
    for position, queue in enumerate(queues):
        path, field = f"{parent}.{queue.name}", join_field(parent_field, "queues", position)
        yield path, field, queue
        yield from _walk(queue.queues, path, field)


def _above_ancestor(field: str, queue: QueueSpec, path: str, ancestor: QueueSpec) -> Iterator[Problem]:
    for resource, amount in queue.max.items():
        if amount > (limit := ancestor.max.get(resource, amount)):
            yield Problem(
                f"{field}.max.{resource}",
                f"{queue.name} has a max of {format_amount(resource, amount)}, but {path} above it has only "
                f"{format_figure(resource, limit)}. Lower the one or raise the other.",
            )


def full_path(typed: str) -> str:
    return typed if typed == ROOT or typed.startswith(f"{ROOT}.") else f"{ROOT}.{typed}"


def ancestors(path: str) -> list[str]:
    """The queues above this one, nearest first, without root."""
    names = path.split(".")
    return [".".join(names[:length]) for length in range(len(names) - 1, 1, -1)]


def lineage(path: str) -> list[str]:
    return [path, *ancestors(path)]
