"""Caches uploaded folders as tar files for supervisors to unpack. Each attempt gets a hard link."""

import threading
import time
from contextlib import suppress
from pathlib import Path

from muster.specs.launch import Code
from muster.submitters.local.state import atomic_files

# How long an unused file is kept. The next job of a sweep often starts just after the last has gone.
KEPT_SECONDS = 600


class UploadCache:
    def __init__(self, folder: Path) -> None:
        self._folder, self._lock = folder, threading.Lock()

    def link(self, code: Code, path: Path) -> Path:
        path.parent.mkdir(parents=True, exist_ok=True)
        if not path.exists():
            with self._lock, suppress(FileExistsError):
                if not (shared := self._folder / f"{code.name}.tar").exists():
                    atomic_files.store(shared, code.read())
                # On a Slurm cluster the owner reads it. Only the folders keep it private.
                shared.chmod(0o644)
                path.hardlink_to(shared)
        return path

    def clear_unused(self) -> None:
        for name in atomic_files.names_in(self._folder):
            with suppress(FileNotFoundError):
                # Making or removing a hard link updates st_ctime.
                status = (self._folder / name).stat()
                if status.st_nlink == 1 and status.st_ctime < time.time() - KEPT_SECONDS:
                    (self._folder / name).unlink()
