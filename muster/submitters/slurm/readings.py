"""Collects the readings that the nodes write in attempts' folders. A job's owner can write there too."""

import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, Field, ValidationError

from muster.specs.clusters import LONGEST_SAMPLE_INTERVAL
from muster.specs.document import printable
from muster.submitters.readings import DeviceReading, Readings, TaskReading
from muster.submitters.slurm.attempt_folder import AttemptFolder
from muster.submitters.slurm.node.node_meter import READINGS

# Beyond two intervals: for a busy node, and for clocks that differ a little.
LATE_SECONDS = 10

_Text = Annotated[str, AfterValidator(lambda text: printable(text[:200]))]


def _up_to(most: float) -> AfterValidator:
    """One broken sensor does not spoil the other values."""
    return AfterValidator(lambda value: value if value is not None and 0 <= value <= most else None)


class _Gpu(BaseModel):
    address: _Text = ""
    utilization: Annotated[float | None, _up_to(100)] = None
    memory_used: Annotated[int | None, _up_to(2**44)] = None
    memory_total: Annotated[int | None, _up_to(2**44)] = None
    power: Annotated[float | None, _up_to(10_000)] = None
    temperature: Annotated[float | None, _up_to(200)] = None
    fault: _Text = ""


class _Task(BaseModel):
    cpu: Annotated[float | None, _up_to(10_000)] = None
    memory: Annotated[int | None, _up_to(2**48)] = None
    gpus: list[_Gpu | None] = Field([], max_length=256)


class _Sample(BaseModel):
    at: float = Field(allow_inf_nan=False)
    interval: float = Field(gt=0, le=LONGEST_SAMPLE_INTERVAL)
    tasks: dict[str, object]
    problem: _Text = ""


def read(attempts: Iterable[tuple[AttemptFolder, Mapping[str, Sequence[str]]]]) -> Readings:
    """Takes each running attempt's folder, and the names of its tasks by node."""
    found = [_of_node(folder, node, tasks) for folder, by_node in attempts for node, tasks in by_node.items()]
    return Readings(
        devices=[device for one in found for device in one.devices],
        tasks=[task for one in found for task in one.tasks],
        problems=list(dict.fromkeys(problem for one in found for problem in one.problems)),
    )


def _of_node(folder: AttemptFolder, node: str, names: Sequence[str]) -> Readings:
    whose = f"The readings of a job of {folder.account} on {node}"
    try:
        if (content := folder.read(node, READINGS)) is None:
            return Readings()
        sample = _Sample.model_validate(content)
        tasks = {name: _Task.model_validate(sample.tasks[name]) for name in names if name in sample.tasks}
    except OSError as error:
        return Readings(problems=[f"{whose} cannot be read: {error.strerror}."])
    except ValidationError:
        return Readings(problems=[f"{whose} are damaged."])
    if abs(time.time() - sample.at) > 2 * sample.interval + LATE_SECONDS:
        return Readings(problems=[f"{whose} are out of date. Check that node's clock and shared folder."])
    # As a device's fault, it would close an address that only counts. Slurm would still give out the card.
    advice = "Drain the node until that card is reset"
    faults = [
        f"A job of {folder.account} on {node} reads that {gpu.address} has failed: {gpu.fault}. {advice}."
        for task in tasks.values()
        for gpu in task.gpus
        if gpu and gpu.fault
    ]
    return Readings(
        devices=[
            _device(gpu, nth, folder, name)
            for name, task in tasks.items()
            for nth, gpu in enumerate(task.gpus)
            if gpu
        ],
        tasks=[
            TaskReading(key=folder.key, task=name, cpu=t.cpu, memory=t.memory) for name, t in tasks.items()
        ],
        problems=faults[:8] + [f"{whose} are incomplete: {sample.problem}."] * bool(sample.problem),
    )


def _device(gpu: _Gpu, nth: int, folder: AttemptFolder, task: str) -> DeviceReading:
    values: dict[str, Any] = gpu.model_dump() | {"address": str(nth), "fault": ""}
    return DeviceReading(node="", holder=(folder.key, task), **values)
