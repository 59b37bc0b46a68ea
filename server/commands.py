"""Commands that the CLI finds by entry point. Django is loaded only when one runs."""

import os
import re
import socket
from pathlib import Path
from typing import Annotated

import typer

from muster.specs.errors import Conflict, Malformed, quoted

DEFAULT_PORT = 8470


def up(
    data: Annotated[
        Path | None, typer.Option(envvar="MUSTER_DATA", metavar="DIR", help="Where everything is stored.")
    ] = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = DEFAULT_PORT,
    clusters: Annotated[
        Path | None,
        typer.Option(
            envvar="MUSTER_CLUSTERS", metavar="FILE", help="By default, this machine is the cluster."
        ),
    ] = None,
) -> None:
    """Run the whole server in this process. Jobs outlive it."""
    import django

    from server import data_folder

    _check_public_url()
    if data:
        os.environ["MUSTER_DATA"] = str(data)
    os.environ["DJANGO_SETTINGS_MODULE"] = "server.settings"
    with data_folder.claim(data_folder.chosen_folder()), _listen(host, port) as listener:
        django.setup()
        from server.serve import serve

        serve(listener, _url_of(listener), clusters and clusters.expanduser())


def _check_public_url() -> None:
    url = os.environ.get("MUSTER_PUBLIC_URL")
    if url and not re.fullmatch(r"https?://[^/\s?#]+/?", url):
        message = f"{quoted(url)} is not a site's address. Write it as https://muster.example, with no path."
        raise Malformed.at("MUSTER_PUBLIC_URL", message)


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        why = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such address"
        message = f"Cannot listen on {host} port {port}: {why}. Choose another with --port or --host."
        raise Conflict.at("", message) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
