"""Implements `tailor`: rounds task sizes as YARN does, and adds the application master to the gang."""

import re
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

import httpx

from muster.specs.errors import CannotRun, Problem, quoted
from muster.specs.job import JobSpec
from muster.specs.quantities import CPU, MEMORY, MIB, WHOLE, Resources, format_amount
from muster.submitters.protocol import Origin, Tailoring, Unreachable
from muster.submitters.yarn.control_client import is_container_variable
from muster.submitters.yarn.rest_client import Rest, as_list
from muster.submitters.yarn.settings import YarnSettings

MASTER = "yarn-am"
"""The helper role that stands for the application master's container."""
FRESH_SECONDS, RETRY_SECONDS = 60, 10
_CONF_TIMEOUT = httpx.Timeout(3)
_UNITS = {MEMORY: ("mb", "memory-mb", MIB), CPU: ("vcores", "vcores", WHOLE)}
# What the NodeManager's Docker runtime accepts, and nothing that YARN would substitute.
_IMAGE = re.compile(r"[\w][\w./:@-]*", re.ASCII)


@dataclass(frozen=True)
class Configuration:
    """The ResourceManager's configuration. It is empty until it could be read."""

    values: Mapping[str, str]

    def allocation(self, bound: str, resource: str) -> int:
        """The `minimum` or `maximum` for one container, or 0."""
        suffix, type_name, unit = _UNITS[resource]
        keys = (
            f"yarn.resource-types.{type_name}.{bound}-allocation",
            f"yarn.scheduler.{bound}-allocation-{suffix}",
        )
        return next((int(value) * unit for key in keys if (value := self.values.get(key, "")).isdigit()), 0)

    @property
    def has_docker(self) -> bool:
        return "docker" in self.values.get("yarn.nodemanager.runtime.linux.allowed-runtimes", "")

    @property
    def kill_delay(self) -> float:
        """From the SIGTERM with which a NodeManager ends a container to its SIGKILL, in seconds."""
        return int(self.values.get("yarn.nodemanager.sleep-delay-before-sigkill.ms", 250)) / 1000


class JobResolver:
    def __init__(self, rest: Rest, settings: YarnSettings) -> None:
        self._rest, self._settings = rest, settings
        self._configuration, self._stale_at = Configuration({}), 0.0

    def configuration(self) -> Configuration:
        if time.monotonic() >= self._stale_at:
            self._stale_at = time.monotonic() + RETRY_SECONDS
            with suppress(Unreachable):
                rows = as_list(self._rest.get("/conf", timeout=_CONF_TIMEOUT), "properties")
                self._configuration = Configuration({row["key"]: row["value"] for row in rows})
                self._stale_at = time.monotonic() + FRESH_SECONDS
        return self._configuration

    def uses_docker(self) -> bool:
        return self.configuration().has_docker if self._settings.docker is None else self._settings.docker

    def tailor(self, spec: JobSpec, origin: Origin) -> Tailoring:
        asked = {name: spec.task_size(name, self._settings.per_gpu) for name in spec.roles}
        sizes = {name: self.rounded(size) for name, size in asked.items()}
        if problems := [*self._unsupported(spec, origin), *self._oversized(sizes)]:
            raise CannotRun(*problems)
        user = origin.account if self._settings.run_as_owner else self._settings.user
        return Tailoring(
            sizes=sizes | {MASTER: self.rounded({CPU: WHOLE, MEMORY: self._settings.am_memory})},
            details={"user": user, "queue": origin.yarn_queue, "nodes": spec.nodes or []},
            notes=list(self._notes(spec, asked, sizes)),
        )

    def rounded(self, size: Resources) -> dict[str, int]:
        """Round a size up to a multiple of the minimum allocation, as YARN would."""
        rounded = dict(size)
        for resource, (_, _, unit) in _UNITS.items():
            step = self.configuration().allocation("minimum", resource) or unit
            rounded[resource] = max(-(-size.get(resource, 0) // step), 1) * step
        return rounded

    def _unsupported(self, spec: JobSpec, origin: Origin) -> Iterator[Problem]:
        cluster = f"The cluster {self._settings.name}"
        if self._settings.run_as_owner and not origin.account:
            advice = "Ask an admin to link one."
            yield Problem(
                "cluster", f"{cluster} runs a job as its owner's Unix account, and you have none. {advice}"
            )
        if spec.within:
            yield Problem("within", f"{cluster} is YARN, which picks the nodes itself. Remove this.")
        for name, role in spec.roles.items():
            if name == MASTER:
                yield Problem(
                    f"roles.{name}", "This name stands for YARN's application master. Choose another."
                )
            if role.pod_template:
                yield Problem(
                    f"roles.{name}.pod_template", f"{cluster} is YARN, which has no pods. Remove this."
                )
            if spec.runs_entry_point(name):
                yield Problem(
                    f"roles.{name}.command", f"{cluster} cannot use an image's own program. Give one."
                )
            if (image := role.image or spec.image) and not _IMAGE.fullmatch(image):
                field = f"roles.{name}.image" if role.image else "image"
                yield Problem(field, f"YARN cannot take {quoted(image)}. Use letters, digits and . / : @ _ -")

    def _oversized(self, sizes: Mapping[str, Resources]) -> Iterator[Problem]:
        for resource in _UNITS:
            most = self.configuration().allocation("maximum", resource)
            for name in (name for name, size in sizes.items() if 0 < most < size[resource]):
                message = f"YARN gives one container at most {format_amount(resource, most)}."
                yield Problem(
                    f"roles.{name}.resources.{resource}", f"{message} Ask for less, or for more replicas."
                )

    def _notes(
        self, spec: JobSpec, asked: Mapping[str, Resources], sizes: Mapping[str, Resources]
    ) -> Iterator[str]:
        for name, role in spec.roles.items():
            for resource in _UNITS:
                size = sizes[name][resource]
                if resource in role.resources and size != asked[name].get(resource):
                    amount = format_amount(resource, size)
                    yield f"roles.{name}.resources.{resource} counts as {amount}: YARN rounds it up."
            if any(most > sizes[name].get(resource, most) for resource, most in (role.limits or {}).items()):
                yield f"roles.{name}.limits is ignored: YARN holds a task to what it asks for."
        variables = {*spec.env, *(spec.secrets or ())}.union(*(role.env for role in spec.roles.values()))
        for variable in sorted(filter(is_container_variable, variables)):
            yield f"The variable {variable} is ignored: only YARN and the cluster's container_env set it."
        if (spec.image or any(role.image for role in spec.roles.values())) and not self.uses_docker():
            yield f"The image is ignored: the cluster {self._settings.name} does not run Docker containers."
