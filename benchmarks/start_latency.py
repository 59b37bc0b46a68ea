"""How soon real processes start: alone, in a burst, and behind a long queue and a long history."""

import argparse
import json
import os
import random
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.processes import count, count_attempts, in_own_process, server, wait_until_none
from muster.client import Client

CLUSTER = {
    "name": "pool",
    "submitter": "local",
    "nodes": [{"name": "n", "resources": {"cpu": 512, "memory": "1Ti", "gpu": 512}}],
}
FULL_QUEUES, QUEUE_GPUS = 10, 8
START_TIMEOUT_SECONDS = 120


class StartTimer:
    """Times job starts: each job writes its tag into a pipe, and the time of reading it is the start."""

    def __init__(self, folder: Path) -> None:
        self.script, self._pipe = folder / "job.sh", folder / "started"
        os.mkfifo(self._pipe)
        self.script.write_text(f'#!/bin/sh\necho "$1" > "{self._pipe}"\n')
        self.script.chmod(0o700)
        self._times: dict[str, float] = {}
        self._job_started = threading.Condition()
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        with os.fdopen(os.open(self._pipe, os.O_RDWR)) as pipe:
            for line in pipe:
                with self._job_started:
                    self._times[line.strip()] = time.monotonic()
                    self._job_started.notify_all()

    def submit(self, client: Client, tag: str) -> int:
        return client.submit(document([str(self.script), tag], "default", 1)).id

    def time_of(self, tag: str) -> float:
        with self._job_started:
            if not self._job_started.wait_for(lambda: tag in self._times, START_TIMEOUT_SECONDS):
                raise SystemExit("A job did not start.")
            return self._times.pop(tag)


def document(command: object, queue: str, gpus: int) -> dict[str, Any]:
    roles = {"worker": {"resources": {"cpu": 1, "gpu": gpus}}}
    return {"name": "job", "queue": queue, "command": command, "roles": roles}


def latency_ms(client: Client, starts: StartTimer, samples: int) -> float:
    """The median time from submit to start.

    Random pauses keep samples out of step with any timer, and the first job is only a warm-up.
    """
    seconds = []
    for number in range(samples + 1):
        time.sleep(random.random())
        began = time.monotonic()
        job_id = starts.submit(client, str(number))
        seconds.append(starts.time_of(str(number)) - began)
        client.wait(job_id)
    return round(1000 * median(seconds[1:]), 1)


def burst_seconds(client: Client, starts: StartTimer, jobs: int) -> float:
    began = time.monotonic()
    for number in range(jobs):
        starts.submit(client, str(number))
    for number in range(jobs):
        starts.time_of(str(number))
    wait_until_none(client)
    return round(time.monotonic() - began, 2)


@contextmanager
def behind_full_queues(
    client: Client, waiting: int, job_for: Callable[[str, int], dict[str, Any]]
) -> Iterator[list[int]]:
    """One job fills each of ten queues, and the others wait behind it. Yields the ids of those."""
    names = [f"full{number}" for number in range(FULL_QUEUES)]
    full = [{"name": name, "max": {"gpu": QUEUE_GPUS}} for name in names]
    client.replace_queue_tree({"queues": [{"name": "default"}, *full]})
    fillers = client.submit_all([document("sleep 3600", name, QUEUE_GPUS) for name in names])
    try:
        wait_until_none(client, "queued,starting")
        each = waiting // FULL_QUEUES
        lists = (
            [job_for(name, at * each + number) for number in range(each)] for at, name in enumerate(names)
        )
        yield [job.id for jobs in lists for job in client.submit_all(jobs)]
    finally:
        # Set each max to 0 first, so that no waiting job starts in a cancelled job's place.
        for name, filler in zip(names, fillers, strict=True):
            client.edit_queue(name, {"max": {"gpu": 0}})
            client.wait(client.cancel(filler.id).id)


def measure_loaded(client: Client, starts: StartTimer, samples: int, waiting: int) -> dict[str, float]:
    """Measures latency behind waiting jobs of eight sizes."""
    with behind_full_queues(client, waiting, lambda queue, n: document("true", queue, 1 + n % QUEUE_GPUS)):
        return {
            "waiting": count(client, "queued,reserving"),
            "finished": count(client, "succeeded"),
            "loaded_latency_ms": latency_ms(client, starts, samples),
        }


def measure(samples: int = 30, jobs: int = 300, waiting: int = 10_000, past: int = 100_000) -> dict[str, Any]:
    with TemporaryDirectory() as name:
        starts = StartTimer(folder := Path(name))
        with server(folder, CLUSTER) as client:
            figures = {
                "latency_ms": latency_ms(client, starts, samples),
                "burst_seconds": burst_seconds(client, starts, jobs),
            }
            if (ran := count(client, "succeeded")) != samples + 1 + jobs:
                raise SystemExit(f"Only {ran} jobs succeeded.")
            # Wait for clean-up. The history is copied from these jobs, and each copy would need cleaning too.
            while count_attempts(folder, "NOT cleaned"):
                time.sleep(0.1)
        if not waiting:
            return figures
        in_own_process("long_history", folder, "copy", str(past // ran))
        with server(folder, CLUSTER) as client:
            figures |= measure_loaded(client, starts, samples, waiting)
    return figures | {"loaded_to_idle": round(figures["loaded_latency_ms"] / figures["latency_ms"], 2)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--slurm", metavar="PROGRAM", help="It times Slurm in the same way, and prints JSON.")
    parser.add_argument("--samples", type=int, default=30)
    parser.add_argument("--waiting", type=int, default=10_000, help="0 leaves the loaded server out.")
    arguments = parser.parse_args()
    slurm = arguments.slurm and json.loads(subprocess.check_output([arguments.slurm]))
    figures = measure(arguments.samples, waiting=arguments.waiting)
    if slurm:
        figures |= {
            "slurm": slurm,
            "latency_to_slurm": round(figures["latency_ms"] / slurm["latency_ms"]["median"], 3),
            "burst_to_slurm": round(figures["burst_seconds"] / slurm["drain_s"], 2),
        }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
