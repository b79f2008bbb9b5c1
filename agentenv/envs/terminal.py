"""`Terminal-v0`: an action is shell input, and the observation is its output."""

from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np

from agentenv import config
from agentenv._core import lib
from agentenv.tasks.catalog import builtin_tasks
from agentenv.tasks.task import Task
from agentenv.vector.env import MachineVectorEnv
from agentenv.vector.family import Family
from agentenv.vector.options import EnvOptions
from agentenv.vector.single import MachineEnv


class Terminal(Family):
    _is_terminal = True

    def tasks(self) -> Sequence[Task]:
        return builtin_tasks()

    def _configure(self, options: dict[str, Any]) -> None:
        if options.get("obs_type") == "array":
            size = options.get("max_observation_bytes", EnvOptions.max_observation_bytes)
            config.whole_number("max_observation_bytes", size, 512, lib.WIRE_MAX_OUTPUT)
            self.observation_space = gymnasium.spaces.Box(0, 255, (size,), np.uint8)

    def _as_action(self, script: str) -> str:
        return script


class TerminalEnv(MachineEnv):
    family = Terminal


class TerminalVectorEnv(MachineVectorEnv):
    family = Terminal
