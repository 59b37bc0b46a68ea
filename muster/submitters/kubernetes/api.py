"""Calls to the API server, as plain JSON: the client's models would cost five times the CPU."""

import json
import re
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from kubernetes import client, config
from urllib3 import BaseHTTPResponse
from urllib3.exceptions import HTTPError, ReadTimeoutError

from muster.submitters.kubernetes.settings import KubernetesSettings
from muster.submitters.protocol import Unreachable

CONNECT_SECONDS = 3
ANSWER_SECONDS = 15
PAGE_SIZE = 500
# Each running task's log takes one.
CONNECTIONS_KEPT = 4096

Object = dict[str, Any]
Query = Mapping[str, str | int]

_GROUPS = {
    "leases": "/apis/coordination.k8s.io/v1",
    "sparkapplications": "/apis/sparkoperator.k8s.io/v1beta2",
}
_FORBIDDEN = re.compile(r'User "(.*)" cannot (\w+) resource "(.*?)"(?:.* in the namespace "(.*)")?')


class Rejected(Exception):
    """The server understood, and said no."""

    def __init__(self, status: int, words: str) -> None:
        lacking = _FORBIDDEN.search(words) if status == 403 else None
        if lacking:
            user, verb, resource, namespace = lacking.groups()
            where = f"in the namespace {namespace}" if namespace else "across the cluster"
            words = f"Muster's account, {user}, has no permission to {verb} {resource} {where}."
        super().__init__(words)
        self.status, self.lacks_permission = status, bool(lacking)


def path_of(kind: str, namespace: str = "", name: str = "") -> str:
    group = _GROUPS.get(kind, "/api/v1")
    return "/".join(filter(None, [group, namespace and f"namespaces/{namespace}", kind, name]))


def selector(labels: Mapping[str, str]) -> str:
    return ",".join(f"{key}={value}" for key, value in labels.items())


class Api:
    def __init__(self, settings: KubernetesSettings) -> None:
        self._settings, self._lock = settings, threading.Lock()
        self._client: client.ApiClient | None = None

    def _connected(self) -> client.ApiClient:
        with self._lock:
            self._client = self._client or client.ApiClient(_configuration(self._settings))
            return self._client

    def _forget_credentials(self) -> None:
        with self._lock:
            self._client = None

    def call(
        self,
        method: str,
        path: str,
        body: Object | None = None,
        *,
        patience: float = ANSWER_SECONDS,
        **query: str | int,
    ) -> Object:
        with self.open(method, path, body, query, patience) as response:
            return dict(json.loads(response.data))

    def call_unless(self, status: int, method: str, path: str, body: Object | None = None) -> Object | None:
        """None if it is rejected with that status: 404 for what is gone, or 409 for what is there already."""
        try:
            return self.call(method, path, body)
        except Rejected as rejection:
            if rejection.status != status:
                raise
            return None

    def pages(self, path: str, query: Query) -> Iterator[Object]:
        more: Query = {}
        while True:
            yield (
                page := self.call(
                    "GET", path, None, patience=ANSWER_SECONDS, limit=PAGE_SIZE, **query, **more
                )
            )
            if not (token := page["metadata"].get("continue")):
                return
            more = {"continue": token}

    @contextmanager
    def open(
        self, method: str, path: str, body: Object | None, query: Query, patience: float
    ) -> Iterator[BaseHTTPResponse]:
        """`patience` is the longest silence."""
        api = self._connected()
        # A custom resource takes no strategic merge.
        merge = "merge" if path.startswith(_GROUPS["sparkapplications"]) else "strategic-merge"
        kind = f"application/{merge}-patch+json" if method == "PATCH" else "application/json"
        _, url, headers, *_ = api.param_serialize(
            method,
            path,
            query_params=list(query.items()),
            header_params={"Content-Type": kind},
            auth_settings=["BearerToken"],
        )
        try:
            response = api.call_api(method, url, headers, body, None, (CONNECT_SECONDS, patience)).response
            try:
                if response.status >= 400:
                    raise self._failure(response)
                yield response
            finally:
                response.close()
                response.release_conn()
        except HTTPError as error:
            cause = getattr(error, "reason", None) or error
            why = "it is silent" if isinstance(cause, ReadTimeoutError) else cause.__cause__ or cause
            raise Unreachable(
                f"The API server at {api.configuration.host} does not answer: {why}."
            ) from error

    def _failure(self, response: BaseHTTPResponse) -> Exception:
        words, reason = response.data.decode(errors="replace")[:2000], None
        with suppress(ValueError, KeyError, TypeError):
            status = json.loads(response.data)
            words, reason = status["message"], status.get("reason")
        if response.status == 401:
            # They may have been renewed in the file.
            self._forget_credentials()
            return Unreachable("The API server does not accept Muster's credentials.")
        # A conflict, as over a ResourceQuota's count, is a 409 too, but the object was not made.
        is_busy = response.status in (408, 429) or reason == "Conflict"
        if is_busy or (response.status >= 500 and "webhook" not in words):
            return Unreachable(f"The API server answered {response.status}: {words}")
        return Rejected(response.status, words)

    def close(self) -> None:
        if self._client:
            self._client.close()


def _configuration(settings: KubernetesSettings) -> client.Configuration:
    configuration = client.Configuration()
    try:
        if settings.kubeconfig:
            file = Path(settings.kubeconfig).expanduser()
            file.stat()
            config.load_kube_config(str(file), settings.context, configuration, persist_config=False)
        else:
            config.load_incluster_config(configuration)
    except Exception as error:
        if settings.kubeconfig:
            # A YAML error quotes the file, which holds credentials.
            plain = isinstance(error, OSError | config.ConfigException)
            why = str(error).rstrip(".") if plain else "it is not a valid kubeconfig"
            raise Unreachable(f"The kubeconfig {settings.kubeconfig} cannot be used: {why}.") from None
        raise Unreachable(
            f"Muster is not running in a pod, and the cluster has no kubeconfig. {error}"
        ) from None
    configuration.retries = 0
    configuration.connection_pool_maxsize = CONNECTIONS_KEPT
    return configuration


def lines(chunks: Iterable[bytes], longest: float = float("inf")) -> Iterator[bytes]:
    """With their newlines. A longer line comes in pieces."""
    rest = b""
    for chunk in chunks:
        *whole, rest = (rest + chunk).split(b"\n")
        yield from (line + b"\n" for line in whole)
        if len(rest) > longest:
            yield rest
            rest = b""
    if rest:
        yield rest
