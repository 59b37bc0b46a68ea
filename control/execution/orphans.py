"""Removes from a back end what belongs to no open attempt, or to a job that has finished."""

from bus.batch_errors import logging_failure
from clusters.models import Cluster
from control.backends.submitters import submitter_for
from jobs.models import Job
from jobs.states import UNFINISHED
from muster.submitters.protocol import Submitter
from store import Params, Select

_unfinished = Select(Job.objects.filter(pk__in=Params("ids"), state__in=UNFINISHED).values_list("pk"))


def needlessly_kept(submitter: Submitter) -> set[int]:
    """The jobs that the submitter keeps something of, and that will not run again."""
    if not (kept := set(submitter.kept_jobs())):
        return kept
    return kept - {job_id for (job_id,) in _unfinished(ids=sorted(kept))}


def clear(cluster_id: int) -> None:
    cluster = Cluster.objects.get(pk=cluster_id)
    submitter = submitter_for(cluster)
    for job_id in needlessly_kept(submitter):
        with logging_failure(f"Removing what {cluster} keeps of job {job_id}"):
            submitter.drop_job(job_id)
    _clear_attempts(cluster, submitter)


def _clear_attempts(cluster: Cluster, submitter: Submitter) -> None:
    """Stop what runs under a key that no open attempt has, such as a launch that came late."""
    stopped = []
    for key in cluster.orphans:
        with logging_failure(f"Stopping the unknown attempt {key} on {cluster}"):
            submitter.stop(key, 0)
            stopped.append(key)
    listing = submitter.observe() if stopped else {}
    for key in stopped:
        if all(task.gone for task in listing.get(key, {}).values()):
            with logging_failure(f"Removing the unknown attempt {key} from {cluster}"):
                submitter.forget(key)
