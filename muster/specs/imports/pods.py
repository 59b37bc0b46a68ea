"""From a pod template to a role. What a role has no key for stays in its `pod_template`."""

import json
import re
from collections.abc import Iterator
from typing import Any

from muster.specs.errors import join_field
from muster.specs.frameworks import OWNED_BY_MUSTER, Framework
from muster.specs.imports.amounts import Amounts, amount_of, kind_of
from muster.specs.imports.reading import Part, without_blanks
from muster.specs.imports.scheduling import BOOKKEEPING, MUSTER_SCHEDULES, QUEUE_KEYS, Scheduling
from muster.specs.imports.variables import Variables
from muster.specs.pod_templates import MAIN, OWN_PREFIX, SIDES
from muster.specs.quantities import CPU, MEMORY, is_device

_NOT_FOR_MUSTERS_PODS = {
    MUSTER_SCHEDULES: (
        *("schedulerName", "priorityClassName", "priority", "preemptionPolicy"),
        *("schedulingGates", "topologySpreadConstraints"),
    ),
    "Muster names each task, and lists the names in MUSTER_HOSTS.": ("hostname", "subdomain"),
    "": ("activeDeadlineSeconds", "resources"),
}
_CONTROLLERS_LABELS = (
    "batch.kubernetes.io/",
    "controller-uid",
    "job-name",
    "training.kubeflow.org/",
    f"{OWN_PREFIX}/",
)
_CONTROLLERS_FIELD = re.compile(
    r"metadata\.\w+\['((?:batch\.kubernetes\.io/|training\.kubeflow\.org/|job-name)[\w-]*)"
)
_ONLY_FOR_CONTAINERS = ("capabilities", "allowPrivilegeEscalation", "privileged", "readOnlyRootFilesystem")
_OFFERED_VARIABLES = {"JOB_COMPLETION_INDEX", "PET_NPROC_PER_NODE"}
_INDEX_FIELDS = ("job-completion-index", "replica-index")


class RoleReader:
    def __init__(self, name: str, framework: Framework, scheduling: Scheduling, replicas: int) -> None:
        self.field, self._scheduling = f"roles.{name}", scheduling
        self.role: dict[str, Any] = {"replicas": replicas}
        self.env: dict[str, str] = {}
        self.grace: int | None = None
        self.metadata: dict[str, Any] = {}
        self.spec: dict[str, Any] = {}
        self.main: dict[str, Any] = {"name": MAIN}
        self._sidecars: list[Any] = []
        self._variables = Variables(OWNED_BY_MUSTER | framework.owned_variables | _OFFERED_VARIABLES)
        self._spec_field = f"{self.field}.pod_template.spec"
        self._main_field = f"{self._spec_field}.containers[0]"

    def result(self) -> dict[str, Any]:
        has_containers = len(self.main) > 1 or self._sidecars
        containers = {"containers": [self.main, *self._sidecars]} if has_containers else {}
        template = without_blanks({"metadata": self.metadata, "spec": self.spec | containers})
        return self.role | without_blanks({"env": self.env, "pod_template": template})

    def read_template(self, template: Part, main_name: str) -> Part:
        """Returns the task's own container, whose program and resources are left to read."""
        meta, spec = template.becomes(f"{self.field}.pod_template")["metadata"], template["spec"]
        self.read_labels(meta["labels"], meta["annotations"])
        containers = spec["containers"].each()
        named = (one for one in containers if one["name"].value == main_name)
        main = next(named, containers[0] if containers else spec["containers"][main_name])
        self.add_sidecars([one for one in containers if one is not main])
        for why, keys in _NOT_FOR_MUSTERS_PODS.items():
            for key in keys:
                spec[key].drop(why)
        self.read_grace(spec["terminationGracePeriodSeconds"])
        self.read_affinity(spec["affinity"])
        self.read_pod_context(spec["securityContext"])
        for key, part in spec.keyed().items():
            if key not in ("containers", "affinity", "securityContext", "restartPolicy") and not part.is_read:
                self.to_pod(key, part)
        main["name"].take()
        self.read_image(main["image"])
        self._variables.has_unseen = bool(main["envFrom"])
        self.read_env(main["env"])
        for key, part in _container_keys(main):
            if key not in ("command", "args", "resources", "env", "ports") and not part.is_read:
                self.to_main(key, part)
        self._read_ports(main["ports"])
        if found := _CONTROLLERS_FIELD.search(json.dumps([self.spec, self.main, self._sidecars])):
            template.note(f"Muster's pods have no {found[1]}, so a fieldRef to it reads as empty.")
        return main

    def to_pod(self, key: str, part: Part) -> None:
        _copy(part, self.spec, key, self._spec_field)

    def to_main(self, key: str, part: Part) -> None:
        _copy(part, self.main, key, self._main_field)

    def add_to_pod(self, key: str, entry: Any, source: Part) -> None:
        _append(self.spec, key, entry, source, self._spec_field)

    def add_to_main(self, key: str, entry: Any, source: Part) -> None:
        _append(self.main, key, entry, source, self._main_field)

    def add_sidecars(self, containers: list[Part]) -> None:
        for part in containers:
            part.becomes(join_field(self._spec_field, "containers", 1 + len(self._sidecars)), whole=True)
            self._sidecars.append(_plain_container(part))

    def read_labels(self, labels: Part, annotations: Part) -> None:
        self._scheduling.read(labels, annotations, self.role["replicas"])
        for side, parts in (("labels", labels), ("annotations", annotations)):
            parts.becomes(f"{self.field}.pod_template.metadata.{side}", whole=True)
            for key, part in parts.keyed().items():
                if not part.is_read:
                    self.read_label(side, key, part)

    def read_label(self, side: str, key: str, part: Part) -> None:
        if key in ("queue", *QUEUE_KEYS):
            self._scheduling.name_queue(part)
        elif key.startswith(_CONTROLLERS_LABELS):
            part.drop(BOOKKEEPING)
        else:
            self.metadata.setdefault(side, {})[key] = part.text()

    def read_image(self, part: Part) -> None:
        if part or "image" not in self.role:
            self.role |= without_blanks({"image": part.becomes(f"{self.field}.image").text()})

    def read_grace(self, part: Part) -> None:
        self.grace = part.becomes("grace").count() if part else self.grace

    def read_affinity(self, affinity: Part) -> None:
        if nodes := affinity["nodeAffinity"]:
            self.spec["affinity"] = {}
            _copy(nodes, self.spec["affinity"], "nodeAffinity", f"{self._spec_field}.affinity")
        for key in ("podAffinity", "podAntiAffinity"):
            affinity[key].drop("Muster picks the nodes. To keep a gang together, use the job's `within`.")

    def read_pod_context(self, context: Part) -> None:
        for key, part in context.keyed().items():
            if key in _ONLY_FOR_CONTAINERS:
                part.drop("Only a container's securityContext has this.")
            elif part:
                _copy(
                    part,
                    self.spec.setdefault("securityContext", {}),
                    key,
                    f"{self._spec_field}.securityContext",
                )

    def read_env(self, entries: Part) -> None:
        for entry in entries.each():
            name, value = entry["name"].required().text(), entry["value"]
            source = entry["valueFrom"]["fieldRef"]["fieldPath"].value
            if isinstance(source, str) and any(part in source for part in _INDEX_FIELDS):
                entry.take()
                self._variables.later.add(name)
                self.add_to_main("env", {"name": name, "value": "$(MUSTER_INDEX)"}, entry)
            elif entry["valueFrom"] or self._variables.waits(value.text()):
                self._variables.later.add(name)
                self.env.pop(name, None)
                self.add_to_main("env", entry.take(), entry)
            else:
                self.set_variable(name, value.parsed(self._variables.expand), entry)

    def set_variable(self, name: str, value: str, source: Part) -> None:
        source.becomes(f"{self.field}.env.{name}")
        self.env[name] = self._variables.known[name] = value

    def _read_ports(self, ports: Part) -> None:
        for port in ports.each():
            if str(port["name"].value).endswith("job-port"):
                port.drop("Muster gives each task a port, in the framework's variables.")
            else:
                self.add_to_main("ports", port.take(), port)

    def read_program(self, command: list[str], args: list[str], source: Part) -> None:
        source.becomes(f"{self.field}.command").becomes(f"{self.field}.args")
        if not command and any(map(self._variables.waits, args)):
            raise source.error(
                "Muster can put $(VARIABLES) into the args only if there is a command. Add one."
            )
        try:
            self.role |= self._variables.program(command, args)
        except ValueError as error:
            raise source.error(str(error)) from None

    def read_container(self, main: Part) -> None:
        """Its program and its resources."""
        command, args = main["command"], main["args"]
        self.read_program(command.texts(), args.texts(), command or args or command)
        sides: dict[str, Amounts] = {side: {} for side in SIDES}
        main["resources"].becomes(f"{self.field}.resources")
        # A limit is also the request, unless that is given.
        for side in reversed(SIDES):
            for name, part in main["resources"][side].keyed().items():
                if kind := kind_of(name, part):
                    if kind in sides[side]:
                        raise part.error(f"Another resource here is the device kind {kind} too. Keep one.")
                    sides[side][kind] = amount_of(kind, part.becomes(f"{self.field}.resources.{kind}"))
                    part.becomes(f"{self.field}.{side}.{kind}")
                else:
                    kept = self.main.setdefault("resources", {}).setdefault(side, {})
                    _copy(part, kept, name, f"{self._main_field}.resources.{side}")
        self.set_amounts(sides["limits"] | sides["requests"], sides["limits"])

    def set_amounts(self, resources: Amounts, limits: Amounts) -> None:
        limits = {name: amount for name, amount in limits.items() if not is_device(name)}
        self.role |= {"resources": resources} if resources else {}
        if any(limits.get(name) != resources.get(name) for name in (CPU, MEMORY)):
            self.role["limits"] = limits


def _container_keys(container: Part) -> Iterator[tuple[str, Part]]:
    """A saved manifest has keys that Muster sets itself."""
    for key, part in container.keyed().items():
        if key.startswith("terminationMessage"):
            part.drop(BOOKKEEPING)
        else:
            yield key, part


def _plain_container(container: Part) -> Any:
    return {key: part.take() for key, part in _container_keys(container)}


def _copy(part: Part, target: dict[str, Any], key: str, field: str) -> None:
    if not part:
        return
    if key == "initContainers" or (isinstance(part.value, list) and isinstance(target.get(key, []), list)):
        for one in part.each():
            _append(target, key, _plain_container(one) if key == "initContainers" else one.take(), one, field)
    else:
        target[key] = part.take()
    part.becomes(f"{field}.{key}", whole=True)


def _append(target: dict[str, Any], key: str, entry: Any, source: Part, field: str) -> None:
    if not isinstance(entries := target.setdefault(key, []), list):
        raise source.error(f"The template's {key} must be a list for this to be added to it.")
    source.becomes(join_field(field, key, len(entries)), whole=entry == source.value)
    entries.append(entry)


def job_keys(readers: dict[str, RoleReader]) -> dict[str, Any]:
    """The roles, and what Muster has once for all of them."""
    graces = [reader.grace for reader in readers.values() if reader.grace is not None]
    keys: dict[str, Any] = {"grace": max(graces, default=None)}
    folders = [reader.main.get("workingDir") for reader in readers.values()]
    if folders and folders.count(folders[0]) == len(folders):
        keys["workdir"] = folders[0]
        for reader in readers.values():
            reader.main.pop("workingDir", None)
    return keys | {"roles": {name: reader.result() for name, reader in readers.items()}}


def each_role(
    roles: Part, framework: Framework, scheduling: Scheduling
) -> Iterator[tuple[str, Part, RoleReader]]:
    """Those that have replicas, under the framework's names."""
    taken = set()
    for typed, part in roles.required().becomes("roles").keyed().items():
        if (name := framework.role_named(typed)) in taken:
            raise part.error(f"The role '{name}' is given twice. Keep one.")
        part.becomes(f"roles.{name}")
        if replicas := part["replicas"].becomes(f"roles.{name}.replicas").count(1):
            taken.add(name)
            yield name, part, RoleReader(name, framework, scheduling, replicas)
        else:
            part.drop("It has no replicas.")
