import pytest

from muster.submitters.contract import SubmitterContract
from tests.submitters.support import connector

pytestmark = [pytest.mark.slow, pytest.mark.kubernetes]


class TestKubernetes(SubmitterContract):
    @pytest.fixture
    def connect(self, tmp_path, real_cluster):
        return connector("kubernetes", tmp_path, **real_cluster())
