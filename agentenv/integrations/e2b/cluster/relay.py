"""Carries one request's ASGI messages between the server and a node, in batches.

A small request and its answer take one call. Each direction has one call in flight and a bounded
buffer at both ends, so the slower side sets the pace, as it does on one host.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any

from starlette.types import Message, Receive, Scope, Send

from agentenv.aio.waiting import first_of
from agentenv.integrations.e2b.background import Background

Batch = list[Message]

_BUFFER_BYTES = 2 << 20
_MESSAGE_BYTES = 1024  # that each counts for, besides its content
_BODY_SECONDS = 0.002  # for which a request waits for its body, to take that along
_ANSWER_SECONDS = 0.01  # for which its first call waits for the answer
_DISCONNECTS = ("http.disconnect", "websocket.disconnect")
_SCOPE_KEYS = ("type", "method", "path", "raw_path", "query_string", "headers", "subprotocols")


def _is_last(message: Message) -> bool:
    return message["type"] == "http.response.body" and not message.get("more_body")


class _Buffer:
    """Messages on their way. One task at a time takes them."""

    def __init__(self) -> None:
        self._messages: Batch = []
        self._size = 0
        self.is_ready, self._has_room = asyncio.Event(), asyncio.Event()

    async def put(self, message: Message) -> None:
        while self._size >= _BUFFER_BYTES:
            self._has_room.clear()
            await self._has_room.wait()
        content = message.get("body") or message.get("bytes") or message.get("text") or b""
        self._size += _MESSAGE_BYTES + len(content)
        self._messages.append(message)
        self.is_ready.set()

    async def take(self, timeout: float | None = None) -> Batch:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self.is_ready.wait()
        messages, self._messages, self._size = self._messages, [], 0
        self.is_ready.clear()
        self._has_room.set()
        return messages


class Exchange:
    """The node's end. It runs the application that answers the request."""

    def __init__(
        self,
        answer: Callable[[Receive, Send], Coroutine[Any, Any, None]],
        first: Batch,
        background: Background,
    ) -> None:
        self._inbox, self._outbox, self._unread = _Buffer(), _Buffer(), first
        self._task = background.start(answer(self._receive, self._outbox.put))
        self._task.add_done_callback(self._note_end)
        self.is_over = False  # once its last message or its end has been pulled

    def _note_end(self, task: asyncio.Task[None]) -> None:
        self._outbox.is_ready.set()
        if not task.cancelled():
            task.exception()  # Otherwise asyncio logs one that the server no longer pulls.

    async def _receive(self) -> Message:
        self._unread = self._unread or await self._inbox.take()
        is_final = self._unread[0]["type"] in _DISCONNECTS  # Every later call gets it too.
        return self._unread[0] if is_final else self._unread.pop(0)

    async def push(self, batch: Batch) -> None:
        async def put_all() -> None:
            for message in batch:
                await self._inbox.put(message)

        async def until_done() -> None:
            await asyncio.wait([self._task])

        await first_of(put_all(), until_done())

    async def pull(self, *, is_first: bool = False) -> Batch | None:
        """None if the application has returned. Raises what it raised."""
        timeout = 0 if self._task.done() else _ANSWER_SECONDS if is_first else None
        if batch := await self._outbox.take(timeout):
            self.is_over = _is_last(batch[-1])
        elif self._task.done():
            self.is_over = True
            return None if self._task.cancelled() else self._task.result()
        return batch

    def cancel(self) -> None:
        self._task.cancel()


async def relay(
    begin: Callable[[Scope, Batch], Awaitable[Batch | None]],
    push: Callable[[Batch], Awaitable[None]],
    pull: Callable[[], Awaitable[Batch | None]],
    end: Callable[[], object],
    scope: Scope,
    receive: Receive,
    send: Send,
) -> None:
    """The server's end. The first four are calls to the node's `Exchange`."""
    inbox = _Buffer()

    async def read() -> None:
        while (message := await receive())["type"] not in _DISCONNECTS:
            await inbox.put(message)
        await inbox.put(message)

    async def inward() -> None:
        while True:
            await push(await inbox.take())

    async def pass_on(batch: Batch | None) -> bool:
        """Returns whether more is to come."""
        for message in batch or ():
            if not reading.done():
                with suppress(OSError):  # The client has gone, as the node is about to hear.
                    await send(message)
        return batch is not None and not (batch and _is_last(batch[-1]))

    async def outward() -> None:
        while await pass_on(await pull()):
            continue

    def end_if_begun(call: asyncio.Future[Batch | None]) -> None:
        if not (call.cancelled() or call.exception()):
            end()

    reading, beginning = asyncio.create_task(read()), None
    try:
        plain = {key: scope[key] for key in _SCOPE_KEYS if key in scope}
        beginning = asyncio.ensure_future(begin(plain, await inbox.take(_BODY_SECONDS)))
        if await pass_on(await asyncio.shield(beginning)):
            await first_of(outward(), inward())
    except BaseException:
        if beginning:  # Ray runs calls in any order, so `end` could overtake it.
            beginning.add_done_callback(end_if_begun)
        raise
    finally:
        reading.cancel()
