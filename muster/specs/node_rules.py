"""Which nodes a role may run on, by their labels and taints. The operators are those of Kubernetes."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

NODE_NAME = "metadata.name"
"""A condition on this key is about the node's name."""
_NODE_LIST = "muster/one-of:"


def node_list_label(names: Sequence[str]) -> str:
    """A label that only these nodes have. Unlike `NODE_NAME`, it lets the scheduler treat the rest alike."""
    return _NODE_LIST + ",".join(names)


def nodes_with_label(key: str) -> list[str]:
    """The names that `node_list_label` made the key from. Empty for any other key."""
    return key.removeprefix(_NODE_LIST).split(",") if key.startswith(_NODE_LIST) else []


class Taint(NamedTuple):
    key: str
    value: str
    effect: str

    def __str__(self) -> str:
        return f"{self.key}={self.value}" if self.value else self.key


class Toleration(NamedTuple):
    """An empty key or effect, and a value of None, match any."""

    key: str
    value: str | None = None
    effect: str = ""

    def covers(self, taint: Taint) -> bool:
        return (
            self.key in ("", taint.key)
            and self.value in (None, taint.value)
            and self.effect in ("", taint.effect)
        )


class Condition(NamedTuple):
    key: str
    operator: str
    values: tuple[str, ...] = ()

    def holds(self, labels: Mapping[str, str]) -> bool:
        value = labels.get(self.key)
        if self.operator in ("Gt", "Lt"):
            try:
                difference = int(value or "") - int(self.values[0])
            except (ValueError, IndexError):
                return False
            return difference > 0 if self.operator == "Gt" else difference < 0
        return {
            "In": value in self.values,
            "NotIn": value not in self.values,
            "Exists": value is not None,
            "DoesNotExist": value is None,
        }.get(self.operator, False)


class Requirement(NamedTuple):
    source: str
    """Where it comes from, for messages: 'its node selector'."""
    alternatives: tuple[tuple[Condition, ...], ...]
    """A node matches if it meets all the conditions of any one alternative."""

    def holds(self, labels: Mapping[str, str]) -> bool:
        return any(
            all(condition.holds(labels) for condition in conditions) for conditions in self.alternatives
        )


class NodeRules(NamedTuple):
    requirements: tuple[Requirement, ...] = ()
    tolerations: tuple[Toleration, ...] = ()
    apart: bool = False
    """No two tasks of a gang share a node if both their roles have this."""
    gpu_model_label: str = ""
    """On a node that has this label, its GPUs must be of the model that the label names."""

    @classmethod
    def from_data(cls, data: Sequence[Any]) -> Self:
        """Rebuilds the rules from the nested lists that they become in JSON."""
        requirements, tolerations, *rest = data
        return cls(
            tuple(Requirement(source, tuple(map(_conditions, options))) for source, options in requirements),
            tuple(map(Toleration._make, tolerations)),
            *rest,
        )

    @property
    def label_keys(self) -> set[str]:
        options = (option for requirement in self.requirements for option in requirement.alternatives)
        return ({condition.key for option in options for condition in option} | {self.gpu_model_label}) - {""}

    def requiring(self, source: str, *alternatives: Condition) -> Self:
        added = Requirement(source, tuple((condition,) for condition in alternatives))
        return self._replace(requirements=(*self.requirements, added))

    def objection(self, labels: Mapping[str, str], taints: Sequence[Taint]) -> str:
        """Names the requirement or taint that rules the node out. It is empty if the node is allowed."""
        for requirement in self.requirements:
            if not requirement.holds(labels):
                return requirement.source
        untolerated = (
            taint for taint in taints if not any(toleration.covers(taint) for toleration in self.tolerations)
        )
        return next((f"the taint {taint}" for taint in untolerated), "")


def _conditions(data: Sequence[Any]) -> tuple[Condition, ...]:
    return tuple(Condition(key, operator, tuple(values)) for key, operator, values in data)
