"""Calls reward callables: on the trainer's thread, on worker threads, or on an event loop."""

import asyncio
import functools
import inspect
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from typing import Any

from agentenv._scheduler import in_thread, scheduler
from agentenv._threads import LoopThread
from agentenv.tasks.grading import Grade, failed_reward, grade_reward
from agentenv.tasks.outcome import Outcome
from agentenv.tasks.task import Task

_Begun = Grade | Awaitable[Any]

_STOP_SECONDS = 5


class _RewardLoop:
    """A service of the scheduler. Users' coroutines may block, so they have a loop of their own."""

    def __init__(self) -> None:
        self.thread = LoopThread("agentenv-rewards")

    async def close(self) -> None:
        await in_thread(self.thread.stop, _STOP_SECONDS)


def _call(task: Task, outcome: Outcome, fault: type[BaseException]) -> _Begun:
    assert task.reward
    try:
        returned = task.reward(outcome)
    except fault:
        return failed_reward()
    return returned if inspect.isawaitable(returned) else grade_reward(task, returned)


async def _finish(task: Task, begin: Callable[[], _Begun]) -> Grade:
    if isinstance(begun := begin(), Grade):
        return begun
    try:
        return grade_reward(task, await begun)
    except (Exception, SystemExit):
        return failed_reward()


def _is_async(function: object) -> bool:
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))


class RewardRunner:
    """With `workers`, at most that many callables run at once, whatever their kind."""

    def __init__(self, workers: int | None) -> None:
        self._workers = asyncio.Semaphore(workers) if workers else None

    async def run(
        self,
        task: Task,
        outcome: Outcome,
        ask_trainer: Callable[[Callable[[], object]], None],
        caller_loop: asyncio.AbstractEventLoop | None,
    ) -> Grade:
        """A caller that is a coroutine lends its loop, to which its model clients may be bound."""
        begin: Callable[[], _Begun] = functools.partial(_call, task, outcome, Exception)
        if not _is_async(task.reward):
            if self._workers or caller_loop:
                begun = await self._in_thread(
                    functools.partial(_call, task, outcome, BaseException)
                )
            else:
                begun = await _on_trainer_thread(begin, ask_trainer)
            if isinstance(begun, Grade):
                return begun
            begin = lambda: begun  # noqa: E731 (as from `lambda o: judge(o, model)`)
        loop = caller_loop or scheduler().service(_RewardLoop).thread.loop
        async with self._workers or nullcontext():
            return await asyncio.wrap_future(
                asyncio.run_coroutine_threadsafe(_finish(task, begin), loop)
            )

    async def _in_thread(self, call: Callable[[], _Begun]) -> _Begun:
        """A reset abandons the call, but it counts as a worker until it ends."""
        post, workers = scheduler().post, self._workers

        def work() -> _Begun:
            try:
                return call()
            finally:
                if workers:
                    post(workers.release)

        if workers:
            await workers.acquire()
        return await in_thread(work, may_abandon=True, is_slow=True)


async def _on_trainer_thread(
    call: Callable[[], _Begun], ask_trainer: Callable[[Callable[[], object]], None]
) -> _Begun:
    """A KeyboardInterrupt in it goes to the trainer, whose next wait calls it again."""
    post, results = scheduler().post, asyncio.Queue[_Begun]()
    ask_trainer(lambda: post(results.put_nowait, call()))
    return await results.get()
