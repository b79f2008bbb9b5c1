"""What makes one kind of env differ from another."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from numpy.typing import NDArray

from agentenv.engine.spaces import AnyText
from agentenv.errors import ArgumentTypeError
from agentenv.machines.guest.api import exports
from agentenv.tasks.task import Task


@dataclasses.dataclass(frozen=True)
class Step:
    """What came of an action, or of the start. The guest sent it, so it can hold anything."""

    number: int
    """0 at the start of an episode."""
    instruction: str
    output: bytes
    notice: str
    """Tells of a time-out, a lost shell or driver, or a dead machine. It is usually empty."""
    frame: NDArray[np.uint8] | None
    """A read-only view of the framebuffer, if the family has a `frame_shape`."""

    @property
    def text(self) -> str:
        return self.output.decode(errors="replace")


class Setting(NamedTuple):
    """Where an episode takes place. What is empty is left as the image has it."""

    variables: Mapping[str, str]
    locale: str
    time_zone: str
    zoom: float


def delay(draw: float) -> float:
    """The seconds that a slow step takes longer."""
    return round(0.2 + 1.8 * draw, 2)


class Family:
    """Subclass this and `agentenv.register` it. docs/families.md is the guide.

    The keyword arguments of a subclass's `__init__` become options of its envs.
    """

    image: str | None = None
    driver: str = ""
    first_action: str = ""
    frame_shape: tuple[int, ...] | None = None

    def __init__(self) -> None:
        self.observation_space: gymnasium.Space[Any] = AnyText()
        self.action_space: gymnasium.Space[Any] = AnyText()

    def tasks(self) -> Sequence[Task]:
        """The default tasks."""
        return ()

    def adapt(self, task: Task) -> Task:
        """Add what every task of this family needs, such as files or services."""
        return task

    def encode(self, action: Any, instruction: str) -> str:
        """Turn an action into shell input, or into a line for the driver."""
        if not isinstance(action, str):
            raise ArgumentTypeError(f"An action must be a str, not {action!r:.80}")
        return action

    def observe(self, step: Step) -> Any:
        """This must not raise, whatever the step holds."""
        return ("" if step.number else step.instruction) + step.text + step.notice


class HookedFamily(Family):
    """A family with the hooks that only the built-in ones can override."""

    is_terminal = False  # Its steps then never leave Cython.
    surprises: tuple[str, ...] = ("slow", "failure")  # the kinds that `inject` takes

    def configure(self, options: dict[str, Any]) -> None:
        """Change the options that every env has."""

    def as_action(self, script: str) -> Any:
        """How a policy could run a shell script, for `agentenv check`. None if it cannot."""
        return None

    def first_action_in(self, setting: Setting) -> str:
        return ("" if self.driver else exports(setting.variables)) + self.first_action

    def inject(self, kind: str, line: str, draw: float) -> str:
        """What is sent in place of an encoded action. `draw` is from 0 to 1."""
        if kind == "slow":
            return f"sleep {delay(draw)}; {line}"
        return "echo 'bash: fork: Resource temporarily unavailable' >&2; (exit 254)"


def hooks_of(family: Family) -> HookedFamily:
    """A user's family gets the default ones."""
    if isinstance(family, HookedFamily):
        return family
    hooks = HookedFamily()
    hooks.driver, hooks.first_action = family.driver, family.first_action
    if family.driver:
        hooks.surprises = ()
    return hooks
