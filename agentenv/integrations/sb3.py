"""A vector env as Stable-Baselines3's `VecEnv`. It needs the extra `sb3`."""

from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices

from agentenv.errors import ArgumentError, UsageError
from agentenv.evaluation.recording import info_of, item_of


class SB3VecEnv(VecEnv):  # type: ignore[misc]
    """All rows are one object, so an attribute is the same for each."""

    def __init__(self, envs: VectorEnv) -> None:
        if envs.metadata.get("autoreset_mode") is not AutoresetMode.SAME_STEP:
            raise ArgumentError(
                'Stable-Baselines3 needs an env made with autoreset_mode="SameStep"'
            )
        self.envs = envs
        self._actions: Any = None
        self._observations: Any = None
        super().__init__(envs.num_envs, envs.single_observation_space, envs.single_action_space)

    def reset(self) -> Any:
        if any(options != self._options[0] for options in self._options):
            raise ArgumentError("Set the same options for all envs: they go to one reset")
        seeds: Any = self._seeds
        observations, info = self.envs.reset(seed=seeds, options=self._options[0] or None)
        self.reset_infos = [info_of(info, row) for row in range(self.num_envs)]
        self._reset_seeds()
        self._reset_options()
        self._observations = observations
        return observations

    def step_async(self, actions: Any) -> None:
        self._actions = actions

    def step_wait(self) -> Any:
        observations, rewards, terminated, truncated, columns = self.envs.step(self._actions)
        before, self._observations = self._observations, observations
        infos = [info_of(columns, row) for row in range(self.num_envs)]
        for row in np.flatnonzero(terminated | truncated).tolist():
            start = self.reset_infos[row] = infos[row]
            last = infos[row] = start.pop("final_info")
            last["terminal_observation"] = start.pop("final_obs")
            # With this flag, SB3 adds the value of that observation to the reward. At one of our
            # limits the work has been graded, and nothing more is to come.
            is_graded = terminated[row] or (last.get("failure_reason") and not last.get("error"))
            last["TimeLimit.truncated"] = not is_graded
            if last.get("error"):  # The episode is worth what SB3 expected before the fault.
                last["terminal_observation"] = item_of(self.observation_space, before, row)
            else:
                last["is_success"] = bool(last.get("success"))
        return observations, rewards.astype(np.float32), terminated | truncated, infos

    def close(self) -> None:
        self.envs.close()

    def get_images(self) -> Any:
        return self.envs.render()

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return [getattr(self.envs, attr_name) for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self._require_all(indices)
        setattr(self.envs, attr_name, value)

    def env_method(
        self,
        method_name: str,
        *method_args: Any,
        indices: VecEnvIndices = None,
        **method_kwargs: Any,
    ) -> list[Any]:
        self._require_all(indices)
        return [getattr(self.envs, method_name)(*method_args, **method_kwargs)] * self.num_envs

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        return [False for _ in self._get_indices(indices)]

    def _require_all(self, indices: VecEnvIndices) -> None:
        if len(set(self._get_indices(indices))) < self.num_envs:
            raise UsageError("These envs are one object, so this must be for all of them")
