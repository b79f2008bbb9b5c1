"""Carries HTTP requests and tunnels between two sockets.

h11 does the parsing, and the pump copies whatever needs none.
"""

import asyncio
import logging
import re
import socket
import urllib.parse
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from http import HTTPStatus
from typing import Self

import h11

from agentenv._host.network_rules import Address, is_public
from agentenv.machines.network import pump
from agentenv.machines.network.episode_header import ForgeryError, Guard, Header, stamped

logger = logging.getLogger("agentenv.network")

_CHUNK = 1 << 16
_MAX_HEAD_BYTES = 1 << 16
_HOP_BY_HOP = {b"connection", b"keep-alive", b"proxy-authorization", b"proxy-connection", b"te"}
_REQUEST_LINE = re.compile(rb"[\r\n]*(\S+ \S+ HTTP/1\.\d\r?\n)")
_METHODS_WITH_BODIES = (b"POST", b"PUT", b"PATCH")


class Refusal(Exception):  # noqa: N818 (it is an answer, and no fault of ours)
    """The proxy's answer to a request that it will not carry."""

    def __init__(self, status: int, reason: str) -> None:
        super().__init__(reason)
        self.status = status


class Peer:
    """One connection, and the state of HTTP on it."""

    address: Address | None = None  # that it connected to. A guest's connection has none.

    def __init__(self, connection: socket.socket, role: type[h11.CLIENT | h11.SERVER] = h11.SERVER):
        connection.setblocking(False)
        self.socket = connection
        self.http = h11.Connection(role, max_incomplete_event_size=_MAX_HEAD_BYTES)
        self._loop = asyncio.get_running_loop()
        if connection.family != socket.AF_UNIX:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)

    @classmethod
    async def connect(cls, address: Address, port: int) -> Self:
        family = socket.AF_INET6 if address.version == 6 else socket.AF_INET
        peer = cls(socket.socket(family), h11.CLIENT)
        peer.address = address
        try:
            await peer._loop.sock_connect(peer.socket, (str(address), port))
        except BaseException:
            peer.close()
            raise
        return peer

    @property
    def is_public(self) -> bool:
        return self.address is not None and is_public(self.address)

    @property
    def is_private(self) -> bool:
        """Whether it leads to one of the trainer's own servers. A guest's own port is neither."""
        return self.address is not None and not self.is_public

    def restart(self, data: bytes) -> None:
        """Expect a new request, which begins with these bytes, whatever became of the last."""
        self.http = h11.Connection(h11.SERVER, max_incomplete_event_size=_MAX_HEAD_BYTES)
        if data:
            self.http.receive_data(data)

    def finish_writing(self) -> None:
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_WR)

    async def read(self) -> bytes:
        await asyncio.sleep(0)  # A socket that is always ready must not starve the others.
        return await self._loop.sock_recv(self.socket, _CHUNK)

    async def write(self, data: bytes) -> None:
        if data:
            await self._loop.sock_sendall(self.socket, data)

    async def receive(self) -> h11.Event:
        try:
            while not isinstance(event := self.http.next_event(), h11.Event):
                self.http.receive_data(await self.read())
        except h11.RemoteProtocolError as error:
            status = error.error_status_hint if self.http.our_role is h11.SERVER else 502
            raise Refusal(status, f"malformed HTTP: {error}") from None
        return event

    async def send(self, event: h11.Event) -> None:
        try:
            await self.write(self.http.send(event) or b"")
        except h11.LocalProtocolError as error:
            raise Refusal(502, f"malformed HTTP: {error}") from None

    async def next_request(self) -> h11.Request | None:
        event = await self.receive()
        return event if isinstance(event, h11.Request) else None

    async def refuse(self, refusal: Refusal) -> None:
        """Say why, unless an answer has already begun."""
        body = f"agentenv: {refusal}\n".encode()
        headers = [("Content-Length", str(len(body))), ("Content-Type", "text/plain")]
        headers += [("Connection", "close")]
        reason = HTTPStatus(refusal.status).phrase
        with suppress(Refusal):
            await self.send(
                h11.Response(status_code=refusal.status, headers=headers, reason=reason)
            )
            await self.send(h11.Data(body))

    def close(self) -> None:
        self.socket.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _without(headers: Sequence[Header], *dropped: bytes) -> list[Header]:
    unwanted = set(dropped)
    if any(name.lower() == b"transfer-encoding" for name, _ in headers):
        unwanted.add(b"content-length")  # Two lengths would let a request be smuggled.
    return [header for header in headers if header[0].lower() not in unwanted]


def end_to_end(headers: Sequence[Header], *dropped: bytes) -> list[Header]:
    """Without those that are meant for one hop, or whose lower-case names are `dropped`."""
    return _without(headers, *_HOP_BY_HOP, *dropped)


def _block(headers: Iterable[Header]) -> bytes:
    """For where h11 would change a message's version or its framing."""
    return b"".join(b"%b: %b\r\n" % header for header in headers) + b"\r\n"


async def _copy_body(source: Peer, target: Peer) -> None:
    while isinstance(event := await source.receive(), h11.Data):
        await target.send(h11.Data(event.data))
    await target.send(h11.EndOfMessage())


async def _pour(source: Peer, target: Peer, first: bytes, count: int = pump.UNTIL_EOF) -> bool:
    """Returns whether all `count` bytes came, of which `first` were read already."""
    await target.write(first[:count])
    count = max(count - len(first), 0)
    return await pump.copy(source.socket, target.socket, count) == count


async def forward(
    client: Peer, server: Peer, request: h11.Request, path: str, episode_id: str
) -> bool:
    """Carry one request and its answer. Returns whether the client may send another."""
    # The URL's host was checked, so the Host header must not name another site at its address.
    host = urllib.parse.urlsplit(request.target).netloc.rpartition(b"@")[2]
    headers = end_to_end(request.headers.raw_items(), b"host", b"expect", b"upgrade")
    headers = [(b"Host", host), *headers, (b"Connection", b"close")]
    if server.is_private:
        headers = stamped(headers, episode_id)
    await server.send(h11.Request(method=request.method, target=path, headers=headers))
    if client.http.they_are_waiting_for_100_continue:
        await client.send(h11.InformationalResponse(status_code=100, headers=[]))
    await _copy_body(client, server)

    while not isinstance(answer := await server.receive(), h11.Response):
        continue
    return await _pass_answer(client, server, request, answer)


async def _pass_answer(
    client: Peer, server: Peer, request: h11.Request, answer: h11.Response
) -> bool:
    status, headers = answer.status_code, end_to_end(answer.headers.raw_items())
    fields, first = dict(answer.headers), server.http.trailing_data[0]
    is_chunked = b"transfer-encoding" in fields
    length = None if is_chunked else fields.get(b"content-length")
    if request.method == b"HEAD" or status in (204, 304):
        length = b"0"

    if length is None and request.http_version >= b"1.1":
        line = b"HTTP/1.1 %d %b\r\n" % (status, answer.reason)
        head = line + _block([*headers, (b"Connection", b"close")])
        async with asyncio.TaskGroup() as group:
            watcher = group.create_task(_pass_hang_up(client, server, fields))
            await _direction(_pour(server, client, head + first), client)
            watcher.cancel()
        return False
    await client.send(h11.Response(status_code=status, reason=answer.reason, headers=headers))
    if length is None:  # HTTP/1.0 has no chunks, so h11 takes them apart.
        await _copy_body(server, client)
        return False
    is_whole = await _pour(server, client, first, min(int(length), pump.UNTIL_EOF))
    if reusable := is_whole and client.http.their_state is h11.DONE:
        client.restart(client.http.trailing_data[0])
    return reusable


async def _pass_hang_up(client: Peer, server: Peer, fields: dict[bytes, bytes]) -> None:
    """The pump cannot see a last chunk, so a server that may not close must be made to."""
    if fields.get(b"connection", b"").lower() != b"close":
        with suppress(OSError):
            while await client.read():
                continue
        server.finish_writing()


async def tunnel(client: Peer, server: Peer, episode_id: Callable[[], str]) -> None:
    await client.receive()  # the request's end
    await client.send(h11.Response(status_code=200, headers=[], reason="Connection established"))
    await carry(client, server, client.http.trailing_data[0], episode_id)


async def carry(
    client: Peer, server: Peer, first_bytes: bytes, episode_id: Callable[[], str]
) -> None:
    """Carry a TCP connection until both directions have ended, or until it must be cut.

    `first_bytes` were read from the client already. The caller closes both peers. The id is
    asked for at each request, since a service may connect before its episode has one.
    """
    try:
        async with asyncio.TaskGroup() as group:
            group.create_task(_direction(_pour(server, client, b""), client))
            if server.is_private:
                await _direction(_pass_requests(client, server, first_bytes, episode_id), server)
            else:
                await _direction(_pour(client, server, first_bytes), server)
    except* (Refusal, ForgeryError) as errors:
        logger.info("Cut a connection to %s: %s", server.address, errors.exceptions[0])


async def _direction(copying: Awaitable[object], target: Peer) -> None:
    """Each ends by itself, since a peer may still listen after it has finished, or the reverse."""
    with suppress(OSError):
        await copying
    target.finish_writing()


async def _pass_requests(
    client: Peer, server: Peer, data: bytes, episode_id: Callable[[], str]
) -> None:
    """Stamp requests for as long as the client speaks HTTP/1, and guard whatever follows."""
    is_http = True
    while is_http:
        # A first line never changes, so its start can go ahead: no other protocol is kept waiting.
        guard, sent = Guard(), b""
        while b"\n" not in (sent + data).lstrip(b"\r\n") and len(sent) < _MAX_HEAD_BYTES:
            await server.write(guard.check(data))
            sent += data
            if not (data := await client.read()):
                return
        if not (line := _REQUEST_LINE.match(sent + data)):
            break
        client.restart(line.string[line.start(1) :])
        is_http = await _pass_request(client, server, line[0][len(sent) :], episode_id())
        guard, data = Guard(), client.http.trailing_data[0]
    await server.write(guard.check(data))
    while data := await client.read():
        await server.write(guard.check(data))


async def _pass_request(client: Peer, server: Peer, unsent_line: bytes, episode_id: str) -> bool:
    """Returns whether HTTP/1 goes on after it."""
    request = await client.next_request()
    assert request
    fields = dict(request.headers)
    if (is_chunked := b"transfer-encoding" in fields) and request.http_version < b"1.1":
        raise Refusal(400, "malformed HTTP: version 1.0 has no chunks")
    # An offer of HTTP/2, as Java's client makes, is dropped: later requests would go unstamped.
    upgrades = fields.get(b"upgrade", b"h2c").lower() != b"h2c"
    headers = _without(request.headers.raw_items(), *([] if upgrades else [b"upgrade"]))
    await server.write(unsent_line + _block(stamped(headers, episode_id)))

    # A server that expects no body may read one as the next request.
    guard = None if request.method in _METHODS_WITH_BODIES else Guard()
    while isinstance(event := await client.receive(), h11.Data):
        data = guard.check(bytes(event.data)) if guard else event.data
        await server.write(b"%x\r\n%b\r\n" % (len(data), data) if is_chunked else data)
    if is_chunked and isinstance(event, h11.EndOfMessage):
        await server.write(b"0\r\n" + _block(stamped(event.headers.raw_items(), "")))
    return not upgrades and request.method != b"CONNECT"
