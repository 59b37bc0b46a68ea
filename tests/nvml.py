"""NVML's calls are faked, as the hardware may be absent. Its errors and the processes are real."""

import shutil
from dataclasses import dataclass, field
from subprocess import PIPE, Popen
from types import SimpleNamespace

import pynvml
import pytest


@dataclass
class Card:
    uuid: str
    pids: list = field(default_factory=list)
    mig: bool = False
    fault: int | None = None
    utilization: int | None = 0
    ecc_errors: int | None = None
    xids: list = field(default_factory=list)

    def handle(self):
        if self.fault:
            raise pynvml.NVMLError(self.fault)
        return self

    def mig_mode(self):
        if not self.mig:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return [pynvml.NVML_DEVICE_MIG_ENABLE] * 2


def supported(value):
    if value is None:
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
    return value


def next_event(watched, timeout):
    for card in watched[1:]:
        if card.xids:
            return SimpleNamespace(device=card, eventData=card.xids.pop(0))
    raise pynvml.NVMLError(pynvml.NVML_ERROR_TIMEOUT)


def failing_with(code):
    def call(*_):
        raise pynvml.NVMLError(code)

    return call


@pytest.fixture
def cards(monkeypatch):
    cards = [Card(f"GPU-{letter}") for letter in "abcd"]
    calls = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: len(cards),
        "nvmlDeviceGetHandleByIndex": lambda index: cards[index].handle(),
        "nvmlDeviceGetMigMode": Card.mig_mode,
        "nvmlDeviceGetUUID": lambda card: card.uuid,
        "nvmlDeviceGetName": lambda card: "NVIDIA A100",
        "nvmlDeviceGetUtilizationRates": lambda card: pynvml.c_nvmlUtilization_t(
            gpu=supported(card.utilization)
        ),
        "nvmlDeviceGetMemoryInfo": lambda card: pynvml.c_nvmlMemory_t(total=40 * 2**30, used=2**30),
        "nvmlDeviceGetPowerUsage": lambda card: 250_500,
        "nvmlDeviceGetTemperature": lambda card, sensor: 61,
        "nvmlDeviceGetTotalEccErrors": lambda card, kind, counter: supported(card.ecc_errors),
        "nvmlEventSetCreate": lambda: ["the cards that are watched"],
        "nvmlDeviceRegisterEvents": lambda card, kinds, watched: watched.append(card),
        "nvmlEventSetWait_v2": next_event,
        "nvmlDeviceGetComputeRunningProcesses": lambda card: [SimpleNamespace(pid=pid) for pid in card.pids],
    }
    for name, call in calls.items():
        monkeypatch.setattr(pynvml, name, call)
    return cards


@pytest.fixture
def outsider(tmp_path):
    """Starts a process of the given name outside Muster."""
    started = []

    def start(name):
        (program := tmp_path / name).symlink_to(shutil.which("sh"))
        started.append(process := Popen([program, "-c", "echo; read x"], stdin=PIPE, stdout=PIPE))
        process.stdout.readline()
        return process.pid

    yield start
    for process in started:
        process.communicate()
