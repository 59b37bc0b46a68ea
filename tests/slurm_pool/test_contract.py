"""The contract of every submitter, on a real Slurm."""

import pytest

from muster.submitters.contract import StopContract, SubmitterContract
from tests.submitters.support import connector


class TestSlurm(SubmitterContract, StopContract):
    account = "ada"

    @pytest.fixture
    def connect(self, tmp_path, slurm_settings):
        return connector("slurm", tmp_path, **slurm_settings)
