"""A cluster that keeps its name and gets another submitter, as when a workstation becomes a pool."""

import pytest

from clusters.models import Cluster, ClusterHistory
from control.backends.submitter_key_values import StoredNotes
from control.maintenance.configuration import configure_clusters, queues_with_missing_clusters
from jobs.models import Log
from muster.specs.errors import Conflict
from tests.support.documents import cluster, job


@pytest.fixture
def as_slurm(tmp_path):
    entry = {"name": "lab", "submitter": "slurm", "partition": "muster", "state_folder": str(tmp_path)}
    return {"clusters": [entry]}


@pytest.mark.parametrize(("gpus", "state"), [(4, "running"), (0, "queued")])
def test_unfinished_jobs_keep_the_submitter_from_changing(pool, as_slurm, gpus, state):
    job_id = pool.admin.submit(job(gpu=gpus))
    if state == "queued":
        pool.admin.ok("POST", f"jobs/{job_id}/hold/")
    pool.reach(job_id, state)
    with pytest.raises(Conflict, match="now listed with the submitter slurm, but has unfinished jobs"):
        configure_clusters(as_slurm)
    assert (Cluster.objects.get().submitter, pool.admin.state(job_id)) == ("simulated", state)


@pytest.mark.parametrize("entry", [cluster("local"), cluster("simulated", name="other")])
def test_a_log_that_is_not_all_copied_is_not_cut_off(pool, entry):
    pool.run(job("exit 0"))
    Log.objects.update(done=False)
    with pytest.raises(Conflict, match=r"still has a part of the log of job 1 \(job\)"):
        configure_clusters({"clusters": [entry]})
    pool.start(cluster("simulated"))
    pool.start(entry)


def test_a_workstations_history_queues_and_logs_stay_and_its_submitters_notes_go(local_pool, as_slurm):
    local_pool.queues({"name": "default", "cluster": "lab"})
    job_id = local_pool.run(job("echo from-before", memory="64Mi"))["id"]
    local_pool.sample()
    local_pool.until(lambda: not Log.objects.filter(done=False))
    history, notes = ClusterHistory.objects.get().latest, StoredNotes(Cluster.objects.get().pk)
    notes.add("port", 1)
    configure_clusters(as_slurm)
    assert (Cluster.objects.get().submitter, ClusterHistory.objects.get().latest) == ("slurm", history)
    assert local_pool.admin.log(job_id) == "from-before\n"
    assert not queues_with_missing_clusters()
    assert not notes.read("")


@pytest.mark.parametrize("unlisted_between", [False, True])
def test_a_simulations_history_does_not_pass_for_real(pool, as_slurm, unlisted_between):
    pool.sample()
    assert ClusterHistory.objects.exists()
    if unlisted_between:
        configure_clusters({"clusters": [cluster("simulated", name="other")]})
    configure_clusters(as_slurm)
    assert not ClusterHistory.objects.exists()
