"""Carries requests that may each wait for long, without one of the actor's threads for each.

One Ray call takes a batch of them to the node, where they run as coroutines. It waits there for
any answers, or until the next call arrives.
"""

import asyncio
import functools
import threading
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from agentenv._host.scheduler import JobGroup
from agentenv._host.threads import LoopThread
from agentenv.errors import UsageError

# By the number of each. None cancels the request of that number.
Requests = list[tuple[int, Any]]
Answers = list[tuple[int, Any]]  # An exception is one too.

# One waits there for answers, and the next makes it return.
_MAX_CALLS = 2


class RelayClient:
    """The trainer's end, for the scheduler's thread."""

    def __init__(self, send: Callable[[int, Requests], Awaitable[Answers]]) -> None:
        self._send = send
        self._requests: Requests = []
        self._awaited: dict[int, asyncio.Future[Any]] = {}
        self._next_number = self._calls = 0

    async def ask(self, number: int, request: object, jobs: JobGroup) -> Any:
        self._awaited[number] = answer = asyncio.get_running_loop().create_future()
        self._requests.append((number, request))
        self._flush(jobs)
        return await answer

    async def cancel(self, number: int, jobs: JobGroup) -> None:
        if number in self._awaited:
            self._requests.append((number, None))
            self._flush(jobs)

    def _flush(self, jobs: JobGroup) -> None:
        if self._calls < (_MAX_CALLS if self._requests else bool(self._awaited)):
            requests, self._requests = self._requests, []
            jobs.spawn(functools.partial(self._call, self._next_number, requests, jobs))
            self._next_number += 1
            self._calls += 1

    async def _call(self, turn: int, requests: Requests, jobs: JobGroup) -> None:
        try:
            answers = await self._send(turn, requests)
        except Exception as error:
            answers, self._requests = [(number, error) for number in self._awaited], []
        for number, answer in answers:
            if (awaited := self._awaited.pop(number, None)) and not awaited.done():
                awaited.set_result(answer)
        self._calls -= 1
        self._flush(jobs)


class RelayServer:
    """The node's end. Ray runs calls on several threads, in any order."""

    def __init__(self, answer: Callable[[Any], Coroutine[Any, Any, object]]) -> None:
        self._answer = answer
        self._thread = LoopThread("agentenv-relay")
        self.close = self._thread.stop
        self._tasks: dict[int, asyncio.Task[object]] = {}
        self._news = threading.Condition()
        self._answers: Answers = []
        self._due = 0

    def serve(self, turn: int, requests: Requests) -> Answers:
        with self._news:
            self._news.wait_for(lambda: self._due == turn)
            self._due += 1
            self._thread.loop.call_soon_threadsafe(self._start, requests)
            self._news.notify_all()
            self._news.wait_for(lambda: self._answers or self._due > turn + 1)
            answers, self._answers = self._answers, []
            return answers

    def _start(self, requests: Requests) -> None:
        for number, request in requests:
            if request is not None:
                self._tasks[number] = asyncio.create_task(self._answer(request))
                self._tasks[number].add_done_callback(functools.partial(self._finish, number))
            elif number in self._tasks:
                self._tasks[number].cancel()

    def _finish(self, number: int, task: asyncio.Task[object]) -> None:
        del self._tasks[number]
        error = UsageError("The env is closed") if task.cancelled() else task.exception()
        with self._news:
            self._answers.append((number, error or task.result()))
            self._news.notify_all()
