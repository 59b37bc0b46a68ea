"""One template from the admins' defaults and a user's own."""

from collections.abc import Iterator
from typing import Any

from muster.specs.errors import Malformed, Problem, join_field, quoted
from muster.specs.pod_templates import MAIN, Template, containers_of

_MATCHED_BY = dict.fromkeys(
    ("containers", "initContainers", "volumes", "env", "imagePullSecrets"), "name"
) | {"volumeMounts": "mountPath"}
_ADDED_TO = ("tolerations", "hostAliases", "envFrom", "ports")
_USERS_MAY_CHANGE = ("env", "imagePullPolicy", "workingDir")
_SET_BY_ADMINS = "An admin has set this in pod_defaults. A template can add to those, but not change them."


def overlaid(base: Template, more: Template) -> Template:
    return dict(_merged(base, more, "", "", None))


def added_to(defaults: Template, own: Template) -> Template:
    """Defaults may confine a queue's pods, or run with rights that it lacks. Raises `Malformed`."""
    problems = list(_reaches_into(defaults, own))
    merged = _merged(defaults, own, "", "", problems)
    if problems:
        raise Malformed(*dict.fromkeys(problems))
    return dict(merged)


def _merged(base: Any, more: Any, key: str, field: str, conflicts: list[Problem] | None) -> Any:
    conflicts = None if key in _USERS_MAY_CHANGE else conflicts
    if isinstance(more, dict):
        both = (name for name in more if name in base)
        return (
            base
            | more
            | {
                name: _merged(base[name], more[name], name, join_field(field, name), conflicts)
                for name in both
            }
        )
    if isinstance(more, list) and key in _ADDED_TO:
        return [*base, *more]
    if isinstance(more, list) and (by := _MATCHED_BY.get(key)):
        items = {item.get(by): item for item in base}
        for position, item in enumerate(more):
            name, at = item.get(by), join_field(field, position)
            if key == "containers" and name in items and (name == MAIN or conflicts is None):
                item = _merged(items[name], item, "", at, conflicts)
            elif conflicts is not None and items.get(name, item) != item:
                conflicts.append(Problem(at, _SET_BY_ADMINS))
            items[name] = item
        return list(items.values())
    if conflicts is not None and base != more:
        conflicts.append(Problem(field, _SET_BY_ADMINS))
    return more


def _reaches_into(defaults: Template, own: Template) -> Iterator[Problem]:
    theirs = {volume.get("name") for volume in defaults["spec"].get("volumes", ())}
    for field, container in containers_of(own):
        for key in ("volumeMounts", "volumeDevices"):
            for position, mount in enumerate(container.get(key, ())):
                # An admin may have mounted only a part of it, or only for reading.
                if (name := mount.get("name")) in theirs:
                    message = (
                        f"The volume {quoted(name)} is from pod_defaults, and is mounted only as those say."
                    )
                    yield Problem(join_field(field, key, position), message)
    # A container's context overrides its pod's, so the two cannot be compared key by key.
    main = (one for _, one in containers_of(defaults) if one["name"] == MAIN)
    if any("securityContext" in owner for owner in (defaults["spec"], *main)):
        for field, owner in (("spec", own["spec"]), *containers_of(own)):
            if "securityContext" in owner:
                yield Problem(f"{field}.securityContext", _SET_BY_ADMINS)
