"""A pool whose envs are stepped by coroutines."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

import gymnasium

from agentenv._core.results import milliseconds
from agentenv._host import config
from agentenv._host.threads import Future
from agentenv.aio.base import EpisodeSandbox
from agentenv.aio.waiting import POLL_SECONDS, Opening, off_loop, until_done, until_ready
from agentenv.engine.engine import Engine
from agentenv.engine.executor import Checkpoint
from agentenv.engine.info_buffer import Info
from agentenv.engine.vector.single import read_start
from agentenv.envs.pool import pool
from agentenv.envs.pool.lease import EnvLease
from agentenv.envs.pool.lender import Lender, Lending, lender_of
from agentenv.errors import UsageError
from agentenv.sandbox.sandbox import Processes, drops_processes
from agentenv.tasks.task import Task


class Pool(Opening, Lending):
    """It takes the options of `agentenv.Pool`."""

    def __init__(self, env_id: str, size: int = 8, **options: Any) -> None:
        self._options = {"env_id": env_id, "size": size, **options}

    async def _open(self) -> None:
        def start() -> None:
            self._lender = lender_of(pool.Pool(**self._options))

        await off_loop(start)

    def acquire(self, timeout: float | None = None) -> "Env":
        """Borrow an env, with `await` or `async with`. Closing it returns it."""
        if not self._lender:
            raise UsageError("The pool is not open: await it, or use `async with`")
        return Env(self._lender, timeout)

    async def close(self) -> None:
        if self._lender:
            await off_loop(self._lender.close)


class Env(Opening):
    """Gymnasium's `reset` and `step`. After a cancelled one, or `load`, it needs a reset."""

    observation_space: gymnasium.Space[Any]
    action_space: gymnasium.Space[Any]

    def __init__(
        self, lender: Lender, timeout: float | None, place: Future[EnvLease] | None = None
    ) -> None:
        self._lender, self._timeout, self._place = lender, timeout, place
        self._lease: EnvLease | None = None
        self._turn = asyncio.Lock()

    async def _open(self) -> None:
        self._place = self._place or self._lender.enqueue(1, self._timeout)[0]
        try:
            async with asyncio.timeout(self._timeout):
                await until_done(self._place)
        except TimeoutError:
            raise self._lender.timed_out(self._timeout) from None
        self._lease = self._place.result()
        self._env = env = self._lender.lend(self._lease)
        self.observation_space, self.action_space = env.observation_space, env.action_space

    @property
    def _leased(self) -> EnvLease:
        if not self._lease:
            raise UsageError("The env is not leased yet: await it, or use `async with`")
        return self._lease

    @property
    def sandbox(self) -> EpisodeSandbox:
        """The current episode's machine, with exactly its policy's powers."""
        self._leased.check_running()
        return EpisodeSandbox(self._leased.engine.sandbox(0))

    @asynccontextmanager
    async def _in_use(self, *, survives_cancellation: bool = False) -> AsyncIterator[Engine]:
        lease = self._leased
        async with self._turn:
            while not lease.lock.acquire(blocking=False):  # The pool is pausing it.
                await asyncio.sleep(0.01)
            try:
                await off_loop(lease.resume) if lease.is_paused else lease.check_running()
                lease.engine.lend_loop(asyncio.get_running_loop())
                yield lease.engine
            except asyncio.CancelledError:
                if not (lease.ended or survives_cancellation):
                    lease.engine.clear(0)
                raise
            finally:
                lease.touch()
                lease.lock.release()
            lease.check_running()  # Another thread may have closed the pool meanwhile.

    async def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, Info]:
        async with self._in_use() as engine:
            is_named = isinstance(options, dict) and isinstance(options.get("task"), str)
            arguments = engine, seed, options  # A task's name may mean reading files.
            start = await off_loop(read_start, *arguments) if is_named else read_start(*arguments)
            engine.async_reset({0: start})
            await _until_finished(engine)
            engine.finish_reset([0])
            return engine.buffer.observation(0), engine.buffer.info(0)

    async def step(self, action: Any) -> tuple[Any, float, bool, bool, Info]:
        async with self._in_use() as engine:
            engine.send([0], [action])
            await _until_finished(engine)
            engine.wait(1, 0)
            return engine.buffer.take_step(0)

    async def fork(
        self, count: int = 1, *, processes: Processes = "keep", timeout: float | None = None
    ) -> list["Env"]:
        """Borrow `count` more envs, which continue this episode. Close each, as any other.

        It waits up to `timeout` seconds for each to come free. `processes` is as in `Sandbox.fork`.
        """
        config.whole_number(
            "count (with this env, at most the pool's max_size)",
            count,
            1,
            self._lender.max_size - 1,
        )
        async with self._in_use(survives_cancellation=True) as engine, AsyncExitStack() as undo:
            checkpoint = await off_loop(
                engine.checkpoint, 0, drop_processes=drops_processes(processes)
            )
            places = self._lender.enqueue(count, timeout)
            children = [Env(self._lender, timeout, place) for place in places]
            for child in children:
                undo.push_async_callback(child.close)
            for child in children:
                await child
            restores = (Env._restore(child, checkpoint) for child in children)
            for error in await asyncio.gather(*restores, return_exceptions=True):
                if error:
                    raise error
            undo.pop_all()
        return children

    async def save(self, url: config.StrPath, *, state: Any = None, name: str = "") -> None:
        """As a single env's. A cancellation takes effect once it has ended, and harms nothing."""
        async with self._in_use(survives_cancellation=True):
            await off_loop(self._leased.env.save, url, state=state, name=name)

    async def load(
        self, url: config.StrPath, *, tasks: Iterable[Task] | None = None, name: str = ""
    ) -> tuple[Any, Info]:
        """In place of `reset`, as a single env's."""
        async with self._in_use():
            return await off_loop(self._leased.env.load, url, tasks=tasks, name=name)

    async def _restore(self, checkpoint: Checkpoint) -> None:
        async with self._in_use() as engine:
            await off_loop(engine.restore, checkpoint, [0])

    async def close(self) -> None:
        if self._place:
            async with self._turn:
                await off_loop(self._lender.cancel, self._place)


async def _until_finished(engine: Engine) -> None:
    clock = asyncio.get_running_loop().time
    while not engine.poll(1, 0):
        start = clock()
        await until_ready(engine.table.fileno())
        engine.table.watched(milliseconds(min(clock() - start, POLL_SECONDS)))
