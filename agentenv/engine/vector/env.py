"""The engine as a `gymnasium.vector.VectorEnv`, which can also `send`, `fork` and `save`."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space
from numpy.typing import NDArray

from agentenv._host import config
from agentenv._host.config import StrPath
from agentenv.engine.engine import Engine
from agentenv.engine.episode_ids import check_episode_id
from agentenv.engine.executor import Executor
from agentenv.engine.family import Family
from agentenv.engine.info_buffer import Info, scatter
from agentenv.engine.options import EnvOptions
from agentenv.engine.request import Start
from agentenv.engine.saving.load import Loaded, load
from agentenv.engine.saving.save import save
from agentenv.engine.vector.single import RENDER_FPS, check_seed, read_reset_options
from agentenv.errors import ArgumentError, ArgumentTypeError, UsageError
from agentenv.sandbox.base import EpisodeSandbox
from agentenv.sandbox.sandbox import Processes, drops_processes
from agentenv.tasks.task import Task

MAX_ENVS = 65536
VECTOR_OPTIONS: dict[str, Any] = {
    "autoreset_mode": AutoresetMode.NEXT_STEP,
    "copy": True,
    "group_size": None,
}

Steps = tuple[Any, NDArray[np.float64], NDArray[np.bool_], NDArray[np.bool_], Info]


class MachineVectorEnv(gymnasium.vector.VectorEnv):
    """Envs on a machine each, for one thread at a time. A subclass names its family."""

    family: type[Family]

    def __init__(self, num_envs: int = 1, **arguments: Any) -> None:
        own = dict(VECTOR_OPTIONS)
        options = EnvOptions.take_from(self.family, arguments, own)
        autoreset_mode, copy, group_size = own.values()
        self.num_envs = config.whole_number("num_envs", num_envs, 1, MAX_ENVS)
        if not isinstance(autoreset_mode, AutoresetMode):
            names = [mode.value for mode in AutoresetMode]
            autoreset_mode = AutoresetMode(config.one_of("autoreset_mode", autoreset_mode, names))
        # Gymnasium reads the metadata, and TorchRL the attribute.
        self.autoreset_mode = autoreset_mode
        self.metadata = {
            "render_modes": ["rgb_array"] if options.family.frame_shape else [],
            "render_fps": RENDER_FPS,
            "autoreset_mode": autoreset_mode,
        }
        self.render_mode = options.render_mode
        self.single_observation_space = options.family.observation_space
        self.single_action_space = options.family.action_space
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)

        self._copy = config.flag("copy", copy)
        self._all = list(range(self.num_envs))
        self._all_array = np.arange(self.num_envs)
        if group_size is not None:
            group_size = config.count(1, self.num_envs)("group_size", group_size)
            if self.num_envs % group_size:
                raise ArgumentError(f"group_size {group_size} does not divide {self.num_envs} envs")
        executor = self._open_executor(options)
        self._engine = Engine(
            self.num_envs, options, autoreset_mode, group_size=group_size, executor=executor
        )
        self._buffer = self._engine.buffer

    def _open_executor(self, options: EnvOptions) -> Executor | None:
        return None

    @property
    def backend(self) -> str:
        """Either "firecracker" or "namespace"."""
        return self._engine.backend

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
            episode_id: An id for this episode, or one for each env. The default is unique.
            group_size: Each run of this many envs starts as its first does, for this episode.
        """
        chosen = read_reset_options(options, ["reset_mask", "task", "episode_id", "group_size"])
        picked = self._masked(chosen["reset_mask"]) if "reset_mask" in chosen else None
        starts = self._starts(self._all, seed, chosen)
        if starts[0].seed is not None:
            super().reset(seed=starts[0].seed)
        self._begin_reset(picked, starts, chosen)
        self._engine.finish_reset(picked or self._all)

        if picked is None or len(picked) == self.num_envs:
            info = self._buffer.take_outcomes(self._all_array)[3]
        else:
            info = scatter({env_id: self._buffer.info(env_id) for env_id in picked}, self.num_envs)
        return self._buffer.observations(None, copy=self._copy), info

    def async_reset(
        self,
        env_ids: Iterable[int] | None = None,
        *,
        seed: int | Sequence[int | None] | None = None,
        options: dict[str, Any] | None = None,
    ) -> None:
        """Like `reset` of these envs, or of all, but it returns at once: `recv` gives the starts.

        A list of seeds, tasks or ids has one for each of `env_ids`. As with an autoreset, a start
        that fails raises nothing, and the episode's first step is truncated with the error.
        """
        chosen = read_reset_options(options, ["task", "episode_id", "group_size"])
        picked = None if env_ids is None else self._env_ids(env_ids)
        starts = self._starts(self._all if picked is None else picked, seed, chosen)
        self._begin_reset(picked, starts, chosen)

    def _begin_reset(
        self, picked: list[int] | None, starts: dict[int, Start], chosen: Mapping[str, Any]
    ) -> None:
        size = None
        if "group_size" in chosen:
            size = config.whole_number("group_size", chosen["group_size"], 1, self.num_envs)
        if picked is not None:
            starts = {env_id: starts[env_id] for env_id in picked}
        self._engine.async_reset(starts, size, regroup=picked is None or size is not None)

    def step(self, actions: Any) -> Steps:
        """Send to every env, and wait for them all."""
        self._engine.send(self._all, self._actions(actions, self.num_envs))
        self._engine.wait(self.num_envs)
        outcomes = self._buffer.take_outcomes(self._all_array)
        return self._buffer.observations(None, copy=self._copy), *outcomes

    def send(self, actions: Any, env_ids: Iterable[int] | None = None) -> None:
        """Start a step in each of these envs, or in all, and return at once."""
        picked = self._all if env_ids is None else self._env_ids(env_ids)
        self._engine.send(picked, self._actions(actions, len(picked)))

    def recv(self, min_count: int = 1, timeout: float | None = None) -> Steps:
        """Return every finished step or start, in rows that `info["env_id"]` names.

        Waits until there are `min_count`, or all that are in flight if that is fewer. After
        `timeout` seconds it returns what there is, which may be nothing.
        """
        self._engine.table.check_usable()
        config.whole_number("min_count", min_count, 0, self.num_envs)
        if timeout is not None:
            config.seconds("timeout", timeout, allow_zero=True)
        if not (in_flight := self._engine.table.pending_count):
            raise UsageError("No step is in flight: call send() first")
        return self._describe(self._engine.wait(min(min_count, in_flight), timeout))

    def fork(
        self, source: int, env_ids: Iterable[int], *, processes: Processes = "keep"
    ) -> tuple[Any, Info]:
        """Make these envs continue the episode of `source`, with its task and step count.

        Returns their observations and info, as `recv` would. `processes` is as in `Sandbox.fork`.
        """
        source, *picked = self._env_ids([source, *self._env_ids(env_ids)])
        if picked:
            self._engine.fork(source, picked, drop_processes=drops_processes(processes))
        observations, *_, info = self._describe(picked)
        return observations, info

    def save(
        self,
        url: StrPath,
        env_ids: Iterable[int] | None = None,
        *,
        state: Iterable[Any] | None = None,
        name: str = "",
    ) -> None:
        """Store these envs' episodes, or all, in a folder or at an fsspec URL. They play on.

        It happens whole or not at all, and leaves other envs as they were last saved. `state` has
        a value for each env, such as its messages, which `load` gives back as JSON would. Saves
        with different `name`s share a URL's images, and nothing else.
        """
        picked = self._all if env_ids is None else self._env_ids(env_ids)
        states = (
            [None] * len(picked) if state is None else self._listed("state", state, len(picked))
        )
        save(self._engine, url, name, dict(zip(picked, states, strict=True)))

    def load(
        self,
        url: StrPath,
        env_ids: Iterable[int] | None = None,
        *,
        tasks: Iterable[Task] | None = None,
        name: str = "",
    ) -> tuple[Any, Info]:
        """In place of `reset`: put these envs, or all, where they were when they were saved.

        Returns their observations and info as `recv` would, with `steps`, `done`, `state` and
        `lost_processes`. `tasks` are those that `reset` was given, if the env lacks them. Raises
        `FileNotFoundError` if nothing has been saved there.
        """
        picked = None if env_ids is None else self._env_ids(env_ids)
        loaded = load(self._engine, url, name, picked, tasks, continues_ids=True)
        observations, *_, info = self._describe(list(loaded))
        for key, kind in zip(Loaded._fields, (np.int64, np.bool_, object, object), strict=True):
            info[key] = np.fromiter((getattr(each, key) for each in loaded.values()), kind)
            info[f"_{key}"] = info["_task"].copy()
        return observations, info

    def sandbox(self, env_id: int) -> EpisodeSandbox:
        """The machine of that env's current episode, with exactly its policy's powers."""
        return self._engine.sandbox(*self._env_ids([env_id]))

    def render(self) -> Any:
        return tuple(map(self._buffer.frame, self._all)) if self.render_mode else None

    def close_extras(self, **kwargs: Any) -> None:
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _describe(self, picked: list[int]) -> Steps:
        env_ids = np.array(picked, np.int64)
        rewards, terminated, truncated, info = self._buffer.take_outcomes(env_ids)
        info["env_id"], info["_env_id"] = env_ids, info["_task"].copy()
        return self._buffer.observations(picked, copy=True), rewards, terminated, truncated, info

    def _actions(self, actions: Any, length: int) -> list[Any]:
        """A list of them, or a batch of a Dict space."""
        if isinstance(actions, Mapping) and isinstance(
            self.single_action_space, gymnasium.spaces.Dict
        ):
            columns = {
                key: self._listed(f"{key} of actions", column, length)
                for key, column in actions.items()
            }
            return [{key: column[at] for key, column in columns.items()} for at in range(length)]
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
            picked = list(map(operator.index, listed))
        except TypeError:
            raise ArgumentTypeError(f"env_ids must be whole numbers: {env_ids!r:.80}") from None
        if picked and (min(picked) < 0 or max(picked) >= self.num_envs):
            raise ArgumentError(f"Env ids run from 0 to {self.num_envs - 1}: {picked!r:.80}")
        if len(set(picked)) < len(picked):
            raise ArgumentError(f"An env id is repeated: {picked!r:.80}")
        return picked

    def _masked(self, mask: Any) -> list[int]:
        if not isinstance(mask, np.ndarray) or mask.dtype != np.bool_:
            raise ArgumentTypeError(f"reset_mask must be a NumPy array of bool: {mask!r:.80}")
        if mask.shape != (self.num_envs,) or not mask.any():
            raise ArgumentError(f"reset_mask must have shape ({self.num_envs},) and hold a True")
        return [int(env_id) for env_id in np.flatnonzero(mask)]

    def _starts(self, env_ids: list[int], seed: Any, chosen: Mapping[str, Any]) -> dict[int, Start]:
        """A single seed gives env `i` the seed `seed + i`."""
        if isinstance(seed, Iterable):
            seeds = [check_seed(each) for each in self._listed("seeds", seed, len(env_ids))]
        elif (first := check_seed(seed)) is None:
            seeds = [None] * len(env_ids)
        else:
            seeds = [check_seed(first + env_id) for env_id in env_ids]

        find, wanted = self._engine.options.find_task, chosen.get("task")
        if wanted is None or isinstance(wanted, Task | str):
            tasks = [None if wanted is None else find(wanted)] * len(env_ids)
        else:
            listed = self._listed("tasks", wanted, len(env_ids))
            tasks = [None if each is None else find(each) for each in listed]

        if isinstance(named := chosen.get("episode_id"), Iterable) and not isinstance(named, str):
            ids = list(map(check_episode_id, self._listed("episode ids", named, len(env_ids))))
        else:
            ids = [check_episode_id(named)] * len(env_ids)
        return dict(zip(env_ids, map(Start, seeds, tasks, ids), strict=True))
