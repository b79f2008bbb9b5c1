"""One row of the episode loop, as a `gymnasium.Env`."""

from collections.abc import Mapping
from typing import Any

import gymnasium
from gymnasium.vector import AutoresetMode

from agentenv import config
from agentenv.errors import ArgumentTypeError
from agentenv.vector.episodes import Episodes
from agentenv.vector.lane import MAX_SEED
from agentenv.vector.options import EnvOptions
from agentenv.vector.rows import ONGOING, Info


def read_reset_options(options: Mapping[str, Any] | None, known: list[str]) -> Mapping[str, Any]:
    if options is not None and not isinstance(options, Mapping):
        raise ArgumentTypeError(f"options must be a dict, not {options!r:.80}")
    for key in options or ():
        config.one_of("reset option", key, known)
    return options or {}


def check_seed(seed: Any) -> int | None:
    return None if seed is None else config.whole_number("seed", seed, 0, MAX_SEED)


class MachineEnv(gymnasium.Env[Any, str]):
    def __init__(self, options: EnvOptions) -> None:
        self._episodes = Episodes(1, options, AutoresetMode.DISABLED)

    @property
    def backend(self) -> str:
        """Either "firecracker" or "namespace"."""
        return self._episodes.backend

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, Info]:
        """Start an episode on a clean machine. `options["task"]` is a Task, or a task's name."""
        seed, episodes = check_seed(seed), self._episodes
        wanted = read_reset_options(options, ["task"]).get("task")
        task = None if wanted is None else episodes.options.find_task(wanted)
        super().reset(seed=seed)
        episodes.reset({0: (seed, task)})
        return episodes.rows.observation(0), episodes.rows.info(0)

    def step(self, action: str) -> tuple[Any, float, bool, bool, Info]:
        self._episodes.send([0], [action])
        self._episodes.wait(1)
        rows = self._episodes.rows
        ending = rows.endings.pop(0, ONGOING)
        reward, terminated, truncated = ending[:3]
        return rows.observation(0), reward, terminated, truncated, rows.info(0, ending)

    def close(self) -> None:
        self._episodes.close()
