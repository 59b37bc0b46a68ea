"""The processes of one run of a task that has an image."""

import time
from collections.abc import Iterator
from typing import Any

from muster.submitters.local.containers.container import Container, ContainerPlan
from muster.submitters.local.containers.image_names import with_registry
from muster.submitters.local.containers.pull import pull, stored_image
from muster.submitters.local.isolation.confinement import Confinement
from muster.submitters.local.isolation.memory_limit import MemoryLimit
from muster.submitters.local.process.identity import ProcessIdentity
from muster.submitters.local.process.spawn import NotStarted, Program
from muster.submitters.local.task_processes import TaskProcesses

_LONGEST_INSPECT_INTERVAL = 2


class ContainerProcesses(TaskProcesses):
    """The first process is the engine's client. The task's own are below the container's init."""

    container: Container

    def __init__(self, account: str, program: Program, confinement: Confinement, plan: ContainerPlan) -> None:
        super().__init__(account, program, confinement)
        self._plan, self.container, self.root = plan, Container.from_data(plan.container), None
        self._image: dict[str, Any] | None = None
        self._inspect_at, self._inspect_interval = 0.0, 0.1

    def prepare(self) -> Iterator[str]:
        yield from super().prepare()
        engine, name = self.container.engine, self._plan.image
        if not (image := (yield from stored_image(engine, name))):
            for progress in pull(engine, name, self._program.marker, self._confine):
                yield f"pulling {name}{': ' * bool(progress)}{progress}"
            image = yield from stored_image(engine, with_registry(name))
        if not image:
            raise NotStarted(f"the image {name} has gone since it was pulled", transient=True)
        self._image = image
        # The pull's processes do not count.
        self.memory = MemoryLimit(None if engine.is_docker else self._confinement.memory_limit, self.cgroup)

    def start(self, output: int, code: str) -> int:
        assert self._image
        self._program = self._plan.program(self._program, self._image, self._confinement)
        self._inspect_at = time.monotonic() + self._inspect_interval
        return super().start(output, code)

    def find_root(self) -> None:
        if time.monotonic() >= self._inspect_at:
            if (state := self.container.state()).get("Running"):
                self.root = ProcessIdentity.of(state["Pid"])
            self._inspect_interval = min(2 * self._inspect_interval, _LONGEST_INSPECT_INTERVAL)
            self._inspect_at = time.monotonic() + self._inspect_interval

    def note_reaped(self, peak_memory: int) -> None:
        """The supervisor reaps only the engine's processes."""

    def explain_exit(self, code: int) -> str:
        if code and self.container.engine.is_docker and self.container.state().get("OOMKilled"):
            self.memory = MemoryLimit(self._confinement.memory_limit, None)
            self.memory.note_kill_at_limit()
        return super().explain_exit(code)

    def clean_up(self) -> None:
        while self._image and (removal := self.container.remove()).code:
            # Docker's container is not below the supervisor, and can run on while the daemon is down.
            if not removal.timed_out and not (self.root and self.root.is_alive()):
                return
            time.sleep(_LONGEST_INSPECT_INTERVAL)
