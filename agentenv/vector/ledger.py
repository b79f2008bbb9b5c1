"""What Gymnasium's callers get beside the observations: rewards, flags and info."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from agentenv.errors import HostError, MachineError
from agentenv.tasks.grading import NO_PARTS, Grade

Info = dict[str, Any]
Outcomes = tuple[NDArray[np.float64], NDArray[np.bool_], NDArray[np.bool_], Info]


class Ending(NamedTuple):
    """How a step was graded, or failed. The defaults describe an ordinary step."""

    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False
    success: bool = False
    failure_reason: str = ""
    error: str = ""
    reward_parts: Mapping[str, float] = NO_PARTS
    final_step: Info | None = None  # when the row already shows its next episode

    @classmethod
    def fault(cls, reason: str, error: str) -> Self:
        return cls(truncated=True, failure_reason=reason, error=error)

    @classmethod
    def bad_start(cls, error: BaseException) -> Self:
        is_ours = isinstance(error, MachineError | HostError)
        return cls.fault("machine_fault" if is_ours else "setup_fault", str(error))

    @classmethod
    def graded(cls, reward: float, grade: Grade, limit: str) -> Self:
        success = grade.score >= 1
        reason = limit or ("" if success else "incorrect")
        return cls(reward, not limit, bool(limit), success, reason, reward_parts=grade.parts)

    @property
    def is_last(self) -> bool:
        return self.terminated or self.truncated


ONGOING = Ending()
_VERDICT_KEYS = ("success", "failure_reason", "error", "reward_parts")


def scatter(infos: Mapping[int, Info], size: int) -> Info:
    """Join some rows' dicts into columns, each with the mask `_key` that Gymnasium expects."""
    columns: Info = {}
    for key, sample in next(iter(infos.values())).items():
        values = {row: info[key] for row, info in infos.items()}
        if key == "final_info":
            columns[key] = scatter(values, size)
        else:
            is_number = isinstance(sample, int | float) and key != "final_obs"
            columns[key] = (
                np.zeros(size, type(sample)) if is_number else np.full(size, None, object)
            )
            for row, value in values.items():
                columns[key][row] = value
        columns[f"_{key}"] = np.zeros(size, np.bool_)
        columns[f"_{key}"][list(values)] = True
    return columns


class Ledger:
    """Each row's info, and how its step ended. `step_columns` are filled in by whoever steps."""

    def __init__(self, size: int, step_columns: Mapping[str, NDArray[Any]]) -> None:
        self.endings: dict[int, Ending] = {}  # of steps not yet handed out
        self._columns: dict[str, NDArray[Any]] = {
            "task": np.full(size, "", object),
            "seed": np.zeros(size, np.int64),
            **step_columns,
            "success": np.zeros(size, np.bool_),
            "failure_reason": np.full(size, "", object),
            "error": np.full(size, "", object),
            "reward_parts": np.empty(size, object),
        }
        self._columns["reward_parts"].fill(NO_PARTS)
        self._mask_keys = [f"_{key}" for key in self._columns]

    def describe_episode(self, row: int, task: str, seed: int) -> None:
        self._columns["task"][row] = task
        self._columns["seed"][row] = seed

    def info(self, row: int, ending: Ending = ONGOING) -> Info:
        info = {key: column.item(row) for key, column in self._columns.items()}
        if ending is not ONGOING:
            info.update((key, getattr(ending, key)) for key in _VERDICT_KEYS)
        return info

    def take_outcomes(self, rows: NDArray[np.int64]) -> Outcomes:
        """Rewards, flags and info for these rows, in arrays that nothing else refers to."""
        size = len(rows)
        rewards = np.zeros(size)
        terminated, truncated = np.zeros(size, np.bool_), np.zeros(size, np.bool_)
        info = {key: column[rows] for key, column in self._columns.items()}
        info.update(zip(self._mask_keys, np.ones((len(info), size), np.bool_), strict=True))

        final_steps = {}
        for at, row in enumerate(rows.tolist() if self.endings else ()):
            if ending := self.endings.pop(row, None):
                rewards[at], terminated[at], truncated[at] = ending[:3]
                if ending.final_step:
                    final_steps[at] = ending.final_step
                    continue
                for key in _VERDICT_KEYS:
                    info[key][at] = getattr(ending, key)
        if final_steps:
            info |= scatter(final_steps, size)
        return rewards, terminated, truncated, info
