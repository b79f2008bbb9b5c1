"""An episode for a trainer that wants text, and one reward at the end which is never a fault's."""

from collections.abc import Mapping
from typing import Any

from agentenv.engine.info_buffer import Info
from agentenv.engine.spaces import AnyText
from agentenv.engine.vector.finishing import end_with_next_step, last_actions
from agentenv.engine.vector.single import MachineEnv
from agentenv.errors import ArgumentTypeError, MachineError, TaskError
from agentenv.integrations.rows import seed_of

FAULTS = (MachineError, TaskError)
MAX_REPLAYS = 2


def check_text(env: MachineEnv, trainer: str) -> None:
    if not isinstance(env.observation_space, AnyText):
        env.close()
        raise ArgumentTypeError(f'{trainer} needs observations that are text: pass observe="text"')


class _DivergedError(Exception):
    """A replay did not show what the model has seen, so its actions may be wrong there."""


class TextEpisode:
    """After a fault it plays its actions again on a new machine, and goes on from there.

    A call raises one of `FAULTS` if that fails. The episode is then over, and has no reward.
    """

    def __init__(self, env: MachineEnv, row: Mapping[str, Any]) -> None:
        self._env, self._seed, self._task = env, seed_of(row), row.get("task")
        self._actions: list[str] = []
        self._seen: list[str] = []  # the instruction, and then each action's output
        self._last_step: int | None = None  # once the trainer has cut the episode short
        self._played = -1  # how many of the actions this machine has had, if there is one
        self.replays, self.reward, self.is_over = 0, 0.0, False
        self.info: Info = {}

    def start(self) -> str:
        """Returns the instruction."""
        return self._catch_up()

    def step(self, action: str) -> str:
        self._actions.append(action)
        try:
            return self._catch_up()
        except Exception:  # The env may have refused it, and then the episode goes on.
            self._actions.pop()
            raise

    def finish(self) -> None:
        """Grade the work as it stands."""
        if self.is_over:
            return
        actions = last_actions(self._env)
        self._last_step = len(self._actions) + len(actions)
        for action in actions:
            if not self.is_over:
                self.step(action)

    def _catch_up(self) -> str:
        fault: Exception | None = None
        while True:
            try:
                while self._played < len(self._actions):
                    self._note(self._reset() if self._played < 0 else self._step())
                return self._seen[-1]
            except (*FAULTS, _DivergedError) as error:
                fault = error if isinstance(error, FAULTS) else fault
                assert fault
                if self.replays == MAX_REPLAYS:
                    self.is_over = True
                    raise type(fault)(
                        f"A fault left a rollout with no reward, and {MAX_REPLAYS} replays "
                        f"{'failed too' if fault is error else 'did not match it'}. {fault}"
                    ) from None
                self.replays, self._played = self.replays + 1, -1

    def _reset(self) -> str:
        self.reward, self.is_over = 0.0, False
        instruction, self.info = self._env.reset(seed=self._seed, options={"task": self._task})
        if self._last_step:
            end_with_next_step(self._env, later=self._last_step - 1)
        return str(instruction)

    def _step(self) -> str:
        output, reward, terminated, truncated, self.info = self._env.step(
            self._actions[self._played]
        )
        if error := self.info["error"]:
            is_machines = self.info["failure_reason"] == "machine_fault"
            raise (MachineError if is_machines else TaskError)(error)
        self.reward, self.is_over = self.reward + reward, terminated or truncated
        return str(output)

    def _note(self, output: str) -> None:
        self._played += 1
        if self._played == len(self._seen):
            self._seen.append(output)
        elif self.is_over or output != self._seen[self._played]:
            raise _DivergedError
