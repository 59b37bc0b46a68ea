"""The folder that holds everything an embedded server stores. This module does not load Django."""

import fcntl
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from platformdirs import user_data_path

from muster.specs.errors import Conflict

DATABASE = "muster.sqlite3"
SECRET_KEY = "secret-key"
ADMIN_TOKEN = "admin-token"


def chosen_folder() -> Path:
    return Path(os.environ.get("MUSTER_DATA") or user_data_path("muster")).expanduser().resolve()


@contextmanager
def claim(folder: Path) -> Iterator[None]:
    """The kernel drops the lock when the process ends, however it ends."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with (folder / "lock").open("a+") as lock:
        lock.seek(0)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            holder = f"another Muster (process {lock.read().strip()})"
            message = (
                f"The data folder {folder} is in use by {holder}. Stop it, or choose another with --data."
            )
            raise Conflict.at("", message) from None
        lock.truncate(0)
        print(os.getpid(), file=lock, flush=True)
        # A folder that already existed may be open to others, so what is secret is closed one by one.
        (folder / DATABASE).touch(mode=0o600)
        for name in ("logs", "submitters", "work"):
            (folder / name).mkdir(mode=0o700, exist_ok=True)
        if not read_secret(folder / SECRET_KEY):
            write_secret(folder / SECRET_KEY, secrets.token_urlsafe(48))
        yield


def read_secret(path: Path) -> bytes:
    return path.read_bytes().strip() if path.exists() else b""


def write_secret(path: Path, secret: str) -> None:
    path.touch(mode=0o600)
    path.chmod(0o600)
    path.write_text(f"{secret}\n")
