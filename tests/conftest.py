import os
import shutil

import pytest

from control.backends import close_submitters
from tests.clock import Clock
from tests.documents import cluster
from tests.leftovers import stop_local_tasks
from tests.nvml import cards, outsider  # noqa: F401
from tests.pool import Pool
from tests.process import Server


@pytest.fixture
def make_pool(db, settings, tmp_path):
    data = settings.MUSTER_DATA = tmp_path / "data"
    data.mkdir()
    logs = settings.STORAGES["logs"]
    settings.STORAGES = settings.STORAGES | {
        "logs": logs | {"OPTIONS": logs["OPTIONS"] | {"location": data / "logs"}}
    }
    yield Pool
    close_submitters()
    stop_local_tasks(data)


@pytest.fixture
def pool(make_pool):
    """Two simulated nodes with 4 GPUs each."""
    return make_pool(cluster("simulated"))


@pytest.fixture
def local_pool(make_pool):
    """The same nodes, running real processes."""
    return make_pool(cluster("local", trust_users=True))


@pytest.fixture
def server(tmp_path):
    with Server(tmp_path, cluster("local", trust_users=True)) as server:
        yield server.start()


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory):
    """For tests that neither stop the server nor mind other tests' jobs."""
    with Server(tmp_path_factory.mktemp("shared"), cluster("local", trust_users=True)) as server:
        yield server.start()
        server.assert_healthy()


@pytest.fixture(scope="session")
def needs():
    """Finds what a test needs. Without it the test is skipped, except in CI, where it fails."""

    def find(program, how_to_get):
        if not (found := shutil.which(program or "")):
            (pytest.fail if os.environ.get("CI") else pytest.skip)(how_to_get)
        return found

    return find


@pytest.fixture
def clock(monkeypatch):
    return Clock(monkeypatch)
