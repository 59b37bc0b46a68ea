"""Gives the test cluster other settings for a while."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from tests.slurm_pool.cluster import CONF, NODES, PARTITION, SERVER, SLURM_STATE


@contextmanager
def reconfigured(slurm, *lines, gres=""):
    """Each line replaces the one that sets the same key, or describes the same node. No job survives."""
    gres_conf = CONF.with_name("gres.conf")
    before = {file: file.read_text() for file in (CONF, gres_conf)}
    text = before[CONF]
    for line in lines:
        start = (
            line.split()[0] + " "
            if line.startswith(("NodeName", "PartitionName"))
            else line.split("=")[0] + "="
        )
        text = re.sub(f"(?m)^{start}.*\n", "", text) + line + "\n"
    _restart_with(slurm, {CONF: text, gres_conf: before[gres_conf] + gres})
    try:
        yield
    finally:
        slurm.reset()
        _restart_with(slurm, before)


def _restart_with(slurm, files):
    with ThreadPoolExecutor() as threads:
        list(threads.map(slurm.stop_daemon, (SERVER, *NODES)))
        for file, text in files.items():
            file.write_text(text)
        slurm.shell(f"rm -r {SLURM_STATE}/*")
        slurm.start_daemon()
        list(threads.map(slurm.start_daemon, NODES))
    slurm.wait_until_idle()


@contextmanager
def partition_with(slurm, setting, usual):
    slurm.output("scontrol", "update", f"PartitionName={PARTITION}", setting)
    try:
        yield
    finally:
        slurm.output("scontrol", "update", f"PartitionName={PARTITION}", usual)
