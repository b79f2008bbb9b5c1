"""Carries HTTP requests and tunnels between two sockets. h11 does the parsing."""

import asyncio
import socket
import urllib.parse
from collections.abc import Sequence
from contextlib import suppress
from http import HTTPStatus
from typing import Self

import h11

Header = tuple[bytes, bytes]

_CHUNK = 1 << 16
_MAX_HEAD_BYTES = 1 << 16
_HOP_BY_HOP = {b"connection", b"keep-alive", b"proxy-authorization", b"proxy-connection", b"te"}


class Refusal(Exception):  # noqa: N818 (it is an answer, and no fault of ours)
    """The proxy's answer to a request that it will not carry."""

    def __init__(self, status: int, reason: str) -> None:
        super().__init__(reason)
        self.status = status


class Peer:
    """One connection, and the state of HTTP on it."""

    def __init__(self, connection: socket.socket, role: type[h11.CLIENT | h11.SERVER] = h11.SERVER):
        connection.setblocking(False)
        self.socket = connection
        self.http = h11.Connection(role, max_incomplete_event_size=_MAX_HEAD_BYTES)
        self._loop = asyncio.get_running_loop()
        if connection.family != socket.AF_UNIX:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)

    @classmethod
    async def connect(cls, address: str, port: int) -> Self:
        peer = cls(socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET), h11.CLIENT)
        try:
            await peer._loop.sock_connect(peer.socket, (address, port))
        except BaseException:
            peer.close()
            raise
        return peer

    async def read(self) -> bytes:
        await asyncio.sleep(0)  # A socket that is always ready must not starve the others.
        return await self._loop.sock_recv(self.socket, _CHUNK)

    async def write(self, data: bytes) -> None:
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
        headers += (
            [("Proxy-Authenticate", 'Basic realm="agentenv"')] if refusal.status == 407 else []
        )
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


def end_to_end(headers: Sequence[Header], *dropped: bytes) -> list[Header]:
    """Without those that are meant for one hop, or whose lower-case names are `dropped`."""
    unwanted = _HOP_BY_HOP.union(dropped)
    if any(name.lower() == b"transfer-encoding" for name, _ in headers):
        unwanted.add(b"content-length")  # Two lengths would let a request be smuggled.
    return [header for header in headers if header[0].lower() not in unwanted]


async def _copy_body(source: Peer, target: Peer) -> None:
    while isinstance(event := await source.receive(), h11.Data):
        await target.send(h11.Data(event.data))
    await target.send(h11.EndOfMessage())


async def forward(client: Peer, server: Peer, request: h11.Request, path: str) -> bool:
    """Carry one request and its answer. Returns whether the client may send another."""
    # The URL's host was checked, so the Host header must not name another site at its address.
    host = urllib.parse.urlsplit(request.target).netloc.rpartition(b"@")[2]
    headers = end_to_end(request.headers.raw_items(), b"host", b"expect", b"upgrade")
    headers = [(b"Host", host), *headers, (b"Connection", b"close")]
    await server.send(h11.Request(method=request.method, target=path, headers=headers))
    if client.http.they_are_waiting_for_100_continue:
        await client.send(h11.InformationalResponse(status_code=100, headers=[]))
    await _copy_body(client, server)

    while not isinstance(answer := await server.receive(), h11.Response):
        continue
    status, headers = answer.status_code, end_to_end(answer.headers.raw_items())
    await client.send(h11.Response(status_code=status, reason=answer.reason, headers=headers))
    await _copy_body(server, client)
    if reusable := client.http.our_state is client.http.their_state is h11.DONE:
        client.http.start_next_cycle()
    return reusable


async def _pour(source: Peer, target: Peer, first: bytes = b"") -> None:
    with suppress(OSError):
        await target.write(first)
        while data := await source.read():
            await target.write(data)
        target.socket.shutdown(socket.SHUT_WR)


async def tunnel(client: Peer, server: Peer) -> None:
    await client.receive()  # the request's end
    await client.send(h11.Response(status_code=200, headers=[], reason="Connection established"))
    async with asyncio.TaskGroup() as group:
        upward = group.create_task(_pour(client, server, client.http.trailing_data[0]))
        await _pour(server, client)
        upward.cancel()
