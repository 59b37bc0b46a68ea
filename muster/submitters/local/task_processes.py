"""The processes of one run of a task, as its supervisor starts and ends them."""

import os
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from muster.submitters.local.isolation.cgroups import Cgroup
from muster.submitters.local.isolation.confinement import Confinement
from muster.submitters.local.isolation.memory_limit import MemoryLimit
from muster.submitters.local.process.identity import ProcessIdentity
from muster.submitters.local.process.spawn import NotStarted, Program
from muster.submitters.local.run_as import actions

if TYPE_CHECKING:
    from muster.submitters.local.containers.container import Container


class TaskProcesses:
    def __init__(self, account: str, program: Program, confinement: Confinement) -> None:
        self._account, self._program, self._confinement = account, program, confinement
        self._leader: int | None = None
        self.cgroup: Cgroup | None = None
        self.container: Container | None = None
        self.root = ProcessIdentity.of(os.getpid())
        """The process above all of the task's own. None while a container has not started."""

    def prepare(self) -> Iterator[str]:
        """Get ready to start, and yield what takes long. Raises `NotStarted`."""
        try:
            self.cgroup = self._confinement.prepare()
        except OSError as error:
            raise NotStarted(f"it got no cgroup: {error}", transient=True) from None
        self.memory = MemoryLimit(self._confinement.memory_limit, self.cgroup)
        yield from ()

    def start(self, output: int, code: str) -> int:
        """Start the first process, and return its pid. Raises `NotStarted`."""
        with Path(code).open("rb") if code else nullcontext() as archive:
            self._leader = pid = actions.start(self._account, self._program, output, self._confine, archive)
        # Not before, so that Muster's own steps cannot be killed in the task's place.
        self.memory.begin()
        return pid

    def start_another(self, argv: list[str], output: int) -> None:
        actions.start(self._account, replace(self._program, argv=argv, stdin=""), output, self._confine)

    def find_root(self) -> None:
        """Call this often until `root` is set."""

    def note_reaped(self, peak_memory: int) -> None:
        self.memory.note_largest_process(peak_memory)

    def explain_exit(self, code: int) -> str:
        return self.memory.explain(code)

    def stop(self, grace: float, stop_signal: int) -> None:
        if self.root:
            actions.stop_descendants(self._account, self.root.pid, grace, stop_signal)
        else:
            self.kill()

    def kill(self) -> None:
        if not (self.cgroup and self.cgroup.kill() and not self.cgroup.is_empty()):
            actions.kill_descendants(self._account, os.getpid())

    def clean_up(self) -> None:
        """Call this once the supervisor has no child left."""

    def _confine(self) -> None:
        self._confinement.enter(self.cgroup, self._leader)
