"""Wrappers that record the episodes of an `aio.Pool`.

The event loop itself writes each line, so no cancellation can come between a step and its record.
"""

import asyncio
import time
from collections.abc import Callable
from typing import Any, Self, SupportsFloat

from agentenv._host.config import StrPath
from agentenv.envs.pool.lender import Lending, lender_of
from agentenv.errors import UsageError
from agentenv.evaluation.recorded_episode import Info, SingleRecord
from agentenv.evaluation.recorded_sandbox import Opening, RecordedAsyncSandbox
from agentenv.evaluation.trajectories import Writer


class AsyncPoolRecorder(Opening):
    """The pool may be open already, or else opens with it."""

    def __init__(self, pool: Lending, open_writer: Callable[[Any], Writer]) -> None:
        super().__init__(pool)
        self._open_writer = open_writer
        self._opened: Writer | None = None
        if lender := lender_of(pool):
            self._opened = open_writer(lender.spec)

    async def __aenter__(self) -> Self:
        await self._inner
        try:
            if not self._opened and (lender := lender_of(self._inner)):
                self._opened = self._open_writer(lender.spec)
        except BaseException:
            await self._inner.close()
            raise
        return self

    @property
    def _writer(self) -> Writer:
        if not self._opened:
            raise UsageError("The recorded pool is not open: await it, or use `async with`")
        return self._opened

    def acquire(self, timeout: float | None = None) -> "AsyncRecorder":
        return AsyncRecorder(self._writer, self._inner.acquire(timeout))

    def log(self, **scalars: SupportsFloat) -> None:
        self._writer.log(scalars)

    async def close(self) -> None:
        if self._opened:
            self._opened.close()
        await self._inner.close()


class AsyncRecorder(Opening):
    """Records an `aio.Env`, and its forks."""

    def __init__(self, writer: Writer, env: Any) -> None:
        super().__init__(env)
        self._writer = writer
        self._current: SingleRecord | None = None

    @property
    def _record(self) -> SingleRecord:
        if not self._current:
            self._current = SingleRecord(self._writer, self._inner._leased.engine)  # noqa: SLF001
        return self._current

    @property
    def sandbox(self) -> Any:
        sandbox, episode = self._inner.sandbox, self._record.episode
        return RecordedAsyncSandbox(sandbox, episode) if episode else sandbox

    async def reset(self, *, seed: int | None = None, options: Info | None = None) -> Any:
        with self._record.replacing() as began:
            observation, info = await self._inner.reset(seed=seed, options=options)
        self._record.start(observation, info, began, seed)
        return observation, info

    async def step(self, action: Any) -> Any:
        began, step = time.monotonic(), await self._inner.step(action)
        self._record.add(action, step, began)
        return step

    async def load(self, url: StrPath, **options: Any) -> Any:
        await asyncio.to_thread(self._writer.earlier.search)  # Then the loop has little to read.
        with self._record.replacing():
            observation, info = await self._inner.load(url, **options)
        self._record.load(observation, info)
        return observation, info

    async def fork(self, count: int = 1, **options: Any) -> list["AsyncRecorder"]:
        forks = [
            AsyncRecorder(self._writer, env) for env in await self._inner.fork(count, **options)
        ]
        try:
            for fork in forks:
                fork._record.fork_from(self._record)  # noqa: SLF001 (of this class)
        except BaseException:
            for fork in forks:
                await fork.close()
            raise
        return forks

    async def close(self) -> None:
        try:
            await self._inner.close()  # It waits for a step that is in flight.
        finally:
            if self._current:
                self._current.close()
