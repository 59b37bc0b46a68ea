"""Gives a task with an image this node's container engine, and its job's GPUs."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any

from muster.specs.errors import CannotRun
from muster.submitters.local.containers.engine import Engine, find_engine
from muster.submitters.local.containers.gpu_options import gpu_options
from muster.submitters.local.gpu.job_gpus import JobGpus
from muster.submitters.local.gpu.monitor import GpuMonitor


def add_engine(
    request: dict[str, Any], task: str, gpus: Mapping[str, Sequence[str]], env: Mapping[str, str]
) -> None:
    """Raises `CannotRun`."""
    with closing(GpuMonitor()) as monitor:
        of_job = JobGpus(monitor.for_tasks({name: given for name, given in gpus.items() if given}))

    def options(engine: Engine) -> list[str]:
        if engine.is_docker:
            why = "Docker would run the container outside the Slurm job, and so outside its limits"
            raise CannotRun.at("image", f"The node has no Podman. {why}. An admin can install Podman.")
        return gpu_options(engine, of_job.uuids, of_job.files or set())

    (engine := find_engine("", env, options)).warm_up()
    request["container"]["container"]["engine"] = vars(engine)
    request["container"]["gpu_options"] = options(engine)
    request["program"]["env"]["CUDA_VISIBLE_DEVICES"] = of_job.visible_devices(task, isolated=True)
