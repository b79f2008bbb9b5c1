"""Runs slow work as jobs: coroutines on one background thread, which the whole process shares.

A job waits for guests through the C core, and for blocking host work through `in_thread`. Other
threads only post to the scheduler, so an interrupt on one of them leaves no job half done.
"""

import _thread
import asyncio
import atexit
import contextvars
import functools
import os
import threading
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import ExitStack
from typing import Any, Protocol, TypeVar, cast

from agentenv._core.jobs import GuestJob, Priority, Runner
from agentenv._host.threads import Future, LoopThread, on_loop_thread
from agentenv._host.workers import Workers, is_awaited, outlast_cancellation
from agentenv.errors import UsageError

_Result = TypeVar("_Result")


PRIORITY = contextvars.ContextVar("priority", default=Priority(is_urgent=True))  # noqa: B039
_scheduler: contextvars.ContextVar["Scheduler"] = contextvars.ContextVar("scheduler")


class _Service(Protocol):
    async def close(self) -> None: ...


_Kind = TypeVar("_Kind", bound=_Service)


class Scheduler:
    """The event loop, the C core's threads and the worker threads. They last while it has users."""

    def __init__(self) -> None:
        width = min(4 * len(os.sched_getaffinity(0)), 64)  # They mostly sleep in the kernel.
        with ExitStack() as undo:
            self.runner = Runner(width)
            undo.callback(self.runner.close)
            self._thread = LoopThread("agentenv-scheduler")
            undo.pop_all()
        self.post = self.runner.post
        self.workers = Workers(self.post, width)
        self._services: dict[type, _Service] = {}
        context = contextvars.Context()
        context.run(_scheduler.set, self)
        loop = self._thread.loop
        for fd in self.runner.descriptors:
            loop.call_soon_threadsafe(loop.add_reader, fd, self._dispatch, context=context)

    def _dispatch(self) -> None:
        for callback, arguments in self.runner.take():
            try:
                callback(*arguments)
            except Exception as error:
                self._thread.loop.call_exception_handler({"exception": error})

    def service(self, kind: type[_Kind]) -> _Kind:
        """The process's one instance of a class, for jobs. It closes with the scheduler."""
        if kind not in self._services:
            self._services[kind] = kind()
        return cast(_Kind, self._services[kind])

    async def _close(self) -> None:
        while self._services:
            await self._services.popitem()[1].close()
        for fd in self.runner.descriptors:
            self._thread.loop.remove_reader(fd)
        self.runner.close()
        self.workers.close()
        self._dispatch()  # Their groups are closed, so these jobs fail at once.

    def stop(self) -> None:
        stopped: Future[None] = Future()
        self.post(lambda: _report(asyncio.ensure_future(self._close()), stopped))
        stopped.result()
        self._thread.stop()


def _report(task: asyncio.Future[_Result], future: Future[_Result]) -> None:
    def finish(_: object) -> None:
        if task.cancelled():
            future.finish(error=UsageError("The machine was released, or its env closed"))
        else:
            future.finish(None if task.exception() else task.result(), task.exception())

    task.add_done_callback(finish)


class _Users:
    """Starts the scheduler for its first user, and stops it after its last."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # A user's `__del__` may close an env at any moment.
        self._users: set[object] = set()
        self._scheduler: Scheduler | None = None

    def add(self, user: object) -> Scheduler:
        with self._lock:
            self._users.add(user)
            try:
                self._scheduler = self._scheduler or Scheduler()
            except BaseException:
                self._users.remove(user)
                raise
            return self._scheduler

    def remove(self, user: object) -> None:
        with self._lock:
            self._users.discard(user)
            if self._scheduler and not self._users:
                scheduler, self._scheduler = self._scheduler, None
                scheduler.stop()


def _start_afresh() -> None:
    """A forked child must neither use its parent's scheduler nor let it be collected."""
    global _users
    _inherited.append(_users)
    _users = _Users()


_users = _Users()
_inherited: list[_Users] = []
_closing: set[Callable[[], None]] = set()
os.register_at_fork(after_in_child=_start_afresh)


def scheduler() -> Scheduler:
    """The one that runs this job."""
    return _scheduler.get()


class JobGroup:
    """Jobs that are cancelled together. The scheduler runs until every group is closed."""

    def __init__(self) -> None:
        self.scheduler, self._pid = _users.add(self), os.getpid()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._is_cancelled = False

    def submit(self, job: Callable[..., Awaitable[_Result]], *arguments: Any) -> Future[_Result]:
        """Start a job, from any thread."""
        future: Future[_Result] = Future()
        if not self.scheduler.post(self.spawn, functools.partial(job, *arguments), future):
            future.finish(error=UsageError("The env is closed"))
        return future

    def spawn(
        self, job: Callable[[], Awaitable[_Result]], future: Future[_Result] | None = None
    ) -> asyncio.Task[_Result]:
        """Start a job, from the scheduler's thread."""

        async def run() -> _Result:
            if self._is_cancelled:
                raise asyncio.CancelledError
            try:
                return await job()
            except (KeyboardInterrupt, SystemExit) as error:  # Either would end the event loop.
                raise RuntimeError(f"{error!r} was raised in the background") from error

        task = asyncio.ensure_future(run())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        _report(task, future or Future())
        return task

    async def cancel(self) -> None:
        """Returns once all have ended. Later jobs fail."""
        self._is_cancelled = True
        for task in self._tasks:
            task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks)

    def close(self, clean_up: Callable[[], Coroutine[Any, Any, None]] | None = None) -> None:
        """Cancel its jobs, or have `clean_up` do so, and wait. Any thread may call this, and
        again. In a forked child it does nothing."""
        if self._pid != os.getpid():
            return
        if jobs_wait_for_this_thread():
            close_unattended(lambda: self.close(clean_up))
            return
        done, job = Future[None](), clean_up or self.cancel
        if self.scheduler.post(lambda: _report(asyncio.ensure_future(job()), done)):
            done.wait()
        _users.remove(self)


def jobs_wait_for_this_thread() -> bool:
    """Then it must not wait for them. The collector can run a user's `close` on any thread."""
    return on_loop_thread() or is_awaited()


def close_unattended(close: Callable[[], None]) -> None:
    """For a finalizer, which may run on the scheduler's thread, or under one of our locks."""

    def run() -> None:
        close()
        _closing.discard(close)

    _closing.add(close)
    if threading.main_thread().is_alive():
        _thread.start_new_thread(run, ())
    elif threading.current_thread() is threading.main_thread():
        run()


@atexit.register
def _finish_closing() -> None:
    """The interpreter does not wait for a bare thread."""
    for close in _closing.copy():
        close()


async def run_guest_job(job: GuestJob) -> None:
    """Wait, without a thread, while the C core runs it."""
    runner, done = scheduler().runner, asyncio.get_running_loop().create_future()

    def cancel() -> bool:
        runner.cancel(job)
        return True

    runner.submit(job, functools.partial(done.set_result, None))
    await outlast_cancellation(done, cancel)


async def in_thread(
    function: Callable[..., _Result],
    *arguments: Any,
    may_abandon: bool = False,
    is_slow: bool = False,
) -> _Result:
    """Make a blocking call. A cancellation waits for its end, unless it `may_abandon` the call.

    Calls take turns, the urgent apart from the rest, but one that `is_slow` starts at once.
    """
    workers = scheduler().workers
    end_turn = None if is_slow else await workers.take_turn(PRIORITY.get().is_urgent)
    try:
        return await workers.run(functools.partial(function, *arguments), may_abandon)
    finally:
        if end_turn:
            end_turn()
