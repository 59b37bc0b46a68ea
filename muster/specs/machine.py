"""How the CLI and a local cluster tell that they are on the same machine."""

import hashlib
import socket
from functools import cache
from pathlib import Path


@cache
def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def machine_id() -> str:
    # Containers share their host's boot id, but not its name.
    return hashlib.sha256(f"{boot_id()} {socket.gethostname()}".encode()).hexdigest()[:16]
