"""Worker threads for the scheduler's blocking calls, and how a cancellation reaches such a call."""

import asyncio
import contextvars
import queue
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

from agentenv._host.threads import Future, start_daemon
from agentenv.errors import UsageError

_Result = TypeVar("_Result")

# A blocking call that takes longer may be stuck, so it stops counting against the limit on threads.
_SLOW_CALL_SECONDS = 0.1
_SLICE_SECONDS = 0.1

_call: contextvars.ContextVar["_Call[Any] | None"] = contextvars.ContextVar("call", default=None)


class _Call(Generic[_Result]):
    """A blocking call on a worker thread."""

    def __init__(self, function: Callable[[], _Result], may_abandon: bool) -> None:
        self.function, self.may_abandon = function, may_abandon
        self.result: Future[_Result] = Future()
        self.is_cancelled = False
        self.interrupters: list[Callable[[], None]] = []

    def run(self) -> None:
        _call.set(self)
        self.result.capture(self.function)

    def cancel(self) -> bool:
        self.is_cancelled = True
        for interrupt in (interrupters := self.interrupters.copy()):
            interrupt()
        return bool(interrupters) or not self.may_abandon


class Workers:
    """Daemon threads for blocking calls, made as they are needed, so that none waits for a stuck
    call and exit waits for none. Only the scheduler's thread uses this."""

    def __init__(self, post: Callable[..., bool], width: int) -> None:
        self._post = post
        self._calls: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._count = self._idle = 0
        self._turns = {is_urgent: asyncio.Semaphore(width) for is_urgent in (True, False)}

    async def take_turn(self, is_urgent: bool) -> Callable[[], None]:
        """Returns what ends the turn, unless its time runs out first."""
        turns = self._turns[is_urgent]
        await turns.acquire()

        def end() -> None:
            if not timer.cancelled():
                timer.cancel()
                turns.release()

        timer = asyncio.get_running_loop().call_later(_SLOW_CALL_SECONDS, end)
        return end

    async def run(self, function: Callable[[], _Result], may_abandon: bool) -> _Result:
        call = _Call(function, may_abandon)
        context, done = contextvars.copy_context(), asyncio.get_running_loop().create_future()

        def work() -> None:
            context.run(call.run)
            self._post(finish)

        def finish() -> None:
            self._idle += 1
            done.set_result(None)

        if self._idle:
            self._idle -= 1
        elif start_daemon("agentenv-worker", self._serve):
            self._count += 1
        else:
            context.run(call.run)
            return call.result.result()
        self._calls.put(work)
        await outlast_cancellation(done, call.cancel)
        return call.result.result()

    def _serve(self) -> None:
        while work := self._calls.get():
            work()
            del work

    def close(self) -> None:
        for _ in range(self._count):
            self._calls.put(None)


async def outlast_cancellation(done: asyncio.Future[Any], on_cancel: Callable[[], bool]) -> None:
    """Wait for work that still uses its resources. `on_cancel` says whether to go on waiting."""
    cancellation = None
    while not done.done():
        try:
            await asyncio.shield(done)
        except asyncio.CancelledError as error:
            if not on_cancel():
                raise
            cancellation = error
    if cancellation:
        raise cancellation


def is_awaited() -> bool:
    """Whether this code runs within `in_thread`, for a job that cannot end before it does."""
    return bool((call := _call.get()) and not call.may_abandon)


def is_cancelled() -> bool:
    """Whether this code runs within `in_thread`, for a job that no longer wants it."""
    return bool((call := _call.get()) and call.is_cancelled)


def stop_if_cancelled() -> None:
    if is_cancelled():
        raise UsageError("The env that wanted this is closed")


def slices(seconds: float = float("inf")) -> Iterator[float]:
    """Time-outs for a wait that is repeated until `seconds` have passed, or a cancellation."""
    deadline = time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > 0:
        stop_if_cancelled()
        yield min(left, _SLICE_SECONDS)


def pause(seconds: float) -> None:
    for each in slices(seconds):
        time.sleep(each)


@contextmanager
def interrupted_by(interrupt: Callable[[], None]) -> Iterator[None]:
    """Within `in_thread`: a cancellation calls this to end the block soon, and waits for that."""
    interrupters = call.interrupters if (call := _call.get()) else []
    interrupters.append(interrupt)
    try:
        yield
    finally:
        interrupters.remove(interrupt)
