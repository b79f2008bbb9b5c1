"""The actor on each node. It has the node's pools, and knows its guests by the server's numbers."""

import asyncio
import functools
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import ray
from starlette.types import Scope

from agentenv._host.network_rules import Rules
from agentenv._host.telemetry import Usage
from agentenv.aio.waiting import off_loop
from agentenv.distributed.image_transfer import ImageReceiver
from agentenv.engine.local import allow_envs
from agentenv.errors import UsageError, host_errors
from agentenv.images.cache import store
from agentenv.images.cache.folders import Lease
from agentenv.images.image import Image
from agentenv.integrations.e2b.background import Background
from agentenv.integrations.e2b.cluster.relay import Batch, Exchange
from agentenv.integrations.e2b.cluster.snapshots import (
    IncomingSnapshot,
    Outline,
    Part,
    outline_of,
    parts_of,
)
from agentenv.integrations.e2b.guest import Guest
from agentenv.integrations.e2b.hosts import Origin, ResolvedTemplate
from agentenv.integrations.e2b.pools import Pools
from agentenv.integrations.e2b.records import Running, Setup
from agentenv.integrations.e2b.settings import Settings
from agentenv.machines.base import MachineSpec
from agentenv.machines.usage import machine_metrics
from agentenv.sandbox.snapshot import Snapshot

Delivered = Image | int  # an image whose layers the node holds, or a snapshot's number

_REPORT_SECONDS = 0.5
_ABANDONED_SECONDS = 600  # with no call for a report, as when the server's host has vanished


class Report(NamedTuple):
    """What the server would otherwise have to ask for at each request."""

    dead: frozenset[int] = frozenset()  # guests
    warm_count: int = 0


class SandboxActor:
    """It ends itself after the server. Ray would end it too abruptly to remove its disks."""

    def __init__(self) -> None:
        self._background = Background()
        self._ending: asyncio.TimerHandle | None = None
        self._put_off_ending()

    def _put_off_ending(self) -> None:
        if self._ending:
            self._ending.cancel()
        loop = asyncio.get_running_loop()
        self._ending = loop.call_later(
            _ABANDONED_SECONDS, lambda: self._background.start(self._end())
        )

    async def _end(self) -> None:
        try:
            await self.close()
        finally:
            ray.kill(ray.get_runtime_context().current_actor)

    async def never(self) -> None:
        await asyncio.Event().wait()

    async def watch_server(self, calls: list[Any]) -> None:
        """The server owns the result of its call of `never`, so its end makes that fail here."""
        with suppress(ray.exceptions.RayError):
            await calls[0]
        await self._end()

    async def open(self, settings: Settings) -> None:
        allow_envs(settings.max_sandboxes)
        self._pools, self._images = Pools(settings), ImageReceiver()
        self._guests: dict[int, Guest] = {}
        self._capturing: set[int] = set()
        self._exchanges: dict[int, Exchange] = {}
        self._incoming: dict[int, IncomingSnapshot] = {}
        self._outgoing: dict[int, Snapshot] = {}
        self._parts: dict[int, Iterator[Part]] = {}

    async def report(self) -> Report:
        self._put_off_ending()
        await asyncio.sleep(_REPORT_SECONDS)
        dead = set()
        for number in self._guests.keys() - self._capturing:
            with suppress(UsageError):  # It is frozen.
                if self._guests[number].has_died:
                    dead.add(number)
        return Report(frozenset(dead), self._pools.warm_count)

    async def usage(self) -> Usage:
        return await off_loop(machine_metrics.usage)

    # Images and snapshots

    async def hold_image(self, number: int, image_id: str, image: Image) -> list[str]:
        with host_errors("open the node's cache"):
            return await off_loop(self._images.hold, number, image_id, image)

    async def receive_layer(self, number: int, digest: str, chunks: list[bytes]) -> None:
        with host_errors("take in a layer"):
            await off_loop(self._images.receive, number, digest, chunks)

    async def release_image(self, number: int) -> None:
        await off_loop(self._images.release, number)

    async def expect_snapshot(self, number: int, outline: Outline) -> None:
        self._incoming[number] = await off_loop(IncomingSnapshot, outline)

    async def receive_part(self, number: int, part: Part) -> None:
        await off_loop(self._incoming[number].write, part)

    async def next_part(self, number: int, layers: list[str]) -> Part:
        """It is empty at the end."""
        parts = self._parts.setdefault(number, parts_of(self._outgoing[number], layers))
        return await off_loop(lambda: next(parts, []))

    async def release_snapshot(self, number: int) -> None:
        for table in (self._incoming, self._outgoing, self._parts):
            table.pop(number, None)

    def _origin(self, delivered: Delivered) -> Callable[[], Origin]:
        """The cache keeps its layers for as long as a pool keeps the result."""
        if isinstance(delivered, Image):
            return functools.partial(store.hold, delivered, Lease())
        incoming = self._incoming[delivered]
        return lambda: incoming.snapshot

    # Guests

    async def admit(self, mem_size_mib: int) -> None:
        self._pools.admit(mem_size_mib)

    async def take(
        self,
        number: int,
        setup: Setup,
        may_start_early: bool,
        network: Rules,
        delivered: Delivered | None = None,
    ) -> MachineSpec | None:
        """Nothing, if its origin must be delivered first."""
        if delivered is not None:
            source = ResolvedTemplate("", "", setup, self._origin(delivered), may_start_early)
        elif pooled := self._pools.pooled(setup):
            source = pooled
        else:
            return None
        self._guests[number] = await self._pools.take(source, network)
        return self._guests[number].machine

    async def start(
        self, number: int, setup: Setup, running: Running, network: Rules, delivered: Delivered
    ) -> MachineSpec:
        origin = await off_loop(self._origin(delivered))
        self._guests[number] = await self._pools.start(origin, setup, running, network)
        return self._guests[number].machine

    def _guest(self, number: int) -> Guest:
        if number not in self._guests:  # Its `discard` has overtaken this call.
            raise UsageError("The sandbox is closed")
        return self._guests[number]

    async def capture(
        self, number: int, how: str, with_processes: bool, snapshot_number: int
    ) -> tuple[Any, ...]:
        """What the guest's `snapshot` or `pause` returns, with an outline for the snapshot."""
        self._capturing.add(number)
        try:
            snapshot, *rest = await getattr(self._guest(number), how)(with_processes=with_processes)
        finally:
            self._capturing.remove(number)
        self._outgoing[snapshot_number] = snapshot
        return outline_of(snapshot), *rest

    async def resume(self, number: int) -> None:
        await self._guest(number).resume()

    async def wake(self, number: int) -> None:
        await self._pools.wake(self._guest(number))

    async def enforce(self, number: int, rules: Rules) -> None:
        await self._guest(number).enforce(rules)

    async def sample(self, number: int) -> dict[str, Any]:
        return await self._guest(number).sample()

    async def discard(self, number: int) -> None:
        await self._pools.discard(self._guests.pop(number))

    async def forget(self, setup: Setup) -> None:
        self._pools.forget(setup)

    async def close(self) -> None:
        await self._pools.close()
        await off_loop(self._images.close)

    # Requests

    async def begin(
        self,
        number: int,
        guest_number: int,
        variables: dict[str, str],
        port: int | None,
        scope: Scope,
        first: Batch,
    ) -> Batch | None:
        (guest := self._guest(guest_number)).variables = variables
        answer = functools.partial(self._pools.serve, guest, port, scope)
        self._exchanges[number] = Exchange(answer, first, self._background)
        return await self.pull(number, is_first=True)

    async def push(self, number: int, batch: Batch) -> None:
        if exchange := self._exchanges.get(number):
            await exchange.push(batch)

    async def pull(self, number: int, *, is_first: bool = False) -> Batch | None:
        if not (exchange := self._exchanges.get(number)):
            return None
        try:
            return await exchange.pull(is_first=is_first)
        finally:
            if exchange.is_over:
                self._exchanges.pop(number, None)

    async def end(self, number: int) -> None:
        if exchange := self._exchanges.pop(number, None):
            exchange.cancel()
