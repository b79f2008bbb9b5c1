"""Each env's observation and info, as its node last reported them."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from agentenv.distributed.messages import StepReport
from agentenv.engine.family import Step
from agentenv.engine.family_buffer import encode_all
from agentenv.engine.info_buffer import ONGOING, StepResult
from agentenv.engine.observation_buffer import FAULT, Buffer
from agentenv.engine.options import EnvOptions
from agentenv.engine.request import EpisodeRequest
from agentenv.engine.spaces import join

_NO_STEP = {"exit_code": -1, "timed_out": False, "cut_bytes": 0, "length": 0}


class RemoteBuffer(Buffer):
    """It also speaks for a node that cannot."""

    def __init__(self, size: int, options: EnvOptions) -> None:
        kinds: dict[str, Any] = {
            "exit_code": np.int64,
            "timed_out": np.bool_,
            "cut_bytes": np.int64,
        }
        if options.obs_type == "array":
            kinds["length"] = np.int64
        super().__init__(size, {name: np.zeros(size, kind) for name, kind in kinds.items()})
        self._step_keys = ["task", "seed", *kinds]
        self._options = options
        self._instructions = [""] * size
        self._latest = [self._observation_of(0, "", "")] * size
        self._frames: list[Any] = [None] * size

    def _observation_of(self, number: int, instruction: str, notice: str) -> Any:
        """With no machine."""
        family = self._options.family
        if self._options.obs_type == "array":
            padded = notice.encode().ljust(self._options.max_observation_bytes, b"\0")
            return np.frombuffer(padded, np.uint8)
        black = np.zeros(family.frame_shape, np.uint8) if family.frame_shape else None
        return family.observe(Step(number, instruction, b"", notice, black))

    def encode(self, env_ids: list[int], actions: list[Any]) -> list[str]:
        instructions = [self._instructions[env_id] for env_id in env_ids]
        return encode_all(self._options.family, actions, instructions)

    def store(self, report: StepReport) -> None:
        env_id = report.env_id
        self._latest[env_id], self._frames[env_id] = report.observation, report.frame
        self.set_info(env_id, **{key: report.info[key] for key in self._step_keys})
        if report.instruction is not None:
            self._instructions[env_id] = report.instruction

    def fault(self, env_id: int, error: Exception) -> StepReport:
        """For a step whose node is gone, or whose episode never reached one."""
        observation = self._observation_of(1, self._instructions[env_id], FAULT)
        info = self.info(env_id) | _NO_STEP | {"length": len(FAULT)}
        return StepReport(env_id, observation, info, StepResult.failed_start(error))

    def failed_start(self, env_id: int, request: EpisodeRequest, error: Exception) -> StepReport:
        info = {**_NO_STEP, "task": request.task_name(self._options.tasks), "seed": request.seed}
        return StepReport(env_id, self._observation_of(0, "", ""), info, ONGOING, "", error)

    def observation(self, env_id: int) -> Any:
        return copy.deepcopy(self._latest[env_id])

    def observations(self, env_ids: Sequence[int] | None, *, copy: bool) -> Any:
        items = self._latest if env_ids is None else [self._latest[env_id] for env_id in env_ids]
        return join(self._options.family.observation_space, items)

    def frame(self, env_id: int) -> NDArray[np.uint8] | None:
        return None if self._frames[env_id] is None else np.array(self._frames[env_id])
