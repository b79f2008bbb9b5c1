"""The Connect protocol, as far as E2B's clients use it: JSON, uncompressed."""

import json
import struct
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from typing import Any, TypeVar

from starlette.requests import Request

from agentenv._host.config import MAX_SECONDS
from agentenv.integrations.e2b.errors import ApiError
from agentenv.integrations.e2b.routes.bodies import (
    MAX_JSON_BYTES,
    MAX_UPLOAD_BYTES,
    Body,
    Streamed,
    chunks_of,
    parse,
    too_large,
)

STREAM_TYPE = "application/connect+json"

_Message = TypeVar("_Message", bound=Body)

_HEADER = struct.Struct(">BI")
_END_OF_STREAM = 2
_KEEPALIVE_SECONDS = 90
_CODES = {
    400: "invalid_argument",
    401: "unauthenticated",
    403: "permission_denied",
    404: "not_found",
    409: "already_exists",
    413: "invalid_argument",  # Clients take resource_exhausted for a limit on their rate.
    429: "resource_exhausted",
    501: "unimplemented",
    502: "unavailable",
    503: "unavailable",
    504: "deadline_exceeded",
}


def error_json(error: ApiError) -> dict[str, str]:
    return {"code": _CODES.get(error.status, "internal"), "message": str(error)}


def frame(message: object, flags: int = 0) -> bytes:
    text = json.dumps(message, separators=(",", ":")).encode()
    return _HEADER.pack(flags, len(text)) + text


def last_frame(error: ApiError | None = None) -> bytes:
    return frame({"error": error_json(error)} if error else {}, _END_OF_STREAM)


def take_frames(buffer: bytearray) -> Iterator[bytes]:
    """The messages that have arrived whole."""
    while len(buffer) >= _HEADER.size:
        flags, length = _HEADER.unpack_from(buffer)
        if flags:
            raise ApiError(400, "A request's messages must be plain JSON, uncompressed")
        if length > MAX_JSON_BYTES:
            raise too_large(MAX_JSON_BYTES)
        if len(buffer) < (end := _HEADER.size + length):
            return
        message = bytes(buffer[_HEADER.size : end])
        del buffer[:end]
        yield message


async def messages_of(
    request: Request, model: type[_Message], limit: int = MAX_UPLOAD_BYTES
) -> AsyncGenerator[_Message]:
    buffer = bytearray()
    async for chunk in chunks_of(request, limit):
        buffer += chunk
        for message in take_frames(buffer):
            yield parse(model, message)
    if buffer:
        raise ApiError(400, "The request ends within a message")


async def message_of(request: Request, model: type[_Message]) -> _Message:
    """For a call that streams only its answer."""
    messages = [message async for message in messages_of(request, model, MAX_JSON_BYTES)]
    if len(messages) != 1:
        raise ApiError(400, "The request must have one message")
    return messages[0]


def _number(request: Request, header: str) -> int:
    value = request.headers.get(header, "0")
    if not (value.isascii() and value.isdigit() and len(value) <= 16):
        raise ApiError(400, f"{header} must be a whole number")
    return int(value)


def timeout_of(request: Request) -> float | None:
    return min(_number(request, "Connect-Timeout-Ms") / 1000, MAX_SECONDS) or None


def streamed(request: Request, messages: AsyncGenerator[Any], keepalive: object = None) -> Streamed:
    async def frames() -> AsyncGenerator[bytes]:
        async with aclosing(messages):
            async for message in messages:
                yield frame(message)
        yield last_frame()

    seconds = _number(request, "Keepalive-Ping-Interval") or _KEEPALIVE_SECONDS
    return Streamed(frames(), STREAM_TYPE, (frame(keepalive), seconds) if keepalive else None)
