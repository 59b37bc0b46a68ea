"""Frameworks, and the two things done with one: preparing a job and rendering an attempt."""

import json
from collections import defaultdict
from collections.abc import Mapping

from muster.specs.errors import Malformed, quoted, suggest
from muster.specs.frameworks.base import Framework
from muster.specs.frameworks.pytorch import PyTorch
from muster.specs.job import JobSpec, task_name
from muster.specs.launch import Address, Gang, Launch, Member, TaskLaunch
from muster.specs.quantities import GPU

FRAMEWORKS: Mapping[str, Framework] = {"generic": Framework(), "pytorch": PyTorch()}
_NOT_YET = ("tensorflow", "mxnet", "jax", "xgboost", "spark")
_OWNED_BY_MUSTER = frozenset(
    {"MUSTER_JOB_ID", "MUSTER_ATTEMPT", "MUSTER_ROLE", "MUSTER_INDEX", "MUSTER_HOSTS", "MUSTER_DEVICES"}
    | {"CUDA_VISIBLE_DEVICES"}
)


def prepare(spec: JobSpec) -> tuple[JobSpec, list[str]]:
    """The job as it will be stored, with notes on what was dropped from it."""
    name = spec.framework.lower()
    if name in _NOT_YET:
        raise Malformed.at("framework", f"{name} is not supported yet. Use {' or '.join(FRAMEWORKS)}.")
    if name not in FRAMEWORKS:
        raise Malformed.at("framework", f"There is no framework {quoted(name)}. {suggest(name, FRAMEWORKS)}")
    spec = FRAMEWORKS[name].check(spec)
    owned = _OWNED_BY_MUSTER | FRAMEWORKS[name].owned_variables
    notes: list[str] = []

    def without_owned(env: Mapping[str, str], field: str) -> dict[str, str]:
        notes.extend(
            f"{field}.{key} was dropped: Muster sets it for each task." for key in env if key in owned
        )
        return {key: value for key, value in env.items() if key not in owned}

    env = without_owned(spec.env, "env")
    roles = {
        role_name: role.model_copy(update={"env": without_owned(role.env, f"roles.{role_name}.env")})
        for role_name, role in spec.roles.items()
    }
    return spec.model_copy(update={"framework": name, "env": env, "roles": roles}), notes


def render(spec: JobSpec, gang: Gang, addresses: Mapping[str, Address]) -> Launch:
    framework = FRAMEWORKS[spec.framework]
    peers: defaultdict[str, list[Address]] = defaultdict(list)
    for role, index in spec.tasks():
        peers[role].append(addresses[task_name(role, index)])
    hosts = json.dumps({role: list(map(str, members)) for role, members in peers.items()})

    def task(member: Member) -> TaskLaunch:
        role = spec.roles[member.role]
        offered = framework.environment(spec, member, peers)
        owned = {name: value for name, value in offered.items() if name in framework.owned_variables}
        identity = {
            "MUSTER_JOB_ID": str(gang.job_id),
            "MUSTER_ATTEMPT": str(gang.attempt),
            "MUSTER_ROLE": member.role,
            "MUSTER_INDEX": str(member.index),
            "MUSTER_HOSTS": hosts,
            "MUSTER_DEVICES": json.dumps(member.devices),
            "CUDA_VISIBLE_DEVICES": ",".join(member.devices.get(GPU, ())),
        }
        return TaskLaunch(
            member=member,
            argv=spec.argv(member.role),
            env=spec.env | role.env | owned | identity,
            # Python would otherwise hold back its output, and the log would not be live.
            default_env={"PYTHONUNBUFFERED": "1"} | offered,
            image=role.image or spec.image,
            workdir=spec.workdir,
        )

    return Launch(gang=gang, tasks=[task(member) for member in gang.members], grace=spec.grace)
