"""`Terminal-v0`: an action is shell input, and the observation is its output."""

from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np

from agentenv.engine.family import HookedFamily
from agentenv.engine.options import observation_bytes_of
from agentenv.engine.vector.env import MachineVectorEnv
from agentenv.engine.vector.single import MachineEnv
from agentenv.tasks.catalog import builtin_tasks
from agentenv.tasks.task import Task


class Terminal(HookedFamily):
    """The family in which an action is shell input."""

    is_terminal = True

    def tasks(self) -> Sequence[Task]:
        return builtin_tasks()

    def configure(self, options: dict[str, Any]) -> None:
        if options.get("obs_type") == "array":
            size = observation_bytes_of(options)
            self.observation_space = gymnasium.spaces.Box(0, 255, (size,), np.uint8)

    def as_action(self, script: str) -> str:
        return script


class TerminalEnv(MachineEnv):
    """`Terminal-v0`."""

    family = Terminal


class TerminalVectorEnv(MachineVectorEnv):
    """`Terminal-v0`, as a vector env."""

    family = Terminal
