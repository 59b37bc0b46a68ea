"""Starts a task's first process, as the current Unix user."""

import errno
import mmap
import os
import shutil
import subprocess
import tarfile
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from muster.submitters.local.process import identity, process_settings
from muster.submitters.local.state import job_folders

# Errors that mean that the machine is short of something for now, so a later try may work.
_TRANSIENT_ERRORS = (errno.ENOSPC, errno.ENOMEM, errno.EAGAIN, errno.EMFILE, errno.ENFILE)


@dataclass(frozen=True, kw_only=True)
class Program:
    argv: list[str]
    env: dict[str, str]
    workdir: str
    fresh: bool = False
    """Whether Muster creates the workdir."""
    home: str = ""
    own_from: str = ""
    cache: str = ""
    """The owner's cache, which is beside `home`."""
    inputs: dict[str, str] = field(default_factory=dict)
    settings: dict[str, Any] | None = None
    """The submitting user's `ProcessSettings`, as a dict."""
    marker: str = ""
    """Names the task to which its processes belong."""
    stdin: str = ""


class NotStarted(Exception):
    def __init__(self, message: str, code: int = 126, transient: bool = False) -> None:
        super().__init__(message, code, transient)
        self.message, self.code, self.transient = message, code, transient


@contextmanager
def before_exec(prepare: Callable[[], None]) -> Iterator[Callable[[], None]]:
    """Yields `prepare` as a `preexec_fn`. If it fails, this raises `NotStarted` with the cause."""
    # Popen does not pass on the child's exception, so the child leaves it in shared memory.
    with mmap.mmap(-1, mmap.PAGESIZE) as shared:

        def in_child() -> None:
            try:
                prepare()
            except (OSError, ValueError, NotStarted) as error:
                shared.write(str(getattr(error, "message", error)).encode(errors="replace")[: len(shared)])
                raise

        try:
            yield in_child
        except subprocess.SubprocessError:
            raise NotStarted(shared.read().rstrip(b"\0").decode(errors="replace")) from None


def spawn(
    program: Program, output: int, code: IO[bytes] | None, confine: Callable[[], None] = lambda: None
) -> int:
    """Returns the pid. Nothing reaps the process, so that a supervisor gets its exit."""
    try:
        if program.home:
            job_folders.make_home(Path(program.home), Path(program.own_from), program.inputs)
        if program.cache:
            job_folders.make_private(Path(program.cache))
        if program.fresh:
            Path(program.workdir).mkdir(parents=True, exist_ok=True)
        if code:
            job_folders.unpack(code, Path(program.workdir))
    except OSError as error:
        message = f"cannot write {error.filename or program.workdir}: {error.strerror}"
        raise NotStarted(message, transient=error.errno in _TRANSIENT_ERRORS) from None
    except tarfile.TarError as error:
        raise NotStarted(f"cannot unpack the uploaded folder: {error}", transient=True) from None

    def prepare() -> None:
        confine()
        try:
            # Only now: a folder that was entered before would lead to what `confine` has hidden.
            os.chdir(program.workdir)
        except OSError as error:
            raise NotStarted(f"cannot enter the workdir {program.workdir}: {error.strerror}") from None
        if program.marker:
            identity.mark_this_process(program.marker)
        if program.settings:
            process_settings.apply(program.settings)

    try:
        with before_exec(prepare) as preexec_fn, _input(program.stdin) as stdin:
            process = subprocess.Popen(
                program.argv,
                env=program.env,
                stdin=stdin,
                stdout=output,
                stderr=output,
                start_new_session=True,
                preexec_fn=preexec_fn,
            )
    except (OSError, ValueError) as error:
        raise _why_not_started(error, program) from None
    # A Popen that is discarded reaps its process, unless it takes that for ended.
    process.returncode = 0
    return process.pid


@contextmanager
def _input(text: str) -> Iterator[IO[bytes] | int]:
    if not text:
        yield subprocess.DEVNULL
        return
    # It may hold secrets, so it stays in memory.
    with tempfile.TemporaryFile(dir="/dev/shm") as file:
        file.write(os.fsencode(text))
        file.seek(0)
        yield file


def _why_not_started(error: OSError | ValueError, program: Program) -> NotStarted:
    name = program.argv[0]
    if not isinstance(error, OSError):
        return NotStarted(f"cannot run {name}: its command or environment is not valid ({error})")
    if isinstance(error, FileNotFoundError):
        path = str(Path(program.workdir, name)) if "/" in name else name
        if shutil.which(path, path=program.env.get("PATH", os.defpath)):
            advice = "Check its #! line, and that it has Unix line endings"
            return NotStarted(f"cannot run {name}: its interpreter was not found. {advice}")
        hint = " (in a list, each argument is an item of its own)" if " " in name else ""
        return NotStarted(f"command not found: {name}{hint}", 127)
    # An error that names no file came from fork.
    return NotStarted(f"cannot run {name}: {error.strerror}", transient=not error.filename)
