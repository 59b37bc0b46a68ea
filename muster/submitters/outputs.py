"""Reading a job's output folder. Its tasks can change it at any moment, so no path in it is trusted."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import IO, NamedTuple, Protocol

from muster.specs.archives import Member, Parts, header, pieces, resolve, tar_stream
from muster.specs.errors import Conflict, NotFound, quoted

_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)


class OutputFile(NamedTuple):
    path: str
    size: int
    modified: float


class Outputs(Protocol):
    """Each raises a `Refusal`: a stream does so before its first piece, if it can."""

    def files(self, most: int) -> list[OutputFile]: ...

    def read(self, path: str) -> Iterator[bytes]: ...

    def archive(self) -> Iterator[bytes]:
        """All of them, as a tar stream."""


@dataclass(frozen=True)
class OutputFolder:
    """A link counts as the file that it leads to, if that is inside. Any other is as if it were not there."""

    base: str
    """The nearest folder above it that no task can replace."""
    below: Parts
    seen_as: str
    """Its path for the tasks."""

    def files(self, most: int) -> list[OutputFile]:
        with self._top() as top:
            found = islice(self._walk(top), most)
            return [OutputFile(path, status.st_size, status.st_mtime) for path, _, status in found]

    def read(self, path: str) -> Iterator[bytes]:
        with self._top() as top:
            if top is None or "\0" in path or not (file := self._open(top, path)):
                raise NotFound.at("", f"The job has no output file {quoted(path)}.")
            with file:
                yield from pieces(file, os.fstat(file.fileno()).st_size, path)

    def archive(self) -> Iterator[bytes]:
        def members() -> Iterator[Member]:
            for path, file, status in self._walk(top):
                info = header(path, size=status.st_size, executable=bool(status.st_mode & stat.S_IXUSR))
                info.mtime = int(status.st_mtime)
                yield info, pieces(file, status.st_size, path)

        with self._top() as top:
            # Once the stream has begun, a file that may not be read could no longer be named.
            sum(1 for _ in self._walk(top))
            yield from tar_stream(members())

    @contextmanager
    def _top(self) -> Iterator[int | None]:
        """None if the job has none."""
        with ExitStack() as opened:
            top = None
            with _unless_unreadable("The output folder"):
                opened.callback(os.close, base := os.open(self.base, os.O_RDONLY | os.O_DIRECTORY))
                opened.callback(os.close, top := _descend(base, self.below))
            yield top

    def _walk(self, top: int | None) -> Iterator[tuple[str, IO[bytes], os.stat_result]]:
        ahead: list[Parts] = [()]
        while ahead and top is not None:
            folder, listed = ahead.pop(), []
            with _unless_unreadable(f"The folder {quoted('/'.join(folder))}"), ExitStack() as opened:
                opened.callback(os.close, descriptor := _descend(top, folder))
                with os.scandir(descriptor) as entries:
                    listed = sorted((one.name, one.is_dir(follow_symlinks=False)) for one in entries)
            ahead += [(*folder, name) for name, is_folder in reversed(listed) if is_folder]
            for path in ("/".join((*folder, name)) for name, is_folder in listed if not is_folder):
                if file := self._open(top, path):
                    with file:
                        yield path, file, os.fstat(file.fileno())

    def _open(self, top: int, path: str) -> IO[bytes] | None:
        if not (parts := resolve(path, partial(self._target_of, top))):
            return None
        # A link that has appeared since is not followed.
        with _unless_unreadable(f"The file {quoted(path)}"), ExitStack() as opened:
            opened.callback(os.close, folder := _descend(top, parts[:-1]))
            if stat.S_ISREG(os.stat(parts[-1], dir_fd=folder, follow_symlinks=False).st_mode):
                flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
                return os.fdopen(os.open(parts[-1], flags, dir_fd=folder), "rb")
        return None

    def _target_of(self, top: int, parts: Parts) -> str | None:
        with suppress(OSError):
            if (target := os.readlink("/".join(parts), dir_fd=top)).startswith(f"{self.seen_as}/"):
                return "../" * (len(parts) - 1) + target.removeprefix(f"{self.seen_as}/")
            return target
        return None


def _descend(start: int, parts: Parts) -> int:
    here = os.dup(start)
    for part in parts:
        try:
            below = os.open(part, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=here)
        finally:
            os.close(here)
        here = below
    return here


@contextmanager
def _unless_unreadable(what: str) -> Iterator[None]:
    """What is gone, or has become a link, is skipped. What is there and cannot be read must not be."""
    try:
        yield
    except OSError as error:
        if error.errno not in _ABSENT:
            raise Conflict.at("", f"{what} cannot be read by the server: {error.strerror}.") from None
