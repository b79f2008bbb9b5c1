"""What callers get beside the observations: rewards, flags and info."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from agentenv.errors import HostError, MachineError
from agentenv.tasks.grading.scores import NO_PARTS, NO_TESTS, Grade

Info = dict[str, Any]
Outcomes = tuple[NDArray[np.float64], NDArray[np.bool_], NDArray[np.bool_], Info]


class StepResult(NamedTuple):
    """How a step was graded, or failed. The defaults describe an ordinary step."""

    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False
    success: bool = False
    failure_reason: str = ""
    error: str = ""
    reward_parts: Mapping[str, float] = NO_PARTS
    verifier_output: str = ""
    tests: Mapping[str, str] = NO_TESTS
    reward_reason: str = ""
    patch: str = ""
    instruction: str | None = None  # of the task's next step, if one has just begun
    final_step: Info | None = None  # when the env already shows its next episode

    @classmethod
    def fault(cls, reason: str, error: str) -> Self:
        return cls(truncated=True, failure_reason=reason, error=error)

    @classmethod
    def failed_start(cls, error: BaseException) -> Self:
        is_ours = isinstance(error, MachineError | HostError)
        return cls.fault("machine_fault" if is_ours else "setup_fault", str(error))

    @classmethod
    def graded(cls, grade: Grade, limit: str | None) -> Self:
        """`limit` names what ended the episode: empty for a submission, None if it goes on."""
        if grade.error:
            return cls.fault(grade.fault, grade.error)._replace(verifier_output=grade.output)
        result = cls(
            grade.reward,
            instruction=grade.instruction,
            reward_parts=grade.parts,
            verifier_output=grade.output,
            tests=grade.tests,
            reward_reason=grade.reason,
            patch=grade.patch,
        )
        if limit is None:
            return result
        success = grade.score >= 1
        return result._replace(
            terminated=not limit,
            truncated=bool(limit),
            success=success,
            failure_reason=limit or ("" if success else "incorrect"),
        )

    @property
    def is_last(self) -> bool:
        return self.terminated or self.truncated


ONGOING = StepResult()
_VERDICT_KEYS = (
    "success",
    "failure_reason",
    "error",
    "reward_parts",
    "verifier_output",
    "tests",
    "reward_reason",
    "patch",
)


def scatter(infos: Mapping[int, Info], size: int) -> Info:
    """Join some envs' dicts into columns, each with the mask `_key` that Gymnasium expects."""
    columns: Info = {}
    for key, sample in next(iter(infos.values())).items():
        values = {env_id: info[key] for env_id, info in infos.items()}
        if key == "final_info":
            columns[key] = scatter(values, size)
        else:
            is_number = isinstance(sample, int | float) and key != "final_obs"
            columns[key] = (
                np.zeros(size, type(sample)) if is_number else np.full(size, None, object)
            )
            for env_id, value in values.items():
                columns[key][env_id] = value
        columns[f"_{key}"] = np.zeros(size, np.bool_)
        columns[f"_{key}"][list(values)] = True
    return columns


class InfoBuffer:
    """Each env's info, and how its step ended. `step_columns` are filled in by whoever steps."""

    def __init__(self, size: int, step_columns: Mapping[str, NDArray[Any]]) -> None:
        self.results: dict[int, StepResult] = {}  # of steps that the trainer has not got yet
        self._columns: dict[str, NDArray[Any]] = {
            "task": np.full(size, "", object),
            "seed": np.zeros(size, np.int64),
            **step_columns,
            "success": np.zeros(size, np.bool_),
        }
        for key in _VERDICT_KEYS[1:]:
            self._columns[key] = np.empty(size, object)
            self._columns[key].fill(getattr(ONGOING, key))
        self._mask_keys = [f"_{key}" for key in self._columns]

    def add_group_column(self) -> None:
        self._columns["group"] = np.zeros_like(self._columns["seed"])
        self._mask_keys.append("_group")

    def set_info(self, env_id: int, **values: Any) -> None:
        for key, value in values.items():
            self._columns[key][env_id] = value

    def take_result(self, env_id: int) -> StepResult:
        return self.results.pop(env_id, ONGOING)

    def info(self, env_id: int, result: StepResult = ONGOING) -> Info:
        info = {key: column.item(env_id) for key, column in self._columns.items()}
        if result is not ONGOING:
            info.update((key, getattr(result, key)) for key in _VERDICT_KEYS)
        return info

    def take_outcomes(self, env_ids: NDArray[np.int64]) -> Outcomes:
        """Rewards, flags and info for these envs, in arrays that nothing else refers to."""
        size = len(env_ids)
        rewards = np.zeros(size)
        terminated, truncated = np.zeros(size, np.bool_), np.zeros(size, np.bool_)
        info = {key: column[env_ids] for key, column in self._columns.items()}
        info.update(zip(self._mask_keys, np.ones((len(info), size), np.bool_), strict=True))

        final_steps = {}
        for at, env_id in enumerate(env_ids.tolist() if self.results else ()):
            if result := self.results.pop(env_id, None):
                rewards[at], terminated[at], truncated[at] = result[:3]
                if result.final_step:
                    final_steps[at] = result.final_step
                    continue
                for key in _VERDICT_KEYS:
                    info[key][at] = getattr(result, key)
        if final_steps:
            info |= scatter(final_steps, size)
        return rewards, terminated, truncated, info
