"""The numbers of a reply, in words. The pages and the CLI say them alike."""

from collections.abc import Mapping, Sequence

from muster.specs.quantities import MEMORY, WHOLE, format_figure, format_resources
from muster.specs.replies import Amounts


def _as_amount(resource: str, number: float) -> int:
    return round(number if resource == MEMORY else number * WHOLE)


def describe_amounts(amounts: Amounts) -> str:
    return format_resources({resource: _as_amount(resource, number) for resource, number in amounts.items()})


def describe_figure(resource: str, number: float) -> str:
    return format_figure(resource, _as_amount(resource, number))


def describe_devices(devices: Mapping[str, Sequence[str]]) -> str:
    return "; ".join(f"{kind} {', '.join(addresses)}" for kind, addresses in devices.items())
