"""Snapshots written with the amounts that users type."""

from collections import defaultdict

from muster.scheduler import plan
from muster.scheduler.snapshot import (
    Cluster,
    Device,
    Holding,
    Node,
    Request,
    Role,
    Snapshot,
    WaitingClass,
    WaitingJob,
)
from muster.specs.quantities import parse_amount
from muster.specs.queues import QueueSettings


def amounts(**typed):
    return {resource: parse_amount(resource, amount) for resource, amount in typed.items()}


def node(name="n", *, gpu=0, fpga=0, cpu=64, memory="512Gi", busy=(), external=None, used=None, up=True):
    """`busy` lists the GPUs that Muster has given out, and `external` says who has others."""
    gpus = [Device("gpu", str(n), n in busy, (external or {}).get(n, "")) for n in range(gpu)]
    fpgas = [Device("fpga", f"0000:{n:02}") for n in range(fpga)]
    return Node(name, amounts(cpu=cpu, memory=memory), amounts(**used or {}), gpus + fpgas, up)


def nodes_with_free(*free, gpu=4):
    return [node(f"n{number}", gpu=gpu, busy=range(count, gpu)) for number, count in enumerate(free)]


def role(name="worker", replicas=1, **size):
    return Role(name, replicas, amounts(**size))


def job(*roles, queue="a", owner="ada", cluster="lab", priority=0, **one_role):
    return Request(f"root.{queue}", owner, cluster, roles or (role(**one_role),), priority)


def held(queue="a", owner="ada", jobs=1, **resources):
    return Holding(f"root.{queue}", owner, jobs, amounts(**resources))


def snapshot(nodes, *jobs, queues=None, holdings=(), outage=""):
    """Jobs are numbered from 1. Equal ones form a class, which takes the number of its first."""
    settings = defaultdict(QueueSettings)
    settings |= {f"root.{path}": QueueSettings.parse(data) for path, data in (queues or {}).items()}
    classes = []
    for position, request in enumerate(jobs):
        if request not in jobs[:position]:
            members = [WaitingJob(number) for number, other in enumerate(jobs, 1) if other == request]
            classes.append(WaitingClass(position + 1, request, len(members), members))
    return Snapshot(settings, {"lab": Cluster(nodes, outage)}, holdings, classes)


def started(*args, **kwargs):
    return [start.job for start in plan(snapshot(*args, **kwargs)).starts]
