"""Asks Slurm's controller for its jobs, nodes and settings, at a bounded rate."""

import os
import re
import secrets
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Set
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from math import inf
from typing import Generic, NamedTuple, TypeVar

from muster.specs.host_lists import host_names
from muster.specs.importers.sbatch.values import minutes
from muster.specs.machine_id import unix_user_name
from muster.submitters.local.process.short_commands import run_to_end
from muster.submitters.outcomes import Unreachable
from muster.submitters.slurm.settings import SlurmSettings

FRESH_SECONDS = 1.0
SETTINGS_SECONDS = 30.0
ANSWER_SECONDS = 20.0
"""Above Slurm's default MessageTimeout, so that a command usually fails in its own words."""
SUBMIT_SECONDS = 2.0
"""The longest that a user's submit waits for one answer."""

_JOB_FIELDS = (
    *("JobID", "UserID", "UserName", "State", "Reason"),
    *("Comment", "NodeList", "RestartCnt", "Partition"),
)
_T = TypeVar("_T")

Gres = Mapping[tuple[str, str], int]
"""Counts by name and type, such as ("gpu", "a100"). The type may be empty."""


@dataclass(frozen=True)
class SlurmJob:
    id: str
    uid: int
    user: str
    state: str
    reason: str = ""
    comment: str = ""
    node_list: str = ""
    restarts: int = 0
    partitions: str = ""


@dataclass(frozen=True)
class JobList:
    asked_at: float
    by_id: Mapping[str, SlurmJob]

    @cached_property
    def by_comment(self) -> Mapping[str, list[SlurmJob]]:
        found: dict[str, list[SlurmJob]] = {}
        for job in self.by_id.values():
            found.setdefault(job.comment, []).append(job)
        return found


@dataclass(frozen=True, kw_only=True)
class SlurmNode:
    name: str
    address: str
    cpus: int
    """What the partition's jobs can have, as is `mebibytes`."""
    mebibytes: int
    threads_per_core: int = 1
    cpus_per_core: int = 1
    """1 also where cores have several threads, if slurm.conf counts only the cores as CPUs."""
    max_mebibytes_per_cpu: int | None = None
    gres: Gres = field(default_factory=dict)
    features: tuple[str, ...] = ()
    states: frozenset[str] = frozenset({"IDLE"})
    reason: str = ""


class Holding(NamedTuple):
    """What one job has of one node."""

    threads: int
    mebibytes: int
    gres: Gres


class JobsHidden(Unreachable):
    """Slurm would leave the owners' jobs out of its list, as if they had ended."""

    def __init__(self) -> None:
        self.detail = f"Slurm hides other accounts' jobs from {unix_user_name()}."
        grant = f"sacctmgr modify user {unix_user_name()} set AdminLevel=Operator"
        self.fix = f"Take jobs out of PrivateData in slurm.conf, or run `{grant}`."
        super().__init__(f"{self.detail} {self.fix}")


class _Cached(Generic[_T]):
    """The latest answer to one question. Callers who come while it is being asked share the outcome."""

    def __init__(self, ask: Callable[[], _T]) -> None:
        self._ask, self._lock = ask, threading.Lock()
        self._answer: tuple[float, _T] | None = None
        self._asked_at, self._failure = -inf, (-inf, "")

    def get(self, max_age: float) -> _T:
        """With a `max_age` of 0, a question that was asked before this call does not count."""
        oldest = time.monotonic() - max_age
        if max_age and (answer := self._answer) and answer[0] >= oldest:
            return answer[1]
        with self._lock:
            if (answer := self._answer) and (answer[0] if max_age else self._asked_at) >= oldest:
                return answer[1]
            if time.monotonic() < self._failure[0] + FRESH_SECONDS:
                raise Unreachable(self._failure[1])
            try:
                began, value = time.monotonic(), self._ask()
            except Unreachable as error:
                self._failure = time.monotonic(), str(error)
                raise
            self._asked_at, self._answer = began, (time.monotonic(), value)
            return value

    def latest(self) -> _T:
        """Waits only briefly for a new answer, and otherwise gives the last one, however old."""

        def refresh() -> None:
            with suppress(Unreachable):
                self.get(SETTINGS_SECONDS)

        if not (self._answer and self._lock.locked()):
            (asking := threading.Thread(target=refresh, daemon=True)).start()
            asking.join(SUBMIT_SECONDS)
        if not self._answer:
            raise Unreachable(self._failure[1] or "Slurm's controller has not answered yet.")
        return self._answer[1]


class Controller:
    """Thread-safe. Each method gives a whole answer, or raises `Unreachable`."""

    def __init__(self, settings: SlurmSettings) -> None:
        self.settings = settings
        self._jobs, self._nodes = _Cached(self._ask_jobs), _Cached(self._ask_nodes)
        self._config, self._partition = _Cached(self._ask_config), _Cached(self._ask_partition)
        self._holdings, self._admin_level = _Cached(self._ask_holdings), _Cached(self._ask_admin_level)
        self._reservations = _Cached(self._ask_reservations)

    def jobs(self, max_age: float = FRESH_SECONDS) -> JobList:
        """Every job that Slurm still knows, in any partition and state."""
        return self._jobs.get(max_age)

    def nodes(self, max_age: float = FRESH_SECONDS) -> Mapping[str, SlurmNode]:
        """With an infinite `max_age` it is for a submit: recent if Slurm answers, and never slow."""
        return self._nodes.latest() if max_age == inf else self._nodes.get(max_age)

    def config(self) -> Mapping[str, str]:
        """The settings of slurm.conf and cgroup.conf."""
        return self._config.get(SETTINGS_SECONDS)

    def partition(self) -> Mapping[str, str]:
        return self._partition.get(SETTINGS_SECONDS)

    def max_time(self) -> float | None:
        limits = (60 * minutes(self._partition.latest()["MaxTime"]), self.settings.sbatch_time)
        return min(filter(None, limits), default=None)

    def next_reservation(self, nodes: Collection[str]) -> float:
        """When Slurm next sets one of these nodes aside, as for maintenance. Infinite if it does not."""
        starts = (start for start, names in self._reservations.latest() if not names.isdisjoint(nodes))
        return min((start for start in starts if start > time.time()), default=inf)

    def holdings(self, nodes_by_job: Mapping[str, Set[str]]) -> Mapping[str, Mapping[str, Holding]]:
        """By job and node. It is a long answer that seldom changes, so it is kept while it has these jobs."""
        known = self._holdings.get(SETTINGS_SECONDS)
        has_all = all(nodes <= known.get(job_id, {}).keys() for job_id, nodes in nodes_by_job.items())
        return known if has_all else self._holdings.get(FRESH_SECONDS)

    def _run(self, *argv: str, **env: str) -> str:
        done = run_to_end(argv, self.settings.command_env | env, ANSWER_SECONDS)
        if done.code:
            words = done.last_error or done.output.strip()[-200:] or f"exit code {done.code}"
            raise Unreachable(f"Slurm's {argv[0]} failed: {words.removeprefix(f'{argv[0]}: ')}")
        return done.output

    def _ask_jobs(self) -> JobList:
        # Slurm escapes nothing. So fields end with a mark that no user knows, or can see in a command line.
        asked_at, mark = time.time(), f"|{secrets.token_hex(8)}|"
        layout = ",".join(f"{name}:{mark}" for name in _JOB_FIELDS)
        text = self._run("squeue", "--all", "--local", "--states=all", "--noheader", SQUEUE_FORMAT2=layout)
        *values, rest = text.split(mark)
        if rest.strip() or len(values) % len(_JOB_FIELDS):
            raise Unreachable(f"Slurm's squeue gave an answer that Muster cannot read: {text[-200:]!r}")
        jobs = [
            SlurmJob(
                job_id.strip(), int(uid), user, state, reason, _text(comment), nodes, int(restarts), where
            )
            for job_id, uid, user, state, reason, comment, nodes, restarts, where in zip(
                *[iter(values)] * len(_JOB_FIELDS), strict=True
            )
        ]
        # A list without other accounts' jobs may be due to a setting that has changed just now.
        shows_others = any(job.uid != os.getuid() for job in jobs)
        if self._hides_jobs(self._config.get(SETTINGS_SECONDS if shows_others else 0)):
            raise JobsHidden
        return JobList(asked_at, {job.id: job for job in jobs})

    def _hides_jobs(self, config: Mapping[str, str]) -> bool:
        if "jobs" not in config["PrivateData"].lower().split(","):
            return False
        if os.getuid() == 0 or config["SlurmUser"].endswith(f"({os.getuid()})"):
            return False
        has_operators = "slurmdbd" in config.get("AccountingStorageType", "")
        return not (has_operators and self._admin_level.get(SETTINGS_SECONDS) & {"Operator", "Administrator"})

    def _ask_admin_level(self) -> set[str]:
        question = ("show", "user", f"name={unix_user_name()}", "format=AdminLevel")
        return set(self._run("sacctmgr", "--noheader", "--parsable2", *question).split())

    def _ask_config(self) -> dict[str, str]:
        return dict(re.findall(r"^(\w+) *= (.*?) *$", self._run("scontrol", "show", "config"), re.MULTILINE))

    def _ask_partition(self) -> dict[str, str]:
        return _fields(self._run("scontrol", "--all", "show", "partition", self.settings.partition))

    def _ask_reservations(self) -> list[tuple[int, set[str]]]:
        text = self._run("scontrol", "--oneliner", "show", "reservations", SLURM_TIME_FORMAT="%s")
        found = re.findall(r" StartTime=(\d+) .*? Nodes=(\S+)", text)
        return [(int(start), set(host_names(nodes))) for start, nodes in found]

    def _ask_nodes(self) -> dict[str, SlurmNode]:
        partition, config = self.partition(), self.config()
        records = re.split(r"\n(?=NodeName=)", self._run("scontrol", "--all", "show", "nodes"))
        nodes = [
            _node(record, partition, config)
            for record in records
            if self.settings.partition in _fields(record).get("Partitions", "").split(",")
        ]
        if not nodes:
            raise Unreachable(f"Slurm lists no node in the partition {self.settings.partition}.")
        return {node.name: node for node in nodes}

    def _ask_holdings(self) -> dict[str, dict[str, Holding]]:
        # Only scontrol shows this, between users' text. With a mark for each time, the true lines stand out.
        mark = secrets.token_hex(8)
        text = self._run(
            "scontrol", "--all", "--local", "--details", "show", "jobs", SLURM_TIME_FORMAT=f"{mark}%%"
        )
        holdings: dict[str, dict[str, Holding]] = {}
        for before, after in pairwise(text.split(f"SubmitTime={mark}")):
            lines = re.findall(
                r"^ +Nodes=(\S+) CPU_IDs=(\S*) Mem=(\d+) GRES=(.*)",
                after.partition(" MinCPUsNode=")[0],
                re.MULTILINE,
            )
            held = {
                node: Holding(
                    len(list(host_names(f"[{cpu_ids}]" * bool(cpu_ids)))), int(mebibytes), _gres(gres)
                )
                for nodes, cpu_ids, mebibytes, gres in lines
                for node in host_names(nodes)
            }
            # All but one of these ids are users' text, so the most that is claimed for a job counts.
            for job_id in re.findall(r"^JobId=(\d+) ", before, re.MULTILINE):
                for node, holding in held.items():
                    known = holdings.setdefault(job_id, {})
                    known[node] = max(known.get(node, holding), holding, key=lambda one: one[:2])
        return holdings


def _text(value: str) -> str:
    return "" if value == "(null)" else value


def _fields(record: str) -> dict[str, str]:
    """Of two with one name, the first counts, since free text comes last."""
    return {name: _text(value) for name, value in reversed(re.findall(r"(?<!\S)(\w+)=(\S*)", record))}


def _gres(listed: str) -> Gres:
    """Reads gpu:a100:2(S:0-1),fpga(CNT:1). It leaves out what is never used up, and amounts such as 4G."""
    counts: Counter[tuple[str, str]] = Counter()
    listed = re.sub(r"\(CNT(:\d+)\)", r"\1", listed)
    for entry in re.sub(r"\(.*?\)", "", listed).split(","):
        if "no_consume" not in entry and (found := re.fullmatch(r"([^:]+)(?::([^:]+))?:(\d+)", entry)):
            counts[found[1], found[2] or ""] += int(found[3])
    return counts


def _limit(settings: Mapping[str, str], name: str) -> int | None:
    return int(value) or None if (value := settings.get(name, "")).isdigit() else None


def _node(record: str, partition: Mapping[str, str], config: Mapping[str, str]) -> SlurmNode:
    fields = _fields(record)
    cpus = int(fields["CPUEfctv"])
    mebibytes = int(fields["RealMemory"]) - (_limit(fields, "MemSpecLimit") or 0)
    threads, cores = int(fields["ThreadsPerCore"]), int(fields["Sockets"]) * int(fields["CoresPerSocket"])
    # A partition's limit of either kind replaces the cluster's.
    limits = partition if _limit(partition, "MaxMemPerCPU") or _limit(partition, "MaxMemPerNode") else config
    reason = re.search(r"^   Reason=(.*?)(?: \[[^][]*@[^][]*\])?$", record, re.MULTILINE)
    return SlurmNode(
        name=fields["NodeName"],
        address=fields.get("NodeAddr") or fields["NodeName"],
        cpus=min(cpus, _limit(partition, "MaxCPUsPerNode") or cpus),
        mebibytes=min(mebibytes, _limit(limits, "MaxMemPerNode") or mebibytes),
        threads_per_core=threads,
        cpus_per_core=threads if int(fields["CPUTot"]) > cores else 1,
        max_mebibytes_per_cpu=_limit(limits, "MaxMemPerCPU"),
        gres=_gres(fields["Gres"]),
        features=tuple(filter(None, fields["ActiveFeatures"].split(","))),
        states=frozenset(fields["State"].split("+")),
        reason=reason[1] if reason else "",
    )
