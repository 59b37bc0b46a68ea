"""A SparkApplication shapes its pods by a template, by fields of the role, and by Spark's properties."""

import re
from typing import Any

from muster.specs.imports.amounts import Amounts, kind_of
from muster.specs.imports.pods import RoleReader
from muster.specs.imports.reading import Part
from muster.specs.imports.scheduling import MUSTER_SCHEDULES, QUEUES_NAMESPACE
from muster.specs.pod_templates import SIDES
from muster.specs.quantities import CPU, MEMORY

_OF_THE_POD = {
    **{key: key for key in ("tolerations", "initContainers", "hostNetwork", "dnsConfig", "hostAliases")},
    "shareProcessNamespace": "shareProcessNamespace",
    "serviceAccount": "serviceAccountName",
}
_OF_THE_CONTAINER = ("envFrom", "volumeMounts", "securityContext", "lifecycle", "ports")


def read_pod(reader: RoleReader, spec: Part, role: str) -> Amounts:
    """Returns the devices that its template asks for."""
    own, conf, devices = spec[role], spec["sparkConf"], Amounts()
    if own["template"]:
        main = reader.read_template(own["template"], f"spark-kubernetes-{role}")
        for side in SIDES:
            for name, part in main["resources"][side].keyed().items():
                if name in (CPU, MEMORY):
                    part.drop("Spark sets a container's CPU and memory from the role.")
                elif kind := kind_of(name, part):
                    devices[kind] = part.becomes(f"{reader.field}.resources.{kind}").count()
    images = (conf["spark.kubernetes.container.image"], spec["image"])
    for image in (*images, conf[f"spark.kubernetes.{role}.container.image"], own["image"]):
        reader.read_image(image)
    _read_properties(reader, conf, role)
    reader.to_main("imagePullPolicy", spec["imagePullPolicy"])
    for secret in spec["imagePullSecrets"].each():
        reader.add_to_pod("imagePullSecrets", {"name": secret.text()}, secret)
    for selector in (spec["nodeSelector"], own["nodeSelector"]):
        for key, value in selector.keyed().items():
            _select(reader, key, value)
    reader.read_labels(own["labels"], own["annotations"])
    reader.read_affinity(own["affinity"])
    reader.read_pod_context(own["podSecurityContext"])
    reader.read_grace(own["terminationGracePeriodSeconds"])
    reader.add_sidecars(own["sidecars"].each())
    for key, native in _OF_THE_POD.items():
        reader.to_pod(native, own[key])
    for key in _OF_THE_CONTAINER:
        reader.to_main(key, own[key])
    for key in ("schedulerName", "priorityClassName"):
        own[key].drop(MUSTER_SCHEDULES)
    _read_variables(reader, own)
    _read_volumes(reader, spec["volumes"], own)
    _read_volume_properties(reader, conf, role)
    return devices


def _select(reader: RoleReader, key: str, value: Part) -> None:
    if not isinstance(selector := reader.spec.get("nodeSelector", {}), dict):
        raise value.error("The template's nodeSelector must be keys and values for this to be added to it.")
    reader.spec["nodeSelector"] = selector | {key: value.text()}


def _read_properties(reader: RoleReader, conf: Part, role: str) -> None:
    variables = "spark.kubernetes.driverEnv." if role == "driver" else "spark.executorEnv."
    reader.to_pod("serviceAccountName", conf[f"spark.kubernetes.authenticate.{role}.serviceAccountName"])
    reader.to_main("imagePullPolicy", conf["spark.kubernetes.container.image.pullPolicy"])
    # What is said of one role goes last, and so wins.
    for key, part in sorted(conf.keyed().items(), key=lambda pair: f".{role}." in pair[0]):
        if key.startswith(variables):
            reader.set_variable(key.removeprefix(variables), part.text(), part)
        elif found := re.fullmatch(rf"spark\.kubernetes\.(?:{role}\.)?node\.selector\.(.+)", key):
            _select(reader, found[1], part)
        elif found := re.fullmatch(rf"spark\.kubernetes\.{role}\.(label|annotation)\.(.+)", key):
            reader.read_label(f"{found[1]}s", found[2], part)
        elif found := re.fullmatch(rf"spark\.kubernetes\.{role}\.secretKeyRef\.(.+)", key):
            secret, _, entry = part.text().partition(":")
            source = {"secretKeyRef": {"name": secret, "key": entry}}
            reader.add_to_main("env", {"name": found[1], "valueFrom": source}, part)
        elif found := re.fullmatch(rf"spark\.kubernetes\.{role}\.secrets\.(.+)", key):
            reader.add_to_pod(
                "volumes", {"name": f"{found[1]}-volume", "secret": {"secretName": found[1]}}, part
            )
            reader.add_to_main("volumeMounts", {"name": f"{found[1]}-volume", "mountPath": part.text()}, part)
        elif key == "spark.kubernetes.namespace":
            part.drop(QUEUES_NAMESPACE)


def _read_variables(reader: RoleReader, own: Part) -> None:
    reader.read_env(own["env"])
    for name, value in own["envVars"].keyed().items():
        reader.set_variable(name, value.text(), value)
    for name, source in own["envSecretKeyRefs"].keyed().items():
        reader.add_to_main("env", {"name": name, "valueFrom": {"secretKeyRef": source.take()}}, source)


def _read_volumes(reader: RoleReader, volumes: Part, own: Part) -> None:
    containers = [own, *own["sidecars"].each(), *own["initContainers"].each()]
    mounted = [mount["name"].value for one in containers for mount in one["volumeMounts"].each()]
    for volume in volumes.each():
        if isinstance(volume.value, dict) and volume.value.get("name") in mounted:
            reader.add_to_pod("volumes", volume.take(), volume)
    for key, kind, name_key in (("configMaps", "configMap", "name"), ("secrets", "secret", "secretName")):
        for position, one in enumerate(own[key].each()):
            name = f"{kind.lower()}-{position}"
            reader.add_to_pod("volumes", {"name": name, kind: {name_key: one["name"].required().text()}}, one)
            reader.add_to_main(
                "volumeMounts", {"name": name, "mountPath": one["path"].required().text()}, one
            )


def _read_volume_properties(reader: RoleReader, conf: Part, role: str) -> None:
    volumes: dict[tuple[str, str], dict[str, Part]] = {}
    for key, part in conf.keyed().items():
        if found := re.fullmatch(rf"spark\.kubernetes\.{role}\.volumes\.(\w+)\.([^.]+)\.(.+)", key):
            volumes.setdefault((found[1], found[2]), {})[found[3]] = part
    for (kind, name), parts in volumes.items():
        mount, options = (
            {key.removeprefix(side): part.text() for key, part in parts.items() if key.startswith(side)}
            for side in ("mount.", "options.")
        )
        first = next(iter(parts.values()))
        if "path" not in mount:
            raise first.error(f"The volume {name} has no mount.path. Give it one.")
        source = _new_claim(options) if options.get("claimName") == "OnDemand" else {kind: options}
        reader.add_to_pod("volumes", {"name": name} | source, first)
        reader.add_to_main("volumeMounts", {"name": name, "mountPath": mount.pop("path")} | mount, first)


def _new_claim(options: dict[str, str]) -> dict[str, Any]:
    claim = {
        "accessModes": ["ReadWriteOnce"],
        "storageClassName": options.get("storageClass"),
        "resources": {"requests": {"storage": options.get("sizeLimit")}},
    }
    return {"ephemeral": {"volumeClaimTemplate": {"spec": claim}}}
