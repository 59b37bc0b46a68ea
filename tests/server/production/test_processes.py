"""The five commands, as real processes on PostgreSQL and Redis."""

import pytest

from tests.documents import job

pytestmark = pytest.mark.slow


def test_a_job_runs_and_every_process_stops_cleanly(production):
    production.start()
    assert "".join(production.client.follow(production.client.submit(job("echo hello")).id)) == "hello\n"
    production.assert_healthy()
    assert production.stop() == 0
    print(production.output)
    assert "WARNING" not in production.output
