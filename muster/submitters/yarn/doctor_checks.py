"""`muster doctor` checks for a YARN cluster: its daemons, its file system, its queues and its GPUs."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path

import httpx

from muster.specs.quantities import GPU
from muster.submitters.protocol import Finding, Origin, Unreachable
from muster.submitters.yarn import cluster_nodes
from muster.submitters.yarn.applications import SERVICES
from muster.submitters.yarn.job_resolver import JobResolver
from muster.submitters.yarn.rest_client import CLUSTER, Object, Rest, as_list, diagnostics_of
from muster.submitters.yarn.service_files import ServiceFiles
from muster.submitters.yarn.settings import YarnSettings

MANAGERS_TRIED = 3


def diagnose(settings: YarnSettings, origins: Sequence[Origin]) -> Iterator[Finding]:
    with closing(Rest(settings.url, settings.user)) as rest:
        try:
            nodes = cluster_nodes.read_nodes(rest)
            yield Finding.ok("resource manager", f"It answers. NodeManagers that it knows: {len(nodes):,}.")
            yield _services(rest)
            yield from _node_managers(rest, nodes)
            yield _service_files(rest, settings)
            yield from _queues(rest, origins)
            yield _gpus(nodes, settings)
        except Unreachable as error:
            fix = (
                "Start YARN. In `url`, list the web address of each ResourceManager, such as http://rm:8088."
            )
            yield Finding.fault("resource manager", str(error), fix)
    if settings.outputs and not Path(settings.outputs).is_dir():
        fix = "Mount it for the web server as on the nodes, or correct `outputs`."
        yield Finding.warning("outputs", f"There is no folder {settings.outputs} here.", fix)


def _services(rest: Rest) -> Finding:
    if (reply := rest.call("GET", f"{SERVICES}/version")).is_success:
        return Finding.ok("services", "The YARN Services API answers.")
    fix = "Set yarn.webapp.api-service.enable to true in yarn-site.xml, and restart the ResourceManager."
    return Finding.fault("services", f"The YARN Services API is off: {diagnostics_of(reply)}.", fix)


def _node_managers(rest: Rest, nodes: Mapping[str, Object]) -> Iterator[Finding]:
    running = (node.get("nodeHTTPAddress") for node in nodes.values() if node["state"] == "RUNNING")
    for address in list(filter(None, running))[:MANAGERS_TRIED]:
        try:
            rest.send("GET", f"{rest.scheme}://{address}/ws/v1/node/info").raise_for_status()
        except httpx.HTTPError as error:
            fix = "Muster reads logs there. Let this machine resolve the nodes' names, and reach their ports."
            yield Finding.fault("node managers", f"{address} does not answer: {error!r}.", fix)


def _service_files(rest: Rest, settings: YarnSettings) -> Finding:
    files = ServiceFiles(rest, JobResolver(rest, settings).configuration().values)
    try:
        files.check(settings.user)
    except Unreachable as error:
        folders = " and ".join(files.folders(settings.user))
        fix = f"Let this machine reach WebHDFS on the NameNodes, or remove old muster-* folders in {folders}."
        return Finding.warning("service files", f"Muster cannot remove the files of ended jobs. {error}", fix)
    return Finding.ok("service files", "WebHDFS answers, so Muster removes the files of ended jobs.")


def _queues(rest: Rest, origins: Sequence[Origin]) -> Iterator[Finding]:
    if not (wanted := {origin.yarn_queue: origin.queue for origin in origins if origin.yarn_queue}):
        return
    known, ahead = set(), [rest.get(f"{CLUSTER}/scheduler")["scheduler"]["schedulerInfo"]]
    for queue in ahead:
        known |= {queue.get("queueName"), queue.get("queuePath")}
        ahead += as_list(queue, "rootQueue") + as_list(
            queue.get("queues") or queue.get("childQueues"), "queue"
        )
    for name, path in wanted.items():
        if not {name, f"root.{name}"} & known:
            fix = "Unless YARN creates queues on demand, add it there, or correct the queue's yarn_queue."
            yield Finding.warning("queues", f"YARN has no queue {name}, to which {path} sends its jobs.", fix)


def _gpus(nodes: Mapping[str, Object], settings: YarnSettings) -> Finding:
    if not (up := [node for node in cluster_nodes.node_reports(nodes, {}, settings) if node.up]):
        fix = "Start the NodeManagers, and compare `partition` with `yarn cluster --list-node-labels`."
        return Finding.fault("gpus", "No node of the cluster's partition is running.", fix)
    if not (gpus := sum(device.kind == GPU for node in up for device in node.devices)):
        fix = "Add yarn.io/gpu to yarn.resource-types, and to yarn.nodemanager.resource-plugins."
        return Finding.warning("gpus", "No node offers yarn.io/gpu.", fix)
    return Finding.ok("gpus", f"Running nodes: {len(up):,}. Their GPUs: {gpus:,}.")
