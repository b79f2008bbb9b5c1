"""Finds Gymnasium's `TimeLimit` around an env, which would otherwise cut an episode off ungraded.

`gymnasium.make` keeps `max_episode_steps` for that wrapper, and neither tells the env of it. A
spec's `additional_wrappers` would see it, but `make_vec` then refuses the vector entry point.
"""

from typing import Any

import gymnasium
from gymnasium.wrappers import TimeLimit

from agentenv._host.callers import calls_of

# The wrappers of these modules pass on each step as one step.
_STEP_FOR_STEP = ("gymnasium.core", "gymnasium.wrappers.common", "agentenv.")


def time_limit_around(env: gymnasium.Env[Any, Any]) -> int | None:
    """The lowest limit of the wrappers through which the env is being reset."""
    limits = []
    for call in calls_of("reset"):
        wrapper = call.f_locals.get("self")
        if isinstance(wrapper, TimeLimit) and _counts_steps_of(wrapper.env, env):
            limits.append(wrapper._max_episode_steps)  # noqa: SLF001 (`spec` copies every task)
    return min(limits, default=None)


def _counts_steps_of(layer: Any, env: gymnasium.Env[Any, Any]) -> bool:
    while isinstance(layer, gymnasium.Wrapper) and layer.step.__module__.startswith(_STEP_FOR_STEP):
        layer = layer.env
    return layer is env
