"""The episode loop as a `gymnasium.vector.VectorEnv`, with `send`, `recv` and `fork`."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space
from numpy.typing import NDArray

from agentenv import config
from agentenv.errors import ArgumentError, ArgumentTypeError, UsageError
from agentenv.sandbox.sandbox import Processes, drops_processes
from agentenv.tasks.task import Task
from agentenv.vector.episodes import Episodes
from agentenv.vector.family import Family
from agentenv.vector.ledger import Info, scatter
from agentenv.vector.options import EnvOptions
from agentenv.vector.single import RENDER_FPS, check_seed, read_reset_options

MAX_ENVS = 65536

Steps = tuple[Any, NDArray[np.float64], NDArray[np.bool_], NDArray[np.bool_], Info]


class MachineVectorEnv(gymnasium.vector.VectorEnv):
    """Use it from one thread at a time. A subclass names its family."""

    family: type[Family]

    def __init__(self, num_envs: int = 1, **arguments: Any) -> None:
        own: dict[str, Any] = {"autoreset_mode": AutoresetMode.NEXT_STEP, "copy": True}
        options = EnvOptions.take_from(self.family, arguments, own)
        autoreset_mode, copy = own.values()
        observation_space, action_space = (
            options.family.observation_space,
            options.family.action_space,
        )
        self.num_envs = config.whole_number("num_envs", num_envs, 1, MAX_ENVS)
        if not isinstance(autoreset_mode, AutoresetMode):
            names = [mode.value for mode in AutoresetMode]
            autoreset_mode = AutoresetMode(config.one_of("autoreset_mode", autoreset_mode, names))
        # Gymnasium reads the metadata, and TorchRL the attribute.
        self.autoreset_mode = autoreset_mode
        self.metadata = {
            "render_modes": ["rgb_array"] * bool(options.family.frame_shape),
            "render_fps": RENDER_FPS,
            "autoreset_mode": autoreset_mode,
        }
        self.render_mode = options.render_mode
        self.single_observation_space, self.single_action_space = observation_space, action_space
        self.observation_space = batch_space(observation_space, self.num_envs)
        self.action_space = batch_space(action_space, self.num_envs)

        self._copy = config.flag("copy", copy)
        self._all = list(range(self.num_envs))
        self._all_array = np.arange(self.num_envs)
        self._episodes = self._open_episodes(options)
        self._rows = self._episodes.rows

    def _open_episodes(self, options: EnvOptions) -> Episodes:
        return Episodes(self.num_envs, options, self.autoreset_mode)

    @property
    def backend(self) -> str:
        """Either "firecracker" or "namespace"."""
        return self._episodes.backend

    def reset(
        self,
        *,
        seed: int | Sequence[int | None] | None = None,
        options: dict[str, Any] | None = None,
    ) -> tuple[Any, Info]:
        """Start new episodes, dropping any steps that these envs have in flight.

        Options:
            reset_mask: A bool array that picks the envs to reset.
            task: A Task or a task's name, or one for each env.
            group_size: Each run of this many envs starts as forks of its first.
        """
        chosen = read_reset_options(options, ["reset_mask", "task", "group_size"])
        rows = self._masked_rows(chosen["reset_mask"]) if "reset_mask" in chosen else self._all
        groups = self._groups(rows, chosen.get("group_size", 1))
        seeds, tasks = self._seeds(seed), self._tasks(chosen.get("task"))
        if seeds[0] is not None:
            super().reset(seed=seeds[0])

        self._episodes.reset({row: (seeds[row], tasks[row]) for row, *_ in groups})
        for leader, *followers in groups:
            if followers:
                self._episodes.start_alike(leader, {row: seeds[row] for row in followers})

        if len(rows) == self.num_envs:
            info = self._rows.take_outcomes(self._all_array)[3]
        else:
            info = scatter({row: self._rows.info(row) for row in rows}, self.num_envs)
        return self._rows.observations(None, copy=self._copy), info

    def step(self, actions: Any) -> Steps:
        """Send to every env, and wait for them all."""
        self._episodes.send(self._all, self._actions(actions, self.num_envs))
        self._episodes.wait(self.num_envs)
        outcomes = self._rows.take_outcomes(self._all_array)
        return self._rows.observations(None, copy=self._copy), *outcomes

    def send(self, actions: Any, env_ids: Iterable[int] | None = None) -> None:
        """Start a step in each of these envs, or in all, and return at once."""
        rows = self._all if env_ids is None else self._env_ids(env_ids)
        self._episodes.send(rows, self._actions(actions, len(rows)))

    def recv(self, min_count: int = 1, timeout: float | None = None) -> Steps:
        """Return every finished step, in rows that `info["env_id"]` names.

        Waits until there are `min_count`, or all that are in flight if that is fewer. After
        `timeout` seconds it returns what there is, which may be nothing.
        """
        self._episodes.check_usable()
        config.whole_number("min_count", min_count, 0, self.num_envs)
        if timeout is not None:
            config.seconds("timeout", timeout, allow_zero=True)
        if not (in_flight := len(self._episodes.busy)):
            raise UsageError("No step is in flight: call send() first")
        return self._describe(self._episodes.wait(min(min_count, in_flight), timeout))

    def fork(
        self, source: int, env_ids: Iterable[int], *, processes: Processes = "keep"
    ) -> tuple[Any, Info]:
        """Make these envs continue the episode of `source`, with its task and step count.

        Returns their observations and info, as `recv` would. `processes` is as in `Sandbox.fork`.
        """
        source, *rows = self._env_ids([source, *self._env_ids(env_ids)])
        if rows:
            self._episodes.fork(source, rows, drop_processes=drops_processes(processes))
        observations, *_, info = self._describe(rows)
        return observations, info

    def render(self) -> Any:
        return tuple(map(self._rows.frame, self._all)) if self.render_mode else None

    def close_extras(self, **kwargs: Any) -> None:
        self._episodes.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _describe(self, rows: list[int]) -> Steps:
        env_ids = np.array(rows, np.int64)
        rewards, terminated, truncated, info = self._rows.take_outcomes(env_ids)
        info["env_id"], info["_env_id"] = env_ids, info["_task"].copy()
        return self._rows.observations(rows, copy=True), rewards, terminated, truncated, info

    def _actions(self, actions: Any, length: int) -> list[Any]:
        """A list of them, or a batch of a Dict space."""
        if isinstance(actions, Mapping) and isinstance(
            self.single_action_space, gymnasium.spaces.Dict
        ):
            columns = {
                key: self._listed(f"{key} of actions", column, length)
                for key, column in actions.items()
            }
            return [{key: column[row] for key, column in columns.items()} for row in range(length)]
        return self._listed("actions", actions, length)

    @staticmethod
    def _listed(name: str, items: Any, length: int) -> list[Any]:
        if isinstance(items, str | bytes | Mapping | set) or not isinstance(items, Iterable):
            raise ArgumentTypeError(f"{name} must be a list with one item per env: {items!r:.80}")
        if len(listed := list(items)) != length:
            raise ArgumentError(f"Expected {length} {name}, got {len(listed)}")
        return listed

    def _env_ids(self, env_ids: Any) -> list[int]:
        try:
            listed = env_ids.tolist() if isinstance(env_ids, np.ndarray) else list(env_ids)
            if bool in map(type, listed):
                raise TypeError
            rows = list(map(operator.index, listed))
        except TypeError:
            raise ArgumentTypeError(f"env_ids must be whole numbers: {env_ids!r:.80}") from None
        if rows and (min(rows) < 0 or max(rows) >= self.num_envs):
            raise ArgumentError(f"Env ids run from 0 to {self.num_envs - 1}: {rows!r:.80}")
        if len(set(rows)) < len(rows):
            raise ArgumentError(f"An env id is repeated: {rows!r:.80}")
        return rows

    def _masked_rows(self, mask: Any) -> list[int]:
        if not isinstance(mask, np.ndarray) or mask.dtype != np.bool_:
            raise ArgumentTypeError(f"reset_mask must be a NumPy array of bool: {mask!r:.80}")
        if mask.shape != (self.num_envs,) or not mask.any():
            raise ArgumentError(f"reset_mask must have shape ({self.num_envs},) and hold a True")
        return [int(row) for row in np.flatnonzero(mask)]

    def _groups(self, rows: list[int], size: Any) -> list[list[int]]:
        if len(rows) % config.whole_number("group_size", size, 1, self.num_envs):
            raise ArgumentError(f"group_size {size} does not divide {len(rows)} envs")
        return [rows[start : start + size] for start in range(0, len(rows), size)]

    def _seeds(self, seed: Any) -> list[int | None]:
        if isinstance(seed, Iterable):
            return [check_seed(each) for each in self._listed("seeds", seed, self.num_envs)]
        first = check_seed(seed)
        return [None if first is None else check_seed(first + row) for row in self._all]

    def _tasks(self, wanted: Any) -> list[Task | None]:
        if wanted is None or isinstance(wanted, Task | str):
            wanted = [wanted] * self.num_envs
        find = self._episodes.options.find_task
        listed = self._listed("tasks", wanted, self.num_envs)
        return [None if each is None else find(each) for each in listed]
