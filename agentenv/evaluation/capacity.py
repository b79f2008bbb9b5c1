"""Adds machines to this host until a limit is near, and works out what it holds."""

import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from gymnasium.vector import AutoresetMode

from agentenv.engine.engine import Engine
from agentenv.engine.options import EnvOptions
from agentenv.engine.request import Start
from agentenv.errors import ArgumentError, HostError, MachineError
from agentenv.machines.usage import (
    available_descriptors,
    available_memory,
    available_processes,
    machine_metrics,
)

# Of each resource, this share of what was free at the start is left alone.
_RESERVE = 0.25
_BATCH = 32
_ROUNDS_SECONDS = 1.0

# Below both, the host's own ups and downs drown what the machines take.
_CLEAR_COUNT, _CLEAR_BYTES = 100, 512 << 20


class Level(NamedTuple):
    """What was measured at one number of machines."""

    machines: int
    memory_mib_each: float | None  # by how much the host's free memory fell, if that is clear
    pss_mib_each: float
    start_ms: float  # for each machine that was added
    step_ms: float  # of one machine, while the others are idle
    round_ms: float  # of a step of them all
    steps_per_second: float


def _free() -> dict[str, float]:
    return {
        "memory": available_memory(),
        "processes": available_processes(),
        "descriptors": available_descriptors(),
    }


def _cpu_ticks() -> tuple[int, int]:
    """Busy, and in all."""
    ticks = list(map(int, Path("/proc/stat").read_text().split()[1:9]))
    return sum(ticks) - ticks[3] - ticks[4], sum(ticks)


def _goals(most: int) -> Iterator[int]:
    yield from (goal for power in range(5) for step in (1, 3) if (goal := step * 10**power) < most)
    yield most


class Trial:
    """One run of `agentenv stress`, on up to `most` envs."""

    def __init__(self, options: EnvOptions, most: int, action: Any, slowest: float) -> None:
        self.levels: list[Level] = []
        self._most, self._action, self._slowest = most, action, slowest
        self._engine = Engine(most, options, AutoresetMode.NEXT_STEP, warm=False)
        self.backend, self.close = self._engine.backend, self._engine.close
        self._count = 0
        self._cpu_busy = 0.0

    def _memory_taken(self) -> float | None:
        fall = self._at_start["memory"] - available_memory()
        return max(fall, 0) if fall > _CLEAR_BYTES or self._count >= _CLEAR_COUNT else None

    def _capacity(self, *, warily: bool = False) -> dict[str, int]:
        """How many machines each resource holds, at what they have cost so far."""
        free = _free()
        taken = {name: self._at_start[name] - left for name, left in free.items()}
        if not warily:
            taken |= {"memory": self._memory_taken() or 0, "processes": machine_metrics.threads()}
        taken["memory"] = max(taken["memory"], machine_metrics.usage().memory_bytes)
        spare = {name: left - _RESERVE * self._at_start[name] for name, left in free.items()}
        return {name: int(self._count * (1 + spare[name] / max(taken[name], 1))) for name in free}

    def run(self, on_progress: Callable[[int], object]) -> dict[str, Any]:
        self._engine.reset({0: Start(0)})  # What all machines share is not counted.
        self._step([0])
        if self._engine.buffer.info(0)["exit_code"] in (126, 127):
            raise ArgumentError(f"The action cannot be run: {self._engine.output(0).strip()}")
        self._engine.clear(0)
        self._at_start = _free()
        stopped_by, error = "", ""
        try:
            for goal in _goals(self._most):
                stopped_by = self._grow_to(goal, on_progress)
                if not stopped_by and self.levels[-1].round_ms > self._slowest * 1000:
                    stopped_by = "cpu" if self._cpu_busy > 0.8 else "latency"
                if stopped_by:
                    break
        except (HostError, MachineError) as failure:
            if not self.levels:
                raise
            stopped_by, error = "failure", str(failure)
        return self._report(stopped_by, error)

    def _grow_to(self, goal: int, on_progress: Callable[[int], object]) -> str:
        """Returns the resource that is nearly used up, if one is."""
        first, starting, scarce = self._count, 0.0, ""
        while self._count < goal:
            capacity = self._capacity(warily=True) if self._count else {"": 2}
            # Half of the capacity at most, since the next machines may be larger.
            half = (min(capacity.values()) - self._count + 1) // 2
            if (wanted := min(goal - self._count, _BATCH, half)) < 1:
                scarce = min(capacity, key=capacity.__getitem__)
                break
            env_ids, start = range(self._count, self._count + wanted), time.perf_counter()
            self._engine.reset({env_id: Start(env_id) for env_id in env_ids})
            starting += time.perf_counter() - start
            self._step(list(env_ids))
            self._count += wanted
            on_progress(wanted)
        if self._count > first:
            self.levels.append(self._measure(starting / (self._count - first)))
        return scarce

    def _step(self, env_ids: list[int]) -> float:
        engine, start = self._engine, time.perf_counter()
        engine.send(env_ids, [self._action] * len(env_ids))
        engine.wait(len(env_ids))
        while engine.buffer.results:
            if error := engine.buffer.results.popitem()[1].error:
                raise MachineError(error)
        return time.perf_counter() - start

    def _measure(self, start_seconds: float) -> Level:
        env_ids, rounds = list(range(self._count)), list[float]()
        alone = statistics.median(self._step([env_id % self._count]) for env_id in range(9))
        before = _cpu_ticks()
        while sum(rounds) < _ROUNDS_SECONDS:
            rounds.append(self._step(env_ids))
        busy, total = (now - then for now, then in zip(_cpu_ticks(), before, strict=True))
        self._cpu_busy, each = busy / max(total, 1), statistics.median(rounds)
        mib, taken = self._count * 2**20, self._memory_taken()
        return Level(
            machines=self._count,
            memory_mib_each=taken and taken / mib,
            pss_mib_each=machine_metrics.usage().memory_bytes / mib,
            start_ms=start_seconds * 1000,
            step_ms=alone * 1000,
            round_ms=each * 1000,
            steps_per_second=self._count / each,
        )

    def _report(self, stopped_by: str, error: str) -> dict[str, Any]:
        last, capacity = self.levels[-1], self._capacity()
        most_steps = last.steps_per_second / max(self._cpu_busy, 0.01)  # with every CPU busy
        capacity["cpu"] = int(most_steps * self._slowest)
        if stopped_by in ("latency", "failure"):
            in_time = self._slowest * 1000
            capacity[stopped_by] = max(
                (each.machines for each in self.levels if each.round_ms <= in_time), default=0
            )
        bottleneck = min(capacity, key=capacity.__getitem__)
        return {
            "backend": self.backend,
            "levels": [level._asdict() for level in self.levels],
            "reached": last.machines,
            "holds": capacity[bottleneck],
            "bottleneck": bottleneck,
            "room": capacity,
            "steps_per_second": min(most_steps, max(capacity[bottleneck], 1) / last.step_ms * 1000),
            "error": error,
        }
