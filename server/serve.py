"""What `muster up` does once it holds its folder and its port. Import it after `django.setup()`."""

import logging.config
import os
import signal
import socket
import sys
import time
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from types import FrameType

import uvicorn
from django.conf import settings
from django.core.management import call_command
from django.db import connection
from django.db.migrations.loader import MigrationLoader

from accounts.links import sign_in_path
from accounts.models import User
from accounts.tokens import create_token, owner_of
from clusters.models import Cluster, ClusterState
from control import configure, health, queue_file, scheduling
from jobs.models import Job
from jobs.states import PLACED
from muster.client.discovery import announced
from muster.specs.clusters import THIS_MACHINE
from muster.specs.errors import Conflict, Malformed
from muster.specs.parsing import parse_document
from server import data_folder
from server.asgi import application
from server.demo import setting
from server.demo.traffic import traffic
from server.embedded import background_work

FIRST_REPORT_SECONDS = 10

logger = logging.getLogger(__name__)


def serve(listener: socket.socket, url: str, clusters_file: Path | None) -> None:
    _migrate()
    _load_clusters(clusters_file)
    if settings.MUSTER_QUEUES:
        queue_file.load_at_start()
    admin = configure.ensure_admin_and_queue()
    _run(listener, url, admin, nullcontext(), "Ctrl-C stops the server. Jobs keep running.")
    left = Job.objects.filter(state__in=PLACED).count()
    print(f"Muster has stopped. Jobs left running, which the next start takes over: {left}.")


def serve_demo(listener: socket.socket, url: str) -> None:
    _migrate()
    configure.configure_clusters(setting.CLUSTERS)
    admin = configure.ensure_admin_and_queue()
    # A line for each step of each job would scroll the link away.
    settings.LOGGING["loggers"]["jobs"]["level"] = "WARNING"  # type: ignore[index]
    logging.config.dictConfig(settings.LOGGING)
    about = "All of it is simulated. Ctrl-C stops the demo, and removes its data."
    _run(listener, url, admin, traffic(setting.set_up(admin)), about)


def _run(
    listener: socket.socket, url: str, admin: User, beside: AbstractContextManager[None], last_words: str
) -> None:
    token_file = _ensure_token(admin)
    configure.take_over()
    web = uvicorn.Server(
        uvicorn.Config(
            application,
            lifespan="off",
            log_config=None,
            # The access log would hold sign-in links.
            access_log=False,
            timeout_graceful_shutdown=3,
            ws_max_size=1024,
        )
    )
    _stop_on_signals(web)
    # After each query a request waits for a busy thread to be interrupted: by default, up to 5 ms.
    sys.setswitchinterval(0.001)
    with background_work(), announced(url, token_file):
        _await_first_reports()
        scheduling.run_passes()
        health.audit()
        site = settings.MUSTER_PUBLIC_URL or url
        print(f"Muster is up at {site}, with its data in {settings.MUSTER_DATA}")
        print(f"Sign in as {admin.username} with this one-time link:\n\n  {site}{sign_in_path(admin)}\n")
        print(last_words, flush=True)
        with beside:
            web.run([listener])


def _migrate() -> None:
    known = MigrationLoader(connection)
    if unknown := known.applied_migrations.keys() - known.disk_migrations.keys():
        message = f"The data folder was written by a later Muster (migration {'.'.join(min(unknown))})."
        raise Conflict.at("", f"{message} Install that version again.")
    call_command("migrate", verbosity=0, interactive=False, skip_checks=True)


def _load_clusters(file: Path | None) -> None:
    try:
        data = parse_document(file.read_bytes(), settings.MUSTER_LIMITS) if file else THIS_MACHINE
        configure.configure_clusters(data)
    except Malformed as refusal:
        refusal.add_note(f"In {file}:")
        raise
    for path, cluster in configure.queues_with_missing_clusters():
        logger.warning("The queue %s sends its jobs to the cluster %s, which is not listed.", path, cluster)


def _ensure_token(admin: User) -> Path:
    path = Path(settings.MUSTER_DATA / data_folder.ADMIN_TOKEN)
    if owner_of(data_folder.read_secret(path)) != admin:
        data_folder.write_secret(path, create_token(admin).token)
    return path


def _stop_on_signals(web: uvicorn.Server) -> None:
    received: list[int] = []

    def stop(number: int, frame: FrameType | None) -> None:
        # Ending at any instant is safe, so a second signal need not wait for the threads.
        if received:
            os._exit(128 + number)
        received.append(number)
        web.should_exit = True

    signal.signal(signal.SIGINT, stop)
    signal.signal(signal.SIGTERM, stop)


def _await_first_reports() -> None:
    """Until a cluster has listed its nodes, a job that can never fit them would be accepted."""
    deadline = time.monotonic() + FIRST_REPORT_SECONDS
    while Cluster.objects.filter(active=True, state=ClusterState.UNKNOWN) and time.monotonic() < deadline:
        time.sleep(0.02)
