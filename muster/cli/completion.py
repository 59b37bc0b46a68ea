"""Tab completion of job ids, nodes and queue paths. If the server does not answer, nothing is offered."""

from collections.abc import Callable, Iterable
from itertools import islice

from muster.client import Client, ClientError
from muster.specs.document import printable
from muster.specs.errors import Refusal

MOST_OFFERED = 30
PATIENCE_SECONDS = 2

Offers = list[tuple[str, str]]


def _offers(ask: Callable[[Client], Iterable[tuple[object, str]]], typed: str) -> Offers:
    try:
        with Client(timeout=PATIENCE_SECONDS) as client:
            listed = ((str(value), printable(about)) for value, about in islice(ask(client), 1000))
            return list(islice((offer for offer in listed if offer[0].startswith(typed)), MOST_OFFERED))
    except (ClientError, Refusal):
        return []


def job_ids(incomplete: str) -> Offers:
    """The user's job ids, with their states. Names are left out, since a shell might run what is in them."""
    return _offers(
        lambda client: ((j.id, j.state) for j in client.jobs(owner=client.me().username)), incomplete
    )


def node_names(incomplete: str) -> Offers:
    return _offers(lambda client: ((node.name, node.state) for node in client.nodes()), incomplete)


def queue_paths(incomplete: str) -> Offers:
    return _offers(
        lambda client: ((q.path.removeprefix("root."), "") for q in client.queues() if q.leaf), incomplete
    )
