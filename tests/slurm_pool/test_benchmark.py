"""A small run of the benchmark of start latency, to check that it measures what it says."""

import json
import sys

import pytest

from tests.slurm_pool.machines import REPOSITORY

pytestmark = pytest.mark.slow


def test_both_ways_run_their_jobs_on_one_node_and_on_two(lab, slurm):
    before = slurm.rpcs().get("REQUEST_SUBMIT_BATCH_JOB", 0)
    command = [sys.executable, "-m", "benchmarks.slurm_latency", "--samples=1"]
    figures = json.loads(slurm.output(*command, account="ada", cwd=REPOSITORY))
    jobs = [lab.server.client.job(listed.id) for listed in lab.server.client.jobs()]
    assert sorted(len({task.node for task in job.tasks}) for job in jobs) == [1, 1, 2, 2]
    # Four of its own, and one for each node of Muster's jobs.
    assert slurm.rpcs()["REQUEST_SUBMIT_BATCH_JOB"] - before == 4 + 6
    for part in (figures["one_node"], figures["two_nodes"]):
        ratio = part["muster_ms"]["median"] / part["sbatch_ms"]["median"]
        assert part["muster_to_sbatch"]["median"] == round(ratio, 2)
