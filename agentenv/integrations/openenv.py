"""A pool behind OpenEnv's server, with a machine for each connection. See `agentenv serve`."""

import base64
import functools
import io
import secrets
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from openenv.core.env_server import Action, Environment, Observation, State
from openenv.core.env_server.http_server import create_fastapi_app
from PIL import Image
from pydantic import Field

from agentenv.envs.pool.pool import Pool
from agentenv.errors import UsageError
from agentenv.evaluation.trajectories import is_frame
from agentenv.integrations.episodes import reward_of

_ACQUIRE_TIMEOUT = 50  # OpenEnv's client waits 60 s for a reply.
_SHOWN = ("task", "exit_code", "timed_out", "cut_bytes", "length", "success", "failure_reason")
_FAULT = "A fault ended the episode. The state's info says why."


class MachineAction(Action):  # type: ignore[misc]
    """An action, as OpenEnv's clients send it."""

    action: str | int | dict[str, Any] = Field(description="As the env's `step` takes it")


class MachineObservation(Observation):  # type: ignore[misc]
    """A step's result, as OpenEnv's clients get it."""

    output: Any = Field(description="The env's observation. A picture is a data: URL.")
    truncated: bool = False
    info: dict[str, Any] = Field(description="What a model may see. The state has all of it.")


def _as_json(value: Any) -> Any:
    if is_frame(value):
        Image.fromarray(value).save(png := io.BytesIO(), "PNG", compress_level=3)
        return f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
    if isinstance(value, Mapping):
        return {key: _as_json(item) for key, item in value.items()}
    if isinstance(value, str):  # A lone surrogate would not go into UTF-8.
        return value.encode(errors="replace").decode()
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def _shown(info: Mapping[str, Any]) -> Any:
    """Clients put whole observations in prompts. An error may quote the verifier or the set-up."""
    shown = {key: info[key] for key in _SHOWN if key in info}
    return _as_json(shown | {"error": _FAULT if info["error"] else ""})


class Session(Environment):  # type: ignore[misc]
    """The server makes one for every request too, so it borrows an env only at a reset."""

    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(self, pool: Pool) -> None:
        super().__init__()
        self._pool = pool
        self._env: gymnasium.Env[Any, Any] | None = None
        self._state = State()

    @property
    def state(self) -> State:
        return self._state

    def reset(
        self, seed: int | None = None, episode_id: str | None = None, task: str | None = None
    ) -> MachineObservation:
        self._env = self._env or self._pool.acquire(_ACQUIRE_TIMEOUT)
        output, info = self._env.reset(seed=seed, options={"task": task})
        self._state = State(episode_id=episode_id or secrets.token_hex(16), info=_as_json(info))
        return MachineObservation(output=_as_json(output), info=_shown(info))

    def step(self, action: MachineAction) -> MachineObservation:
        if not self._env:
            raise UsageError("An episode lasts for one connection to /ws, and starts with a reset")
        output, reward, terminated, truncated, info = self._env.step(action.action)
        self._state.step_count += 1
        self._state.info = _as_json(info)
        return MachineObservation(
            output=_as_json(output),
            reward=reward_of(reward, info),
            done=terminated or truncated,
            truncated=truncated,
            info=_shown(info),
        )

    def close(self) -> None:
        if self._env:
            self._env.close()


def _app_for(pool: Pool, max_sessions: int) -> Any:
    return create_fastapi_app(
        functools.partial(Session, pool),
        MachineAction,
        MachineObservation,
        max_concurrent_envs=max_sessions,
        env_name="agentenv",
    )
