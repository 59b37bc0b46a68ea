"""Decides which of a gang's tasks run its setup, and whose folder each task works in.

A container is a machine of its own, as a pod is. A machine's other tasks share a setup, and so a folder.
"""

from collections.abc import Sequence

from muster.specs.launch import Launch, TaskLaunch
from muster.specs.quantities import GPU, MEMORY
from muster.submitters.setup_script import Lock, with_setup


class GangSetup:
    def __init__(self, launch: Launch, *, on_one_machine: bool) -> None:
        self._launch, self._on_one_machine = launch, on_one_machine
        sharing = [task for task in launch.tasks if launch.setup and not task.image]
        self._first: dict[str, TaskLaunch] = {}
        # Setup has its task's limits and GPUs, and the output of a framework's own processes is not shown.
        for task in sorted(sharing, key=_fitness):
            self._first.setdefault(self._machine_of(task), task)
        self._awaited = [self._file_of(task) for task in launch.tasks if self._runs_it(task)]

    def owner_of_folder(self, task: TaskLaunch) -> str:
        return (task if task.image else self._first.get(self._machine_of(task), task)).member.name

    def comes_before(self, task: TaskLaunch) -> bool:
        """A restart finds the folder as it was left, but it gets a new container."""
        return bool(self._launch.setup and (task.image or not task.member.run))

    def argv(self, task: TaskLaunch, *, in_new_folder: bool) -> Sequence[str]:
        if not self.comes_before(task):
            return task.argv
        return with_setup(
            task.argv,
            self._launch.setup if self._runs_it(task) else None,
            done=self._file_of(task),
            awaited=self._awaited,
            lock=Lock.NONE if in_new_folder else Lock.FOLDER if self._on_one_machine else Lock.FILE,
        )

    def _machine_of(self, task: TaskLaunch) -> str:
        return "" if self._on_one_machine else task.member.node

    def _runs_it(self, task: TaskLaunch) -> bool:
        return bool(self._launch.setup) and self.owner_of_folder(task) == task.member.name

    def _file_of(self, task: TaskLaunch) -> str:
        return f"{self._launch.gang.key}-{task.member.name}"


def _fitness(task: TaskLaunch) -> tuple[bool, int, int]:
    return task.runs_until_stopped, -task.member.size.get(GPU, 0), -task.member.size.get(MEMORY, 0)
