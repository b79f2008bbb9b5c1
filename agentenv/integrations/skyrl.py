"""An episode as an env of SkyRL-gym, which importing this registers. It needs the extra `skyrl`."""

import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import skyrl_gym
from omegaconf import OmegaConf
from skyrl_gym.envs.base_text_env import BaseTextEnv

from agentenv._host.callers import calls_of
from agentenv.engine.vector.single import MachineEnv
from agentenv.envs.registration import EnvFactory
from agentenv.errors import ArgumentTypeError, UsageError
from agentenv.integrations.episodes import TextEpisode, check_text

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
        self._env: MachineEnv | None = None
        self._episode: TextEpisode | None = None
        self._commands = 0
        self._agent_loop = next(calls_of("agent_loop"), None)

    def init(self, prompt: _Messages) -> tuple[_Messages, dict[str, Any]]:
        """The machine starts here: the trainer runs this on a thread, but not the constructor."""
        self._close_env()
        self.turns = self._commands = 0
        self._env = EnvFactory(self._env_id, self._options)()
        with self._closed_on_error():
            check_text(self._env, "SkyRL")
            self._episode = TextEpisode(self._env, self._row | {"prompt": prompt})
            instruction = self._episode.start()
        return _add_to(prompt, f"{instruction}\n\n{_FORMAT}"), self._episode.info

    def step(self, action: str) -> dict[str, Any]:
        """The last turn gets all of the reward: with a custom chat template, no other counts."""
        if not (episode := self._episode):
            raise UsageError("The env has no episode: call `init` first")
        if episode.is_over:
            return _result(episode, [], 0.0)
        command = _find_command(action)
        self.turns += 1
        self._commands += bool(command)
        with self._closed_on_error():
            output = episode.step(command)
            content = (output or "(no output)") if command else _NO_COMMAND
            shown = [{"role": "user", "content": content}]
            if not episode.is_over and not self._has_room_for(shown):
                episode.finish()
        if not episode.is_over:
            return _result(episode, shown, 0.0)
        self.close()
        return _result(episode, [], episode.reward)

    def _has_room_for(self, observations: _Messages) -> bool:
        """Past `max_input_length`, SkyRL's loop stops without a word to the env, and pays 0."""
        loop = self._agent_loop.f_locals if self._agent_loop else {}
        try:
            tokens = len(loop["agent_loop_state"].input_ids) + len(loop["output_ids"])
            tokens += len(loop["self"].get_obs_ids_from_obs(observations, False))
            return bool(tokens <= loop["max_input_length"])
        except (KeyError, AttributeError):  # It is another generator.
            return True

    def get_metrics(self) -> dict[str, Any]:
        episode = self._episode
        return {
            "success": bool(episode and episode.info["success"]),
            "fault": bool(episode and episode.replays),
            "unfinished": not (episode and episode.is_over),
            "turns": self.turns,
            "turns_without_command": self.turns - self._commands,
        }

    def close(self) -> None:
        self._agent_loop = None
        self._close_env()

    def _close_env(self) -> None:
        env, self._env = self._env, None
        if env:
            env.close()

    @contextmanager
    def _closed_on_error(self) -> Iterator[None]:
        """A fault raises, since SkyRL cannot leave a rollout out. It then closes no env."""
        try:
            yield
        except BaseException:
            self._episode = None
            self.close()
            raise


def _result(episode: TextEpisode, shown: _Messages, reward: float | None) -> dict[str, Any]:
    done = episode.is_over
    return {"observations": shown, "reward": reward, "done": done, "metadata": episode.info}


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
