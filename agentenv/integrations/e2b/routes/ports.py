"""Carries HTTP requests and WebSockets to a port of a guest's loopback."""

import socket
from contextlib import suppress

import h11
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send
from starlette.websockets import WebSocket, WebSocketDisconnect
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException
from websockets.frames import EXTERNAL_CLOSE_CODES

from agentenv._core import PROXY_PORT
from agentenv.aio.waiting import first_of
from agentenv.integrations.e2b.errors import ApiError
from agentenv.integrations.e2b.guest import Guest
from agentenv.integrations.e2b.routes.bodies import until_disconnected
from agentenv.machines.network.episode_header import Header
from agentenv.machines.network.forwarding import Peer, Refusal, end_to_end
from agentenv.sandbox.forwarding import MAX_CONNECTIONS, connected

MAX_MESSAGE_BYTES = 64 << 20

_HANDSHAKE_SECONDS = 60
_SECRETS = {b"x-api-key", b"x-access-token", b"e2b-traffic-access-token"}


async def carry(guest: Guest, port: int, scope: Scope, receive: Receive, send: Send) -> None:
    if guest.connections >= MAX_CONNECTIONS:
        raise ApiError(429, f"A sandbox's ports take {MAX_CONNECTIONS} connections at once")
    if port == PROXY_PORT:
        raise ApiError(403, f"The port {port} is the sandbox's own way out")
    guest.connections += 1
    try:
        async with connected(guest.access.machine(), port) as connection:
            relay = _relay_websocket if scope["type"] == "websocket" else _relay_request
            await relay(connection, scope, receive, send)
    except ConnectionRefusedError:
        raise ApiError(502, f"The sandbox is running but port is not open: {port}") from None
    except (Refusal, WebSocketException, ConnectionError, TimeoutError, ValueError) as error:
        raise ApiError(502, f"The sandbox's port {port} gave no answer: {error!s:.200}") from None
    finally:
        guest.connections -= 1


def _target(scope: Scope) -> bytes:
    query: bytes = scope["query_string"]
    return bytes(scope["raw_path"]) + (b"?" + query if query else b"")


def _passed_on(headers: list[Header]) -> list[Header]:
    """The ASGI server deals with the first three by itself."""
    return end_to_end(headers, b"expect", b"transfer-encoding", b"upgrade", *_SECRETS)


async def _relay_request(
    connection: socket.socket, scope: Scope, receive: Receive, send: Send
) -> None:
    server, headers = Peer(connection, h11.CLIENT), _passed_on(scope["headers"])
    headers.append((b"connection", b"close"))
    if b"transfer-encoding" in dict(scope["headers"]):
        headers.append((b"transfer-encoding", b"chunked"))
    await server.send(h11.Request(method=scope["method"], target=_target(scope), headers=headers))

    async def inward() -> None:
        with suppress(ConnectionError, ClientDisconnect):  # A server may answer before it has all.
            async for chunk in Request(scope, receive).stream():
                await server.send(h11.Data(chunk))
            await server.send(h11.EndOfMessage())
        await until_disconnected(receive)

    async def outward() -> None:
        while not isinstance(answer := await server.receive(), h11.Response):
            continue
        if answer.status_code >= 600:
            raise ValueError(f"{answer.status_code} is no status")
        head = {"status": answer.status_code, "headers": _passed_on(list(answer.headers))}
        await send({"type": "http.response.start", **head})
        while isinstance(event := await server.receive(), h11.Data):
            await send({"type": "http.response.body", "body": event.data, "more_body": True})
        await send({"type": "http.response.body"})

    await first_of(outward(), inward())


async def _relay_websocket(
    connection: socket.socket, scope: Scope, receive: Receive, send: Send
) -> None:
    client = WebSocket(scope, receive, send)
    headers = [
        (name.decode(), value.decode("latin-1"))
        for name, value in _passed_on(scope["headers"])
        if name != b"host" and not name.startswith(b"sec-websocket-")
    ]
    try:
        server = await connect(
            f"ws://{client.headers['host']}{_target(scope).decode()}",
            sock=connection,
            subprotocols=scope["subprotocols"] or None,
            additional_headers=headers,
            user_agent_header=None,
            compression=None,
            ping_interval=None,
            open_timeout=_HANDSHAKE_SECONDS,
            max_size=MAX_MESSAGE_BYTES,
            max_queue=1,
        )
    except InvalidStatus as error:
        raise ApiError(403, f"The sandbox's server refused the WebSocket: {error}") from None
    async with server:
        await client.accept(server.subprotocol)
        with suppress(WebSocketDisconnect, ConnectionClosed):
            await first_of(_to_guest(client, server), _to_client(server, client))


def _sendable(code: int | None) -> int:
    """Some codes only say that there was none."""
    return code if code and (code in EXTERNAL_CLOSE_CODES or 3000 <= code < 5000) else 1001


async def _to_guest(client: WebSocket, server: ClientConnection) -> None:
    while (message := await client.receive())["type"] == "websocket.receive":
        text = message.get("text")
        await server.send(message["bytes"] if text is None else text)
    await server.close(_sendable(message["code"]), message.get("reason") or "")


async def _to_client(server: ClientConnection, client: WebSocket) -> None:
    with suppress(ConnectionClosed):
        async for data in server:
            await (client.send_text(data) if isinstance(data, str) else client.send_bytes(data))
    await client.close(_sendable(server.close_code), server.close_reason)
