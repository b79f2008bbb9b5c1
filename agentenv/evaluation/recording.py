"""Wrappers that write each finished episode of any Gymnasium env to a recording."""

import copy
import json
import os
from collections.abc import Iterable, Mapping
from typing import Any, SupportsFloat, overload

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from agentenv import config
from agentenv._storage import sha256_of
from agentenv.errors import ArgumentTypeError
from agentenv.evaluation.trajectories import Row, Writer, as_columns, finite_or_none
from agentenv.tasks.loading import TaskSet
from agentenv.vector.wrapper import OpenVectorWrapper

Info = dict[str, Any]

_FILES = ("tasks", "policy_file", "config", "vm_config")

# They change no episode, so a recording may be continued without them.
_INCIDENTAL = (
    "num_envs",
    "vectorization_mode",
    "autoreset_mode",
    "copy",
    "backend",
    "warm_spares",
    "render_mode",
)


def describe(spec: gymnasium.envs.registration.EnvSpec | None) -> Row:
    """What `replay` needs to make the env again, and the names of what cannot be stored."""
    options, left_out = {}, [wrapper.name for wrapper in spec.additional_wrappers] if spec else []
    hashes = {}  # A file may say something else when the recording is continued.
    for name, value in sorted(spec.kwargs.items()) if spec else ():
        value = value._root if isinstance(value, TaskSet) else value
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
    return {"env_id": spec and spec.id, "options": kept, "left_out": left_out} | (
        {"files": hashes} if hashes else {}
    )


class Episode:
    def __init__(
        self, writer: Writer, observation: Any, info: Info, seed: int | None = None
    ) -> None:
        self._writer = writer
        seed = info.get("seed", seed)
        self._about = {
            "task": str(info.get("task", "")),
            "seed": None if seed is None else int(seed),
        }
        self._steps: tuple[Row, ...] = ()  # shared with its forks
        self.add("", observation, 0)

    def add(self, action: Any, observation: Any, reward: SupportsFloat) -> None:
        seen = as_columns("observation", observation, self._writer.keep_frame)
        self._steps += (
            {**as_columns("action", action), **seen, "reward": finite_or_none(float(reward))},
        )

    def finish(self, truncated: bool, info: Info) -> Row:
        row = {
            **self._about,
            "reward": float(sum(step["reward"] or 0 for step in self._steps)),
            "success": bool(info.get("success", info.get("is_success", False))),
            "truncated": bool(truncated),
            "failure_reason": str(info.get("failure_reason") or ""),
            "error": str(info.get("error") or "").encode(errors="replace").decode(),
            "length": len(self._steps) - 1,
            "steps": self._steps,
        }
        self._writer.append("episodes", row)
        return row


class _Logging:
    _writer: Writer
    _fixes_options = "The recording has this env's options already: wrap first, and then record"

    def log(self, **scalars: SupportsFloat) -> None:
        """Keep the trainer's own figures, such as `loss=0.3`, beside the episodes."""
        for name, value in scalars.items():
            self._writer.append("scalars", {"name": name, "value": finite_or_none(float(value))})


class Recorder(_Logging, gymnasium.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: gymnasium.Env[Any, Any], writer: Writer) -> None:
        gymnasium.Wrapper.__init__(self, env)
        self._writer = writer
        self._episode: Episode | None = None

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        self._episode = None
        observation, info = self.env.reset(seed=seed, options=options)
        self._episode = Episode(self._writer, observation, info, seed)
        return observation, info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, Info]:
        step = observation, reward, terminated, truncated, info = self.env.step(action)
        if self._episode:
            self._episode.add(action, observation, reward)
            if terminated or truncated:
                self._episode.finish(truncated, info)
                self._episode = None
        return step

    def close(self) -> None:
        self._writer.close()
        super().close()


def _item(space: gymnasium.Space[Any], batch: Any, at: int) -> Any:
    """One env's share of a batch, or of a plain list."""
    if isinstance(space, gymnasium.spaces.Dict) and isinstance(batch, Mapping):
        return {key: _item(space[key], column, at) for key, column in batch.items()}
    if isinstance(space, gymnasium.spaces.Tuple) and isinstance(batch, tuple):
        return tuple(_item(sub, column, at) for sub, column in zip(space, batch, strict=True))
    return batch[at]


def info_of(info: Info, at: int) -> Info:
    """One env's share of a vector env's info."""
    present = (key for key in info if f"_{key}" in info and info[f"_{key}"][at])
    return {
        key: info_of(info[key], at) if isinstance(info[key], dict) else info[key][at]
        for key in present
    }


class VectorRecorder(_Logging, OpenVectorWrapper):
    """It has `send`, `recv` and `fork` too, for envs that have them."""

    def __init__(self, envs: VectorEnv, writer: Writer) -> None:
        OpenVectorWrapper.__init__(self, envs)
        self._writer = writer
        self._episodes: dict[int, Episode] = {}
        self._actions: dict[int, Any] = {}
        self._unseen: set[int] = set()  # in an episode whose start we missed

    def reset(self, *, seed: Any = None, options: Info | None = None) -> tuple[Any, Info]:
        mask = (options or {}).get("reset_mask")  # Gymnasium's own envs remove it.
        rows = range(self.num_envs) if mask is None else np.flatnonzero(mask).tolist()
        try:
            observations, info = self.env.reset(seed=seed, options=options)
        except BaseException as error:
            if not isinstance(error, ValueError | TypeError):  # Some of the rows may have started.
                self._unseen.update(rows)
            raise
        self._unseen.difference_update(rows)
        for row in rows:
            its_seed = seed[row] if np.ndim(seed) else None if seed is None else int(seed) + row
            seen = _item(self.single_observation_space, observations, row)
            self._episodes[row] = Episode(self._writer, seen, info_of(info, row), its_seed)
        return observations, info

    def step(self, actions: Any) -> Any:
        steps = self.env.step(actions)
        self._note_actions(actions, range(self.num_envs))
        self._note_steps(steps, range(self.num_envs))
        return steps

    def send(self, actions: Any, env_ids: Iterable[int] | None = None) -> None:
        rows = list(range(self.num_envs) if env_ids is None else env_ids)
        self.env.send(actions, rows)
        self._note_actions(actions, map(int, rows))

    def recv(self, min_count: int = 1, timeout: float | None = None) -> Any:
        steps = self.env.recv(min_count, timeout)
        self._note_steps(steps, steps[4]["env_id"].tolist())
        return steps

    def fork(self, source: int, env_ids: Iterable[int], **options: Any) -> Any:
        observations, info = self.env.fork(source, env_ids, **options)
        for row in info["env_id"].tolist():
            if source in self._unseen:
                self._unseen.add(row)
            else:
                self._unseen.discard(row)
                self._episodes[row] = copy.copy(self._episodes[source])
        return observations, info

    def _note_actions(self, actions: Any, rows: Iterable[int]) -> None:
        for at, row in enumerate(rows):
            self._actions[row] = copy.deepcopy(_item(self.single_action_space, actions, at))

    def _note_steps(self, steps: Any, rows: Iterable[int]) -> None:
        observations, rewards, terminated, truncated, infos = steps
        for at, row in enumerate(rows):
            seen = _item(self.single_observation_space, observations, at)
            if row in self._unseen:
                if terminated[at] or truncated[at]:
                    self._unseen.remove(row)
                    self._move_on(row, seen, info_of(infos, at))
            elif not (episode := self._episodes.get(row)):  # This step was its reset.
                self._episodes[row] = Episode(self._writer, seen, info_of(infos, at))
            elif not (terminated[at] or truncated[at]):
                episode.add(self._actions[row], seen, rewards[at])
            else:
                info = info_of(infos, at)
                episode.add(self._actions[row], info.get("final_obs", seen), rewards[at])
                episode.finish(truncated[at], info.get("final_info", info))
                self._move_on(row, seen, info)

    def _move_on(self, row: int, seen: Any, info: Info) -> None:
        self._episodes.pop(row, None)
        if self.autoreset_mode is AutoresetMode.SAME_STEP:
            self._episodes[row] = Episode(self._writer, seen, info)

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
