"""The rows as nodes last reported them."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from agentenv.distributed.messages import Report
from agentenv.vector.family import Step
from agentenv.vector.family_rows import encode_all
from agentenv.vector.ledger import Ending, Ledger
from agentenv.vector.options import EnvOptions
from agentenv.vector.rows import FAULT
from agentenv.vector.spaces import join


class RemoteRows(Ledger):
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

    def encode(self, rows: list[int], actions: list[Any]) -> list[str]:
        return encode_all(self._options.family, actions, [self._instructions[row] for row in rows])

    def store(self, report: Report) -> None:
        row = report.row
        self._latest[row], self._frames[row] = report.observation, report.frame
        for key in self._step_keys:
            self._columns[key][row] = report.info[key]
        if report.instruction is not None:
            self._instructions[row] = report.instruction

    def fault(self, row: int, error: str) -> Report:
        """What a node that is gone cannot say."""
        step = {"exit_code": -1, "timed_out": False, "cut_bytes": 0, "length": len(FAULT)}
        observation = self._observation_of(1, self._instructions[row], FAULT)
        return Report(row, observation, self.info(row) | step, Ending.fault("machine_fault", error))

    def with_final_step(self, row: int, ending: Ending) -> Ending:
        final_step = {
            "final_obs": copy.deepcopy(self._latest[row]),
            "final_info": self.info(row, ending),
        }
        return ending._replace(final_step=final_step)

    def observations(self, rows: Sequence[int] | None, *, copy: bool) -> Any:
        items = self._latest if rows is None else [self._latest[row] for row in rows]
        return join(self._options.family.observation_space, items)

    def frame(self, row: int) -> NDArray[np.uint8] | None:
        return None if self._frames[row] is None else np.array(self._frames[row])
