"""An agent's private folder on its node's own disk, where its supervisors keep their state and logs."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

# It is hidden, so that a task's `rm -rf /tmp/*` leaves it.
_PREFIX = ".muster-agent-"


@contextmanager
def new() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix=_PREFIX, ignore_cleanup_errors=True) as name:
        # The lock shows that it is in use, also to systemd-tmpfiles, which removes old files from /tmp.
        fcntl.flock(os.open(name, os.O_RDONLY), fcntl.LOCK_EX)
        yield Path(name)
        _remove_those_of_killed_agents(Path(name).parent)


def _remove_those_of_killed_agents(parent: Path) -> None:
    for folder in parent.glob(f"{_PREFIX}*"):
        with suppress(OSError):
            # One that has no tasks may be new, and not locked yet.
            if folder.lstat().st_uid == os.getuid() and (folder / "tasks").exists():
                fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder)
