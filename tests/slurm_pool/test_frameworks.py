"""Real frameworks across the nodes, and what Muster does for a training run."""

import re

import pytest

from tests.frameworks.real_frameworks import environment_of, example, printed
from tests.frameworks.test_lightning_under_sbatch import PROGRAM
from tests.slurm_pool import user_checks
from tests.slurm_pool.user_checks import ended, log_of, outcomes
from tests.support.documents import job

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400), pytest.mark.usefixtures("slurm")]


def test_lightning_on_two_nodes_requeues_itself_and_resumes_from_a_folder_named_by_its_id(lab, project):
    where = 'devices=1, num_nodes=2, default_root_dir=os.environ["SLURM_JOB_ID"]'
    (project / "train.py").write_text(PROGRAM.replace("devices=2", where))
    (project / "train.sh").write_text(
        "#!/bin/bash\n#SBATCH --nodes=2 --ntasks-per-node=1 --mem=2G --time=60 --signal=USR1@3595\n"
        f"export PATH={environment_of('pytorch')['PATH']}\n"
        "srun env --block-signal=USR1 python train.py\n"
    )
    job_id = int(lab.ada.cli("sbatch", "--parsable", "train.sh", cwd=project).stdout)
    lab.ada.cli("wait", job_id, timeout=300)
    text = (project / f"slurm-{job_id}.out").read_text()
    assert outcomes(ended(lab, job_id)) == ["requeued", "succeeded"], text
    assert sorted(re.findall(r"rank \d of 2 begins at (\d+)", text)) == ["0", "0", "5", "5"]
    assert printed(text)["result"] == 20 * 1.5


def test_ray_across_nodes(lab):
    document = example("ray")
    document["roles"]["worker"]["resources"]["cpu"] = 10
    lab.ada.cli("wait", job_id := lab.ada.submit(document), timeout=300)
    assert len({task.node for task in ended(lab, job_id).tasks}) > 1
    assert printed(log_of(lab, job_id, "head-0"))["gpus"] == [["worker-0", "0"], ["worker-1", "0"]]


@pytest.mark.usefixtures("nothing_is_left")
def test_an_elastic_job_shrinks_for_another_and_its_metrics_go_on(lab):
    client = lab.server.client
    client.replace_queue_tree({"queues": [{"name": "default"}, {"name": "owed", "guaranteed": {"gpu": 4}}]})
    line = '{\\"step\\": $MUSTER_ATTEMPT, \\"tasks\\": $WORLD_SIZE}'
    script = f'[ $RANK != 0 ] || echo "{line}" >>$MUSTER_OUTPUT/metrics.jsonl; echo ready; sleep 600'
    a100s = {"gpu": 4, "role": {"gpu_model": "a100"}}
    document = job(script, queue="default", framework="pytorch", **a100s)
    document["roles"]["worker"]["max_replicas"] = 2
    user_checks.printed(lab, job_id := lab.ada.submit(document), "ready")
    lab.server.reach(lab.bob.submit(job(queue="owed", **a100s)), "running")
    user_checks.printed(lab, job_id, "ready", attempt=2)
    assert [attempt.task_count for attempt in client.job(job_id).attempts] == [2, 1]
    assert client.metrics(job_id).metrics["tasks"].curve == [(1, 2), (2, 1)]
