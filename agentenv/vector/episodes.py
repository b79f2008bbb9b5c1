"""The episode loop: actions out, replies in, then grading and resets where they are due.

Ordinary steps stay in the Cython batch. This module sees a row only when something happens to it.
"""

import collections
import dataclasses
import functools
import resource
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from typing import Any

from gymnasium.vector import AutoresetMode

from agentenv._core import Batch, lib
from agentenv._core.channel import GRACE_SECONDS, Reply
from agentenv._core.results import describe_fault, milliseconds
from agentenv.backends.base import Machine
from agentenv.errors import (
    ArgumentTypeError,
    TaskError,
    UsageError,
    host_errors,
)
from agentenv.sandbox.origin import Origin
from agentenv.sandbox.recipe import Recipe
from agentenv.sandbox.supply import Order, Supply
from agentenv.vector.chance import surprised
from agentenv.vector.family_rows import FamilyRows
from agentenv.vector.lane import Lane
from agentenv.vector.ledger import Ending
from agentenv.vector.meter import Meter
from agentenv.vector.options import EnvOptions
from agentenv.vector.planner import Planner
from agentenv.vector.referee import Account, Referee
from agentenv.vector.rows import Rows
from agentenv.vector.seeds import Seeds
from agentenv.vector.turns import Start, Turns

DESCRIPTORS_PER_ENV = 12

_NO_LIMIT = 1 << 62


def allow_envs(count: int) -> None:
    """Raise the soft limit on descriptors, often 1,024, if that many envs would reach it."""
    wanted = 512 + DESCRIPTORS_PER_ENV * count
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(max(wanted, 65536), hard), hard))


def _announce(
    finished: collections.deque[tuple[int, Future[Any]]], batch: Batch, row: int, job: Future[Any]
) -> None:
    """Have the loop woken when a worker has done this job for this row."""

    def wake(_: object) -> None:
        finished.append((row, job))
        batch.wake()

    job.add_done_callback(wake)


class Episodes(Turns):
    def __init__(
        self, size: int, options: EnvOptions, autoreset: AutoresetMode, *, warm: bool = True
    ) -> None:
        self.options = options
        super().__init__(autoreset)
        self._meter = Meter(options.family)
        self._bad_starts: dict[int, Ending] = {}
        self._finished: collections.deque[tuple[int, Future[Any]]] = collections.deque()

        allow_envs(size)
        self._planner = Planner(options)
        self.backend = self._planner.origin.spec.backend
        with host_errors("make the env"), ExitStack() as undo:
            self._batch = Batch(
                size,
                row_bytes=options.max_observation_bytes,
                output_limit=options.output_limit,
                decode=options.obs_type == "text",
                action_op=lib.WIRE_DRIVE if options.family.driver else lib.WIRE_RUN,
                grace_ms=milliseconds(GRACE_SECONDS),
            )
            undo.callback(self._batch.close)
            self.rows = (
                Rows(self._batch)
                if options.family._is_terminal
                else FamilyRows(self._batch, options.family)
            )
            self._supply = Supply(self)
            undo.callback(self._supply.close)
            self._supply.keep_launcher(self._planner.origin.spec)
            self.lanes = [Lane(self._planner, self._supply) for _ in range(size)]
            for lane in self.lanes * warm:
                lane.warm_up()
            self._announce = functools.partial(_announce, self._finished, self._batch)
            self.referee = Referee(self._batch, self.rows, self.lanes, self._supply, self._announce)
            undo.pop_all()

    def check_usable(self) -> None:
        self._supply.check_usable("env")

    def close(self) -> None:
        self._batch.close()
        self._supply.close()
        self.lanes.clear()
        self._finished.clear()
        self.__dict__.pop("_planner", None)  # It may hold a snapshot.

    def adopt(self, options: EnvOptions) -> None:
        """For the episodes to come. They must describe the same machine."""
        self.check_usable()
        self.options = options
        self._planner.adopt(options)
        for lane in self.lanes:
            lane.cool_down()

    def dedicate(self, rows: Iterable[int], options: EnvOptions) -> None:
        """Give these rows another machine, before their first episodes."""
        planner = Planner(options)
        for row in rows:
            self.lanes[row] = Lane(planner, self._supply)

    def reset(self, starts: Mapping[int, Start]) -> None:
        """Start new episodes in these rows, from a seed and a task where they are given."""
        self.take_delivery(self.order(starts))

    def order(self, starts: Mapping[int, Start]) -> dict[int, Order]:
        self.check_usable()
        orders = {}
        for row, (seed, task) in starts.items():
            self._forget(row)
            self._meter.start("reset", [row])
            orders[row] = self.lanes[row].begin(seed, task)
        return orders

    def take_delivery(self, orders: Mapping[int, Order]) -> None:
        """The rows whose machines arrive are playing, even if this raises for another."""
        problem = None
        for row, order in orders.items():
            if error := order.machine.exception():
                problem = problem or self._name_task(row, error)
                self._tell_meter(row, Ending.bad_start(error))
            else:
                self._start(row, order.machine.result())
                self.playing.add(row)
        # Only now, so that no row waits behind another's spare.
        for row in orders:
            self.lanes[row].prepare_next()
        if problem:
            raise problem

    def clear(self, rows: Iterable[int]) -> None:
        """Drop these rows' episodes."""
        for row in rows:
            self._forget(row)
            self.lanes[row].vacate()

    @contextmanager
    def machine_of(self, row: int) -> Iterator[Machine]:
        """Lend out an idle row's machine, whose channel may be a new one afterwards, or none."""
        machine = self.lanes[row].machine
        assert machine
        self._batch.detach(row)
        try:
            yield machine
        finally:
            if machine.channel.fd >= 0:
                self._batch.attach(row, machine.channel.fd)

    def _name_task(self, row: int, error: BaseException) -> BaseException:
        if isinstance(error, TaskError):
            return TaskError(f"Task {self.lanes[row].plan.course.task.name!r}: {error}")
        return error

    def _forget(self, row: int) -> None:
        """Drop the row's episode, with any result that is on its way."""
        self._batch.detach(row)
        if row in self.busy and row in self._batch.ready:
            self._batch.ready.remove(row)
        self._unassign(row)
        for table in (self._bad_starts, self.rows.endings):
            table.pop(row, None)
        self._meter.forget(row)

    def _start(self, row: int, machine: Machine | None) -> None:
        lane = self.lanes[row]
        lane.machine, lane.incoming = machine, None
        if machine:
            self._batch.attach(row, machine.channel.fd)
        task, limits = lane.plan.course.task, lane.plan.course.limits
        time_limit, instruction = limits.episode_timeout, lane.instruction
        self._batch.begin_episode(
            row, instruction, milliseconds(time_limit) if time_limit else None
        )
        self._batch.step_timeouts_ms[row] = milliseconds(limits.step_timeout)
        self._batch.quiet_steps[row] = 0 if task.dense else limits.max_episode_steps or _NO_LIMIT
        self.referee.accounts[row] = Account()
        self.rows.describe_episode(row, task.name, lane.plan.seed)
        self.rows.begin(row, instruction, machine)
        self._meter.stop("reset", [row])

    def send(self, rows: list[int], actions: list[Any]) -> None:
        """Start a step in each of these distinct rows, or in none if that raises."""
        self.check_usable()
        rows, actions, restarts = self._sort_out(rows, actions)
        self.send_encoded(rows, self.rows.encode(rows, actions))
        for row in restarts:
            self.restart(row)

    def send_encoded(self, rows: list[int], lines: list[Any]) -> None:
        if self.options.surprises:
            lines = list(map(self._perhaps_surprised, rows, lines))
        try:
            self._batch.send(rows, lines)
        except TypeError:
            wrong = next(line for line in lines if not isinstance(line, str))
            raise ArgumentTypeError(f"An action must be a str, not {wrong!r:.80}") from None
        self.playing.difference_update(rows)
        self.busy.update(rows)
        self._meter.start("step", rows)

    def _perhaps_surprised(self, row: int, line: Any) -> Any:
        if not isinstance(line, str):
            return line
        seed, step = self.lanes[row].plan.seed, int(self._batch.steps[row]) + 1
        return surprised(self.options.family, self.options.surprises, seed, step, line)

    def restart(self, row: int) -> None:
        """Begin the row's next episode. `wait` hands out its start."""
        self.over.discard(row)
        self.busy.add(row)
        self._batch.detach(row)
        self._meter.start("reset", [row])
        arrival = self.lanes[row].begin().machine
        if arrival.done():
            self._arrive(row, arrival)
        else:
            self._announce(row, arrival)

    def _on_finished(self, row: int, job: Future[Any]) -> None:
        """A job that is neither of these has been overtaken by a reset."""
        lane = self.lanes[row]
        if lane.incoming and lane.incoming.machine is job:
            self._arrive(row, job)
        elif lane.examination is job:
            self._settle(row, self.referee.on_staged(row))

    def _arrive(self, row: int, arrival: Future[Machine]) -> None:
        if error := arrival.exception():
            # A reset's row cannot carry a flag, so the episode is truncated by its first step.
            self._bad_starts[row] = Ending.bad_start(self._name_task(row, error))
        self._start(row, None if error else arrival.result())
        self.lanes[row].prepare_next()
        self._batch.ready.append(row)

    def wait(
        self, count: int, timeout: float | None = None, stop: Callable[[], bool] = bool
    ) -> list[int]:
        """Hand out every ready row, once there are `count` of them or the time is up.

        `stop` is asked after each `wake`.
        """
        batch, ready = self._batch, self._batch.ready
        deadline = None if timeout is None else time.monotonic() + timeout
        while True:
            for event in batch.wait(max(count - len(ready), 0), timeout):
                self._handle(*event)
            while self._finished:
                self._on_finished(*self._finished.popleft())
            if deadline is not None:
                timeout = deadline - time.monotonic()
            if len(ready) >= count or (timeout is not None and timeout <= 0) or stop():
                break

        rows = ready.copy()
        self.rows.refresh(rows)
        self._meter.stop("step", rows)
        ready.clear()
        self._hand_out(rows, self.rows.endings)
        return rows

    def fileno(self) -> int:
        """Readable when `wait` has something to do, but for a machine that has fallen silent."""
        return self._batch.fileno()

    def watched(self, seconds: float) -> None:
        """The caller has waited that long on `fileno`, which counts against a silent machine."""
        self._batch.watched(milliseconds(seconds))

    def wake(self) -> None:
        self._batch.wake()

    def _handle(
        self, row: int, errno: int, flags: int, status: int, arg: int, verdict: bytes | None
    ) -> None:
        if errno:
            fault = Ending.fault("machine_fault", describe_fault(errno).capitalize())
            self._settle(row, self._bad_starts.pop(row, fault))
        elif verdict is not None:
            self._settle(row, self.referee.on_verdict(row, Reply(flags, status, arg, verdict)))
        elif flags & lib.WIRE_FAILED:
            self._settle(
                row, Ending.fault("machine_fault", f"The machine could not {self.rows.text(row)}")
            )
        else:
            self._review_step(row, flags)

    def _review_step(self, row: int, flags: int) -> None:
        batch, course = self._batch, self.lanes[row].plan.course
        self.rows.annotate(row, flags)
        if flags & lib.WIRE_SUBMITTED:
            limit = ""
        elif batch.out_of_time(row):
            limit = "time_limit"
        elif batch.steps[row] >= (course.limits.max_episode_steps or _NO_LIMIT):
            limit = "step_limit"
        elif course.task.dense:
            limit = None
        else:
            batch.ready.append(row)
            return
        self._settle(row, self.referee.begin(row, limit))

    def _settle(self, row: int, ending: Ending | None) -> None:
        """Make the row's step ready, unless its grading is still under way."""
        if not ending:
            return
        self._tell_meter(row, ending)
        if ending.failure_reason in ("machine_fault", "setup_fault"):
            self._batch.detach(row)
            self.rows.fail(row)
            self.lanes[row].vacate()
        if ending.is_last and self._autoreset is AutoresetMode.SAME_STEP:
            self.rows.endings[row] = self.rows.with_final_step(row, ending)
            self.restart(row)
        else:
            self.rows.endings[row] = ending
            self._batch.ready.append(row)

    def _tell_meter(self, row: int, ending: Ending) -> None:
        plan = self.lanes[row].plan
        self._meter.graded(row, ending, plan.course.task.name, plan.seed)

    def start_alike(self, source: int, seeds: Mapping[int, int | None]) -> None:
        """Start these rows as the source has just started. A given seed decides later episodes."""
        plan = self.lanes[source].plan
        later = {
            r: self.lanes[r].seeds if seed is None else Seeds(seed) for r, seed in seeds.items()
        }
        if self.options.family.driver and self.backend == "namespace":  # A fork would lose it.
            self.reset(dict.fromkeys(seeds, (plan.seed, plan.course.original)))
        else:
            self.clear(seeds)
            self.fork(source, list(seeds), drop_processes=False)
        for row in seeds:
            self.lanes[row].reseed(later[row])

    def fork(self, source: int, targets: Sequence[int], *, drop_processes: bool) -> None:
        """Make the targets continue the source's episode. If this raises, they are as before."""
        self.check_usable()
        self._check_fork(source, targets)
        if not (lane := self.lanes[source]).machine:
            raise UsageError(f"The episode of env {source} did not start, so it cannot fork")

        with self.machine_of(source) as machine:
            self.referee.read_clock(source)
            state = machine.capture(drop_processes=drop_processes)
        recipe = Recipe(Origin(machine.spec, state), lane.plan.recipe.network)
        with ExitStack() as undo:
            orders = [self._supply.order(recipe) for _ in targets]
            for order in orders:
                undo.callback(self._supply.cancel, order)
            machines = [order.machine.result() for order in orders]
            undo.pop_all()

        for row, machine in zip(targets, machines, strict=True):
            self._forget(row)
            self.lanes[row].vacate()
            self.lanes[row].plan = lane.plan
            self._start(row, machine)
            self.rows.copy(source, row)
            self.referee.accounts[row] = dataclasses.replace(self.referee.accounts[source])
            self.playing.add(row)
