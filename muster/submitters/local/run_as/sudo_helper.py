"""`muster-as-owner`, the program through which the server acts as a job's owner.

It reads a line of JSON, does one action, and answers with a line. A stream of bytes may follow either. It has
only the rights of the account that it runs as, and never runs as root.

After an upgrade the old version's supervisors still call it, so the format of a request may not change.
"""

import json
import os
import sys
from collections.abc import Iterable
from typing import Any

from muster.submitters.local.process.short_commands import run_to_end


def _perform(request: dict[str, Any]) -> tuple[dict[str, object], Iterable[bytes]]:
    if request["do"] == "run":
        return {"result": run_to_end(request["argv"], request["env"], request["seconds"])}, ()
    # Imported late: it would add 40 ms to every sbatch.
    from muster.submitters.local.run_as.sudo_actions import perform

    return perform(request)


def main() -> None:
    if os.getuid() == 0:
        sys.exit("muster-as-owner does not run as root.")
    answer, stream = _perform(json.loads(sys.stdin.buffer.readline()))
    sys.stdout.buffer.write(json.dumps(answer).encode() + b"\n")
    sys.stdout.buffer.writelines(stream)
    sys.stdout.buffer.flush()
    # A normal exit takes longer, and the supervisor waits for it.
    os._exit(0)
