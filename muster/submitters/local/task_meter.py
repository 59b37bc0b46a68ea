"""Measures the CPU and memory that this machine's tasks use."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from muster.submitters.local.isolation.cgroups import Cgroup
from muster.submitters.local.isolation.memory_use import CachedSize, resident_sizes
from muster.submitters.local.state.run_records import RunRecord
from muster.submitters.readings import TaskReading

# Of one core, for each task.
_EXACT_MEMORY_SHARE = 0.005


@dataclass
class _Meter:
    cpu_seconds: dict[int, float]
    """By root."""
    at: float
    exact_memory: CachedSize = field(default_factory=lambda: CachedSize(_EXACT_MEMORY_SHARE))


class TaskMeter:
    """Sums all of a task's processes. CPU is a rate, so the first reading has none."""

    def __init__(self) -> None:
        self._meters: dict[tuple[str, str, int], _Meter] = {}

    def read(
        self, running: Mapping[tuple[str, str], RunRecord], other_roots: Sequence[int] = ()
    ) -> list[TaskReading]:
        """For a lone task, `other_roots` are the pids above its processes outside its supervisor."""
        children, now = defaultdict(list), time.monotonic()
        for process in psutil.process_iter(["ppid"]) if running else ():
            children[process.info["ppid"]].append(process)
        readings, meters = [], {}
        for (key, task), record in running.items():
            if not (record.started_at and record.root):
                continue
            root = record.root.pid
            trees = {pid: _below(pid, children) for pid in (root, *other_roots)}
            # A supervisor's total includes its earlier tasks, so only differences within one task count.
            seconds = {pid: _cpu_seconds(pid, below) for pid, below in trees.items()}
            meter = meters[key, task, root] = self._meters.get((key, task, root)) or _Meter(seconds, now)
            used = sum(max(total - meter.cpu_seconds.get(pid, 0), 0) for pid, total in seconds.items())
            cpu = used / (now - meter.at) if now > meter.at else None
            meter.cpu_seconds, meter.at = seconds, now
            pids = list({process.pid for below in trees.values() for process in below})
            memory = _memory(record, pids, meter.exact_memory)
            readings.append(TaskReading(key=key, task=task, cpu=cpu, memory=memory))
        self._meters = meters
        return readings


def _below(root: int, children: Mapping[int, list[psutil.Process]]) -> list[psutil.Process]:
    below = list(children.get(root, ()))
    for process in below:
        below += children.get(process.pid, ())
    return below


def _cpu_seconds(root: int, below: list[psutil.Process]) -> float:
    """An ended process's time counts in the parent that reaped it."""
    seconds = 0.0
    with suppress(psutil.Error):
        times = psutil.Process(root).cpu_times()
        seconds = times.children_user + times.children_system
    for process in below:
        with suppress(psutil.Error):
            seconds += sum(process.cpu_times()[:4])
    return seconds


def _memory(record: RunRecord, pids: list[int], exact: CachedSize) -> int:
    in_cgroup = record.cgroup and not (record.container and record.container["engine"]["is_docker"])
    if in_cgroup and (counted := Cgroup(Path(record.cgroup)).memory_used()) is not None:
        return counted
    if len(sizes := resident_sizes(pids)) < 2:
        return sum(sizes)
    return min(max(exact.read(pids) or sum(sizes), *sizes), sum(sizes))
