"""Builds observations from the rows that the batch reads replies into."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from agentenv._core import Batch
from agentenv._core.channel import Reply
from agentenv.engine.info_buffer import InfoBuffer, StepResult
from agentenv.machines.base import Machine

FAULT = "[The machine failed, and the episode is over.]\n"
TIMED_OUT = "[The command timed out and was stopped.]\n"
SHELL_LOST = "[The shell ended. A new one starts, without its directory and variables.]\n"
NEXT_STEP = "[That part is over. The next one follows.]\n"


def notices(reply: Reply, lost: str = SHELL_LOST) -> str:
    return (TIMED_OUT if reply.timed_out else "") + (lost if reply.shell_lost else "")


class Buffer(InfoBuffer, abc.ABC):
    """Each env's latest observation and info, wherever its machine is."""

    def encode(self, env_ids: list[int], actions: list[Any]) -> list[Any]:
        """The lines to send."""
        return actions

    def refresh(self, env_ids: Sequence[int]) -> None:
        """These envs' steps are done."""

    @abc.abstractmethod
    def observation(self, env_id: int) -> Any:
        """A copy."""

    @abc.abstractmethod
    def observations(self, env_ids: Sequence[int] | None, *, copy: bool) -> Any:
        """Of the given envs, or of all. Only all of them can be a view."""

    def frame(self, env_id: int) -> NDArray[np.uint8] | None:
        return None

    def with_final_step(self, env_id: int, result: StepResult) -> StepResult:
        self.refresh([env_id])
        final_step = {
            "final_obs": self.observation(env_id),
            "final_info": self.info(env_id, result),
        }
        return result._replace(final_step=final_step)

    def take_step(self, env_id: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """What a single env's `step` returns."""
        result = self.take_result(env_id)
        return self.observation(env_id), *result[:3], self.info(env_id, result)


class ObservationBuffer(Buffer):
    """A terminal's, whose text the batch has ready. `FamilyBuffer` is all others'."""

    def __init__(self, batch: Batch) -> None:
        self._step_columns: dict[str, NDArray[Any]] = {
            "exit_code": batch.exit_codes,
            "timed_out": batch.timed_out,
            "cut_bytes": batch.cut_bytes,
        }
        lengths = {} if batch.texts else {"length": batch.lengths}
        super().__init__(len(batch.rows), self._step_columns | lengths)
        self._batch = batch

    def begin(self, env_id: int, instruction: str, machine: Machine | None, output: bytes) -> None:
        """The env has a new episode, whose first action gave `output`."""
        self._batch.show(env_id, instruction)

    def fail(self, env_id: int) -> None:
        self._batch.show(env_id, FAULT)

    def annotate(self, env_id: int, reply: Reply) -> None:
        if notice := notices(reply):
            self._batch.append(env_id, notice)

    def announce(self, env_id: int, instruction: str) -> None:
        """Add the instruction of the task's next step. In a full row, it replaces the output."""
        batch, text = self._batch, NEXT_STEP + instruction
        room = len(batch.rows[env_id]) - batch.lengths[env_id]
        if batch.texts is None and len(text.encode()) >= room:
            batch.show(env_id, instruction)
        else:
            batch.append(env_id, text)

    def save(self, env_id: int) -> dict[str, Any]:
        """For `load`, into any env. JSON can hold it."""
        texts = self._batch.texts
        return {
            **{key: column.item(env_id) for key, column in self._step_columns.items()},
            "row": self.output(env_id).decode("latin-1"),
            "text": texts and texts[env_id],
        }

    def load(self, env_id: int, saved: Mapping[str, Any]) -> None:
        batch, row = self._batch, np.frombuffer(saved["row"].encode("latin-1"), np.uint8)
        for key, column in self._step_columns.items():
            column[env_id] = saved[key]
        batch.rows[env_id, len(row) : batch.lengths[env_id]] = 0
        batch.rows[env_id, : len(row)], batch.lengths[env_id] = row, len(row)
        if batch.texts:
            batch.texts[env_id] = saved["text"]

    def output(self, env_id: int) -> bytes:
        """What the last action printed."""
        return self._batch.rows[env_id, : self._batch.lengths[env_id]].tobytes()

    def text(self, env_id: int) -> str:
        return self.output(env_id).decode(errors="replace")

    def observation(self, env_id: int) -> Any:
        texts = self._batch.texts
        return self._batch.rows[env_id].copy() if texts is None else texts[env_id]

    def observations(self, env_ids: Sequence[int] | None, *, copy: bool) -> Any:
        if (texts := self._batch.texts) is not None:
            return tuple(texts) if env_ids is None else tuple([texts[env_id] for env_id in env_ids])
        if env_ids is not None:
            return self._batch.rows.take(env_ids, axis=0)
        if copy:
            return self._batch.rows.copy()
        view = self._batch.rows.view()
        view.flags.writeable = False
        return view
