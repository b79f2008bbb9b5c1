"""Keeps an actor on each node of Ray, and chooses the node for each new guest."""

import asyncio
import dataclasses
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

import ray

from agentenv._host import telemetry
from agentenv._host.network_rules import Rules
from agentenv.aio.waiting import off_loop
from agentenv.distributed.node_client import NodeLostError
from agentenv.errors import AgentEnvError, HostError, MachineError
from agentenv.integrations.e2b.background import Background
from agentenv.integrations.e2b.cluster.actor import SandboxActor
from agentenv.integrations.e2b.cluster.node import Node, RemoteGuest
from agentenv.integrations.e2b.errors import ApiError, at_capacity
from agentenv.integrations.e2b.hosts import Origin, ResolvedTemplate
from agentenv.integrations.e2b.records import Running, Setup
from agentenv.integrations.e2b.settings import Settings

_ACTOR_CPUS = 0.25  # that it reserves, which keeps it off a head that offers none
_CALLS_AT_ONCE = 1 << 16  # Each open request has up to two.
_POLL_SECONDS = 1
_OPEN_SECONDS = 60
_UNFIT_SECONDS = 60  # until a node that is left out is tried again
_CLOSE_SECONDS = 30
_USAGE_SECONDS = 5

logger = logging.getLogger("agentenv.e2b")


def connect(address: str) -> None:
    try:
        ray.init(address, logging_level=logging.ERROR)
    except (ConnectionError, ValueError) as error:
        raise HostError(f"Could not reach Ray at {address}: {error}") from error


class Nodes:
    """The `Hosts` that are a Ray cluster's nodes. Make it on its event loop."""

    serve = staticmethod(RemoteGuest.serve)
    wake = staticmethod(RemoteGuest.wake)
    discard = staticmethod(RemoteGuest.discard)

    def __init__(self, settings: Settings) -> None:
        self._settings = dataclasses.replace(settings, key="")  # Nodes have no use for it.
        self._nodes: dict[str, Node] = {}  # by Ray's id, with those that are not in use
        self._cpus: dict[str, float] = {}  # of each live node that is large enough
        self._default: ResolvedTemplate | None = None
        self._usages: dict[Node, telemetry.Usage] = {}
        self._background = Background()
        self._first_joins = self._background.start(self._find_nodes())
        self._background.start(self._watch())
        telemetry.clusters.add(self)

    @property
    def _in_use(self) -> list[Node]:
        return [node for node in list(self._nodes.values()) if node.has_joined and not node.lost]

    @property
    def warm_count(self) -> int:
        return sum(node.report.warm_count for node in self._in_use)

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            self._background.start(self._find_nodes())

    async def _find_nodes(self) -> None:
        """Returns once each new one is in use, or is left out."""
        offers = {
            each["NodeID"]: each["Resources"].get("CPU", 0)
            for each in await off_loop(ray.nodes)
            if each["Alive"]
        }
        self._cpus = {node_id: cpus for node_id, cpus in offers.items() if cpus >= _ACTOR_CPUS}
        joins = []
        for node_id in self._cpus.keys() - self._nodes.keys():
            placed = ray.remote(SandboxActor).options(
                num_cpus=_ACTOR_CPUS,
                label_selector={"ray.io/node-id": node_id},
                max_concurrency=_CALLS_AT_ONCE,
                lifetime="detached",
            )
            node = self._nodes[node_id] = Node(placed.remote(), node_id, self._cpus[node_id])
            opening = self._background.start(self._open(node))
            joins.append(self._join(node, opening))
            self._background.start(self._keep(node, opening))
        await asyncio.gather(*joins)

    async def _open(self, node: Node) -> None:
        node.tell("watch_server", [node.actor.never.remote()])
        try:
            async with asyncio.timeout(_OPEN_SECONDS):
                await node.call("open", self._settings)
        except (AgentEnvError, TimeoutError) as error:
            why = str(error) or f"Ray gave it no actor with {_ACTOR_CPUS} CPUs in {_OPEN_SECONDS} s"
            if node.node_id in self._cpus:
                logger.warning("The node %.12s is left out: %s", node.node_id, why)
        else:
            node.is_open = True

    async def _join(self, node: Node, opening: Awaitable[None]) -> None:
        await opening
        if node.is_open:
            await self._try_default(node)
            node.has_joined = True

    async def _try_default(self, node: Node) -> None:
        """Sending its image can take longer than a client waits."""
        if source := self._default:
            try:
                guest = await node.take(source, Rules(agent=self._settings.network.agent))
                await guest.discard()
            except AgentEnvError as error:
                message = "The template %r is not ready on the node %.12s: %s"
                logger.warning(message, source.name, node.node_id, error)

    async def _keep(self, node: Node, opening: Awaitable[None]) -> None:
        """If only its actor was lost, the node then gets another."""
        await opening
        if node.is_open:
            with suppress(NodeLostError):
                await node.follow()
            logger.warning("%s", node.lost)
        ray.kill(node.actor)
        await asyncio.sleep(0 if node.is_open else _UNFIT_SECONDS)
        del self._nodes[node.node_id]

    async def _place(
        self, setup: Setup, start: Callable[[Node], Awaitable[RemoteGuest]]
    ) -> RemoteGuest:
        """Each node admits guests as one host does. A full or broken one leaves it to the next."""
        refusals: list[AgentEnvError] = []
        for node in sorted(self._in_use, key=lambda node: node.rank(setup)):
            try:
                return await start(node)
            except NodeLostError:
                continue
            except (ApiError, HostError, MachineError) as error:
                node.refused_at = time.monotonic()
                refusals.append(error)
        passing = (each for each in refusals if isinstance(each, ApiError) and each.status == 429)
        raise next(passing, refusals[0]) if refusals else at_capacity("no node of Ray is ready")

    async def take(self, source: ResolvedTemplate, network: Rules) -> RemoteGuest:
        return await self._place(source.setup, lambda node: node.take(source, network))

    async def start(
        self, origin: Origin, setup: Setup, running: Running, network: Rules
    ) -> RemoteGuest:
        return await self._place(setup, lambda node: node.start(origin, setup, running, network))

    async def warm_up(self, source: ResolvedTemplate) -> None:
        """On every node: from now on, before it is used."""
        self._default = source
        await asyncio.gather(self._first_joins, *map(self._try_default, self._in_use))

    def forget(self, setup: Setup) -> None:
        for node in self._in_use:
            node.tell("forget", setup)

    def usages(self) -> list[telemetry.Usage]:
        """This blocks. A lost node's CPU time stays in the sum, so that it never falls."""
        calls = {node: node.actor.usage.remote() for node in self._in_use}
        usages = {k: telemetry.Usage(cpu_seconds=v.cpu_seconds) for k, v in self._usages.items()}
        for node, call in calls.items():
            with suppress(ray.exceptions.RayError):
                usages[node] = ray.get(call, timeout=_USAGE_SECONDS)
        self._usages = usages
        return list(usages.values())

    async def close(self) -> None:
        telemetry.clusters.discard(self)
        await self._background.cancel()
        with suppress(TimeoutError):
            async with asyncio.timeout(_CLOSE_SECONDS):
                calls = (node.call("close") for node in self._nodes.values() if node.is_open)
                await asyncio.gather(*calls, return_exceptions=True)
        for node in self._nodes.values():
            node.lose("The server has stopped.")
            ray.kill(node.actor)
