"""Keeps a task's output on disk until Muster collects it. Past the size limit, the middle is dropped.

Each file is named for the offset of its first byte, so a missing stretch shows as a gap.
"""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from muster.submitters.local.state import atomic_files

_SUFFIX = ".log"
_NAME = re.compile(r"[0-9]{1,18}\.log")
_SEGMENTS_PER_LIMIT = 16


class Segment(NamedTuple):
    start: int
    path: Path

    def end(self) -> int:
        return self.start + self.path.lstat().st_size

    def read(self, offset: int, size: int) -> bytes:
        """Empty if the file does not have the byte at `offset`, or has been dropped."""
        if offset >= self.start:
            with suppress(FileNotFoundError):
                # On a Slurm cluster the folder is the owner's too, who could put a link or a pipe there.
                descriptor = os.open(self.path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
                try:
                    return os.pread(descriptor, size, offset - self.start)
                finally:
                    os.close(descriptor)
        return b""


def _segments(folder: Path) -> list[Segment]:
    names = (name for name in atomic_files.names_in(folder) if _NAME.fullmatch(name))
    return sorted(Segment(int(name.removesuffix(_SUFFIX)), folder / name) for name in names)


def last_segment(folder: Path) -> tuple[Segment | None, int]:
    """The log's last file, if it has any, and the offset at which the log ends."""
    for segment in reversed(_segments(folder)):
        with suppress(FileNotFoundError):
            return segment, segment.end()
    return None, 0


def read(folder: Path, offset: int, size: int) -> tuple[int, bytes]:
    """The first bytes that were kept at or after `offset`, and where they start."""
    segments = _segments(folder)
    passed = sum(segment.start <= offset for segment in segments[1:])
    for segment in segments[passed:]:
        if data := segment.read(first := max(offset, segment.start), size):
            return first, data
    return offset, b""


class LogSpool:
    def __init__(self, folder: Path, limit: int) -> None:
        self._folder, self._limit = folder, limit
        self._start = self._end = last_segment(folder)[1]
        # Trim at each start too: a task that restarts for ever may never fill a segment.
        if self._end:
            with suppress(OSError):
                self._drop_middle()

    def skip_to(self, offset: int) -> None:
        """Go on at another offset: after a gap in a log that is being copied, or before a failed write."""
        if offset != self._end:
            self._start = self._end = offset

    def write(self, data: bytes) -> bool:
        """False if some is lost. It never raises: a full disk costs some of the log, and not the job."""
        room, end = max(self._limit // _SEGMENTS_PER_LIMIT, 1), self._end + len(data)
        while data:
            piece = data[: self._start + room - self._end]
            data, path = data[len(piece) :], self._folder / f"{self._start}{_SUFFIX}"
            try:
                with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
                    # The file may have a part of this piece already, from a write that failed.
                    file.seek(self._end - self._start)
                    file.write(piece)
                self._end += len(piece)
                if self._end - self._start == room:
                    self._start = self._end
                    self._drop_middle()
            except OSError:
                with suppress(OSError):
                    if not path.stat().st_size:
                        path.unlink()
                self._start = self._end = end
                return False
        return True

    def _drop_middle(self) -> None:
        half = self._limit // 2
        for segment in _segments(self._folder):
            if segment.start >= half and segment.end() <= self._end - half:
                segment.path.unlink()
