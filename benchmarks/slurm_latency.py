"""How soon a job starts through Muster on a real Slurm, beside the same job through that Slurm's sbatch.

    python -m tests.slurm_pool.machines --lab python -m benchmarks.slurm_latency

Jobs report through a pipe, so it needs those test machines, whose nodes share a kernel.
"""

import argparse
import json
import os
import random
import subprocess
import time
from pathlib import Path
from statistics import mean, median
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.start_latency import StartTimer
from muster.client import Client

MODEL, GPUS = "a100", 4
"""A whole node's, so that two tasks need two nodes."""


class SameJob:
    """Starts one script on each of some nodes, in two ways. Each returns the seconds until all have run."""

    def __init__(self, client: Client, folder: Path) -> None:
        self._client, self._starts = client, StartTimer(folder)
        self.sbatch_started_at = 0.0

    def through_sbatch(self, nodes: int) -> float:
        size = [f"--nodes={nodes}", f"--gres=gpu:{MODEL}:{GPUS}", "--mem=1G", "--output=/dev/null"]
        task = f"exec {self._starts.script} $SLURM_PROCID"
        command = task if nodes == 1 else f"srun sh -c '{task}'"
        began = time.monotonic()
        subprocess.run(["sbatch", "--quiet", *size, f"--wrap={command}"], check=True)
        self.sbatch_started_at = self._last_start(nodes)
        return self.sbatch_started_at - began

    def through_muster(self, nodes: int) -> float:
        role = {"replicas": nodes, "gpu_model": MODEL, "resources": {"cpu": 1, "memory": "1Gi", "gpu": GPUS}}
        task = f"exec {self._starts.script} $MUSTER_INDEX"
        began = time.monotonic()
        job_id = self._client.submit({"name": "job", "command": task, "roles": {"worker": role}}).id
        seconds = self._last_start(nodes) - began
        if (job := self._client.wait(job_id)).state != "succeeded":
            raise SystemExit(f"Job {job_id} is {job.state}: {job.reason}")
        return seconds

    def wait_until_idle(self) -> None:
        """Until Muster, too, has seen the last job go."""
        while subprocess.check_output(["squeue", "--noheader"]) or any(
            any(node.external.values()) for node in self._client.nodes()
        ):
            time.sleep(0.1)

    def _last_start(self, nodes: int) -> float:
        return max(self._starts.time_of(str(index)) for index in range(nodes))


def moments_of_a_second(count: int) -> list[float]:
    """Slurm starts batch jobs once a second. These cover that second evenly, in a random order."""
    return random.sample([(part + random.random()) / count for part in range(count)], count)


def compare(job: SameJob, nodes: int, samples: int) -> dict[str, Any]:
    """The two ways take turns, and the first job of each is only a warm-up."""
    ways = {"sbatch": job.through_sbatch, "muster": job.through_muster}
    moments = {way: [0.0, *moments_of_a_second(samples)] for way in ways}
    seconds: dict[str, list[float]] = {way: [] for way in ways}
    for sample in range(samples + 1):
        for way, start in ways.items():
            job.wait_until_idle()
            # Slurm's second drifts, so moments count from its latest start.
            time.sleep(1 + (job.sbatch_started_at + moments[way][sample] - time.monotonic()) % 1)
            seconds[way].append(start(nodes))
    ms: dict[str, Any] = {way: _in_ms(taken[1:]) for way, taken in seconds.items()}
    ratios = {kind: round(ms["muster"][kind] / ms["sbatch"][kind], 2) for kind in ("median", "mean")}
    return {f"{way}_ms": ms[way] for way in ways} | {"muster_to_sbatch": ratios}


def _in_ms(seconds: list[float]) -> dict[str, int]:
    figures = {"median": median(seconds), "mean": mean(seconds), "min": min(seconds), "max": max(seconds)}
    return {kind: round(1000 * figure) for kind, figure in figures.items()}


def measure(samples: int) -> dict[str, Any]:
    figures: dict[str, Any] = {"samples": samples, "load_before": round(os.getloadavg()[0], 2)}
    with Client() as client, TemporaryDirectory(dir=Path.home()) as folder:
        job = SameJob(client, Path(folder))
        return figures | {"one_node": compare(job, 1, samples), "two_nodes": compare(job, 2, samples)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--samples", type=int, default=30, help="Of each way, and each number of nodes.")
    print(json.dumps(measure(parser.parse_args().samples)))


if __name__ == "__main__":
    main()
