"""Finds the container engine that a Unix account can use."""

import json
import os
import pwd
import re
import shutil
import socket
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from muster.specs.errors import CannotRun
from muster.specs.machine_id import unix_user_name
from muster.submitters.local.isolation.probe import has_systemd, lingers
from muster.submitters.local.process.short_commands import Completed
from muster.submitters.local.run_as import actions

_NO_ENGINE = "This cluster has no container engine. An admin can install Podman, or you can remove the image."
# The first that reads CDI files.
_OLDEST_PODMAN = (4, 1)
_WARM_UP_SECONDS = 5


@dataclass(frozen=True, kw_only=True)
class Engine:
    program: str
    account: str
    """Who runs it. Empty for the server's own account."""
    env: dict[str, str]
    """The engine's own variables. None comes from a job."""
    is_docker: bool = False
    user: str = "0:0"
    """The user and group in a container that are the account itself outside it."""
    groups: tuple[int, ...] = ()
    user_variables: dict[str, str] = field(default_factory=dict)
    """Defaults for the tasks of that user."""
    version: tuple[int, ...] = ()
    """Podman's."""

    def command(self, *arguments: str) -> list[str]:
        return [self.program, *["--cgroup-manager=cgroupfs"] * (not self.is_docker), *arguments]

    def run(self, *arguments: str, seconds: float = 30) -> Completed:
        """It can time out though all is well: Podman's commands wait while any pull unpacks a layer."""
        return actions.run(self.account, self.command(*arguments), self.env, seconds)

    def warm_up(self) -> None:
        """Raises `CannotRun` if it does not work.

        Rootless Podman's first command starts a process that all of the account's containers share. Call this
        outside a supervisor, so that no task's end takes it along.
        """
        if not self.is_docker:
            answer = self.run("ps", "--quiet", "--last=1", seconds=_WARM_UP_SECONDS)
            if answer.code and not answer.timed_out:
                raise CannotRun.at("image", f"Podman does not work for this account: {answer.last_error}")


def find_engine(account: str, env: Mapping[str, str], check: Callable[[Engine], object]) -> Engine:
    """Podman, or else Docker. `check` may refuse one. Raises the first one's `CannotRun`, with the fix."""
    entry = pwd.getpwnam(account) if account else None
    unix = _Account(account or unix_user_name(), entry.pw_uid if entry else os.getuid(), entry)
    runtime = {"XDG_RUNTIME_DIR": f"/run/user/{unix.uid}"} if unix.uid and has_systemd() else {}
    refusals = []
    for name, set_up in (("podman", _podman), ("docker", _docker)):
        if program := shutil.which(name, path=env.get("PATH", os.defpath)):
            try:
                check(
                    engine := set_up(Engine(program=program, account=account, env={**runtime, **env}), unix)
                )
            except CannotRun as refusal:
                refusals.append(refusal)
            else:
                return engine
    raise refusals[0] if refusals else CannotRun.at("image", _NO_ENGINE)


class _Account(NamedTuple):
    name: str
    uid: int
    entry: pwd.struct_passwd | None
    """None for the server's own, which a container may run under a number without a name."""


def _podman(engine: Engine, account: _Account) -> Engine:
    found = re.search(r"(\d+)\.(\d+)", actions.run("", [engine.program, "--version"], {}).output)
    if (version := tuple(map(int, found.groups())) if found else ()) < _OLDEST_PODMAN:
        raise CannotRun.at("image", f"{engine.program} is older than 4.1. An admin can upgrade it.")
    if account.uid and has_systemd() and not lingers(account.name):
        why = f"Podman would lose track of the container when {account.name} logs out"
        raise CannotRun.at("image", f"{why}. Run this once: loginctl enable-linger {account.name}")
    # If it can reach the account's systemd, Podman moves itself out of the task's cgroup.
    no_bus = {"DBUS_SESSION_BUS_ADDRESS": f"unix:path={os.devnull}"}
    return replace(engine, env=engine.env | no_bus, version=version)


def _docker(engine: Engine, account: _Account) -> Engine:
    of_server = {name: os.environ[name] for name in ("DOCKER_HOST",) if name in os.environ}
    engine = replace(engine, env=of_server | engine.env, is_docker=True)
    answer = engine.run("info", "--format={{json .}}")
    info = json.loads(answer.output) if answer.output.startswith("{") else {}
    if not (host := info.get("Name")):
        why = " ".join(info.get("ServerErrors") or [answer.last_error])
        raise CannotRun.at("image", f"{_NO_ENGINE} {account.name} cannot use its Docker: {why}")
    if host != socket.gethostname():
        raise CannotRun.at("image", f"{_NO_ENGINE} Its Docker runs containers on another machine, {host}.")
    if not account.uid or "name=rootless" in (info.get("SecurityOptions") or ()):
        return engine
    gid = account.entry.pw_gid if account.entry else os.getgid()
    groups = os.getgrouplist(account.name, gid) if account.entry else os.getgroups()
    # The image knows no such user, and libraries fail without a name, or a home that they can write to.
    variables = {"USER": account.name, "LOGNAME": account.name, "HOME": "/tmp"}
    return replace(engine, user=f"{account.uid}:{gid}", groups=tuple(groups), user_variables=variables)
