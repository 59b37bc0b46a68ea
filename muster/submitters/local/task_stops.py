"""Passes an attempt's stop on to its supervisors, and kills what dead ones have left."""

import signal
from dataclasses import replace
from pathlib import Path

from muster.specs.machine_id import boot_id
from muster.submitters.local.isolation.cgroups import Cgroup
from muster.submitters.local.process.identity import marker_of
from muster.submitters.local.run_as import actions
from muster.submitters.local.state import atomic_files
from muster.submitters.local.state.run_records import RunRecord, latest_run, record_path


def stop_tasks(attempt_folder: Path, key: str, grace: float) -> None:
    """Call this once the stop is written where the supervisors read it."""
    for task in atomic_files.names_in(attempt_folder / "tasks"):
        if not (run := latest_run(folder := attempt_folder / "tasks" / task)):
            continue
        record = run.record
        if run.abandoned:
            if _kill_strays(marker_of(key, task), record):
                replace(record, gone=True, gone_at=record.latest_end()).save(record_path(folder, run.number))
        # Once the task is gone, its supervisor may have another.
        elif not record.gone and record.supervisor and record.supervisor.is_alive():
            record.supervisor.send(signal.SIGTERM)
            if not grace and not record.reads_limits:
                actions.kill_descendants(record.account, record.supervisor.pid)


def _kill_strays(marker: str, record: RunRecord) -> bool:
    """Kill what a dead supervisor left. True once nothing is left."""
    same_boot = record.supervisor and record.supervisor.boot == boot_id()
    cgroup = Cgroup(Path(record.cgroup)) if record.cgroup and same_boot else None
    if cgroup:
        cgroup.kill()
    gone = actions.kill_strays(record.account if same_boot else "", marker, record.leader)
    if record.container:
        # Imported late, as in supervisor.py.
        from muster.submitters.local.containers.container import Container

        Container.from_data(record.container).remove()
    in_container = record.container_init and record.container_init.is_alive()
    return gone and not in_container and (not cgroup or cgroup.is_empty())
