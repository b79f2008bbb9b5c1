"""Wrong keys, bad requests, and clients and machines that vanish."""

import gzip
import json
import os
import signal
import socket

import pytest
from e2b import (
    AuthenticationException,
    ConnectionConfig,
    InvalidArgumentException,
    Sandbox,
    SandboxException,
    TimeoutException,
)

from agentenv.integrations.e2b.routes import connect
from tests.integrations.e2b.servers import headers_of
from tests.support import eventually, sleepers

pytestmark = pytest.mark.isolated


@pytest.fixture
def bare(start_server):
    """A server with no warm machine. After the test it must hold no more than before."""
    server = start_server("--warm", 0)
    Sandbox.create().kill()
    before = server.holdings()
    yield server
    for sandbox_id in server.sandbox_ids():
        Sandbox.kill(sandbox_id)
    eventually(
        lambda: all(now <= then for now, then in zip(server.holdings(), before, strict=True))
    )


def begin(server, path, headers, body, length):
    """A connection that has sent some of a request."""
    lines = [f"POST {path} HTTP/1.1", "Host: localhost", f"Content-Length: {length}"]
    lines += [f"{name}: {value}" for name, value in headers.items()]
    connection = socket.create_connection(("127.0.0.1", server.port))
    connection.sendall("\r\n".join([*lines, "", ""]).encode() + body)
    return connection


def test_a_wrong_key_and_other_sites_pages_are_refused(bare):
    with pytest.raises(AuthenticationException):
        Sandbox.create(api_key="e2b_" + "0" * 40)
    for method, path in [("GET", "/v2/sandboxes"), ("POST", "/v3/templates"), ("GET", "/other")]:
        assert bare.ask(method, path, headers={"X-API-Key": "é"}).status == 401
    assert bare.ask("PUT", f"/uploads/{'a' * 64}?expiry=9999999999&signature=0", b"").status == 401
    for origin in ("https://example.com", "null", bare.url):
        assert (
            bare.ask("POST", "/sandboxes", {}, {"X-API-Key": bare.key, "Origin": origin}).status
            == 403
        )
    assert bare.sandbox_ids() == []


def test_a_token_opens_only_its_own_sandbox(bare):
    mine, theirs = Sandbox.create(), Sandbox.create()
    tokens = headers_of(mine) | {"E2B-Traffic-Access-Token": mine.traffic_access_token}
    calls = [
        ("GET", "/files?path=/etc/passwd"),
        ("GET", "/contexts"),
        ("POST", "/process.Process/List"),
    ]
    aimed = tokens | {"E2b-Sandbox-Id": theirs.sandbox_id, "X-API-Key": bare.key}
    assert [bare.ask(*call, headers=tokens).status for call in calls] == [200] * 3
    assert [bare.ask(*call, headers=aimed).status for call in calls] == [401] * 3
    assert (
        bare.ask("GET", "/v2/sandboxes", headers={"X-API-Key": mine._envd_access_token}).status
        == 401
    )

    with pytest.raises(AuthenticationException, match="own token"):
        with_token(theirs, mine._envd_access_token).commands.run("touch word")
    assert not theirs.files.exists("word")


def with_token(sandbox, token):
    config = ConnectionConfig(extra_sandbox_headers=headers_of(sandbox) | {"X-Access-Token": token})
    return Sandbox(
        sandbox_id=sandbox.sandbox_id,
        sandbox_domain=sandbox.sandbox_domain,
        envd_version=sandbox._envd_version,
        envd_access_token=token,
        traffic_access_token=None,
        connection_config=config,
    )


def test_a_client_that_vanishes_leaves_nothing(bare):
    (sandbox := Sandbox.create()).files.write("kept", "old")
    sandbox.commands.run("truncate -s 200M large")
    headers = headers_of(sandbox)
    begin(bare, "/files?path=kept", headers, b"half", 8).close()
    watch = connect.frame({"path": "/tmp"})
    with (
        begin(bare, "/filesystem.Filesystem/WatchDir", headers, watch, len(watch)) as watching,
        bare.connect() as reading,
    ):
        reading.request("GET", "/files?path=large", headers=headers)
        with reading.getresponse() as response:
            assert response.read(1)
        assert watching.recv(1)
    eventually(lambda: sandbox.commands.run("pgrep envd || true").stdout == "")
    assert sandbox.files.read("kept") == "old"

    os.kill(bare.process.pid, signal.SIGSTOP)  # so that this client has gone before its answer
    begin(bare, "/sandboxes", {"X-API-Key": bare.key}, b"{}", 2).close()
    os.kill(bare.process.pid, signal.SIGCONT)
    Sandbox.create().kill()
    eventually(lambda: bare.sandbox_ids() == [sandbox.sandbox_id])


def test_a_body_past_its_limit_is_refused(bare):
    (sandbox := Sandbox.create()).files.write("kept", "old")
    with pytest.raises(SandboxException, match="limit of 8 MiB"):
        Sandbox.create(envs={"A": "a" * (9 << 20)})
    with pytest.raises(InvalidArgumentException, match="limit of 8 MiB"):
        sandbox.commands.run("#" * (9 << 20))
    chunked = iter([b" " * (1 << 20)] * 9)
    assert bare.ask("POST", "/sandboxes", chunked).status == 413
    with begin(bare, "/files?path=kept", headers_of(sandbox), b"", (4 << 30) + 1) as connection:
        assert connection.recv(4096).startswith(b"HTTP/1.1 413")
    cut = gzip.compress(b"new")[:-4]
    packed = headers_of(sandbox) | {"Content-Encoding": "gzip"}
    assert bare.ask("POST", "/files?path=kept", cut, packed).status == 400
    part = b'--b\r\nContent-Disposition: form-data; name="file"; filename="kept"\r\n\r\nnew\r\n'
    form = headers_of(sandbox) | {"Content-Type": "multipart/form-data; boundary=b"}
    bodies = (part * 10001 + b"--b--", part * 2, b"no form")
    assert [bare.ask("POST", "/files", body, form).status for body in bodies] == [413, 400, 400]
    assert sandbox.files.read("kept") == "old"
    assert bare.sandbox_ids() == [sandbox.sandbox_id]


@pytest.mark.parametrize("is_busy", [True, False], ids=["busy", "idle"])
def test_a_killed_machine_is_a_sandbox_that_is_gone(bare, is_busy):
    bare.expected = ["The sandbox"]
    other, before = Sandbox.create(), bare.machines()
    sandbox = Sandbox.create()
    command = is_busy and sandbox.commands.run("sleep 999", background=True)
    eventually(lambda: not is_busy or any(map(sleepers, bare.owners())))
    os.kill(next(pid for pid in bare.machines() if pid not in before), signal.SIGKILL)
    if is_busy:
        with pytest.raises(TimeoutException, match="was not found"):
            command.wait()
    eventually(lambda: bare.sandbox_ids() == [other.sandbox_id])
    with pytest.raises(TimeoutException, match="was not found"):
        sandbox.files.read("/etc/passwd")
    assert (sandbox.is_running(), sandbox.kill(), other.is_running()) == (False, False, True)


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/sandboxes", b"{", "Invalid JSON"),
        ("/sandboxes", b"[" * 9999, "Invalid JSON"),
        ("/sandboxes", {"timeout": -1}, "timeout"),
        ("/sandboxes", {"envVars": {"A=": ""}}, "'A='"),
        ("/sandboxes", {"metadata": {"a": "a" * 99999}}, "64 KiB"),
        ("/sandboxes", {"memoryMB": 1 << 20}, "does not have"),
        ("/sandboxes", {"network": {"denyOut": ["example.com"]}}, "addresses and ranges"),
        ("/sandboxes", {"volumeMounts": [{}]}, "does not support volumeMounts"),
        ("/v3/templates", {"name": "../a"}, "template's name"),
        ("/v3/templates", {"name": "base"}, "Only the operator"),
        ("/sandboxes", {"envVars": {"A": "é" * 99999}}, "128 KiB"),
        ("/snapshots", {}, "does not support POST /snapshots"),
        ("/volumes", {}, "does not support POST /volumes"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_request_is_told_why(server, path, body, cause):
    response = server.ask("POST", path, body)
    answer = json.loads(response.body)
    assert answer["code"] == response.status in (400, 501)
    assert cause in answer["message"]
    assert server.sandbox_ids() == []
