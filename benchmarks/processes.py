"""Running the Django side of a benchmark."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any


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
