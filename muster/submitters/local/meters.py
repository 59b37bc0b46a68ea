"""What this machine's GPUs and tasks use."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import psutil
import pynvml

from muster.submitters.readings import DeviceReading, TaskReading, fault_of_xid

MOST_EVENTS_AT_ONCE = 100
_LOST = "it has fallen off the bus"


class GpuMeter:
    """NVML has to be started first."""

    def __init__(self) -> None:
        self._uuids: dict[int, str] = {}
        self._events: Any = None

    def read(self) -> dict[int, DeviceReading]:
        """By NVML's index, with the UUID as the address, and no node."""
        xids, readings = dict(self._fatal_xids()), {}
        for index in range(pynvml.nvmlDeviceGetCount()):
            try:
                handle = pynvml.nvmlDeviceGetHandleByIndex(index)
                if index not in self._uuids:
                    self._uuids[index] = pynvml.nvmlDeviceGetUUID(handle)
                    _measured(self._watch, handle)
                readings[index] = _read_card(handle, uuid := self._uuids[index], xids.get(uuid, ""))
            except pynvml.NVMLError_GpuIsLost:
                readings[index] = DeviceReading(node="", address=self._uuids.get(index, ""), fault=_LOST)
            except pynvml.NVMLError:
                continue
        return readings

    def _watch(self, handle: Any) -> None:
        self._events = self._events or pynvml.nvmlEventSetCreate()
        pynvml.nvmlDeviceRegisterEvents(handle, pynvml.nvmlEventTypeXidCriticalError, self._events)

    def _fatal_xids(self) -> Iterator[tuple[str, str]]:
        # A timeout is NVML's way to say that there are no more.
        with suppress(pynvml.NVMLError):
            for _ in range(MOST_EVENTS_AT_ONCE if self._events else 0):
                event = pynvml.nvmlEventSetWait_v2(self._events, 0)
                if fault := fault_of_xid(event.eventData):
                    yield pynvml.nvmlDeviceGetUUID(event.device), fault


def _measured(call: Callable[..., Any], *arguments: Any) -> Any:
    """Each card and driver lacks some of the values."""
    try:
        return call(*arguments)
    except pynvml.NVMLError_GpuIsLost:
        raise
    except pynvml.NVMLError:
        return None


def _read_card(handle: Any, uuid: str, xid: str) -> DeviceReading:
    rates = _measured(pynvml.nvmlDeviceGetUtilizationRates, handle)
    memory = _measured(pynvml.nvmlDeviceGetMemoryInfo, handle)
    milliwatts = _measured(pynvml.nvmlDeviceGetPowerUsage, handle)
    uncorrected = pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC
    errors = _measured(pynvml.nvmlDeviceGetTotalEccErrors, handle, *uncorrected)
    return DeviceReading(
        node="",
        address=uuid,
        utilization=rates.gpu if rates else None,
        memory_used=memory.used if memory else None,
        memory_total=memory.total if memory else None,
        power=None if milliwatts is None else milliwatts / 1000,
        temperature=_measured(pynvml.nvmlDeviceGetTemperature, handle, pynvml.NVML_TEMPERATURE_GPU),
        fault=f"its memory has had uncorrectable errors ({errors})" if errors else xid,
    )


class TaskMeter:
    """A task is all that is below its supervisor. CPU is a rate, so the first reading has none."""

    def __init__(self) -> None:
        self._before: dict[int, tuple[float, float]] = {}

    def read(self, supervisors: Mapping[tuple[str, str], int]) -> list[TaskReading]:
        children, now = defaultdict(list), time.monotonic()
        for process in psutil.process_iter(["ppid"]) if supervisors else ():
            children[process.info["ppid"]].append(process)
        readings, seconds_so_far = [], {}
        for (key, task), pid in supervisors.items():
            seconds, memory = _totals(pid, children)
            seconds_so_far[pid] = now, seconds
            then, earlier = self._before.get(pid, (now, 0))
            cpu = max(seconds - earlier, 0) / (now - then) if now > then else None
            readings.append(TaskReading(key=key, task=task, cpu=cpu, memory=memory))
        self._before = seconds_so_far
        return readings


def _totals(supervisor: int, children: Mapping[int, list[psutil.Process]]) -> tuple[float, int]:
    """The time of a process that has ended is found in the parent that waited for it."""
    seconds, memory, below = 0.0, 0, list(children.get(supervisor, ()))
    with suppress(psutil.Error):
        times = psutil.Process(supervisor).cpu_times()
        seconds = times.children_user + times.children_system
    for process in below:
        below += children.get(process.pid, ())
        with suppress(psutil.Error), process.oneshot():
            seconds += sum(process.cpu_times()[:4])
            memory += process.memory_info().rss
    return seconds, memory
