"""Kubernetes' own Job."""

from typing import Any

from muster.specs.frameworks import Framework
from muster.specs.imports.manifests import read_deadline, read_job_metadata, read_suspend
from muster.specs.imports.pods import RoleReader, job_keys
from muster.specs.imports.reading import Part, without_blanks
from muster.specs.imports.scheduling import BOOKKEEPING

ROLE = "worker"
DEFAULT_BACKOFF_LIMIT = 6


def read_batch_job(top: Part) -> dict[str, Any]:
    name, scheduling = read_job_metadata(top)
    spec = top["spec"].required().becomes("roles").becomes(f"roles.{ROLE}")
    reader = RoleReader(ROLE, Framework(), scheduling, _replicas(spec))
    template = spec["template"].required()
    template["spec"]["containers"].required()
    # With either policy, a pod that fails runs again until the limit.
    template["spec"]["restartPolicy"].one_of(dict.fromkeys(("Never", "OnFailure")), "Never")
    reader.read_container(reader.read_template(template, ""))
    if restarts := spec["backoffLimit"].count(DEFAULT_BACKOFF_LIMIT):
        reader.role |= {"restart": "on_failure", "max_restarts": restarts}
        if spec["backoffLimit"] and reader.role["replicas"] > 1:
            spec["backoffLimit"].note("It counts each task's restarts, and not those of all together.")
    # Every task has its JOB_COMPLETION_INDEX.
    spec["completionMode"].one_of(dict.fromkeys(("NonIndexed", "Indexed")), "NonIndexed")
    read_suspend(spec["suspend"])
    for key in ("selector", "manualSelector", "podReplacementPolicy"):
        spec[key].drop(BOOKKEEPING)
    document = {"name": name, **scheduling.keys(), "time_limit": read_deadline(spec["activeDeadlineSeconds"])}
    return without_blanks(document | job_keys({ROLE: reader}))


def _replicas(spec: Part) -> int:
    at_once = spec["parallelism"].count(1)
    part = (spec["completions"] or spec["parallelism"]).becomes(f"roles.{ROLE}.replicas")
    if (replicas := part.count(1)) > at_once:
        spec["parallelism"].note(f"A gang starts together, so all {replicas:,} completions run at once.")
    return replicas
