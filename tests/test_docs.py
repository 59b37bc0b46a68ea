"""The examples in the manual work."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from control.configure import configure_clusters
from muster.specs.limits import Limits
from muster.specs.parsing import parse_document

DOCS = Path(__file__).parents[1] / "docs"


def example(page, language):
    return re.search(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)[1]


def test_the_documents_are_accepted(pool):
    pool.admin.ok("PUT", "queue-tree/", example("queues.md", "yaml"))
    assert pool.admin.cancel(pool.admin.submit(example("jobs.md", "yaml")))["resources"]["gpu"] == 4
    configure_clusters(parse_document(example("clusters.md", "yaml").encode(), Limits()))
    assert [cluster["name"] for cluster in pool.admin.get("clusters/")["results"]] == ["lab", "pretend"]


@pytest.mark.parametrize(("page", "printed"), [("cli.md", "hi\nsucceeded\n"), ("server.md", "/sign-in/")])
def test_the_programs_run(shared_server, page, printed):
    program = [sys.executable, "-c", example(page, "python")]
    assert printed in subprocess.check_output(program, env=shared_server.env, text=True)
