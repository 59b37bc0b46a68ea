"""The job document."""

from collections.abc import Iterator
from typing import Annotated, Literal, Self

from pydantic import Field, PlainValidator, TypeAdapter, WithJsonSchema, model_validator

from muster.specs.document import Document, InvalidParts
from muster.specs.errors import Problem
from muster.specs.fields import (
    Count,
    Duration,
    Environment,
    GpuModels,
    Integer,
    Line,
    Name,
    PodTemplate,
    PositiveCount,
    ResourceMap,
    Text,
    TimeLimit,
    at_most_characters,
)
from muster.specs.quantities import CPU, GIB, GPU, MEMORY, WHOLE, Resources, as_number, is_device

DEFAULT_SIZE = {CPU: WHOLE, MEMORY: GIB}
DEFAULT_GRACE = 30

Preemption = Literal["never", "borrowed", "anytime"]

_SCRIPT = TypeAdapter(Text)
_ARGUMENTS = TypeAdapter(list[Text])


def _command(value: object) -> str | list[str]:
    command = _ARGUMENTS.validate_python(value) if isinstance(value, list) else _SCRIPT.validate_python(value)
    if not (command if isinstance(command, str) else "".join(command[:1])).strip():
        raise ValueError("The command is empty. Write one, such as: python train.py")
    # A script pasted from Windows or a browser would hand each carriage return to the shell.
    return command.replace("\r\n", "\n") if isinstance(command, str) else command


Command = Annotated[
    str | list[str],
    PlainValidator(_command),
    WithJsonSchema({"anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "string"}}]}),
]


class RoleSpec(Document):
    replicas: PositiveCount = 1
    resources: ResourceMap = {}
    gpu_model: GpuModels | None = None
    image: Line | None = None
    command: Command | None = None
    env: Environment = {}
    restart: Literal["never", "on_failure", "on_signal", "always"] = "never"
    max_restarts: Count = 3
    pod_template: PodTemplate | None = None

    @classmethod
    def explain_unknown_key(cls, key: str) -> str:
        if (resource := key.lower().removesuffix("s")) in (CPU, MEMORY, GPU):
            return f"Unknown key. Put it under the role's resources, as resources: {{{resource}: ...}}."
        return super().explain_unknown_key(key)

    @model_validator(mode="after")
    def _devices_make_sense(self) -> Self:
        for kind, amount in self.resources.items():
            if is_device(kind) and amount > WHOLE and amount % WHOLE:
                message = f"A task takes whole devices, or part of one, so not {as_number(kind, amount)}."
                raise InvalidParts(Problem(f"resources.{kind}", message))
        if self.gpu_model and not self.resources.get(GPU):
            raise InvalidParts(Problem("gpu_model", "This role asks for no GPU. Add gpu to its resources."))
        return self

    def task_size(self, per_gpu: Resources) -> dict[str, int]:
        """What one task counts as, before anything that its back end adds."""
        gpus = self.resources.get(GPU, 0)
        beside_gpus = {resource: amount * gpus // WHOLE for resource, amount in per_gpu.items() if gpus}
        size = DEFAULT_SIZE | beside_gpus | self.resources
        return {resource: amount for resource, amount in size.items() if amount}


class InPlace(Document):
    """The caller's own environment, sent by `muster run`. It appears in no page or reply."""

    machine: Line
    env: Environment


class GangSpec(Document):
    timeout: TimeLimit = None
    on_timeout: Literal["requeue", "fail"] = "requeue"


class JobSpec(Document):
    not_yet = {"sweep": "Running a sweep", "after": "Waiting for other jobs", "secrets": "Storing secrets"}

    name: Annotated[Line, at_most_characters(200)]
    queue: Line | None = None
    cluster: Line | None = None
    framework: Line = "generic"
    image: Line | None = None
    command: Command | None = None
    env: Environment = {}
    workdir: Line | None = None
    priority: Integer = 0
    time_limit: TimeLimit = None
    retries: Count = 0
    grace: Duration = DEFAULT_GRACE
    preemption: Preemption = "borrowed"
    gang: GangSpec = GangSpec()
    within: Line | None = None
    roles: Annotated[dict[Name, RoleSpec], Field(min_length=1)]
    in_place: InPlace | None = Field(None, repr=False)

    @classmethod
    def explain_unknown_key(cls, key: str) -> str:
        if key == "pod_template":
            return "Unknown key. It belongs to a role: roles: {worker: {pod_template: ...}}."
        if key in ("resources", "replicas", "gpu", "gpus", "gpu_model", "restart"):
            return "Unknown key. It belongs to a role: roles: {worker: {replicas: 2, resources: {gpu: 1}}}."
        return super().explain_unknown_key(key)

    @model_validator(mode="before")
    @classmethod
    def _allow_bare_roles(cls, data: object) -> object:
        if isinstance(data, dict) and isinstance(roles := data.get("roles"), dict):
            return data | {"roles": {name: {} if role is None else role for name, role in roles.items()}}
        return data

    @model_validator(mode="after")
    def _every_role_has_a_command(self) -> Self:
        if self.command is None and (bare := [name for name, role in self.roles.items() if not role.command]):
            message = f"This is required: give the job a command, or give one to the role '{bare[0]}'."
            raise InvalidParts(Problem("command", message))
        return self

    @property
    def task_count(self) -> int:
        return sum(role.replicas for role in self.roles.values())

    def tasks(self) -> Iterator[tuple[str, int]]:
        """The role and index of each task, in the document's order."""
        return ((name, index) for name, role in self.roles.items() for index in range(role.replicas))

    def argv(self, role: str) -> list[str]:
        command = self.roles[role].command or self.command
        assert command is not None
        return ["/bin/sh", "-c", command] if isinstance(command, str) else command


class JobChanges(Document):
    """What an admin may change after a job was submitted."""

    never_blank = {"time_limit": "Write a duration, or 0 for no limit."}

    priority: Integer | None = None
    queue: Line | None = None
    time_limit: TimeLimit = None


def task_name(role: str, index: int) -> str:
    return f"{role}-{index}"
