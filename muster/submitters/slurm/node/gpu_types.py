"""Finds which of a job's GPUs are of which type, on a node that has several types."""

import re
from contextlib import closing

from muster.submitters.local.gpu.nvml import Nvml


def in_order_of(types: list[str], gpus: list[str]) -> list[str]:
    """Sort `gpus`, which are numbers or UUIDs, to match `types`. Slurm lists them in the node's order."""
    with closing(Nvml()) as nvml:
        devices = list(nvml.read().devices())
    models = {
        name: _plain(device.model) for position, device, _ in devices for name in (position, device.uuid)
    }
    left, chosen = list(gpus), {}
    # A type is a part of its model's name. The longest goes first, since a100 is also in a100_80gb.
    for place, kind in sorted(enumerate(map(_plain, types)), key=lambda pair: -len(pair[1])):
        if matching := [gpu for gpu in left if kind in models.get(gpu, "")]:
            chosen[place] = gpu = min(matching, key=lambda gpu: len(models.get(gpu, "")))
            left.remove(gpu)
    return [chosen.get(place) or left.pop(0) for place in range(len(types))]


def _plain(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())
