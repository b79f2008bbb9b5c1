"""Calls reward callables: on the trainer's thread, on worker threads, or on an event loop."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from typing import Any

from agentenv._host.scheduler import in_thread, scheduler
from agentenv._host.threads import LoopThread
from agentenv.tasks.grading.outcome import Outcome
from agentenv.tasks.grading.scores import Grade, failed_reward, grade_reward
from agentenv.tasks.task import Task

AskTrainer = Callable[[Callable[[], None]], None]  # It has the trainer's thread make a call.
_Begun = Grade | Awaitable[Any]

_THREADS_FOR_COROUTINES = 32  # for plain callables, where no trainer's thread may block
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


async def _finish(
    task: Task, outcome: Outcome, begun: _Begun | None, fault: type[BaseException]
) -> Grade:
    if isinstance(begun := begun or _call(task, outcome, fault), Grade):
        return begun
    try:
        return grade_reward(task, await begun)
    except asyncio.CancelledError:
        raise
    except fault:
        return failed_reward()


def _is_async(function: object) -> bool:
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))


class RewardRunner:
    """With `workers`, at most that many callables run at once, whatever their kind."""

    def __init__(self, workers: int | None) -> None:
        self._has_workers = bool(workers)
        self._turns = asyncio.Semaphore(workers or _THREADS_FOR_COROUTINES)

    async def run(
        self,
        task: Task,
        outcome: Outcome,
        ask_trainer: AskTrainer,
        caller_loop: asyncio.AbstractEventLoop | None,
    ) -> Grade:
        """A caller that is a coroutine lends its loop, to which its model clients may be bound.

        On the caller's own thread, a KeyboardInterrupt is the caller's. Elsewhere it is a fault.
        """
        if _is_async(task.reward):
            begun = None
        elif self._has_workers or caller_loop:
            begun = await self._in_thread(task, outcome)
        else:
            begun = await _on_trainer_thread(task, outcome, ask_trainer)
        if isinstance(begun, Grade):  # Otherwise it returned a coroutine, as a lambda may.
            return begun
        loop = caller_loop or scheduler().service(_RewardLoop).thread.loop
        async with self._turns if self._has_workers else nullcontext():
            finish = _finish(task, outcome, begun, Exception if caller_loop else BaseException)
            return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(finish, loop))

    async def _in_thread(self, task: Task, outcome: Outcome) -> _Begun:
        """A reset abandons the call, but it counts as a worker until it ends."""
        post = scheduler().post

        def work() -> _Begun:
            begun = _call(task, outcome, BaseException)
            post(self._turns.release)
            return begun

        await self._turns.acquire()
        return await in_thread(work, may_abandon=True, is_slow=True)


async def _on_trainer_thread(task: Task, outcome: Outcome, ask_trainer: AskTrainer) -> _Begun:
    post, results, is_wanted = scheduler().post, asyncio.Queue[_Begun](), True

    def call() -> None:
        if is_wanted:
            post(results.put_nowait, _call(task, outcome, Exception))

    ask_trainer(call)
    try:
        return await results.get()
    finally:
        is_wanted = False
