"""Judges Slurm's settings by what Muster promises. For `muster doctor` and a node's page."""

import re
from collections.abc import Iterator, Mapping

from muster.submitters.findings import Finding

_Settings = Mapping[str, str]
_SLOW_MICROSECONDS = 100_000


def what_holds(config: _Settings) -> Iterator[Finding]:
    """Which limits Slurm enforces."""
    has_cgroups = "cgroup" in config.get("TaskPlugin", "")
    for name, key, holds, otherwise in (
        ("devices", "ConstrainDevices", "A job can open only its own GPUs.", "A job can open any GPU."),
        (
            "memory",
            "ConstrainRAMSpace",
            "The kernel keeps each job to its memory.",
            "The kernel does not keep a job to its memory.",
        ),
        ("cpu", "ConstrainCores", "Each job runs only on its own cores.", "A job can run on any core."),
    ):
        if has_cgroups and config.get(key) == "yes":
            yield Finding.ok(name, holds)
        elif name == "cpu" and "affinity" in config.get("TaskPlugin", ""):
            yield Finding.ok(name, "Each job starts on its own cores.")
        else:
            fix = f"Add task/cgroup to TaskPlugin in slurm.conf, and set {key}=yes in cgroup.conf."
            yield Finding.warning(name, otherwise, fix)
    if "cgroup" in config["ProctrackType"]:
        yield Finding.ok("processes", "Nothing that a job starts outlives it.")
    else:
        detail = f"With {config['ProctrackType']}, a job's processes can outlive it, and keep its GPUs."
        yield Finding.warning("processes", detail, "Set ProctrackType=proctrack/cgroup in slurm.conf.")


def check_scheduling(config: _Settings, partition: _Settings) -> Iterator[Finding]:
    """Finds what keeps Slurm from running just what Muster has placed, at once and to its end."""
    findings = [*_allocation(config, partition), *_interruptions(config, partition), *_delays(config)]
    yield from findings or [Finding.ok("scheduling", "Slurm's settings let it run what Muster places.")]


def _allocation(config: _Settings, partition: _Settings) -> Iterator[Finding]:
    own = partition.get("SelectTypeParameters", "NONE")
    counted = config["SelectTypeParameters"] if own == "NONE" else own
    fix = "Set SelectType=select/cons_tres and SelectTypeParameters=CR_Core_Memory in slurm.conf."
    if "cons_tres" not in config["SelectType"]:
        yield Finding.fault(
            "allocation", f"With {config['SelectType']}, jobs cannot be given single GPUs.", fix
        )
    elif "SOCKET" in counted:
        yield Finding.fault("allocation", "Slurm gives jobs whole sockets, more than Muster reserves.", fix)
    elif "MEMORY" not in counted:
        yield Finding.warning(
            "allocation", "Slurm does not count memory, so other jobs can take a task's.", fix
        )
    sharing = partition["OverSubscribe"]
    if (
        sharing == "EXCLUSIVE"
        or partition.get("ExclusiveUser") == "YES"
        or partition.get("Exclusive", "NO") != "NO"
    ):
        detail = "The partition gives a whole node to one job or user, so others would wait in Slurm."
        yield Finding.fault(
            "sharing", detail, "Remove OverSubscribe and Exclusive options from the partition."
        )
    elif sharing.startswith("FORCE") and sharing != "FORCE:1":
        detail = f"With OverSubscribe={sharing}, other jobs can be given a task's cores."
        yield Finding.warning("sharing", detail, "Set OverSubscribe=NO on the partition.")


def _interruptions(config: _Settings, partition: _Settings) -> Iterator[Finding]:
    preempts = "preempt/" in config.get("PreemptType", "").replace("preempt/none", "")
    if preempts and partition["PreemptMode"].replace("GANG,", "") not in ("OFF", "GANG"):
        detail = f"Slurm may preempt Muster's jobs ({partition['PreemptMode']}), without their grace."
        yield Finding.warning("preemption", detail, "Set PreemptMode=OFF on the partition.")
    if partition["MaxTime"] != "UNLIMITED":
        detail = f"No job can run longer than the partition's MaxTime, {partition['MaxTime']}."
        yield Finding.warning("time", detail, "Set MaxTime=UNLIMITED on it. Muster's queues can limit time.")


def _delays(config: _Settings) -> Iterator[Finding]:
    options = dict(re.findall(r"([a-z_]+)=?([^,]*)", config.get("SchedulerParameters", "").lower()))
    slow = [name for name in ("defer", "defer_batch") if name in options]
    if (delay := options.get("batch_sched_delay", "3")) != "0":
        slow.append(f"batch_sched_delay={delay}")
    if (interval := options.get("sched_min_interval", "")).isdigit() and int(interval) > _SLOW_MICROSECONDS:
        slow.append(f"sched_min_interval={interval}")
    if slow:
        fix = "Set SchedulerParameters=batch_sched_delay=0,sched_min_interval=0 in slurm.conf, without defer."
        yield Finding.warning("speed", f"Slurm delays starts, because of {' and '.join(slow)}.", fix)
    if not config.get("CompleteWait", "0").startswith("0"):
        detail = f"While any job ends, Slurm starts no other for up to {config['CompleteWait']}."
        yield Finding.warning("speed", detail, "Set CompleteWait=0 in slurm.conf.")
