"""Reads one attempt's status from the ResourceManager, the application master and the NodeManagers."""

import re
import time
from collections import Counter, defaultdict
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace

from muster.submitters.protocol import Unreachable
from muster.submitters.yarn import control_client, service_spec, wrapper_reader
from muster.submitters.yarn.applications import Application, Applications
from muster.submitters.yarn.attempt_records import AttemptRecord, Container, ContainerAddress
from muster.submitters.yarn.cluster_nodes import read_nodes
from muster.submitters.yarn.node_managers import NodeManagers
from muster.submitters.yarn.resource_types import of_container
from muster.submitters.yarn.rest_client import Rest

# How long to wait for a container's diagnostics. The application master hears of its end two heartbeats after
# its NodeManager does.
EXPLANATION_SECONDS = 15
_MASTER_LOGS, _MASTER_LOG_BYTES = ("serviceam.log", "serviceam-out.txt"), 512 * 1024
_CONTAINER_END = r"ContainerStatus: \[ContainerId: {},.*?Diagnostics: (.*?), ExitStatus: (-?\d+)"


@dataclass(frozen=True, kw_only=True)
class ContainerStatus:
    """What is known of one task's container."""

    container: Container
    wrapper_files: wrapper_reader.WrapperFiles = field(default_factory=wrapper_reader.WrapperFiles)
    left_at: float | None = None
    """When the container was first seen to be gone. `wrapper_files` was read after that, so it is final."""
    end: tuple[int | None, str] | None = None
    """YARN's exit status and diagnostics, for a container that ended without its task's exit."""
    reachable: bool = False
    """Whether the wrapper's control port has answered Muster."""
    problem: str = ""

    @property
    def address(self) -> ContainerAddress | None:
        if "door" not in (status := self.wrapper_files.status):
            return None
        return ContainerAddress(
            container=self.container, host=status["host"], door=status["door"], ports=status["ports"]
        )


@dataclass(frozen=True, kw_only=True)
class AttemptStatus:
    """What is known of one attempt's application and containers, at the time `at`."""

    at: float = 0
    application: Application | None = None
    tasks: Mapping[str, ContainerStatus] = field(default_factory=dict)
    allocated: Mapping[str, Counter[str]] = field(default_factory=dict)
    """The resources of the attempt's containers, by host."""

    def ready_addresses(self, record: AttemptRecord) -> dict[str, ContainerAddress]:
        """Return every task's address if all their wrappers are reachable, and otherwise none."""
        ready = {
            task: probed.address
            for task, probed in self.tasks.items()
            if probed.address and probed.reachable and not probed.left_at
        }
        whole = all(task in ready for _, task in service_spec.instances(record.submission))
        return ready if whole and self.application and self.application.is_live else {}

    def past_setup(self) -> list[str]:
        """Return the tasks whose commands may start now. None may until every task's setup has succeeded."""
        statuses = {task: probed.wrapper_files.status for task, probed in self.tasks.items()}
        waiting = [task for task, status in statuses.items() if "setup" in status]
        is_done = all(statuses[task]["setup"] == "done" and "exit" not in statuses[task] for task in waiting)
        return waiting if is_done and all(status.get("run", -1) >= 0 for status in statuses.values()) else []


class Probe:
    def __init__(
        self, rest: Rest, applications: Applications, managers: NodeManagers, node_timeout: float
    ) -> None:
        """`node_timeout` is how long to wait for a silent NodeManager after YARN drops its container."""
        self._rest, self._applications = rest, applications
        self._managers, self._node_timeout = managers, node_timeout

    def read(self, record: AttemptRecord, live: Application | None, before: AttemptStatus) -> AttemptStatus:
        at, application = time.time(), live or self._applications.find(record.key)
        allocated_containers = self._applications.containers(application) if application else []
        allocated: defaultdict[str, Counter[str]] = defaultdict(Counter)
        for container in allocated_containers:
            allocated[container["assignedNodeId"].rpartition(":")[0]] += of_container(container)
        allocated_ids = {container["containerId"] for container in allocated_containers}

        def follow(task: str) -> ContainerStatus:
            known = before.tasks.get(task)
            probed = (
                known
                if known and known.container == containers[task]
                else ContainerStatus(container=containers[task])
            )
            probed = self._refresh_container(probed, record, is_listed=probed.container.id in allocated_ids)
            status = probed.wrapper_files.status
            has_exit = "exit" in status and status["run"] >= record.runs.get(task, -1)
            needs_diagnostics = probed.left_at and not (probed.end or has_exit or record.stop_at)
            return self._with_diagnostics(probed, application) if needs_diagnostics else probed

        containers = self._containers(record, application, before)
        with ThreadPoolExecutor(8) as pool:
            tasks = dict(zip(containers, pool.map(follow, containers), strict=True))
        if not record.addresses:
            tasks |= self._check_control_ports(tasks, record.submission.token)
        return AttemptStatus(at=at, application=application, tasks=tasks, allocated=allocated)

    def _containers(
        self, record: AttemptRecord, application: Application | None, before: AttemptStatus
    ) -> dict[str, Container]:
        if record.addresses:
            return {task: address.container for task, address in record.addresses.items()}
        found = {task: probed.container for task, probed in before.tasks.items()}
        tasks = dict(service_spec.instances(record.submission))
        if application and application.state == "RUNNING" and not record.stop_at:
            with suppress(Unreachable):
                instances = self._applications.instances(record.key, record.submission.user)
                nodes = read_nodes(self._rest)
                for name, instance in instances.items():
                    host = instance["bare_host"]
                    if name in tasks and host in nodes and record.submission.allows(host):
                        manager = nodes[host]["nodeHTTPAddress"]
                        found[tasks[name]] = Container(id=instance["id"], node=host, manager=manager)
        return found

    def _refresh_container(
        self, probed: ContainerStatus, record: AttemptRecord, *, is_listed: bool
    ) -> ContainerStatus:
        if probed.left_at:
            return probed
        container, user = probed.container, record.submission.user
        is_leaving = probed.wrapper_files.status.get("clear") and not probed.wrapper_files.status.get("holds")
        try:
            has_left = (is_leaving or not is_listed) and not self._managers.has(container, user)
            wrapper_files = wrapper_reader.read_status(self._managers, container, user, probed.wrapper_files)
        except Unreachable as error:
            if not is_listed and self._managers.silent_for(container) >= self._node_timeout:
                return replace(probed, left_at=time.time(), end=(None, str(error)))
            return replace(probed, problem=str(error))
        return replace(
            probed,
            wrapper_files=wrapper_files,
            left_at=time.time() if has_left else None,
            problem="",
        )

    def _with_diagnostics(self, probed: ContainerStatus, application: Application | None) -> ContainerStatus:
        """Find why a container ended in the master's log.

        Without a timeline server, no REST API keeps that.
        """
        assert probed.left_at
        if not (application and application.is_live and (master := application.master)):
            return replace(probed, end=(None, ""))
        with suppress(Unreachable):
            files = self._managers.files(master, application.user)
            for file in (file for file in _MASTER_LOGS if files.get(file)):
                _, data = self._managers.tail(master, application.user, file, _MASTER_LOG_BYTES)
                text = data.decode(errors="replace")
                if found := re.search(_CONTAINER_END.format(probed.container.id), text, re.DOTALL):
                    return replace(probed, end=(int(found[2]), found[1]))
        return (
            replace(probed, end=(None, "")) if time.time() > probed.left_at + EXPLANATION_SECONDS else probed
        )

    def _check_control_ports(
        self, tasks: Mapping[str, ContainerStatus], token: str
    ) -> dict[str, ContainerStatus]:
        """Ping each wrapper, so that a firewall that blocks its port is found before any command runs."""
        addresses = {
            task: probed.address
            for task, probed in tasks.items()
            if probed.address and not (probed.reachable or probed.left_at)
        }
        answers = control_client.send(token, addresses, {task: {"do": "answer"} for task in addresses})
        return {
            task: replace(tasks[task], reachable=True)
            if task in answers
            else replace(
                tasks[task],
                problem=f"Muster cannot reach its container at {address.host}:{address.door}",
            )
            for task, address in addresses.items()
        }
