"""Lists of machines' names, written with commas and Slurm's ranges: gpu[01-03,7],login."""

import re
from collections.abc import Iterator
from itertools import islice

from muster.specs.errors import quoted

MOST_NODES_NAMED = 1000
_MOST_RANGES_IN_A_NAME = 8


def host_names(typed: str) -> Iterator[str]:
    """Raises `ValueError` when it comes to a malformed range."""
    for entry in re.findall(r"(?:[^,\s\[]|\[[^]]*]?)+", typed):
        parts = re.split(r"\[([^][]*)]", entry)
        if len(parts) // 2 > _MOST_RANGES_IN_A_NAME or re.search(r"[][]", "".join(parts[::2])):
            raise _malformed(entry)
        yield from _expanded(parts, entry)


def distinct_hosts(typed: str) -> list[str]:
    """Each name once, in the order given."""
    if len(names := list(islice(host_names(typed), MOST_NODES_NAMED + 1))) > MOST_NODES_NAMED:
        raise ValueError(f"Name at most {MOST_NODES_NAMED:,} nodes.")
    if not names:
        raise ValueError("This names no node. Name one, or remove this.")
    return list(dict.fromkeys(names))


def _expanded(parts: list[str], entry: str) -> Iterator[str]:
    """`parts` has plain text and the insides of brackets, in turn."""
    if len(parts) == 1:
        yield parts[0]
        return
    for span in parts[1].split(","):
        bounds = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", span.strip())
        if not (bounds and (numbers := range(int(bounds[1]), int(bounds[2] or bounds[1]) + 1))):
            raise _malformed(entry)
        for number in numbers:
            yield from (f"{parts[0]}{number:0{len(bounds[1])}}{rest}" for rest in _expanded(parts[2:], entry))


def _malformed(entry: str) -> ValueError:
    return ValueError(f"{quoted(entry)} has a malformed range. Write one as in gpu[01-03,07].")
