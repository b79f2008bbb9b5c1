"""Resets, steps, autoresets, groups and forks, written once for every kind of env.

Ordinary steps stay in the Cython core. The engine sees an env only when it has an event. An event
stays queued until it has been handled, and a change of state is the last thing that handling does,
so an interrupt while the engine waits loses no other env's result.
"""

import asyncio
import itertools
import time
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, Protocol, TypeVar

from gymnasium.vector import AutoresetMode

from agentenv._core import SlotState
from agentenv._host import telemetry
from agentenv.engine.executor import Checkpoint, Executor
from agentenv.engine.fault_injection import inject_fault
from agentenv.engine.info_buffer import ONGOING, StepResult
from agentenv.engine.local import LocalExecutor
from agentenv.engine.metrics import EnvMetrics
from agentenv.engine.options import EnvOptions
from agentenv.engine.request import EpisodeRequest, Start
from agentenv.engine.seeds import Seeds
from agentenv.engine.slot import EnvSlot, Position
from agentenv.errors import ArgumentError, UsageError
from agentenv.machines.base import Machine, MachineSpec
from agentenv.machines.provisioning.launch_spec import Group
from agentenv.sandbox.base import EpisodeSandbox
from agentenv.tasks.episode import Episode
from agentenv.tasks.grading.grader import Grader

_Result = TypeVar("_Result")

_AT_REST = (SlotState.EMPTY, SlotState.READY, SlotState.DONE)


class Record(Protocol):
    """An episode's part of a recording. The engine has it, so that `unwrapped` misses nothing."""

    def wrap(self, sandbox: EpisodeSandbox) -> EpisodeSandbox: ...

    def place(self) -> dict[str, Any]:
        """How far it has got, as JSON. A save holds this, so the two cannot disagree."""


class Engine:
    """`size` envs, for one thread at a time. Any thread may `close` it.

    Its machines are on this host, unless it is given an `executor`. An engine that is `like`
    another shares that one's resolved tasks and reward workers.
    """

    def __init__(
        self,
        size: int,
        options: EnvOptions,
        autoreset: AutoresetMode = AutoresetMode.DISABLED,
        *,
        group_size: int | None = None,
        executor: Executor | None = None,
        like: "Engine | None" = None,
        warm: bool = True,
    ) -> None:
        self.options, self._autoreset, self.group_size = options, autoreset, group_size
        self.size = size
        seeds = [Seeds.random() for _ in range(size)]
        self._slots = [
            EnvSlot(env_id, size, group_size, seeds[env_id // (group_size or 1)])
            for env_id in range(size)
        ]
        shared = like._local if like else None  # noqa: SLF001 (of this class)
        self.executor = executor or LocalExecutor(self._slots, options, shared)
        self.table, self.buffer = self.executor.table, self.executor.buffer
        self.backend, self.close = self.executor.backend, self.executor.close
        self._metrics = EnvMetrics(options.family)
        self._fetches_ahead = warm and len(options.tasks) > 1
        self._started: set[int] = set()  # whose start the trainer has not got yet
        self._passing_groups = itertools.count()  # ids of those made by one reset
        self.records: dict[int, Record] = {}  # of the envs' current episodes
        # Of the last load: each env's saved place, and whether its episode had to start anew.
        self.loaded_places: dict[int, tuple[dict[str, Any] | None, bool]] = {}
        if group_size:
            self.buffer.add_group_column()
        if warm and options.warm_spares and not executor:
            self._local.warm_up()

    @property
    def is_local(self) -> bool:
        return isinstance(self.executor, LocalExecutor)

    @property
    def _local(self) -> LocalExecutor:
        """For what can be done only to machines on this host."""
        assert isinstance(self.executor, LocalExecutor)
        return self.executor

    @property
    def machine_spec(self) -> MachineSpec:
        """Of the tasks that name no image and no quota."""
        return self._local.resolver.blank.launch.machine

    @property
    def grader(self) -> Grader:
        return self._local.grader

    def episode(self, env_id: int) -> Episode:
        return self._local.episode(env_id)

    def episode_id(self, env_id: int) -> str:
        return self._slots[env_id].episode_id

    def run_job(self, env_id: int, job: Callable[[Machine], Awaitable[_Result]]) -> _Result:
        """Lend the machine of an env that waits for an action, and wait for the job."""
        return self._local.run_job(env_id, job)

    def output(self, env_id: int) -> str:
        """What the last action printed, before its family has decoded that."""
        return self._local.buffer.text(env_id)

    def set_options(self, options: EnvOptions, env_ids: Iterable[int]) -> None:
        """For these envs' episodes to come."""
        self._local.set_options(options, env_ids)

    def limit_steps(self, env_id: int, count: int) -> None:
        """For the running episode, in place of the default. A lower limit that was given holds."""
        self._local.limit_steps(env_id, count)

    def lend_loop(self, loop: asyncio.AbstractEventLoop) -> None:
        """For reward callables, where a coroutine steps the env."""
        self.grader.caller_loop = loop

    def make_spare(self, env_id: int, request: EpisodeRequest | None) -> None:
        self.executor.prefetch(env_id, request)

    def drop_spare(self, env_id: int) -> None:
        self._local.drop_spare(env_id)

    def drop_clones(self, env_ids: Iterable[int]) -> None:
        self._local.drop_clones(env_ids)

    def fetch_images(self, env_id: int, request: EpisodeRequest) -> None:
        self.executor.fetch_images(env_id, request)

    def async_reset(
        self, starts: Mapping[int, Start], group_size: int | None = None, *, regroup: bool = False
    ) -> None:
        """Start new episodes, dropping what these envs have in flight.

        With a `group_size`, each run of that many starts as its first does. A lasting group's
        members each go on to their own next episode, unless their start is explicit, or they are
        to `regroup`: then all go to one that none of them has played.
        """
        self.table.check_usable()
        if self.group_size and group_size not in (None, self.group_size):
            raise ArgumentError(f"This env's group_size is {self.group_size}, not {group_size}")
        if self.group_size:
            requests = self._advance_groups(starts, self.group_size, regroup)
        elif group_size and group_size > 1:
            requests = self._advance_alike(starts, group_size)
        else:
            requests = {
                env_id: self._slots[env_id].advance(each) for env_id, each in starts.items()
            }
        for env_id, request in requests.items():
            self.start(env_id, request, episode_id=starts[env_id].episode_id)

    def _advance_groups(
        self, starts: Mapping[int, Start], size: int, regroup: bool
    ) -> dict[int, EpisodeRequest]:
        firsts = {i - i % size for i, start in starts.items() if regroup or start.is_explicit}
        groups = [range(first, first + size) for first in sorted(firsts)]
        for members in groups:
            if not all(env_id in starts for env_id in members):
                raise ArgumentError(
                    f"Envs {members[0]} to {members[-1]} are a group: give a seed or a task to all "
                    "of them in one reset, or to none"
                )
        starts = dict(starts)
        for members in groups:
            slots = [self._slots[env_id] for env_id in members]
            ahead = max(slots, key=lambda slot: slot.episode_count)
            seeds, count = ahead.seeds, ahead.episode_count
            if count and starts[members[0]].is_explicit:
                count += 1  # A spare has that id, for another start.
            for env_id, slot in zip(members, slots, strict=True):
                slot.seeds, slot.episode_count = seeds, count
                starts[env_id] = starts[members[0]]
        return {env_id: self._slots[env_id].advance(start) for env_id, start in starts.items()}

    def _advance_alike(self, starts: Mapping[int, Start], size: int) -> dict[int, EpisodeRequest]:
        """For one episode. After it, each env has its own seeds again."""
        if len(starts) % size:
            raise ArgumentError(f"group_size {size} does not divide {len(starts)} envs")
        requests, env_ids = {}, list(starts)
        for at, (env_id, start) in enumerate(starts.items()):
            slot, member = self._slots[env_id], at % size
            if not member:
                first, series = slot.advance(start), tuple(env_ids[at : at + size])
                group_id = next(self._passing_groups)
            elif start.seed is not None:
                slot.seeds = Seeds(start.seed)
            slot.prefetches = not member  # The next reset may well make the same group.
            requests[env_id] = first._replace(group=Group(series, group_id, member, size))
        return requests

    def start(
        self,
        env_id: int,
        request: EpisodeRequest,
        last: StepResult | None = None,
        *,
        episode_id: str | None = None,
    ) -> None:
        """Begin this very episode. Its start comes with the result `last`, if there is one."""
        self._forget(env_id)
        slot = self._slots[env_id]
        slot.request, slot.episode_id = request, episode_id or slot.new_id(request.seed)
        if last:
            self.buffer.results[env_id] = last
        self._metrics.start("reset", [env_id])
        self.executor.start(env_id, request, slot.episode_id)
        self.table.transition(env_id, SlotState.RESETTING)

    def clear(self, env_id: int) -> None:
        """Drop the env's episode."""
        self._forget(env_id)
        self.executor.drop(env_id)

    def _forget(self, env_id: int) -> None:
        self.table.transition(env_id, SlotState.EMPTY)
        self.buffer.results.pop(env_id, None)
        self._started.discard(env_id)
        self._metrics.forget(env_id)
        self.records.pop(env_id, None)

    def finish_reset(self, env_ids: Sequence[int]) -> None:
        """Wait for these envs' starts. If one failed this raises, but the others are playing."""
        self._await_starts(env_ids)
        errors = {i: error for i in env_ids if (error := self.executor.start_error(i))}
        for env_id, error in errors.items():
            self._report(env_id, StepResult.failed_start(error))
            self.clear(env_id)
        self._deliver([env_id for env_id in env_ids if env_id not in errors])
        if errors:
            raise next(iter(errors.values()))

    def finish_autoreset(self, env_ids: list[int]) -> None:
        """Like `finish_reset`, but a start that failed is left to truncate its first step."""
        self._await_starts(env_ids)
        self._deliver(env_ids)

    def _await_starts(self, env_ids: Sequence[int]) -> None:
        waiting, table = list(env_ids), self.table
        while True:
            self._handle_events()
            while waiting and table.state(waiting[-1]) is not SlotState.RESETTING:
                waiting.pop()
            if not waiting:
                break
            table.wait(len(table.ready) + len(waiting), None)

    def reset(self, starts: Mapping[int, Start]) -> None:
        self.async_reset(starts)
        self.finish_reset(list(starts))

    def send(self, env_ids: list[int], actions: list[Any]) -> None:
        """Start a step or an autoreset in each of these distinct envs, or in none on an error."""
        over = self.table.check_send(env_ids, self._autoreset is AutoresetMode.NEXT_STEP)
        if over:
            playing = dict(zip(env_ids, actions, strict=True))
            for env_id in over:
                del playing[env_id]
            env_ids, actions = list(playing), list(playing.values())
        for env_id in env_ids if self.buffer.results else ():  # An interrupt may have left one.
            self.buffer.take_result(env_id)
        lines = self.buffer.encode(env_ids, actions)
        if self.options.surprises:
            lines = list(map(self._inject_fault, env_ids, lines))
        self.table.send(env_ids, lines)
        if telemetry.observer:
            self._metrics.start("step", env_ids)
        for env_id in over:
            self.start(env_id, self._slots[env_id].advance(Start()))

    def _inject_fault(self, env_id: int, line: Any) -> Any:
        seed, step = self._slots[env_id].request.seed, int(self.table.steps[env_id]) + 1
        return inject_fault(self.options.hooks, self.options.surprises, seed, step, line)

    def poll(
        self, count: int, timeout: float | None = None, stop: Callable[[], bool] | None = None
    ) -> bool:
        """Whether `count` results are in, after waiting until they are or the time is up.

        `stop` is asked after each `table.wake`.
        """
        table = self.table
        deadline = None if timeout is None else time.monotonic() + timeout
        while True:
            table.wait(count, 0 if table.calls else timeout)
            if table.events:
                self._handle_events()
            while table.calls:
                self._make_call()
            if deadline is not None:
                timeout = deadline - time.monotonic()
            is_met = len(table.ready) >= min(count, table.pending_count)
            if is_met or (timeout is not None and timeout <= 0) or (stop and stop()):
                return is_met

    def _make_call(self) -> None:
        """It may use this env in its turn. If it is interrupted, the next wait makes it again."""
        call = (calls := self.table.calls)[0]
        try:
            calls.popleft()
            call()
        except BaseException:
            calls.appendleft(call)
            raise

    def wait(
        self, count: int, timeout: float | None = None, stop: Callable[[], bool] | None = None
    ) -> list[int]:
        """Like `poll`, and then deliver every result that is in. Returns their envs."""
        self.poll(count, timeout, stop)
        self._deliver(env_ids := self.table.ready.copy())
        return env_ids

    def _deliver(self, env_ids: list[int]) -> None:
        self.buffer.refresh(env_ids)
        if telemetry.observer:
            self._metrics.stop("step", env_ids)
        # Only now, so that no env of a reset waits behind another's spare.
        for env_id in self._started.intersection(env_ids) if self._started else ():
            self.prefetch(env_id)
            self._started.remove(env_id)
        self.table.deliver(env_ids)

    def prefetch(self, env_id: int) -> None:
        if not (slot := self._slots[env_id]).prefetches:
            return
        if self.options.warm_spares:
            self.make_spare(env_id, slot.upcoming())
        elif self._fetches_ahead and (upcoming := slot.upcoming()):
            self.fetch_images(env_id, upcoming)

    def _handle_events(self) -> None:
        events = self.table.events
        while events:
            self._handle(events[0])
            events.popleft()

    def _handle(self, env_id: int) -> None:
        state = self.table.state(env_id)
        if state in _AT_REST or not (result := self.executor.collect(env_id)):
            return
        if state is SlotState.RESETTING:
            self._note_group(env_id)
            self._metrics.stop("reset", [env_id])
            self._started.add(env_id)
        elif result is not ONGOING:
            self._report(env_id, result)
            if result.is_last and self._autoreset is AutoresetMode.SAME_STEP:
                last = self.buffer.with_final_step(env_id, result)
                self.start(env_id, self._slots[env_id].advance(Start()), last)
                return
            self.buffer.results[env_id] = result
        self.table.transition(env_id, SlotState.DONE if result.is_last else SlotState.READY)

    def _note_group(self, env_id: int) -> None:
        if self.group_size and (group := self._slots[env_id].request.group):
            self.buffer.set_info(env_id, group=group.id)

    def _report(self, env_id: int, result: StepResult) -> None:
        task = self.buffer.info(env_id)["task"]
        self._metrics.graded(env_id, result, task, self._slots[env_id].request.seed)

    def is_playing(self, env_id: int) -> bool:
        """Whether it waits for an action."""
        return self.table.state(env_id) is SlotState.READY and not self.table.is_pending(env_id)

    def sandbox(self, env_id: int) -> EpisodeSandbox:
        self.table.check_usable()
        is_starting = self.table.state(env_id) in (SlotState.EMPTY, SlotState.RESETTING)
        if is_starting or env_id in self._started:
            raise UsageError(f"Env {env_id} has no episode yet: reset it, and wait for its start")
        sandbox, record = self.executor.sandbox(env_id), self.records.get(env_id)
        return record.wrap(sandbox) if record else sandbox

    def fork(
        self,
        source: int,
        targets: Sequence[int],
        *,
        drop_processes: bool,
        episode_ids: Collection[str] = (),
    ) -> None:
        """Make the targets continue the source's episode. If this raises, they are as before."""
        self._check_fork(source, targets)
        self.restore(self.checkpoint(source, drop_processes=drop_processes), targets, episode_ids)

    def _check_fork(self, source: int, targets: Iterable[int]) -> None:
        self.table.check_usable()
        if not self.is_playing(source):
            raise UsageError(f"Env {source} must be in an episode, with no step in flight, to fork")
        if self.executor.start_error(source):
            raise UsageError(f"The episode of env {source} did not start, so it cannot fork")
        if pending := list(filter(self.table.is_pending, targets)):
            raise UsageError(f"Env {min(pending)} has a step in flight: call recv() first")

    def checkpoint(self, env_id: int, *, drop_processes: bool) -> Checkpoint:
        self._check_fork(env_id, ())
        content = self.executor.checkpoint(env_id, drop_processes)
        steps, age_ms = int(self.table.steps[env_id]), self.table.age_ms(env_id)
        return Checkpoint(self._slots[env_id].request, steps, age_ms, content)

    def restore(
        self, checkpoint: Checkpoint, env_ids: Sequence[int], episode_ids: Collection[str] = ()
    ) -> None:
        """The checkpoint may be another engine's, if this one is like it."""
        defaults = (self._slots[env_id].new_id(checkpoint.request.seed) for env_id in env_ids)
        named = dict(zip(env_ids, episode_ids or defaults, strict=True))
        self.executor.clone(checkpoint.content, named)
        for env_id, episode_id in named.items():
            self.adopt(env_id, checkpoint, episode_id)

    def adopt(self, env_id: int, checkpoint: Checkpoint, episode_id: str) -> None:
        """Go on with the clone that the executor has started for this env."""
        self._forget(env_id)
        slot = self._slots[env_id]
        slot.request, slot.episode_id = checkpoint.request, episode_id
        self.executor.adopt_clone(env_id, checkpoint.content)
        self._note_group(env_id)
        self.table.resume(env_id, checkpoint.steps, checkpoint.age_ms, checkpoint.is_over)

    def position(self, env_id: int) -> Position:
        return Position(*(getattr(self._slots[env_id], name) for name in Position._fields))

    def move_to(self, env_id: int, position: Position) -> None:
        """Before the env adopts or starts that episode."""
        vars(self._slots[env_id]).update(position._asdict())
