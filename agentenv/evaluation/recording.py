"""Wrappers that write the episodes of any Gymnasium env, or of a pool, to a recording."""

import copy
import functools
import json
import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self, SupportsFloat, overload

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from agentenv._host import config
from agentenv._host.storage import sha256_of
from agentenv.engine.engine import Engine
from agentenv.engine.local import allow_envs
from agentenv.engine.vector.env import MachineVectorEnv
from agentenv.engine.vector.single import MachineEnv, engine_of
from agentenv.engine.vector.wrapper import OpenVectorWrapper, OpenWrapper
from agentenv.envs.pool.lender import Lending, lender_of
from agentenv.envs.pool.pool import Pool
from agentenv.envs.registration import is_registered
from agentenv.errors import AgentEnvError, ArgumentTypeError, UsageError
from agentenv.evaluation.async_recording import AsyncPoolRecorder
from agentenv.evaluation.info_columns import STEP_KEYS, as_integer
from agentenv.evaluation.recorded_episode import (
    Info,
    RecordedEpisode,
    Seat,
    SingleRecord,
    after_load,
)
from agentenv.evaluation.trajectories import Row, Writer
from agentenv.tasks.loading import files_of

_FILES = ("tasks", "policy_file", "config", "vm_config")

# They change no episode, so a recording may be continued without them.
_INCIDENTAL = (
    "num_envs",
    "vectorization_mode",
    "autoreset_mode",
    "copy",
    "backend",
    "warm_spares",
    "reward_workers",
    "group_size",
    "render_mode",
)


def describe(spec: gymnasium.envs.registration.EnvSpec | None) -> Row:
    """What `replay` needs to make the env again, and the names of what cannot be stored."""
    options, left_out = {}, [wrapper.name for wrapper in spec.additional_wrappers] if spec else []
    hashes = {}  # A file may say something else when the recording is continued.
    given = dict(spec.kwargs) if spec else {}
    if spec and spec.max_episode_steps and is_registered(spec.id):  # from Gymnasium's TimeLimit
        limit = spec.max_episode_steps
        given["max_episode_steps"] = min(limit, given.get("max_episode_steps") or limit)
    for name, value in sorted(given.items()):
        if (files := files_of(value)) and files.source:
            value = files.source.path or value
        if name in _FILES and isinstance(value, str | os.PathLike) and os.path.exists(value):
            value = config.as_path(name, value)
            if value.is_file():
                hashes[name] = sha256_of(value)
        try:
            if value is not None or name != "tasks":
                options[name] = json.loads(json.dumps(value, default=os.fspath))
        except (TypeError, ValueError):
            left_out.append(name)
    kept = {name: value for name, value in options.items() if name not in _INCIDENTAL}
    about = {"env_id": spec and spec.id, "options": kept, "left_out": left_out}
    return about | {"files": hashes} if hashes else about


def _engine_in(env: Any) -> Engine | None:
    """Another library's env has none."""
    return engine_of(env) if isinstance(env.unwrapped, MachineEnv | MachineVectorEnv) else None


class _Logging:
    _writer: Writer
    _fixes_options = "The recording has this env's options already: wrap first, and then record"

    def log(self, **scalars: SupportsFloat) -> None:
        """Keep the trainer's own figures, such as `loss=0.3`, beside the episodes."""
        self._writer.log(scalars)


class Recorder(_Logging, OpenWrapper):
    """Records a single env. One that `is_borrowed` shares its writer with the pool's others."""

    def __init__(
        self, env: gymnasium.Env[Any, Any], writer: Writer, *, is_borrowed: bool = False
    ) -> None:
        OpenWrapper.__init__(self, env)
        self._writer, self._is_borrowed = writer, is_borrowed
        self._record = SingleRecord(writer, _engine_in(env))

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        with self._record.replacing() as began:
            observation, info = self.env.reset(seed=seed, options=options)
        self._record.start(observation, info, began, seed)
        return observation, info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, Info]:
        began, step = time.monotonic(), self.env.step(action)
        self._record.add(action, step, began)
        return step

    def load(self, url: config.StrPath, **options: Any) -> tuple[Any, Info]:
        """The episode continues its record from the moment of the save."""
        with self._record.replacing():
            observation, info = super().load(url, **options)
        self._record.load(observation, info)
        return observation, info

    def close(self) -> None:
        self._record.close()
        if not self._is_borrowed:
            self._writer.close()
        super().close()


class PoolRecorder(_Logging):
    """Records every env that it lends."""

    def __init__(self, pool: Pool, writer: Writer) -> None:
        self._pool, self._writer = pool, writer

    def acquire(self, timeout: float | None = None) -> Recorder:
        return Recorder(self._pool.acquire(timeout), self._writer, is_borrowed=True)

    def release(self, env: gymnasium.Env[Any, Any]) -> None:
        self._pool.release(env.env if isinstance(env, Recorder) else env)
        env.close()

    def close(self) -> None:
        self._writer.close()
        self._pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def item_of(space: gymnasium.Space[Any], batch: Any, at: int) -> Any:
    """One env's share of a batch, or of a plain list."""
    if isinstance(space, gymnasium.spaces.Dict) and isinstance(batch, Mapping):
        return {key: item_of(space[key], column, at) for key, column in batch.items()}
    if isinstance(space, gymnasium.spaces.Tuple) and isinstance(batch, tuple):
        return tuple(item_of(sub, column, at) for sub, column in zip(space, batch, strict=True))
    return batch[at]


def info_of(info: Info, at: int) -> Info:
    """One env's share of a vector env's info."""
    present = (key for key in info if f"_{key}" in info and info[f"_{key}"][at])
    return {
        key: info_of(info[key], at) if isinstance(info[key], dict) else info[key][at]
        for key in present
    }


def _step_info_of(info: Info, at: int) -> Info:
    """Only what a step stores, since this runs for every env at every step."""
    masks = ((key, info.get(f"_{key}")) for key in STEP_KEYS)
    return {key: info[key][at] for key, mask in masks if mask is not None and mask[at]}


def _for_each(env_ids: Iterable[int], note: Callable[[int, int], None]) -> None:
    """`note` takes a place in the batch, and its env. The first error waits until all are noted."""
    errors = []
    for at, env_id in enumerate(env_ids):
        try:
            note(at, env_id)
        except AgentEnvError as error:
            errors.append(error)
    if errors:
        raise errors[0]


class VectorRecorder(_Logging, OpenVectorWrapper):
    """It has `async_reset`, `send`, `recv`, `fork`, `save` and `load`, for envs that have them.

    If a step cannot be written, the error is raised once the other envs' steps are noted.
    """

    def __init__(self, envs: VectorEnv, writer: Writer) -> None:
        OpenVectorWrapper.__init__(self, envs)
        allow_envs(self.num_envs)  # Each episode's journal is an open file.
        self._writer, self._inner_engine = writer, _engine_in(envs)
        # None for an episode that is not recorded. An env that is missing is about to start one.
        self._episodes: dict[int, RecordedEpisode | None] = {}
        self._actions: dict[int, Any] = {}
        self._sent_at: dict[int, float] = {}
        self._next_groups: dict[int, str] = {}  # One that a reset made has no number in the info.

    def reset(self, *, seed: Any = None, options: Info | None = None) -> tuple[Any, Info]:
        mask = (options or {}).get("reset_mask")  # Gymnasium's own envs remove it.
        env_ids = range(self.num_envs) if mask is None else np.flatnonzero(mask).tolist()
        began = time.monotonic()
        try:
            observations, info = self.env.reset(seed=seed, options=options)
        except BaseException as error:
            if not isinstance(error, ValueError | TypeError):  # Some of the envs may have started.
                for env_id in env_ids:
                    self._drop(env_id)
            raise
        seconds = time.monotonic() - began
        self._note_groups(env_ids, options)

        def begin(_: int, env_id: int) -> None:
            its_seed = (
                seed[env_id] if np.ndim(seed) else None if seed is None else int(seed) + env_id
            )
            seen = item_of(self.single_observation_space, observations, env_id)
            self._begin(env_id, seen, info_of(info, env_id), seconds, its_seed)

        _for_each(env_ids, begin)
        return observations, info

    def async_reset(
        self, env_ids: Iterable[int] | None = None, *, seed: Any = None, options: Info | None = None
    ) -> None:
        listed = None if env_ids is None else list(env_ids)
        began = time.monotonic()
        self._inner("async_reset")(listed, seed=seed, options=options)
        picked = range(self.num_envs) if listed is None else listed
        self._note_groups(picked, options)
        for env_id in picked:
            self._drop(env_id)
            del self._episodes[env_id]
            self._sent_at[env_id] = began

    def step(self, actions: Any) -> Any:
        began = time.monotonic()
        steps = self.env.step(actions)
        note = functools.partial(self._note_step, steps, time.monotonic())
        self._note_actions(actions, range(self.num_envs), began)
        _for_each(range(self.num_envs), note)
        return steps

    def send(self, actions: Any, env_ids: Iterable[int] | None = None) -> None:
        listed = list(range(self.num_envs) if env_ids is None else env_ids)
        began = time.monotonic()
        self._inner("send")(actions, listed)
        self._note_actions(actions, map(int, listed), began)

    def recv(self, min_count: int = 1, timeout: float | None = None) -> Any:
        steps = self._inner("recv")(min_count, timeout)
        note = functools.partial(self._note_step, steps, time.monotonic())
        _for_each(steps[4]["env_id"].tolist(), note)
        return steps

    def fork(self, source: int, env_ids: Iterable[int], **options: Any) -> Any:
        observations, info = self._inner("fork")(source, env_ids, **options)
        episode = self._episodes.get(source)

        def clone(_: int, env_id: int) -> None:
            self._drop(env_id)
            if episode and episode.is_open:
                self._episodes[env_id] = fork = episode.fork(self._seat(env_id))
                fork.start(None, 0)

        _for_each(info["env_id"].tolist(), clone)
        return observations, info

    def load(
        self, url: config.StrPath, env_ids: Iterable[int] | None = None, **options: Any
    ) -> Any:
        """Each episode continues its record from the moment of the save."""
        load, engine = self._inner("load"), self._inner_engine
        if not engine:
            raise UsageError("Only an env of agentenv's can be loaded into a recording")
        engine.loaded_places = {}
        try:
            observations, info = load(url, env_ids, **options)
        finally:  # It may have refused, or have got only part of the way.
            for env_id in engine.loaded_places:
                self._drop(env_id)
        after_load(self._writer, engine, loaded := info["env_id"].tolist())

        def resume(at: int, env_id: int) -> None:
            self._episodes.pop(env_id, None)
            self._next_groups.pop(env_id, None)
            if not info["done"][at]:
                episode = RecordedEpisode.loaded(
                    self._writer, self._seat(env_id), info_of(info, at)
                )
                self._episodes[env_id] = episode
                episode.start(item_of(self.single_observation_space, observations, at), 0)

        _for_each(loaded, resume)
        return observations, info

    def _note_groups(self, env_ids: Sequence[int], options: Info | None) -> None:
        size = as_integer((options or {}).get("group_size")) or 1
        for at, env_id in enumerate(env_ids):
            if not at % size:
                name = self._writer.new_name() if size > 1 else ""
            self._next_groups[env_id] = name

    def _note_actions(self, actions: Any, env_ids: Iterable[int], sent_at: float) -> None:
        space = self.single_action_space
        for at, env_id in enumerate(env_ids):
            self._sent_at[env_id] = sent_at
            action = item_of(space, actions, at)
            self._actions[env_id] = action if type(action) is str else copy.deepcopy(action)

    def _drop(self, env_id: int) -> None:
        if last := self._episodes.get(env_id):
            last.close()
        self._episodes[env_id] = None

    def _seat(self, env_id: int) -> Seat:
        return Seat(self._inner_engine, env_id)

    def _begin(
        self, env_id: int, seen: Any, info: Info, seconds: float, seed: int | None = None
    ) -> None:
        self._drop(env_id)
        group = self._next_groups.pop(env_id, "")
        episode = RecordedEpisode.new(self._writer, self._seat(env_id), info, seed, group=group)
        self._episodes[env_id] = episode
        episode.start(seen, seconds)

    def _note_step(self, steps: Any, now: float, at: int, env_id: int) -> None:
        if self._inner_engine:  # `step` waits for the slowest env.
            now = self._inner_engine.table.ready_at[env_id]
        seconds = now - self._sent_at.get(env_id, now)
        observations, rewards, terminated, truncated, infos = steps
        seen = item_of(self.single_observation_space, observations, at)
        if env_id not in self._episodes:  # This step was its reset.
            self._begin(env_id, seen, info_of(infos, at), seconds)
            return
        episode, action = self._episodes[env_id], self._actions.get(env_id)
        if not (terminated[at] or truncated[at]):
            if episode:
                episode.add(action, seen, rewards[at], _step_info_of(infos, at), seconds)
            return
        info = info_of(infos, at)
        try:
            if episode:
                last_seen, last_info = info.get("final_obs", seen), info.get("final_info", info)
                episode.finish(action, last_seen, rewards[at], truncated[at], last_info, seconds)
        finally:
            del self._episodes[env_id]
            if self.autoreset_mode is AutoresetMode.SAME_STEP:
                self._begin(env_id, seen, info, 0)  # The last step's time includes it.

    def close(self, **kwargs: Any) -> None:
        self._writer.close()
        self.env.close(**kwargs)


@overload
def record(env: VectorEnv, path: config.StrPath) -> VectorRecorder: ...
@overload
def record(env: gymnasium.Env[Any, Any], path: config.StrPath) -> Recorder: ...
@overload
def record(env: Pool, path: config.StrPath) -> PoolRecorder: ...  # type: ignore[overload-overlap]
@overload
def record(env: Lending, path: config.StrPath) -> AsyncPoolRecorder: ...
def record(env: Any, path: config.StrPath) -> Any:
    """Wrap any env, vector env, `Pool` or `aio.Pool`. Its episodes go to the folder at `path`."""
    folder = config.as_path("path", path)

    def open_writer(spec: Any) -> Writer:
        return Writer(folder, describe(spec))

    if isinstance(env, VectorEnv):
        return VectorRecorder(env, open_writer(env.spec))
    if isinstance(env, gymnasium.Env):
        return Recorder(env, open_writer(env.spec))
    if isinstance(env, Pool) and (lender := lender_of(env)):
        return PoolRecorder(env, open_writer(lender.spec))
    if isinstance(env, Lending):
        return AsyncPoolRecorder(env, open_writer)
    raise ArgumentTypeError(f"Only a Gymnasium env or a pool can be recorded, not {env!r:.80}")
