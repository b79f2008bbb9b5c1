"""Wrappers that write each finished episode of any Gymnasium env to a recording."""

import copy
import functools
import itertools
import json
import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, SupportsFloat, overload

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from agentenv._host import config
from agentenv._host.storage import sha256_of
from agentenv.engine.vector.env import MachineVectorEnv
from agentenv.engine.vector.single import MachineEnv, engine_of
from agentenv.engine.vector.wrapper import OpenVectorWrapper
from agentenv.envs.registration import is_registered
from agentenv.errors import AgentEnvError, ArgumentTypeError
from agentenv.evaluation.info_columns import (
    STEP_KEYS,
    as_integer,
    as_text,
    outcome_columns,
    step_columns,
)
from agentenv.evaluation.trajectories import Row, Writer, as_columns, finite_or_none
from agentenv.tasks.loading import files_of

Info = dict[str, Any]

_STEP_KEYS_AND_MASKS = (*STEP_KEYS, *(f"_{key}" for key in STEP_KEYS))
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


class RecordedEpisode:
    """The steps of an episode, until it is written at its end.

    `seconds` is how long the reset or a step took, with any grading.
    """

    def __init__(
        self, writer: Writer, observation: Any, info: Info, seconds: float, seed: int | None = None
    ) -> None:
        self._writer = writer
        self._about = {
            "task": str(info.get("task", "")),
            "seed": as_integer(info.get("seed", seed)),
        }
        # Every env counts its groups from 0, so the writer's id tells them apart.
        group = info.get("group")
        is_grouped = isinstance(group, int | np.integer | str) and group != ""
        self.group = as_text(f"{writer.id}:{group}") if is_grouped else ""
        self.id = ""
        self._steps: tuple[Row, ...] = ()  # shared with its forks
        self.add("", observation, 0, {}, seconds)

    def add(
        self, action: Any, observation: Any, reward: SupportsFloat, info: Info, seconds: float
    ) -> None:
        step = {
            **as_columns("action", action),
            **as_columns("observation", observation, self._writer.keep_frame),
            "reward": finite_or_none(float(reward)),
            **step_columns(info),
            "seconds": round(float(seconds), 6),
        }
        self._steps += (step,)

    def finish(self, truncated: bool, info: Info) -> Row:
        row = {
            **self._about,
            "episode_id": self.id,
            "group": self.group,
            "reward": float(sum(step["reward"] or 0 for step in self._steps)),
            "truncated": bool(truncated),
            **outcome_columns(info),
            "length": len(self._steps) - 1,
            "steps": self._steps,
        }
        self._writer.append("episodes", row)
        return row


def episode_id_of(env: Any, env_id: int = 0) -> str:
    """Another library's env has none."""
    is_ours = isinstance(env.unwrapped, MachineEnv | MachineVectorEnv)
    return engine_of(env).episode_id(env_id) if is_ours else ""


class _Logging:
    _writer: Writer
    _fixes_options = "The recording has this env's options already: wrap first, and then record"

    def log(self, **scalars: SupportsFloat) -> None:
        """Keep the trainer's own figures, such as `loss=0.3`, beside the episodes."""
        for name, value in scalars.items():
            self._writer.append("scalars", {"name": name, "value": finite_or_none(float(value))})


class Recorder(_Logging, gymnasium.Wrapper[Any, Any, Any, Any]):
    """Records a single env."""

    def __init__(self, env: gymnasium.Env[Any, Any], writer: Writer) -> None:
        gymnasium.Wrapper.__init__(self, env)
        self._writer = writer
        self._episode: RecordedEpisode | None = None

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        self._episode, began = None, time.monotonic()
        observation, info = self.env.reset(seed=seed, options=options)
        seconds = time.monotonic() - began
        self._episode = RecordedEpisode(self._writer, observation, info, seconds, seed)
        self._episode.id = episode_id_of(self.env)
        return observation, info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, Info]:
        began = time.monotonic()
        step = observation, reward, terminated, truncated, info = self.env.step(action)
        episode, self._episode = self._episode, None  # If a write fails, it is dropped.
        if episode:
            episode.add(action, observation, reward, info, time.monotonic() - began)
            if terminated or truncated:
                episode.finish(truncated, info)
            else:
                self._episode = episode
        return step

    def close(self) -> None:
        self._writer.close()
        super().close()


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
    return info_of({key: info[key] for key in _STEP_KEYS_AND_MASKS if key in info}, at)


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
    """It has `async_reset`, `send`, `recv` and `fork` too, for envs that have them.

    An episode with a step that cannot be written is dropped, and the error is raised once the
    other envs' steps are noted.
    """

    def __init__(self, envs: VectorEnv, writer: Writer) -> None:
        OpenVectorWrapper.__init__(self, envs)
        self._writer = writer
        # None for an episode that is not recorded. An env that is missing is about to start one.
        self._episodes: dict[int, RecordedEpisode | None] = {}
        self._actions: dict[int, Any] = {}
        self._sent_at: dict[int, float] = {}
        # Forks, and groups made by one reset, have no number in the info.
        self._group_names = (f"{writer.id}/{number}" for number in itertools.count())
        self._next_groups: dict[int, str] = {}

    def reset(self, *, seed: Any = None, options: Info | None = None) -> tuple[Any, Info]:
        mask = (options or {}).get("reset_mask")  # Gymnasium's own envs remove it.
        env_ids = range(self.num_envs) if mask is None else np.flatnonzero(mask).tolist()
        began = time.monotonic()
        try:
            observations, info = self.env.reset(seed=seed, options=options)
        except BaseException as error:
            if not isinstance(error, ValueError | TypeError):  # Some of the envs may have started.
                self._episodes.update(dict.fromkeys(env_ids))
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
            self._episodes.pop(env_id, None)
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
        for env_id in info["env_id"].tolist():
            if (episode := self._episodes.get(source)) and not episode.group:
                episode.group = next(self._group_names)
            self._episodes[env_id] = clone = copy.copy(episode)
            if clone:
                clone.id = episode_id_of(self.env, env_id)
        return observations, info

    def _note_groups(self, env_ids: Sequence[int], options: Info | None) -> None:
        size = as_integer((options or {}).get("group_size")) or 1
        for at, env_id in enumerate(env_ids):
            if not at % size:
                name = next(self._group_names) if size > 1 else ""
            self._next_groups[env_id] = name

    def _note_actions(self, actions: Any, env_ids: Iterable[int], sent_at: float) -> None:
        for at, env_id in enumerate(env_ids):
            self._sent_at[env_id] = sent_at
            self._actions[env_id] = copy.deepcopy(item_of(self.single_action_space, actions, at))

    def _begin(
        self, env_id: int, seen: Any, info: Info, seconds: float, seed: int | None = None
    ) -> None:
        self._episodes[env_id], group = None, self._next_groups.pop(env_id, "")
        episode = self._episodes[env_id] = RecordedEpisode(self._writer, seen, info, seconds, seed)
        episode.group, episode.id = episode.group or group, episode_id_of(self.env, env_id)

    def _note_step(self, steps: Any, now: float, at: int, env_id: int) -> None:
        if isinstance(self.env.unwrapped, MachineVectorEnv):  # `step` waits for the slowest env.
            now = engine_of(self.env).table.ready_at[env_id]
        seconds = now - self._sent_at.get(env_id, now)
        observations, rewards, terminated, truncated, infos = steps
        seen = item_of(self.single_observation_space, observations, at)
        if env_id not in self._episodes:  # This step was its reset.
            self._begin(env_id, seen, info_of(infos, at), seconds)
            return
        episode, self._episodes[env_id] = self._episodes[env_id], None
        if not (terminated[at] or truncated[at]):
            if episode:
                info = _step_info_of(infos, at)
                episode.add(self._actions[env_id], seen, rewards[at], info, seconds)
                self._episodes[env_id] = episode
            return
        info = info_of(infos, at)
        try:
            if episode:
                last_seen, last_info = info.get("final_obs", seen), info.get("final_info", info)
                episode.add(self._actions[env_id], last_seen, rewards[at], last_info, seconds)
                episode.finish(truncated[at], last_info)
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
def record(env: Any, path: config.StrPath) -> Recorder | VectorRecorder:
    """Wrap any env or vector env, so that each finished episode goes to the folder at `path`."""
    if not isinstance(env, gymnasium.Env | VectorEnv):
        raise ArgumentTypeError(f"Only a Gymnasium env can be recorded, not {env!r:.80}")
    writer = Writer(config.as_path("path", path), describe(env.spec))
    return VectorRecorder(env, writer) if isinstance(env, VectorEnv) else Recorder(env, writer)
