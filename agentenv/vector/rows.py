"""Builds observations from the batch's rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from agentenv._core import Batch, lib
from agentenv.backends.base import Machine
from agentenv.vector.ledger import Ending, Ledger

FAULT = "[The machine failed, and the episode is over.]\n"
_TIMED_OUT = "[The command timed out and was stopped.]\n"
_SHELL_LOST = "[The shell ended. A new one starts, without its directory and variables.]\n"


def notices(flags: int) -> str:
    return _TIMED_OUT * bool(flags & lib.WIRE_TIMED_OUT) + _SHELL_LOST * bool(
        flags & lib.WIRE_SHELL_LOST
    )


class Rows(Ledger):
    """These are a terminal's, whose text the batch has ready. `FamilyRows` are all others'."""

    def __init__(self, batch: Batch) -> None:
        columns: dict[str, NDArray[Any]] = {
            "exit_code": batch.exit_codes,
            "timed_out": batch.timed_out,
            "cut_bytes": batch.cut_bytes,
        }
        super().__init__(
            len(batch.rows), columns | ({} if batch.texts else {"length": batch.lengths})
        )
        self._batch = batch

    def encode(self, rows: list[int], actions: list[Any]) -> list[Any]:
        return actions

    def begin(self, row: int, instruction: str, machine: Machine | None) -> None:
        """The row has a new episode."""

    def fail(self, row: int) -> None:
        self._batch.begin_episode(row, FAULT, None)

    def annotate(self, row: int, flags: int) -> None:
        if notice := notices(flags):
            self._batch.append(row, notice)

    def refresh(self, rows: Sequence[int]) -> None:
        """These rows' steps are done."""

    def copy(self, source: int, target: int) -> None:
        batch = self._batch
        for column in (*self._columns.values(), batch.rows, batch.lengths):
            column[target] = column[source]
        batch.steps[target], batch.deadlines[target] = batch.steps[source], batch.deadlines[source]
        if batch.texts is not None:
            batch.texts[target] = batch.texts[source]

    def text(self, row: int) -> str:
        return self._batch.rows[row, : self._batch.lengths[row]].tobytes().decode(errors="replace")

    def observation(self, row: int) -> Any:
        texts = self._batch.texts
        return self._batch.rows[row].copy() if texts is None else texts[row]

    def observations(self, rows: Sequence[int] | None, *, copy: bool) -> Any:
        """Of the given rows, or of all. Only all of them can be a view."""
        if (texts := self._batch.texts) is not None:
            return tuple(texts) if rows is None else tuple([texts[row] for row in rows])
        if rows is None and not copy:
            view = self._batch.rows.view()
            view.flags.writeable = False
            return view
        return self._batch.rows.copy() if rows is None else self._batch.rows.take(rows, axis=0)

    def with_final_step(self, row: int, ending: Ending) -> Ending:
        self.refresh([row])
        final_step = {"final_obs": self.observation(row), "final_info": self.info(row, ending)}
        return ending._replace(final_step=final_step)

    def frame(self, row: int) -> NDArray[np.uint8] | None:
        return None
