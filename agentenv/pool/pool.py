"""Lends envs in order of asking. A keeper thread fits their number to demand and memory."""

import collections
import logging
import queue
import threading
import time
import weakref
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Self, cast

import gymnasium

from agentenv import _telemetry, config
from agentenv.backends.usage import available_memory
from agentenv.envs.registration import make, recordable
from agentenv.errors import ArgumentError, PoolTimeoutError, UsageError
from agentenv.pool.loan import Lease, Loan
from agentenv.vector.env import MAX_ENVS
from agentenv.vector.episodes import allow_envs
from agentenv.vector.single import MachineEnv

_CLOSED = "The pool is closed"

# How often the keeper looks at the clocks and the free memory, at the most and at the least.
_SHORTEST_NAP, _LONGEST_NAP = 0.05, 1.0


def _optional_seconds(name: str, value: Any) -> float:
    return float("inf") if value is None else config.seconds(name, value)


class Pool:
    """Lends out single envs, each with a warm spare. Any thread may use it.

    It takes the options of `agentenv.make`. docs/scaling.md describes its own.
    """

    def __init__(
        self,
        env_id: str,
        size: int = 8,
        *,
        max_size: int | None = None,
        min_free_mib: int | str | None = None,
        shrink_after: float | None = 60,
        pause_after: float | None = None,
        reclaim_after: float | None = None,
        **options: Any,
    ) -> None:
        self._size = config.whole_number("size", size, max_size is None, MAX_ENVS)
        most = size if max_size is None else max_size
        self._max_size = config.whole_number("max_size", most, max(size, 1), MAX_ENVS)
        self._shrink_after = _optional_seconds("shrink_after", shrink_after)
        self._pause_after = _optional_seconds("pause_after", pause_after)
        self._reclaim_after = _optional_seconds("reclaim_after", reclaim_after)
        self._env_id = env_id
        self._options = recordable(options)

        self._lock = threading.RLock()
        self._queue: collections.deque[Future[Loan]] = collections.deque()
        self._idle: dict[MachineEnv, float] = {}  # each since when, from the longest idle
        self._loans: set[Loan] = set()
        self._envs: set[MachineEnv] = set()
        self._closed = False
        # Dropped loans, and None to wake the keeper. Only this kind of queue suits a finalizer.
        self._mail: queue.SimpleQueue[Loan | None] = queue.SimpleQueue()
        nap = min(self._shrink_after, self._pause_after, self._reclaim_after, _LONGEST_NAP) / 2
        self._keeper = threading.Thread(
            target=_keep,
            args=(weakref.ref(self), self._mail, max(nap, _SHORTEST_NAP)),
            name="agentenv-pool",
            daemon=True,
        )
        self._keeper.start()

        allow_envs(self._max_size)
        try:
            envs = [self._add_env() for _ in range(size or 1)]  # One shows that the options work.
            own_mib = envs[0]._episodes.lanes[0].plan.recipe.origin.spec.mem_size_mib
            wanted = own_mib if min_free_mib is None else min_free_mib
            self._min_free_bytes = config.mebibytes("min_free_mib", wanted) << 20
        except BaseException:
            self.close()
            raise
        _telemetry.pools.add(self)

    def acquire(self, timeout: float | None = None) -> gymnasium.Env[Any, Any]:
        """Borrow an env, waiting up to `timeout` seconds for one. Reset it before stepping."""
        turn = self._line_up(timeout)
        try:
            return self._lease(turn.result(timeout))
        except BaseException as error:
            self._leave_line(turn)
            if isinstance(error, TimeoutError):
                raise self._timed_out(timeout) from None
            raise

    def release(self, env: gymnasium.Env[Any, Any]) -> None:
        """Return an env, as closing it does too. Its machine is destroyed."""
        if not (isinstance(env, Lease) and self._take_back(env._loan)) and not self._closed:
            raise ArgumentError("That env is not on loan from this pool")

    def close(self) -> None:
        """Destroy every machine, those on loan too."""
        with self._lock:
            self._closed = True
            for loan in self._loans:
                loan.ended = _CLOSED
            self._loans.clear()
            self._idle.clear()
            while self._queue:
                self._queue.popleft().set_exception(UsageError(_CLOSED))
        self._mail.put(None)
        self._keeper.join()
        while self._envs:
            self._envs.pop().close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _line_up(self, timeout: float | None) -> Future[Loan]:
        if timeout is not None:
            config.seconds("timeout", timeout, allow_zero=True)
        turn: Future[Loan] = Future()
        turn.set_running_or_notify_cancel()  # Only `_leave_line` may end it.
        with self._lock:
            if self._closed:
                raise UsageError(_CLOSED)
            self._queue.append(turn)
            self._serve()
        return turn

    def _leave_line(self, turn: Future[Loan]) -> None:
        with self._lock:
            if not turn.done():
                self._queue.remove(turn)
                return
        if not turn.exception():  # A loan's lock is always taken before the pool's.
            self._take_back(turn.result())

    def _timed_out(self, timeout: float | None) -> PoolTimeoutError:
        why = "" if self._has_room() else ": the host has less memory free than min_free_mib"
        return PoolTimeoutError(f"No env came free in {timeout:g} s{why}")

    def _lease(self, loan: Loan) -> Lease:
        lease = Lease(loan, self._take_back)
        weakref.finalize(lease, self._mail.put, loan).atexit = False
        return lease

    def _has_room(self) -> bool:
        """One env is always lent, or no one could ever free memory by returning one."""
        return not self._loans or available_memory() >= self._min_free_bytes

    def _serve(self) -> None:
        while self._queue and self._idle and self._has_room():
            self._loans.add(loan := Loan(self._idle.popitem()[0]))  # The others can then age.
            self._queue.popleft().set_result(loan)
        if self._should_grow():
            self._mail.put(None)

    def _should_grow(self) -> bool:
        is_short = bool(self._queue) and not self._idle
        return is_short and len(self._envs) < self._max_size and self._has_room()

    def _take_back(self, loan: Loan) -> bool:
        with loan.lock:
            return self._end(loan, "This env was released")

    def _end(self, loan: Loan, why: str) -> bool:
        """The caller holds the loan's lock."""
        with self._lock:
            if loan not in self._loans:
                return False
            self._loans.remove(loan)
            loan.ended = why
            loan.env._episodes.clear([0])
            self._idle[loan.env] = time.monotonic()
            self._serve()
            return True

    def _add_env(self) -> MachineEnv:
        env = cast(MachineEnv, make(self._env_id, **self._options))
        with self._lock:
            self._envs.add(env)
            self._idle[env] = time.monotonic()
            self._serve()
        return env

    def _grow(self) -> None:
        with self._lock:
            self._serve()
            if not self._should_grow():
                return
        try:
            self._add_env()
            _telemetry.log(logging.INFO, "pool_grew", size=len(self._envs))
        except Exception as error:
            with self._lock, suppress(IndexError):
                self._queue.popleft().set_exception(error)

    def _shrink(self) -> None:
        while len(self._envs) > self._size:
            with self._lock:
                env = next(iter(self._idle), None)
                if not env or time.monotonic() - self._idle[env] < self._shrink_after:
                    return
                del self._idle[env]
                self._envs.remove(env)
            env.close()
            _telemetry.log(logging.INFO, "pool_shrank", size=len(self._envs))

    def _look_after(self, loan: Loan, *, is_dropped: bool = False) -> None:
        if loan.ended or not loan.lock.acquire(blocking=False):
            return
        try:
            unused = time.monotonic() - loan.last_used
            if is_dropped or unused >= self._reclaim_after:
                if self._end(loan, f"The pool took this env back, unused for {unused:.0f} s"):
                    _telemetry.log(logging.WARNING, "env_reclaimed", unused_seconds=unused)
            elif unused >= self._pause_after and not loan.ended:
                loan.pause()
        finally:
            loan.lock.release()

    def _tend(self, dropped: Loan | None, *, everything: bool) -> None:
        if dropped:
            self._look_after(dropped, is_dropped=True)
        self._grow()
        if everything:
            for loan in self._loans.copy():
                self._look_after(loan)
            self._shrink()

    def _depths(self) -> dict[str, int]:
        with self._lock:
            paused = sum(loan.is_paused for loan in self._loans)
            lent, waiting = len(self._loans) - paused, len(self._queue)
            return {"idle": len(self._idle), "lent": lent, "paused": paused, "waiting": waiting}


def _keep(owner: weakref.ref[Pool], mail: queue.SimpleQueue[Loan | None], nap: float) -> None:
    """It holds the pool only while it works, so that one that is dropped can close."""
    due = time.monotonic() + nap
    while True:
        dropped = None
        with suppress(queue.Empty):
            dropped = mail.get(timeout=max(due - time.monotonic(), 0))
        if not (pool := owner()) or pool._closed:
            return
        if is_due := time.monotonic() >= due:
            due = time.monotonic() + nap
        pool._tend(dropped, everything=is_due)
        del pool
