"""Kubernetes' names and quantities as Muster's."""

import re
from functools import partial

from muster.specs.imports.reading import Part
from muster.specs.quantities import CPU, GPU, MEMORY, as_number, parse_amount

Amounts = dict[str, str | int | float]


def kind_of(name: str, part: Part) -> str | None:
    """None for what Muster does not count."""
    if name in (CPU, MEMORY, GPU, "nvidia.com/gpu", "yarn.io/gpu"):
        return name.rpartition("/")[2]
    vendor, slash, thing = name.lower().partition("/")
    if not slash:
        return None
    kind = vendor if vendor == "rdma" else re.sub(r"[^a-z0-9_-]", "-", thing)[:40]
    part.note(
        f"It is counted as the device kind {kind}, which a Kubernetes cluster has to map in resource_names."
    )
    return kind


def amount_of(kind: str, part: Part) -> str | int | float:
    """Memory stays as it was typed."""
    amount = part.parsed(partial(parse_amount, kind))
    return part.text().strip() if kind == MEMORY else as_number(kind, amount)
