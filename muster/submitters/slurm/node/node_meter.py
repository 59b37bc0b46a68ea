"""Measures what an attempt's tasks use on this node."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from muster.submitters.local.gpu.nvml import Cards, Nvml
from muster.submitters.local.state.atomic_files import names_in
from muster.submitters.local.state.run_records import latest_run
from muster.submitters.local.task_meter import TaskMeter

READINGS = "readings.json"
"""In the node's folder."""


class NodeMeter:
    def __init__(
        self, tasks: Path, gpus: Mapping[str, Sequence[str]], step_roots: Callable[[], Sequence[int]]
    ) -> None:
        self._tasks, self._gpus, self._step_roots = tasks, gpus, step_roots
        self._task_meter, self._nvml = TaskMeter(), Nvml()
        self._uuids: dict[str, str] = {}
        self._xids: dict[str, str] = {}

    def read(self) -> dict[str, Any]:
        try:
            return self._read()
        except Exception as error:
            # The health page shows it, and the next reading may work.
            return {"at": time.time(), "tasks": {}, "problem": repr(error)}

    def _read(self) -> dict[str, Any]:
        runs = {name: latest_run(self._tasks / name) for name in names_in(self._tasks)}
        running = {("", name): run.record for name, run in runs.items() if run and not run.record.exit}
        cards = self._nvml.read() if any(self._gpus.values()) else Cards()
        by_entry = self._by_entry(cards)
        tasks = {
            one.task: {
                "cpu": one.cpu,
                "memory": one.memory,
                "gpus": [by_entry.get(entry) for entry in self._gpus.get(one.task, ())],
            }
            for one in self._task_meter.read(running, self._step_roots())
        }
        problem = cards.problem and f"NVML cannot list the GPUs: {cards.problem}"
        return {"at": time.time(), "tasks": tasks, "problem": problem}

    def _by_entry(self, cards: Cards) -> dict[str, dict[str, Any]]:
        """Each GPU's reading, by both of the names that CUDA_VISIBLE_DEVICES can have for it."""
        # The driver reports an Xid once, and the server may not read every sample.
        self._xids |= self._nvml.fatal_xids()
        # CUDA numbers the cards that it can open. A task keeps its cards if one is lost later.
        opened = sorted((card for card in cards.by_index.values() if card.uuid), key=lambda card: card.bus_id)
        self._uuids = self._uuids or {str(number): card.uuid for number, card in enumerate(opened)}
        found = {}
        for _, device, card in cards.devices():
            if reading := device.reading:
                xid = self._xids.get(card.uuid) or self._xids.get(device.uuid, "")
                found[device.uuid] = asdict(reading) | {"fault": reading.fault or xid}
        return found | {number: found[uuid] for number, uuid in self._uuids.items() if uuid in found}
