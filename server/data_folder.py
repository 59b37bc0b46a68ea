"""The folder that holds everything an embedded server stores. This module does not load Django."""

import fcntl
import os
import secrets
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from platformdirs import user_data_path

from muster.specs.errors import Conflict

DATABASE = "muster.sqlite3"
SECRET_KEY = "secret-key"
ADMIN_TOKEN = "admin-token"
RESTORING = "restoring"
TASK_FOLDERS = ("submitters", "work")
"""The subfolders that tasks and their supervisors write to."""
_LOCK = "lock"
_NOT_DATA = (_LOCK, RESTORING, "lost+found")


def chosen_folder() -> Path:
    return Path(os.environ.get("MUSTER_DATA") or _default_folder()).expanduser().resolve()


def _default_folder() -> Path:
    """The systemd service keeps its data in its account's home, and `muster doctor` has to find it there."""
    usual, home = user_data_path("muster"), Path(os.path.expanduser("~"))  # noqa: PTH111
    return home if os.access(home / DATABASE, os.F_OK) and not os.access(usual / DATABASE, os.F_OK) else usual


@contextmanager
def _flock(folder: Path) -> Iterator[None]:
    """Take the folder's lock file. The kernel drops the lock when the process ends, however it ends."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    (folder / _LOCK).touch()
    with (folder / _LOCK).open("r+") as lock_file:
        try:
            fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            holder = f"another Muster (process {lock_file.read().strip()})"
            message = (
                f"The data folder {folder} is in use by {holder}. Stop it, or choose another with --data."
            )
            raise Conflict.at("", message) from None
        # Overwrite the old process id in place: on a full disk, a truncated file could not grow again.
        print(f"{os.getpid():<7}", file=lock_file, flush=True)
        yield


def locking_process(folder: Path) -> str | None:
    """The id of the process that uses the folder, if one does."""
    with suppress(FileNotFoundError), (folder / _LOCK).open() as lock_file:
        try:
            fcntl.flock(lock_file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return lock_file.read().strip() or "?"
    return None


@contextmanager
def lock(folder: Path) -> Iterator[None]:
    """Lock the folder for one server, and create what a first start needs in it."""
    with _flock(folder):
        if (folder / RESTORING).exists():
            raise Conflict.at("", f"A restore into {folder} did not finish. Run `muster restore` again.")
        # An existing folder may be readable by others, so each private file gets its own mode.
        (folder / DATABASE).touch(mode=0o600)
        for name in ("logs", *TASK_FOLDERS):
            (folder / name).mkdir(mode=0o700, exist_ok=True)
        if not read_secret(folder / SECRET_KEY):
            write_secret(folder / SECRET_KEY, secrets.token_urlsafe(48))
        yield


@contextmanager
def lock_for_restore(folder: Path, may_contain: Collection[str]) -> Iterator[None]:
    """Lock an empty folder for a restore. No server starts on it until the block has succeeded."""
    if folder.exists() and folder.stat().st_uid != os.geteuid():
        message = f"{folder} belongs to another account, whose server could not read what you restore."
        raise Conflict.at("", f"{message} Run this as that account, with `sudo -u`.")
    with _flock(folder):
        if (mark := folder / RESTORING).exists():
            _remove_restored(folder)
        if found := sorted({path.name for path in folder.iterdir()} - {*may_contain, *_NOT_DATA}):
            message = f"{folder} has data in it, such as {found[0]}, and is left as it is."
            raise Conflict.at("", f"{message} Move it aside, or choose another with --data.")
        mark.touch()
        umask = os.umask(0o077)
        try:
            yield
        except BaseException:
            _remove_restored(folder)
            mark.unlink()
            raise
        finally:
            os.umask(umask)
        os.sync()
        mark.unlink()


def _remove_restored(folder: Path) -> None:
    shutil.rmtree(folder / "logs", ignore_errors=True)
    for path in (*folder.glob(f"{DATABASE}*"), folder / SECRET_KEY, folder / ADMIN_TOKEN):
        path.unlink(missing_ok=True)


def read_secret(path: Path) -> bytes:
    return path.read_bytes().strip() if path.exists() else b""


def write_secret(path: Path, secret: str) -> None:
    path.touch(mode=0o600)
    path.chmod(0o600)
    path.write_text(f"{secret}\n")
