"""A fixed number of envs that threads take turns with."""

import collections
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Self, SupportsFloat, cast

import gymnasium

from agentenv import config
from agentenv.envs.registry import make
from agentenv.errors import ArgumentError, PoolTimeoutError, UsageError
from agentenv.vector.env import MAX_ENVS
from agentenv.vector.episodes import allow_envs
from agentenv.vector.single import MachineEnv


class _Lease(gymnasium.Wrapper[Any, Any, Any, Any]):
    """An env on loan. Once it is returned, its last holder cannot disturb the next."""

    def __init__(self, env: MachineEnv, pool: "Pool") -> None:
        super().__init__(env)
        self._pool = pool

    @contextmanager
    def _held(self) -> Iterator[None]:
        """Checks afterwards too, since another thread may close the pool meanwhile."""
        self._check_held()
        try:
            yield
        finally:
            self._check_held()

    def _check_held(self) -> None:
        if self not in self._pool._leases:
            raise UsageError("This env was released, or its pool is closed")

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        with self._held():
            return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        with self._held():
            return self.env.step(action)

    def close(self) -> None:
        if self in self._pool._leases:
            self._pool.release(self)


class Pool:
    """Lends out `size` single envs, first come, first served. Each has a warm spare.

    It takes the options of `agentenv.make`, and any thread may use it.
    """

    def __init__(self, env_id: str, size: int = 8, **options: Any) -> None:
        self._changed = threading.Condition()
        self._queue: collections.deque[object] = collections.deque()
        self._leases: dict[gymnasium.Env[Any, Any], MachineEnv] = {}
        self._closed = False

        allow_envs(config.whole_number("size", size, 1, MAX_ENVS))
        options = {k: list(v) if isinstance(v, Iterator) else v for k, v in options.items()}
        with ExitStack() as undo:
            envs = [undo.enter_context(make(env_id, **options)) for _ in range(size)]
            self._envs = undo.pop_all()
        self._idle = collections.deque(cast(list[MachineEnv], envs))

    def acquire(self, timeout: float | None = None) -> gymnasium.Env[Any, Any]:
        """Borrow an env, waiting up to `timeout` seconds for one. Reset it before stepping."""
        if timeout is not None:
            config.seconds("timeout", timeout, allow_zero=True)
        turn = object()
        with self._changed:
            self._queue.append(turn)
            try:
                if not self._changed.wait_for(lambda: self._can_serve(turn), timeout):
                    raise PoolTimeoutError(f"No env came free in {timeout:g} s")
            finally:
                self._queue.remove(turn)
                self._changed.notify_all()
            if self._closed:
                raise UsageError("The pool is closed")
            env = self._idle.popleft()
            lease = _Lease(env, self)
            self._leases[lease] = env
            return lease

    def _can_serve(self, turn: object) -> bool:
        return self._closed or (bool(self._idle) and self._queue[0] is turn)

    def release(self, env: gymnasium.Env[Any, Any]) -> None:
        """Return an env, as closing it does too. Its machine is destroyed."""
        with self._changed:
            if self._closed:
                return
            if (returned := self._leases.pop(env, None)) is None:
                raise ArgumentError("That env is not on loan from this pool")
            returned._episodes.clear({0: None})
            self._idle.append(returned)
            self._changed.notify_all()

    def close(self) -> None:
        """Destroy every machine, those on loan too."""
        with self._changed:
            self._closed = True
            self._leases.clear()
            self._changed.notify_all()
        self._envs.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
