"""The job document."""

import re
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainValidator,
    TypeAdapter,
    WithJsonSchema,
    model_validator,
)

from muster.specs.document import Document, InvalidParts
from muster.specs.errors import Problem
from muster.specs.fields import (
    FAIL_FAST,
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
    SecretName,
    Sha256,
    Text,
    Texts,
    TimeLimit,
    at_most_characters,
    matching,
    one_or_many,
)
from muster.specs.host_lists import distinct_hosts
from muster.specs.moments import Moment
from muster.specs.process_settings import ProcessSettings
from muster.specs.quantities import (
    CPU,
    GIB,
    GPU,
    MEMORY,
    WHOLE,
    Resources,
    as_number,
    format_amount,
    is_device,
)
from muster.specs.ray import RAY
from muster.specs.slurm import SLURM, SlurmSpec
from muster.specs.spark import SPARK, SparkSpec
from muster.specs.stop_signals import DEFAULT_STOP_SIGNAL, StopSignal
from muster.specs.sweeps import SweepSpec, name_in_sweep

DEFAULT_SIZE = {CPU: WHOLE, MEMORY: GIB}
DEFAULT_GRACE = 30
DEFAULT_FINISH_TIMEOUT = 600
DEFAULT_RESIZE_AFTER = 300

Preemption = Literal["never", "borrowed", "anytime"]

_SCALAR: dict[str, Any] = {"type": ["string", "number", "boolean"]}
_LINE = TypeAdapter(Line)
_SCRIPT = TypeAdapter(Text)
_ARGUMENTS = TypeAdapter(Texts)


def _command(value: object) -> str | list[str]:
    command = _ARGUMENTS.validate_python(value) if isinstance(value, list) else _SCRIPT.validate_python(value)
    if not (command if isinstance(command, str) else "".join(command[:1])).strip():
        raise ValueError("The command is empty. Write one, such as: python train.py")
    # A script pasted from Windows or a browser would hand each carriage return to the shell.
    return command.replace("\r\n", "\n") if isinstance(command, str) else command


Command = Annotated[
    str | list[str],
    PlainValidator(_command),
    WithJsonSchema({"anyOf": [_SCALAR, {"type": "array", "items": _SCALAR}]}),
]

_PortName = Annotated[
    Text,
    matching(r"[A-Za-z][A-Za-z0-9_-]{0,30}", "Write a name, such as jupyter. Muster picks the number."),
]


def port_variable(name: str) -> str:
    return f"MUSTER_PORT_{name.upper().replace('-', '_')}"


def _distinct_ports(names: list[str]) -> list[str]:
    if len(set(map(port_variable, names))) < len(names):
        raise ValueError("Two of these would have the same variable. Rename one.")
    return names


def _id_or_name(typed: str) -> int | str:
    return int(typed) if re.fullmatch("[1-9][0-9]{0,17}", typed) else typed


def _only_names(value: object) -> object:
    if isinstance(value, dict):
        raise ValueError("List only names, as in [HF_TOKEN]. Store each value with `muster secret set NAME`.")
    return one_or_many(value)


_Ports = Annotated[
    list[_PortName], Field(max_length=16), BeforeValidator(one_or_many), AfterValidator(_distinct_ports)
]
_Nodes = Annotated[
    list[Line],
    FAIL_FAST,
    BeforeValidator(one_or_many),
    AfterValidator(lambda entries: distinct_hosts(",".join(entries))),
]
_EarlierJob = Annotated[
    int | str,
    PlainValidator(lambda value: _id_or_name(_LINE.validate_python(value))),
    WithJsonSchema({"type": ["integer", "string"]}),
]
_EarlierJobs = Annotated[list[_EarlierJob], FAIL_FAST, BeforeValidator(one_or_many)]


class RoleSpec(Document):
    replicas: PositiveCount = 1
    max_replicas: PositiveCount | None = None
    resize_after: Duration | None = None
    resources: ResourceMap = {}
    limits: ResourceMap | None = None
    gpu_model: GpuModels | None = None
    image: Line | None = None
    command: Command | None = None
    args: Texts | None = None
    env: Environment = {}
    restart: Literal["never", "on_failure", "on_signal", "always"] = "never"
    max_restarts: Count = 3
    ports: _Ports | None = None
    pod_template: PodTemplate | None = None

    @classmethod
    def explain_unknown_key(cls, key: str) -> str:
        if (resource := key.lower().removesuffix("s")) in (CPU, MEMORY, GPU):
            return f"Unknown key. Put it under the role's resources, as resources: {{{resource}: ...}}."
        if key in ("node", "nodes"):
            return "Unknown key. It belongs to the job, for all its roles: nodes: [gpu01]."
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

    @model_validator(mode="after")
    def _limits_make_sense(self) -> Self:
        for name, most in (self.limits or {}).items():
            if is_device(name):
                raise InvalidParts(Problem(f"limits.{name}", "Devices go under resources alone."))
            if name not in self.resources:
                raise InvalidParts(
                    Problem(f"limits.{name}", f"Give its resources the {name} to reserve, too.")
                )
            if most < self.resources[name]:
                message = (
                    f"This is less than the {format_amount(name, self.resources[name])} that it asks for."
                )
                raise InvalidParts(Problem(f"limits.{name}", message))
        return self

    @model_validator(mode="after")
    def _sizes_make_sense(self) -> Self:
        if self.max_replicas and self.max_replicas < self.replicas:
            raise InvalidParts(Problem("max_replicas", f"This is less than its {self.replicas:,} replicas."))
        if self.resize_after is not None and not self.max_replicas:
            raise InvalidParts(Problem("resize_after", "This is for an elastic role. Add max_replicas."))
        return self

    @property
    def is_elastic(self) -> bool:
        return (self.max_replicas or 0) > self.replicas

    def restarts_from(self, run: int) -> int | None:
        """The lowest exit code that restarts the task after this run. None if it is not restarted."""
        lowest = {"always": 0, "on_failure": 1, "on_signal": 128}
        return lowest.get(self.restart) if run < self.max_restarts else None

    def task_size(self, per_gpu: Resources) -> dict[str, int]:
        """One task's resources, with defaults filled in. `JobSpec.task_size` adds Spark's overhead."""
        gpus = self.resources.get(GPU, 0)
        beside_gpus = {resource: amount * gpus // WHOLE for resource, amount in per_gpu.items() if gpus}
        size = DEFAULT_SIZE | beside_gpus | self.resources
        return {resource: amount for resource, amount in size.items() if amount}


class InPlace(Document):
    """The caller's own environment, sent by `muster run`. It appears in no page or reply."""

    machine: Line
    env: Environment
    account: Line | None = None
    """If given, the job is refused unless it would run as this Unix account."""
    process: ProcessSettings | None = None


class GangSpec(Document):
    timeout: TimeLimit = None
    on_timeout: Literal["requeue", "fail"] = "requeue"


class JobSpec(Document):
    name: Annotated[Line, at_most_characters(200)]
    queue: Line | None = None
    cluster: Line | None = None
    nodes: _Nodes | None = None
    framework: Line = "generic"
    image: Line | None = None
    command: Command | None = None
    args: Texts | None = None
    setup: Command | None = None
    env: Environment = {}
    secrets: Annotated[list[SecretName], Field(max_length=100), BeforeValidator(_only_names)] | None = None
    workdir: Line | None = None
    upload: Sha256 | None = None
    priority: Integer = 0
    time_limit: TimeLimit = None
    on_time_limit: Literal["fail", "requeue"] | None = None
    not_before: Moment | None = None
    retries: Count = 0
    max_total_restarts: Count | None = None
    grace: Duration = DEFAULT_GRACE
    stop_signal: StopSignal | None = None
    preemption: Preemption = "borrowed"
    gang: GangSpec = GangSpec()
    within: Line | None = None
    wait_for: Annotated[list[Name], Field(min_length=1), FAIL_FAST, BeforeValidator(one_or_many)] | None = (
        None
    )
    finish_timeout: Duration = DEFAULT_FINISH_TIMEOUT
    after: _EarlierJobs | None = None
    after_end: _EarlierJobs | None = None
    after_failure: _EarlierJobs | None = None
    hold: bool | None = None
    sweep: SweepSpec | None = None
    spark: SparkSpec | None = None
    slurm: SlurmSpec | None = None
    roles: Annotated[dict[Name, RoleSpec], Field(min_length=1)]
    in_place: InPlace | None = Field(None, repr=False)

    @classmethod
    def explain_unknown_key(cls, key: str) -> str:
        if key == "pod_template":
            return "Unknown key. It belongs to a role: roles: {worker: {pod_template: ...}}."
        if key in ("max_replicas", "resize_after"):
            return "Unknown key. It belongs to a role: roles: {worker: {replicas: 2, max_replicas: 8}}."
        if key in ("resources", "replicas", "gpu", "gpus", "gpu_model", "restart", "ports"):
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
        for name, role in self.roles.items():
            command, args = self._program(name)
            if command is None and args is None and self.framework.lower() not in (SPARK, SLURM, RAY):
                message = f"This is required: give the job a command, or give one to the role '{name}'."
                raise InvalidParts(Problem("command", message))
            if isinstance(command, str) and args is not None:
                field = "args" if role.args is None else f"roles.{name}.args"
                raise InvalidParts(Problem(field, "The command is a string, so write its arguments in it."))
        return self

    @model_validator(mode="after")
    def _has_one_elastic_role(self) -> Self:
        if len(elastic := [name for name, role in self.roles.items() if role.is_elastic]) > 1:
            message = f"Only one role of a job can be elastic, and '{elastic[0]}' is. Remove one."
            raise InvalidParts(Problem(f"roles.{elastic[1]}.max_replicas", message))
        return self

    @model_validator(mode="after")
    def _has_one_working_folder(self) -> Self:
        if self.upload and self.workdir:
            raise InvalidParts(Problem("workdir", "A job with an upload runs in that folder. Remove one."))
        return self

    @model_validator(mode="after")
    def _each_variable_has_one_source(self) -> Self:
        """A sweep may replace a value of the job's `env`, which is then the default for a single run."""
        of_roles = {key: f"roles.{name}.env" for name, role in self.roles.items() for key in role.env}
        swept = self.sweep.variables if self.sweep else {}
        for key in swept.keys() & of_roles.keys():
            raise InvalidParts(Problem(f"{swept[key]}.{key}", f"{of_roles[key]} sets it too. Remove one."))
        others = of_roles | dict.fromkeys(self.env, "env") | swept
        for key in others.keys() & set(self.secrets or ()):
            raise InvalidParts(Problem("secrets", f"{others[key]} sets {key} too. Remove one."))
        return self

    def _program(self, name: str) -> tuple[str | list[str] | None, list[str] | None]:
        """The role's command and args. A role with a command of its own does not take the job's args."""
        role = self.roles[name]
        return role.command or self.command, role.args if role.command or role.args is not None else self.args

    @property
    def task_count(self) -> int:
        return sum(role.replicas for role in self.roles.values())

    @property
    def earlier_ids(self) -> list[int]:
        listed = (*(self.after or ()), *(self.after_end or ()), *(self.after_failure or ()))
        return [earlier for earlier in listed if isinstance(earlier, int)]

    @property
    def elastic_role(self) -> str | None:
        return next((name for name, role in self.roles.items() if role.is_elastic), None)

    @property
    def has_own_stop_signal(self) -> bool:
        return self.stop_signal not in (None, DEFAULT_STOP_SIGNAL)

    def largest(self) -> Self:
        """The job with all the tasks that it may have. `task_count` and `tasks` give the fewest."""
        name = self.elastic_role
        return self._with_replicas(name, self.roles[name].max_replicas or 0) if name else self

    def as_placed(self, roles: Iterable[str]) -> Self:
        """The job at the size of one attempt, given the role of each of that attempt's tasks."""
        name = self.elastic_role
        return self._with_replicas(name, list(roles).count(name)) if name else self

    def _with_replicas(self, name: str, replicas: int) -> Self:
        role = self.roles[name].model_copy(update={"replicas": replicas})
        return self.model_copy(update={"roles": self.roles | {name: role}})

    def job_names(self) -> list[str]:
        """The names of the jobs that this document makes: one, or one for each point of its sweep."""
        return [name_in_sweep(self.name, at) for at in range(self.sweep.size)] if self.sweep else [self.name]

    def tasks(self) -> Iterator[tuple[str, int]]:
        """The role and index of each task, in the document's order."""
        return ((name, index) for name, role in self.roles.items() for index in range(role.replicas))

    def argv(self, role: str) -> list[str]:
        command, args = self._program(role)
        return ["/bin/sh", "-c", command] if isinstance(command, str) else [*(command or ()), *(args or ())]

    def runs_entry_point(self, role: str) -> bool:
        """Whether the role has no command, so that its `argv` goes to the image's entry point."""
        return self._program(role)[0] is None and not (self.spark or self.slurm or self.framework == RAY)

    def task_size(self, role: str, per_gpu: Resources) -> dict[str, int]:
        """The resources that one task is charged for, before anything that its back end adds."""
        size = self.roles[role].task_size(per_gpu)
        return size | {MEMORY: self.spark.memory(role, size[MEMORY])} if self.spark else size

    def task_limits(self, role: str, per_gpu: Resources) -> dict[str, int]:
        """One task's resource limits, for back ends that enforce limits."""
        size, declared = self.task_size(role, per_gpu), self.roles[role]
        limits = declared.resources if declared.limits is None else declared.limits
        named = {name: max(limits[name], size[name]) for name in limits if name in size}
        return named | {kind: amount for kind, amount in size.items() if is_device(kind)}


class JobChanges(Document):
    """What an admin may change after a job was submitted. Its owner may change the time limit."""

    never_blank = {"time_limit": "Write a duration, or 0 for no limit."}

    priority: Integer | None = None
    queue: Line | None = None
    time_limit: TimeLimit = None


def task_name(role: str, index: int) -> str:
    return f"{role}-{index}"
