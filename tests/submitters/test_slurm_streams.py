"""Streams through a real services process, to a task of a real supervisor. They need no Slurm."""

import asyncio
import json
import signal
import socket
import ssl
import struct
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace

import psutil
import pytest
import uvloop

from muster.specs.errors import Conflict
from muster.specs.streams import PIECE
from muster.submitters.contract import Harness
from muster.submitters.local.containers.container import Container
from muster.submitters.local.containers.engine import Engine
from muster.submitters.local.state.run_records import RunRecord, record_path
from muster.submitters.slurm import readings, streams
from muster.submitters.slurm.attempt_folder import AttemptFolder
from muster.submitters.slurm.node.stream_listener import MOST_HANDSHAKES
from muster.submitters.slurm.node.tunnel import ACCESS, new_credentials, tls_context
from muster.submitters.streams import Command, TaskRun, in_background
from tests.stories.stream_checks import EVERY_BYTE, digest
from tests.submitters.support import connector, is_running
from tests.support.wait import PATIENCE, eventually

pytestmark = pytest.mark.slow

# The first byte of a connection chooses how it is treated.
SERVER = """
import hashlib, pathlib, socket, struct, threading
def serve(peer):
    with peer, peer.makefile("rb") as sent:
        how = sent.read(1)
        if how == b"d":
            peer.sendall(hashlib.sha256(sent.read()).digest())
        elif how == b"h":
            peer.shutdown(socket.SHUT_WR)
            pathlib.Path("heard").write_bytes(sent.read())
        elif how == b"c":
            peer.sendall(b"enough")
        elif how == b"r":
            peer.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        while how == b"y":
            peer.sendall(bytes(65536))
server = socket.create_server(("127.0.0.1", 0), backlog=256)
print(server.getsockname()[1], "listens", flush=True)
while True:
    threading.Thread(target=serve, args=[server.accept()[0]]).start()
"""


class Caller:
    def __init__(self, data=b"", *, endless=False):
        self.input, self.endless, self.output, self.errors = memoryview(data), endless, b"", b""
        self.controls, self.has_output, self.reading = asyncio.Queue(), asyncio.Event(), asyncio.Event()
        self.reading.set()

    async def ready(self):
        pass

    async def read(self):
        await asyncio.sleep(0)
        data, self.input = bytes(self.input[:PIECE]), self.input[PIECE:]
        return data or bytes(PIECE * self.endless)

    async def next_control(self):
        return await self.controls.get()

    async def write(self, data, *, errors=False):
        assert len(data) <= PIECE
        self.output, self.errors = self.output + data * (not errors), self.errors + data * errors
        self.has_output.set()
        await self.reading.wait()

    async def end_output(self):
        pass


class Node:
    def __init__(self, folder, harness):
        key = harness.start([sys.executable, "-c", SERVER]).gang.key
        harness.until_printed(key, "listens")
        self.port, self.run = int(harness.log(key).split()[0]), TaskRun(key=key, task="w-0", run=0)
        self.folder = AttemptFolder(str(folder / "shared"), "ada", key)
        (self.folder.path / "n").mkdir(parents=True)
        self.local = folder / "state/clusters/lab/attempts" / key

    def start(self):
        command = [sys.executable, "-I", "-m", "muster.submitters.slurm.node.services"]
        self.services = subprocess.Popen(command, stdin=subprocess.PIPE, text=True)
        given = {"local_folder": str(self.local), "node_folder": str(self.folder.path / "n")}
        given |= {"key": self.run.key, "gpus": {}, "sample_interval": 0.1, "script_job": ""}
        print(json.dumps(given), file=self.services.stdin, flush=True)

    @property
    def access(self):
        return eventually(lambda: self.folder.read("n", ACCESS))

    @contextmanager
    def with_access(self, content):
        real = self.access
        self.folder.write("n", ACCESS, content=content)
        try:
            yield
        finally:
            self.folder.write("n", ACCESS, content=real)

    async def serve(self, target, caller, **run):
        target = Command(argv=["sh", "-c", target]) if isinstance(target, str) else target
        async with asyncio.timeout(PATIENCE):
            return await streams.serve(
                self.folder, "n", "127.0.0.1", replace(self.run, **run), target, caller
            )

    def ask(self, target, data=b"", *, endless=False, **run):
        caller = Caller(data, endless=endless)
        return uvloop.run(self.serve(target, caller, **run)), caller.output, caller.errors

    def open_sockets(self):
        return len(psutil.Process(self.services.pid).net_connections("tcp"))


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    harness = Harness(connector("local", folder := tmp_path_factory.mktemp("node")), PATIENCE)
    try:
        (node := Node(folder, harness)).start()
        yield node
        node.services.communicate(timeout=PATIENCE)
        assert node.services.returncode == 0
    finally:
        harness.close()


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(streams, "CONNECT_SECONDS", 0.3)


def test_a_commands_input_output_and_exit_code_arrive_unchanged(node):
    assert node.ask("cat; echo $MUSTER_ROLE >&2; exit 7", EVERY_BYTE) == (7, EVERY_BYTE, b"w\n")
    assert node.ask("head -c 3000000", EVERY_BYTE, endless=True) == (0, EVERY_BYTE, b"")


def test_either_side_of_a_port_can_end_its_output_first(node):
    assert node.ask(node.port, b"d" + EVERY_BYTE)[1] == digest(EVERY_BYTE)
    assert node.ask(node.port, b"h" + EVERY_BYTE)[1] == b""
    eventually(lambda: node.ask("cat heard")[1] == EVERY_BYTE)


def test_a_port_that_closes_ends_endless_input_and_its_answer_arrives(node):
    caller = Caller(b"c", endless=True)
    # The port's kernel resets the connection, before or after its end has been read.
    with suppress(Conflict):
        uvloop.run(node.serve(node.port, caller))
    assert caller.output == b"enough"
    with pytest.raises(Conflict, match="w-0 broke off the connection"):
        node.ask(node.port, b"r")


def test_what_the_node_refuses_reaches_the_user(node):
    with pytest.raises(Conflict, match=f"w-0 does not listen on port {node.access['port']}"):
        node.ask(node.access["port"])
    (stop := node.local / "stop").touch()
    try:
        with pytest.raises(Conflict, match="w-0 has ended, or is being stopped"):
            node.ask("true")
    finally:
        stop.unlink()


@pytest.mark.parametrize("to_port", [False, True])
def test_a_caller_who_leaves_with_both_directions_full_leaves_nothing_open(node, to_port):
    caller = Caller(b"y", endless=True)
    caller.reading.clear()

    def queues():
        with open("/proc/net/tcp6") as six, open("/proc/net/tcp") as four:  # noqa: PTH123
            return [line.split()[4] for line in (*six, *four) if f":{node.access['port']:04X} " in line]

    async def leave():
        async with in_background(node.serve(node.port if to_port else "echo $$; exec yes", caller)):
            await caller.has_output.wait()
            seen = []
            await asyncio.to_thread(eventually, lambda: seen.append(queues()) or seen[-8:] == [seen[-1]] * 8)
            command = not to_port and psutil.Process(int(caller.output.split()[0]))
        # The server's loop runs on.
        await asyncio.to_thread(eventually, lambda: node.open_sockets() == 1)
        return command

    if command := uvloop.run(leave()):
        eventually(lambda: not is_running(command))


def test_many_connections_at_once_all_get_through(node):
    async def ask_all():
        callers = [Caller(b"d%d" % number) for number in range(MOST_HANDSHAKES + 8)]
        await asyncio.gather(*(node.serve(node.port, caller) for caller in callers))
        return [caller.output for caller in callers]

    assert uvloop.run(ask_all()) == [digest(b"%d" % number) for number in range(MOST_HANDSHAKES + 8)]


def test_idle_and_stray_connections_neither_pile_up_nor_keep_the_server_out(node):
    address = "127.0.0.1", node.access["port"]
    with ExitStack() as opened:
        strays = [
            opened.enter_context(socket.create_connection(address)) for _ in range(MOST_HANDSHAKES + 20)
        ]
        strays[-1].sendall(b"GET / HTTP/1.0\r\n\r\n")
        strays[-2].setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        strays[-2].close()
        assert node.ask("echo in")[1] == b"in\n"
        assert node.open_sockets() <= MOST_HANDSHAKES + 3


@pytest.mark.parametrize("has_a_key", [False, True])
def test_a_client_without_the_attempts_key_is_told_nothing(node, has_a_key):
    context = tls_context(**new_credentials(), listens=False) if has_a_key else ssl.create_default_context()
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    connection = socket.create_connection(("127.0.0.1", node.access["port"]), PATIENCE)
    with context.wrap_socket(connection) as client, suppress(ssl.SSLError, ConnectionError):
        assert client.recv(1) == b""


@pytest.mark.parametrize("field", ["certificate", "key"])
def test_another_service_that_the_owner_names_gets_no_data(node, impatient, field):
    other, heard = new_credentials(), []
    (context := tls_context(**other, listens=True)).verify_mode = ssl.CERT_NONE

    def listen():
        with suppress(OSError), context.wrap_socket(service.accept()[0], server_side=True) as peer:
            peer.sendall(b'\x01\0\0\0\x07"ready"')
            heard.append(peer.recv(100))

    with socket.create_server(("127.0.0.1", 0)) as service:
        service.settimeout(PATIENCE)
        (listening := threading.Thread(target=listen)).start()
        named = node.access | {"port": service.getsockname()[1]}
        named[field] += other["certificate"]
        with node.with_access(named), pytest.raises(Conflict, match="w-0 on n cannot be entered"):
            node.ask("true")
        socket.create_connection(service.getsockname()).close()
        listening.join()
    assert not any(heard)


@pytest.mark.parametrize("change", [None, {"port": 2**16}, {"key": "é\0"}, {"certificate": ""}])
def test_a_damaged_access_file_is_a_refusal(node, impatient, change):
    with (
        node.with_access(change and node.access | change),
        pytest.raises(Conflict, match="cannot be entered"),
    ):
        node.ask("true")


def test_it_outlives_a_stray_sigterm_and_a_stream_waits_for_its_restart(node):
    node.ask("true")
    node.services.send_signal(signal.SIGTERM)
    assert node.ask("echo on")[1] == b"on\n"
    with node.services:
        node.services.kill()
    with ThreadPoolExecutor() as threads:
        asked = threads.submit(node.ask, "echo again")
        node.start()
        assert asked.result()[1] == b"again\n"


def test_a_command_that_ends_with_its_container_is_not_taken_to_have_exited(node, tmp_path):
    class Stopper(Caller):
        async def write(self, *_, **__):
            (node.local / "stop").touch()

    # An engine whose `exec` runs the command as it is.
    (engine := tmp_path / "engine").write_text(
        '#!/bin/sh\nwhile [ "$1" != box ]; do shift; done\nshift\nexec "$@"'
    )
    engine.chmod(0o755)
    record = RunRecord.read(path := record_path(node.local / "tasks/w-0", 0))
    replace(
        record,
        container=Container(engine=Engine(program=str(engine), account="", env={}), name="box").as_data(),
    ).save(path)
    try:
        assert node.ask("exit 3")[0] == 3
        with pytest.raises(Conflict, match="w-0 has ended, or is being stopped"):
            uvloop.run(node.serve("echo; exit 137", Stopper()))
    finally:
        record.save(path)
        (node.local / "stop").unlink(missing_ok=True)


def test_it_writes_readings_and_imports_no_pydantic(node):
    def measured():
        return [task for task in readings.read([(node.folder, {"n": ["w-0"]})]).tasks if task.cpu is not None]

    [task] = eventually(measured)
    assert (task.key, task.task, task.memory > 2**20) == (node.run.key, "w-0", True)
    assert not [one for one in psutil.Process(node.services.pid).memory_maps() if "pydantic" in one.path]
