"""The child of a node's agent that serves streams and takes readings, so that neither can hold up a task.

Its stdin has one line of JSON, and it exits when that closes.
"""

import asyncio
import json
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from muster.submitters.local.access.task_entry import TaskEntry
from muster.submitters.local.state import atomic_files
from muster.submitters.slurm.node.node_meter import READINGS, NodeMeter
from muster.submitters.slurm.node.steps import step_roots
from muster.submitters.slurm.node.stream_listener import StreamListener
from muster.submitters.slurm.node.tunnel import ACCESS, new_credentials, tls_context
from muster.submitters.streams import in_background

_LAST_WORDS_SECONDS = 1


def _keep_writing(folder: Path, access: dict[str, Any], meter: NodeMeter, interval: float) -> None:
    """The shared folder and NVML can both hang, so this has a thread of its own."""
    published = False
    while True:
        with suppress(OSError):
            if not published:
                atomic_files.replace(folder / ACCESS, access, durable=False)
                published = True
            atomic_files.replace(folder / READINGS, meter.read() | {"interval": interval}, durable=False)
        time.sleep(interval if published else min(interval, 1))


async def _serve(given: dict[str, Any]) -> None:
    def steps() -> list[int]:
        return step_roots(given["script_job"]) if given["script_job"] else []

    tasks, stop_file = (Path(given["local_folder"], name) for name in ("tasks", "stop"))
    credentials = new_credentials()
    listener = StreamListener(
        tls_context(**credentials, listens=True),
        lambda run: TaskEntry(tasks / run.task, stop_file, run, steps),
    )
    access, meter = credentials | {"port": listener.port}, NodeMeter(tasks, given["gpus"], steps)
    arguments = Path(given["node_folder"]), access, meter, given["sample_interval"]
    threading.Thread(target=_keep_writing, args=arguments, daemon=True).start()
    closed = asyncio.Event()
    asyncio.get_running_loop().add_reader(sys.stdin, closed.set)
    async with in_background(listener.run()):
        await closed.wait()
    asyncio.get_running_loop().remove_reader(sys.stdin)
    # A command that ended its task still has an exit code to send.
    if listener.streams:
        await asyncio.wait(listener.streams, timeout=_LAST_WORDS_SECONDS)
    # A normal exit would wait for threads that may be stuck.
    os._exit(0)


def main() -> None:
    # People free a GPU with `pkill python`, which must not end their shell.
    with suppress(OSError):
        Path("/proc/self/comm").write_text("muster-services")
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.umask(0o022)
    if line := sys.stdin.readline():
        asyncio.run(_serve(json.loads(line)))


if __name__ == "__main__":
    main()
