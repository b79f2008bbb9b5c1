"""Wrappers for domain randomization and fault injection.

Their work is done in the guest, while a spare warms up or as an action is sent. So each sets an
option of the env inside it, which `make` takes too, and which a recording keeps.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import gymnasium
from gymnasium.vector import VectorEnv, VectorWrapper

from agentenv.engine.randomization import HARMLESS_VARIATIONS
from agentenv.engine.vector.env import MachineVectorEnv
from agentenv.engine.vector.single import MachineEnv, engine_of
from agentenv.engine.vector.wrapper import OpenVectorWrapper, OpenWrapper
from agentenv.errors import ArgumentError, ArgumentTypeError


class _Wrapper(OpenWrapper):
    @property
    def spec(self) -> Any:  # type: ignore[override]
        """The inner one makes this env again."""
        return self.env.spec


def _wrappers_of(env: Any) -> Iterator[Any]:
    while not isinstance(env, MachineEnv | MachineVectorEnv):
        if not isinstance(env, gymnasium.Wrapper | VectorWrapper):
            raise ArgumentTypeError(
                f"{type(env).__name__} is not a Gymnasium wrapper: wrap the env inside it first"
            )
        if reason := getattr(env, "_fixes_options", ""):
            raise ArgumentError(reason)
        yield env
        env = env.env


def _wrap(env: Any, option: str, value: Any) -> Any:
    inner = getattr(env, "unwrapped", None)
    if (
        not isinstance(inner, MachineEnv | MachineVectorEnv)
        or not (engine := engine_of(inner)).is_local
    ):
        raise ArgumentTypeError(
            f"Only a local env of agentenv can be wrapped. Give others the option {option}."
        )
    layers = list(_wrappers_of(env))
    if option == "surprises":
        value = {**engine.options.surprises, **value}
    options = dataclasses.replace(engine.options, **{option: value})
    engine.set_options(options, range(getattr(inner, "num_envs", 1)))
    engine.options = options
    if inner.spec:
        inner.spec = dataclasses.replace(inner.spec, kwargs={**inner.spec.kwargs, option: value})
    for layer in layers:
        if isinstance(layer, gymnasium.Wrapper):
            layer._cached_spec = None  # noqa: SLF001 (a recording would lack the option)
    return OpenVectorWrapper(env) if isinstance(env, VectorEnv) else _Wrapper(env)


def vary(env: Any, kinds: Sequence[str] = HARMLESS_VARIATIONS) -> Any:
    """Let each episode's seed decide its names, locale, time zone, viewport and stray files."""
    return _wrap(env, "variation", kinds)


def surprise(env: Any, **rates: float) -> Any:
    """Make these shares of the steps `slow`, a `failure`, an `http_error` or a `pop_up`."""
    return _wrap(env, "surprises", rates)
