"""What the tests that use the cluster through the server and the CLI have in common."""

from tests.slurm_pool.cluster import NODES, PEOPLE, STATE_FOLDERS
from tests.support.wait import eventually

UNFINISHED = "queued,reserving,starting,running,stopping"
_FIND_FILES = f"find /tmp /var/tmp /dev/shm -xdev '(' -user {' -o -user '.join(PEOPLE)} ')'"


def leftovers(slurm):
    """All that people's jobs have in Slurm's queue, on the nodes and in the state folder."""
    found = [" ".join(line) for line in slurm.queue()]
    script = f"ps -o user=,args= -u {','.join(PEOPLE)}; {_FIND_FILES}"
    for node in NODES:
        found += [f"{node}: {line}" for line in slurm.shell(f"set +e; {script}", on=node).splitlines()]
    return found + list(map(str, STATE_FOLDERS["muster"].glob("accounts/*/*")))


def assert_nothing_is_left(lab, slurm):
    """It cancels the jobs in Muster, which has to do all the rest."""
    client = lab.server.client
    for job in list(client.jobs(state=UNFINISHED)):
        client.cancel(job.id, force=True)
    eventually(lambda: not list(client.jobs(state=UNFINISHED)), lambda: list(client.jobs(state=UNFINISHED)))
    eventually(lambda: not leftovers(slurm), lambda: leftovers(slurm))
    eventually(lambda: all(is_free(node) for node in client.nodes()), client.nodes)


def remove_peoples_files(slurm):
    for node in NODES:
        slurm.shell(f"{_FIND_FILES} -delete", on=node)


def is_free(node):
    return node.state == "up" and not any([*node.used.values(), *node.external.values()])


def log_of(lab, job_id, task=None, **options):
    return lab.server.client.log(job_id, task=task, **options).text


def printed(lab, job_id, text, task=None, **options):
    """Waits until the log has this text, and returns the log."""
    eventually(lambda: text in log_of(lab, job_id, task, **options), lambda: lab.server.client.job(job_id))
    return log_of(lab, job_id, task, **options)


def ended(lab, job_id):
    client = lab.server.client
    eventually(lambda: client.job(job_id).state not in UNFINISHED.split(","), lambda: client.job(job_id))
    return client.job(job_id)


def outcomes(job):
    return [attempt.outcome for attempt in job.attempts]
