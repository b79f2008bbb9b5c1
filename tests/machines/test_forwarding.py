"""What the proxy carries, with the test at both ends of it and no machine."""

import asyncio
import os
import socket
import threading
from contextlib import suppress

import pytest

from agentenv._host.network_rules import Rules
from agentenv.machines.network import forwarding, pump
from agentenv.machines.network.episode_header import ForgeryError, Guard
from agentenv.machines.network.proxy import EgressProxy
from tests.support import AMPLE

OURS = b"Agentenv-Episode: ours\r\n"
GET = b"GET / HTTP/1.1\r\nHost: x\r\n"
POST = b"POST / HTTP/1.1\r\nHost: x\r\n"
CHUNKED = b"Transfer-Encoding: chunked\r\n"
OK = b"HTTP/1.1 200 OK\r\n"


def read(connection, count=1 << 30):
    """That many bytes, or all until the end."""
    data = bytearray()
    with suppress(ConnectionResetError):
        while len(data) < count and (more := connection.recv(min(count - len(data), 1 << 16))):
            data += more
    return bytes(data)


def read_head(connection):
    head = b""
    while not head.endswith(b"\r\n\r\n"):
        head += (byte := connection.recv(1))
        assert byte
    return head


class Ends:
    def __init__(self, closing):
        self._closing = closing
        self._site = closing(socket.create_server(("127.0.0.1", 0)))
        self._site.settimeout(AMPLE)
        self.host = b"127.0.0.1:%d" % self._site.getsockname()[1]
        listener = socket.create_server(("127.0.0.1", 0))
        self._address = listener.getsockname()
        self.proxy = EgressProxy(listener, Rules.parse([self.host.decode()]))
        self.proxy.episode_id = "ours"

    def connect(self):
        return self._closing(socket.create_connection(self._address, AMPLE))

    def accept(self):
        (server := self._closing(self._site.accept()[0])).settimeout(AMPLE)
        return server

    def tunnel(self):
        (client := self.connect()).sendall(b"CONNECT %b HTTP/1.1\r\nHost: x\r\n\r\n" % self.host)
        assert b" 200 " in read_head(client)
        return client, self.accept()

    def ask(self, client, method=b"GET", version=b"1.1", headers=b""):
        line = b"%b http://%b/ HTTP/%b\r\n" % (method, self.host, version)
        client.sendall(line + b"Host: x\r\n" + headers + b"\r\n")
        return (server := self.accept()), read_head(server)

    def arrives(self, data):
        client, server = self.tunnel()
        client.sendall(data)
        client.shutdown(socket.SHUT_WR)
        return read(server)


@pytest.fixture
def ends(closing):
    yield (ends := Ends(closing))
    ends.proxy.close()


@pytest.fixture
def public(monkeypatch):
    monkeypatch.setattr(forwarding, "is_public", lambda _: True)


@pytest.mark.parametrize(
    ("sent", "expected"),
    [
        (GET + b"\r\n", GET + OURS + b"\r\n"),
        (GET + b"agentenv_EPISODE: a\r\nAgentenv-Episode: b\r\n\r\n", GET + OURS + b"\r\n"),
        (b"GET / HTTP/1.0\r\n\r\n", b"GET / HTTP/1.0\r\n" + OURS + b"\r\n"),
        (b"\r\n" + GET + b"\r\n", b"\r\n" + GET + OURS + b"\r\n"),
        (GET + b"Upgrade: h2c\r\n\r\n", GET + OURS + b"\r\n"),
        (
            POST + b"Content-Length: 19\r\n\r\nAgentenv-Episode: a",
            POST + b"Content-Length: 19\r\n" + OURS + b"\r\nAgentenv-Episode: a",
        ),
        (
            POST + CHUNKED + b"Content-Length: 1\r\n\r\n1;x\r\na\r\n0\r\nA: b\r\n" + OURS + b"\r\n",
            POST + CHUNKED + OURS + b"\r\n1\r\na\r\n0\r\nA: b\r\n\r\n",
        ),
    ],
)
def test_each_request_of_a_connection_is_stamped(ends, sent, expected):
    assert ends.arrives(sent * 3) == expected * 3


def test_an_empty_id_only_drops_the_guests(ends):
    ends.proxy.episode_id = ""
    assert ends.arrives(GET + OURS + b"\r\n") == GET + b"\r\n"


def test_a_public_server_gets_the_very_bytes(ends, public):
    data = GET + b"Agentenv-Episode:a\r\n\r\n"
    assert ends.arrives(data) == data
    assert b"Agentenv" not in ends.ask(ends.connect())[1]


def test_a_request_that_comes_in_pieces_and_expects_100(ends):
    client, server = ends.tunnel()
    client.sendall(POST[:2])
    assert read(server, 2) == POST[:2]
    head = POST[2:] + b"Expect: 100-continue\r\nContent-Length: 2\r\n"
    client.sendall(head + b"\r\n")
    assert read_head(server) == head + OURS + b"\r\n"
    server.sendall(go_on := b"HTTP/1.1 100 Continue\r\n\r\n")
    assert read_head(client) == go_on
    client.sendall(b"hi")
    assert read(server, 2) == b"hi"


@pytest.mark.parametrize("data", [b"GET /key\r\n", b"get key\r\n", b"\x16\x03\x01", b"GET"])
def test_another_protocol_waits_for_nothing(ends, data):
    client, server = ends.tunnel()
    server.sendall(b"220 first\r\n")
    assert read(client, 11) == b"220 first\r\n"
    for _ in range(2):
        client.sendall(data)
        assert read(server, len(data)) == data


def test_bytes_after_an_upgrade_are_unchanged(ends):
    head, rest = GET + b"Upgrade: websocket\r\n", b"\r\n" + GET + b"\r\n\x81\x00"
    assert ends.arrives(head + rest) == head + OURS + rest


@pytest.mark.parametrize(
    "start",
    [
        b"",
        b"GET  / HTTP/1.1\r\n",
        b"GET / HTTP/1.1\r",
        GET + b"Upgrade: websocket\r\n\r\n" + GET,
        GET + b"Content-Length: 99\r\n\r\n" + GET,
        GET + b"Not a header\r\n",
        b"POST / HTTP/1.0\r\n" + CHUNKED + b"\r\nff\r\n",
    ],
)
def test_a_header_that_cannot_be_dropped_cuts_the_connection(ends, start):
    client, server = ends.tunnel()
    client.sendall(start + b"agentenv_episode : forged\r\n\r\n")
    assert b"forged" not in read(server)
    assert read(client) == b""


def test_the_guard_sees_across_chunks():
    data = b"x Agentenv-Episode: harmless\n \tAGENTENV_episode" + b" " * 40 + b":"
    for cut in range(len(data)):
        (guard := Guard()).check(data[:cut])
        with pytest.raises(ForgeryError):
            guard.check(data[cut:])


@pytest.mark.parametrize("is_public", [False, True])
@pytest.mark.parametrize("client_first", [False, True])
def test_each_direction_ends_by_itself(ends, request, is_public, client_first):
    """The data is more than the sockets hold, so the pump has to wait for room."""
    if is_public:
        request.getfixturevalue("public")
    first, second = ends.tunnel()[:: 1 if client_first else -1]
    data = os.urandom(1 << 16) * 128

    def send(connection):
        connection.sendall(data)
        connection.shutdown(socket.SHUT_WR)

    for source, target in (first, second), (second, first):
        (sender := threading.Thread(target=send, args=[source])).start()
        sender.join(0.05)
        assert read(target) == data
        sender.join()


def test_an_answer_of_known_length_keeps_the_connection(ends):
    client, head = ends.connect(), OK + b"Content-Length: 4\r\n\r\n"
    for method in b"GET", b"HEAD", b"GET":
        server, asked = ends.ask(client, method, headers=b"agentenv_episode: forged\r\n")
        assert asked.endswith(OURS + b"\r\n")
        assert b"forged" not in asked
        server.sendall(head + b"ab")
        assert read_head(client) == head
        if method == b"GET":
            assert read(client, 2) == b"ab"
            server.sendall(b"cd, and too much")
            assert read(client, 2) == b"cd"
    (server := ends.ask(client)[0]).sendall(head + b"ab")
    server.close()
    assert read(client) == head + b"ab"


@pytest.mark.parametrize("framing", [CHUNKED, b""])
def test_a_stream_arrives_piece_by_piece_and_says_that_it_closes(ends, framing):
    server, _ = ends.ask(client := ends.connect())
    server.sendall(OK + framing + b"\r\n")
    assert read_head(client) == OK + framing + b"Connection: close\r\n\r\n"
    client.shutdown(socket.SHUT_WR)
    assert read(server) == b""
    for piece in b"1\r\na\r\n", b"0\r\n\r\n":
        server.sendall(piece)
        assert read(client, len(piece)) == piece
    server.close()
    assert read(client) == b""


def test_an_old_client_gets_no_chunks(ends):
    server, _ = ends.ask(client := ends.connect(), version=b"1.0")
    server.sendall(OK + CHUNKED + b"\r\n1\r\na\r\n0\r\n\r\n")
    assert read(client) == OK + b"Connection: close\r\n\r\na"


def test_new_rules_end_a_stream_and_the_pump_goes_on(ends):
    for _ in range(2):
        client, server = ends.tunnel()
        server.sendall(b"a")
        assert read(client, 1) == b"a"
        ends.proxy.enforce(ends.proxy.rules)
        assert read(client) == read(server) == b""


def test_the_pump_ends_with_the_last_proxy(closing):
    client, server = (ends := Ends(closing)).tunnel()
    server.sendall(b"a"), read(client, 1)
    assert pump._pumps
    ends.proxy.close()
    assert not pump._pumps


def test_a_silent_flow_ends_when_its_target_hangs_up(closing):
    source, _, target, far = map(closing, (*socket.socketpair(), *socket.socketpair()))

    async def copy():
        asyncio.get_running_loop().call_soon(far.close)
        try:
            return await pump.copy(source, target)
        finally:
            pump.stop()

    assert asyncio.run(copy()) == 0
