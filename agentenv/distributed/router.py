"""Decides where each env's episode runs, and talks to the nodes about it."""

import asyncio
import collections
import functools
from collections.abc import Awaitable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple, TypeVar

from agentenv._core import SlotTable
from agentenv._host.scheduler import JobGroup, in_thread
from agentenv._host.single_flight import SingleFlight
from agentenv.distributed.blob_sender import Parcel
from agentenv.distributed.cluster import Cluster
from agentenv.distributed.messages import Prefetch, StartEpisode, StepReport, TakeStep, Vacate
from agentenv.distributed.node_client import NodeClient, NodeLostError
from agentenv.distributed.placement import Placement
from agentenv.distributed.saving import RemoteCaptures, send_chunks
from agentenv.engine.executor import Revival
from agentenv.engine.request import EpisodeRequest
from agentenv.errors import MachineError
from agentenv.images.image import Image
from agentenv.machines.provisioning.launch_spec import Group
from agentenv.sandbox.saving.items import Incoming, Item, read_machine
from agentenv.tasks.task import conventions_of

_Result = TypeVar("_Result")

# An env's episode uses images under its id, and those to come under one of these and its id.
_NEXT, _LOADED = "next", "loaded"


class _Share(NamedTuple):
    """One node's part of a load."""

    revivals: dict[int, Revival]
    parcels: dict[int, Parcel]
    starts: dict[Group, Item]


class _Arrival(NamedTuple):
    """A report, or why there is none, and the episode and the step that it is of."""

    epoch: int
    step: int
    outcome: StepReport | Exception


class Router:
    """Places episodes on nodes, and passes on their commands, on the scheduler's thread."""

    def __init__(self, size: int, cluster: Cluster) -> None:
        self.jobs = JobGroup()
        self.table = SlotTable(size, functools.partial(self.jobs.scheduler.post, self._step))
        self.homes: dict[int, NodeClient] = {}
        self.requests: dict[int, EpisodeRequest] = {}
        self.arrivals: dict[int, _Arrival] = {}
        self._cluster = cluster
        self._epochs = [0] * size
        self._preparing: dict[int, asyncio.Task[None]] = {}  # a start or a prefetch, for each env
        self._failed_starts: dict[int, Exception] = {}  # those that reached no node
        self._placement = Placement(size)
        self._transferring: set[NodeClient] = set()  # They hold a part of a save or a load.
        self._polling: SingleFlight[None] = SingleFlight()

    def close(self) -> None:
        """From another thread."""
        self.table.close()
        self.jobs.close()
        self._cluster.close()

    def _arrive(self, env_id: int, epoch: int, outcome: StepReport | Exception) -> None:
        self.arrivals[env_id] = _Arrival(epoch, int(self.table.steps[env_id]), outcome)
        self.table.post(env_id)

    def _step(self, env_ids: list[int], lines: list[str]) -> None:
        for env_id, line in zip(env_ids, lines, strict=True):
            on_report = functools.partial(self._arrive, env_id, self._epochs[env_id])
            if error := self._failed_starts.get(env_id):
                on_report(error)
            else:
                step = TakeStep(line, self.table.age_ms(env_id))
                self.homes[env_id].send(env_id, step, on_report)

    def drop(self, env_id: int) -> None:
        self._forget(env_id)
        if node := self.homes.get(env_id):
            node.send(env_id, Vacate(has_moved=False))

    def _forget(self, env_id: int) -> None:
        self._failed_starts.pop(env_id, None)
        if task := self._preparing.pop(env_id, None):
            task.cancel()
        if node := self.homes.get(env_id):
            node.forget(env_id)

    def start(self, env_id: int, epoch: int, request: EpisodeRequest, episode_id: str) -> None:
        self._forget(env_id)
        self._epochs[env_id], self.requests[env_id] = epoch, request
        self._preparing[env_id] = self.jobs.spawn(
            lambda: self._start(env_id, epoch, request, episode_id)
        )

    async def _start(
        self, env_id: int, epoch: int, request: EpisodeRequest, episode_id: str
    ) -> None:
        outcome: StepReport | Exception = NodeLostError()
        while isinstance(outcome, NodeLostError):  # No one has seen it, so it starts elsewhere.
            try:
                parcel = await self._cluster.sender.pack(request, self.jobs)
                node = await self._choose(env_id, request, parcel.images, is_ahead=False)
                self._move(env_id, node, parcel.images)
                await self._cluster.sender.send(node, parcel, env_id, self.jobs)
            except NodeLostError:
                continue
            except Exception as error:
                if node_held := self.homes.get(env_id):
                    node_held.send(env_id, Vacate(has_moved=False))
                outcome = self._failed_starts[env_id] = error
                break
            reports: asyncio.Queue[StepReport | Exception] = asyncio.Queue()
            start = StartEpisode(request._replace(task=None), parcel.explicit, episode_id)
            node.send(env_id, start, reports.put_nowait)
            outcome = await reports.get()
        self.arrivals[env_id] = _Arrival(epoch, 0, outcome)
        self.table.post(env_id)

    def prefetch(self, env_id: int, request: EpisodeRequest | None, warms: bool = True) -> None:
        """On the node where that episode is to run."""

        async def send(request: EpisodeRequest) -> None:
            parcel = await self._cluster.sender.pack(request, self.jobs)
            node = await self._choose(env_id, request, parcel.images, is_ahead=True)
            self._assign(env_id, node, parcel.images)
            await self._cluster.sender.send(node, parcel, (_NEXT, env_id), self.jobs)
            # A node makes no spare beside a repository's episode, but sees only its own episodes.
            is_wanted = (
                node is self.homes[env_id] or not conventions_of(parcel.task.task).repository
            )
            if warms and is_wanted:
                node.send(env_id, Prefetch(request))

        if not (home := self.homes.get(env_id)):
            return
        if request:
            self._preparing[env_id] = self.jobs.spawn(functools.partial(send, request))
        elif warms:
            home.send(env_id, Prefetch(None))

    async def _choose(
        self, env_id: int, request: EpisodeRequest, images: frozenset[Image], *, is_ahead: bool
    ) -> NodeClient:
        while not (nodes := self._cluster.live_nodes()):
            await self._poll()
        if self._cluster.is_poll_due():
            self.jobs.spawn(self._poll)
        return self._placement.choose(nodes, env_id, request, images, is_ahead=is_ahead)

    async def _poll(self) -> None:
        poll = functools.partial(in_thread, self._cluster.await_a_node, may_abandon=True)
        await self._polling.run(self._cluster, poll, self.jobs)

    def _assign(self, env_id: int, node: NodeClient, images: frozenset[Image]) -> None:
        """A node that was to have its next episode lets go of its spare."""
        if (old := self._placement.node_of(env_id)) and old not in (node, self.homes.get(env_id)):
            self._vacate(env_id, old)
        self._placement.assign(env_id, node, images)

    def _move(self, env_id: int, node: NodeClient, images: frozenset[Image]) -> None:
        self._assign(env_id, node, images)
        if (old := self.homes.get(env_id)) and old is not node:
            self._vacate(env_id, old)
        self.homes[env_id] = node
        node.awaits_all = lambda: self.table.awaits_all

    def _vacate(self, env_id: int, node: NodeClient) -> None:
        node.send(env_id, Vacate(has_moved=True))
        for user in (env_id, (_NEXT, env_id)):
            self._cluster.sender.images_on(node).set_needs(user)

    async def fork(
        self,
        source: int,
        drop_processes: bool,
        epochs: Mapping[int, int],
        episode_ids: Mapping[int, str],
    ) -> list[StepReport]:
        """The targets move to the source's node."""
        images = self._cluster.sender.images_on(node := self.homes[source])
        try:
            reports: list[StepReport] = await node.in_turn(
                "fork", source, dict(episode_ids), drop_processes
            )
        except NodeLostError as error:
            raise MachineError(str(error)) from None
        for env_id, epoch in epochs.items():
            self._adopt(env_id, epoch, node, images.needs_of(source))
        return reports

    def _adopt(self, env_id: int, epoch: int, node: NodeClient, images: frozenset[Image]) -> None:
        """That node has given the env another episode."""
        if self._epochs[env_id] <= epoch:
            self._forget(env_id)
            self._move(env_id, node, images)
            self._cluster.sender.images_on(node).set_needs(env_id, images)
            self._epochs[env_id] = epoch
        elif self.homes.get(env_id) is not node:  # It has been reset since.
            node.send(env_id, Vacate(has_moved=True))

    async def capture(
        self, env_ids: Sequence[int], groups: Sequence[Group], captures: RemoteCaptures
    ) -> None:
        async def capture_on(node: NodeClient) -> None:
            own = [env_id for env_id in env_ids if self.homes.get(env_id) is node]
            starts = [group for group in groups if self._placement.node_of_group(group) is node]
            try:
                if own or starts:
                    self._transferring.add(node)
                    captures.add(node, await node.in_turn("capture", own, starts))
            except NodeLostError as error:
                captures.errors |= dict.fromkeys(own, error)

        await _all(map(capture_on, {*self.homes.values(), *self._cluster.live_nodes()}))

    async def finish_transfer(self) -> None:
        nodes, self._transferring = self._transferring, set()
        with suppress(NodeLostError):
            await _all(node.in_turn("finish_transfer") for node in nodes)

    async def load(
        self,
        revivals: Mapping[int, Revival],
        starts: Mapping[Group, Item],
        incoming: Incoming,
        epochs: Mapping[int, int],
    ) -> dict[int, StepReport | Exception]:
        """No node adopts an episode before all have started theirs."""
        outcomes: dict[int, StepReport | Exception] = {}
        while left := {i: each for i, each in revivals.items() if i not in outcomes}:
            shares: dict[NodeClient, _Share] = collections.defaultdict(lambda: _Share({}, {}, {}))
            try:
                await self._share_out(left, starts, shares)
                for errors in await _all(self._revive(*each, incoming) for each in shares.items()):
                    outcomes |= errors
                for node, (_, parcels, _) in shares.items():
                    for report in await node.in_turn("adopt", [*parcels.keys() - outcomes.keys()]):
                        outcomes[env_id := report.env_id] = report
                        self._adopt(env_id, epochs[env_id], node, parcels[env_id].images)
            except NodeLostError:
                continue
            finally:
                await self.finish_transfer()
                for node, share in shares.items():
                    for env_id in share.parcels:
                        self._cluster.sender.images_on(node).set_needs((_LOADED, env_id))
        return outcomes

    async def _share_out(
        self,
        revivals: Mapping[int, Revival],
        starts: Mapping[Group, Item],
        shares: Mapping[NodeClient, _Share],
    ) -> None:
        requests = {env_id: each.checkpoint.request for env_id, each in revivals.items()}
        parcels = await _all(self._cluster.sender.pack(r, self.jobs) for r in requests.values())
        for (env_id, request), parcel in zip(requests.items(), parcels, strict=True):
            if machine := revivals[env_id].checkpoint.content.facts.get("machine"):
                saved = (image for image in read_machine(machine).images if image.layers)
                parcel = parcel._replace(images=parcel.images.union(saved))
            node = await self._choose(env_id, request, parcel.images, is_ahead=False)
            self._assign(env_id, node, parcel.images)
            shares[node].revivals[env_id] = revivals[env_id].with_task(None)
            shares[node].parcels[env_id] = parcel
        for group, start in starts.items():
            node = await self._choose(
                -1, EpisodeRequest(0, None, group), frozenset(), is_ahead=False
            )
            shares[node].starts[group] = start

    async def _revive(
        self, node: NodeClient, share: _Share, incoming: Incoming
    ) -> dict[int, Exception]:
        revivals, parcels, starts = share
        self._transferring.add(node)
        await _all(
            self._cluster.sender.send(node, parcel, (_LOADED, env_id), self.jobs)
            for env_id, parcel in parcels.items()
        )
        items = [*(each.checkpoint.content for each in revivals.values()), *starts.values()]
        await in_thread(send_chunks, node, items, incoming, may_abandon=True)
        explicit = {env_id: parcel.explicit for env_id, parcel in parcels.items()}
        errors: dict[int, Exception] = await node.in_turn("revive", revivals, explicit, starts)
        return errors


async def _all(calls: Iterable[Awaitable[_Result]]) -> list[_Result]:
    """It raises only once all have ended."""
    tasks = list(map(asyncio.ensure_future, calls))
    await asyncio.gather(*tasks, return_exceptions=True)
    return [task.result() for task in tasks]
