"""`muster doctor` checks for a local cluster: its GPUs, sudo for each owner, its limits and its engine."""

import os
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path

from muster.specs.errors import Refusal
from muster.specs.machine_id import unix_user_name
from muster.specs.quantities import GPU
from muster.submitters.local.admission import engine_for
from muster.submitters.local.gpu.monitor import GpuMonitor
from muster.submitters.local.gpu.nvml import NO_INSTANCES
from muster.submitters.local.isolation.enforcement import Enforcement
from muster.submitters.local.isolation.findings import what_holds
from muster.submitters.local.run_as import sudo_client
from muster.submitters.local.run_as.accounts import inherited_variables, owner_account
from muster.submitters.local.settings import LocalSettings
from muster.submitters.protocol import Finding, Origin, OutputFolder

PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"
_SEE_THE_DRIVER = "See `nvidia-smi`. Reboot after upgrading the driver."
_MAKE_INSTANCES = (
    "Create instances with `nvidia-smi mig -i N -cgi PROFILE -C`, or take the card out of MIG mode."
)


def diagnose(settings: LocalSettings, origins: Sequence[Origin]) -> list[Finding]:
    accounts = {origin.owner: origin.account for origin in origins if origin.owner}
    return [
        *_check_gpus(settings),
        *(check_owners(settings.job_folders, accounts) if settings.run_as == "owner" else ()),
        *what_holds(Enforcement.of(settings)),
        _check_engine(settings, accounts),
    ]


def _check_engine(settings: LocalSettings, accounts: dict[str, str]) -> Finding:
    """Each account needs an engine of its own. Report the first that has none."""
    owners = []
    for account in filter(None, accounts.values()) if settings.run_as == "owner" else ():
        with suppress(Refusal):
            owners.append(owner_account(account, settings.job_folders))
    with closing(GpuMonitor()) as gpus:
        gpus.survey([])
        cards = gpus.usable()
    try:
        for name, variables in [(owner.name, owner.variables) for owner in owners] or [("", {})]:
            engine = engine_for(name, inherited_variables() | variables | settings.env, cards)
    except Refusal as refusal:
        return Finding.warning("images", "A job with an image can be refused.", refusal.problems[0].message)
    return Finding.ok("images", f"Jobs with an image run in {engine.program}.")


def _check_gpus(settings: LocalSettings) -> Iterator[Finding]:
    with closing(GpuMonitor()) as gpus:
        survey = gpus.survey([])
    nodes = settings.nodes or ()
    declared = sum(dict(node.device_counts()).get(GPU, 0) * (node.count or 1) for node in nodes)
    for fault in survey.faults:
        yield Finding.fault("gpus", fault, _MAKE_INSTANCES if NO_INSTANCES in fault else _SEE_THE_DRIVER)
    for fault in survey.declared_in_mig_mode(range(declared)):
        yield Finding.fault("gpus", fault, "Remove the cluster's nodes. Muster then finds the instances.")
    found = sum(not card.problem for card in survey.cards.by_index.values())
    if not found and not survey.faults and (cards := _cards_on_the_bus()):
        fix = "Install NVIDIA's driver, with libnvidia-ml. In a container, start it with the GPUs."
        yield Finding.warning("gpus", f"NVIDIA cards on the PCI bus: {cards}. NVML finds none.", fix)
    elif declared > found:
        detail = f"GPUs that are declared: {declared}. NVML finds {found}."
        yield Finding.warning(
            "gpus", detail, "Unless this is a trial, correct or remove the cluster's nodes."
        )
    elif found:
        models = ", ".join(sorted({device.model for device in survey.devices.values()}))
        yield Finding.ok("gpus", f"NVML finds {len(survey.devices)}: {models}.")
    elif not survey.faults:
        fix = "If it should have one, see that `nvidia-smi` lists it."
        yield Finding.warning(
            "gpus", "This machine has no NVIDIA GPU, so only jobs without one can run.", fix
        )


def _cards_on_the_bus() -> int:
    count = 0
    for vendor in PCI_DEVICES.glob("*/vendor"):
        with suppress(OSError):
            kind = vendor.with_name("class").read_text()
            count += vendor.read_text().strip() == _NVIDIA and kind.startswith(_DISPLAY_CLASS)
    return count


def check_owners(job_folders: str, accounts: dict[str, str]) -> Iterator[Finding]:
    if not os.access(sudo_client.HELPER_PATH, os.X_OK):
        yield Finding.fault("sudo", f"{sudo_client.HELPER_PATH} cannot be run.", "Install Muster again.")
        return
    linked = {user: account for user, account in accounts.items() if account}
    if not linked:
        detail = "No user has a Unix account, so nobody can run a job, and the sudo rule was not tried."
        yield Finding.warning("sudo", detail, "Link one: muster user add NAME --unix ACCOUNT")
    elif faults := [fault for pair in linked.items() if (fault := check_account(*pair, job_folders))]:
        yield from faults
    else:
        yield Finding.ok(
            "sudo", f"{unix_user_name()} can act as each user's Unix account ({len(linked)} tried)."
        )


def check_account(user: str, account: str, job_folders: str) -> Finding | None:
    try:
        owner_account(account, job_folders)
    except Refusal as refusal:
        fix = f"Give {user} an ordinary account of this machine: muster user add {user} --unix ACCOUNT"
        return Finding.fault("accounts", str(refusal), fix)
    try:
        # Go through sudo as a task does, with a harmless request: list a folder that does not exist.
        sudo_client.OwnerOutputs(account, OutputFolder("/", ("no-such-folder",), "")).files(0)
    except Refusal as refusal:
        rule = f'{unix_user_name()} ALL = (%muster-users, !root) NOPASSWD: {sudo_client.HELPER_PATH} ""'
        fix = f"Run `usermod -aG muster-users {account}`, and see that /etc/sudoers.d/muster has: {rule}"
        return Finding.fault("sudo", str(refusal), fix)
    return None
