from collections.abc import Mapping

from muster.specs.frameworks.base import WORKER, Framework, Peers
from muster.specs.launch import Member


class Jax(Framework):
    name = "jax"
    roles = (WORKER,)
    owned_variables = frozenset(
        {"COORDINATOR_ADDRESS", "COORDINATOR_PORT", "NUM_PROCESSES", "PROCESS_ID", "JAX_COORDINATOR_ADDRESS"}
    )

    def environment(self, member: Member, peers: Peers) -> Mapping[str, object]:
        coordinator = peers.addresses[WORKER][0]
        return {
            "COORDINATOR_ADDRESS": coordinator.host,
            "COORDINATOR_PORT": coordinator.port,
            "NUM_PROCESSES": peers.spec.task_count,
            "PROCESS_ID": member.index,
            "JAX_COORDINATOR_ADDRESS": coordinator,
            # It would otherwise listen on every interface.
            **({"JAX_COORDINATOR_BIND_ADDRESS": coordinator} if peers.on_one_machine else {}),
        }
