"""The server's access to an attempt's folder, which it shares with the attempt's nodes.

Each account has a folder that only it and the server's group can enter. All below that is open to both. The
owner can put anything there, so the server follows no link, and trusts no content.
"""

import errno
import json
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from secrets import token_hex
from typing import Any

from muster.submitters.local.run_as import actions
from muster.submitters.local.run_as.accounts import OwnerAccount
from muster.submitters.outcomes import Refused

# Anyone may make a folder in it, which then has the server's group. Nobody can list it, or move another's.
_ACCOUNTS_MODE = 0o3733
_LONGEST_FILE = 16 * 1024 * 1024
# Any other error may be the owner's doing, and must not keep the server from other people's jobs.
_FAULTS_OF_THE_DISK = (errno.EIO, errno.ETIMEDOUT, errno.EMFILE, errno.ENFILE, errno.ENOMEM)


@dataclass(frozen=True)
class AttemptFolder:
    state_folder: str
    account: str
    key: str

    @property
    def path(self) -> Path:
        """For the nodes. The server goes through `opened`."""
        return Path(self.state_folder, "accounts", self.account, self.key)

    def create(self, owner: OwnerAccount, *below: str) -> None:
        """Create the folder and these paths in it, each after its parent. Raises `Refused`."""
        _create_account_folder(self.path.parent, owner)
        for *parents, name in ((self.key, *Path(path).parts) for path in ("", *below)):
            with _opened(self.path.parents[1], self.account, *parents) as parent:
                (parent / name).mkdir(exist_ok=True)
                with _opened(parent, name) as made:
                    made.chmod(0o777)

    @contextmanager
    def opened(self, *below: str) -> Iterator[Path]:
        """Yield a path that stays the folder, whatever is renamed meanwhile. Raises `OSError`."""
        with _opened(self.path.parents[1], self.account, self.key, *below) as folder:
            yield folder

    def read(self, *path: str) -> Any:
        """A file's JSON. None if the file is missing or is not JSON. Raises `OSError` for a disk's fault."""
        with suppress(ValueError, RecursionError):
            return json.loads(self._bytes(*path))
        return None

    def last_line(self, *path: str) -> str:
        return self._bytes(*path).decode(errors="replace").strip().rpartition("\n")[2][:500]

    def _bytes(self, *path: str) -> bytes:
        *folders, name = path
        # On NFS, a file that is replaced between opening and reading is stale.
        for _ in range(3):
            try:
                with self.opened(*folders) as folder:
                    descriptor = os.open(folder / name, os.O_NOFOLLOW | os.O_NONBLOCK)
                try:
                    return os.read(descriptor, min(os.fstat(descriptor).st_size, _LONGEST_FILE))
                finally:
                    os.close(descriptor)
            except OSError as error:
                if error.errno in _FAULTS_OF_THE_DISK:
                    raise
                if error.errno != errno.ESTALE:
                    break
        return b""

    def mark(self, name: str) -> None:
        """Create an empty file, unless the folder is gone."""
        with suppress(FileExistsError, FileNotFoundError, NotADirectoryError), self.opened() as folder:
            (folder / name).touch(exist_ok=False)

    def write(self, *path: str, content: object) -> None:
        """Write JSON, which nobody sees half written. Raises `OSError`."""
        *folders, name = path
        with self.opened(*folders) as folder:
            draft = folder / f".{token_hex(16)}"
            try:
                with draft.open("x") as file:
                    os.fchmod(file.fileno(), 0o666)
                    json.dump(content, file)
                draft.replace(folder / name)
            finally:
                draft.unlink(missing_ok=True)

    def remove(self) -> None:
        with suppress(OSError), _opened(self.path.parents[1], self.account) as parent:
            # An agent that still runs ends once the name is gone, even if its writes keep the folder.
            shutil.rmtree((parent / self.key).rename(parent / f".{token_hex(16)}"), ignore_errors=True)


@contextmanager
def _opened(folder: Path, *below: str) -> Iterator[Path]:
    """Opening a folder also makes NFS drop what it has cached of its entries, such as that one is missing."""
    with ExitStack() as descriptors:
        for name in below:
            descriptor = os.open(folder / name, os.O_DIRECTORY | os.O_NOFOLLOW)
            descriptors.callback(os.close, descriptor)
            folder = Path(f"/proc/self/fd/{descriptor}")
        yield folder


def _create_account_folder(folder: Path, owner: OwnerAccount) -> None:
    with suppress(FileNotFoundError):
        if _is_private(folder, owner):
            return
        if folder.lstat().st_uid != owner.entry.pw_uid:
            # Someone else has taken the name.
            folder.rename(folder.with_name(f".{token_hex(16)}"))
    if os.getgid() in os.getgrouplist(owner.name, owner.entry.pw_gid):
        raise Refused(f"{owner.name} is in the server's own group, which can read every job's files.")
    try:
        folder.parent.mkdir(exist_ok=True)
        os.chown(folder.parent, -1, os.getgid())
        folder.parent.chmod(_ACCOUNTS_MODE)
    except (FileNotFoundError, PermissionError) as error:
        raise Refused(f"The server cannot write in {folder.parents[1]}: {error.strerror}.") from None
    script = 'umask 007; mkdir -p "$1" && chmod 770 "$1"'
    done = actions.run(owner.name, ["/bin/sh", "-c", script, "sh", str(folder)], {"PATH": os.defpath})
    if done.code or not _is_private(folder, owner):
        why = done.last_error or "It did not get the server's group."
        raise Refused(f"{owner.name} could not make the folder {folder}. {why}")


def _is_private(folder: Path, owner: OwnerAccount) -> bool:
    found = folder.lstat()
    wanted = stat.S_IFDIR, 0o770, owner.entry.pw_uid, os.getgid()
    return (stat.S_IFMT(found.st_mode), found.st_mode & 0o777, found.st_uid, found.st_gid) == wanted
