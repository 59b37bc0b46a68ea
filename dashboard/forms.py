"""The two ways to type a job. They only collect text: the job document's own rules judge it."""

from collections.abc import Sequence
from typing import Any

from django import forms
from django.conf import settings

from muster.specs.errors import Malformed, Refusal, quoted
from muster.specs.frameworks import FRAMEWORKS
from muster.specs.parsing import parse_document

ROLE = "worker"
_PREEMPTION = [("", "while borrowing"), ("anytime", "anytime"), ("never", "never")]


def _line(label: str, hint: str = "") -> forms.CharField:
    widget = forms.TextInput({"placeholder": hint, "autocomplete": "off", "spellcheck": "false"})
    return forms.CharField(label=label, required=False, widget=widget)


def _lines(label: str, hint: str, rows: int) -> forms.CharField:
    widget = forms.Textarea({"placeholder": hint, "rows": rows, "spellcheck": "false"})
    return forms.CharField(label=label, required=False, strip=False, widget=widget)


class DocumentForm(forms.Form):
    # With it, a double click or a resent form submits one job.
    nonce = forms.CharField(max_length=64)

    def document(self) -> Any:
        raise NotImplementedError

    def field_for(self, path: str) -> str | None:
        return None

    def show(self, refusal: Refusal) -> None:
        for problem in refusal.problems:
            field = self.field_for(problem.field)
            self.add_error(field, problem.message if field or problem.field == "roles" else str(problem))


class YamlForm(DocumentForm):
    yaml = _lines("Job document", "", rows=22)

    def document(self) -> Any:
        return parse_document(self.cleaned_data["yaml"].encode(), settings.MUSTER_LIMITS)


class FieldsForm(DocumentForm):
    name = _line("Name", "resnet")
    queue = forms.CharField(required=False, widget=forms.Select)
    framework = forms.CharField(required=False, widget=forms.Select(choices=[(f, f) for f in FRAMEWORKS]))
    command = _lines("Command", "python train.py", rows=3)
    workdir = _line("Working folder", "a fresh one for each task")
    replicas = _line("Workers", "1")
    gpu = _line("GPUs each", "0")
    cpu = _line("CPUs each", "1")
    memory = _line("Memory each", "1Gi")
    env = _lines("Environment", "LR=0.1", rows=3)
    time_limit = _line("Time limit", "the queue's, or none")
    retries = _line("Retries", "0")
    priority = _line("Priority", "0")
    gpu_model = _line("GPU model", "any")
    preemption = forms.CharField(required=False, widget=forms.Select(choices=_PREEMPTION))
    cluster = _line("Cluster", "the queue's")
    image = _line("Image")

    ADVANCED = ("env", "time_limit", "retries", "priority", "gpu_model", "preemption", "cluster", "image")

    def offer_queues(self, paths: Sequence[str]) -> None:
        self.fields["queue"].widget.choices = [(path, path) for path in paths]

    def uses_advanced(self) -> bool:
        return any(self[name].value() or self[name].errors for name in self.ADVANCED)

    def document(self) -> dict[str, Any]:
        job = {key: value for key, value in self.cleaned_data.items() if value.strip() and key != "nonce"}
        resources = {key: job.pop(key) for key in ("gpu", "cpu", "memory") if key in job}
        role = {"replicas": job.pop("replicas", None), "resources": resources}
        if "gpu_model" in job:
            role["gpu_model"] = [model for model in job.pop("gpu_model").split(",") if model.strip()]
        if "command" not in job:
            job["command"] = ""
        return job | {"env": _variables(job.get("env", "")), "roles": {ROLE: role}}

    def field_for(self, path: str) -> str | None:
        key = (
            path.removeprefix(f"roles.{ROLE}.").removeprefix("resources.").replace("[", ".").partition(".")[0]
        )
        return key if key in self.fields else None


def _variables(text: str) -> dict[str, str]:
    variables: dict[str, str] = {}
    for line in filter(None, map(str.strip, text.split("\n"))):
        name, equals, value = map(str.strip, line.removeprefix("export ").partition("="))
        if line.startswith("#"):
            continue
        if not equals:
            raise Malformed.at("env", f"{quoted(line)} has no '='. Write NAME=value, one on each line.")
        if name in variables:
            raise Malformed.at("env", f"{quoted(name)} is given twice. Keep one.")
        is_quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
        variables[name] = value[1:-1] if is_quoted else value
    return variables
