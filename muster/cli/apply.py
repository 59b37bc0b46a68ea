import os
from typing import Annotated, Any

import typer

from muster.cli.output import AsJson, connect, print_json, tell
from muster.cli.previews import preview_jobs, preview_queues
from muster.client import Client
from muster.specs.errors import Malformed, Refusal
from muster.specs.limits import Limits
from muster.specs.parsing import parse_document


def apply(
    file: Annotated[
        typer.FileBinaryRead, typer.Option("--file", "-f", help="YAML or JSON. '-' is standard input.")
    ],
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Say what would happen, and store nothing.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Submit the jobs in a file, all or none, or replace the queue tree."""
    limits = Limits.from_environment(os.environ)
    try:
        data = parse_document(file.read(limits.document_size + 1), limits)
        _check_kind(data)
    except Refusal as refusal:
        refusal.add_note(f"In {file.name}:")
        raise
    with connect() as client:
        if _has(data, "queues"):
            (preview_queues if dry_run else _replace_queues)(client, data, as_json)
        else:
            (preview_jobs if dry_run else _submit)(client, data, as_json)


def _has(data: Any, key: str) -> bool:
    return isinstance(data, dict) and key in data and "roles" not in data


def _check_kind(data: Any) -> None:
    if _has(data, "clusters"):
        raise Malformed.at("", "This is a clusters file. Give it to the server: muster up --clusters FILE")
    if isinstance(data, list) and any(_has(one, "queues") for one in data):
        raise Malformed.at("", "A queues document has to be alone in its file.")


def _replace_queues(client: Client, data: Any, as_json: bool) -> None:
    notes = client.preview_queue_tree(data).notes
    tree = client.replace_queue_tree(data)
    tell(*(f"Note: {note}" for note in notes))
    if as_json:
        print_json(tree)
    else:
        print(f"The queues are now: {', '.join(queue.path for queue in client.queues()) or 'none'}")


def _submit(client: Client, data: Any, as_json: bool) -> None:
    jobs = client.submit_all(data) if isinstance(data, list) else [client.submit(data)]
    tell(*dict.fromkeys(f"Note: {note}" for job in jobs for note in job.notes))
    if as_json:
        print_json(jobs if isinstance(data, list) else jobs[0])
        return
    for job in jobs:
        print(f"Submitted job {job.id} ({job.name}) to {job.queue}: {client.url}/jobs/{job.id}/")
