from collections.abc import Mapping, Sequence

from muster.specs.errors import Malformed, Problem, suggest
from muster.specs.frameworks.base import Framework
from muster.specs.job import JobSpec
from muster.specs.launch import Address, Member
from muster.specs.quantities import GPU

MASTER, WORKER = ROLES = ("master", "worker")


class PyTorch(Framework):
    """One set of variables serves plain `torch.distributed`, and `torchrun`, which reads the PET_ ones."""

    owned_variables = frozenset(
        {"MASTER_ADDR", "MASTER_PORT", "RANK", "WORLD_SIZE"}
        | {"PET_MASTER_ADDR", "PET_MASTER_PORT", "PET_NODE_RANK", "PET_NNODES"}
    )

    def check(self, spec: JobSpec) -> JobSpec:
        roles, problems = {}, []
        for typed, role in spec.roles.items():
            name, field = typed.lower(), f"roles.{typed}"
            if name not in ROLES:
                problems.append(Problem(field, f"A pytorch job has no such role. {suggest(name, ROLES)}"))
            elif name in roles:
                problems.append(Problem(field, f"The role '{name}' is given twice. Keep one."))
            elif name == MASTER and role.replicas != 1:
                problems.append(Problem(f"{field}.replicas", "There is one master. Make the others workers."))
            roles[name] = role
        if problems:
            raise Malformed(*problems)
        return spec.model_copy(update={"roles": {name: roles[name] for name in ROLES if name in roles}})

    def environment(
        self, spec: JobSpec, member: Member, peers: Mapping[str, Sequence[Address]]
    ) -> dict[str, str]:
        has_master = MASTER in peers
        leader = peers[MASTER if has_master else WORKER][0]
        rank = member.index + (has_master and member.role == WORKER)
        gpus = len(member.devices.get(GPU, ()))
        variables = {
            "MASTER_ADDR": leader.host,
            "MASTER_PORT": leader.port,
            "RANK": rank,
            "WORLD_SIZE": spec.task_count,
            "PET_MASTER_ADDR": leader.host,
            "PET_MASTER_PORT": leader.port,
            "PET_NODE_RANK": rank,
            "PET_NNODES": spec.task_count,
            "PET_NPROC_PER_NODE": max(gpus, 1),
        }
        # Trainers that start their own process per GPU take LOCAL_RANK as a sign that it was done for them.
        if gpus <= 1:
            variables["LOCAL_RANK"] = 0
        # Left alone, gloo picks the interface that the host's name resolves to, which may be none.
        if leader.host == "127.0.0.1":
            variables["GLOO_SOCKET_IFNAME"] = "lo"
        return {name: str(value) for name, value in variables.items()}

    def deciding_roles(self, spec: JobSpec) -> set[str]:
        return {MASTER if MASTER in spec.roles else WORKER}
