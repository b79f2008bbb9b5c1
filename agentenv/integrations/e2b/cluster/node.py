"""The server's end of one node's actor, and of each guest there."""

import asyncio
import dataclasses
import functools
import itertools
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager, closing, contextmanager, suppress
from typing import Any, TypeVar

from starlette.types import Receive, Scope, Send

from agentenv._host.network_rules import Rules
from agentenv.distributed.image_transfer import ImageSender
from agentenv.distributed.node_client import NodeClient, NodeLostError
from agentenv.errors import host_errors
from agentenv.images.cache import store
from agentenv.images.cache.folders import Lease
from agentenv.images.image import Image
from agentenv.integrations.e2b.cluster.actor import Delivered, Report
from agentenv.integrations.e2b.cluster.relay import relay
from agentenv.integrations.e2b.cluster.snapshots import (
    IncomingSnapshot,
    Outline,
    outline_of,
    parts_of,
)
from agentenv.integrations.e2b.hosts import Origin, ResolvedTemplate
from agentenv.integrations.e2b.records import Running, Setup
from agentenv.machines.base import MachineSpec
from agentenv.sandbox.snapshot import Snapshot

_Result = TypeVar("_Result")

_TRANSFERS_AT_ONCE = 8
_SILENT_SECONDS = 3
_REFUSAL_SECONDS = 10  # for which a node that has refused a guest is asked last


@dataclasses.dataclass
class _Delivery:
    """Starts that need the same origin at the same time share its transfer."""

    done: Awaitable[Delivered]
    holds: ExitStack
    users: int = 0


class Node(NodeClient):
    """Its coroutines raise `NodeLostError` once Ray has given up on the actor."""

    def __init__(self, actor: Any, node_id: str, cpus: float) -> None:
        super().__init__(actor, node_id, cpus)
        self.numbers = itertools.count()  # for its guests, snapshots and requests
        self.guests: set[int] = set()  # with those that are starting
        self.report = Report()
        self.is_open = self.has_joined = False
        self._reported_at = self._used_at = time.monotonic()
        self.refused_at = -math.inf
        self._images = ImageSender(self)
        self._deliveries: dict[Hashable, _Delivery] = {}
        # Its own, so that a node that falls silent holds up no other.
        self._threads = ThreadPoolExecutor(_TRANSFERS_AT_ONCE, "agentenv-transfer")

    async def call(self, method: str, *arguments: Any) -> Any:
        if self.lost:
            raise self.lose(self.lost)
        return await self._call(method, *arguments)

    def tell(self, method: str, *arguments: Any) -> None:
        if not self.lost:
            getattr(self.actor, method).remote(*arguments)

    def in_thread(self, job: Callable[..., _Result], *arguments: Any) -> Awaitable[_Result]:
        return asyncio.get_running_loop().run_in_executor(self._threads, job, *arguments)

    async def follow(self) -> None:
        """Until it is lost."""
        while True:
            self._reported_at = time.monotonic()
            self.report = await self.call("report")

    def rank(self, setup: Setup) -> tuple[float, ...]:
        """A new guest goes to the node for which this is least."""
        now = time.monotonic()
        return (
            now > self._reported_at + _SILENT_SECONDS,  # Ray takes far longer to give up on it.
            now < self.refused_at + _REFUSAL_SECONDS,
            len(self.guests) / self.cpus,
            setup.image not in self.has,
            self._used_at,
        )

    def _deliver(self, find: Callable[[], Origin], holds: ExitStack) -> Delivered:
        """This blocks. The node keeps it until `holds` is closed."""
        if isinstance(origin := find(), Image):
            with host_errors("send an image"), closing(Lease()) as lease:
                image = store.hold(origin, lease)  # It may have to be made again.
                holds.callback(self.tell, "release_image", self._images.send(image))
            return dataclasses.replace(image, make_again=None)
        outline, number = outline_of(origin), next(self.numbers)
        self._deliver(lambda: outline.spec.image, holds)
        holds.callback(self.tell, "release_snapshot", number)
        self.ask("expect_snapshot", number, outline)
        for part in parts_of(origin):
            self.ask("receive_part", number, part)
        return number

    @asynccontextmanager
    async def _delivered(
        self, key: Hashable, find: Callable[[], Origin], setup: Setup
    ) -> AsyncIterator[Delivered]:
        await self.call("admit", setup.mem_size_mib or 0)  # Send a full node nothing.
        if not (delivery := self._deliveries.get(key)):
            done = self.in_thread(self._deliver, find, holds := ExitStack())
            delivery = self._deliveries[key] = _Delivery(done, holds)
        delivery.users += 1
        try:
            yield await asyncio.shield(delivery.done)
            self.has.add(setup.image)
        finally:
            delivery.users -= 1
            if not delivery.users:
                self._deliveries.pop(key).holds.close()

    def receive(self, number: int, outline: Outline) -> Snapshot:
        """This blocks."""
        incoming = IncomingSnapshot(outline)
        while part := self.ask("next_part", number, incoming.lacking):
            incoming.write(part)
        return incoming.snapshot

    @contextmanager
    def _new_guest(self) -> Iterator[int]:
        self.guests.add(number := next(self.numbers))
        self._used_at = time.monotonic()
        try:
            yield number
        except BaseException:
            self.guests.remove(number)
            raise

    async def take(self, source: ResolvedTemplate, network: Rules) -> "RemoteGuest":
        setup = source.setup
        with self._new_guest() as number:
            take = functools.partial(self.call, "take", number, setup, source.may_start_early)
            if not (machine := await take(network)):
                async with self._delivered(setup, source.origin, setup) as delivered:
                    machine = await take(network, delivered)
            return RemoteGuest(self, number, machine, dict(setup.variables))

    async def start(
        self, origin: Origin, setup: Setup, running: Running, network: Rules
    ) -> "RemoteGuest":
        with self._new_guest() as number:
            async with self._delivered(origin, lambda: origin, setup) as delivered:
                machine = await self.call("start", number, setup, running, network, delivered)
            return RemoteGuest(self, number, machine, dict(setup.variables))


@dataclasses.dataclass
class RemoteGuest:
    """A `HostedGuest` on a node. Its snapshots come to the server, and so outlive the node."""

    node: Node
    number: int
    machine: MachineSpec
    variables: dict[str, str]

    @property
    def has_died(self) -> bool:
        return bool(self.node.lost) or self.number in self.node.report.dead

    async def _capture(self, how: str, with_processes: bool) -> Any:
        node, number = self.node, next(self.node.numbers)
        try:
            outline, *rest = await node.call("capture", self.number, how, with_processes, number)
            return await node.in_thread(node.receive, number, outline), *rest
        finally:
            node.tell("release_snapshot", number)

    async def snapshot(self, *, with_processes: bool) -> tuple[Snapshot, Running]:
        snapshot, running = await self._capture("snapshot", with_processes)
        return snapshot, running

    async def pause(self, *, with_processes: bool) -> tuple[Snapshot, Running, bool]:
        snapshot, running, is_frozen = await self._capture("pause", with_processes)
        return snapshot, running, is_frozen

    async def resume(self) -> None:
        await self.node.call("resume", self.number)

    async def wake(self) -> None:
        await self.node.call("wake", self.number)

    async def enforce(self, rules: Rules) -> None:
        await self.node.call("enforce", self.number, rules)

    async def sample(self) -> dict[str, Any]:
        return dict(await self.node.call("sample", self.number))

    async def serve(self, port: int | None, scope: Scope, receive: Receive, send: Send) -> None:
        call, number = self.node.call, next(self.node.numbers)
        await relay(
            functools.partial(call, "begin", number, self.number, self.variables, port),
            functools.partial(call, "push", number),
            functools.partial(call, "pull", number),
            functools.partial(self.node.tell, "end", number),
            scope,
            receive,
            send,
        )

    async def discard(self) -> None:
        self.node.guests.discard(self.number)
        with suppress(NodeLostError):
            await self.node.call("discard", self.number)
