"""An episode as an env of SkyRL-gym, which importing this registers. It needs the extra `skyrl`."""

import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any

import gymnasium
import skyrl_gym
from omegaconf import OmegaConf
from skyrl_gym.envs.base_text_env import BaseTextEnv

from agentenv.engine.spaces import AnyText
from agentenv.envs.registration import make
from agentenv.errors import ArgumentTypeError, MachineError, TaskError, UsageError
from agentenv.integrations.rows import seed_of

_Messages = list[dict[str, str]]

_FORMAT = (
    "End each reply with one command between <command> and </command>, and you will get its "
    "output. When the task is done, run `submit`, or `submit ANSWER` if it asks for one."
)
_NO_COMMAND = f"Your reply had no command. {_FORMAT}"


class Rollout(BaseTextEnv):  # type: ignore[misc]
    """`env_config` has `env_id` and the options of `agentenv.make`. `extras` is a dataset's row."""

    def __init__(self, env_config: Any = None, extras: Mapping[str, Any] | None = None) -> None:
        super().__init__()
        self._options = _read_options(env_config)
        self._options.setdefault("warm_spares", False)  # There is no next episode.
        self._env_id = self._options.pop("env_id", "Terminal-v0")
        self._row = dict(extras or {})
        # The env counts the turns, as it grades at its limit whatever became of `submit`.
        limits = self._row.pop("max_turns", None), self._options.get("max_episode_steps")
        if given := [limit for limit in limits if limit is not None]:
            self._options["max_episode_steps"] = min(given)
        self._env: gymnasium.Env[Any, Any] | None = None
        self._reward, self._commands = 0.0, 0
        self._info: dict[str, Any] = {}
        self._is_over = False

    def init(self, prompt: _Messages) -> tuple[_Messages, dict[str, Any]]:
        """The machine starts here: the trainer runs this on a thread, but not the constructor."""
        self.close()
        self.turns, self._reward, self._commands, self._is_over = 0, 0.0, 0, False
        self._env = env = make(self._env_id, **self._options)
        try:
            if not isinstance(env.observation_space, AnyText):
                raise ArgumentTypeError(
                    'SkyRL needs observations that are text: pass observe="text"'
                )
            seed = seed_of(self._row | {"prompt": prompt})
            instruction, info = env.reset(seed=seed, options={"task": self._row.get("task")})
        except (MachineError, TaskError) as error:  # Raising would end the whole run.
            reason = "setup_fault" if isinstance(error, TaskError) else "machine_fault"
            self._info = {"success": False, "failure_reason": reason, "error": str(error)}
            self._end()
            return _add_to(prompt, "The episode is over."), self._info
        except BaseException:
            self.close()
            raise
        self._info = dict(info)
        return _add_to(prompt, f"{instruction}\n\n{_FORMAT}"), self._info

    def step(self, action: str) -> dict[str, Any]:
        """The last turn gets all of the reward: with a custom chat template, no other counts."""
        if self._is_over:
            return {"observations": [], "reward": 0.0, "done": True, "metadata": self._info}
        if not self._env:
            raise UsageError("The env has no episode: call `init` first")
        command = _find_command(action)
        output, reward, terminated, truncated, info = self._env.step(command)
        self.turns += 1
        self._commands += bool(command)
        self._reward = 0.0 if info["error"] else self._reward + float(reward)
        self._info = dict(info)
        if terminated or truncated:
            self._end()
        content = (output or "(no output)") if command else _NO_COMMAND
        return {
            "observations": [] if self._is_over else [{"role": "user", "content": content}],
            "reward": self._reward if self._is_over else 0.0,
            "done": self._is_over,
            "metadata": self._info,
        }

    def get_metrics(self) -> dict[str, Any]:
        return {
            "success": bool(self._info.get("success")),
            "fault": bool(self._info.get("error")),
            "unfinished": not self._is_over,  # Out of tokens, the trainer stops without a step.
            "turns": self.turns,
            "turns_without_command": self.turns - self._commands,
        }

    def close(self) -> None:
        env, self._env = self._env, None
        if env:
            env.close()

    def _end(self) -> None:
        self._is_over = True
        self.close()
        if error := self._info["error"]:  # SkyRL cannot leave a rollout out.
            warnings.warn(f"A fault ended a rollout, which gets 0. {error}", RuntimeWarning, 3)


def _read_options(env_config: Any) -> dict[str, Any]:
    """SkyRL's configs are OmegaConf's, dataclasses or dicts."""
    if OmegaConf.is_config(env_config):
        env_config = OmegaConf.to_container(env_config, resolve=True)
    elif dataclasses.is_dataclass(env_config):
        env_config = vars(env_config)
    if not isinstance(env_config, Mapping | None):
        raise ArgumentTypeError(f"env_config must be a dict, not {env_config!r:.80}")
    return dict(env_config or {})


def _find_command(reply: str) -> str:
    """The last one, as a model may think aloud about others."""
    before, _, _ = reply.rpartition("</command>")
    _, opened, command = before.rpartition("<command>")
    return command.strip() if opened else ""


def _add_to(prompt: _Messages, text: str) -> _Messages:
    """Some chat templates refuse two messages of the user in a row."""
    if prompt and (last := prompt[-1])["role"] == "user":
        return [*prompt[:-1], last | {"content": f"{last['content']}\n\n{text}".lstrip()}]
    return [*prompt, {"role": "user", "content": text}]


if "agentenv" not in skyrl_gym.registry:  # The user may have named this class by its path.
    skyrl_gym.register("agentenv", f"{__name__}:Rollout")
