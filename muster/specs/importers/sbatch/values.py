"""The values of sbatch's options. Each function raises `ValueError`."""

import re
from collections import defaultdict
from typing import Any, NamedTuple

from muster.specs.durations import clock_seconds
from muster.specs.errors import quoted
from muster.specs.host_lists import distinct_hosts
from muster.specs.slurm import ARRAY_INDEX
from muster.specs.stop_signals import STOP_SIGNALS
from muster.specs.sweep_ranges import LONGEST_RANGE

_KIBIBYTES_IN = {"k": 1, "m": 2**10, "": 2**10, "g": 2**20, "t": 2**30}
_KEYS_OF_DEPENDENCIES = {"afterok": "after", "afterany": "after_end", "afternotok": "after_failure"}


def _match(pattern: str, text: str, advice: str) -> re.Match[str]:
    if not (found := re.fullmatch(pattern, text.strip(), re.ASCII | re.IGNORECASE)):
        unexpanded = " sbatch expands no variables in #SBATCH lines." if "$" in text else ""
        raise ValueError(f"{quoted(text)} is not valid here. {advice}{unexpanded}")
    return found


def count(text: str) -> int:
    return int(_match(r"\+?0*([1-9]\d{0,8})", text, "Write a whole number above 0.")[1])


def node_list(text: str) -> list[str]:
    if "/" in text:
        raise ValueError("Muster reads no file of nodes. Write their names here.")
    return distinct_hosts(text)


def node_range(text: str) -> tuple[int, int]:
    found = _match(
        r"0*([1-9]\d{0,8})(?:-(\d{1,9}))?", text, "Write a number above 0, or a range such as 2-4."
    )
    if (most := int(found[2] or found[1])) < int(found[1]):
        raise ValueError(f"{quoted(text)} ends below its start.")
    return int(found[1]), most


def mebibytes(text: str) -> int:
    advice = "Write a whole number with K, M, G or T, such as 16G."
    found = _match(r"(\d{1,12})(?:([kmgt])b?)?", text, advice)
    return -(-int(found[1]) * _KIBIBYTES_IN[(found[2] or "").lower()] // 2**10)


def minutes(text: str) -> int:
    """0 is no limit. Slurm rounds seconds up."""
    if text.lower() in ("-1", "infinite", "unlimited"):
        return 0
    if (seconds := clock_seconds(text)) is None:
        advice = "Write MINUTES, MINUTES:SECONDS, HOURS:MINUTES:SECONDS, or DAYS-HOURS[:MINUTES[:SECONDS]]."
        found = _match(r"(\d{1,9})(?::(\d{1,9}))?", text, advice)
        seconds = 60 * int(found[1]) + int(found[2] or 0)
    return -(-seconds // 60)


class Devices(NamedTuple):
    number: int
    model: str | None = None


def gpus(text: str) -> Devices:
    """The value of --gpus and its like: [TYPE:]COUNT."""
    if "," in text:
        raise ValueError("A job's nodes get one kind of GPU. Name one.")
    advice = "Write a count, or a type and a count, such as a100:2."
    found = _match(r"(\d{1,9})|([\w.+-]{1,100})(?::(\d{1,9}))?", text, advice)
    return Devices(int(found[1] or found[3] or 1), found[2])


def generic_resources(text: str) -> dict[str, Devices]:
    """The value of --gres: NAME[:TYPE][:COUNT], for each resource of one node."""
    resources: dict[str, Devices] = {}
    for item in filter(None, text.split(",")) if text.lower() != "none" else ():
        name, _, rest = re.sub(r"^gres[:/]", "", item).partition(":")
        if name in resources:
            raise ValueError(f"{quoted(name)} is given twice, and a job's nodes get one kind. Keep one.")
        if name.lower() in ("mps", "shard", "cpu", "memory") or (
            name != "gpu" and not rest.isdecimal() and rest
        ):
            raise ValueError(
                f"Muster has nothing like {quoted(item)}. Write gpu[:TYPE][:COUNT], or NAME:COUNT."
            )
        resources[name] = gpus(rest or "1")
    return resources


def array(text: str) -> dict[str, Any]:
    """The job's `sweep`."""
    advice = "Write indexes and ranges, such as 0-15, 1,3,7 or 0-99:10, and %4 to run four at a time."
    listed, most = _match(r"\[?([\d\s,:-]+)\]?(?:%(\d{1,9}))?", text, advice).groups()
    ranges = []
    for item in listed.removesuffix(",").split(","):
        first, last, step = _match(r"(\d{1,9})(?:-(\d{1,9})(?::0*([1-9]\d{0,8}))?)?", item, advice).groups()
        if not (indexes := range(int(first), int(last or first) + 1, int(step or 1))):
            raise ValueError(f"{quoted(item)} ends below its start.")
        ranges.append(indexes)
    if sum(map(len, ranges)) > LONGEST_RANGE:
        raise ValueError(f"An array has at most {LONGEST_RANGE:,} jobs.")
    grid = {ARRAY_INDEX: sorted(set().union(*ranges))}
    return {"grid": grid} | ({"max_parallel": int(most)} if most and int(most) else {})


def dependencies(text: str) -> dict[str, list[str]]:
    """The job's `after`, `after_end` and `after_failure`."""
    if "?" in text:
        raise ValueError(
            "Muster waits for all of a job's dependencies, not for any one. Join them with commas."
        )
    keys = defaultdict(list)
    for item in text.lower().split(",") if text != "0" else ():
        if item == "singleton":
            keys["after_end"].append(item)
            continue
        kind, _, ids = ("afterany", "", item) if item[:1].isdigit() else item.partition(":")
        if kind not in _KEYS_OF_DEPENDENCIES:
            raise ValueError(f"Muster has no {quoted(kind)}. Use afterok, afterany, afternotok or singleton.")
        for job in ids.split(":"):
            found = _match(r"([1-9]\d{0,17})(?:_(\d{1,9}|\*))?", job, "Write a job's id, as in afterok:12.")
            keys[_KEYS_OF_DEPENDENCIES[kind]].append(f"{found[1]}_{found[2] or '*'}")
    # Slurm would want each to fail, and `after_failure` wants any.
    if len(set(keys.get("after_failure", ()))) > 1:
        raise ValueError("Muster takes one job or array after afternotok. Keep one.")
    return dict(keys)


def signal(text: str) -> dict[str, Any]:
    """The job's `slurm.signal`. R is for reservations, which never cut a job short here."""
    advice = "Write [B:]SIGNAL[@SECONDS], such as B:USR1@120."
    whom, typed, seconds = _match(r"(?:(R?BR?|R):)?(\w{1,20})(?:@(\d{1,5}))?", text, advice).groups("")
    for name, number in STOP_SIGNALS.items():
        if typed.upper() in (name, name.removeprefix("SIG"), str(number)):
            return {"name": name, "before": int(seconds or 60), "to_script": "B" in whom.upper()}
    raise ValueError(f"Muster cannot send {quoted(typed)}. Choose from: {', '.join(STOP_SIGNALS)}.")


def appends(text: str) -> bool:
    return bool(_match(r"(a)\w*|t\w*", text, "Write append or truncate.")[1])


class Export(NamedTuple):
    everything: bool
    names: list[str]
    """The caller's variables that are passed on by name."""
    values: dict[str, str]


def export(text: str) -> Export:
    """Like Slurm, it splits at no comma that is within quotes, and leaves the quotes in the value."""
    items = re.findall(r"""(?:"[^"]*"|'[^']*'|[^,])++""", text)
    words = {item.upper() for item in items} & {"ALL", "NONE", "NIL"}
    if words - {"ALL"} and len(items) > 1:
        raise ValueError("NONE goes alone. To pass only some variables, list only those.")
    parts = [item.partition("=") for item in items if item.upper() not in words]
    values = {name: value for name, equals, value in parts if equals}
    return Export("ALL" in words, [name for name, equals, _ in parts if not equals], values)
