"""Decides which of a task's processes get its stop signal, and in which order.

A *program* is the topmost process on a branch that handles the signal. It gets it once, and is in charge
of its own children. Until it ends, the processes above it are paused and those beside it are left alone. Then
the next programs are signalled, and when there are none, everything else.

This file is also sent to YARN containers, so it must run on Python 3.7.
"""

from __future__ import annotations

import fcntl
import os
import stat
import sys
import termios
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from signal import SIGCONT, SIGINT, SIGQUIT, SIGSTOP

from muster.submitters.process_tree import Process, ProcessTree

# Wrappers: processes whose handler does not make them a program. A shell runs its trap only after the
# foreground command, and `timeout` signals its whole process group. So a wrapper counts as a program only if
# there is no program below it.
_SHELLS = ("ash", "bash", "busybox", "csh", "dash", "fish", "ksh", "mksh", "sh", "tcsh", "zsh")
_WRAPPERS = (*_SHELLS, "timeout", "uv")
# Launchers count as wrappers too. They pass the signal on, but also to the workers' data loaders, or to one
# worker at a time, and they kill workers on a timer of their own.
_LAUNCHERS = (
    *("torchrun", "torch.distributed.run", "torch.distributed.launch"),
    *("accelerate", "deepspeed.launcher.launch", "srun"),
)
_POLL_SECONDS, _RESCAN_SECONDS = 0.02, 1
_REST_SECONDS = 0.1
"""How long a paused process rests between its brief runs. torchrun checks its workers once in each run."""
_FLUSH_SECONDS = 1
"""How long to wait after a program has ended, so that `tee` and the like can write its last output."""
_LONGEST_ORPHAN_WAIT = 60
_BACKLOG_BYTES = 16 * 1024


class GracefulStop:
    """`run` returns once the supervisor has no descendant left. Killing them in time is the caller's job."""

    def __init__(
        self, supervisor: int, grace: float, stop_signal: int, stopping: Iterable[Process] = ()
    ) -> None:
        """`stopping` are programs that the caller stops in another way. They get no signal."""
        self._supervisor, self._signal = supervisor, stop_signal
        self._programs = set(stopping)
        self._signalled = set(self._programs)
        self._paused: set[Process] = set()
        self._workers: dict[Process, list[Process]] = {}
        # Children of a signalled program, which may have passed the signal on and exited. A second one
        # could break their save.
        self._perhaps_signalled: set[Process] = set()
        self._orphans_wait_until = time.monotonic() + min(grace / 2, _LONGEST_ORPHAN_WAIT)

    def run(self) -> None:
        next_step_at = 0.0
        while True:
            self._tree = ProcessTree()
            # Keep only processes that we may signal. That leaves out the sudo that runs this for another
            # account.
            self._roots = [process for process in self._tree.children(self._supervisor) if process.send(0)]
            alive = list(self._tree.with_descendants(self._roots))
            if not alive:
                return
            if self._programs.difference(alive):
                next_step_at = time.monotonic() + _FLUSH_SECONDS
            self._programs.intersection_update(alive)
            self._paused.intersection_update(alive)
            if time.monotonic() >= next_step_at or self._paused.issuperset(alive):
                self._signal_next(alive)
            self._wait_for_an_end(self._programs or set(alive) - self._paused)

    def _signal_next(self, alive: list[Process]) -> None:
        if time.monotonic() >= self._orphans_wait_until:
            self._perhaps_signalled.clear()
        self._programs = _first_in_their_pipelines(list(self._find_programs(self._roots)), alive)
        if not self._programs:
            self._terminate(self._unsignalled(self._roots))
            return
        for process in alive:
            is_new = process not in self._paused and process not in self._programs | self._signalled
            if is_new and not self._programs.isdisjoint(self._tree.descendants(process.pid)):
                process.send(SIGSTOP)
                self._paused.add(process)
                if _is_launcher(process):
                    self._workers[process] = self._tree.children(process.pid)
        for program in self._programs - self._signalled - self._perhaps_signalled:
            self._terminate_program(program)

    def _find_programs(self, processes: Iterable[Process]) -> Iterator[Process]:
        for process in processes:
            if self._is_program(process):
                yield process
            elif process not in self._signalled:
                children = self._tree.children(process.pid)
                # Prefer ranks to their data loaders: if only rank 0 has a handler, its save may need the
                # other ranks.
                ranks = (
                    list(self._find_ranks(children))
                    if _is_launcher(process) or not _is_wrapper(process)
                    else []
                )
                below = ranks or list(self._find_programs(children))
                yield from below or ([process] if process.handles(self._signal) else [])

    def _find_ranks(self, processes: Iterable[Process]) -> Iterator[Process]:
        """Yield the programs that have only wrappers above them."""
        for process in processes:
            if self._is_program(process):
                yield process
            elif process not in self._signalled and _is_wrapper(process):
                yield from self._find_ranks(self._tree.children(process.pid))

    def _is_program(self, process: Process) -> bool:
        if process in self._signalled:
            return process in self._programs
        return process in self._perhaps_signalled or (
            process.handles(self._signal) and not _is_wrapper(process)
        )

    def _unsignalled(self, processes: Iterable[Process]) -> Iterator[Process]:
        """Leave out signalled processes and their children: what those start afterwards is up to them."""
        return self._tree.with_descendants(process for process in processes if process not in self._signalled)

    def _terminate_program(self, program: Process) -> None:
        children = self._tree.children(program.pid)
        if _is_wrapper(program):
            awaited = (child for child in children if child in self._paused or not _in_background(child))
            self._terminate([program, *self._unsignalled(awaited)])
        else:
            self._perhaps_signalled.update(child for child in children if child.handles(self._signal))
            self._terminate([program])

    def _terminate(self, processes: Iterable[Process]) -> None:
        """Send the signal once to each. Pass parents first, so that no script starts its next command."""
        for process in processes:
            if process not in self._signalled:
                process.send(self._signal, SIGCONT)
                self._signalled.add(process)
                self._paused.discard(process)

    def _wait_for_an_end(self, processes: set[Process]) -> None:
        """Wait until one of the processes ends. Paused ones that a program needs run briefly now and then."""
        outputs = {pipe for program in self._programs for pipe in program.pipes((1, 2))}
        inputs = [(process, path) for process in self._paused for path in _read_ends(process, outputs)]
        until = time.monotonic() + _RESCAN_SECONDS
        while time.monotonic() < until and not any(process.has_ended() for process in processes):
            needed = {process for process, path in inputs if _unread_bytes(path) >= _BACKLOG_BYTES}
            # A launcher may serve its workers' rendezvous, so let it run, but only until a worker ends: if it
            # saw that, it would signal the others.
            needed.update(
                launcher
                for launcher, workers in self._workers.items()
                if launcher in self._paused and not any(worker.has_ended() for worker in workers)
            )
            for process in needed:
                process.send(SIGCONT)
            time.sleep(_POLL_SECONDS)
            for process in needed:
                process.send(SIGSTOP)
            time.sleep(_REST_SECONDS if needed else 0)


def _is_wrapper(process: Process) -> bool:
    return Path(process.argv()[0]).name.lstrip("-") in _WRAPPERS or _is_launcher(process)


def _is_launcher(process: Process) -> bool:
    """Check the first argument that is not an option: an interpreter's script or module."""
    script = next((word for word in process.argv()[1:] if not word.startswith("-")), "")
    return Path(script).name in _LAUNCHERS


def _in_background(process: Process) -> bool:
    """Whether a script started it with `&`. A shell has such a command ignore SIGINT and SIGQUIT."""
    return process.ignores(SIGINT) and process.ignores(SIGQUIT)


def _first_in_their_pipelines(programs: list[Process], alive: list[Process]) -> set[Process]:
    """Drop programs that read another's output. In `train | logger`, the logger is signalled later."""
    downstream: set[Process] = set()
    inputs = {process: process.pipes([0]) for process in alive}
    for program in programs:
        writers = [] if program in downstream else [program]
        for writer in writers:
            outputs = writer.pipes((1, 2))
            writers.extend([reader for reader in alive if inputs[reader] & outputs and reader not in writers])
        downstream.update(writers[1:])
    return set(programs) - downstream


def _read_ends(process: Process, pipes: set[str]) -> Iterator[Path]:
    with suppress(OSError):
        for path in Path(f"/proc/{process.pid}/fd").iterdir():
            if process.pipes([int(path.name)]) & pipes and path.lstat().st_mode & stat.S_IRUSR:
                yield path


def _unread_bytes(pipe: Path) -> int:
    try:
        descriptor = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return 0
    try:
        return int.from_bytes(fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4)), sys.byteorder)
    except OSError:
        return 0
    finally:
        os.close(descriptor)
