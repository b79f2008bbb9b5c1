"""A machine, from the moment that it is asked for until it is released."""

import asyncio
import functools
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, Protocol, TypeVar

from agentenv._core.channel import Reply
from agentenv._core.jobs import Priority
from agentenv._host.scheduler import PRIORITY, JobGroup
from agentenv._host.threads import Future
from agentenv.errors import UsageError
from agentenv.machines.base import Machine
from agentenv.machines.provisioning.launch_spec import LaunchSpec

_Result = TypeVar("_Result")

# Work that no one waits for wakes the scheduler no sooner: a first command takes half of it.
_LEAST_DELAY_SECONDS = 0.002

_LULL_SECONDS = 0.025


class Provisioned(NamedTuple):
    """A machine that is set up, and the outputs of its set-up steps."""

    machine: Machine
    outputs: Mapping[str, Reply]


class MachineSource(Protocol):
    """The provisioner, as its jobs see it."""

    jobs: JobGroup

    @property
    def delay_seconds(self) -> float: ...
    async def provision(
        self, spec: LaunchSpec, spare: "MachineFuture | None" = None
    ) -> Provisioned: ...
    def discard(self, machine: Machine, *, may_recycle: bool = True) -> None: ...
    async def postpone(self, since: float) -> None: ...


class MachineFuture(Future[Provisioned]):
    """Any thread may hold one. Making it starts nothing, and each call may be repeated, so a holder
    that stores it before `acquire` and forgets it after `release` can be interrupted anywhere.

    `spec` may be a job that works the spec out. A `spare` is used if it can be, and released.
    """

    def __init__(
        self,
        provisioner: MachineSource,
        spec: LaunchSpec | Callable[[], Awaitable[LaunchSpec]],
        spare: "MachineFuture | None" = None,
    ) -> None:
        super().__init__()
        self.spec = spec if isinstance(spec, LaunchSpec) else None
        self._resolve = None if isinstance(spec, LaunchSpec) else spec
        self.machine: Machine | None = None
        self._provisioner, self._spare = provisioner, spare
        self._scheduler = provisioner.jobs.scheduler
        self._priority = Priority(is_urgent=False)
        self._tasks: dict[Future[Any], asyncio.Task[Any]] = {}  # by the future of each
        self.is_released, self._made_at = False, time.monotonic()
        self._delay = max(provisioner.delay_seconds, _LEAST_DELAY_SECONDS)
        self._deferral: tuple[Callable[[], object], float] | None = None
        self._is_wanted: asyncio.Event | None = None

    def defer(self, progress: Callable[[], object], seconds: float) -> None:
        """Let `prefetch` wait up to that long for a lull, in which `progress` stays the same."""
        if seconds > _LULL_SECONDS:
            self._deferral = progress, self._made_at + seconds

    def acquire(self) -> None:
        """Someone waits for it, so it goes before all that is done ahead."""
        if not self.done:
            self._scheduler.runner.promote(self._priority)
            self._post(self._provision, self)

    def prefetch(self) -> None:
        self._post(self._provision, self, self._delay)

    def is_usable(self) -> bool:
        """It is ready or on its way, and has neither failed nor died."""
        if self.is_released or self.error:
            return False
        return not (self.machine and self.machine.channel.has_hung_up())

    def use(
        self, job: Callable[[Machine], Awaitable[_Result]], future: Future[_Result] | None = None
    ) -> Future[_Result]:
        """Give the machine to a job, which `release` cancels. A `future` gets only one job."""
        future = future or Future()
        self._post(functools.partial(job, self.result().machine), future)
        return future

    def release(self) -> None:
        self.is_released = True
        self._scheduler.runner.post_within(0 if self._tasks else self._delay, self._release)

    async def take(self) -> Provisioned | None:
        """For the job that this is the spare of. Nothing, if it turns out unusable."""
        self._scheduler.runner.promote(self._priority)
        self._stop_deferring()
        if task := self._tasks.get(self):
            await asyncio.wait([task])
        if not (self.machine and self.is_usable()):
            return None
        self.machine, self.is_released = None, True
        return self.result()

    def _post(
        self, job: Callable[[], Awaitable[Any]], future: Future[Any], delay: float = 0
    ) -> None:
        if not self._scheduler.runner.post_within(delay, self._spawn, job, future):
            future.finish(error=UsageError("The env is closed"))

    def _spawn(self, job: Callable[[], Awaitable[Any]], future: Future[Any]) -> None:
        self._stop_deferring()
        if future.done or future in self._tasks:
            return
        if self.is_released:
            future.finish(error=UsageError("The machine was released"))
            return
        self._tasks[future] = task = self._provisioner.jobs.spawn(job, future)
        task.add_done_callback(lambda _: self._tasks.pop(future))

    def _stop_deferring(self) -> None:
        if self._is_wanted and self._priority.is_urgent:
            self._is_wanted.set()

    async def _wait_for_a_lull(self, progress: Callable[[], object], deadline: float) -> None:
        self._is_wanted, seen = asyncio.Event(), None
        while not self._priority.is_urgent and time.monotonic() < deadline:
            if seen == (seen := progress()):
                return
            with suppress(TimeoutError):
                async with asyncio.timeout(_LULL_SECONDS):
                    await self._is_wanted.wait()

    async def _provision(self) -> Provisioned:
        PRIORITY.set(self._priority)
        try:
            if not self._priority.is_urgent:
                await self._provisioner.postpone(self._made_at)
            if self._deferral:
                await self._wait_for_a_lull(*self._deferral)
            if self._resolve:
                self.spec = await self._resolve()
            assert self.spec
            provisioned = await self._provisioner.provision(self.spec, self._spare)
        finally:
            self._drop_inputs()
        self.machine = provisioned.machine
        return provisioned

    def _drop_inputs(self) -> None:
        spare, self._spare, self._resolve, self._deferral = self._spare, None, None, None
        if spare:
            spare.release()

    def _release(self, may_recycle: bool = True) -> None:
        self._drop_inputs()
        if not self._tasks:
            machine, self.machine = self.machine, None
            if machine:
                self._provisioner.discard(machine, may_recycle=may_recycle)
            return
        # A job may be using the channel, which must stay open until that job has ended.
        if self.machine:
            self.machine.process.kill()
        for task in self._tasks.values():
            task.cancel()
        ended = asyncio.gather(*self._tasks.values(), return_exceptions=True)
        ended.add_done_callback(lambda _: self._release(may_recycle=False))
