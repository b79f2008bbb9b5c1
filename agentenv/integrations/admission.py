"""Decides which requests reach `agentenv serve`. Whoever gets in can run code in its machines."""

import secrets
import urllib.parse
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any

from agentenv._host.network_rules import parse_address

MAX_MESSAGE_BYTES = 4 << 20

App = Callable[[Any, Any, Any], Awaitable[None]]


def is_loopback(host: str) -> bool:
    address = parse_address(host)
    return host == "localhost" or bool(address and address.is_loopback)


def _names_loopback(url: bytes) -> bool:
    with suppress(ValueError):
        return is_loopback(urllib.parse.urlsplit(url.decode()).hostname or "")
    return False


def refusal(headers: Mapping[bytes, bytes], token: str) -> tuple[int, str] | None:
    if token:
        scheme, _, shown = headers.get(b"authorization", b"").partition(b" ")
        if scheme.lower() != b"bearer" or not secrets.compare_digest(shown, token.encode()):
            return 401, "Send the server's token as `Authorization: Bearer TOKEN`"
    else:  # A web page can reach loopback too, but its browser then says where it is from.
        origin = headers.get(b"origin", b"//localhost")
        if not (_names_loopback(b"//" + headers.get(b"host", b"")) and _names_loopback(origin)):
            return 403, "With no token, only programs on this host are served"
    length = headers.get(b"content-length", b"0")
    if b"transfer-encoding" in headers or not length.isdigit() or int(length) > MAX_MESSAGE_BYTES:
        return 413, f"A body must state its length, of at most {MAX_MESSAGE_BYTES >> 20} MiB"
    return None


def guarded(app: App, token: str) -> App:
    async def guard(scope: Any, receive: Any, send: Any) -> None:
        refused = None if scope["type"] == "lifespan" else refusal(dict(scope["headers"]), token)
        if not refused and scope.get("path", "").startswith("/mcp"):
            refused = 404, "MCP is not served, since its sessions would outlive their clients"
        if not refused:
            await app(scope, receive, send)
            return
        kind = ("websocket." if scope["type"] == "websocket" else "") + "http.response"
        headers = [(b"content-type", b"text/plain")]
        await send({"type": f"{kind}.start", "status": refused[0], "headers": headers})
        await send({"type": f"{kind}.body", "body": f"{refused[1]}\n".encode()})

    return guard
