"""This installation's pods as the API server has them now, and the changes made to them."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from muster.submitters.kubernetes import names, pods
from muster.submitters.kubernetes.api import Api, Object, path_of
from muster.submitters.kubernetes.pods import Pod
from muster.submitters.kubernetes.settings import KubernetesSettings

T = TypeVar("T")

AT_ONCE = 8


class OwnPods:
    def __init__(self, api: Api, settings: KubernetesSettings, owner: str) -> None:
        self._api, self.settings, self.owner = api, settings, owner

    def digest(self, raw: Object, before: Pod | None = None) -> Pod:
        return pods.digest(raw, before, self.settings.resources)

    def listed(self, *conditions: str) -> list[Object]:
        query = {"labelSelector": ",".join([f"{names.OWNER}={self.owner}", *conditions])}
        return [raw for page in self._api.pages(path_of("pods"), query) for raw in page["items"]]

    def fresh(self, *conditions: str) -> list[Pod]:
        return list(map(self.digest, self.listed(*conditions)))

    def delete_all(self, key: str, seconds: int) -> None:
        left = (pod for pod in self.fresh(f"{names.KEY}={key}") if not pod.report.gone)
        each(
            lambda pod: self.delete(pod, seconds),
            [pod for pod in left if pod.grace is None or pod.grace > seconds],
        )

    def delete(self, pod: Pod, grace: int | None) -> None:
        if pod.grace is None:
            self.annotate(pod, names.DELETED, names.AFTER_EXIT if pod.log_is_over else names.TO_STOP)
        self._api.call_unless(404, "DELETE", pod.path, {"gracePeriodSeconds": grace})

    def annotate(self, pod: Pod, name: str, value: str) -> None:
        self._api.call_unless(404, "PATCH", pod.path, {"metadata": {"annotations": {name: value}}})


def each(call: Callable[[T], object], items: Sequence[T]) -> None:
    """After the first failure, no more calls begin."""
    with ThreadPoolExecutor(AT_ONCE) as pool:
        list(pool.map(call, items))
