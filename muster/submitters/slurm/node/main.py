"""The program of each Slurm job: the agent, which runs one node's tasks and reports on them."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from math import inf
from pathlib import Path
from typing import Any

from muster.submitters.local.state.wake_pipe import WakePipe
from muster.submitters.slurm.node import file_names, local_folder
from muster.submitters.slurm.node.reporter import Reporter
from muster.submitters.slurm.node.steps import OWN_STEP, agent_command, srun_on_nodes
from muster.submitters.slurm.node.tasks import NodeTasks

_POLL_SECONDS = 0.25
_SERVICES_RESTART_SECONDS = 10
_OTHER_AGENTS_SECONDS = 10
_BEFORE_SLURMS_LIMIT = 15
_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


class Agent:
    def __init__(self, shared: Path, node: str, orders: dict[str, Any], local: Path) -> None:
        self._shared, self._node, self._orders, self._local = shared, node, orders, local
        self._wake_pipe = WakePipe(local / "wake")
        self._tasks = NodeTasks(local, orders, self._wake_pipe.path)
        self._reporter = Reporter(shared / node, local, orders)
        self._began, self._is_released = time.monotonic(), len(orders["nodes"]) == 1
        # At its limit, Slurm would give the tasks only KillWait. A script's other nodes follow its first.
        seconds = inf if OWN_STEP in os.environ else orders["slurm_limit"] or inf
        self._stop_at = self._began + max(seconds - orders["grace"] - _BEFORE_SLURMS_LIMIT, seconds / 2)
        self._other_agents: subprocess.Popen[bytes] | None = None
        self._services: subprocess.Popen[bytes] | None = None
        self._services_due, self._ended = 0.0, set[str]()

    def run(self) -> None:
        self._wake_pipe.wait(0)
        if self._tasks.runs_script and (others := [n for n in self._orders["nodes"] if n != self._node]):
            command = [*agent_command(f"{__package__}.main"), str(self._shared)]
            self._other_agents = srun_on_nodes(others, command, os.environ["PATH"])
        # A stop that came while the job waited in Slurm has to be seen before any task starts.
        self._obey(self._names())
        self._tasks.start(self._orders["tasks"])
        while True:
            self._obey(names := self._names())
            if names is not None and not self._is_released:
                self._pass_barrier(names)
            self._read_signals()
            if time.monotonic() >= self._stop_at:
                self._stop_for_slurm(is_out_of_time=True)
            records = self._tasks.records()
            self._ended = {name for name, record in records.items() if record.exit}
            is_over = self._tasks.are_over(records)
            if is_over:
                self._end_other_agents()
            if self._reporter.send(records, is_over=is_over) and is_over:
                return self._end_services()
            if any(record.started_at for record in records.values()):
                self._keep_services_running()
            waited = time.monotonic() - self._began
            self._wake_pipe.wait(_POLL_SECONDS if self._is_released else min(waited / 20, _POLL_SECONDS))

    def _names(self) -> list[str] | None:
        """The files of the attempt. A shared folder that cannot be read is no reason to stop anything."""
        try:
            return os.listdir(self._shared)  # noqa: PTH208
        except OSError:
            with suppress(OSError):
                if self._shared.name not in os.listdir(self._shared.parent):  # noqa: PTH208
                    # The server has forgotten the attempt, as it does once it has given this node up.
                    self._reporter.give_up()
                    return [f"{file_names.STOP}0"]
        return None

    def _obey(self, names: list[str] | None) -> None:
        def after(prefix: str) -> list[str]:
            return [name.removeprefix(prefix) for name in names or () if name.startswith(prefix)]

        if limits := after(file_names.TIME_LIMIT):
            self._tasks.extend_time_limit(None if (most := max(map(float, limits))) == inf else most)
        if graces := after(file_names.STOP):
            self._tasks.stop(min(map(float, graces)))
        for restart in after(file_names.orders(self._node)):
            if orders := _take(self._shared / file_names.orders(self._node, restart)):
                self._tasks.start(orders["tasks"])

    def _pass_barrier(self, names: list[str]) -> None:
        ready = {name.removeprefix(file_names.READY) for name in names if name.startswith(file_names.READY)}
        if self._node not in ready and self._tasks.are_ready():
            with suppress(OSError):
                (self._shared / f"{file_names.READY}{self._node}").touch()
                ready.add(self._node)
        if ready.issuperset(self._orders["nodes"]):
            self._is_released = True
            self._tasks.release()
        elif self._other_agents and self._other_agents.poll() is not None and not self._tasks.is_stopping:
            sys.exit("srun could not start Muster's agent on the job's other nodes")

    def _read_signals(self) -> None:
        while received := signal.sigtimedwait(_SIGNALS, 0):
            # Only root's counts: Slurm is ending the job, or the machine shuts down. `pkill python` does not.
            if received.si_signo == signal.SIGTERM and not received.si_uid:
                self._stop_for_slurm(is_out_of_time=False)

    def _stop_for_slurm(self, *, is_out_of_time: bool) -> None:
        if not self._tasks.is_stopping and self._ended != self._orders["tasks"].keys():
            self._reporter.note_ending(is_out_of_time=is_out_of_time)
        self._tasks.stop_for_slurm(self._ended)

    def _end_other_agents(self) -> None:
        """Their last reports show the server that no node of a failed script was lost."""
        if self._other_agents:
            with suppress(OSError, subprocess.TimeoutExpired):
                (self._shared / f"{file_names.STOP}0").touch()
                self._other_agents.wait(_OTHER_AGENTS_SECONDS)
            self._other_agents = None

    def _keep_services_running(self) -> None:
        # The first start waits a moment, so that it does not slow the tasks' own.
        self._services_due = self._services_due or time.monotonic() + _POLL_SECONDS
        if (self._services and self._services.poll() is None) or time.monotonic() < self._services_due:
            return
        self._services_due = time.monotonic() + _SERVICES_RESTART_SECONDS
        details = {
            "local_folder": str(self._local),
            "node_folder": str(self._shared / self._node),
            "key": self._shared.name,
            "gpus": self._tasks.gpus,
            "sample_interval": self._orders["sample_interval"],
            "script_job": os.environ["SLURM_JOB_ID"] if self._orders["is_script"] else "",
        }
        with suppress(OSError):
            command = agent_command(f"{__package__}.services")
            self._services = subprocess.Popen(command, stdin=subprocess.PIPE)
            assert self._services.stdin
            self._services.stdin.write(json.dumps(details).encode() + b"\n")
            self._services.stdin.flush()

    def _end_services(self) -> None:
        """They end with their input, once they have sent the last output of any open stream."""
        if self._services:
            with suppress(OSError, subprocess.TimeoutExpired):
                self._services.communicate(timeout=1)


def _take(path: Path) -> Any:
    """Read orders and remove them. Of two Slurm jobs that a repeated sbatch made, only one gets them."""
    with suppress(OSError):
        orders = json.loads(path.read_bytes())
        path.unlink()
        return orders
    return None


def main() -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    Path("/proc/self/comm").write_text("muster-agent")
    shared, node = Path(sys.argv[1]), os.environ["SLURMD_NODENAME"]
    # Listing the folder first makes NFS look again.
    if file_names.orders(node) in os.listdir(shared) and (orders := _take(shared / file_names.orders(node))):  # noqa: PTH208
        with local_folder.new() as local:
            Agent(shared, node, orders, local).run()


if __name__ == "__main__":
    main()
