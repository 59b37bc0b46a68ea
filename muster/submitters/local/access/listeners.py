"""Connects to a port only if one of a task's own processes listens there.

The caller has to be able to read those processes' descriptors in /proc, so it needs the task's account.
"""

import socket
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address
from pathlib import Path

from muster.submitters.process_tree import ProcessTree

_CONNECT_SECONDS = 10
_LISTENING = "0A"
_ANY_V4, _ANY_V6 = IPv4Address("0.0.0.0"), IPv6Address("::")

_Listeners = dict[IPv4Address | IPv6Address, set[str]]


def connect_to_task(port: int, roots: Sequence[int], in_container: bool) -> socket.socket | None:
    """`roots` are the pids above the task's processes. None if none of those listens on the port."""
    if not (listeners := _listeners(port)):
        return None
    own = set(_descriptors(_in_container_of(roots[0]) if in_container else _below(roots)))
    loopback = [address for address in listeners if address.is_loopback]
    for address in dict.fromkeys([*loopback, IPv4Address("127.0.0.1"), IPv6Address("::1")]):
        if (takers := _takers(address, listeners)) and takers <= own:
            with suppress(OSError):
                connection = socket.create_connection((str(address), port), _CONNECT_SECONDS)
                # Someone else may have got the port since the first look.
                if _takers(address, _listeners(port)) <= takers:
                    return connection
                connection.close()
    return None


def _takers(address: IPv4Address | IPv6Address, listeners: _Listeners) -> set[str]:
    """The sockets that could get a connection to the address. Linux prefers the closest match."""
    matches = (address, _ANY_V4, _ANY_V6) if address.version == 4 else (address, _ANY_V6)
    return next((listeners[match] for match in matches if match in listeners), set())


def _listeners(port: int) -> _Listeners:
    """The sockets that listen on the port, by address, named as links in /proc/PID/fd name them."""
    found, suffix = defaultdict(set), f":{port:04X}"
    for table in ("tcp", "tcp6"):
        with suppress(FileNotFoundError), Path("/proc/net", table).open() as lines:
            for fields in map(str.split, lines):
                if fields[3] == _LISTENING and fields[1].endswith(suffix):
                    found[_address(fields[1].removesuffix(suffix))].add(f"socket:[{fields[9]}]")
    return dict(found)


def _address(digits: str) -> IPv4Address | IPv6Address:
    words = (int(digits[start : start + 8], 16) for start in range(0, len(digits), 8))
    address = ip_address(b"".join(word.to_bytes(4, sys.byteorder) for word in words))
    return (isinstance(address, IPv6Address) and address.ipv4_mapped) or address


def _below(roots: Sequence[int]) -> Iterator[int]:
    tree = ProcessTree()
    return (process.pid for root in roots for process in tree.descendants(root))


def _in_container_of(root: int) -> Iterator[int]:
    """What an engine's `exec` starts is not below the container's init, but has its mounts."""
    if mounts := _link(f"/proc/{root}/ns/mnt"):
        pids = (int(entry.name) for entry in Path("/proc").iterdir() if entry.name.isdigit())
        yield from (pid for pid in pids if _link(f"/proc/{pid}/ns/mnt") == mounts)


def _descriptors(pids: Iterator[int]) -> Iterator[str]:
    for pid in pids:
        with suppress(OSError):
            yield from map(_link, Path(f"/proc/{pid}/fd").iterdir())


def _link(path: str | Path) -> str:
    try:
        return str(Path(path).readlink())
    except OSError:
        return ""
