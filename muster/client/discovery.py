"""Finding the server: by MUSTER_URL and MUSTER_TOKEN, or else the one that this Unix user started."""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from platformdirs import user_state_path

from muster.client.errors import ClientError


def _announcements() -> Path:
    return user_state_path("muster") / "servers"


@contextmanager
def announced(url: str, token_file: Path) -> Iterator[None]:
    """For a server. Its lock on the file is the proof that it is alive and still holds that port."""
    path = _announcements() / f"{os.getpid()}.json"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("w")
    except OSError:
        # A service account may have no home. Its clients then need MUSTER_URL.
        yield
        return
    with file:
        json.dump({"url": url, "token_file": str(token_file)}, file)
        file.flush()
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


def _running_servers() -> dict[str, Path]:
    servers = {}
    for path in _announcements().glob("*.json"):
        with suppress(FileNotFoundError), path.open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                server = json.load(file)
                servers[server["url"]] = Path(server["token_file"])
    return servers


def find_server(url: str | None, token: str | None) -> tuple[str, str]:
    url = (url or os.environ.get("MUSTER_URL", "")).strip().rstrip("/").removesuffix("/api/v1")
    token = (token or os.environ.get("MUSTER_TOKEN", "")).strip()
    if url and not url.startswith(("http://", "https://")):
        raise ClientError(f"The server's URL must start with http:// or https://, but it is {url!r}.")
    if not (token.isascii() and token.isprintable()):
        raise ClientError("The API token has characters that no token has. Copy it again.")
    if url and token:
        return url, token
    servers = _running_servers()
    if url and url not in servers:
        raise ClientError(f"Set MUSTER_TOKEN to an API token for {url}.")
    url = url or _only_server(servers)
    try:
        return url, token or servers[url].read_text().strip()
    except OSError as error:
        raise ClientError(f"Cannot read {error.filename}: {error.strerror}. Set MUSTER_TOKEN.") from None


def _only_server(servers: dict[str, Path]) -> str:
    if data := os.environ.get("MUSTER_DATA"):
        folder = Path(data).expanduser().resolve()
        servers = {url: token_file for url, token_file in servers.items() if token_file.parent == folder}
    if not servers:
        raise ClientError(
            "No server is running. Start one with `muster up`, or set MUSTER_URL and MUSTER_TOKEN."
        )
    if len(servers) > 1:
        raise ClientError(
            f"You are running several servers. Set MUSTER_URL to {' or '.join(sorted(servers))}."
        )
    return next(iter(servers))
