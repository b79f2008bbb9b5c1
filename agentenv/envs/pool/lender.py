"""Lends envs in order of asking. A reaper thread fits their number to demand and memory."""

import collections
import logging
import queue
import threading
import time
import weakref
from contextlib import suppress
from typing import Any

from agentenv._host import config, telemetry
from agentenv._host.scheduler import close_unattended, jobs_wait_for_this_thread
from agentenv._host.threads import Future
from agentenv.engine.local import allow_envs
from agentenv.engine.vector.env import MAX_ENVS
from agentenv.engine.vector.single import MachineEnv, engine_of
from agentenv.envs.pool.lease import EnvLease, LeasedEnv
from agentenv.envs.registration import EnvFactory
from agentenv.errors import PoolTimeoutError, UsageError
from agentenv.machines.usage import available_memory

_CLOSED = "The pool is closed"

# How often the reaper looks at the clocks and the free memory, at the most and at the least.
_SHORTEST_POLL, _LONGEST_POLL = 0.05, 1.0


def _optional_seconds(name: str, value: Any) -> float:
    return float("inf") if value is None else config.seconds(name, value)


class Lender:
    """What `Pool` and `aio.Pool` share. A lease's lock is always taken before this one's."""

    def __init__(
        self,
        env_id: str,
        options: dict[str, Any],
        size: int,
        max_size: int | None,
        min_free_mib: int | str | None,
        shrink_after: float | None,
        pause_after: float | None,
        reclaim_after: float | None,
    ) -> None:
        self._size = config.whole_number("size", size, 1 if max_size is None else 0, MAX_ENVS)
        most = size if max_size is None else max_size
        self.max_size = config.whole_number("max_size", most, max(size, 1), MAX_ENVS)
        self._shrink_after = _optional_seconds("shrink_after", shrink_after)
        self._pause_after = _optional_seconds("pause_after", pause_after)
        self._reclaim_after = _optional_seconds("reclaim_after", reclaim_after)
        self._make_env = EnvFactory(env_id, options)

        self._lock = threading.RLock()
        self._queue: collections.deque[Future[EnvLease]] = collections.deque()
        self._idle: dict[MachineEnv, float] = {}  # each since when, from the longest idle
        self._leases: set[EnvLease] = set()
        self._envs: set[MachineEnv] = set()
        self.is_closed = False
        # Dropped leases, and None to wake the reaper. Only this kind of queue suits a finalizer.
        self._wakeups: queue.SimpleQueue[EnvLease | None] = queue.SimpleQueue()
        shortest = min(self._shrink_after, self._pause_after, self._reclaim_after, _LONGEST_POLL)
        self._reaper = threading.Thread(
            target=_reap,
            args=(weakref.ref(self), self._wakeups, max(shortest / 2, _SHORTEST_POLL)),
            name="agentenv-pool",
            daemon=True,
        )
        self._reaper.start()

        allow_envs(self.max_size)
        try:
            envs = [self._add_env() for _ in range(size or 1)]  # One shows that the options work.
            self.spec = envs[0].spec
            own_mib = engine_of(envs[0]).machine_spec.mem_size_mib
            wanted = own_mib if min_free_mib is None else min_free_mib
            self._min_free_bytes = config.mebibytes("min_free_mib", wanted) << 20
        except BaseException:
            self.close()
            raise
        telemetry.pools.add(self)

    def close(self) -> None:
        """Destroy every machine, those lent out too."""
        if jobs_wait_for_this_thread() or threading.current_thread() is self._reaper:
            close_unattended(self.close)
            return
        with self._lock:
            self.is_closed = True
            for lease in self._leases:
                lease.ended = _CLOSED
            self._leases.clear()
            self._idle.clear()
            while self._queue:
                self._queue.popleft().finish(error=UsageError(_CLOSED))
        self._wakeups.put(None)
        self._reaper.join()
        while self._envs:
            self._envs.pop().close()

    def enqueue(self, count: int, timeout: float | None) -> list[Future[EnvLease]]:
        """That many places in the queue, next to each other."""
        if timeout is not None:
            config.seconds("timeout", timeout, allow_zero=True)
        places = [Future[EnvLease]() for _ in range(count)]
        with self._lock:
            if self.is_closed:
                raise UsageError(_CLOSED)
            self._queue.extend(places)
            self._serve()
        return places

    def cancel(self, place: Future[EnvLease]) -> None:
        """If it has been served, its env comes back."""
        with self._lock:
            if not place.done:
                self._queue.remove(place)
                place.finish(error=UsageError("This env was released"))
        if not place.error:
            self.release(place.result())

    def timed_out(self, timeout: float | None) -> PoolTimeoutError:
        why = "" if self._has_memory() else ": the host has less memory free than min_free_mib"
        return PoolTimeoutError(f"No env came free in {timeout:g} s{why}")

    def lend(self, lease: EnvLease) -> LeasedEnv:
        """The lease ends when this is closed or dropped."""
        env = LeasedEnv(lease, self.release)
        weakref.finalize(env, self._wakeups.put, lease).atexit = False
        return env

    def _has_memory(self) -> bool:
        """One env is always lent, or no one could ever free memory by returning one."""
        return not self._leases or available_memory() >= self._min_free_bytes

    def _serve(self) -> None:
        while self._queue and self._idle and self._has_memory():
            self._leases.add(lease := EnvLease(self._idle.popitem()[0]))  # The others can then age.
            self._queue.popleft().finish(lease)
        if self._should_grow():
            self._wakeups.put(None)

    def _should_grow(self) -> bool:
        is_short = bool(self._queue) and not self._idle
        return is_short and len(self._envs) < self.max_size and self._has_memory()

    def release(self, lease: EnvLease) -> bool:
        with lease.lock:
            return self._end(lease, "This env was released")

    def _end(self, lease: EnvLease, why: str) -> bool:
        """The caller holds the lease's lock."""
        with self._lock:
            if lease not in self._leases:
                return False
            self._leases.remove(lease)
            lease.ended = why
            lease.engine.clear(0)
            self._idle[lease.env] = time.monotonic()
            self._serve()
            return True

    def _add_env(self) -> MachineEnv:
        env = self._make_env()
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
            telemetry.log(logging.INFO, "pool_grew", size=len(self._envs))
        except Exception as error:
            with self._lock, suppress(IndexError):
                self._queue.popleft().finish(error=error)

    def _shrink(self) -> None:
        while len(self._envs) > self._size:
            with self._lock:
                env = next(iter(self._idle), None)
                if not env or time.monotonic() - self._idle[env] < self._shrink_after:
                    return
                del self._idle[env]
                self._envs.remove(env)
            env.close()
            telemetry.log(logging.INFO, "pool_shrank", size=len(self._envs))

    def _check_idle(self, lease: EnvLease, *, is_dropped: bool = False) -> None:
        if lease.ended or not lease.lock.acquire(blocking=False):
            return
        try:
            unused = lease.unused_seconds
            if is_dropped or unused >= self._reclaim_after:
                if self._end(lease, f"The pool took this env back, unused for {unused:.0f} s"):
                    telemetry.log(logging.WARNING, "env_reclaimed", unused_seconds=unused)
            elif unused >= self._pause_after and not lease.ended:
                lease.pause()
        finally:
            lease.lock.release()

    def maintain(self, dropped: EnvLease | None, *, everything: bool) -> None:
        if dropped:
            self._check_idle(dropped, is_dropped=True)
        self._grow()
        if everything:
            for lease in self._leases.copy():
                self._check_idle(lease)
            self._shrink()

    def depths(self) -> dict[str, int]:
        with self._lock:
            paused = sum(lease.is_paused for lease in self._leases)
            lent, waiting = len(self._leases) - paused, len(self._queue)
            return {"idle": len(self._idle), "lent": lent, "paused": paused, "waiting": waiting}


class Lending:
    """A `Pool` or an `aio.Pool`."""

    _lender: Lender | None = None  # until it is open


def lender_of(pool: Lending) -> Lender | None:
    return pool._lender  # noqa: SLF001 (kept off the public classes)


def _reap(
    owner: weakref.ref[Lender], wakeups: queue.SimpleQueue[EnvLease | None], interval: float
) -> None:
    """It holds the lender only while it works, so that one that is dropped can close."""
    due = time.monotonic() + interval
    while True:
        dropped = None
        with suppress(queue.Empty):
            dropped = wakeups.get(timeout=max(due - time.monotonic(), 0))
        if not (lender := owner()) or lender.is_closed:
            return
        if is_due := time.monotonic() >= due:
            due = time.monotonic() + interval
        lender.maintain(dropped, everything=is_due)
        del lender
