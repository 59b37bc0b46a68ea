"""The clusters document. Each submitter extends `ClusterSpec` with its own keys."""

from collections import Counter
from collections.abc import Iterator
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from muster.specs.document import Document
from muster.specs.fields import Line, Name, PositiveCount, ResourceMap, Text, Timeout, matching, one_or_many
from muster.specs.quantities import GPU, WHOLE, is_device

MAX_DECLARED_NODES = 100_000
MAX_DECLARED_DEVICES = 4096
LONGEST_SAMPLE_INTERVAL = 120

_Url = Annotated[
    Line, matching(r"https?://[^\s/]+/\S+", "Write a whole URL, such as http://{node}:9400/metrics.")
]


class ClusterSpec(Document):
    name: Name
    submitter: Line
    start_timeout: Timeout = 600
    node_timeout: Timeout = 300
    grows: bool = False
    grow_timeout: Timeout = 900
    per_gpu: ResourceMap = {}
    sample_interval: Timeout = 5
    dcgm_exporters: Annotated[list[_Url], BeforeValidator(one_or_many)] = []

    @field_validator("sample_interval")
    @classmethod
    def _neither_too_short_nor_too_long(cls, seconds: float) -> float:
        if not 0.1 <= seconds <= LONGEST_SAMPLE_INTERVAL:
            raise ValueError(f"Choose from 0.1s to {LONGEST_SAMPLE_INTERVAL}s.")
        return seconds

    @field_validator("per_gpu")
    @classmethod
    def _only_cpu_and_memory(cls, per_gpu: dict[str, int]) -> dict[str, int]:
        if any(map(is_device, per_gpu)):
            raise ValueError("Only cpu and memory can be set per GPU.")
        return per_gpu


class NodeSpec(Document):
    name: Name
    count: PositiveCount | None = None
    resources: ResourceMap
    gpu_model: Line | None = None
    labels: dict[Line, Text] = {}

    def names(self) -> list[str]:
        return [f"{self.name}-{number}" for number in range(self.count)] if self.count else [self.name]

    def device_counts(self) -> Iterator[tuple[str, int]]:
        return ((kind, amount // WHOLE) for kind, amount in self.resources.items() if is_device(kind))

    @model_validator(mode="after")
    def _devices_make_sense(self) -> Self:
        if self.gpu_model and not self.resources.get(GPU):
            raise ValueError("This node has a gpu_model but no GPUs. Add gpu to its resources.")
        if any(is_device(kind) and amount % WHOLE for kind, amount in self.resources.items()):
            raise ValueError("A node has whole devices. Jobs can still ask for part of one.")
        if any(count > MAX_DECLARED_DEVICES for _, count in self.device_counts()):
            raise ValueError(f"Declare at most {MAX_DECLARED_DEVICES:,} devices of a kind on one node.")
        return self


class DeclaredClusterSpec(ClusterSpec):
    """A cluster whose nodes can be written down in the file."""

    trust_users: bool = False
    nodes: Annotated[list[NodeSpec], Field(min_length=1)] | None = None

    @field_validator("nodes")
    @classmethod
    def _names_are_unique(cls, nodes: list[NodeSpec]) -> list[NodeSpec]:
        if sum(node.count or 1 for node in nodes) > MAX_DECLARED_NODES:
            raise ValueError(f"Declare at most {MAX_DECLARED_NODES:,} nodes.")
        [(name, uses)] = Counter(name for node in nodes for name in node.names()).most_common(1)
        if uses > 1:
            raise ValueError(f"There are two nodes named {name}. Rename one.")
        return nodes


class ClustersDocument(Document):
    """The entries stay raw here, because only its submitter knows a cluster's keys."""

    clusters: Annotated[list[dict[str, Any]], Field(min_length=1)]


THIS_MACHINE = {"clusters": [{"name": "local", "submitter": "local"}]}
