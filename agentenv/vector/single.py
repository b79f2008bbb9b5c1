"""One row of the episode loop, as a `gymnasium.Env`."""

from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode
from numpy.typing import NDArray

from agentenv import config
from agentenv.errors import ArgumentTypeError
from agentenv.vector.episodes import Episodes
from agentenv.vector.family import Family
from agentenv.vector.family_rows import FamilyRows
from agentenv.vector.lane import MAX_SEED
from agentenv.vector.options import EnvOptions
from agentenv.vector.rows import ONGOING, Info

RENDER_FPS = 2


def read_reset_options(options: Mapping[str, Any] | None, known: list[str]) -> Mapping[str, Any]:
    if options is not None and not isinstance(options, Mapping):
        raise ArgumentTypeError(f"options must be a dict, not {options!r:.80}")
    for key in options or ():
        config.one_of("reset option", key, known)
    return options or {}


def check_seed(seed: Any) -> int | None:
    return None if seed is None else config.whole_number("seed", seed, 0, MAX_SEED)


def frame_of(episodes: Episodes, row: int) -> NDArray[np.uint8] | None:
    rows = episodes.rows
    frame = (
        rows.frames[row] if episodes.options.render_mode and isinstance(rows, FamilyRows) else None
    )
    return None if frame is None else frame.copy()


class MachineEnv(gymnasium.Env[Any, Any]):
    """A subclass names its family."""

    family: type[Family]
    metadata = {"render_modes": ["rgb_array"], "render_fps": RENDER_FPS}  # noqa: RUF012

    def __init__(self, **arguments: Any) -> None:
        options = EnvOptions.take_from(self.family, arguments, {})
        self.observation_space = options.family.observation_space
        self.action_space = options.family.action_space
        self.render_mode = options.render_mode
        if not options.family.frame_shape:
            self.metadata = {"render_modes": []}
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

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Info]:
        self._episodes.send([0], [action])
        self._episodes.wait(1)
        rows = self._episodes.rows
        ending = rows.endings.pop(0, ONGOING)
        reward, terminated, truncated = ending[:3]
        return rows.observation(0), reward, terminated, truncated, rows.info(0, ending)

    def render(self) -> Any:
        return frame_of(self._episodes, 0)

    def close(self) -> None:
        self._episodes.close()
