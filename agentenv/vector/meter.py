"""Tells the log and the monitor about resets, steps and episodes."""

import logging
import time
from collections.abc import Iterable

from agentenv import _telemetry
from agentenv.vector.family import Family
from agentenv.vector.ledger import Ending


class Meter:
    def __init__(self, family: Family) -> None:
        self._family = type(family).__name__
        self._since: dict[str, dict[int, float]] = {"reset": {}, "step": {}}
        self._rewards: dict[int, float] = {}

    def start(self, what: str, rows: Iterable[int]) -> None:
        if _telemetry.observer:
            self._since[what].update(dict.fromkeys(rows, time.monotonic()))

    def stop(self, what: str, rows: Iterable[int]) -> None:
        if since := self._since[what]:
            now, observer = time.monotonic(), _telemetry.observer
            for row in rows:
                if (start := since.pop(row, None)) and observer:
                    observer.timed(self._family, what, now - start)

    def forget(self, row: int) -> None:
        for table in (*self._since.values(), self._rewards):
            table.pop(row, None)

    def graded(self, row: int, ending: Ending, task: str, seed: int | None) -> None:
        reward = self._rewards.pop(row, 0) + ending.reward
        if not ending.is_last:
            self._rewards[row] = reward
            return
        outcome = "success" if ending.success else ending.failure_reason
        if observer := _telemetry.observer:
            observer.episode_ended(self._family, outcome, reward)
        facts = {"env": self._family, "task": task, "seed": seed, "outcome": outcome}
        if ending.error:
            _telemetry.log(logging.WARNING, "fault", **facts, error=ending.error)
        else:
            _telemetry.log(logging.INFO, "episode", **facts, reward=reward)
