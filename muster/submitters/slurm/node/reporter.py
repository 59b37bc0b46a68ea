"""Copies the state and the logs of a node's tasks to the shared folder.

Tasks write to the node's own disk, so they go on while the shared folder is full or does not answer.
"""

import json
import os
import time
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from muster.submitters.local.state import atomic_files, log_spool
from muster.submitters.local.state.log_spool import LogSpool
from muster.submitters.local.state.run_records import RunRecord
from muster.submitters.outcomes import Cause
from muster.submitters.slurm.node import file_names
from muster.submitters.slurm.node.steps import OWN_STEP

# In a gang on several nodes, a report is written at least this often, as a sign that its node is alive.
_HEARTBEAT_SECONDS = 1
_PAGE_BYTES, _PAGES_AT_A_TIME = 1024 * 1024, 16


def may_restart(task: Mapping[str, Any], record: RunRecord) -> bool:
    end, lowest = record.exit, task["restarts_from"]
    return bool(end and end.cause == Cause.EXITED and lowest is not None and (end.code or 0) >= lowest)


class Reporter:
    def __init__(self, node_folder: Path, local: Path, orders: Mapping[str, Any]) -> None:
        self._folder, self._local, self._orders = node_folder, local, orders
        self._spools: dict[str, LogSpool] = {}
        self._copied = defaultdict[str, int](int)
        self._sent: dict[str, Any] = {}
        self._sent_at, self._is_wanted = 0.0, True
        self._ending: dict[str, object] = {}

    def note_ending(self, *, is_out_of_time: bool) -> None:
        """The tasks are being stopped, and not because Muster has asked."""
        self._ending = self._ending or {"ending_at": time.time(), "is_out_of_time": is_out_of_time}

    def give_up(self) -> None:
        self._is_wanted = False

    def send(self, records: Mapping[str, RunRecord], *, is_over: bool) -> bool:
        """True once the shared folder has all that there is to say."""
        if not self._is_wanted:
            return True
        # The logs are copied after the records were read, so that of a task that is gone is complete.
        complete = {name: self._copy_log(name) for name in records}
        is_over = is_over and all(complete.values())
        tasks = {}
        for name, record in records.items():
            task = self._orders["tasks"][name]
            tasks[name] = {
                "run": task["request"]["run"],
                "started_at": record.started_at,
                "setting_up": record.setting_up and not record.exit,
                "exit": record.exit and vars(record.exit),
                # Slurm holds a task's room until the job ends, so Muster must not give it to another.
                "gone": is_over or (record.gone and complete[name] and may_restart(task, record)),
                "gone_at": record.gone_at,
                "left_running": record.left_running,
                "log_end": str(self._copied[name] or ""),
                "peak_memory": record.peak_memory,
                "admitted": record.ready and not record.started_at,
                "delay": record.delay,
                "progress_at": record.progress_at,
            }
        report = {"job": os.environ["SLURM_JOB_ID"], "is_first": OWN_STEP not in os.environ}
        report["restarts"] = int(os.environ.get("SLURM_RESTART_COUNT", 0))
        content = report | self._ending | {"is_over": is_over, "tasks": tasks}
        is_due = len(self._orders["nodes"]) > 1 and time.monotonic() >= self._sent_at + _HEARTBEAT_SECONDS
        if content != self._sent or is_due:
            try:
                self._write(content | {"at": time.time()})
            except OSError:
                return False
            self._sent, self._sent_at = content, time.monotonic()
        return is_over

    def _write(self, content: dict[str, Any]) -> None:
        path, tasks = self._folder / file_names.REPORT, content["tasks"]
        try:
            padding = {"padding": " " * file_names.REPORT_BYTES * len(tasks)}
            atomic_files.replace(path, content | padding, durable=content["is_over"])
        except OSError as error:
            if error.errno not in atomic_files.DISK_FULL:
                raise
            short = {name: _shortened(task) for name, task in tasks.items()}
            with path.open("r+b") as file:
                file.write(
                    json.dumps(content | {"tasks": short}).encode().ljust(os.fstat(file.fileno()).st_size)
                )

    def _copy_log(self, name: str) -> bool:
        """True if nothing is left to copy."""
        source = self._local / "tasks" / name
        for _ in range(_PAGES_AT_A_TIME):
            start, data = log_spool.read(source, self._copied[name], _PAGE_BYTES)
            if not data:
                return True
            try:
                if name not in self._spools:
                    self._spools[name] = LogSpool(self._folder / name, self._orders["log_size"])
            except OSError:
                return False
            self._spools[name].skip_to(start)
            if not self._spools[name].write(data):
                return False
            self._copied[name] = start + len(data)
        return False


def _shortened(task: dict[str, Any]) -> dict[str, Any]:
    end = task["exit"] and task["exit"] | {"last_output": task["exit"]["last_output"][-150:]}
    return task | {"exit": end, "left_running": ()}
