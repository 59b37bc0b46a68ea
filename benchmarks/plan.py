"""One real pass, from reading the database to committing, on a small pool and on one ten times as large."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from shutil import copytree
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.traces import positive

SMALL_NODES, LARGE_NODES = 500, 5000


def in_own_process(data: Path, *arguments: str) -> Any:
    """Django is bound to one database, and caches from one run must not speed up the next."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("MUSTER_")}
    environment = inherited | {"MUSTER_DATA": str(data), "DJANGO_SETTINGS_MODULE": "server.settings"}
    start = "import django; django.setup(); from benchmarks.busy_pool import main; main()"
    return json.loads(subprocess.check_output([sys.executable, "-c", start, *arguments], env=environment))


def measure(nodes: int, repeats: int) -> dict[str, Any]:
    with TemporaryDirectory(prefix="muster-benchmark-") as folder:
        (filled := Path(folder, "filled")).mkdir()
        print(f"Filling a pool of {nodes:,} nodes.", file=sys.stderr)
        size = in_own_process(filled, "fill", str(nodes))
        times = [in_own_process(copytree(filled, Path(folder, str(run))), "time") for run in range(repeats)]
        memory = in_own_process(filled, "weigh")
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
