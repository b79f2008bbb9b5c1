"""A sandbox's ports from outside, and its way out."""

import socket
from pathlib import Path

import pytest
import websockets
from e2b import Sandbox, SandboxException
from websockets.sync.client import connect

from tests.distributed.nodes import TRAINER_IP
from tests.support import Site, eventually

pytestmark = pytest.mark.isolated

ECHO = r"""
import http.server
class Handler(http.server.BaseHTTPRequestHandler):
    def do_PUT(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(999 if self.path == "/odd" else 207)
        self.end_headers()
        self.wfile.write(f"{self.path}\n{self.headers}".encode() + body)
http.server.ThreadingHTTPServer(("127.0.0.1", 8000), Handler).serve_forever()
"""
WEBSOCKET = """
import socket
from websockets.sync.server import serve
def answer(client):
    client.send(client.request.path)
    for message in client:
        client.close(4001, "asked") if message == "close" else client.send(message)
listener = socket.create_server(("::1", 8000), family=socket.AF_INET6)
serve(answer, sock=listener, subprotocols=["b"], max_size=None).serve_forever()
"""


def serve(sandbox, code):
    sandbox.files.write("server.py", code)
    sandbox.commands.run("python3 server.py", background=True, timeout=0).disconnect()
    eventually(lambda: sandbox.commands.run("ss -Htln sport = :8000").stdout)
    return sandbox.get_host(8000)


def test_a_port_is_at_its_host_name_for_its_own_pages_alone(server, sandbox):
    host, body = serve(sandbox, ECHO), bytes(3 << 20)
    assert host == f"8000-{sandbox.sandbox_id}.localhost:{server.port}"
    headers = {"Host": host, "X-API-Key": server.key, "Origin": f"http://{host}"}
    response = server.ask("PUT", "/files?a=%2F", body, headers)
    assert (response.status, response.body.partition(b"\n")[0]) == (207, b"/files?a=%2F")
    assert response.body.endswith(body)
    assert server.key.encode() not in response.body

    other = f"http://{Sandbox.create().get_host(8000)}"
    assert server.ask("PUT", "/", b"", headers | {"Origin": other}).status == 403
    assert server.ask("PUT", "/odd", b"", headers).status == 502
    routed = {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": "008000" + "0" * 30}
    assert server.ask("GET", "/", headers=routed).status == 400
    closed = server.ask("GET", "/", headers={"Host": sandbox.get_host(8001)})
    assert (closed.status, b"port is not open" in closed.body) == (502, True)


def test_private_ports_need_their_own_token(server, sandbox):
    private = Sandbox.create(network={"allow_public_traffic": False})
    serve(private, ECHO)
    routed = {"E2b-Sandbox-Id": private.sandbox_id, "E2b-Sandbox-Port": "8000"}
    tokens = ("", sandbox.traffic_access_token, private.traffic_access_token)
    answers = [
        server.ask("PUT", "/", b"", routed | {"E2B-Traffic-Access-Token": t}) for t in tokens
    ]
    assert [answer.status for answer in answers] == [403, 403, 207]


def test_a_websocket(server, sandbox):
    library = Path(websockets.__file__).parent
    sources = [(path.relative_to(library.parent), path) for path in library.rglob("*.py")]
    sandbox.files.write_files([{"path": str(name), "data": p.read_bytes()} for name, p in sources])
    url, large = f"ws://{serve(sandbox, WEBSOCKET)}/path?q", bytes(2 << 20)
    connection = socket.create_connection(("127.0.0.1", server.port))
    with connect(url, sock=connection, subprotocols=["a", "b"], max_size=None) as client:
        client.send("é"), client.send(large), client.send("close")
        assert [client.recv() for _ in range(3)] == ["/path?q", "é", large]
        with pytest.raises(websockets.ConnectionClosed, match=r"4001.*asked"):
            client.recv()
        assert client.subprotocol == "b"


@pytest.fixture
def site(tmp_path, closing, nodes):
    """Where the sandboxes' hosts reach it."""
    return closing(Site(tmp_path / "site", ip=TRAINER_IP if nodes else "127.0.0.1"))


def reaches(sandbox, site):
    return sandbox.commands.run(f"curl -fs -o /dev/null {site.url}; echo $?").stdout == "0\n"


def test_the_network_is_closed_whatever_a_client_asks(server, site):
    ip = site.server_address[0]
    sandbox = Sandbox.create(allow_internet_access=True, network={"allow_out": [ip]})
    assert not reaches(sandbox, site)
    assert not site.requests
    with pytest.raises(SandboxException, match="does not support maskRequestHost"):
        Sandbox.create(network={"mask_request_host": "example.com"})


@pytest.mark.new_sdk
def test_a_client_narrows_what_the_operator_opened(start_server, site):
    ip = site.server_address[0]
    start_server("--allow", f"{ip}:{site.port}").expected = ["Refused"]
    sandbox, closed = Sandbox.create(), Sandbox.create(allow_internet_access=False)
    closed.pause()
    tried = [sandbox, closed.connect(), *closed.fork()]
    assert [reaches(each, site) for each in tried] == [True, False, False]

    tunnel = f"exec 3<>/dev/tcp/127.0.0.1/${{http_proxy##*:}}; printf 'CONNECT {ip}:{site.port}"
    held = sandbox.commands.run(
        tunnel + r" HTTP/1.1\r\nHost: a\r\n\r\n' >&3; cat <&3", background=True
    )
    assert "200" in next(iter(held))[0]
    sandbox.update_network({"deny_out": [f"{ip}/8"]})
    assert held.wait().exit_code == 0
    assert not reaches(sandbox, site)
    sandbox.update_network({"deny_out": ["0.0.0.0/0"], "allow_out": [ip]})
    assert reaches(sandbox, site)
