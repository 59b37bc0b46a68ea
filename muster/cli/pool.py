"""Commands about the pool itself: its nodes, and a way into its pages."""

from importlib.metadata import entry_points
from typing import Annotated

import typer

from muster.cli.completion import node_names
from muster.cli.output import AsJson, connect, print_json, print_table, tell
from muster.client.errors import NoServer
from muster.specs.errors import quoted, suggest
from muster.specs.quantities import CPU, GPU, MEMORY, devices_first
from muster.specs.replies import Device, Node
from muster.specs.reply_text import describe_amounts, describe_holder, describe_used_of

NodeName = Annotated[str, typer.Argument(metavar="NODE", autocompletion=node_names)]
InCluster = Annotated[str | None, typer.Option(help="Needed only if several have a node of that name.")]


def nodes(cluster: str | None = None, as_json: AsJson = False) -> None:
    """List the nodes, with who holds their devices."""
    with connect() as client:
        found = client.nodes(cluster=cluster)
        if cluster and not found and cluster not in (names := [known.name for known in client.clusters()]):
            tell(f"There is no cluster {quoted(cluster)}. {suggest(cluster, names)}")
    if as_json:
        print_json(found)
        return
    resources = devices_first({CPU, MEMORY, GPU}.union(*(node.capacity for node in found)))
    print_table(
        ["NODE", "CLUSTER", "STATE", *map(str.upper, resources), "DEVICES"],
        (
            [
                node.name,
                node.cluster,
                node.state,
                *(describe_used_of(resource, node.used, node.capacity) for resource in resources),
                "; ".join(filter(None, [*_about_devices(node.devices), _why_drained(node), node.note])),
            ]
            for node in found
        ),
    )


def _why_drained(node: Node) -> str:
    return node.drain_reason and f"drained: {node.drain_reason}"


def _about_devices(devices: list[Device]) -> list[str]:
    models = (f"{d.model or d.kind}{' (declared)' if d.declared else ''}" for d in devices)
    taken = (d for d in devices if d.state != "free")
    holders = (f"{d.kind} {d.address[:12]}: {describe_holder(d) or 'in doubt'}" for d in taken)
    return [*dict.fromkeys(models), *holders]


def drain(
    node: NodeName,
    cluster: InCluster = None,
    reason: Annotated[str | None, typer.Option(help="Everyone sees it.")] = None,
    as_json: AsJson = False,
) -> None:
    """Close a node to new tasks. Those that it has run on."""
    with connect() as client:
        _report_node(client.drain(node, cluster=cluster, reason=reason), as_json)


def resume(
    node: NodeName,
    cluster: InCluster = None,
    clear_faults: Annotated[
        bool, typer.Option("--clear-faults", help="Also put its faulty devices back in use.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Open a drained node again."""
    with connect() as client:
        _report_node(client.resume(node, cluster=cluster, clear_faults=clear_faults), as_json)


def _report_node(node: Node, as_json: bool) -> None:
    if as_json:
        print_json(node)
        return
    left = f": it still holds {describe_amounts(node.used)}" if node.state == "draining" else ""
    state = node.state.replace("maintenance", "closed for maintenance")
    print(f"The node {node.name} of {node.cluster} is {state}{left}.")
    if node.faulty:
        tell("It has a faulty device. Once that is reset or replaced, resume it with --clear-faults.")


def link(user: Annotated[str | None, typer.Argument(help="By default, you.")] = None) -> None:
    """Print a one-time link that signs in to the pages. It ends that user's older links."""
    try:
        with connect() as client:
            print(client.sign_in_link(user or client.me().username))
    except NoServer:
        # In a production container nobody is signed in, but the server's own settings are at hand.
        made = (way.load()(user) for way in entry_points(group="muster.links"))
        if not (url := next(filter(None, made), None)):
            raise
        print(url)
