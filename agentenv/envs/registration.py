"""Registers the envs with Gymnasium, and makes them by id."""

import dataclasses
import weakref
from collections.abc import Iterator
from typing import Any, cast

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator

from agentenv._host import config
from agentenv.engine.family import Family
from agentenv.engine.vector.env import MachineVectorEnv
from agentenv.engine.vector.single import MachineEnv, engine_of, open_like
from agentenv.errors import ArgumentError, ArgumentTypeError

_BUILT_IN = {
    "Terminal-v0": "terminal:Terminal",
    "WebBrowser-v0": "web_browser:WebBrowser",
    "RestAPI-v0": "rest_api:RestAPI",
    "DataAnalysis-v0": "data_analysis:DataAnalysis",
}

_ids: list[str] = []


def _register(env_id: str, single: Any, vector: Any) -> None:
    gymnasium.register(
        env_id,
        entry_point=single,
        vector_entry_point=vector,
        nondeterministic=True,  # Commands can read the clock and /dev/urandom.
        order_enforce=False,  # The envs check their own use, with errors of ours.
        disable_env_checker=True,
    )
    _ids.append(env_id)


for _id, _prefix in _BUILT_IN.items():
    _register(_id, f"agentenv.envs.{_prefix}Env", f"agentenv.envs.{_prefix}VectorEnv")


def register(env_id: str, family: type[Family]) -> None:
    """Make a family of your own known to `make`, `make_vec`, `Pool` and Gymnasium."""
    if not (isinstance(family, type) and issubclass(family, Family)):
        raise ArgumentTypeError(f"family must be a subclass of agentenv.Family, not {family!r:.80}")
    if config.text("env_id", env_id) in _BUILT_IN:
        raise ArgumentError(f"{env_id} is built in: choose another id")
    single = type(f"{family.__name__}Env", (MachineEnv,), {"family": family})
    vector = type(f"{family.__name__}VectorEnv", (MachineVectorEnv,), {"family": family})
    try:
        _register(env_id, single, vector)
    except gymnasium.error.Error as error:
        raise ArgumentError(str(error)) from None


def is_registered(env_id: str) -> bool:
    return env_id in _ids


def spec_of(env_id: str) -> EnvSpec:
    name = config.text("env_id", env_id).removeprefix("agentenv:")
    return gymnasium.spec(config.one_of("env id", name, _ids))


def family_of(env_id: str) -> type[Family]:
    creator: Any = spec_of(env_id).entry_point
    creator = load_env_creator(creator) if isinstance(creator, str) else creator
    return cast(type[Family], creator.family)


def recordable(options: dict[str, Any]) -> dict[str, Any]:
    """Gymnasium deep-copies the options into the env's spec, which a generator would not bear."""
    return {
        k: list(value) if isinstance(value, Iterator) else value for k, value in options.items()
    }


def make(env_id: str, **options: Any) -> gymnasium.Env[Any, Any]:
    """Make a single env. docs/reference.md describes the options."""
    return gymnasium.make(dataclasses.replace(spec_of(env_id), kwargs=recordable(options)))


def make_vec(env_id: str, num_envs: int = 1, **options: Any) -> MachineVectorEnv:
    """Make a vector env, with the options of `make`, `autoreset_mode`, `copy` and `group_size`."""
    envs = gymnasium.make_vec(
        spec_of(env_id), num_envs, "vector_entry_point", **recordable(options)
    )
    return cast(MachineVectorEnv, envs)


class EnvFactory:
    """Makes single envs, one for each thread, that share resolved tasks and reward workers."""

    def __init__(self, env_id: str, options: dict[str, Any]) -> None:
        self._env_id, self._options = env_id, recordable(options)
        self._made: weakref.WeakSet[MachineEnv] = weakref.WeakSet()

    def __call__(self) -> MachineEnv:
        if other := next((env for env in self._made if engine_of(env).table.is_open), None):
            env = open_like(other, self._options)
        else:
            env = cast(MachineEnv, make(self._env_id, **self._options))
        self._made.add(env)
        return env

    def __reduce__(self) -> tuple[Any, ...]:
        return EnvFactory, (self._env_id, self._options)
