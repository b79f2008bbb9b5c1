"""Wrappers that let our envs' own calls through. Gymnasium's have only `reset` and `step`."""

from collections.abc import Iterable
from typing import Any, Self

import gymnasium
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

from agentenv._host.config import StrPath
from agentenv.errors import UsageError
from agentenv.sandbox.base import EpisodeSandbox


def _method_of(env: Any, name: str) -> Any:
    """Going around a wrapper that lacks the method would skip what it does."""
    if not hasattr(env, name):
        raise UsageError(
            f"{type(env).__name__} has no {name}(): use reset() and step(), or `unwrapped`"
        )
    return getattr(env, name)


class OpenWrapper(gymnasium.Wrapper[Any, Any, Any, Any]):
    """For a single env."""

    @property
    def sandbox(self) -> EpisodeSandbox:
        sandbox: EpisodeSandbox = self.env.get_wrapper_attr("sandbox")
        return sandbox

    def save(self, url: StrPath, **options: Any) -> None:
        _method_of(self.env, "save")(url, **options)

    def load(self, url: StrPath, **options: Any) -> Any:
        return _method_of(self.env, "load")(url, **options)


class OpenVectorWrapper(VectorWrapper):
    """For a vector env."""

    env: Any

    def __init__(self, envs: VectorEnv) -> None:
        super().__init__(envs)
        self.autoreset_mode = AutoresetMode(
            envs.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        )

    def _inner(self, name: str) -> Any:
        return _method_of(self.env, name)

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

    def save(self, url: StrPath, env_ids: Iterable[int] | None = None, **options: Any) -> None:
        self._inner("save")(url, env_ids, **options)

    def load(self, url: StrPath, env_ids: Iterable[int] | None = None, **options: Any) -> Any:
        return self._inner("load")(url, env_ids, **options)

    def sandbox(self, env_id: int) -> Any:
        return self._inner("sandbox")(env_id)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
