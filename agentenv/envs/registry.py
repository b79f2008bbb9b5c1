"""Registers the envs with Gymnasium, and makes them by id."""

import dataclasses
from collections.abc import Iterator
from typing import Any, cast

import gymnasium
from gymnasium.envs.registration import EnvSpec

from agentenv import config
from agentenv.vector.env import MachineVectorEnv

_FAMILIES = {"Terminal-v0": "agentenv.envs.terminal:Terminal"}

for env_id, prefix in _FAMILIES.items():
    gymnasium.register(
        env_id,
        entry_point=f"{prefix}Env",
        vector_entry_point=f"{prefix}VectorEnv",
        nondeterministic=True,  # Commands can read the clock and /dev/urandom.
        order_enforce=False,  # The envs check their own use, with errors of ours.
        disable_env_checker=True,
    )


def _spec(env_id: str) -> EnvSpec:
    name = config.text("env_id", env_id).removeprefix("agentenv:")
    return gymnasium.spec(config.one_of("env id", name, _FAMILIES))


def _recordable(options: dict[str, Any]) -> dict[str, Any]:
    """Gymnasium deep-copies the options into the env's spec, which a generator would not bear."""
    return {
        k: list(value) if isinstance(value, Iterator) else value for k, value in options.items()
    }


def make(env_id: str, **options: Any) -> gymnasium.Env[Any, Any]:
    """Make a single env. docs/reference.md describes the options.

    Unlike `gymnasium.make`, this passes `max_episode_steps` to the env, which grades at the limit.
    """
    return gymnasium.make(dataclasses.replace(_spec(env_id), kwargs=_recordable(options)))


def make_vec(env_id: str, num_envs: int = 1, **options: Any) -> MachineVectorEnv:
    """Make a vector env. It takes the options of `make`, and `autoreset_mode` and `copy`."""
    envs = gymnasium.make_vec(_spec(env_id), num_envs, "vector_entry_point", **_recordable(options))
    return cast(MachineVectorEnv, envs)
