import tempfile
from pathlib import Path

import pytest

from tests.slurm_pool.cluster import Cluster, settings
from tests.slurm_pool.lab import running_lab
from tests.slurm_pool.machines import MARKER
from tests.slurm_pool.user_checks import assert_nothing_is_left, remove_peoples_files

# These tests need the accounts and daemons of the throwaway machines of `machines.py`.
collect_ignore_glob = [] if MARKER.exists() else ["test_*"]


@pytest.fixture
def slurm():
    """The cluster. After the test it has no jobs, and every node is in service."""
    yield (cluster := Cluster())
    cluster.reset()


@pytest.fixture
def slurm_settings():
    """For a submitter in the test's own process, which is root's."""
    return settings()


@pytest.fixture(scope="module")
def lab():
    """`lab.server` is a real `muster up`, as `muster`. `lab.ada` and `lab.bob` have their CLIs signed in."""
    with running_lab(Cluster()) as lab:
        yield lab
        lab.server.assert_healthy()


@pytest.fixture
def project(lab):
    """A new folder in ada's home, which every machine has."""
    folder = Path(tempfile.mkdtemp(prefix="project-", dir=lab.ada.folder))
    lab.ada.own(folder)
    return folder


@pytest.fixture
def nothing_is_left(lab, slurm):
    remove_peoples_files(slurm)
    yield
    assert_nothing_is_left(lab, slurm)
