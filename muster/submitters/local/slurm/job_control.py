"""`scontrol` and `scancel`, as far as a script uses them on its own job."""

import math
import os
import re
import time

from muster.specs.host_lists import host_names
from muster.submitters.local.slurm.allocation import Allocation, Unsupported
from muster.submitters.local.slurm.supervisor_socket import CANCEL, DEADLINE, REQUEUE, ask


def scontrol(allocation: Allocation, arguments: list[str]) -> int:
    one_line = not {"-o", "--oneliner"}.isdisjoint(arguments)
    match [word for word in arguments if not word.startswith("-")]:
        case ["show", "hostname" | "hostnames", *lists]:
            typed = ",".join(lists) or os.environ.get("SLURM_JOB_NODELIST", allocation.node)
            try:
                print(*host_names(typed), sep="\n")
            except ValueError:
                raise Unsupported(f"Invalid hostlist: {typed}") from None
        case ["show", "job" | "jobid" | "jobs" | "JobId", *jobs]:
            _check_is_own(allocation, jobs)
            print(*_describe(allocation), sep=" " if one_line else "\n   ")
        case ["requeue", job]:
            _check_is_own(allocation, [job])
            if not allocation.requeue:
                raise Unsupported("This job has --no-requeue.")
            if not ask(allocation.supervisor, REQUEUE):
                raise Unsupported("This job has ended.")
        case _:
            raise Unsupported("Muster supports only `show hostnames`, `show job` and `requeue ID`.")
    return 0


def scancel(allocation: Allocation, arguments: list[str]) -> int:
    if len(arguments) != 1:
        raise Unsupported("Muster supports only `scancel $SLURM_JOB_ID`. See `muster cancel`.")
    _check_is_own(allocation, arguments)
    ask(allocation.supervisor, CANCEL)
    return 0


def _check_is_own(allocation: Allocation, jobs: list[str]) -> None:
    for job in jobs:
        if not allocation.is_named(re.sub(r"(?i)^jobid=", "", job)):
            own = allocation.variables["SLURM_JOB_ID"]
            raise Unsupported(f"A script can name only its own job, {own}, and not {job}.")


def _describe(allocation: Allocation) -> list[str]:
    own, deadline = allocation.variables, ask(allocation.supervisor, DEADLINE) or math.inf
    end = "Unknown" if math.isinf(deadline) else time.strftime("%FT%T", time.localtime(deadline))
    return [
        f"JobId={own['SLURM_JOB_ID']} JobName={own['SLURM_JOB_NAME']}",
        f"UserId={own['SLURM_JOB_USER']}({own['SLURM_JOB_UID']})",
        "JobState=RUNNING",
        f"Requeue={int(allocation.requeue)} Restarts={own.get('SLURM_RESTART_COUNT', 0)}",
        f"EndTime={end}",
        f"Partition={own['SLURM_JOB_PARTITION']}",
        f"NodeList={allocation.node}",
        f"BatchHost={allocation.node}",
        f"NumNodes=1 NumCPUs={allocation.cpus} NumTasks={own['SLURM_TASKS_PER_NODE']}",
        f"Command={allocation.path or allocation.script}",
        f"WorkDir={allocation.workdir}",
        f"StdErr={allocation.workdir / allocation.output_path(allocation.error)}",
        f"StdOut={allocation.workdir / allocation.output_path(allocation.output)}",
    ]
