"""Data folders as earlier releases left them, with each database as SQL. Each is named for its migration."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from tests.documents import job
from tests.process import Server

STORED = Path(__file__).with_name("stored")
LAB = {
    "name": "lab",
    "submitter": "simulated",
    "nodes": [{"name": "n", "resources": {"gpu": 4}, "gpu_model": "A100"}],
}


def restore(release, data):
    shutil.copytree(STORED / release, data)
    for dump in data.rglob("*.sql"):
        with closing(sqlite3.connect(dump.with_suffix(""))) as database:
            database.executescript(dump.read_text())


def test_the_first_releases_data_opens_whole_and_its_jobs_go_on(tmp_path):
    restore("0001", tmp_path / "data")
    with Server(tmp_path, LAB) as server:
        client = server.start().client
        assert client.queue_tree() == {"queues": [{"name": "default", "max": {"gpu": 4}}, {"name": "team"}]}
        assert (client.job(1).state, "".join(client.follow(1)), len(client.events(1))) == (
            "succeeded",
            "done\n",
            4,
        )
        assert server.reach(3, "reserving").time_limit == 7200
        assert (client.job(2).state, client.log(2).text, client.queues()[0].used["gpu"]) == (
            "running",
            "up\n",
            3,
        )

        with closing(sqlite3.connect(server.data / "muster.sqlite3")) as database:
            ledger = database.execute("SELECT model, total, faded FROM jobs_usage WHERE resource = 'gpu'")
            # 2 GPUs for 2.053 s, ending 6 h 54 min before midnight.
            assert list(ledger) == [
                ("A100", pytest.approx(4106, abs=1), pytest.approx(4106 * 0.5**0.2875, abs=1))
            ]
            assert list(database.execute("SELECT grace FROM jobs_job")) == [(30,), (5,), (30,), (30,)]

        client.edit_queue("team", {"guaranteed": {"gpu": 4}})
        server.reach(client.submit(job("exit 0", queue="team", gpu=4)).id, "succeeded")
        server.reach(3, "succeeded")
        assert server.reach(2, "running").attempts[0].outcome == "preempted"
        server.assert_healthy()
