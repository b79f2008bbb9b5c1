"""A real S3 server on loopback, behind a proxy that counts requests and makes chosen ones fail.

A test that takes `s3` must be marked `isolated`. One that takes `location` runs on a folder too.
"""

import dataclasses
import http.client
import http.server
import os
import re
import secrets
import socket
import subprocess
import threading
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import pytest

from tests.support import eventually, has_only_loopback

WEED = Path(__file__).parents[1] / ".cache/seaweedfs/bin/weed"
BUCKET = "bucket"

_KEYS = {"AWS_ACCESS_KEY_ID": "tester", "AWS_SECRET_ACCESS_KEY": "only-for-tests"}
_CODES = {403: "AccessDenied", 500: "InternalError", 503: "SlowDown"}


@dataclasses.dataclass
class Request:
    line: str  # such as "PUT /bucket/prefix/name?partNumber=1&uploadId=…"
    uploaded: int
    downloaded: int = 0


@dataclasses.dataclass
class Fault:
    """For the requests whose line has `pattern`: `times` of them, once `after` have passed."""

    pattern: str
    times: float = float("inf")
    after: int = 0
    status: int = 0  # 403, 500 or 503, in place of the server's answer
    delay: float = 0  # in seconds, or until `lift`
    cut: str = ""  # "request" or "response": the connection ends halfway through that body
    hits: int = 0
    lifted: threading.Event = dataclasses.field(default_factory=threading.Event)

    def lift(self):
        self.lifted.set()

    def takes(self, line):
        if self.lifted.is_set() or self.hits >= self.times or not re.search(self.pattern, line):
            return False
        self.after -= 1
        self.hits += self.after < 0
        return self.after < 0


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"  # for "100 Continue"
    disable_nagle_algorithm = True

    def handle(self):
        """One request a connection, so that a client keeps no descriptor after its test."""
        with suppress(OSError, http.client.HTTPException):
            self.handle_one_request()

    def relay(self):
        body = self.rfile.read(size := int(self.headers.get("Content-Length", 0)))
        fault = self.server.admit(request := Request(f"{self.command} {self.path}", len(body)))
        fault.lifted.wait(fault.delay)
        if fault.status:
            code = _CODES[fault.status]
            error = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()
            self.answer(fault.status, [("Content-Length", len(error))], error)
            return
        with closing(http.client.HTTPConnection("127.0.0.1", self.server.origin)) as origin:
            body = body[: size // 2] if fault.cut == "request" else body
            headers = {name: value for name, value in self.headers.items() if name != "Expect"}
            origin.request(self.command, self.path, body, headers)
            if fault.cut == "request" or len(body) < size:
                return
            response = origin.getresponse()
            body = response.read()
        headers = dict(response.getheaders())
        if headers.pop("Transfer-Encoding", None):
            headers["Content-Length"] = len(body)
        body = body[: len(body) // 2] if fault.cut else body
        request.downloaded = len(body)
        if body or not fault.cut:
            self.answer(response.status, headers.items(), body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay  # noqa: N815

    def answer(self, status, headers, body):
        self.send_response_only(status)
        for name, value in [*headers, ("Connection", "close")]:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)


class S3(http.server.ThreadingHTTPServer):
    """The proxy. `url` is the test's own prefix, and `variables` lead s3fs to it."""

    request_queue_size = 128

    def __init__(self, origin):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.origin, self.url, self.requests = origin, "", []
        self._faults, self._connections, self._lock = [], set(), threading.Lock()
        self.variables = _KEYS | {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.server_port}",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_MAX_ATTEMPTS": "2",  # The usual five wait for up to 15 s.
            "no_proxy": "127.0.0.1",
        }

    def inject(self, pattern, **how):
        self._faults.append(fault := Fault(pattern, **how))
        return fault

    def matching(self, pattern):
        return [each for each in self.requests if re.search(pattern, each.line)]

    def unfinished_uploads(self):
        import s3fs

        uploads = s3fs.S3FileSystem().list_multipart_uploads(BUCKET)
        return [each for each in uploads if f"s3://{BUCKET}/{each['Key']}".startswith(self.url)]

    def admit(self, request):
        with self._lock:
            self.requests.append(request)
            return next((each for each in self._faults if each.takes(request.line)), Fault(""))

    def process_request(self, connection, address):
        self._connections.add(connection)
        super().process_request(connection, address)

    def close_request(self, connection):
        super().close_request(connection)
        self._connections.discard(connection)

    def reset(self):
        """Lift all faults, and forget the requests so far."""
        while self._faults:
            self._faults.pop().lift()
        eventually(lambda: not self._connections)
        self.requests = []


def _free_ports(count):
    with ExitStack() as stack:
        listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
        return [stack.enter_context(each).getsockname()[1] for each in listeners]


def _start_seaweedfs(folder, until):
    """Returns the port of its S3 API."""
    parts = ("s3", "master", "volume", "filer")
    names = [f"{part}.port{kind}" for part in parts for kind in ("", ".grpc")]
    ports = dict(zip(names, _free_ports(len(names)), strict=True))
    argv = [WEED, "server", "-s3", "-dir=.", "-ip=127.0.0.1", "-master.telemetry=false"]
    argv += ["-master.raftHashicorp", "-master.electionTimeout=500ms"]  # or it waits for 15 s
    argv += ["-volume.max=100", "-volume.minFreeSpace=0", "-s3.port.iceberg=0"]
    argv += ["-s3.localSocket=s3.sock", "-filer.localSocket=filer.sock"]
    argv += [f"-{name}={port}" for name, port in ports.items()]
    log = until.enter_context((folder / "log").open("w"))
    argv = ["setpriv", "--pdeathsig=KILL", *argv]
    server = subprocess.Popen(argv, cwd=folder, env=_KEYS, stdout=log, stderr=log)
    for part in parts:  # No option moves these.
        path = Path(f"/tmp/seaweedfs-{part}-grpc-{ports[f'{part}.port.grpc']}.sock")
        until.callback(path.unlink, missing_ok=True)
    until.callback(until.enter_context(server).kill)

    def is_listening():
        assert server.poll() is None, (folder / "log").read_text()
        with socket.socket() as client:
            return not client.connect_ex(("127.0.0.1", ports["s3.port"]))

    eventually(is_listening)
    return ports["s3.port"]


@pytest.fixture(scope="session")
def s3_server(request, tmp_path_factory):
    """None where it may not run, so that the folder's half of a test still does."""
    is_wanted = any(test.get_closest_marker("isolated") for test in request.session.items)
    if not (is_wanted and has_only_loopback() and WEED.exists()):
        yield None
        return
    import s3fs

    with ExitStack() as stack:
        proxy = stack.enter_context(S3(_start_seaweedfs(tmp_path_factory.mktemp("s3"), stack)))
        threading.Thread(target=proxy.serve_forever, args=[0.01]).start()
        stack.callback(proxy.shutdown)
        with pytest.MonkeyPatch.context() as patch:
            for name, value in proxy.variables.items():
                patch.setenv(name, value)
            (files := s3fs.S3FileSystem()).mkdir(BUCKET)
            for _ in range(2):  # The second waits until the master has warmed up, for 15 s.
                files.pipe_file(f"{BUCKET}/first", b"x")
        _settle(proxy)
        yield proxy


def _settle(proxy):
    """fsspec's own thread closes the clients' sockets, a moment after their calls return."""
    import asyncio

    from fsspec.asyn import get_loop, sync

    proxy.reset()
    sync(get_loop(), asyncio.sleep, 0.01)


@pytest.fixture
def s3(s3_server, monkeypatch, at_the_end):
    """Its variables are set, so child processes find it too."""
    if not s3_server:
        pytest.skip("Run `make .cache/seaweedfs`, and this under tools/loopback-only.")
    for name, value in s3_server.variables.items():
        monkeypatch.setenv(name, value)
    s3_server.url = f"s3://{BUCKET}/{secrets.token_hex(4)}"
    at_the_end(_settle, s3_server)
    return s3_server


@pytest.fixture(params=["folder", pytest.param("s3", marks=pytest.mark.isolated)])
def location(request, s3_server, tmp_path):
    """Of an empty store. It names the server, which must start before the check for leaks."""
    return request.getfixturevalue("s3").url if request.param == "s3" else str(tmp_path / "store")
