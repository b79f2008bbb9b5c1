"""A pool of single envs, for threads."""

import weakref
from typing import Any, Self

import gymnasium

from agentenv.envs.pool.lease import EnvLease, LeasedEnv
from agentenv.envs.pool.lender import Lender, Lending
from agentenv.errors import ArgumentError


class Pool(Lending):
    """Lends out single envs, each with a warm spare. Any thread may use it.

    It takes the options of `agentenv.make`. docs/scaling.md describes its own.
    """

    _lender: Lender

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
        self._lender = Lender(
            env_id, options, size, max_size, min_free_mib, shrink_after, pause_after, reclaim_after
        )
        self._leases: weakref.WeakKeyDictionary[LeasedEnv, EnvLease] = weakref.WeakKeyDictionary()

    def acquire(self, timeout: float | None = None) -> gymnasium.Env[Any, Any]:
        """Borrow an env, waiting up to `timeout` seconds for one. Reset it before stepping."""
        (turn,) = self._lender.enqueue(1, timeout)
        try:
            if not turn.wait(None if timeout is None else float(timeout)):
                raise self._lender.timed_out(timeout)
            self._leases[env := self._lender.lend(turn.result())] = turn.result()
        except BaseException:
            self._lender.cancel(turn)
            raise
        return env

    def release(self, env: gymnasium.Env[Any, Any]) -> None:
        """Return an env, as closing it does too. Its machine is destroyed."""
        lease = self._leases.get(env) if isinstance(env, LeasedEnv) else None
        if not (lease and self._lender.release(lease)) and not self._lender.is_closed:
            raise ArgumentError("That env is not on loan from this pool")

    def close(self) -> None:
        """Destroy every machine, the leased ones too."""
        self._lender.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
