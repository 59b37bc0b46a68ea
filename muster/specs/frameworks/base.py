from collections.abc import Mapping, Sequence
from typing import ClassVar

from muster.specs.job import JobSpec
from muster.specs.launch import Address, Member


class Framework:
    """What a kind of job needs from its tasks. Pure, and blind to back ends. As it is, `generic`."""

    owned_variables: ClassVar[frozenset[str]] = frozenset()
    """Variables that a job's `env` cannot change."""

    def check(self, spec: JobSpec) -> JobSpec:
        """The job with its roles named and ordered as the framework has them. Raises `Malformed`."""
        return spec

    def environment(
        self, spec: JobSpec, member: Member, peers: Mapping[str, Sequence[Address]]
    ) -> dict[str, str]:
        """The task's variables. Those outside `owned_variables` are defaults."""
        return {}

    def deciding_roles(self, spec: JobSpec) -> set[str]:
        """The job succeeds once every task of these roles has exited 0."""
        return set(spec.roles)
