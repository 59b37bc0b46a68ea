import pytest

from tests.scheduler.builders import job, node, nodes_with_free, started


@pytest.mark.parametrize(
    ("jobs", "starts"),
    [
        pytest.param([job(gpu=2), job(gpu=2, owner="bob"), job(gpu=2)], [1, 2], id="older jobs go first"),
        pytest.param([job(gpu=4), job(gpu=4, priority=1)], [2], id="priority comes before age"),
        pytest.param([job(gpu=4, priority=-1), job(gpu=4)], [2], id="a negative priority gives way"),
        pytest.param([job(gpu=4), job(gpu=4, queue="b", priority=9)], [1], id="priority stays in its queue"),
        pytest.param([job(gpu=2), job(gpu=2, queue="b"), job(gpu=2)], [1, 2], id="queues take turns by age"),
        pytest.param([job(gpu=3), job(gpu=2), job(gpu=1)], [1, 3], id="a job that lacks room is passed"),
        pytest.param([job(gpu=5, priority=9), job(gpu=4)], [2], id="a job that never fits blocks nobody"),
        pytest.param(
            [job(gpu=4), job(gpu=4, queue="b"), job(gpu=5, priority=9)],
            [1],
            id="a blocked job does not cost its queue its turn",
        ),
    ],
)
def test_order_on_four_gpus(jobs, starts):
    assert started([node(gpu=4)], *jobs) == starts


def test_a_job_that_lost_its_room_in_this_pass_does_not_cost_its_queue_its_turn():
    urgent = job(gpu=3, priority=9)
    assert started(nodes_with_free(4), job(gpu=1), urgent, job(gpu=1, queue="b"), urgent) == [2, 1]
