"""`Terminal-v0`: an action is shell input, and the observation is its output."""

from typing import Any

import gymnasium
import numpy as np

from agentenv.envs.spaces import AnyText
from agentenv.tasks.catalog import builtin_tasks
from agentenv.vector.env import MachineVectorEnv
from agentenv.vector.options import EnvOptions
from agentenv.vector.single import MachineEnv

_VECTOR_OPTIONS = ("autoreset_mode", "copy")


def _observation_space(options: EnvOptions) -> gymnasium.Space[Any]:
    if options.obs_type == "text":
        return AnyText()
    return gymnasium.spaces.Box(0, 255, (options.max_observation_bytes,), np.uint8)


class TerminalEnv(MachineEnv):
    def __init__(self, **arguments: Any) -> None:
        options = EnvOptions.of(EnvOptions.gather(arguments), builtin_tasks())
        self.observation_space, self.action_space = _observation_space(options), AnyText()
        super().__init__(options)


class TerminalVectorEnv(MachineVectorEnv):
    def __init__(self, num_envs: int = 1, **arguments: Any) -> None:
        gathered = EnvOptions.gather(arguments, _VECTOR_OPTIONS)
        vector = {name: gathered.pop(name) for name in _VECTOR_OPTIONS if name in gathered}
        options = EnvOptions.of(gathered, builtin_tasks())
        super().__init__(num_envs, options, _observation_space(options), AnyText(), **vector)
