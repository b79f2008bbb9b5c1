"""The ways in which a coroutine waits for the core."""

import abc
import asyncio
import functools
import os
import select
from collections.abc import Callable, Coroutine, Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Self, TypeVar

from agentenv._host.threads import Future
from agentenv._host.workers import outlast_cancellation
from agentenv.machines.guest.waiting import on_event_loop

_Result = TypeVar("_Result")

# A guest's silence is counted in these intervals, so that a blocked loop never blames the guest.
POLL_SECONDS = 1.0


@functools.cache
def _threads(pid: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(32, "agentenv-aio")


async def off_loop(job: Callable[..., _Result], *arguments: Any, **options: Any) -> _Result:
    """A thread cannot be stopped, so a cancellation takes effect when the job has ended."""
    future, call = Future[_Result](), functools.partial(job, *arguments, **options)
    done = asyncio.get_running_loop().run_in_executor(_threads(os.getpid()), future.capture, call)
    await outlast_cancellation(done, lambda: True)
    return future.result()


async def until_done(future: Future[Any]) -> None:
    loop, done = asyncio.get_running_loop(), asyncio.Event()

    def tell() -> None:
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(done.set)

    future.on_done = tell
    if not future.done:
        await done.wait()


async def first_of(*jobs: Coroutine[Any, Any, _Result]) -> _Result:
    """The outcome of the one that ends first. It returns once the others have been cancelled."""
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    return next(task for task in tasks if task in done).result()


async def until_ready(fd: int, *, to_write: bool = False) -> bool:
    """Whether the descriptor got ready within one poll interval."""
    fd = os.dup(fd)  # Its owner may close the original meanwhile, and the number be used again.
    try:
        return await on_event_loop(fd, select.POLLOUT if to_write else select.POLLIN, POLL_SECONDS)
    finally:
        os.close(fd)


class Opening(abc.ABC):
    """Opened by `await`, or by `async with`, which closes it too."""

    _is_open = False

    @abc.abstractmethod
    async def _open(self) -> None: ...

    @abc.abstractmethod
    async def close(self) -> None: ...

    async def __aenter__(self) -> Self:
        if not self._is_open:
            self._is_open = True
            try:
                await self._open()
            except BaseException:
                await self.close()
                raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()
