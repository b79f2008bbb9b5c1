"""Tells the log and the monitor about resets, steps and episodes."""

import logging
import time
from collections.abc import Iterable

from agentenv._host import telemetry
from agentenv.engine.family import Family
from agentenv.engine.info_buffer import StepResult


class EnvMetrics:
    """Times are taken only while there is a monitor."""

    def __init__(self, family: Family) -> None:
        self._family = type(family).__name__
        self._since: dict[str, dict[int, float]] = {"reset": {}, "step": {}}
        self._rewards: dict[int, float] = {}

    def start(self, what: str, env_ids: Iterable[int]) -> None:
        if telemetry.observer:
            self._since[what].update(dict.fromkeys(env_ids, time.monotonic()))

    def stop(self, what: str, env_ids: Iterable[int]) -> None:
        if since := self._since[what]:
            now, observer = time.monotonic(), telemetry.observer
            for env_id in env_ids:
                if (start := since.pop(env_id, None)) and observer:
                    observer.timed(self._family, what, now - start)

    def forget(self, env_id: int) -> None:
        for table in (*self._since.values(), self._rewards):
            table.pop(env_id, None)

    def graded(self, env_id: int, result: StepResult, task: str, seed: int | None) -> None:
        reward = self._rewards.pop(env_id, 0) + result.reward
        if not result.is_last:
            self._rewards[env_id] = reward
            return
        outcome = "success" if result.success else result.failure_reason
        if observer := telemetry.observer:
            observer.episode_ended(self._family, outcome, reward)
        facts = {"env": self._family, "task": task, "seed": seed, "outcome": outcome}
        if result.error:
            telemetry.log(logging.WARNING, "fault", **facts, error=result.error)
        else:
            telemetry.log(logging.INFO, "episode", **facts, reward=reward)
