"""What a local cluster checks and works out when it accepts a job."""

from collections.abc import Mapping, Sequence
from typing import Any

from muster.specs.errors import CannotRun
from muster.specs.job import JobSpec
from muster.specs.quantities import CPU, GPU, MEMORY, Resources
from muster.submitters.local.containers import folders, image_names
from muster.submitters.local.containers.engine import Engine, find_engine
from muster.submitters.local.containers.gpu_options import gpu_options
from muster.submitters.local.gpu.monitor import GivenGpu
from muster.submitters.local.task_requests import LIMITS_KEY, MOUNTS_WORKDIR_KEY


def limit_details(spec: JobSpec, per_gpu: Resources) -> dict[str, Any]:
    """Memory that a role names is its limit. CPU is limited only by `limits`, so that idle cores are used."""
    limits = {}
    for name, role in spec.roles.items():
        enforced = (MEMORY,) if role.limits is None else (MEMORY, CPU)
        limits[name] = {key: most for key, most in spec.task_limits(name, per_gpu).items() if key in enforced}
    return {LIMITS_KEY: limits} if any(limits.values()) else {}


def image_of(spec: JobSpec, role: str) -> str | None:
    return spec.roles[role].image or spec.image


def has_image(spec: JobSpec) -> bool:
    return any(image_of(spec, role) for role in spec.roles)


def check_images(spec: JobSpec) -> None:
    for name, role in spec.roles.items():
        if image := image_of(spec, name):
            image_names.check(image, f"roles.{name}.image" if role.image else "image")
        elif spec.runs_entry_point(name):
            raise CannotRun.at(
                f"roles.{name}.command", "It has no image to take a program from. Give a command."
            )


def engine_for(account: str, env: Mapping[str, str], cards: Sequence[GivenGpu]) -> Engine:
    """Raises `CannotRun`."""
    uuids, files = [card.uuid for card in cards], {name for card in cards for name in card.files}
    return find_engine(account, env, lambda engine: gpu_options(engine, uuids, files))


def container_details(
    spec: JobSpec, account: str, env: Mapping[str, str], cards: Sequence[GivenGpu]
) -> dict[str, Any]:
    """Raises `CannotRun` if the account has no engine, or one that cannot use the machine's `cards`."""
    on_gpus = any(role.resources.get(GPU) and image_of(spec, name) for name, role in spec.roles.items())
    engine_for(account, env, cards[:1] if on_gpus else [])
    mounts = spec.workdir and (spec.in_place or folders.is_on_the_machine(spec.workdir))
    return {MOUNTS_WORKDIR_KEY: bool(mounts)}
