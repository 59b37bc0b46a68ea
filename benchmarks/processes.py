"""Running the Django side of a benchmark."""

import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from muster.client import Client


def environment_for(data: Path) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("MUSTER_")}
    own = {"MUSTER_DATA": str(data), "MUSTER_SECRET_KEY": "benchmark", "XDG_STATE_HOME": str(data / "state")}
    return inherited | own | {"DJANGO_SETTINGS_MODULE": "server.settings"}


def in_own_process(module: str, data: Path, *arguments: str) -> Any:
    """Django is bound to one database, and caches from one run must not speed up the next."""
    start = f"import django; django.setup(); from benchmarks.{module} import main; main()"
    return json.loads(
        subprocess.check_output([sys.executable, "-c", start, *arguments], env=environment_for(data))
    )


@contextmanager
def server(folder: Path, cluster: dict[str, Any]) -> Iterator[Client]:
    (file := folder / "clusters.json").write_text(json.dumps({"clusters": [cluster]}))
    command = [str(Path(sys.executable).with_name("muster")), "up", "--port", "0", "--clusters", str(file)]
    pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    with subprocess.Popen(command, env=environment_for(folder), **pipes) as process:
        try:
            if not process.stdout or not (url := re.search(r"http://[\d.:]+", process.stdout.readline())):
                raise SystemExit("The server did not start.")
            with Client(url[0], (folder / "admin-token").read_text().strip()) as client:
                yield client
        finally:
            process.terminate()
