"""Small HTTP servers on loopback that go wrong in the ways that registries do."""

import hashlib
import http.server
import json
import os
import random
import socket
import struct
from contextlib import suppress
from pathlib import Path

import pytest

from agentenv.images.http import transfers
from agentenv.images.reference import Reference
from agentenv.images.registry.client import Session
from tests.support import Site

BLOB = random.Random(0).randbytes(100_000)
MANIFEST = {"schemaVersion": 2, "layers": []}


def describe(data):
    return {"digest": f"sha256:{hashlib.sha256(data).hexdigest()}", "size": len(data)}


class Request(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        self.form = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        self.server.seen.append(self)
        with suppress(ConnectionError):
            (self.server.script.pop(0) if self.server.script else self.server.usual)(self)

    do_POST = do_CONNECT = do_GET  # noqa: N815

    def reply(self, status, data=b"", headers=(), cut=None):
        """A header of None is left out. Only `cut` bytes of the body are sent."""
        data = data if isinstance(data, bytes) else json.dumps(data).encode()
        self.send_response_only(status)
        for name, value in ({"Content-Length": len(data)} | dict(headers)).items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data[:cut])


class Front(Site):
    """Plays its script, one step for each request, and from then on does the `usual`."""

    def __init__(self, folder, script, usual, tls=None):
        self.script, self.usual, self.seen = list(script), usual, []
        super().__init__(folder, tls, Request)
        self.host = f"127.0.0.1:{self.port}"

    def handle_error(self, *_):
        """A client that tries TLS first hangs up on the answer."""

    def session(self, version=":v1"):
        return Session(Reference.parse(f"{self.host}/test/app{version}"))

    def sent(self, header):
        return [request.headers[header] for request in self.seen]


def registry(request, blob=BLOB, cut=None, start=None, length=None, headers=()):
    """Serves MANIFEST and one blob. `start` and `length` override the range that was asked for."""
    if "/manifests/" in request.path:
        return request.reply(200, MANIFEST, headers, cut)
    if not (asked := request.headers["Range"]):
        return request.reply(200, blob, headers, cut)
    if (start := int(asked[6:-1]) if start is None else start) >= len(blob):
        return request.reply(416, headers={"Content-Range": f"bytes */{len(blob)}"})
    part = blob[start:][:length]
    span = {"Content-Range": f"bytes {start}-{start + len(part) - 1}/{len(blob)}"}
    return request.reply(206, part, span | dict(headers), cut)


def serves(**options):
    return lambda request: registry(request, **options)


def says(status, data=b"", **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return lambda request: request.reply(status, data, headers)


def resets(request):
    request.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    request.connection.close()


def guarded(challenge, accepts, then=registry):
    def step(request):
        if accepts(request.headers["Authorization"]):
            return then(request)
        return request.reply(401, headers={"WWW-Authenticate": challenge})

    return step


def read(session, data=BLOB):
    return b"".join(session.chunks(describe(data)))


@pytest.fixture
def waits(monkeypatch):
    """The pauses between attempts, which take no time here."""
    monkeypatch.setattr(transfers, "pause", (waits := []).append)
    return waits


@pytest.fixture
def front(tmp_path, closing, monkeypatch, waits):
    monkeypatch.setenv("REGISTRY_AUTH_FILE", str(tmp_path / "logins.json"))
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.delenv("AGENTENV_REGISTRY_MIRRORS", raising=False)
    monkeypatch.delenv("AGENTENV_INSECURE_REGISTRIES", raising=False)
    return lambda *script, usual=registry, tls=None: closing(Front(tmp_path, script, usual, tls))


def save_logins(**table):
    Path(os.environ["REGISTRY_AUTH_FILE"]).write_text(json.dumps(table))
