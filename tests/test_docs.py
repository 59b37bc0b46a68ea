"""The examples in the manual work."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from control.configure import configure_clusters
from muster.specs.limits import Limits
from muster.specs.parsing import parse_document
from tests.documents import cluster, job

DOCS = Path(__file__).parents[1] / "docs"


def example(page, language):
    return re.search(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)[1]


def test_the_documents_are_accepted(pool):
    pool.admin.ok("PUT", "queue-tree/", example("queues.md", "yaml"))
    assert pool.admin.cancel(pool.admin.submit(example("jobs.md", "yaml")))["resources"]["gpu"] == 4
    configure_clusters(parse_document(example("clusters.md", "yaml").encode(), Limits()))
    assert [cluster["name"] for cluster in pool.admin.get("clusters/")["results"]] == ["lab", "pretend"]


def test_the_worked_example_happens_as_told(clock, make_pool):
    pool, began = make_pool(cluster("simulated")), clock.seconds
    pool.admin.ok("PUT", "queue-tree/", example("scheduling.md", "yaml"))
    rows = re.findall(
        r"^\| (\d+):(\d\d) \|(.*?)\|.*\|(.*?)\|(.*?)\|$", (DOCS / "scheduling.md").read_text(), re.M
    )
    assert len(rows) > 5
    for hours, minutes, event, running, reserving in rows:
        clock.seconds = began + (int(hours) - 9) * 3600 + int(minutes) * 60
        if asked := re.search(r"(\w+) submits (\w): (\d) . (\d) GPUs?, (?:limit (\w+)|no limit)", event):
            queue, name, replicas, gpus, limit = asked.groups()
            command = f"sleep {limit or 'infinity'}"
            pool.admin.submit(
                job(command, name=name, queue=queue, replicas=replicas, gpu=gpus, time_limit=limit)
            )
        pool.settle()
        for state, told in (("running", running), ("reserving", reserving)):
            names = {one["name"] for one in pool.admin.get(f"jobs/?state={state}")["results"]}
            assert names == set(re.findall("[A-Z]", told)), f"{state} at {hours}:{minutes}"


@pytest.mark.parametrize(("page", "printed"), [("cli.md", "hi\nsucceeded\n"), ("server.md", "/sign-in/")])
def test_the_programs_run(shared_server, page, printed):
    program = [sys.executable, "-c", example(page, "python")]
    assert printed in subprocess.check_output(program, env=shared_server.env, text=True)
