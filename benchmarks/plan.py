"""One real pass, from reading the database to committing, on a small pool and on one ten times as large."""

import argparse
import json
import sys
from pathlib import Path
from shutil import copytree
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.processes import in_own_process
from benchmarks.traces import positive

SMALL_NODES, LARGE_NODES = 500, 5000


def measure(nodes: int, repeats: int) -> dict[str, Any]:
    with TemporaryDirectory(prefix="muster-benchmark-") as folder:
        (filled := Path(folder, "filled")).mkdir()
        print(f"Filling a pool of {nodes:,} nodes.", file=sys.stderr)
        size = in_own_process("busy_pool", filled, "fill", str(nodes))
        times = [
            in_own_process("busy_pool", copytree(filled, Path(folder, str(run))), "time")
            for run in range(repeats)
        ]
        memory = in_own_process("busy_pool", filled, "weigh")
    return dict(size | {key: round(median(run[key] for run in times), 3) for key in times[0]} | memory)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.plan", description=__doc__)
    parser.add_argument("--repeats", type=positive, default=3, help="The times are their median.")
    repeats = parser.parse_args().repeats
    small, large = measure(SMALL_NODES, repeats), measure(LARGE_NODES, repeats)
    ratios = {
        "time_ratio": round(large["seconds"] / small["seconds"], 2),
        "memory_ratio": round(large["peak_mib"] / small["peak_mib"], 2),
    }
    print(json.dumps(ratios | {"seconds": large["seconds"], "small": small, "large": large}))


if __name__ == "__main__":
    main()
