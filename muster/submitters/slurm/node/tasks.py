"""One node's tasks, each under a supervisor that keeps its state on the node's own disk."""

import os
import socket
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from muster.specs.errors import Refusal
from muster.submitters.local.state import atomic_files
from muster.submitters.local.state.run_records import RunRecord, latest_run, record_path
from muster.submitters.local.state.time_limits import LimitsFile
from muster.submitters.local.supervisor import Supervisor, SupervisorRequest, prepare_process
from muster.submitters.local.task_stops import stop_tasks
from muster.submitters.outcomes import Cause, Exit
from muster.submitters.slurm.node.reporter import may_restart
from muster.submitters.slurm.node.steps import NEW_JOB_ID, OWN_STEP

# Supervisors wait for this as for one more task. Its name is hidden, so nothing else takes it for one.
_OTHER_NODES = ".other-nodes"


class NodeTasks:
    def __init__(self, folder: Path, orders: dict[str, Any], wake_pipe: Path) -> None:
        self._folder, self._orders, self._wake_pipe = folder, orders, wake_pipe
        self._limits, self._stop_file = LimitsFile(folder), folder / "stop"
        self._limits.create(len(orders["tasks"]), orders["time_limit"])
        self._supervisors: dict[str, int] = {}
        self._grace: float | None = None
        self._ended_before_slurm: set[str] | None = None
        self.runs_script = orders["is_script"] and OWN_STEP not in os.environ
        self.gpus = _divide_gpus(orders["tasks"])
        _check_ports(orders["ports"])

    @property
    def is_stopping(self) -> bool:
        return self._grace is not None

    def start(self, tasks: Mapping[str, Any]) -> None:
        for name, task in tasks.items():
            request, folder = task["request"], self._folder / "tasks" / name
            if (path := record_path(folder, request["run"])).exists():
                continue
            self._orders["tasks"][name] = task
            try:
                self._fork_supervisor(name, self._completed(name, request, folder))
            except Refusal as refusal:
                end = Exit(cause=Cause.REFUSED, at=time.time(), message=refusal.problems[0].message)
                RunRecord(exit=end, gone=True, gone_at=end.at).create_once(path)

    def _completed(self, name: str, request: dict[str, Any], folder: Path) -> SupervisorRequest:
        """Add what the server cannot know. Raises a `Refusal`."""
        program, tasks = request["program"], self._orders["tasks"]
        program["env"]["CUDA_VISIBLE_DEVICES"] = ",".join(self.gpus[name])
        if self._orders["is_script"]:
            of_slurm = {key: value for key, value in os.environ.items() if key.startswith("SLURM")}
            if "SLURM_RESTART_COUNT" in program["env"].keys() - of_slurm.keys():
                of_slurm[NEW_JOB_ID] = "1"
            program["env"] = of_slurm | program["env"]
            if not self.runs_script:
                # It only gives `muster exec` and the readings a task on this node.
                program["argv"], request["code"] = ["/bin/sleep", "infinity"], ""
        if request["container"]:
            # Imported late, since it takes longer than all the rest.
            from muster.submitters.slurm.node.containers import add_engine

            add_engine(request, name, self.gpus, self._orders["machine_env"])
        awaited = list(tasks) if any(task["request"]["container"] for task in tasks.values()) else []
        awaited += [_OTHER_NODES] * (len(self._orders["nodes"]) > 1)
        return SupervisorRequest(
            **request,
            awaited=[] if request["run"] else awaited,
            account="",
            gang_size=len(tasks),
            attempt_folder=str(self._folder),
            task_folder=str(folder),
            stop_file=str(self._stop_file),
            wake_pipe=str(self._wake_pipe),
        )

    def _fork_supervisor(self, name: str, request: SupervisorRequest) -> None:
        reader, writer = os.pipe()
        if (pid := os.fork()) == 0:
            try:
                os.setsid()
                os.closerange(3, writer)
                os.closerange(writer + 1, 1024)
                supervisor = Supervisor(request, prepare_process())
                if supervisor.lock_run():
                    os.write(writer, b".")
                    supervisor.run()
            finally:
                os._exit(0)
        os.close(writer)
        with os.fdopen(reader, "rb") as locked:
            if not locked.read(1):
                sys.exit(f"no supervisor could start for {name}. Is {self._folder.parent} full?")
        if earlier := self._supervisors.get(name):
            os.waitpid(earlier, 0)
        self._supervisors[name] = pid

    def records(self) -> dict[str, RunRecord]:
        """Each task's latest run."""
        found = {}
        for name in self._orders["tasks"]:
            if not (run := latest_run(self._folder / "tasks" / name)):
                sys.exit(f"something has removed {self._folder}")
            end, earlier = run.record.exit, self._ended_before_slurm
            # Slurm may signal a task itself, which then saves its work and exits with 0.
            if end and earlier is not None and name not in earlier:
                end = replace(end, cause=Cause.STOPPED)
            found[name] = replace(run.record, exit=end)
        return found

    def are_ready(self) -> bool:
        return all(record.ready for record in self.records().values())

    def are_over(self, records: Mapping[str, RunRecord]) -> bool:
        if not all(record.gone for record in records.values()):
            return False
        tasks = self._orders["tasks"]
        return self.is_stopping or not any(may_restart(tasks[name], records[name]) for name in records)

    def release(self) -> None:
        RunRecord(ready=True).create_once(record_path(self._folder / "tasks" / _OTHER_NODES, 0))

    def extend_time_limit(self, seconds: float | None) -> None:
        self._limits.extend(seconds)

    def stop(self, grace: float) -> None:
        """Call it again and again: it also clears up after a supervisor that is killed meanwhile."""
        self._grace = grace if self._grace is None else min(grace, self._grace)
        self._limits.note_stop(grace)
        with suppress(OSError):
            if not self._stop_file.exists():
                atomic_files.create_once(self._stop_file, grace)
            stop_tasks(self._folder, self._orders["key"], grace)

    def stop_for_slurm(self, ended: set[str]) -> None:
        """`ended` are the tasks whose exits had been seen before."""
        if self._ended_before_slurm is None:
            self._ended_before_slurm = ended
        self.stop(self._orders["grace"])


def _divide_gpus(tasks: Mapping[str, Any]) -> dict[str, list[str]]:
    """Give each task its entries of the job's CUDA_VISIBLE_DEVICES."""
    wanted = [(name, kind) for name, task in tasks.items() for kind in task["gpu_types"]]
    given = list(filter(None, os.environ.get("CUDA_VISIBLE_DEVICES", "").split(","))) if wanted else []
    if len(given) != len(wanted):
        sys.exit(f"Slurm's CUDA_VISIBLE_DEVICES has {len(given)} GPUs, and the job asked for {len(wanted)}")
    if len({name for name, _ in wanted}) > 1 and len({kind for _, kind in wanted}) > 1:
        from muster.submitters.slurm.node.gpu_types import in_order_of

        given = in_order_of([kind for _, kind in wanted], given)
    gpus: dict[str, list[str]] = {name: [] for name in tasks}
    for (name, _), gpu in zip(wanted, given, strict=True):
        gpus[name].append(gpu)
    return gpus


def _check_ports(ports: list[int]) -> None:
    """The server chose them, and cannot see what else listens on this node."""
    for port in ports:
        try:
            socket.create_server(("", port)).close()
        except OSError as error:
            sys.exit(f"port {port} cannot be used: {os.strerror(error.errno or 0)}")
