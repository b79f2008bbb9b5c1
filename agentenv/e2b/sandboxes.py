"""The sandboxes that clients know by id, and their life: time-outs, pauses, forks and ends."""

import asyncio
import logging
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

from agentenv.aio.waiting import off_loop
from agentenv.e2b.errors import ApiError, as_api_error, at_capacity, not_running
from agentenv.e2b.guest import Guest
from agentenv.e2b.network import rules_for
from agentenv.e2b.pools import Pools, Source
from agentenv.e2b.records import Network, Running, SandboxRecord, Setup
from agentenv.e2b.settings import Settings
from agentenv.e2b.store import Store
from agentenv.e2b.usage import Usage
from agentenv.errors import AgentEnvError, MachineError, SnapshotError, UsageError
from agentenv.provisioning.launch_spec import LaunchSpec
from agentenv.sandbox.snapshot import contents_of

DEFAULT_TIMEOUT = 300

logger = logging.getLogger("agentenv.e2b")


def new_id() -> str:
    """It can be part of a host name, and is all that guards a sandbox's public ports."""
    return secrets.token_hex(12)


def new_secrets() -> dict[str, Any]:
    return {"id": new_id(), "token": secrets.token_hex(32), "traffic_token": secrets.token_hex(32)}


class Sandbox:
    """A paused one still has its guest if it has processes that no snapshot can keep."""

    def __init__(self, record: SandboxRecord, guest: Guest | None = None) -> None:
        self.record, self.guest = record, guest
        self.is_paused = guest is None
        self.changing = asyncio.Lock()  # its state, or its machine
        self.timer: asyncio.TimerHandle | None = None
        self.usage = Usage()


class Sandboxes:
    """All of a server's."""

    def __init__(self, settings: Settings, store: Store, pools: Pools) -> None:
        self._settings, self._store, self._pools = settings, store, pools
        self.by_id = {record.id: Sandbox(record) for record in store.sandboxes}
        self._running: set[Sandbox] = set()
        self._starting = 0

    def counts(self) -> dict[str, int]:
        running = len(self._running)
        return {"running": running, "paused": len(self.by_id) - running, "starting": self._starting}

    def find(self, sandbox_id: str) -> Sandbox | None:
        """One whose machine has died is gone."""
        sandbox = self.by_id.get(sandbox_id)
        is_idle = sandbox and not (sandbox.is_paused or sandbox.changing.locked())
        if sandbox and is_idle and sandbox.guest and sandbox.guest.has_died:
            self._end_later(sandbox)
            return None
        return sandbox

    def all(self) -> list[Sandbox]:
        return list(filter(None, map(self.find, list(self.by_id))))

    def get(self, sandbox_id: str) -> Sandbox:
        if not (sandbox := self.find(sandbox_id)):
            raise ApiError(404, f"The sandbox {sandbox_id:.40} was not found")
        return sandbox

    @asynccontextmanager
    async def _changing(self, sandbox: Sandbox) -> AsyncIterator[None]:
        async with sandbox.changing:
            self.get(sandbox.record.id)
            try:
                yield
            except MachineError:
                if not sandbox.is_paused:
                    self._end_later(sandbox)
                raise

    @asynccontextmanager
    async def serving(self, sandbox: Sandbox) -> AsyncIterator[Guest]:
        """For a call to its guest. A machine that fails is ended, and is then "not found"."""
        if sandbox.is_paused and sandbox.record.resumes_on_traffic:
            await self.resume(sandbox, DEFAULT_TIMEOUT)
        if sandbox.is_paused or not (guest := sandbox.guest):
            raise not_running(sandbox.record.id, is_paused=sandbox.is_paused)
        try:
            yield guest
        except (MachineError, UsageError) as error:
            if sandbox.guest is guest and not sandbox.is_paused:
                if isinstance(error, UsageError):
                    raise ApiError(429, str(error)) from None
                logger.warning("The sandbox %s is lost: %s", sandbox.record.id, error)
                self._end_later(sandbox)
            is_paused = sandbox.is_paused and sandbox.record.id in self.by_id
            raise not_running(sandbox.record.id, is_paused=is_paused) from None

    async def _run(
        self, sandbox: Sandbox, start: Callable[[], Awaitable[Guest]], timeout: float
    ) -> Sandbox:
        if len(self._running) + self._starting >= (most := self._settings.max_sandboxes):
            raise at_capacity(f"--max-sandboxes is {most}")
        self._starting += 1
        try:
            sandbox.guest = guest = await start()
        finally:
            self._starting -= 1
        record, machine = sandbox.record, guest.spec.machine
        sizes = {"vcpus": machine.vcpus, "mem_size_mib": machine.mem_size_mib}
        record.setup = record.setup.model_copy(update={**sizes, "saved": None})
        record.disk_mib = machine.disk_mib or machine.mem_size_mib // 2
        record.started_at = round(time.time(), 3)  # as exact as any client can send it back
        guest.variables = {
            "E2B_SANDBOX": "true",
            "E2B_SANDBOX_ID": record.id,
            "E2B_TEMPLATE_ID": record.template_id,
            **dict(record.setup.variables),
        }
        self.by_id[record.id], sandbox.is_paused = sandbox, False
        self._running.add(sandbox)
        self._expire_in(sandbox, timeout)
        return sandbox

    async def create(self, source: Source, record: SandboxRecord, timeout: float) -> Sandbox:
        rules = rules_for(self._settings.network.agent, record.network)
        return await self._run(Sandbox(record), lambda: self._pools.take(source, rules), timeout)

    async def set_timeout(self, sandbox: Sandbox, seconds: float) -> None:
        async with self._changing(sandbox):
            self._running_guest(sandbox)
            self._expire_in(sandbox, seconds)

    def _expire_in(self, sandbox: Sandbox, seconds: float) -> None:
        if sandbox.timer:
            sandbox.timer.cancel()
        sandbox.record.end_at = time.time() + seconds
        sandbox.timer = asyncio.get_running_loop().call_later(
            seconds, lambda: self._pools.in_background(self._expire(sandbox))
        )

    async def _expire(self, sandbox: Sandbox) -> None:
        if not (record := sandbox.record).pauses_at_timeout:
            await self.kill(sandbox)
            return
        try:
            await self.pause(sandbox, with_processes=record.pause_keeps_processes)
        except AgentEnvError as error:
            if record.id in self.by_id and not sandbox.is_paused:
                logger.warning(
                    "The sandbox %s could not pause at its time-out: %s", record.id, error
                )
                await self.kill(sandbox)

    def _stop(self, sandbox: Sandbox) -> None:
        self._running.discard(sandbox)
        if sandbox.timer:
            sandbox.timer.cancel()
        sandbox.timer = None

    def _end_later(self, sandbox: Sandbox) -> None:
        self.by_id.pop(sandbox.record.id, None)
        self._pools.in_background(self.kill(sandbox))

    async def kill(self, sandbox: Sandbox) -> None:
        async with sandbox.changing:
            self.by_id.pop(sandbox.record.id, None)
            self._stop(sandbox)
            was_paused, sandbox.is_paused = sandbox.is_paused, False
            await self._discard_guest(sandbox)
            if was_paused:
                await off_loop(self._store.remove, sandbox.record)

    async def _discard_guest(self, sandbox: Sandbox) -> None:
        guest, sandbox.guest = sandbox.guest, None
        if guest:
            await self._pools.discard(guest)

    async def pause(self, sandbox: Sandbox, *, with_processes: bool) -> None:
        """It is on disk when this returns."""
        async with self._changing(sandbox):
            if sandbox.is_paused or not sandbox.guest:
                raise ApiError(409, f"The sandbox {sandbox.record.id} is already paused")
            sandbox.is_paused = True
            try:
                keeps_guest = await self._store_paused(
                    sandbox.record, sandbox.guest, with_processes
                )
            except BaseException:
                sandbox.is_paused = False
                await off_loop(self._store.remove, sandbox.record)
                raise
            self._stop(sandbox)
            if not keeps_guest:
                await self._discard_guest(sandbox)

    async def _store_paused(
        self, record: SandboxRecord, guest: Guest, with_processes: bool
    ) -> bool:
        """Returns whether the guest has been paused, since the store could not take all of it."""
        try:
            snapshot, running = await guest.snapshot(with_processes=with_processes)
            keeps_guest = (
                with_processes and not running.is_kept and bool(record.setup.start_command)
            )
        except SnapshotError:
            snapshot, running = await guest.snapshot(with_processes=False)
            keeps_guest = True
        saved = await off_loop(self._store.save, snapshot, running)
        setup = record.setup.model_copy(update={"saved": saved})
        await off_loop(self._store.put, record.model_copy(update={"setup": setup}))
        if keeps_guest:
            await guest.box.pause()
        record.setup = setup
        return keeps_guest

    async def resume(
        self, sandbox: Sandbox, timeout: float, *, with_processes: bool = True
    ) -> bool:
        """Returns whether it was paused. A running one's time-out is only ever made longer."""
        async with self._changing(sandbox):
            if not sandbox.is_paused:
                if time.time() + timeout > sandbox.record.end_at:
                    self._expire_in(sandbox, timeout)
                return False
            await self._run(sandbox, lambda: self._wake(sandbox, with_processes), timeout)
            await off_loop(self._store.remove, sandbox.record)
            return True

    async def _wake(self, sandbox: Sandbox, with_processes: bool) -> Guest:
        record = sandbox.record
        if with_processes and (guest := sandbox.guest):
            self._pools.admit(guest.spec.machine.mem_size_mib)
            with suppress(MachineError):  # The store has it too.
                await guest.box.resume()
                return guest
        assert record.setup.saved
        running = record.setup.saved.running if with_processes else Running()
        spec = await off_loop(self._pools.resolve, record.setup)
        guest = await self._start(spec, record, running)
        await self._discard_guest(sandbox)
        return guest

    async def _start(self, spec: LaunchSpec, record: SandboxRecord, running: Running) -> Guest:
        rules = rules_for(self._settings.network.agent, record.network)
        return await self._pools.start(spec._replace(network=rules), record.setup, running)

    def _running_guest(self, sandbox: Sandbox) -> Guest:
        if sandbox.is_paused or not sandbox.guest:
            raise ApiError(409, f"The sandbox {sandbox.record.id} is paused: connect to it first")
        return sandbox.guest

    async def fork(self, sandbox: Sandbox, count: int, timeout: float) -> list[Sandbox | ApiError]:
        async with self._changing(sandbox):
            guest = self._running_guest(sandbox)
            snapshot, running = await guest.snapshot(with_processes=True)
        spec = LaunchSpec(*contents_of(snapshot))

        async def start_one() -> Sandbox | ApiError:
            record = sandbox.record.model_copy(update=new_secrets())
            try:
                return await self._run(
                    Sandbox(record), lambda: self._start(spec, record, running), timeout
                )
            except AgentEnvError as error:
                return as_api_error(error)

        return await asyncio.gather(*(start_one() for _ in range(count)))

    async def snapshot(self, sandbox: Sandbox, *, with_processes: bool) -> Setup:
        """How to start from this moment."""
        async with self._changing(sandbox):
            guest = self._running_guest(sandbox)
            snapshot, running = await guest.snapshot(with_processes=with_processes)
        saved = await off_loop(self._store.save, snapshot, running)
        return sandbox.record.setup.model_copy(update={"saved": saved})

    async def set_network(self, sandbox: Sandbox, network: Network) -> None:
        rules = rules_for(self._settings.network.agent, network)
        async with self._changing(sandbox):
            await self._running_guest(sandbox).enforce(rules)
            sandbox.record.network = network

    async def close(self) -> None:
        """Those that would pause at their time-out do so now."""
        await asyncio.gather(*map(self._expire, list(self._running)))
