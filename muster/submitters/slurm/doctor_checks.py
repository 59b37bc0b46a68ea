"""`muster doctor` checks for a Slurm cluster: the controller, its settings, the accounts, and each node."""

import grp
import os
import pwd
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress

from muster.specs.errors import Refusal
from muster.specs.machine_id import unix_user_name
from muster.submitters.local.doctor_checks import check_account, check_owners
from muster.submitters.local.run_as.accounts import OwnerAccount, owner_account
from muster.submitters.protocol import Context, Finding, Origin, Unreachable
from muster.submitters.slurm.config_checks import check_scheduling, what_holds
from muster.submitters.slurm.controller import Controller, JobsHidden
from muster.submitters.slurm.node_checks import check_nodes
from muster.submitters.slurm.settings import SlurmSettings

_COMMANDS = ("sbatch", "scancel", "scontrol", "squeue")


def diagnose(settings: SlurmSettings, context: Context, origins: Sequence[Origin]) -> list[Finding]:
    accounts = {origin.owner: origin.account for origin in origins if origin.owner}
    owners = {}
    for user, account in accounts.items():
        with suppress(Refusal):
            owners[user] = owner_account(account, settings.job_folders)
    findings = [*check_owners(settings.job_folders, accounts), _check_group(list(owners.values()))]
    try:
        findings.extend(_check_slurm(settings, owners))
    except JobsHidden as error:
        findings.append(Finding.fault("privacy", error.detail, error.fix))
    except Unreachable as error:
        fix = f"See that `sinfo --partition={settings.partition}` lists nodes for {unix_user_name()}."
        findings.append(
            Finding.fault("slurm", str(error), f"{fix} It needs munge, slurmctld and slurm.conf.")
        )
    return findings


def _check_slurm(settings: SlurmSettings, owners: dict[str, OwnerAccount]) -> Iterator[Finding]:
    path = settings.command_env.get("PATH", os.defpath)
    if missing := [name for name in _COMMANDS if not shutil.which(name, path=path)]:
        detail = f"These commands are not on the server's PATH: {', '.join(missing)}."
        yield Finding.fault("slurm", detail, "Install Slurm's commands, which Debian has in slurm-client.")
        return
    controller = Controller(settings)
    nodes, config, partition = controller.nodes(), controller.config(), controller.partition()
    if partition["State"] == "UP":
        detail = f"Slurm {config['SLURM_VERSION']} answers. Nodes in {settings.partition}: {len(nodes)}."
        yield Finding.ok("slurm", detail)
    else:
        fix = f"Run `scontrol update PartitionName={settings.partition} State=UP`."
        yield Finding.fault("slurm", f"The partition {settings.partition} is {partition['State']}.", fix)
    yield from check_scheduling(config, partition)
    yield from what_holds(config)
    yield from _check_waiting_jobs(controller)
    usable = (
        owner for user, owner in owners.items() if not check_account(user, owner.name, settings.job_folders)
    )
    if partition["State"] == "UP" and (owner := next(usable, None)):
        yield from check_nodes(controller, owner, list({one.name: one for one in owners.values()}.values()))
    else:
        yield Finding.warning(
            "nodes", "No job could be sent to check the nodes.", "Fix the above, and try again."
        )


def _check_waiting_jobs(controller: Controller) -> Iterator[Finding]:
    """Slurm keeps a partition's room for the first job that waits there."""
    partition = controller.settings.partition
    ahead = [
        f"{job.id} of {job.user}"
        for job in controller.jobs().by_id.values()
        if (job.state, job.reason) == ("PENDING", "Resources")
        and partition in job.partitions.split(",")
        and not job.comment.startswith("muster:")
    ]
    if ahead and "bf_min_prio_reserve" not in controller.config().get("SchedulerParameters", ""):
        detail = f"Muster's jobs can be held up by others that wait in {partition}: {', '.join(ahead[:10])}."
        fix = "Move each with `scontrol update JobId=ID Partition=OTHER`, or cancel it."
        yield Finding.warning("queue", detail, fix)


def _check_group(owners: Sequence[OwnerAccount]) -> Finding:
    """Whoever is in the server's group can read and write every job's files in the state folder."""
    gid = os.getgid()
    members = {entry.pw_name for entry in pwd.getpwall() if entry.pw_gid == gid and entry.pw_uid}
    with suppress(KeyError):
        members.update(grp.getgrgid(gid).gr_mem)
    # A directory service may list nobody, and still answer for one account.
    members.update(owner.name for owner in owners if gid in os.getgrouplist(owner.name, owner.entry.pw_gid))
    if others := sorted(members - {unix_user_name(), "root"}):
        detail = f"The server's group can read every job's files, and has {', '.join(others[:10])} in it."
        return Finding.fault(
            "group", detail, f"Give {unix_user_name()} a primary group with nobody else in it."
        )
    return Finding.ok("group", "Nobody else is in the server's group.")
