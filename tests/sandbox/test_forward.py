"""A guest's port on the host's loopback."""

import os
import socket
import subprocess
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import agentenv
from tests.support import AMPLE, eventually, guide_code, read_until

on_namespace = pytest.mark.parametrize("backend", ["namespace"])


@pytest.fixture(scope="module")
def server_program(tmp_path_factory):
    """The default image has no server."""
    path = tmp_path_factory.mktemp("server") / "echo-server"
    source = Path(__file__).with_name("echo_server.c")
    flags = ["-Wall", "-Wextra", *(["-Werror"] if os.environ.get("AGENTENV_WERROR") else [])]
    subprocess.run(["cc", *flags, source, "-o", path], check=True)
    return path


@pytest.fixture
def serve(box, server_program, closing):
    def serve(address="127.0.0.1"):
        box.upload(server_program, "/tmp/server")
        read_until(closing(box.spawn(["/tmp/server", address, "8000"])).stdout, b"listening")

    return serve


def exchange(port, data, meanwhile=lambda: None):
    """The server's last word comes only after our side has ended."""
    with (
        socket.create_connection(("127.0.0.1", port), AMPLE) as client,
        ThreadPoolExecutor() as threads,
        client.makefile("rb") as answers,
    ):
        reading = threads.submit(answers.read)
        client.sendall(data)
        meanwhile()
        client.sendall(data)
        client.shutdown(socket.SHUT_WR)
        return reading.result()


@pytest.mark.slow_when_emulated
def test_a_connection_carries_both_ways_and_outlives_a_snapshot(box, serve):
    serve()
    data = os.urandom(300_000)
    with box.forward(8000) as port:
        assert exchange(port, data, lambda: box.snapshot(processes="drop")) == 2 * data + b"bye"
    with pytest.raises(ConnectionRefusedError):
        exchange(port, b"")


@on_namespace
def test_more_connections_than_the_limit_take_turns(box, serve):
    serve()
    with box.forward(8000) as port, ThreadPoolExecutor(150) as threads:
        answers = threads.map(lambda n: exchange(port, b"%d" % n), range(600))
        assert list(answers) == [b"%d%dbye" % (n, n) for n in range(600)]


@on_namespace
def test_a_closed_port_resets_its_client_and_the_forward_follows_a_reset(box, serve):
    with pytest.raises(agentenv.ArgumentError, match="port must be from 1"), box.forward(0):
        pass
    with box.forward(8000) as port:
        with (
            pytest.raises(ConnectionResetError),
            socket.create_connection(("127.0.0.1", port), AMPLE) as client,
        ):
            client.recv(1)
        box.reset()
        serve("::1" if socket.has_ipv6 and Path("/proc/net/if_inet6").exists() else "127.0.0.1")
        assert exchange(port, b"x") == b"xxbye"
        with socket.create_connection(("127.0.0.1", port), AMPLE) as client:
            client.sendall(b"!")
            with pytest.raises(ConnectionResetError):
                client.recv(1)


@on_namespace
def test_a_client_that_vanishes_or_stays_leaves_nothing(box, serve):
    def established():
        return box.run("grep -c ':1F40 01 ' /proc/net/tcp").output.strip()

    serve()
    with socket.socket() as staying, box.forward(8000) as port:
        with socket.socket() as vanishing:
            for client in (staying, vanishing):
                client.connect(("127.0.0.1", port))
                client.sendall(b"never read")
            eventually(lambda: established() == "2")
        eventually(lambda: established() == "1")
    eventually(lambda: established() == "0")


@pytest.mark.slow
def test_the_guides_web_server_and_a_websocket(monkeypatch):
    import websockets.sync.client

    monkeypatch.setenv("AGENTENV_BACKEND", "namespace")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    exec(guide_code("processes.md", 0), {"agentenv": agentenv, "urllib": urllib})

    code = """from websockets.sync.server import serve
def shout(client):
    for message in client: client.send(message.upper())
server = serve(shout, "127.0.0.1", 8000); print("listening", flush=True); server.serve_forever()"""
    with agentenv.Sandbox("python") as box, box.forward(8000) as port:
        box.upload(Path(websockets.__file__).parent, "websockets")
        with box.spawn(["python3", "-c", code]) as server:
            read_until(server.stdout, b"listening")
            with websockets.sync.client.connect(f"ws://127.0.0.1:{port}") as client:
                client.send("hello" * 100_000)
                assert client.recv(AMPLE) == "HELLO" * 100_000
