"""JSON Schemas of the documents, for editors. They describe what users may type, not what Muster stores."""

from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import BaseModel, create_model
from pydantic.json_schema import GenerateJsonSchema

from muster.specs.clusters import ClusterSpec
from muster.specs.frameworks import FRAMEWORKS
from muster.specs.job import JobSpec
from muster.specs.queues import QueuesDocument

Schema = dict[str, Any]

_ANY_SCALAR = ["string", "number", "boolean"]
_HINTS = {
    "name": "Everyone who is signed in sees it.",
    "queue": "A leaf queue. root. is optional.",
    "command": "A string runs under sh -c. A list runs as it is.",
    "setup": "Runs once on each machine before the tasks, such as uv sync.",
    "env": "Variables. Values stay as they are typed.",
    "secrets": "Names of your secrets, each given to the tasks as a variable.",
    "workdir": "Absolute, or starting with ~/. By default, a fresh folder.",
    "upload": "The id of an uploaded folder to run in. `muster apply --upload` fills it in.",
    "time_limit": "For each attempt, such as 2h. A short limit lets a job start sooner.",
    "retries": "New attempts of the whole gang after its own failure.",
    "on_time_limit": "fail (the default), or requeue for a job that resumes from a checkpoint.",
    "not_before": "The job does not start before this time.",
    "grace": "Between the stop signal and SIGKILL.",
    "stop_signal": "Such as SIGUSR1. By default SIGTERM.",
    "max_replicas": "Makes the role elastic: each attempt has from replicas to this many tasks.",
    "resize_after": "How long room has to stay idle before the job restarts to grow. By default 5m.",
    "finish_timeout": "How long other workers get to end, after the master or chief has succeeded.",
    "nodes": "The only nodes that a job may use, or those that a booking closes. Such as [gpu01, gpu02].",
    "within": "A node label, such as rack. All tasks go on nodes with one value of it.",
    "after": "Jobs that have to succeed first: ids, or names in this file.",
    "after_end": "Jobs that have to end first, in any way. singleton is your unfinished jobs of this name.",
    "after_failure": "Jobs that have to end first, at least one of them without success.",
    "hold": "The job waits until you release it.",
    "sweep": "One job for each point of its grid or its list, with the values as variables.",
    "grid": 'Each variable, with a list or a range, such as "range(5)" or "geomspace(1e-4,0.1,4)".',
    "points": "The values of each job, such as [{LR: 0.1, BS: 32}, {LR: 0.01, BS: 64}].",
    "roles": "Each role's name, with its tasks' number and size.",
    "resources": "Such as {cpu: 4, memory: 16Gi, gpu: 1}.",
    "ports": "Names. Each task gets a free port for each, in MUSTER_PORT_NAME.",
    "guaranteed": "What the queue can always get back.",
    "max": "The most that the queue and those below it may use.",
    "user_max": "The most for each user, over the whole subtree.",
    "budget": "The device time that the subtree may spend, such as {gpu: 500h, per: month}.",
    "user_budget": "Like budget, for each user.",
}


class _InputSchemaGenerator(GenerateJsonSchema):
    def str_schema(self, schema: Any) -> Schema:
        return {"type": _ANY_SCALAR}

    def function_before_schema(self, schema: Any) -> Schema:
        inner = super().function_before_schema(schema)
        # A list field with a BeforeValidator also accepts a single item.
        return {"anyOf": [inner, inner["items"]]} if "items" in inner else inner

    def dict_schema(self, schema: Any) -> Schema:
        found = super().dict_schema(schema)
        found.pop("propertyNames", None)
        return found

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def _finished(schema: Schema, title: str) -> Schema:
    for model in _models(schema):
        for key, field in model["properties"].items():
            field.update({"description": _HINTS[key]} if key in _HINTS else {})
    return {"$schema": _InputSchemaGenerator.schema_dialect, **schema, "title": title}


def _models(schema: Schema) -> Iterator[Schema]:
    return (
        definition for definition in (schema, *schema.get("$defs", {}).values()) if "properties" in definition
    )


def job_schema() -> Schema:
    """The schema of a file with one job, or with a list of jobs."""
    job = JobSpec.model_json_schema(schema_generator=_InputSchemaGenerator)
    definitions = job.pop("$defs") | {"JobSpec": job}
    del job["properties"]["in_place"], definitions["InPlace"]
    job["properties"]["framework"] |= {"examples": list(FRAMEWORKS)}
    definitions["SweepSpec"]["anyOf"] = [{"required": ["grid"]}, {"required": ["points"]}]
    # A role may be only a name.
    definitions["RoleSpec"]["type"] = ["object", "null"]
    one_job = {"$ref": "#/$defs/JobSpec"}
    either = {"if": {"type": "array"}, "then": {"items": one_job}, "else": one_job}
    return _finished({"$defs": definitions, **either}, "A Muster job")


def queues_schema() -> Schema:
    return _finished(
        QueuesDocument.model_json_schema(schema_generator=_InputSchemaGenerator), "Muster's queues"
    )


def clusters_schema(submitters: Mapping[str, type[ClusterSpec]]) -> Schema:
    """The schema of a clusters file, in which each cluster has the keys of its submitter."""
    fields: dict[str, Any] = {name: (keys, ...) for name, keys in submitters.items()}
    model: type[BaseModel] = create_model("Submitters", **fields)
    each = model.model_json_schema(schema_generator=_InputSchemaGenerator)
    cluster = {
        "type": "object",
        "required": ["name", "submitter"],
        "properties": {"submitter": {"enum": list(submitters)}},
        "allOf": [
            {"if": {"properties": {"submitter": {"const": name}}, "required": ["submitter"]}, "then": keys}
            for name, keys in each["properties"].items()
        ],
    }
    document = {
        "$defs": each["$defs"],
        "type": "object",
        "required": ["clusters"],
        "additionalProperties": False,
        "properties": {"clusters": {"type": "array", "minItems": 1, "items": cluster}},
    }
    return _finished(document, "Muster's clusters")
