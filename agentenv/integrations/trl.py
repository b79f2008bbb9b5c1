"""Episodes for the `environment_factory` of TRL's `GRPOTrainer`. This imports nothing of TRL."""

import asyncio
import functools
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from agentenv._host.callers import calls_of
from agentenv.aio.waiting import off_loop
from agentenv.envs.registration import EnvFactory
from agentenv.errors import HostError, ImageError
from agentenv.integrations.episodes import FAULTS, TextEpisode, check_text

_OVER = "The episode is over."


class Rollout:
    """TRL offers each public method but `reset` and `get_reward` to the model, as a tool."""

    def __init__(self, make_env: EnvFactory) -> None:
        self._env = make_env()
        check_text(self._env, "TRL")
        self._has_other_rewards = _has_other_rewards()  # The trainer is the caller.
        self._turn = asyncio.Lock()
        self._episode: TextEpisode | None = None

    def reset(self, **row: Any) -> str:
        """A row's `seed` and `task` are used. A group shares its row, and so its problem."""
        self._episode = TextEpisode(self._env, row)
        try:
            return f"\n\n{self._episode.start()}"
        except FAULTS as error:
            warnings.warn(f"A rollout did not start. {error}", RuntimeWarning, stacklevel=2)
            return f"\n\n{_OVER}"

    async def run(self, command: str) -> str:
        """Run a command on the machine. When the task is done, run `submit` or `submit ANSWER`.

        Args:
            command: What to run.

        Returns:
            Its output.
        """
        async with self._turn:
            return await off_loop(self._step, command)

    def get_reward(self) -> float | None:
        """What the model left unsubmitted is graded as it is. None stands for a fault of ours."""
        if not self._episode:
            return None
        with suppress(*FAULTS):
            self._episode.finish()
        if (fault := self._episode.fault) and self._has_other_rewards:
            fault.add_note("With other reward functions, TRL cannot leave the rollout out.")
            raise fault
        return self._episode.reward

    def _step(self, action: str) -> str:
        if not self._episode or self._episode.is_over:
            return _OVER
        try:
            output = self._episode.step(action)
        except (*FAULTS, HostError, ImageError):  # TRL would show it to the model.
            return _OVER
        return output + (_OVER if self._episode.is_over else "")


def _has_other_rewards() -> bool:
    """TRL leaves a rollout out only if all its rewards are None. Otherwise None counts as 0."""
    callers = (call.f_locals.get("self") for call in calls_of())
    functions = (each for caller in callers for each in getattr(caller, "reward_funcs", ()))
    return not all(map(_asks_an_environment, functions))


def _asks_an_environment(function: Any) -> bool:
    """TRL makes one such for each class of environment. It gives None for the others' rollouts."""
    return getattr(function, "__qualname__", "").endswith("Trainer.__init__.<locals>.get_reward")


def environment_factory(env_id: str = "Terminal-v0", **options: Any) -> Callable[[], Rollout]:
    """It takes the options of `agentenv.make`. The machines end with the trainer."""
    return functools.partial(Rollout, EnvFactory(env_id, options))
