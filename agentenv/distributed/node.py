"""The actor on each node. It has a row for every env, and machines for those that it is given."""

import collections
import copy
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar, cast

import ray
from gymnasium.vector import AutoresetMode

from agentenv._telemetry import Usage
from agentenv.backends.usage import machine_metrics
from agentenv.distributed.depot import Depot, Shelf
from agentenv.distributed.messages import Orders, PackedTask, Parcel, Report
from agentenv.errors import AgentEnvError, host_errors
from agentenv.tasks.task import Task
from agentenv.vector.episodes import Episodes
from agentenv.vector.options import EnvOptions
from agentenv.vector.seeds import Seeds

_Method = TypeVar("_Method", bound=Callable[..., Any])


def _in_turn(method: _Method) -> _Method:
    """For calls on the episodes, which overlap only after a Ctrl-C. Others may come meanwhile."""

    @functools.wraps(method)
    def locked(self: "Node", *arguments: Any, **options: Any) -> Any:
        with self._turn:
            return method(self, *arguments, **options)

    return cast(_Method, locked)


class Node:
    def __init__(self) -> None:
        self._turn = threading.Lock()
        self._episodes: Episodes
        self._interrupted = -1
        self._starting: set[int] = set()

    @functools.cached_property
    def _depot(self) -> Depot:
        """An error in `__init__` would pass for a lost node."""
        with host_errors("open the node's cache"):
            return Depot()

    def where(self) -> str:
        return str(ray.get_runtime_context().get_node_id())

    def lacks(self, parcel: Parcel) -> bool:
        return self._depot.lacks(parcel)

    def receive(self, parcel: Parcel, chunk: bytes) -> None:
        with host_errors("take in a file"):
            self._depot.receive(parcel, chunk)

    def unpack(self, parcel: Parcel) -> None:
        with host_errors("take in a file"):
            self._depot.unpack(parcel)

    def shelve(self, index: int, packed: PackedTask) -> None:
        self._shelf.put(index, self._depot.task_of(packed), packed.problem)

    def open(
        self,
        size: int,
        options: EnvOptions,
        task_count: int,
        machine: Mapping[str, Parcel],
        quotas: Sequence[Mapping[str, int]],
    ) -> str:
        self._shelf = Shelf(task_count)
        family = copy.copy(options.family)
        vars(family)["adapt"] = lambda task: task  # The courier has done that.
        vm = dataclasses.replace(options.vm, **self._depot.resolve(machine))
        options = dataclasses.replace(options, family=family, vm=vm, tasks=self._shelf)
        self._episodes = Episodes(size, options, AutoresetMode.DISABLED, warm=False)

        alike = collections.defaultdict(list)
        for row, limits in enumerate(quotas):
            alike[dataclasses.replace(vm, **limits)].append(row)  # type: ignore[arg-type]
        for own, rows in alike.items():
            self._episodes.dedicate(rows, dataclasses.replace(options, vm=own))
        return self._episodes.backend

    @_in_turn
    def reset(
        self, starts: Mapping[int, tuple[Seeds, int | None, tuple[int, PackedTask] | None]]
    ) -> tuple[list[Report], AgentEnvError | None]:
        episodes, problem = self._episodes, None
        wanted: dict[int, tuple[int | None, Task | None]] = {}
        for row, (seeds, seed, chosen) in starts.items():
            episodes.lanes[row].reseed(seeds)
            wanted[row] = seed, self._depot.chosen_task(*chosen) if chosen else None
        try:
            episodes.reset(wanted)
        except AgentEnvError as error:
            problem = error
        return self._report_starts(episodes.playing.intersection(starts)), problem

    @_in_turn
    def fork(self, source: int, targets: list[int], drop_processes: bool) -> list[Report]:
        self._episodes.fork(source, targets, drop_processes=drop_processes)
        return self._report_starts(targets)

    @_in_turn
    def exchange(self, number: int, orders: Orders, count: int) -> list[Report]:
        """Carry out the orders, and wait for `count` rows or for an `interrupt` of this call."""
        episodes = self._episodes
        episodes.clear(orders.vacate)
        for row in orders.vacate:
            episodes.lanes[row].cool_down()
        episodes.send_encoded(list(orders.step), list(orders.step.values()))
        for row, seeds in orders.restart.items():
            episodes.lanes[row].reseed(seeds)
            episodes.restart(row)
        self._starting = (self._starting - set(orders.vacate)) | orders.restart.keys()

        def is_interrupted() -> bool:
            return self._interrupted >= number

        rows = episodes.wait(count, 0 if is_interrupted() else None, is_interrupted)
        return list(map(self._report, rows))

    def interrupt(self, number: int) -> None:
        self._interrupted = max(number, self._interrupted)
        self._episodes.wake()

    def _report_starts(self, rows: Iterable[int]) -> list[Report]:
        self._starting.update(rows)
        return list(map(self._report, rows))

    def _report(self, row: int) -> Report:
        rows, lane, instruction = self._episodes.rows, self._episodes.lanes[row], None
        if row in self._starting:
            self._starting.remove(row)
            instruction = lane.instruction
        frame = rows.frame(row) if self._episodes.options.render_mode else None
        ending = rows.endings.pop(row, None)
        return Report(row, rows.observation(row), rows.info(row), ending, instruction, frame)

    def usage(self) -> Usage:
        return machine_metrics.usage()

    def close(self) -> None:
        if hasattr(self, "_episodes"):
            self._episodes.close()
        self._depot.close()
