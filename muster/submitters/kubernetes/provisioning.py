"""Making and removing the placeholder pods for which an autoscaler adds nodes."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial

from muster.submitters.kubernetes import gangs, names
from muster.submitters.kubernetes.api import Api, Rejected, path_of
from muster.submitters.kubernetes.own_pods import OwnPods, each
from muster.submitters.kubernetes.placeholders import placeholder_pods
from muster.submitters.kubernetes.pods import Pod
from muster.submitters.kubernetes.settings import KubernetesSettings
from muster.submitters.protocol import Demand


class Provisioner:
    def __init__(self, api: Api, settings: KubernetesSettings, pods: OwnPods) -> None:
        self._api, self._settings, self._pods = api, settings, pods

    def provision(self, demands: Sequence[Demand]) -> Mapping[int, str]:
        own, wanted = self._pods.fresh(), {demand.job_id for demand in demands}
        placeholders = [pod for pod in own if pod.placeholder_for]
        self._remove(pod for pod in placeholders if pod.placeholder_for not in wanted)
        # A new placeholder could take the place that is planned for one of them.
        if not demands or gangs.unbound(own):
            return {}
        there, label = {pod.name for pod in placeholders}, self._settings.gpu_model_label
        picky = any(role.gpu_model for demand in demands for role in demand.spec.roles.values())
        pages = self._api.pages(path_of("nodes"), {"labelSelector": label}) if picky else ()
        models = {node["metadata"]["labels"][label] for page in pages for node in page["items"]}
        refusals = {}
        for demand in demands:
            path = path_of("pods", demand.tailoring.details["namespace"])
            missing = [
                pod
                for pod in placeholder_pods(demand, self._settings, self._pods.owner, models)
                if pod["metadata"]["name"] not in there
            ]
            try:
                each(partial(self._api.call_unless, 409, "POST", path), missing)
            except Rejected as rejection:
                refusals[demand.job_id] = str(rejection)
        return refusals

    def clear_the_way(self, job_id: int | None, planned_nodes: set[str]) -> None:
        """All of a job's placeholders go, since one that is pending would take the room of one that went."""
        placeholders = self._pods.fresh(names.PLACEHOLDER) if self._settings.grows else []
        jobs = {job_id, *(pod.placeholder_for for pod in placeholders if pod.node in planned_nodes)}
        for bound in (False, True):
            self._remove(
                pod for pod in placeholders if pod.placeholder_for in jobs and bool(pod.node) == bound
            )

    def _remove(self, placeholders: Iterable[Pod]) -> None:
        each(lambda pod: self._api.call_unless(404, "DELETE", pod.path), list(placeholders))
