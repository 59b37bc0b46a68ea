"""This machine's NVIDIA GPUs, and who is using them outside Muster."""

import threading
from collections.abc import Set
from dataclasses import dataclass, field
from typing import Any

import psutil
import pynvml

from muster.specs.quantities import GPU
from muster.submitters.local.meters import GpuMeter
from muster.submitters.protocol import DeviceReading, DeviceReport

_NO_GPUS_HERE = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
# These draw the desktop, but some hold a compute context for as long as anyone is logged in.
_DESKTOP_PROGRAMS = {"Xorg", "Xwayland", "gnome-shell", "gnome-remote-desktop-daemon", "kwin_wayland"}


@dataclass
class GpuSurvey:
    by_index: dict[int, DeviceReport] = field(default_factory=dict)
    faults: list[str] = field(default_factory=list)


class Gpus:
    def __init__(self) -> None:
        self._initialised, self._lock, self._meter = False, threading.Lock(), GpuMeter()

    def _start(self) -> None:
        # Starting NVML can take seconds, so it is left open.
        with self._lock:
            if not self._initialised:
                pynvml.nvmlInit()
                self._initialised = True

    def readings(self) -> dict[int, DeviceReading]:
        """If NVML does not work at all, the survey says so."""
        try:
            self._start()
            return self._meter.read()
        except pynvml.NVMLError:
            return {}

    def survey(self, supervisors: Set[int]) -> GpuSurvey:
        survey = GpuSurvey()
        try:
            self._start()
            count = pynvml.nvmlDeviceGetCount()
        except pynvml.NVMLError as error:
            if error.value not in _NO_GPUS_HERE:
                survey.faults.append(f"NVML cannot list the GPUs: {_words(error)}.")
            return survey
        for index in range(count):
            try:
                handle = pynvml.nvmlDeviceGetHandleByIndex(index)
                if _is_partitioned(handle):
                    survey.faults.append(f"GPU {index} is left out: MIG is not supported.")
                    continue
                survey.by_index[index] = DeviceReport(
                    kind=GPU,
                    address=pynvml.nvmlDeviceGetUUID(handle),
                    model=pynvml.nvmlDeviceGetName(handle),
                    external_user=_outside_users(handle, supervisors),
                )
            except pynvml.NVMLError as error:
                survey.faults.append(f"GPU {index} is left out: {_words(error)}.")
        return survey

    def close(self) -> None:
        if self._initialised:
            self._initialised, self._meter = False, GpuMeter()
            pynvml.nvmlShutdown()


def _words(error: Exception) -> str:
    return str(error).rstrip(".")


def _is_partitioned(handle: Any) -> bool:
    try:
        return bool(pynvml.nvmlDeviceGetMigMode(handle)[0] == pynvml.NVML_DEVICE_MIG_ENABLE)
    except (pynvml.NVMLError_NotSupported, pynvml.NVMLError_FunctionNotFound):
        return False


def _outside_users(handle: Any, supervisors: Set[int]) -> str:
    try:
        running = pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
    except pynvml.NVMLError_NotSupported:
        return ""
    return ", ".join(sorted({user for entry in running if (user := _outside_user(entry.pid, supervisors))}))


def _outside_user(pid: int, supervisors: Set[int]) -> str | None:
    try:
        process = psutil.Process(pid)
        ours = any(parent.pid in supervisors for parent in process.parents())
        return None if ours or process.name() in _DESKTOP_PROGRAMS else process.username()
    except psutil.Error:
        # It is in another container, or hidden from this account. The GPU is in use all the same.
        return "unknown"
