"""Builds the YARN service spec for an attempt.

The spec holds no command, variable or secret of the job. Those go to each wrapper's control port.
"""

import base64
import hashlib
import io
import json
import re
import secrets
import time
import zipfile
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cache
from importlib.resources import files
from typing import Any

from muster.specs.job import task_name
from muster.specs.launch import Launch, TaskLaunch
from muster.specs.quantities import CPU, GPU, MEMORY, MIB, WHOLE, Resources
from muster.submitters.yarn import wrapper
from muster.submitters.yarn.attempt_records import Submission
from muster.submitters.yarn.job_resolver import MASTER, JobResolver
from muster.submitters.yarn.resource_types import DEVICE_TYPES
from muster.submitters.yarn.rest_client import Object
from muster.submitters.yarn.settings import YarnSettings

# A NodeManager under load sends its SIGKILL late.
_KILL_MARGIN_SECONDS = 2
# An empty component that never ends. It keeps the application alive after its tasks, and so their exits and
# logs.
_KEEPER = {
    "name": "keeper",
    "number_of_containers": 0,
    "restart_policy": "ALWAYS",
    "launch_command": "true",
}
_UNPACK = f"echo ${wrapper.PROGRAM} | base64 -d > muster.pyz"
_PROPERTIES = {
    # Muster decides what is tried again.
    "yarn.service.am-restart.max-attempts": "1",
    "yarn.service.container-failure.retry.max": "0",
    "yarn.service.container-failure-per-component.threshold": str(2**31 - 1),
    # The readiness check would wait for Registry DNS.
    "yarn.service.default-readiness-check.enabled": "false",
}
# A service cannot ask for a host, and its node attributes match no node, since it sends them without an
# operator. So a container on a node that the job does not name fails at once. The application master then
# asks for another, and no longer takes any from that node.
_LEAVE_FAILED_NODES = {"yarn.service.node-blacklist.threshold": "0"}


def submission_of(launch: Launch, settings: YarnSettings) -> Submission:
    replicas = Counter(task.member.role for task in launch.tasks)
    size = {task.member.role: task.member.size for task in launch.tasks}
    # YARN serves components in order, and the large ones are the hardest to place.
    roles = sorted(replicas, key=lambda role: [-size[role].get(name, 0) for name in (GPU, MEMORY)])
    return Submission(
        at=time.time(),
        user=launch.details.get("user", settings.user),
        token=secrets.token_hex(wrapper.TOKEN_LENGTH // 2),
        components={
            f"r{number}-{re.sub('[^a-z0-9]', '', role.lower())[:20]}": (role, replicas[role])
            for number, role in enumerate(roles)
        },
        lists_master=any(member.role == MASTER for member in launch.gang.members),
        has_setup=bool(launch.setup),
        nodes=launch.details.get("nodes", ()),
    )


def instances(submission: Submission) -> Iterator[tuple[str, str]]:
    """Yield each task's name in YARN, with its name in Muster."""
    for component, (role, replicas) in submission.components.items():
        for index in range(replicas):
            yield f"{component}-{index}", task_name(role, index)


class ServiceWriter:
    def __init__(
        self, settings: YarnSettings, resolver: JobResolver, *, log_size: int, server_url: str
    ) -> None:
        self._settings, self._resolver = settings, resolver
        self._log_size, self._server_url = log_size, server_url

    def write(self, name: str, launch: Launch, submission: Submission) -> Object:
        of_role = {task.member.role: task for task in launch.tasks}
        master = next((member.size for member in launch.gang.members if member.role == MASTER), {})
        memory = master.get(MEMORY, self._settings.am_memory) // MIB
        setup = self._setup(launch, submission)
        components = [
            {"name": component, "number_of_containers": replicas} | self._component(of_role[role], setup)
            for component, (role, replicas) in submission.components.items()
        ]
        properties = _PROPERTIES | (_LEAVE_FAILED_NODES if submission.nodes else {})
        return {
            "name": name,
            "version": "1",
            "description": f"Muster job {launch.gang.job_id}, attempt {launch.gang.attempt}",
            **({"queue": queue} if (queue := launch.details.get("queue")) else {}),
            "configuration": {"properties": properties | {"yarn.service.am-resource.memory": str(memory)}},
            "components": [*components, _KEEPER | {"resource": _resource(self._resolver.rounded({}))}],
        }

    def _setup(self, launch: Launch, submission: Submission) -> Object:
        code, outputs = launch.code, launch.home and self._settings.outputs
        return {
            "token": hashlib.sha256(submission.token.encode()).hexdigest(),
            "log_size": self._log_size,
            "nodes": submission.nodes,
            "kill_delay": self._resolver.configuration().kill_delay + _KILL_MARGIN_SECONDS,
            "code": code
            and {"url": self._server_url + code.route, "token": code.token, "sha256": code.sha256()},
            "output": launch.home and outputs and f"{outputs}/{launch.home.label}",
            "inputs": {name: f"{outputs}/{home.label}" for name, home in launch.inputs.items() if outputs},
        }

    def _component(self, task: TaskLaunch, setup: Mapping[str, Any]) -> Object:
        size = self._resolver.rounded(task.member.size)
        task_setup = {**setup, "ports": len(task.member.ports), "gpus": size.get(GPU, 0) // WHOLE}
        # In base64, since YARN substitutes in values and pastes them into a shell script.
        env = {
            wrapper.PROGRAM: _program(),
            wrapper.SETUP: base64.b64encode(json.dumps(task_setup).encode()).decode(),
        }
        if task.image and self._resolver.uses_docker():
            env |= _docker_variables(task.image)
        return {
            "restart_policy": "ON_FAILURE" if setup["nodes"] else "NEVER",
            "launch_command": f"{_UNPACK}; exec {self._settings.python} -I muster.pyz",
            "resource": _resource(size),
            "configuration": {"env": self._settings.container_env | env},
        }


def _docker_variables(image: str) -> dict[str, str]:
    """Ask for Docker by variables, which let the container keep its node's host name.

    With an `artifact`, YARN would name the host for the task, service, user and domain, and refuse that past
    64 characters.
    """
    return {
        "YARN_CONTAINER_RUNTIME_TYPE": "docker",
        "YARN_CONTAINER_RUNTIME_DOCKER_IMAGE": image,
        "YARN_CONTAINER_RUNTIME_DOCKER_CONTAINER_NETWORK": "host",
    }


def _resource(size: Resources) -> Object:
    devices = {name: {"value": size[kind] // WHOLE} for kind, name in DEVICE_TYPES.items() if size.get(kind)}
    return {"cpus": size[CPU] // WHOLE, "memory": str(size[MEMORY] // MIB), "additional": devices}


@cache
def _program() -> str:
    """Return the wrapper as a base64 zip file that Python can run."""
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("__main__.py", "from wrapper.main import main\nmain()\n")
        for file in files(wrapper).iterdir():
            if file.name.endswith(".py"):
                archive.writestr(f"wrapper/{file.name}", file.read_bytes())
        for package in ("muster", "muster/submitters"):
            archive.writestr(f"{package}/__init__.py", "")
        for name in ("graceful_stop.py", "process_tree.py"):
            archive.writestr(f"muster/submitters/{name}", (files("muster.submitters") / name).read_bytes())
    return base64.b64encode(packed.getvalue()).decode()
