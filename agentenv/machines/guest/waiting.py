"""The two ways to wait for a socket. Calls on streams are written once, as coroutines that are
given one of them."""

import asyncio
import select
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar, cast

_Result = TypeVar("_Result")

_CLOCK_STEP = 0.001  # uvloop's timers can be this early.

# It takes a descriptor, a poll event and seconds, and tells whether the event came in that time.
Wait = Callable[[int, int, float], Awaitable[bool]]


async def in_this_thread(fd: int, event: int, seconds: float) -> bool:
    """It never suspends, so a coroutine that waits only by this suits `run_blocking`."""
    poller = select.poll()
    poller.register(fd, event)
    return bool(poller.poll(seconds * 1000))


async def on_event_loop(fd: int, event: int, seconds: float) -> bool:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    is_writing = event == select.POLLOUT
    deadline, timer = loop.time() + seconds, loop.call_later(seconds, ready.set)
    (loop.add_writer if is_writing else loop.add_reader)(fd, ready.set)
    try:
        await ready.wait()
    finally:
        timer.cancel()
        (loop.remove_writer if is_writing else loop.remove_reader)(fd)
    return loop.time() < deadline - _CLOCK_STEP or await in_this_thread(fd, event, 0)


def run_blocking(coroutine: Coroutine[Any, Any, _Result]) -> _Result:
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return cast(_Result, stop.value)
    raise AssertionError("It waited for an event loop")
