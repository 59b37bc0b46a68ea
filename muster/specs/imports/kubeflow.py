"""The jobs of Kubeflow's training operator."""

from typing import Any, NamedTuple

from muster.specs.frameworks import FRAMEWORKS
from muster.specs.imports.manifests import read_deadline, read_job_metadata, read_suspend
from muster.specs.imports.pods import RoleReader, each_role, job_keys
from muster.specs.imports.reading import Part, without_blanks

# Kubeflow's default is no limit, but there a crash loop also slows down.
MOST_RESTARTS = 100

_RESTARTS = {"Never": "never", "OnFailure": "on_failure", "Always": "always", "ExitCode": "on_signal"}


class Kind(NamedTuple):
    framework: str
    """Also the name of the main container."""
    roles_key: str
    restart: str = "Never"


KINDS = {
    "TFJob": Kind("tensorflow", "tfReplicaSpecs"),
    "PyTorchJob": Kind("pytorch", "pytorchReplicaSpecs", "OnFailure"),
    "MXJob": Kind("mxnet", "mxReplicaSpecs"),
    "JAXJob": Kind("jax", "jaxReplicaSpecs"),
    "XGBoostJob": Kind("xgboost", "xgbReplicaSpecs"),
}


def read_training_job(top: Part) -> dict[str, Any]:
    kind, spec = top["kind"].one_of(KINDS), top["spec"].required()
    if kind.framework == "mxnet" and spec["jobMode"].one_of({"MXTrain": False, "MXTune": True}, "MXTrain"):
        raise spec["jobMode"].error("MXTune is not supported. Muster runs an MXJob whose jobMode is MXTrain.")
    name, scheduling = read_job_metadata(top)

    def policy(key: str) -> Part:
        """Older versions have these directly in the spec."""
        return spec[key] or spec["runPolicy"][key]

    scheduling.name_queue(policy("schedulingPolicy")["queue"])
    read_suspend(policy("suspend"))
    policy("cleanPodPolicy").drop("Muster stops every task when the job ends, and keeps the logs.")
    readers: dict[str, RoleReader] = {}
    for role, part, reader in each_role(spec[kind.roles_key], FRAMEWORKS[kind.framework], scheduling):
        readers[role] = reader
        template = part["template"].required()
        template["spec"]["containers"].required()
        template["spec"]["restartPolicy"].drop("The replica's own restartPolicy decides, as in Kubeflow.")
        reader.read_container(reader.read_template(template, kind.framework))
        reader.role |= _restarts(part["restartPolicy"], kind, policy("backoffLimit"))
    document = {
        "name": name,
        "framework": kind.framework,
        **scheduling.keys(),
        "time_limit": read_deadline(policy("activeDeadlineSeconds")),
        "wait_for": _awaited(spec["successPolicy"], kind, readers),
        "env": _torchrun_options(spec) if kind.framework == "pytorch" else None,
    }
    return without_blanks(document | job_keys(readers))


def _restarts(part: Part, kind: Kind, limit: Part) -> dict[str, Any]:
    if (restart := part.one_of(_RESTARTS, kind.restart)) == "never":
        return {}
    if limit:
        limit.note("It counts each task's restarts, and not those of all together.")
    else:
        limit.note(f"Without this, a task is restarted at most {MOST_RESTARTS} times.")
    return {"restart": restart, "max_restarts": limit.count(MOST_RESTARTS)}


def _awaited(policy: Part, kind: Kind, roles: dict[str, RoleReader]) -> list[str] | None:
    all_workers = policy.one_of({"AllWorkers": True, "Default": False}, "Default")
    has_no_chief = kind.framework == "tensorflow" and roles.keys().isdisjoint({"chief", "master"})
    return ["worker"] if all_workers and has_no_chief and "worker" in roles else None


def _torchrun_options(spec: Part) -> dict[str, str]:
    elastic = spec["elasticPolicy"]
    if elastic:
        elastic.note(
            "The job runs at its initial size, and neither grows nor shrinks. No PET_RDZV_ variable is set."
        )
    processes = (spec["nprocPerNode"] or elastic["nProcPerNode"]).becomes("env.PET_NPROC_PER_NODE")
    # Muster's default is one for each GPU, which is what `auto` is for.
    count = "" if processes.text() == "auto" else processes.text()
    if count.isdecimal() and count != "1":
        processes.note("torchrun starts that many. Without torchrun, WORLD_SIZE counts replicas.")
    return without_blanks({"PET_NPROC_PER_NODE": count, "PET_MAX_RESTARTS": elastic["maxRestarts"].text()})
