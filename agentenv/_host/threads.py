"""Ways between threads that a KeyboardInterrupt cannot leave locked."""

import asyncio
import contextvars
import functools
import selectors
import threading
import time
from collections.abc import Callable, Generator, Iterator
from typing import Generic, TypeVar, cast

_Result = TypeVar("_Result")

# A signal that lands on another thread does not end a wait.
_SIGNAL_CHECK_SECONDS = 0.2
_POLL_INTERVAL_SECONDS = 0.001

_loop_threads = threading.local()


class Future(Generic[_Result]):
    """A result that another thread will give.

    Unlike that of `concurrent.futures`, it has no lock that Python code must release.
    `on_done` runs on the thread that gives the result: set it first, and then look at `done`.
    """

    def __init__(self) -> None:
        self.done = False
        self.error: BaseException | None = None
        self.on_done: Callable[[], object] | None = None
        self._value: _Result | None = None
        self._pending = threading.Lock()
        self._pending.acquire()

    def finish(self, value: _Result | None = None, error: BaseException | None = None) -> None:
        """Only the first call counts."""
        if not self.done:
            self._value, self.error, self.done = value, error, True
            self._pending.release()
            if on_done := self.on_done:
                on_done()

    def capture(self, function: Callable[..., _Result], *arguments: object) -> None:
        """Make a call, and finish with what it returns or raises."""
        try:
            self.finish(function(*arguments))
        except BaseException as error:
            self.finish(error=error)

    def wait(self, timeout: float | None = None) -> bool:
        """Whether it is done."""
        if timeout is not None and not self.done:
            self._pending.acquire(timeout=timeout)
        while timeout is None and not self.done:
            self._pending.acquire(timeout=_SIGNAL_CHECK_SECONDS)
        return self.done

    def result(self) -> _Result:
        self.wait()
        if self.error:
            raise self.error
        return cast(_Result, self._value)


def start_daemon(name: str, function: Callable[[], object]) -> bool:
    """Whether it started: Python starts no thread while it exits."""
    try:
        threading.Thread(target=function, name=name, daemon=True).start()
    except RuntimeError:
        return False
    return True


def in_daemon_thread(function: Callable[..., _Result], *arguments: object) -> Future[_Result]:
    """With the caller's context variables. Unlike an executor's thread, it never delays an exit."""
    future: Future[_Result] = Future()
    run = functools.partial(contextvars.copy_context().run, future.capture, function, *arguments)
    if not start_daemon("agentenv-call", run):
        run()
    return future


def read_ahead(chunks: Iterator[bytes]) -> Generator[bytes, None, None]:
    """The same chunks. Another thread makes the next while the caller uses one."""
    coming = in_daemon_thread(next, chunks, None)
    try:
        while (chunk := coming.result()) is not None:
            coming = in_daemon_thread(next, chunks, None)
            yield chunk
    finally:
        coming.wait()


def map_in_threads(function: Callable[[int], _Result], count: int, at_once: int) -> list[_Result]:
    """Of each number below `count`. It returns, or raises, only when no call is running."""
    calls: list[Future[_Result]] = []
    try:
        for number in range(count):
            if number >= at_once:
                calls[number - at_once].result()
            calls.append(in_daemon_thread(function, number))
        return [call.result() for call in calls]
    finally:
        for call in calls:
            call.wait()


class LoopThread:
    """An asyncio event loop on a daemon thread of its own."""

    def __init__(self, name: str) -> None:
        self.loop = _SelectorLoop(_Selector())
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        try:
            self._thread.start()
        except RuntimeError:
            self.loop.close()
            raise

    def _run(self) -> None:
        _loop_threads.is_one = True
        with asyncio.Runner(loop_factory=lambda: self.loop) as runner:
            runner.get_loop().run_forever()

    def stop(self, timeout: float | None = None) -> None:
        """Cancel its tasks, and wait that long for them to end."""
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join(timeout)


def on_loop_thread() -> bool:
    return hasattr(_loop_threads, "is_one")


class _Selector(selectors.EpollSelector):
    """Each poll gives up the GIL, which a busy trainer then keeps for milliseconds. So while the
    loop has callbacks to run, it polls only now and then."""

    _next_poll = 0.0

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout == 0 and time.monotonic() < self._next_poll:
            return []
        ready = super().select(timeout)
        self._next_poll = time.monotonic() + _POLL_INTERVAL_SECONDS
        return ready


class _SelectorLoop(asyncio.SelectorEventLoop):
    def __del__(self, *_: object) -> None:
        """Its thread closes it. One that failed to open, for lack of descriptors, cannot be."""

    async def shutdown_default_executor(self, timeout: float | None = None) -> None:
        """`close` lets the executor go, without waiting for a stuck DNS look-up."""
