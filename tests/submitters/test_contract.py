import pytest

from muster.submitters.contract import SubmitterContract
from tests.submitters.support import connector


class TestLocal(SubmitterContract):
    @pytest.fixture
    def connect(self, tmp_path):
        return connector("local", tmp_path)


class TestSimulated(SubmitterContract):
    @pytest.fixture
    def connect(self, tmp_path):
        return connector("simulated", tmp_path)
