"""This process's one submitter for each cluster."""

import threading
from collections.abc import Mapping
from typing import Any

from django.conf import settings

from clusters.models import Cluster
from muster.specs.clusters import ClusterSpec
from muster.submitters.protocol import Context, Submitter
from muster.submitters.registry import BrokenPlugin, load_submitter

_lock = threading.Lock()
_submitters: dict[str, Submitter] = {}


def submitter_for(cluster: Cluster) -> Submitter:
    """Raises `BrokenPlugin`."""
    with _lock:
        if cluster.name not in _submitters:
            _submitters[cluster.name] = _build(cluster)
        return _submitters[cluster.name]


def _build(cluster: Cluster) -> Submitter:
    plugin = load_submitter(cluster.submitter)
    context = Context(
        state_dir=settings.MUSTER_DATA / "submitters" / cluster.submitter,
        work_dir=settings.MUSTER_DATA / "work",
        log_size=settings.MUSTER_LIMITS.log_size,
    )
    try:
        return plugin(plugin.settings_model.parse(cluster.settings), context)
    except Exception as error:
        raise BrokenPlugin(f"The submitter '{cluster.submitter}' failed to start: {error}") from error


def common_settings(entry: Mapping[str, Any]) -> ClusterSpec:
    """The keys that every cluster has, readable even while its plugin is broken."""
    return ClusterSpec.parse({k: v for k, v in entry.items() if k in ClusterSpec.model_fields})


def close_submitters() -> None:
    with _lock:
        while _submitters:
            _submitters.popitem()[1].close()
