"""Makes and destroys one owner's machines, as jobs of the scheduler."""

import asyncio
import os
import time
import weakref
from collections.abc import Awaitable, Callable, Iterator
from contextlib import closing, contextmanager

from agentenv._core.jobs import Priority
from agentenv._host.lru import LruCache
from agentenv._host.scheduler import PRIORITY, JobGroup, close_unattended, in_thread
from agentenv._host.storage import is_cache_disk_full
from agentenv._host.workers import interrupted_by, is_cancelled
from agentenv.errors import HostError, MachineError, UsageError, host_errors
from agentenv.machines.base import Launcher, Machine, MachineSpec, State
from agentenv.machines.launchers import Launchers
from agentenv.machines.network.variables import proxy_variables
from agentenv.machines.provisioning.future import MachineFuture, Provisioned
from agentenv.machines.provisioning.groups import GroupStarts
from agentenv.machines.provisioning.idle import IdleMachines
from agentenv.machines.provisioning.launch_spec import LaunchSpec
from agentenv.machines.provisioning.snapshot_cache import SnapshotCache, StartState
from agentenv.machines.usage import machine_metrics

# So many launchers stay while they have no machine, in case their image comes round again.
_KEPT_LAUNCHERS = 16

# Work done ahead waits for this share of a launch's time, which counts as no more than the slowest.
_DELAY_SHARE, _SLOWEST_LAUNCH = 0.2, 0.5


@contextmanager
def _full_disk_named() -> Iterator[None]:
    """On tmpfs, even reading a hole in a snapshot's memory takes room. With none, a VM hangs."""
    try:
        yield
    except MachineError as error:
        if is_cache_disk_full():
            advice = "No space left on the cache's disk: free some, or change AGENTENV_HOME"
            raise HostError(f"{error}. {advice}") from error
        raise


class Provisioner:
    """Owns every machine that it makes, until that is released or it closes.

    It closes itself if `owner` is collected, or the interpreter exits, before that. Any thread may
    call `future`, `check_usable` and `close`. The rest is for jobs.
    """

    def __init__(self, owner: object) -> None:
        self._pid = os.getpid()
        self._is_closed = False
        self._closing = asyncio.Lock()
        self._kept: LruCache[MachineSpec, Launcher] = LruCache(_KEPT_LAUNCHERS)
        self._machines: dict[Machine, Launcher] = {}
        self._teardowns: dict[Machine, asyncio.Task[None]] = {}
        self._idle = IdleMachines(self._destroy)
        self.groups = GroupStarts(self)
        self._launch_seconds = 0.0  # the least that one has taken
        self._urgent_starts = 0
        with host_errors("start a machine"):
            self.jobs = JobGroup()
        self._finalizer = weakref.finalize(owner, close_unattended, self.close)

    def future(
        self,
        spec: LaunchSpec | Callable[[], Awaitable[LaunchSpec]],
        spare: MachineFuture | None = None,
    ) -> MachineFuture:
        """A machine to acquire or to prefetch, and then to release."""
        return MachineFuture(self, spec, spare)

    def check_usable(self, what: str) -> None:
        if self._is_closed:
            raise UsageError(f"The {what} is closed")
        if self._pid != os.getpid():
            raise UsageError(f"The {what} belongs to the parent process; make one in this process")

    @property
    def _launchers(self) -> Launchers:
        return self.jobs.scheduler.service(Launchers)

    async def launcher_for(self, spec: MachineSpec) -> Launcher:
        """It is kept for a while."""
        if not (launcher := self._kept.get(spec)):
            launcher = await self._launchers.acquire(spec)
            if self._kept.get(spec):
                self._launchers.release(spec)
            self._kept.pop(spec)
            # Their images cannot be evicted for as long as they, or their idle machines, stay.
            dropped = self._kept.clear() if launcher.is_cache_full else []
            for evicted, _ in dropped + self._kept.put(spec, launcher):
                self._idle.expire(evicted)
                self._launchers.release(evicted)
        return launcher

    async def provision(self, spec: LaunchSpec, spare: MachineFuture | None = None) -> Provisioned:
        """Start a machine and set it up, by way of `spare` if that can serve."""
        if spare and spare.spec not in (spec, spec.alone, spec.clean):
            spare.release()
            spare = None
        if spare and spare.spec == spec and (taken := await spare.take()):
            return taken
        if spec.group:
            return await self.groups.provision(spec, spare)
        taken = await spare.take() if spare and spare.spec == spec.clean else None
        self._urgent_starts += (is_urgent := PRIORITY.get().is_urgent)
        try:
            return await (self._set_up(taken.machine, spec) if taken else self._start(spec))
        finally:
            self._urgent_starts -= is_urgent

    async def _start(self, spec: LaunchSpec) -> Provisioned:
        state = spec.snapshot
        if spec.prepare:
            snapshots, clean = self.jobs.scheduler.service(SnapshotCache), spec.clean
            key = clean, (await self.launcher_for(spec.machine)).held  # if it was built anew
            state = (await snapshots.get(key, lambda: self._prepare(clean), self.jobs)).state
        if machine := self._idle.take(spec.machine):
            try:
                machine_metrics.add(machine)
                with self._discarding_on_error(machine), host_errors("start a machine"):
                    await machine.assign(state)
                return await self._set_up(machine, spec)
            except (MachineError, HostError):
                if machine.has_launched:  # Otherwise it died while it was idle, or cannot go on.
                    raise
        return await self._set_up(await self._new_machine(spec, state), spec)

    async def _new_machine(self, spec: LaunchSpec, state: State | None) -> Machine:
        launcher = await self.launcher_for(spec.machine)
        self._launchers.retain(launcher.spec)
        try:
            machine = await launcher.new_machine(state)
        except BaseException:
            self._launchers.release(launcher.spec)
            raise
        self._machines[machine] = launcher
        machine_metrics.add(machine)
        return machine

    async def _set_up(self, machine: Machine, spec: LaunchSpec) -> Provisioned:
        with self._discarding_on_error(machine), host_errors("start a machine"), _full_disk_named():
            pipeline = machine.pipeline()
            if spec.snapshot and machine.spec.keeps_processes:  # Its agent's clock is kept too.
                pipeline.clear_clock()
            if spec.network.needs_proxy and not machine.proxy:
                await machine.execute(pipeline)
                await in_thread(machine.open_proxy, spec.network)
                neighbours = (pipeline := machine.pipeline()).state.layout.neighbours
                pipeline.add_variables(proxy_variables(spec.network, "agent", neighbours))
            pipeline.start_services(machine.stopped_services, are_required=spec.needs_services)
            machine.stopped_services = ()
            for step in spec.setup:
                step(pipeline, spec.seed)
            if spec.needs_shell and not (spec.setup or pipeline.state.has_shell):
                pipeline.start_shell()
            outputs = await machine.execute(pipeline)
        self._launch_seconds = min(machine.launch_seconds, self._launch_seconds or _SLOWEST_LAUNCH)
        return Provisioned(machine, outputs)

    async def _prepare(self, spec: LaunchSpec) -> StartState:
        machine, _ = await self.provision(spec._replace(prepare=(), setup=spec.prepare))
        try:
            return StartState(await machine.capture_last(True))
        finally:
            self.discard(machine)

    @property
    def delay_seconds(self) -> float:
        """Where cores are few, an episode's first command should not share one with our work."""
        return self._launch_seconds * _DELAY_SHARE

    async def postpone(self, since: float) -> None:
        if (left := since + self.delay_seconds - time.monotonic()) > 0:
            await asyncio.sleep(left)

    @contextmanager
    def _discarding_on_error(self, machine: Machine) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._destroy(machine)
            raise

    def discard(self, machine: Machine, *, may_recycle: bool = True) -> None:
        """End the episode of a machine that no job is using."""
        if machine not in self._machines or machine in self._teardowns:
            return
        machine_metrics.remove(machine)
        if may_recycle and not self._is_closed and (recycled := machine.recycle()):
            recycled.counted_cpu_seconds = machine.counted_cpu_seconds
            self._machines[recycled] = launcher = self._machines[machine]
            self._idle.put(recycled)
            if machine.closes_at_once:
                del self._machines[machine]
                machine.close()
                return
            self._launchers.retain(launcher.spec)
        self._destroy(machine)

    def _destroy(self, machine: Machine) -> None:
        if machine in self._machines and machine not in self._teardowns:
            self._teardowns[machine] = asyncio.ensure_future(self._tear_down(machine))

    async def wait_until_gone(self, machine: Machine) -> None:
        """After `discard`: until it no longer uses its snapshot."""
        if teardown := self._teardowns.get(machine):
            await asyncio.wait([teardown])

    async def _tear_down(self, machine: Machine) -> None:
        PRIORITY.set(Priority(is_urgent=False))
        try:
            if not self._is_closed:
                await self.postpone(time.monotonic())
                if self._urgent_starts:
                    await asyncio.sleep(2 * self._launch_seconds)
            machine_metrics.remove(machine)
            await machine.destroy()
            if not self._is_closed:
                await self._machines[machine].prespawn()
        finally:
            self._launchers.release(self._machines.pop(machine).spec)
            del self._teardowns[machine]

    def close(self) -> None:
        """Returns once every machine is gone. In a forked child, it leaves them alone."""
        self._is_closed = True
        self.jobs.close(self._close)
        self._finalizer.detach()

    async def _close(self) -> None:
        async with self._closing:
            for machine in self._machines:
                machine.streams.close()
                machine.process.kill()
            await self.jobs.cancel()
            self._idle.clear()
            for machine in list(self._machines):
                self._destroy(machine)
            while self._teardowns:
                await asyncio.wait(self._teardowns.values())
            self.groups.close()
            for spec, _ in self._kept.clear():
                self._launchers.release(spec)
            await self._launchers.close()


@contextmanager
def temporary_machine(spec: LaunchSpec) -> Iterator[Machine]:
    """A machine for blocking code. Within a job that is cancelled, it dies."""
    future: MachineFuture | None = None

    def interrupt() -> None:
        if future and future.machine:
            future.machine.process.kill()
        elif future:
            future.release()

    with interrupted_by(interrupt), closing(Provisioner(interrupt)) as provisioner:
        future = provisioner.future(spec)
        if is_cancelled():
            future.release()
        future.acquire()
        with _full_disk_named():
            yield future.result().machine
