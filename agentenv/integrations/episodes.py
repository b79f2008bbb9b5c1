"""What adapters are built on: an episode with one reward at its end, or none after a fault.

A trainer that sends actions wraps a `TextEpisode`, as `trl.py` does. A harness that runs its own
commands in the episode's sandbox makes its env with `episode_options`, and takes one step, with a
`submission`, whose `result_of` is the grade.
"""

import json
import shlex
import signal
import zlib
from collections.abc import Mapping
from typing import Any, SupportsFloat

from agentenv._core import MAX_ANSWER
from agentenv.engine.info_buffer import Info
from agentenv.engine.spaces import AnyText
from agentenv.engine.vector.single import MachineEnv, end_with_next_step, last_actions
from agentenv.errors import (
    ArgumentError,
    ArgumentTypeError,
    HostError,
    ImageError,
    MachineError,
    TaskError,
)
from agentenv.sandbox.commands import ExecResult
from agentenv.tasks.loading import one_task
from agentenv.tasks.task import Task, next_steps

FAULTS = (MachineError, TaskError)
MAX_REPLAYS = 2
PROBE = ":"  # Where even this cannot run, the agent can do no more, and its work is graded.

_SUBMIT = "/dev/agentenv/submit"


def reward_of(reward: SupportsFloat, info: Info) -> float | None:
    """A fault is no grade, so its step has no reward."""
    return None if info["error"] else float(reward)


def check_text(env: MachineEnv, trainer: str) -> None:
    if not isinstance(env.observation_space, AnyText):
        env.close()
        raise ArgumentTypeError(f'{trainer} needs observations that are text: pass observe="text"')


def _seed_of(row: Mapping[str, Any]) -> Any:
    """Its `seed`, or else one made of its content. A group shares its row, and so its problem."""
    if (seed := row.get("seed")) is not None:
        return seed
    return zlib.crc32(json.dumps(row, sort_keys=True, default=lambda _: None).encode()) >> 1


class _DivergedError(Exception):
    """A replay did not show what the model has seen, so its actions may be wrong there."""


class TextEpisode:
    """The problem that a dataset's row stands for. After a fault it replays on a new machine.

    If that fails, the call raises the episode's `fault`, and the episode is over.
    """

    def __init__(self, env: MachineEnv, row: Mapping[str, Any]) -> None:
        self._env, self._seed, self._task = env, _seed_of(row), row.get("task")
        self._actions: list[str] = []
        self._seen: list[str] = []  # the instruction, and then each action's output
        self._last_step: int | None = None  # once the trainer has cut the episode short
        self._played = -1  # how many of the actions this machine has had, if there is one
        self._total, self.replays, self.is_over = 0.0, 0, False
        self.fault: Exception | None = None
        self.info: Info = {}

    @property
    def reward(self) -> float | None:
        """The sum over its steps."""
        return None if self.fault else self._total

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
            except (HostError, ImageError) as error:  # A replay would meet the same.
                self.fault, self.is_over = error, True
                raise
            except (*FAULTS, _DivergedError) as error:
                fault = error if isinstance(error, FAULTS) else fault
                assert fault
                if self.replays == MAX_REPLAYS:
                    how = "failed too" if fault is error else "did not match it"
                    why = f"A fault left a rollout with no reward, and {MAX_REPLAYS} replays {how}"
                    self.fault, self.is_over = type(fault)(f"{why}. {fault}"), True
                    raise self.fault from None
                self.replays, self._played = self.replays + 1, -1

    def _reset(self) -> str:
        self._total, self.is_over = 0.0, False
        instruction, self.info = self._env.reset(seed=self._seed, options={"task": self._task})
        if self._last_step:
            end_with_next_step(self._env, later=self._last_step - 1)
        return str(instruction)

    def _step(self) -> str:
        action = self._actions[self._played]
        output, reward, terminated, truncated, self.info = self._env.step(action)
        if error := self.info["error"]:
            is_machines = self.info["failure_reason"] == "machine_fault"
            raise (MachineError if is_machines else TaskError)(error)
        self._total, self.is_over = self._total + reward, terminated or truncated
        return str(output)

    def _note(self, output: str) -> None:
        self._played += 1
        if self._played == len(self._seen):
            self._seen.append(output)
        elif self.is_over or output != self._seen[self._played]:
            raise _DivergedError


def episode_options(task: Any) -> dict[str, Any]:
    """For an env whose first step is graded, whatever the policy has done to its shell."""
    if isinstance(found := one_task(task), Task) and next_steps(found):
        raise ArgumentError(
            f"The task {found.name!r} has several steps, and this harness plays only one. "
            "Play it in an env, or with Harbor's own command line."
        )
    return {"tasks": [found], "max_episode_steps": 1, "warm_spares": False}


def shows_damage(done: ExecResult | None) -> bool:
    """Whether a command, by not starting (None) or by being killed, calls for a try of `PROBE`."""
    return not done or done.exit_code == -signal.SIGKILL


def submission(answer: str) -> str:
    """That step's action. What cannot be an answer, such as a long patch, is left out."""
    fits = "\0" not in answer and len(answer.encode(errors="replace")) <= MAX_ANSWER
    return f"{_SUBMIT} {shlex.quote(answer)}" if fits else _SUBMIT


def result_of(step: tuple[Any, Any, bool, bool, dict[str, Any]]) -> dict[str, Any]:
    """After a fault of ours there is no reward, and `error` says why."""
    _, reward, _, _, info = step
    facts = {key: info[key] for key in ("task", "seed", "success", "error")}
    patch = {"patch": info["patch"]} if info["patch"] else {}
    return {"reward": reward_of(reward, info), **facts, **patch}
