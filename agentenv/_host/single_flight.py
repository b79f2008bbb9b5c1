"""Does a job once, for all who want its result at the same time."""

import asyncio
import functools
import time
from collections.abc import Awaitable, Callable, Hashable
from typing import Generic, TypeVar

from agentenv._core.jobs import Priority
from agentenv._host.lru import LruCache
from agentenv._host.scheduler import PRIORITY, JobGroup, scheduler
from agentenv.errors import ImageError, TaskError

_Result = TypeVar("_Result")

_FAILURE_SECONDS, _KEPT_FAILURES = 10, 1024


class SingleFlight(Generic[_Result]):
    """Runs one job for each key at a time, however many want its result.

    If it `keeps_failures`, a bad task or image fails again at once for a while, so that each env
    need not repeat the job.
    """

    def __init__(self, *, keeps_failures: bool = True) -> None:
        self._running: dict[Hashable, tuple[asyncio.Task[_Result], Priority]] = {}
        self._failures: LruCache[Hashable, tuple[type[Exception], str, float]]
        self._failures = LruCache(_KEPT_FAILURES if keeps_failures else 0)

    async def run(
        self, key: Hashable, job: Callable[[], Awaitable[_Result]], group: JobGroup
    ) -> _Result:
        """The job outlives this caller, but not `group`. Another caller then starts it anew."""
        while True:
            if (failure := self._failures.get(key)) and time.monotonic() < failure[2]:
                raise failure[0](failure[1])
            if key not in self._running:
                self._running[key] = (task := group.spawn(job)), PRIORITY.get()
                task.add_done_callback(functools.partial(self._finish, key))
            task, priority = self._running[key]
            if PRIORITY.get().is_urgent:
                scheduler().runner.promote(priority)
            await asyncio.wait([task])
            if not task.cancelled():
                return task.result()

    def cancel(self, key: Hashable) -> None:
        if key in self._running:
            self._running[key][0].cancel()

    def _finish(self, key: Hashable, task: asyncio.Task[_Result]) -> None:
        del self._running[key]
        if not task.cancelled() and isinstance(error := task.exception(), TaskError | ImageError):
            self._failures.put(key, (type(error), str(error), time.monotonic() + _FAILURE_SECONDS))
