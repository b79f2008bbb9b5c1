"""The sandboxes that clients know by id, and their life: time-outs, pauses, forks and ends."""

import asyncio
import collections
import enum
import functools
import logging
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

from agentenv.aio.waiting import off_loop
from agentenv.errors import AgentEnvError, MachineError, UsageError
from agentenv.integrations.e2b.background import Background
from agentenv.integrations.e2b.errors import ApiError, as_api_error, at_capacity, not_running
from agentenv.integrations.e2b.hosts import HostedGuest, Hosts, Origin, ResolvedTemplate
from agentenv.integrations.e2b.network import rules_for
from agentenv.integrations.e2b.records import (
    DEFAULT_TIMEOUT,
    Network,
    Running,
    SandboxRecord,
    Setup,
)
from agentenv.integrations.e2b.settings import Settings
from agentenv.integrations.e2b.store import Store

_KEPT_SAMPLES = 360

logger = logging.getLogger("agentenv.e2b")


def new_id() -> str:
    """It can be part of a host name, and is all that guards a sandbox's public ports."""
    return secrets.token_hex(12)


def new_secrets() -> dict[str, Any]:
    return {"id": new_id(), "token": secrets.token_hex(32), "traffic_token": secrets.token_hex(32)}


class Status(enum.Enum):
    """A paused sandbox still has its guest if it has processes that no snapshot can keep."""

    RUNNING = enum.auto()
    PAUSED = enum.auto()  # from the moment that its pause begins
    GONE = enum.auto()


class Sandbox:
    """Whoever changes its state or its guest holds `changing`."""

    def __init__(self, record: SandboxRecord) -> None:
        self.record, self.state, self.changing = record, Status.PAUSED, asyncio.Lock()
        self.guest: HostedGuest | None = None
        self.timer: asyncio.TimerHandle | None = None
        self.calls: set[asyncio.Timeout] = set()  # to its guest, each of which can be cut short
        self.samples = collections.deque[dict[str, Any]](maxlen=_KEPT_SAMPLES)

    @property
    def is_paused(self) -> bool:
        return self.state is Status.PAUSED

    @property
    def has_died(self) -> bool:
        is_idle = self.state is Status.RUNNING and not self.changing.locked()
        return bool(is_idle and self.guest and self.guest.has_died)


class Sandboxes:
    """All of a server's."""

    def __init__(self, settings: Settings, store: Store, hosts: Hosts[Any]) -> None:
        self._settings, self._store, self._hosts = settings, store, hosts
        self.by_id = {record.id: Sandbox(record) for record in store.sandboxes}
        self._running: set[Sandbox] = set()
        self._starting, self._background = 0, Background()

    def counts(self) -> dict[str, int]:
        running = len(self._running)
        return {"running": running, "paused": len(self.by_id) - running, "starting": self._starting}

    def find(self, sandbox_id: str) -> Sandbox | None:
        """One whose machine turns out to have died is ended here."""
        if (sandbox := self.by_id.get(sandbox_id)) and sandbox.has_died:
            self._end_later(sandbox)
        return self.by_id.get(sandbox_id)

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
    async def serving(self, sandbox: Sandbox) -> AsyncIterator[HostedGuest]:
        """For a call to its guest. A machine that fails is ended, and is then "not found"."""
        record = sandbox.record
        if sandbox.is_paused and record.resumes_on_traffic:
            async with sandbox.changing:
                if sandbox.is_paused:
                    await self._resume(sandbox, max(record.timeout, DEFAULT_TIMEOUT), True)
        if sandbox.state is not Status.RUNNING or not (guest := sandbox.guest):
            raise not_running(record.id, is_paused=sandbox.is_paused)
        try:
            async with asyncio.timeout(None) as call:
                sandbox.calls.add(call)
                yield guest
        except (MachineError, UsageError, TimeoutError) as error:
            if sandbox.guest is guest and sandbox.state is Status.RUNNING and not call.expired():
                if isinstance(error, UsageError):
                    raise ApiError(429, str(error)) from None
                if not isinstance(error, MachineError):
                    raise
                logger.warning("The sandbox %s is lost: %s", record.id, error)
                self._end_later(sandbox)
                raise not_running(record.id, is_lost=True) from None
            raise not_running(record.id, is_paused=sandbox.is_paused) from None
        finally:
            sandbox.calls.discard(call)

    @property
    def _is_full(self) -> bool:
        return len(self._running) + self._starting >= self._settings.max_sandboxes

    async def _run(
        self, sandbox: Sandbox, start: Callable[[], Awaitable[HostedGuest]], timeout: float
    ) -> Sandbox:
        if self._is_full:
            self.all()  # Those of a lost node still count until they are looked at.
        if self._is_full:
            raise at_capacity(f"--max-sandboxes is {self._settings.max_sandboxes}")
        self._starting += 1
        try:
            sandbox.guest = guest = await start()
        finally:
            self._starting -= 1
        record, machine = sandbox.record, guest.machine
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
        self.by_id[record.id], sandbox.state = sandbox, Status.RUNNING
        self._running.add(sandbox)
        self._expire_in(sandbox, timeout)
        return sandbox

    async def create(self, source: ResolvedTemplate, record: SandboxRecord) -> Sandbox:
        rules = rules_for(self._settings.network.agent, record.network)
        start = functools.partial(self._hosts.take, source, rules)
        return await self._run(Sandbox(record), start, record.timeout)

    async def set_timeout(self, sandbox: Sandbox, seconds: float) -> None:
        async with self._changing(sandbox):
            self._running_guest(sandbox)
            self._expire_in(sandbox, seconds)

    def _expire_in(self, sandbox: Sandbox, seconds: float) -> None:
        async def expire() -> None:
            async with sandbox.changing:
                if sandbox.timer is timer:  # A change that it waited for may have put it off.
                    await self._expire(sandbox)

        if sandbox.timer:
            sandbox.timer.cancel()
        sandbox.record.end_at = time.time() + seconds
        sandbox.timer = timer = asyncio.get_running_loop().call_later(
            seconds, lambda: self._background.start(expire())
        )

    async def _expire(self, sandbox: Sandbox) -> None:
        if (record := sandbox.record).pauses_at_timeout and sandbox.state is Status.RUNNING:
            try:
                await self._pause(sandbox, record.pause_keeps_processes)
            except AgentEnvError as error:
                logger.warning("The sandbox %s could not pause, and ends: %s", record.id, error)
        if sandbox.state is Status.RUNNING:
            await self._kill(sandbox)

    def _stop(self, sandbox: Sandbox) -> None:
        self._running.discard(sandbox)
        if sandbox.timer:
            sandbox.timer.cancel()
        sandbox.timer = None

    def _forget(self, sandbox: Sandbox) -> None:
        self.by_id.pop(sandbox.record.id, None)
        sandbox.state = Status.GONE
        self._stop(sandbox)

    def _end_later(self, sandbox: Sandbox) -> None:
        self._forget(sandbox)
        self._background.start(self.kill(sandbox))

    async def kill(self, sandbox: Sandbox) -> None:
        async with sandbox.changing:
            await self._kill(sandbox)

    async def _kill(self, sandbox: Sandbox) -> None:
        was_paused = sandbox.is_paused
        self._forget(sandbox)
        await self._discard_guest(sandbox)
        if was_paused:
            await off_loop(self._store.remove, sandbox.record)

    async def _discard_guest(self, sandbox: Sandbox) -> None:
        guest, sandbox.guest = sandbox.guest, None
        if guest:
            await self._hosts.discard(guest)

    async def pause(self, sandbox: Sandbox, *, with_processes: bool) -> None:
        """It is on disk when this returns. A server that is asked to stop finishes it."""

        async def pause() -> None:
            async with self._changing(sandbox):
                if sandbox.is_paused:
                    raise ApiError(409, f"The sandbox {sandbox.record.id} is already paused")
                await self._pause(sandbox, with_processes)

        await asyncio.shield(self._background.start(pause()))

    async def _pause(self, sandbox: Sandbox, with_processes: bool) -> None:
        record, guest, sandbox.state = sandbox.record, self._running_guest(sandbox), Status.PAUSED
        try:
            snapshot, running, is_frozen = await guest.pause(with_processes=with_processes)
            saved = await off_loop(self._store.save, snapshot, running)
            setup = record.setup.model_copy(update={"saved": saved})
            await off_loop(self._store.put, record.model_copy(update={"setup": setup}))
        except BaseException:
            sandbox.state = Status.RUNNING
            await off_loop(self._store.remove, record)
            await guest.resume()
            raise
        record.setup = setup
        self._stop(sandbox)
        while sandbox.calls:
            sandbox.calls.pop().reschedule(0)
        if not is_frozen:
            await self._discard_guest(sandbox)

    async def resume(
        self, sandbox: Sandbox, timeout: float, *, with_processes: bool = True
    ) -> bool:
        """Returns whether it was paused. A running one's time-out is only ever made longer."""
        async with self._changing(sandbox):
            if was_paused := sandbox.is_paused:
                await self._resume(sandbox, timeout, with_processes)
            elif time.time() + timeout > sandbox.record.end_at:
                self._expire_in(sandbox, timeout)
            return was_paused

    async def _resume(self, sandbox: Sandbox, timeout: float, with_processes: bool) -> None:
        await self._run(sandbox, lambda: self._wake(sandbox, with_processes), timeout)
        await off_loop(self._store.remove, sandbox.record)

    async def _wake(self, sandbox: Sandbox, with_processes: bool) -> HostedGuest:
        record = sandbox.record
        if with_processes and (guest := sandbox.guest):
            with suppress(MachineError):  # The store has it too.
                await self._hosts.wake(guest)
                return guest
        assert record.setup.saved
        running = record.setup.saved.running if with_processes else Running()
        snapshot = await off_loop(self._store.load, record.setup.saved)
        guest = await self._start(snapshot, record, running)
        await self._discard_guest(sandbox)
        return guest

    async def _start(self, origin: Origin, record: SandboxRecord, running: Running) -> HostedGuest:
        rules = rules_for(self._settings.network.agent, record.network)
        guest: HostedGuest = await self._hosts.start(origin, record.setup, running, rules)
        return guest

    def _running_guest(self, sandbox: Sandbox) -> HostedGuest:
        if sandbox.is_paused or not sandbox.guest:
            raise ApiError(409, f"The sandbox {sandbox.record.id} is paused: connect to it first")
        return sandbox.guest

    async def fork(self, sandbox: Sandbox, count: int, timeout: float) -> list[Sandbox | ApiError]:
        async with self._changing(sandbox):
            guest = self._running_guest(sandbox)
            snapshot, running = await guest.snapshot(with_processes=True)

        async def start_one() -> Sandbox | ApiError:
            record = sandbox.record.model_copy(update=new_secrets())
            start = functools.partial(self._start, snapshot, record, running)
            try:
                return await self._run(Sandbox(record), start, timeout)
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

        async def expire(sandbox: Sandbox) -> None:
            async with sandbox.changing:
                await self._expire(sandbox)

        await asyncio.gather(*map(expire, list(self._running)))
        await self._background.finish()
