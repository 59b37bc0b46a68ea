"""Submits, lists and kills Muster's applications through the ResourceManager's REST API."""

import re
import time
from dataclasses import dataclass
from typing import Self

import httpx

from muster.submitters.protocol import Refused, TurnedAway, Unreachable
from muster.submitters.yarn.attempt_records import Container
from muster.submitters.yarn.rest_client import CLUSTER, Object, Rest, as_list, diagnostics_of

SERVICES = "/app/v1/services"
_LIVE = ("NEW", "NEW_SAVING", "SUBMITTED", "ACCEPTED", "RUNNING")
# A submit can be slow: if its framework tarball is not in place, YARN first copies every jar.
_SUBMIT_TIMEOUT = httpx.Timeout(45, connect=3)
_TRIAL_SECONDS = 10
_EMPTY: Object = {
    "application-name": "muster-queue-check",
    "application-type": "muster-queue-check",
    "unmanaged-AM": True,
    "am-container-spec": {},
}
_MASTER = re.compile(r"//([^/]+)/node/containerlogs/(container_(?:e\d+_)?(\d+_\d+)_(\d+)_\d+)")
_TRANSIENT = re.compile(r"already has|cannot accept submission|maximum.*applications", re.IGNORECASE)
_PERMANENT = re.compile(
    r"queue|larger than|greater than|Invalid|Unknown resource|Permission denied", re.IGNORECASE
)


@dataclass(frozen=True, kw_only=True)
class Application:
    id: str
    user: str
    state: str
    final_status: str
    diagnostics: str
    launched_at: float | None
    finished_at: float | None
    master: Container | None
    attempt: str

    @classmethod
    def parse(cls, raw: Object) -> Self:
        found = _MASTER.search(raw.get("amContainerLogs") or "")
        return cls(
            id=raw["id"],
            user=raw["user"],
            state=raw["state"],
            final_status=raw["finalStatus"],
            diagnostics=raw.get("diagnostics") or "",
            launched_at=raw.get("launchTime", 0) / 1000 or None,
            finished_at=raw["finishedTime"] / 1000 or None,
            master=found and Container(id=found[2], node=found[1].rpartition(":")[0], manager=found[1]),
            attempt=f"appattempt_{found[3]}_{int(found[4]):06}" if found else "",
        )

    @property
    def is_live(self) -> bool:
        return self.state in _LIVE


def refusal_in(diagnostics: str) -> Refused | TurnedAway:
    """Choose `Refused` or `TurnedAway` by YARN's message, since it answers 500 to nearly every error."""
    words = re.sub(r"^Failed to submit \S+ to YARN : |(\w+\.)+\w*Exception: ", "", diagnostics.strip())
    permanent = _PERMANENT.search(words) and not _TRANSIENT.search(words)
    return (Refused if permanent else TurnedAway)(f"YARN said: {words}")


class Applications:
    def __init__(self, rest: Rest, fingerprint: str) -> None:
        self._rest = rest
        self._prefix = f"muster-{fingerprint}-"

    def name_of(self, key: str) -> str:
        return self._prefix + key

    def live(self) -> dict[str, Application]:
        return self._listed(states=",".join(_LIVE))

    def find(self, key: str) -> Application | None:
        return self._listed(applicationTags=f"name: {self.name_of(key)}").get(key)

    def _listed(self, **query: str) -> dict[str, Application]:
        query |= {"applicationTypes": "yarn-service", "deSelects": "resourceRequests"}
        rows = as_list(self._rest.get(f"{CLUSTER}/apps", query=query)["apps"], "app")
        own_rows = (row for row in rows if row["name"].startswith(self._prefix))
        return {row["name"].removeprefix(self._prefix): Application.parse(row) for row in own_rows}

    def containers(self, application: Application) -> list[Object]:
        """List the application's containers that have resources. Just after a failover some are missing."""
        if not (application.is_live and application.attempt):
            return []
        route = f"{CLUSTER}/apps/{application.id}/appattempts/{application.attempt}/containers"
        return as_list(self._rest.get(route, user=application.user), "container")

    def instances(self, key: str, user: str) -> dict[str, Object]:
        """Ask the application master for the service's containers, by component instance name."""
        service = self._rest.get(f"{SERVICES}/{self.name_of(key)}", user=user)
        containers = (
            container
            for component in as_list(service, "components")
            for container in as_list(component, "containers")
        )
        return {
            container["component_instance_name"]: container
            for container in containers
            if container.get("bare_host")
        }

    def submit(self, service: Object, user: str) -> None:
        reply = self._rest.call("POST", SERVICES, body=service, user=user, timeout=_SUBMIT_TIMEOUT)
        if reply.status_code in (404, 405):
            raise Refused("YARN Services is off. Its admin can set yarn.webapp.api-service.enable to true.")
        if reply.status_code in (401, 403):
            raise Refused(f"YARN does not let the user {user} submit: {diagnostics_of(reply)}")
        if reply.status_code in (502, 503, 504):
            raise Unreachable(f"The ResourceManager did not answer: {diagnostics_of(reply)}")
        if not reply.is_success:
            raise refusal_in(diagnostics_of(reply))

    def try_queue(self, queue: str | None, user: str) -> None:
        """Raise what `submit` would if the queue refuses the user, but leak nothing in the ResourceManager.

        When YARN refuses a service it deletes it, at the cost that `service_files` describes. So this submits
        a plain application without a master, which takes no resources, and kills it.
        """
        try:
            if reason := self._refusal_of_an_empty_application(queue, user):
                raise refusal_in(reason)
        except (Unreachable, httpx.HTTPStatusError) as error:
            raise TurnedAway(f"Muster could not check the YARN queue: {error}") from None

    def _refusal_of_an_empty_application(self, queue: str | None, user: str) -> str | None:
        made = self._rest.call("POST", f"{CLUSTER}/apps/new-application", user=user).raise_for_status()
        route = f"{CLUSTER}/apps/{(application_id := made.json()['application-id'])}"
        body = _EMPTY | {"application-id": application_id} | ({"queue": queue} if queue else {})
        if not (reply := self._rest.call("POST", f"{CLUSTER}/apps", body=body, user=user)).is_success:
            return diagnostics_of(reply)
        deadline = time.monotonic() + _TRIAL_SECONDS
        while (trial := Application.parse(self._rest.get(route, user=user)["app"])).is_live:
            if time.monotonic() > deadline:
                raise Unreachable(f"{application_id} is still {trial.state}.")
            if trial.state == "ACCEPTED":
                self.kill(trial, "It only checked that the queue takes applications.")
            time.sleep(0.1)
        return trial.diagnostics if trial.state == "FAILED" else None

    def kill(self, application: Application, why: str) -> None:
        route, body = f"{CLUSTER}/apps/{application.id}/state", {"state": "KILLED", "diagnostics": why}
        reply = self._rest.call("PUT", route, body=body, user=application.user)
        if not reply.is_success and reply.status_code != 404:
            raise OSError(f"YARN would not kill {application.id}: {diagnostics_of(reply)}")
