"""`muster convert`: a file of another system as Muster's own, without a server."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, BinaryIO

import typer

from muster.cli.output import AsJson, tell
from muster.specs import frameworks, imports
from muster.specs.errors import Malformed, Refusal
from muster.specs.job import JobSpec
from muster.specs.limits import Limits
from muster.specs.parsing import as_yaml, parse_document
from muster.specs.queues import QueuesDocument


@contextmanager
def reading(file: BinaryIO) -> Iterator[tuple[Any, Limits]]:
    """The file's data. A refusal, here or in the block, names the file."""
    limits = Limits.from_environment(os.environ)
    try:
        data = parse_document(file.read(limits.document_size + 1), limits)
        if not isinstance(data, dict | list):
            raise Malformed.at("", f"This is only text, with no keys and values. {imports.SUPPORTED}")
        if isinstance(data, dict) and "clusters" in data and "roles" not in data:
            raise Malformed.at(
                "", "This is a clusters file. Give it to the server: muster up --clusters FILE"
            )
        yield data, limits
    except Refusal as refusal:
        refusal.add_note(f"In {file.name}:")
        raise


def convert(
    file: Annotated[typer.FileBinaryRead, typer.Argument(help="YAML or JSON. '-' is standard input.")],
    as_json: AsJson = False,
) -> None:
    """Print a file as Muster's own document. What was not carried over goes to standard error."""
    with reading(file) as (data, limits):
        if imports.holds_queues(data):
            found = [queues := imports.read_queues(data, limits)]
            with queues.in_its_own_terms():
                QueuesDocument.parse(queues.document)
        else:
            for job in (found := imports.read_jobs(data)):
                with job.in_its_own_terms():
                    job.notes += map(job.reworded, frameworks.prepare(JobSpec.parse(job.document))[1])
    tell(*(f"Note: {note}" for one in found for note in one.notes))
    documents = [one.document for one in found]
    whole = documents if len(documents) > 1 else documents[0]
    text = json.dumps(whole, indent=2) + "\n" if as_json else "---\n".join(map(as_yaml, documents))
    # A document is UTF-8, whatever the terminal is.
    typer.echo(text.encode(), nl=False)
