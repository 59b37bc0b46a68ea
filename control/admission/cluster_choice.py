"""Chooses a job's cluster, from its `cluster`, its `nodes` and its queue."""

from collections.abc import Sequence

from control.pool.pool_state import PoolState
from muster.specs.errors import CannotRun, quoted, suggest
from muster.specs.job import JobSpec
from muster.specs.queue_inheritance import inherited


def choose_cluster(spec: JobSpec, queue: str, pool_state: PoolState) -> str:
    clusters = pool_state.clusters
    preferred = spec.cluster or inherited(pool_state.tree.settings, queue, "cluster")
    if preferred and preferred not in clusters:
        message = f"There is no cluster {quoted(preferred)}. {suggest(preferred, clusters)}"
        raise CannotRun.at("cluster", message)
    if not spec.nodes:
        return preferred or next(iter(clusters))
    holders = _clusters_with(spec.nodes, pool_state)
    if preferred in holders:
        return str(preferred)
    if not holders:
        raise CannotRun.at("nodes", _no_cluster_has(spec.nodes, spec.cluster, pool_state))
    where = f"{quoted(spec.nodes[0])} is a node of {' and of '.join(holders)}"
    if spec.cluster:
        raise CannotRun.at("nodes", f"{where}, but the job's cluster is {spec.cluster}.")
    if len(holders) > 1:
        raise CannotRun.at("cluster", f"{where}. Say which cluster to use.")
    return holders[0]


def _clusters_with(nodes: Sequence[str], pool_state: PoolState) -> list[str]:
    return [name for name, known in pool_state.nodes.items() if all(node in known for node in nodes)]


def _no_cluster_has(nodes: Sequence[str], cluster: str | None, pool_state: PoolState) -> str:
    if not (unknown := next((node for node in nodes if not _clusters_with([node], pool_state)), None)):
        return "These nodes are in different clusters, and a job runs on one."
    searched = {name: known for name, known in pool_state.nodes.items() if cluster in (None, name)}
    if unknown.isdigit():
        advice = "This takes names. The number of tasks is a role's replicas, or --workers."
    else:
        advice = suggest(unknown, (node for known in searched.values() for node in known))
    silent = next((name for name, known in searched.items() if not known), None)
    return f"There is no node {quoted(unknown)}. {advice}" + (
        f" The cluster {silent} has reported no nodes." if silent else ""
    )
