"""Converts a batch script, with how it was submitted, to a job document."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime, tzinfo
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any, Self

from muster.specs.batch_scripts import SBATCH
from muster.specs.document import Document
from muster.specs.errors import Malformed, Problem, join_field, quoted
from muster.specs.fields import Environment, Line, Text, Texts
from muster.specs.frameworks.base import WORKER
from muster.specs.importers.sbatch import begin, values
from muster.specs.importers.sbatch.option_table import NOTED, REFUSED
from muster.specs.importers.sbatch.options import Option, Options
from muster.specs.importers.sbatch.shape import Shape
from muster.specs.importers.source_document import Imported, without_blanks
from muster.specs.slurm import SLURM

_OPTIONS_OF_KEYS = {
    "name": "job-name",
    "queue": "partition",
    "cluster": "clusters",
    "nodes": "nodelist",
    "time_limit": "time",
    "not_before": "begin",
    "after": "dependency",
    "after_end": "dependency",
    "after_failure": "dependency",
    "sweep": "array",
    "env": "export",
    "workdir": "chdir",
    "slurm.output": "output",
    "slurm.error": "error",
    "slurm.signal": "signal",
}
_OTHER_QUEUE = "To choose a queue and leave the script as it is, set SBATCH_PARTITION."
_NO_CALLER = (
    "It was not submitted from a folder, so it {where}has none of your variables. "
    "`muster sbatch` gives it both."
)


class ScriptRequest(Document):
    """What `muster sbatch` sends. A request that is only a script's text has only the first key."""

    sbatch: Text
    file: Line = "sbatch"
    """The script's path, from ./ if it is in the upload. Its last part is the job's name by default."""
    options: Texts = []
    args: Texts = []
    variables: Environment | None = None
    """The caller's SBATCH_* variables. None if there is no caller, as on the submit page."""
    env: Environment = {}
    workdir: Line | None = None
    """The folder that it was submitted from."""
    not_before: Any = None
    """What --begin means in the caller's time zone."""
    upload: Any = None
    in_place: Any = None

    @classmethod
    def of(cls, data: Any) -> Self | None:
        return cls.parse(data) if is_script_request(data) else None

    @cached_property
    def script(self) -> str:
        """Without what Windows adds. sbatch refuses that, but it can mean only one thing."""
        script = self.sbatch.removeprefix("\ufeff").replace("\r\n", "\n")
        if not script.startswith("#!"):
            raise Malformed.at("Line 1", "A batch script starts with its interpreter, such as #!/bin/bash.")
        if "\r" in script.partition("\n")[0]:
            raise Malformed.at("Line 1", "It has a carriage return. Save the script with Unix line endings.")
        return script

    @cached_property
    def given(self) -> Options:
        return Options(self.script, self.variables or {}, self.options)

    @property
    def export(self) -> values.Export:
        return self.given.parsed("export", values.export) or values.export("ALL")

    @property
    def chdir(self) -> Option | None:
        """None also for `--chdir=.`, which changes nothing."""
        option = self.given.get("chdir")
        return option if option and PurePosixPath(option.value).parts else None


def is_script_request(data: Any) -> bool:
    return isinstance(data, dict) and SBATCH in data and "roles" not in data


def with_begin(data: Any, now: datetime, zone: tzinfo | None = None) -> Any:
    """Settles a script's --begin in the typist's zone, by default this machine's. Other data is kept."""
    request = ScriptRequest.of(data)
    moment = request and request.given.parsed("begin", lambda text: begin.moment(text, now, zone))
    return data | {"not_before": moment.isoformat(timespec="seconds")} if moment else data


def read_script(data: Mapping[str, Any]) -> Imported:
    request = ScriptRequest.parse(data)
    options = request.given
    if refused := list(_refused(options)):
        raise Malformed(*refused)
    shape = Shape(options)
    queue, *other_queues = (options.parsed("partition", str) or "").split(",")
    sweep, after = options.parsed("array", values.array), options.parsed("dependency", values.dependencies)
    if sweep and "singleton" in (after or {}).get("after_end", ()):
        # An array's jobs have one name under Slurm.
        sweep["max_parallel"] = 1
    minutes = options.parsed("time", values.minutes)
    is_there = (
        request.in_place if request.file.startswith("/") else request.file.startswith("./") and request.upload
    )
    path = request.file if is_there else None
    # The caller's variables have it too, but a rerun or a clone does not get those.
    origin = {"SLURM_SUBMIT_DIR": request.workdir} if request.chdir and request.workdir else {}
    document: dict[str, Any] = {
        "name": options.parsed("job-name", str) or PurePosixPath(request.file).name,
        "queue": queue,
        "cluster": options.parsed("clusters", str),
        "nodes": shape.named_nodes,
        "framework": SLURM,
        "time_limit": (f"{minutes}m" if minutes % 60 else f"{minutes // 60}h") if minutes else None,
        "not_before": request.not_before or options.parsed("begin", _without_a_zone),
        "hold": "hold" in options or None,
        **(after or {}),
        "sweep": sweep,
        "workdir": _workdir(request),
        "upload": request.upload,
        "in_place": request.in_place,
        "env": origin | request.env | request.export.values,
        "args": request.args or None,
        "roles": {WORKER: without_blanks(shape.role)},
        SLURM: without_blanks(shape.tasks | _slurm_keys(options) | {"script": request.script, "path": path}),
    }
    if request.in_place and not request.export.everything:
        document[SLURM]["export"] = request.export.names
    notes = [*options.notes, *shape.notes, *_left_out(options)]
    if other_queues:
        notes.append(f"{options.given['partition'].place}: A job has one queue, so it goes to the first.")
    if request.variables is None and not request.in_place:
        has_folder = document["workdir"] or request.upload
        notes.append(_NO_CALLER.format(where="" if has_folder else "runs in an empty one, and "))
    causes = {key: options.get(name) for key, name in _OPTIONS_OF_KEYS.items()}
    causes |= {join_field("roles", WORKER, key): option for key, option in shape.causes.items()}
    places = {"": ""} | {key: f"{key}*" for key in ("in_place", "upload", "args")}
    places |= {key: option.place for key, option in causes.items() if option}
    advice = {places["queue"]: _OTHER_QUEUE} if "queue" in places else {}
    return Imported(without_blanks(document), notes=notes, places=places, advice=advice)


def _slurm_keys(options: Options) -> dict[str, Any]:
    requeue = options.last_of("requeue", "no-requeue")
    keys = {
        "output": options.parsed("output", str),
        "error": options.parsed("error", str),
        "append": options.parsed("open-mode", values.appends),
        "signal": options.parsed("signal", values.signal),
        "requeue": requeue and requeue.name == "requeue",
    }
    # --gpu-bind=none lets each task see all of its node's GPUs.
    return keys | ({"gpus_per_task": None} if _binding(options) == "none" else {})


def _binding(options: Options) -> str | None:
    return options.parsed("gpu-bind", lambda text: text.lower().removeprefix("verbose,"))


def _without_a_zone(text: str) -> str:
    if not (moment := begin.from_now(text, now := datetime.now(UTC))):
        begin.moment(text, now, UTC)
        raise ValueError(f"{quoted(text)} has no time zone here. Write now+2hours, or use `muster sbatch`.")
    return moment.isoformat(timespec="seconds")


def _workdir(request: ScriptRequest) -> str | None:
    if not (chdir := request.chdir):
        return request.workdir
    if chdir.value.startswith(("/", "~/")):
        return chdir.value
    if not request.workdir:
        raise chdir.error("The job does not run where it was submitted, so write this as a full path.")
    return str(PurePosixPath(request.workdir, chdir.value))


def _refused(options: Options) -> Iterator[Problem]:
    for name, option in options.given.items():
        if name in REFUSED:
            yield Problem(option.place, REFUSED[name])
        elif name == "input" and option.value != "/dev/null":
            yield Problem(option.place, "A job has no standard input. Redirect it in the script: exec <FILE")
        elif name == "no-kill" and option.value not in ("", "set", "off", "no"):
            yield Problem(option.place, "Its only value is off. Put other options in a word of their own.")
        elif name == "gpu-bind" and _binding(options) not in ("none", "closest"):
            yield Problem(option.place, "Muster divides GPUs among tasks only by --gpus-per-task. Use that.")
        elif name == "distribution" and not option.value.lower().startswith(("block", "*")):
            yield Problem(option.place, "Muster numbers tasks in blocks, node by node. Remove this.")


def _left_out(options: Options) -> Iterator[str]:
    reasons = {
        **NOTED,
        "exclusive": "The job gets what it asks for, and others may share its nodes.",
    }
    alike = defaultdict(list)
    for name, option in options.given.items():
        if name in reasons:
            alike[reasons[name]].append(option.place)
    for why, places in alike.items():
        yield f"{'; '.join(places)}: This was not carried over. {why}"
