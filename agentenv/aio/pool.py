"""A pool whose envs are stepped by coroutines."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import gymnasium

from agentenv.aio.waiting import POLL_SECONDS, Opening, in_thread, until_done, until_ready
from agentenv.errors import UsageError
from agentenv.pool import pool
from agentenv.pool.loan import Lease
from agentenv.vector.episodes import Episodes
from agentenv.vector.ledger import Info
from agentenv.vector.single import MachineEnv


class Pool(Opening):
    """It takes the options of `agentenv.Pool`."""

    def __init__(self, env_id: str, size: int = 8, **options: Any) -> None:
        self._options = {"env_id": env_id, "size": size, **options}
        self._pool: pool.Pool | None = None

    async def _open(self) -> None:
        def start() -> None:
            self._pool = pool.Pool(**self._options)

        await in_thread(start)

    def acquire(self, timeout: float | None = None) -> "Env":
        """Borrow an env, with `await` or `async with`. Closing it returns it."""
        if not self._pool:
            raise UsageError("The pool is not open: await it, or use `async with`")
        return Env(self._pool, timeout)

    async def close(self) -> None:
        if self._pool:
            await in_thread(self._pool.close)


class Env(Opening):
    """Gymnasium's `reset` and `step`. After a cancelled one, it needs a reset."""

    observation_space: gymnasium.Space[Any]
    action_space: gymnasium.Space[Any]

    def __init__(self, lender: pool.Pool, timeout: float | None) -> None:
        self._lender, self._timeout = lender, timeout
        self._lease: Lease | None = None
        self._turn = asyncio.Lock()

    async def _open(self) -> None:
        lender, turn = self._lender, self._lender._line_up(self._timeout)
        try:
            async with asyncio.timeout(self._timeout):
                await until_done(turn)
        except BaseException as error:
            lender._leave_line(turn)
            if isinstance(error, TimeoutError):
                raise lender._timed_out(self._timeout) from None
            raise
        self._lease = lease = lender._lease(turn.result())
        self.observation_space, self.action_space = lease.observation_space, lease.action_space

    @asynccontextmanager
    async def _in_use(self) -> AsyncIterator[MachineEnv]:
        if not self._lease:
            raise UsageError("The env is not on loan yet: await it, or use `async with`")
        loan = self._lease._loan
        async with self._turn:
            entered = loan.enter_if_ready()

            def enter() -> None:
                nonlocal entered
                loan.enter()
                entered = True

            try:
                if not entered:
                    await in_thread(enter)
                yield loan.env
            except asyncio.CancelledError:
                if entered and not loan.ended:
                    loan.env._episodes.clear([0])
                raise
            finally:
                if entered:
                    loan.leave()

    async def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, Info]:
        async with self._in_use() as env:
            orders = await in_thread(env._order, seed, options)  # It may build an image.
            await until_done(orders[0].machine)
            await in_thread(env._episodes.take_delivery, orders)
            return env._first_step()

    async def step(self, action: Any) -> tuple[Any, float, bool, bool, Info]:
        async with self._in_use() as env:
            env._episodes.send([0], [action])
            await _until_stepped(env._episodes)
            return env._last_step()

    async def close(self) -> None:
        if self._lease:
            async with self._turn:
                await in_thread(self._lease.close)


async def _until_stepped(episodes: Episodes) -> None:
    clock = asyncio.get_running_loop().time
    may_block = bool(episodes.lanes[0].plan.course.task.reward)  # The user's callable may be slow.
    while not (await in_thread(episodes.wait, 1, 0) if may_block else episodes.wait(1, 0)):
        start = clock()
        await until_ready(episodes.fileno())
        episodes.watched(min(clock() - start, POLL_SECONDS))
