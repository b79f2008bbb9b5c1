"""A vector wrapper that lets `async_reset`, `send`, `recv`, `fork` and `sandbox` through."""

from collections.abc import Iterable
from typing import Any, Self

from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

from agentenv.errors import UsageError


class OpenVectorWrapper(VectorWrapper):
    """Gymnasium's own wrappers have only `reset` and `step`."""

    env: Any

    def __init__(self, envs: VectorEnv) -> None:
        super().__init__(envs)
        self.autoreset_mode = AutoresetMode(
            envs.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        )

    def _inner(self, name: str) -> Any:
        """Going around a wrapper that lacks the method would skip what it does."""
        if not hasattr(self.env, name):
            raise UsageError(
                f"{type(self.env).__name__} has no {name}(): use reset() and step(), or `unwrapped`"
            )
        return getattr(self.env, name)

    def async_reset(
        self,
        env_ids: Iterable[int] | None = None,
        *,
        seed: Any = None,
        options: dict[str, Any] | None = None,
    ) -> None:
        self._inner("async_reset")(env_ids, seed=seed, options=options)

    def send(self, actions: Any, env_ids: Iterable[int] | None = None) -> None:
        self._inner("send")(actions, env_ids)

    def recv(self, min_count: int = 1, timeout: float | None = None) -> Any:
        return self._inner("recv")(min_count, timeout)

    def fork(self, source: int, env_ids: Iterable[int], **options: Any) -> Any:
        return self._inner("fork")(source, env_ids, **options)

    def sandbox(self, env_id: int) -> Any:
        return self._inner("sandbox")(env_id)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
