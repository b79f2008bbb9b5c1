"""Numbers in and out of a text env, for trainers that have no language model."""

import re
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import VectorEnv
from gymnasium.vector.utils import batch_space
from numpy.typing import NDArray

from agentenv._host import config
from agentenv._host.config import StrPath
from agentenv.engine.spaces import AnyText, join
from agentenv.engine.vector.wrapper import OpenVectorWrapper, OpenWrapper
from agentenv.errors import ArgumentError, ArgumentTypeError


class _Codec:
    def __init__(self, commands: Sequence[str], features: int) -> None:
        self._commands = config.texts("commands", commands)
        self._features = config.whole_number("features", features, 1, 1 << 20)
        if not self._commands:
            raise ArgumentError("commands is empty")
        self.action_space = gymnasium.spaces.Discrete(len(self._commands))
        self.observation_space = gymnasium.spaces.Box(0, 1, (features,))

    def command(self, action: Any) -> str:
        number = action.item() if isinstance(action, np.ndarray) else action
        return self._commands[config.whole_number("an action", number, 0, len(self._commands) - 1)]

    def words(self, text: str) -> NDArray[np.float32]:
        """1 where a word of the text falls. Unlike `hash`, CRC-32 is the same in every process."""
        vector = np.zeros(self._features, np.float32)
        words = re.findall(r"\w+", text)
        vector[[zlib.crc32(word.encode()) % self._features for word in words]] = 1
        return vector


class _Numeric(OpenWrapper):
    def __init__(self, env: gymnasium.Env[Any, Any], codec: _Codec) -> None:
        super().__init__(env)
        self._codec = codec
        self.observation_space, self.action_space = codec.observation_space, codec.action_space

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        text, info = self.env.reset(seed=seed, options=options)
        return self._codec.words(text), info

    def step(self, action: Any) -> Any:
        text, *rest = self.env.step(self._codec.command(action))
        return self._codec.words(text), *rest

    def load(self, url: StrPath, **options: Any) -> Any:
        text, info = super().load(url, **options)
        return self._codec.words(text), info


class _NumericVector(OpenVectorWrapper):
    def __init__(self, envs: VectorEnv, codec: _Codec) -> None:
        super().__init__(envs)
        self._codec = codec
        self.single_observation_space = codec.observation_space
        self.single_action_space = codec.action_space
        self.observation_space = batch_space(codec.observation_space, self.num_envs)
        self.action_space = batch_space(codec.action_space, self.num_envs)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        texts, info = self.env.reset(seed=seed, options=options)
        return self._words(texts), info

    def step(self, actions: Any) -> Any:
        return self._observe(*self.env.step([self._codec.command(action) for action in actions]))

    def send(self, actions: Any, env_ids: Iterable[int] | None = None) -> None:
        """As in the env itself, an action that an autoreset ignores may be None."""
        commands = [None if each is None else self._codec.command(each) for each in actions]
        super().send(commands, env_ids)

    def recv(self, min_count: int = 1, timeout: float | None = None) -> Any:
        return self._observe(*self._inner("recv")(min_count, timeout))

    def fork(self, source: int, env_ids: Iterable[int], **options: Any) -> Any:
        texts, info = self._inner("fork")(source, env_ids, **options)
        return self._words(texts), info

    def load(self, url: StrPath, env_ids: Iterable[int] | None = None, **options: Any) -> Any:
        texts, info = super().load(url, env_ids, **options)
        return self._words(texts), info

    def _observe(self, texts: Sequence[str], *rest: Any) -> Any:
        info = rest[-1]
        for at in np.flatnonzero(info.get("_final_obs", ())):
            info["final_obs"][at] = self._codec.words(info["final_obs"][at])
        return self._words(texts), *rest

    def _words(self, texts: Sequence[str]) -> Any:
        return join(self.single_observation_space, list(map(self._codec.words, texts)))


def numeric(env: Any, commands: Sequence[str], features: int = 256) -> Any:
    """Wrap a text env or vector env: an action picks a command, and an observation marks words."""
    is_vector = isinstance(env, VectorEnv)
    space = getattr(env, "single_observation_space" if is_vector else "observation_space", None)
    if not isinstance(space, AnyText):
        raise ArgumentTypeError(
            'numeric needs an env whose observations are text: try observe="text"'
        )
    codec = _Codec(commands, features)
    return _NumericVector(env, codec) if is_vector else _Numeric(env, codec)
