"""Whose turn it is in each row: the trainer's or ours."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from gymnasium.vector import AutoresetMode

from agentenv.errors import UsageError
from agentenv.tasks.task import Task
from agentenv.vector.ledger import Ending

Start = tuple[int | None, Task | None]  # a seed and a task, where the trainer chose them


class Turns:
    """A row is `playing`, `over`, `busy`, or in need of a reset."""

    def __init__(self, autoreset: AutoresetMode) -> None:
        self.playing: set[int] = set()  # waits for an action
        self.over: set[int] = set()  # its last step was handed out
        self.busy: set[int] = set()  # sent to, and not yet handed out
        self._autoreset = autoreset

    def _sort_out(
        self, rows: list[int], actions: list[Any]
    ) -> tuple[list[int], list[Any], Sequence[int]]:
        """The rows that take a step, their actions, and the rows that restart instead."""
        if self.playing.issuperset(rows):
            return rows, actions, ()
        restarts = [row for row in rows if row not in self.playing]
        for row in restarts:
            if row in self.busy:
                raise UsageError(f"Env {row} has a step in flight: call recv() or reset() first")
            if row not in self.over:
                raise UsageError(f"Env {row} has no episode: call reset() first")
            if self._autoreset is not AutoresetMode.NEXT_STEP:
                raise UsageError(f"The episode of env {row} is over: reset it first")
        actions = [action for row, action in zip(rows, actions, strict=True) if row in self.playing]
        return [row for row in rows if row in self.playing], actions, restarts

    def _hand_out(self, rows: list[int], endings: Mapping[int, Ending]) -> None:
        self.busy.difference_update(rows)
        self.playing.update(rows)
        if endings and self._autoreset is not AutoresetMode.SAME_STEP:
            ended = {row for row in endings.keys() & rows if endings[row].is_last}
            self.playing -= ended
            self.over |= ended

    def _unassign(self, row: int) -> None:
        for rows in (self.playing, self.over, self.busy):
            rows.discard(row)

    def _check_fork(self, source: int, targets: Iterable[int]) -> None:
        if source not in self.playing:
            raise UsageError(f"Env {source} must be in an episode, with no step in flight, to fork")
        if busy := self.busy.intersection(targets):
            raise UsageError(f"Env {min(busy)} has a step in flight: call recv() first")
