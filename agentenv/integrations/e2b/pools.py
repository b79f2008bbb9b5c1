"""Starts guests while the host has room, and keeps some warm for each template in use."""

import asyncio
import copy
import dataclasses
import functools
import os
from collections.abc import Awaitable, Callable
from contextlib import suppress

from agentenv._host.config import VmConfig
from agentenv._host.lru import LruCache
from agentenv._host.network_rules import Rules
from agentenv.aio.waiting import off_loop
from agentenv.errors import AgentEnvError
from agentenv.integrations.e2b.accounts import Accounts
from agentenv.integrations.e2b.admission import Admission
from agentenv.integrations.e2b.background import Background
from agentenv.integrations.e2b.errors import at_capacity
from agentenv.integrations.e2b.guest import Guest
from agentenv.integrations.e2b.hosts import Origin, ResolvedTemplate
from agentenv.integrations.e2b.records import Running, Setup
from agentenv.integrations.e2b.routes.routers import serve_guest
from agentenv.integrations.e2b.settings import Settings
from agentenv.machines.provisioning.launch_spec import LaunchSpec
from agentenv.machines.provisioning.spares import Spares
from agentenv.machines.selection import machine_spec
from agentenv.sandbox.snapshot import Snapshot
from agentenv.sandbox.source import find_source

MAX_POOLS = 32
MAX_WAITING_STARTS = 512
IDLE_SECONDS = 600

_REFILL_DELAY = 0.02  # so that it does not share a core with the sandbox's first command


class _WarmGuest:
    """A spare whose start command has run too."""

    def __init__(self, pools: "Pools", start: Callable[[], Awaitable[Guest]]) -> None:
        self._pools, self._start = pools, start

    def prefetch(self) -> None:
        self.started = self._pools.background.start(self._try_start())

    async def _try_start(self) -> Guest | None:
        with suppress(AgentEnvError):  # A start that a client waits for says why.
            return await self._start()
        return None

    def is_usable(self) -> bool:
        if not self.started.done() or self.started.exception():  # Its taker waits, or hears why.
            return True
        return bool((guest := self.started.result()) and not guest.has_died)

    def release(self) -> None:
        self.started.cancel()
        self._pools.background.start(self._discard())

    async def _discard(self) -> None:
        await asyncio.wait([self.started])
        if not self.started.cancelled() and (guest := self.started.result()):
            await self._pools.discard(guest)


@dataclasses.dataclass
class _Pool:
    source: ResolvedTemplate
    spec: asyncio.Task[LaunchSpec]
    accounts: Accounts | None = None  # as every guest of it starts with
    warm: Spares[_WarmGuest] = dataclasses.field(default_factory=Spares)
    uses: int = 0
    expiry: asyncio.TimerHandle | None = None


class Pools:
    """The `Hosts` that is this host alone."""

    serve = staticmethod(serve_guest)

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._pools: LruCache[Setup, _Pool] = LruCache(MAX_POOLS)
        self._guests: set[Guest] = set()
        self.background = Background()
        self._turns = asyncio.Semaphore(max(4, 2 * len(os.sched_getaffinity(0))))
        self._admission = Admission(settings.min_free_mib)
        self._waiting = 0

    @property
    def warm_count(self) -> int:
        return sum(len(pool.warm) for pool in self._pools.values())

    def _resolve(self, origin: Origin, setup: Setup) -> LaunchSpec:
        """For an image, this blocks. The spec has all of the network that the operator opened."""
        machine, network = self._settings.machine, Rules(agent=self._settings.network.agent)
        if isinstance(origin, Snapshot):
            placed = VmConfig(jailer=machine.jailer, cpu_affinity=machine.cpu_affinity)
            return find_source(placed, network, origin)._replace(network=network)
        sized = dataclasses.replace(
            machine,
            vcpus=setup.vcpus or machine.vcpus,
            mem_size_mib=setup.mem_size_mib or machine.mem_size_mib,
        )
        return LaunchSpec(machine_spec(sized, self._settings.backend, origin), network=network)

    def admit(self, mem_size_mib: int) -> None:
        self._admission.require_fit(mem_size_mib)
        if shortage := self._admission.shortage(mem_size_mib):
            for _, pool in self._pools.clear():
                self._drain(pool)
            raise at_capacity(shortage)

    async def wake(self, guest: Guest) -> None:
        self.admit(guest.machine.mem_size_mib)
        await guest.resume()

    async def start(self, origin: Origin, setup: Setup, running: Running, network: Rules) -> Guest:
        resolve = functools.partial(self._resolve, origin, setup)
        spec = resolve() if isinstance(origin, Snapshot) else await off_loop(resolve)
        return await self._launch(spec._replace(network=network), setup, running)

    async def _launch(
        self, spec: LaunchSpec, setup: Setup, running: Running, accounts: Accounts | None = None
    ) -> Guest:
        guest = None
        try:
            if (waiting := self._waiting) >= MAX_WAITING_STARTS:
                raise at_capacity(f"{waiting} are waiting to start")
            self._waiting += 1
            try:
                async with self._turns:
                    self.admit(spec.machine.mem_size_mib)
                    self._admission.count_start()
                    self._guests.add(guest := Guest(spec, setup, copy.copy(accounts) or Accounts()))
                    await guest.until_launched()
            finally:
                self._waiting -= 1
            if not accounts:
                await guest.accounts.read(guest.access)
            await guest.carry_on(running)
        except BaseException:
            if guest:
                await self.discard(guest)
            raise
        return guest

    async def _start_from(self, pool: _Pool, network: Rules | None = None) -> Guest:
        spec, setup = await asyncio.shield(pool.spec), pool.source.setup
        running = setup.saved.running if setup.saved else Running()
        spec = spec._replace(network=network or spec.network)
        guest = await self._launch(spec, setup, running, pool.accounts)
        pool.accounts = pool.accounts or copy.copy(guest.accounts)
        return guest

    def pooled(self, setup: Setup) -> ResolvedTemplate | None:
        return pool.source if (pool := self._pools.get(setup)) else None

    def _pool_for(self, source: ResolvedTemplate) -> _Pool:
        if not (pool := self._pools.get(source.setup)):
            spec = self.background.start(
                off_loop(lambda: self._resolve(source.origin(), source.setup))
            )
            for _, evicted in self._pools.put(source.setup, pool := _Pool(source, spec)):
                self._drain(evicted)
        if pool.expiry:
            pool.expiry.cancel()
        pool.expiry = asyncio.get_running_loop().call_later(IDLE_SECONDS, self.forget, source.setup)
        return pool

    async def take(self, source: ResolvedTemplate, network: Rules) -> Guest:
        pool = self._pool_for(source)
        try:
            spec = await asyncio.shield(pool.spec)
        except AgentEnvError:
            self.forget(source.setup)
            raise
        self.admit(spec.machine.mem_size_mib)
        guest = await self._take_warm(pool) or await self._start_from(pool, network)
        try:
            await guest.enforce(network)
        except BaseException:
            await self.discard(guest)
            raise
        pool.uses += 1
        asyncio.get_running_loop().call_later(_REFILL_DELAY, self._refill, pool)
        return guest

    async def warm_up(self, source: ResolvedTemplate) -> None:
        await self.discard(await self.take(source, Rules(agent=self._settings.network.agent)))

    async def _take_warm(self, pool: _Pool) -> Guest | None:
        while spare := pool.warm.first_usable():
            pool.warm.popleft()
            if guest := await spare.started:
                return guest
        return None

    def _refill(self, pool: _Pool) -> None:
        """A template that has been used once, as each task's own may be, gets one."""
        if pool.expiry and pool.source.may_start_early:
            size = pool.spec.result().machine.mem_size_mib
            wanted = min(pool.uses, self._settings.warm)
            while len(pool.warm) < wanted and not self._admission.shortage(2 * size):
                pool.warm.add(_WarmGuest(self, functools.partial(self._start_from, pool)))

    def _drain(self, pool: _Pool) -> None:
        if pool.expiry:
            pool.expiry.cancel()
        pool.expiry = None
        pool.warm.release()

    def forget(self, setup: Setup) -> None:
        if pool := self._pools.pop(setup):
            self._drain(pool)

    async def discard(self, guest: Guest) -> None:
        try:
            await guest.close()
        finally:
            self._guests.discard(guest)

    async def close(self) -> None:
        for _, pool in self._pools.clear():
            self._drain(pool)
        await self.background.cancel()
        await asyncio.gather(*map(self.discard, list(self._guests)))
