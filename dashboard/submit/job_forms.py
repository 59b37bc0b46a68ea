"""The submit page's two forms: a job as fields, with a row for each role, and a job as YAML.

Keys that have no field go into a YAML field named `more`, so that converting a document loses none.
"""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Self

from django.conf import settings
from pydantic import TypeAdapter, ValidationError

from dashboard.common.form_fields import TextForm, choice, comma_list, line, lines
from dashboard.submit.env_and_grid_text import (
    grid_line,
    point_line,
    read_grid,
    read_points,
    read_variables,
    variable_line,
)
from muster.specs.display_values import for_display
from muster.specs.errors import Malformed, Problem, Refusal, join_field, quoted
from muster.specs.frameworks import FRAMEWORKS
from muster.specs.job import JobSpec
from muster.specs.yaml_parser import as_yaml, parse_document

MOST_ROLES = 50
_ARGUMENTS = TypeAdapter(list[str])
_AMOUNTS = ("gpu", "cpu", "memory")
_PLAIN = ("name", "queue", "cluster", "framework", "image", "command", "setup", "workdir")
_COMMANDS = ("command", "setup")
_LIMITS = (
    "time_limit",
    "on_time_limit",
    "not_before",
    "stop_signal",
    "retries",
    "priority",
    "preemption",
    "nodes",
    "within",
)


def typed_document(spec: JobSpec) -> dict[str, Any]:
    return for_display(spec.model_dump(mode="json", exclude_defaults=True))


class RoleForm(TextForm):
    name = line("Role", "worker")
    replicas = line("Tasks", "1", inputmode="numeric")
    max_replicas = line("Elastic up to", "fixed", inputmode="numeric")
    gpu = line("GPUs each", "0")
    cpu = line("CPUs each", "1")
    memory = line("Memory each", "1Gi")
    gpu_model = line("GPU model", "any")
    command = lines("Its own command", "the job's", rows=2)
    more = lines("Other keys of the role, as YAML", "restart: on_failure", rows=2)

    @property
    def role(self) -> str:
        return self.text("name") or "worker"

    def uses_more(self) -> bool:
        return bool(self.texts(["command", "more"]) or {"command", "more"} & self.errors.keys())

    def document(self) -> dict[str, Any]:
        role = _with_command(self.texts(["replicas", "max_replicas", "command"]))
        role |= {"resources": amounts} if (amounts := self.texts(_AMOUNTS)) else {}
        role |= {"gpu_model": models} if (models := comma_list(self.text("gpu_model"))) else {}
        return _with_more(role, self.text("more"), f"roles.{self.role}.more")


class JobForm(TextForm):
    name = line("Name", "resnet")
    queue = choice("Queue", {"": "your default"})
    framework = choice(
        "Framework", {"": "generic"} | {name: name for name in FRAMEWORKS if name != "generic"}
    )
    image = line("Image", "for containers")
    command = lines("Command", "python train.py", rows=2)
    setup = lines("Setup", "runs first, once on each machine: uv sync", rows=1)
    workdir = line("Working folder", "a fresh one for each task")
    time_limit = line("Time limit", "the queue's, or none")
    on_time_limit = choice("At its time limit", {"": "fail", "requeue": "go back in line"})
    not_before = line("Start no earlier than", "22:00, tomorrow 9:00 or +2h")
    stop_signal = line("Stop signal", "SIGTERM")
    sweep = lines("Sweep", "LR=0.1,0.01\nSEED=range(3)", rows=2)
    points = lines("Or a list of points, one on each line", "LR=0.1, BS=32\nLR=0.01, BS=64", rows=2)
    max_parallel = line("Jobs at once", "all", inputmode="numeric")
    env = lines("Environment", "LR=0.1", rows=3)
    retries = line("Retries", "0")
    priority = line("Priority", "0")
    preemption = choice("May be preempted", {"": "while borrowing", "anytime": "anytime", "never": "never"})
    cluster = line("Cluster", "the queue's")
    nodes = line("Only on these nodes", "any, or names: gpu01, gpu[04-06]")
    within = line("Keep its tasks in one", "node label, e.g. rack")
    more = lines("Other keys, as YAML", "grace: 2m", rows=2)

    SWEEP = ("sweep", "points", "max_parallel")
    TIMING = ("not_before", "on_time_limit", "stop_signal")
    ADVANCED = ("env", "retries", "priority", "preemption", "cluster", "nodes", "within", "more")
    notes: Sequence[str] = ()
    """Notes on what the import left out, if the form was just filled from another system's file."""

    def __init__(self, data: Mapping[str, Any]) -> None:
        super().__init__(data)
        prefixes = [match[1] for key in data if (match := re.fullmatch(r"(role[0-9]{1,4})-name", key))]
        self.roles = [RoleForm(data, prefix=prefix) for prefix in prefixes[:MOST_ROLES] or ["role0"]]

    @classmethod
    def showing(cls, document: Any) -> Self:
        """Fill the form from a result of `parse_document`, which need not be a valid job."""
        if not isinstance(document, dict):
            raise Malformed.at("", "The form holds one job. Submit a list of jobs from this tab.")
        rest = dict(document)
        roles = rest.pop("roles", None) or {}
        if not isinstance(roles, dict) or not all(isinstance(role or {}, dict) for role in roles.values()):
            raise Malformed.at(
                "roles", "Write each role as a name with its keys, such as worker: {replicas: 2}."
            )
        if len(roles) > MOST_ROLES:
            raise Malformed.at(
                "roles", f"The form holds at most {MOST_ROLES} roles. Submit it from this tab."
            )
        if rest.get("on_time_limit") == "fail":
            del rest["on_time_limit"]
        if (
            isinstance(nodes := rest.get("nodes"), list)
            and nodes
            and all(_fits_a_field("", n) for n in nodes)
        ):
            rest["nodes"] = ", ".join(nodes)
        data = _take_texts(rest, (*_PLAIN, *_LIMITS))
        data |= {"env": _take_variables(rest)} | _take_sweep(rest)
        for number, (name, role) in enumerate(roles.items()):
            data |= {f"role{number}-{key}": text for key, text in _role_texts(name, dict(role or {})).items()}
        return cls(data | {"more": as_yaml(rest) if rest else ""})

    def with_role_added(self) -> Self:
        number = max(int(str(role.prefix).removeprefix("role")) for role in self.roles) + 1
        names = {role.role for role in self.roles}
        name = next(
            candidate
            for candidate in ("worker", "master", f"role-{number + 1}")
            if candidate not in names or "-" in candidate
        )
        form = type(self)(self._texts_of(self.roles) | {f"role{number}-name": name})
        form.roles[-1].fields["name"].widget.attrs["autofocus"] = True
        return form

    def without_role(self, prefix: str) -> Self:
        return type(self)(self._texts_of([role for role in self.roles if role.prefix != prefix]))

    def _texts_of(self, roles: Sequence[RoleForm]) -> dict[str, str]:
        return {form.add_prefix(name): form.text(name) for form in (self, *roles) for name in form.fields}

    def uses_sweep(self) -> bool:
        return bool(self.texts(self.SWEEP) or self.errors.keys() & self.SWEEP)

    def uses_timing(self) -> bool:
        return bool(self.texts(self.TIMING) or self.errors.keys() & self.TIMING)

    def uses_advanced(self) -> bool:
        return bool(self.texts(self.ADVANCED) or self.errors.keys() & self.ADVANCED)

    def document(self) -> dict[str, Any]:
        job = _with_command(self.texts((*_PLAIN, *_LIMITS)))
        job |= {"env": variables} if (variables := read_variables(self.text("env"))) else {}
        values = {"grid": read_grid(self.text("sweep")), "points": read_points(self.text("points"))}
        sweep = {key: given for key, given in values.items() if given} | self.texts(["max_parallel"])
        job |= {"sweep": sweep} if sweep else {}
        roles: dict[str, Any] = {}
        for form in self.roles:
            if form.role in roles:
                raise Malformed.at(f"roles.{form.role}", "Two roles have this name. Rename one.")
            roles[form.role] = form.document()
        return _with_more(job, self.text("more"), "more") | {"roles": roles}

    def show(self, refusal: Refusal) -> None:
        for problem in refusal.problems:
            form, field, below = self._field_for(problem.field)
            form.add_error(field, str(Problem(below, problem.message)))

    def describe(self, problem: Problem) -> str:
        """The problem with its field's label, for showing away from that field."""
        return str(Problem(self._label_of(problem.field), problem.message))

    def describe_note(self, note: str) -> str:
        return re.sub(r"^(env|roles|sweep)\.\S*[^\s:]", lambda key: self._label_of(key[0]), note)

    def _label_of(self, path: str) -> str:
        form, field, below = self._field_for(path)
        label = str(form.fields[field].label) if field else ""
        if isinstance(form, RoleForm) and (field == "name" or len(self.roles) > 1):
            label += f" ({form.role})"
        return ": ".join(filter(None, (label, below)))

    def _field_for(self, path: str) -> tuple[TextForm, str | None, str]:
        """The form and field for a path in the document, and the rest of the path below that field."""
        for role in sorted(self.roles, key=lambda role: -len(role.role)):
            if f"{path}.".startswith(prefix := f"roles.{role.role}."):
                below = path[len(prefix) :]
                if (key := _first_key(below.removeprefix("resources."))) in role.fields:
                    return role, key, ""
                return (role, "more", below) if key and role.text("more") else (role, "name", "")
        if path == "sweep.max_parallel":
            return self, "max_parallel", ""
        if path.startswith("sweep.points") and self.text("points"):
            return self, "points", path.partition("sweep.points")[2].partition(".")[2]
        if variable := re.match(r"(env|sweep\.grid)\.([^[]*)", path):
            return self, _first_key(path), variable[2]
        if (key := _first_key(path)) in self.fields and not path.startswith("sweep.max"):
            return self, key, ""
        if path in ("", "roles"):
            return self, None, ""
        return self, "more" if self.text("more") else None, path


def _first_key(path: str) -> str:
    return re.split(r"[.\[]", path)[0]


def _as_command(text: str) -> str | list[str]:
    """Read a JSON list of strings as arguments that run without a shell. Other text stays as it is."""
    with suppress(ValidationError):
        return _ARGUMENTS.validate_json(text)
    return text


def _with_command(texts: dict[str, str]) -> dict[str, Any]:
    return {key: _as_command(text) if key in _COMMANDS else text for key, text in texts.items()}


def _fits_a_field(key: str, value: Any) -> bool:
    if not isinstance(value, str) or not value.strip() or "\r" in value:
        return False
    return _as_command(value) == value if key in _COMMANDS else (value == value.strip() and "\n" not in value)


def _take_texts(document: dict[str, Any], keys: Sequence[str]) -> dict[str, str]:
    texts = {key: document.pop(key) for key in keys if _fits_a_field(key, document.get(key))}
    for key in (key for key in _COMMANDS if key in keys):
        if isinstance(arguments := document.get(key), list) and all(
            isinstance(one, str) for one in arguments
        ):
            texts[key] = json.dumps(document.pop(key), ensure_ascii=False)
    return texts


def _role_texts(name: object, role: dict[str, Any]) -> dict[str, str]:
    texts = {"name": str(name)} | _take_texts(role, ("replicas", "max_replicas", "command"))
    if isinstance(role.get("resources"), dict):
        texts |= _take_texts(others := dict(role.pop("resources")), _AMOUNTS)
        role |= {"resources": others} if others else {}
    models: Any = (
        role.get("gpu_model") if isinstance(role.get("gpu_model"), list) else [role.get("gpu_model")]
    )
    if models and all(_fits_a_field("", model) and "," not in model for model in models):
        texts["gpu_model"] = ", ".join(models)
        del role["gpu_model"]
    return texts | {"more": as_yaml(role) if role else ""}


def _take_variables(document: dict[str, Any]) -> str:
    if not isinstance(document.get("env"), dict):
        return ""
    variables = document.pop("env")
    written = {name: text for name, value in variables.items() if (text := variable_line(name, value))}
    others = {name: value for name, value in variables.items() if name not in written}
    document |= {"env": others} if others else {}
    return "\n".join(written.values())


def _take_sweep(document: dict[str, Any]) -> dict[str, str]:
    if not isinstance(document.get("sweep"), dict) or not document["sweep"]:
        return {}
    texts = _take_texts(sweep := dict(document.pop("sweep")), ["max_parallel"])
    grid = sweep["grid"] if isinstance(sweep.get("grid"), dict) else {}
    # Put all of the grid's variables in the field or none, since their order decides the jobs' order.
    written = [text for name, values in grid.items() if (text := grid_line(name, values))]
    if grid and len(written) == len(grid):
        texts["sweep"] = "\n".join(written)
        del sweep["grid"]
    points = sweep["points"] if isinstance(sweep.get("points"), list) else []
    if points and len(written := list(filter(None, map(point_line, points)))) == len(points):
        texts["points"] = "\n".join(written)
        del sweep["points"]
    document |= {"sweep": sweep} if sweep else {}
    return texts


def _with_more(document: dict[str, Any], text: str, field: str) -> dict[str, Any]:
    try:
        more = parse_document(text.encode(), settings.MUSTER_LIMITS) if text else {}
    except Refusal as refusal:
        raise Malformed.at(field, str(refusal)) from None
    if not isinstance(more, dict) or "roles" in more:
        raise Malformed.at(field, "Write keys and values, such as grace: 2m. Roles have their own rows.")
    for key, value in more.items():
        both = isinstance(value, dict) and isinstance(document.get(key), dict)
        twice = (
            [join_field(key, str(name)) for name in value if name in document[key]]
            if both
            else [key] * (key in document)
        )
        if twice:
            raise Malformed.at(field, f"{quoted(twice[0])} is in its own field too. Keep one.")
        document[key] = document[key] | value if both else value
    return document


class YamlForm(TextForm):
    yaml = lines(
        "Job document",
        "Muster's own, a Slurm script, a Kubeflow job, a SparkApplication, a batch Job or a Submarine spec",
        rows=22,
    )

    def document(self) -> Any:
        return parse_document(self.text("yaml").encode(), settings.MUSTER_LIMITS)

    def show(self, refusal: Refusal) -> None:
        for problem in refusal.problems:
            self.add_error(None, self.describe(problem))

    def describe(self, problem: Problem) -> str:
        return problem.message if problem.field == "roles" else str(problem)

    def describe_note(self, note: str) -> str:
        return note


Form = JobForm | YamlForm
