"""One row of the episode loop, as a `gymnasium.Env`."""

from collections.abc import Mapping
from typing import Any

import gymnasium
from gymnasium.vector import AutoresetMode

from agentenv import config
from agentenv.errors import ArgumentTypeError
from agentenv.sandbox.supply import Order
from agentenv.vector.episodes import Episodes
from agentenv.vector.family import Family
from agentenv.vector.ledger import ONGOING, Info
from agentenv.vector.options import EnvOptions
from agentenv.vector.seeds import MAX_SEED

RENDER_FPS = 2


def read_reset_options(options: Mapping[str, Any] | None, known: list[str]) -> Mapping[str, Any]:
    if options is not None and not isinstance(options, Mapping):
        raise ArgumentTypeError(f"options must be a dict, not {options!r:.80}")
    for key in options or ():
        config.one_of("reset option", key, known)
    return options or {}


def check_seed(seed: Any) -> int | None:
    return None if seed is None else config.whole_number("seed", seed, 0, MAX_SEED)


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
        self._episodes.take_delivery(self._order(seed, options))
        return self._first_step()

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Info]:
        self._episodes.send([0], [action])
        self._episodes.wait(1)
        return self._last_step()

    def _order(self, seed: int | None, options: dict[str, Any] | None) -> dict[int, Order]:
        seed, wanted = check_seed(seed), read_reset_options(options, ["task"]).get("task")
        task = None if wanted is None else self._episodes.options.find_task(wanted)
        super().reset(seed=seed)
        return self._episodes.order({0: (seed, task)})

    def _first_step(self) -> tuple[Any, Info]:
        return self._episodes.rows.observation(0), self._episodes.rows.info(0)

    def _last_step(self) -> tuple[Any, float, bool, bool, Info]:
        rows = self._episodes.rows
        ending = rows.endings.pop(0, ONGOING)
        reward, terminated, truncated = ending[:3]
        return rows.observation(0), reward, terminated, truncated, rows.info(0, ending)

    def render(self) -> Any:
        return self._episodes.rows.frame(0) if self.render_mode else None

    def close(self) -> None:
        self._episodes.close()
