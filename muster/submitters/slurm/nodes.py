"""Reports a partition's nodes, with what jobs from outside Muster hold there."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

from muster.specs.gpu_models import is_mig
from muster.specs.host_lists import host_names
from muster.specs.quantities import CPU, GPU, MEMORY, MIB, WHOLE
from muster.submitters.protocol import DeviceReport, Finding, NodeReport
from muster.submitters.slurm.config_checks import what_holds
from muster.submitters.slurm.controller import Controller, Holding, SlurmJob, SlurmNode

_HOLDING = {"RUNNING", "CONFIGURING", "SUSPENDED", "STOPPED", "SIGNALING", "RESIZING", "COMPLETING"}
_SILENT = {"DOWN", "NOT_RESPONDING", "UNKNOWN", "FUTURE"}
_CLOSED = {
    *("DRAIN", "FAIL", "INVALID_REG", "MAINTENANCE", "RESERVED", "BLOCKED"),
    *("REBOOT_REQUESTED", "REBOOT_ISSUED", "POWER_DOWN", "POWERING_DOWN"),
}
_WAKES_FOR_A_JOB = {"POWERED_DOWN", "POWERING_UP"}
_PARTS_OF_GPUS = ("shard", "mps")
_MOST_DEVICES = 256
"""A gres with a higher count is an amount, such as of disk space."""

_Outside = Sequence[tuple[SlurmJob, Holding]]


def node_reports(controller: Controller, is_own: Callable[[SlurmJob], bool]) -> list[NodeReport]:
    nodes = controller.nodes()
    others = {
        job: names
        for job in controller.jobs().by_id.values()
        if job.state in _HOLDING and not is_own(job) and (names := nodes.keys() & host_names(job.node_list))
    }
    # A node's own totals would include Muster's jobs, as they were at another moment than the list's.
    holdings = controller.holdings({job.id: names for job, names in others.items()}) if others else {}
    outside = defaultdict(list)
    for job, names in others.items():
        for name in names & holdings.get(job.id, {}).keys():
            outside[name].append((job, holdings[job.id][name]))
    state = controller.partition()["State"]
    closed = "" if state == "UP" else f"Slurm's partition {controller.settings.partition} is {state}."
    enforcement = list(what_holds(controller.config()))
    return [_report(node, outside[name], closed, enforcement) for name, node in nodes.items()]


def why_unusable(node: SlurmNode) -> str:
    """The states that keep jobs off the node, with Slurm's reason. Empty if there are none."""
    states = "+".join(sorted(node.states & _CLOSED | _silent_states(node)))
    return f"{states}: {node.reason}" if states and node.reason else states


def _silent_states(node: SlurmNode) -> frozenset[str]:
    return node.states & ({"DOWN"} if node.states & _WAKES_FOR_A_JOB else _SILENT)


def _report(node: SlurmNode, outside: _Outside, closed: str, enforcement: Sequence[Finding]) -> NodeReport:
    cores = sum(holding.threads for _, holding in outside) // node.threads_per_core
    external = {
        CPU: min(cores * node.cpus_per_core, node.cpus) * WHOLE,
        MEMORY: min(sum(holding.mebibytes for _, holding in outside), node.mebibytes) * MIB,
    }
    why = why_unusable(node)
    return NodeReport(
        name=node.name,
        capacity={CPU: node.cpus * WHOLE, MEMORY: node.mebibytes * MIB},
        devices=list(_devices(node, outside)),
        labels=dict.fromkeys(node.features, "true"),
        up=not _silent_states(node),
        cordoned=bool(node.states & _CLOSED or closed),
        note=f"In Slurm it is {why}" if why else closed,
        enforcement=enforcement,
        external={resource: amount for resource, amount in external.items() if amount},
    )


def _devices(node: SlurmNode, outside: _Outside) -> Iterator[DeviceReport]:
    for (kind, its_type), count in node.gres.items():
        if kind in _PARTS_OF_GPUS or count > _MOST_DEVICES:
            continue
        users = [job.user for job, holding in outside for _ in range(_count(holding, kind, its_type))]
        for index in range(count):
            yield DeviceReport(
                kind=kind,
                address=f"{its_type}:{index}" if its_type else str(index),
                model=gpu_model(its_type) if kind == GPU else its_type,
                external_user=users[count - 1 - index] if count - 1 - index < len(users) else "",
            )


def _count(holding: Holding, kind: str, its_type: str) -> int:
    """A part of a GPU keeps Slurm from giving out the whole. Jobs may have parts of the same one, or not."""
    has_part = any(name in _PARTS_OF_GPUS and of in ("", its_type) for name, of in holding.gres)
    return holding.gres.get((kind, its_type), 0) + (kind == GPU and has_part)


def gpu_model(its_type: str) -> str:
    """Slurm's type for a MIG slice, such as a100_1g.5gb, has only the profile to show what it is."""
    return f"{its_type} MIG" if re.search(r"\dg\.\d+gb", its_type) and not is_mig(its_type) else its_type


def gpu_type(address: str) -> str:
    """Slurm's type of the device at this address, or "" if it has none."""
    return address.rpartition(":")[0]


def gres_option(devices: Mapping[str, Sequence[str]]) -> str:
    """The value of --gres that gets devices of the same types as these."""
    counts = Counter((kind, gpu_type(address)) for kind in devices for address in devices[kind])
    return ",".join(":".join(filter(None, (*gres, str(count)))) for gres, count in sorted(counts.items()))
