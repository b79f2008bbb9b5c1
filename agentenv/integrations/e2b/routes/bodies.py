"""Reads requests' bodies within their limits, and streams answers for as long as a client stays."""

import asyncio
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager
from typing import TypeVar

import pydantic
from pydantic.alias_generators import to_camel
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from agentenv.aio.waiting import first_of
from agentenv.integrations.e2b.errors import ApiError

MAX_JSON_BYTES = 8 << 20
MAX_UPLOAD_BYTES = 4 << 30

_Model = TypeVar("_Model", bound=pydantic.BaseModel)


class Body(pydantic.BaseModel, alias_generator=to_camel):
    """JSON with camelCase names. Unknown ones are passed over, as newer clients may send them."""


def too_large(limit: int) -> ApiError:
    return ApiError(413, f"The body is larger than the limit of {limit >> 20} MiB")


async def chunks_of(request: Request, limit: int) -> AsyncGenerator[bytes]:
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large(limit)
    size = 0
    async for chunk in request.stream():
        if (size := size + len(chunk)) > limit:
            raise too_large(limit)
        yield chunk


@contextmanager
def _validating() -> Iterator[None]:
    try:
        yield
    except pydantic.ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        place = ".".join(map(str, first["loc"])) or "The request"
        raise ApiError(400, f"{place:.200}: {first['msg']}") from None


def parse(model: type[_Model], text: bytes) -> _Model:
    with _validating():
        return model.model_validate_json(text or b"{}")


async def body_of(request: Request, model: type[_Model]) -> _Model:
    return parse(model, b"".join([chunk async for chunk in chunks_of(request, MAX_JSON_BYTES)]))


def query_of(request: Request, model: type[_Model]) -> _Model:
    with _validating():
        return model.model_validate(dict(request.query_params))


async def until_disconnected(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        continue


class Streamed(Response):
    """It begins with its first chunk, so an error before that can still have its own status.

    With a `keepalive`, it sends those bytes every so many seconds.
    """

    def __init__(
        self,
        chunks: AsyncGenerator[bytes],
        media_type: str,
        keepalive: tuple[bytes, float] | None = None,
    ) -> None:
        self._chunks, self._keepalive, self._has_begun = chunks, keepalive, False
        self.media_type, self.status_code = media_type, 200
        self.init_headers({"X-Content-Type-Options": "nosniff"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        keepalives = [self._keep_alive(send, *self._keepalive)] if self._keepalive else []
        await first_of(self._send_all(send), until_disconnected(receive), *keepalives)

    async def _send(self, send: Send, chunk: bytes, *, has_more: bool = True) -> None:
        if not self._has_begun:
            self._has_begun = True
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        await send({"type": "http.response.body", "body": chunk, "more_body": has_more})

    async def _send_all(self, send: Send) -> None:
        async with aclosing(self._chunks):
            async for chunk in self._chunks:
                await self._send(send, chunk)
        await self._send(send, b"", has_more=False)

    async def _keep_alive(self, send: Send, chunk: bytes, seconds: float) -> None:
        while True:
            await asyncio.sleep(seconds)
            if self._has_begun:
                await self._send(send, chunk)
