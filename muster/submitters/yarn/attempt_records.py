"""What Muster stores about each attempt in `context.notes`, because YARN has no place for it.

The names of notes and the fields of `Submission`, `Container` and `ContainerAddress` are stored data.
"""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from muster.submitters.protocol import Notes

TOMBSTONE_SECONDS = 30 * 86400


@dataclass(frozen=True, kw_only=True)
class Submission:
    """How an attempt is submitted to YARN. The process that stores it is the one that submits."""

    at: float
    user: str
    token: str
    """The secret that each request to the attempt's wrappers must carry."""
    components: Mapping[str, tuple[str, int]]
    """For each YARN component, its role and its number of tasks."""
    lists_master: bool
    has_setup: bool = False
    nodes: Sequence[str] = ()
    """If not empty, only a container on one of these may run a task."""

    def allows(self, node: str) -> bool:
        return not self.nodes or node in self.nodes


@dataclass(frozen=True, kw_only=True)
class Container:
    id: str
    node: str
    manager: str
    """The HTTP address of its NodeManager."""


@dataclass(frozen=True, kw_only=True)
class ContainerAddress:
    """A task's container, and where its wrapper and the task itself listen."""

    container: Container
    host: str
    door: int
    """The port of the wrapper's control server."""
    ports: list[int]


@dataclass(frozen=True, kw_only=True)
class AttemptRecord:
    key: str
    submission: Submission
    addresses: Mapping[str, ContainerAddress] = field(default_factory=dict)
    """By task, for the whole gang or for none of it. No command runs before they are stored."""
    runs: Mapping[str, int] = field(default_factory=dict)
    stop_at: float | None = None
    """The earliest time at which a stop's grace ends. None if it has not been stopped."""


class AttemptRecords:
    def __init__(self, notes: Notes) -> None:
        self._notes = notes

    def all(self) -> dict[str, AttemptRecord]:
        return self._read("open/")

    def of(self, key: str) -> AttemptRecord | None:
        return self._read(f"open/{key}/").get(key)

    def _read(self, prefix: str) -> dict[str, AttemptRecord]:
        by_key: defaultdict[str, dict[str, Any]] = defaultdict(dict)
        for name, value in self._notes.read(prefix).items():
            _, key, part = name.split("/", 2)
            by_key[key][part] = value
        return {key: _record(key, parts) for key, parts in by_key.items() if "plan" in parts}

    def create(self, key: str, submission: Submission) -> bool:
        """Store the submission. Returns True for only one caller, and for none after `end`.

        This method and `end` each write before they read what the other writes, so one always sees the other.
        """
        if self._has_ended(key) or not self._notes.add(f"open/{key}/plan", asdict(submission)):
            return False
        if self._has_ended(key):
            self.drop(key)
            return False
        return True

    def save_addresses(self, key: str, addresses: Mapping[str, ContainerAddress]) -> None:
        self._notes.add(f"open/{key}/seats", {task: asdict(address) for task, address in addresses.items()})

    def save_run(self, key: str, task: str, run: int) -> None:
        self._notes.add(f"open/{key}/run/{task}/{run}", [task, run])

    def end(self, key: str, grace: float) -> AttemptRecord | None:
        self._notes.add(f"ended/{key}.", True)
        record, stop_at = self.of(key), time.time() + grace
        if record and (record.stop_at is None or stop_at < record.stop_at):
            self._notes.add(f"open/{key}/stop/{grace}", stop_at)
        return self.of(key)

    def _has_ended(self, key: str) -> bool:
        return bool(self._notes.read(f"ended/{key}."))

    def drop(self, key: str) -> None:
        self._notes.remove(f"open/{key}/")
        self._notes.remove("ended/", older_than=TOMBSTONE_SECONDS)


def _record(key: str, parts: Mapping[str, Any]) -> AttemptRecord:
    return AttemptRecord(
        key=key,
        submission=Submission(**parts["plan"]),
        addresses={
            task: ContainerAddress(**address | {"container": Container(**address["container"])})
            for task, address in parts.get("seats", {}).items()
        },
        runs=dict(sorted(value for name, value in parts.items() if name.startswith("run/"))),
        stop_at=min((value for name, value in parts.items() if name.startswith("stop")), default=None),
    )
