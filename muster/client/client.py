import json
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import date
from math import inf
from typing import Any, Self, TypeVar
from urllib.parse import quote

import httpx

from muster.client.discovery import find_server
from muster.client.errors import ApiError, ClientError, Unavailable
from muster.specs import replies
from muster.specs.job import JobSpec
from muster.specs.queues import QueuesDocument

Reply = TypeVar("Reply", bound=replies.Reply)
Result = TypeVar("Result")
JobDocument = JobSpec | Mapping[str, Any]

POLL_SECONDS = 0.25
_LOOPBACK = ("127.0.0.1", "localhost", "::1")
_PROXY_ERRORS = (502, 503, 504)


class Client:
    """`url` and `token` default to MUSTER_URL and MUSTER_TOKEN, then to the server that this user started.

    `wait` and `follow` ride out a restart of the server, for up to `patience` seconds.
    """

    def __init__(
        self, url: str | None = None, token: str | None = None, *, timeout: float = 60, patience: float = 600
    ) -> None:
        self.url, token = find_server(url, token)
        self.patience = patience
        self.on_outage: Callable[[Unavailable], None] = lambda error: None
        try:
            base = httpx.URL(f"{self.url}/api/v1/")
        except httpx.InvalidURL as error:
            raise ClientError(f"{self.url!r} is not a URL: {error}.") from None
        self._http = httpx.Client(
            base_url=base,
            headers={"Authorization": f"Bearer {token}"},
            timeout=timeout,
            # A proxy from the environment could not reach this machine's loopback, and would get the token.
            trust_env=base.host not in _LOOPBACK,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    def submit(self, job: JobDocument, *, idempotency_key: str | None = None) -> replies.Job:
        return replies.Job.model_validate(self._submit(job, idempotency_key))

    def submit_all(
        self, jobs: Sequence[JobDocument] | Mapping[str, Any], *, idempotency_key: str | None = None
    ) -> list[replies.Job]:
        """All of them, or none. One document may hold several, as a saved `kubectl get` does."""
        reply = self._submit(jobs if isinstance(jobs, Mapping) else list(jobs), idempotency_key)
        return list(map(replies.Job.model_validate, _listed(reply)))

    def _submit(self, body: object, key: str | None) -> Any:
        headers = {"Idempotency-Key": key or uuid.uuid4().hex}
        try:
            return self._call("POST", "jobs/", body, headers=headers)
        except Unavailable:
            # Perhaps only the reply was lost. The key makes asking again safe.
            return self._call("POST", "jobs/", body, headers=headers)

    def preview(self, job: JobDocument) -> replies.Preview:
        """What the next pass would do with it. Nothing is stored."""
        return replies.Preview.model_validate(self._call("POST", "jobs/preview/", job))

    def preview_all(self, jobs: Sequence[JobDocument] | Mapping[str, Any]) -> list[replies.Preview]:
        reply = self._call("POST", "jobs/preview/", jobs if isinstance(jobs, Mapping) else list(jobs))
        return list(map(replies.Preview.model_validate, _listed(reply)))

    def job(self, job_id: int, *, explain: bool = True) -> replies.Job:
        """When polling, `explain=False` spares the server a waiting job's estimate and suggestion."""
        query = {"explain": None if explain else "false"}
        return replies.Job.model_validate(self._call("GET", f"jobs/{job_id}/", query=query))

    def jobs(
        self,
        *,
        state: str | None = None,
        queue: str | None = None,
        owner: str | None = None,
        search: str | None = None,
    ) -> Iterator[replies.JobSummary]:
        """Newest first. `state` is a comma list."""
        seen = set()
        for job in self._list(
            replies.JobSummary, "jobs/", state=state, queue=queue, owner=owner, search=search
        ):
            # A job submitted meanwhile pushes one that was already listed onto the next page.
            if job.id not in seen:
                seen.add(job.id)
                yield job

    def cancel(self, job_id: int) -> replies.Job:
        return replies.Job.model_validate(self._call("POST", f"jobs/{job_id}/cancel/"))

    def hold(self, job_id: int) -> replies.Job:
        return replies.Job.model_validate(self._call("POST", f"jobs/{job_id}/hold/"))

    def release(self, job_id: int) -> replies.Job:
        return replies.Job.model_validate(self._call("POST", f"jobs/{job_id}/release/"))

    def extend(self, job_id: int) -> replies.Job:
        """Keep a job whose GPUs are idle: its idle time counts from now."""
        return replies.Job.model_validate(self._call("POST", f"jobs/{job_id}/extend/"))

    def job_usage(
        self, job_id: int, *, task: str | None = None, attempt: int | None = None
    ) -> replies.History:
        query = {"task": task, "attempt": attempt}
        return replies.History.model_validate(self._call("GET", f"jobs/{job_id}/usage/", query=query))

    def edit_job(self, job_id: int, changes: Mapping[str, Any]) -> replies.Job:
        """For admins: `priority`, `queue` and `time_limit`."""
        return replies.Job.model_validate(self._call("PATCH", f"jobs/{job_id}/", changes))

    def events(self, job_id: int) -> list[replies.Event]:
        return list(self._list(replies.Event, f"jobs/{job_id}/events/"))

    def log(
        self, job_id: int, *, task: str | None = None, attempt: int | None = None, cursor: str | None = None
    ) -> replies.Log:
        """One page. Pass its cursor back for the next."""
        query = {"task": task, "attempt": attempt, "cursor": cursor}
        return replies.Log.model_validate(self._call("GET", f"jobs/{job_id}/logs/", query=query))

    def follow(self, job_id: int, *, task: str | None = None, attempt: int | None = None) -> Iterator[str]:
        """One task's output in one attempt, as it is written, until it is complete."""
        cursor = None
        while True:
            page = self.patiently(self.log, job_id, task=task, attempt=attempt, cursor=cursor)
            cursor = page.cursor
            if page.text:
                yield page.text
            if page.done:
                return
            if not page.text:
                time.sleep(POLL_SECONDS)

    def wait(self, job_id: int, *, timeout: float | None = None) -> replies.Job:
        """The job once it has finished, however it ended. Raises `TimeoutError`."""
        deadline = inf if timeout is None else time.monotonic() + timeout
        while not (job := self._until(deadline, lambda: self.job(job_id, explain=False))).finished:
            if time.monotonic() >= deadline:
                raise TimeoutError(f"Job {job_id} is still {job.state}: {job.reason}")
            time.sleep(POLL_SECONDS)
        return job

    def patiently(self, read: Callable[..., Result], *args: Any, **kwargs: Any) -> Result:
        """Call a method that only reads, again and again while the server is away."""
        return self._until(inf, lambda: read(*args, **kwargs))

    def _until(self, deadline: float, read: Callable[[], Result]) -> Result:
        give_up, told = min(time.monotonic() + self.patience, deadline), False
        while True:
            try:
                return read()
            except Unavailable as error:
                if time.monotonic() >= give_up:
                    raise
                if not told:
                    told = True
                    self.on_outage(error)
                time.sleep(1)

    def queues(self) -> list[replies.Queue]:
        return list(self._list(replies.Queue, "queues/"))

    def edit_queue(self, path: str, settings: Mapping[str, Any]) -> replies.Queue:
        """Only what is named changes, down to one resource of a limit. None clears it."""
        return replies.Queue.model_validate(self._call("PATCH", f"queues/{quote(path, safe='')}/", settings))

    def queue_tree(self) -> dict[str, Any]:
        return dict(self._call("GET", "queue-tree/"))

    def replace_queue_tree(self, document: QueuesDocument | Mapping[str, Any]) -> dict[str, Any]:
        return dict(self._call("PUT", "queue-tree/", document))

    def preview_queue_tree(self, document: QueuesDocument | Mapping[str, Any]) -> replies.QueuesPreview:
        reply = self._call("PUT", "queue-tree/", document, query={"dry_run": "true"})
        return replies.QueuesPreview.model_validate(reply)

    def clusters(self) -> list[replies.Cluster]:
        return list(self._list(replies.Cluster, "clusters/"))

    def nodes(self, *, cluster: str | None = None) -> list[replies.Node]:
        return list(self._list(replies.Node, "nodes/", cluster=cluster))

    def drain(self, node: str, *, cluster: str | None = None) -> replies.Node:
        return self._act_on_node(node, "drain", cluster=cluster)

    def resume(self, node: str, *, cluster: str | None = None, clear_faults: bool = False) -> replies.Node:
        return self._act_on_node(node, "resume", cluster=cluster, clear_faults=clear_faults or None)

    def _act_on_node(self, node: str, action: str, **query: object) -> replies.Node:
        route = f"nodes/{quote(node, safe='')}/{action}/"
        return replies.Node.model_validate(self._call("POST", route, query=query))

    def usage(
        self, *, by: str = "user", since: date | str | None = None, until: date | str | None = None
    ) -> list[replies.UsageRow]:
        """Device-hours by user, queue or model. Both days count, and by default there are 30."""
        return list(self._list(replies.UsageRow, "usage/", by=by, since=since, until=until))

    def me(self) -> replies.User:
        return replies.User.model_validate(self._call("GET", "me/"))

    def create_user(
        self,
        username: str,
        *,
        groups: Sequence[str] = (),
        password: str | None = None,
        is_admin: bool = False,
    ) -> replies.User:
        user = {"username": username, "groups": groups, "password": password, "is_admin": is_admin}
        return replies.User.model_validate(self._call("POST", "users/", user))

    def create_service_account(
        self, username: str, *, groups: Sequence[str] = (), is_admin: bool = False
    ) -> replies.User:
        """For automation. It cannot sign in, and its tokens last until they are revoked."""
        user = {"username": username, "kind": "service", "groups": groups, "is_admin": is_admin}
        return replies.User.model_validate(self._call("POST", "users/", user))

    def edit_user(self, username: str, changes: Mapping[str, Any]) -> replies.User:
        """`groups`, `password`, `is_admin`, `is_active` and `subject`."""
        return replies.User.model_validate(self._call("PATCH", f"users/{quote(username, safe='')}/", changes))

    def create_token(self, username: str, *, name: str | None = None) -> replies.NewToken:
        route = f"users/{quote(username, safe='')}/tokens/"
        return replies.NewToken.model_validate(self._call("POST", route, {"name": name}))

    def tokens(self, username: str) -> list[replies.Token]:
        return list(self._list(replies.Token, f"users/{quote(username, safe='')}/tokens/"))

    def revoke_token(self, username: str, token_id: str) -> None:
        self._call("DELETE", f"users/{quote(username, safe='')}/tokens/{quote(token_id, safe='')}/")

    def sign_in_link(self, username: str) -> str:
        route = f"users/{quote(username, safe='')}/sign-in-link/"
        return replies.SignInLink.model_validate(self._call("POST", route)).url

    def _list(self, item: type[Reply], route: str, **query: object) -> Iterator[Reply]:
        page = 1
        while page:
            reply = self._call("GET", route, query=query | {"page": page, "page_size": 1000})
            yield from map(item.model_validate, reply["results"])
            page = page + 1 if reply["next"] else 0

    def _call(
        self,
        method: str,
        route: str,
        body: object = None,
        *,
        query: Mapping[str, Any] | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> Any:
        try:
            response = self._http.request(
                method,
                route,
                content=None if body is None else json.dumps(body, default=_as_data, separators=(",", ":")),
                params={key: value for key, value in (query or {}).items() if value is not None},
                headers={"Content-Type": "application/json", **(headers or {})},
            )
        except httpx.TransportError as error:
            raise Unavailable(f"Cannot reach Muster at {self.url}: {error}.") from error
        return _content_of(response)


def _as_data(value: object) -> object:
    if isinstance(value, JobSpec | QueuesDocument):
        return value.as_data()
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"A document cannot hold a {type(value).__name__}.")


def _content_of(response: httpx.Response) -> Any:
    status = response.status_code
    if status in _PROXY_ERRORS:
        raise Unavailable(f"Muster is not answering at {response.url}: status {status}.")
    try:
        if response.is_success:
            return None if status == httpx.codes.NO_CONTENT else response.json()
        error = replies.Error.model_validate_json(response.content)
    except ValueError:
        raise ApiError(status, f"{response.url} did not answer as Muster does (status {status}).") from None
    raise ApiError(status, error.detail, error.errors)


def _listed(reply: Any) -> list[Any]:
    return reply if isinstance(reply, list) else [reply]
