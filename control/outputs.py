"""The files that a job has written to MUSTER_OUTPUT, for those who may read its logs."""

import os
from collections.abc import Iterator
from datetime import UTC, datetime

from control.backends import submitter_for
from jobs.access import Viewer
from muster.specs import replies
from muster.specs.errors import Conflict, NotFound
from muster.submitters.protocol import Outputs
from muster.submitters.registry import BrokenPlugin

MOST_LISTED = 10_000
_LATEST_TIME = 2**34


def _outputs(job_id: int, viewer: Viewer) -> Outputs:
    job = viewer.managed_job(job_id, to="read the outputs of")
    if not job.cluster.active:
        raise Conflict.at(
            "", f"The cluster {job.cluster.name} is no longer listed, so they are out of reach."
        )
    try:
        outputs = submitter_for(job.cluster).outputs(job.home)
    except BrokenPlugin:
        raise Conflict.at("", f"The cluster {job.cluster.name} is broken. Tell an admin.") from None
    if not outputs:
        raise NotFound.at("", f"The cluster {job.cluster.name} keeps no outputs.")
    return outputs


def list_outputs(job_id: int, viewer: Viewer, most: int = MOST_LISTED) -> list[replies.OutputFile]:
    return [
        replies.OutputFile(
            path=os.fsencode(file.path).decode(errors="replace"),
            size=file.size,
            modified_at=datetime.fromtimestamp(min(max(file.modified, 0), _LATEST_TIME), UTC),
        )
        for file in _outputs(job_id, viewer).files(most)
    ]


def read_output(job_id: int, path: str, viewer: Viewer) -> Iterator[bytes]:
    return _outputs(job_id, viewer).read(path)


def archive_outputs(job_id: int, viewer: Viewer) -> Iterator[bytes]:
    return _outputs(job_id, viewer).archive()
