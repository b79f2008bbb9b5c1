"""Runs an engine's episodes on the nodes of a Ray cluster.

The engine names each episode's seed, so an env can move to another node between two of them, and a
node's loss can neither repeat an episode nor hide one.
"""

import asyncio
import functools
import weakref
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import NamedTuple

from agentenv._core import SlotState, SlotTable
from agentenv._host.scheduler import JobGroup, close_unattended, in_thread
from agentenv._host.single_flight import SingleFlight
from agentenv.distributed.buffer import RemoteBuffer
from agentenv.distributed.cluster import Cluster, ClusterOptions, NoNodeError
from agentenv.distributed.messages import Prefetch, StartEpisode, StepReport, TakeStep, Vacate
from agentenv.distributed.node_client import NodeClient, NodeLostError
from agentenv.distributed.node_sandboxes import MachineFacts
from agentenv.distributed.placement import Placement
from agentenv.distributed.sandbox import RemoteEpisode, RemoteSandbox, RemoteStreams
from agentenv.engine.info_buffer import StepResult
from agentenv.engine.options import EnvOptions
from agentenv.engine.request import EpisodeRequest
from agentenv.errors import AgentEnvError, MachineError, UsageError, host_errors
from agentenv.images.image import Image
from agentenv.sandbox.base import EpisodeSandbox
from agentenv.tasks.task import conventions_of

# An env's episode uses images under its id, and its next episode under this and its id.
_NEXT = "next"


class _Arrival(NamedTuple):
    """A report, or why there is none, and the episode and the step that it is of."""

    epoch: int
    step: int
    outcome: StepReport | Exception


class RayExecutor:
    """See `Executor`. Its calls post to a `_Router`, which does all the talking to Ray."""

    def __init__(
        self,
        size: int,
        options: EnvOptions,
        cluster: ClusterOptions,
        quotas: Sequence[Mapping[str, int]],
    ) -> None:
        self.buffer = RemoteBuffer(size, options)
        self._epochs = [0] * size  # Each start or drop makes what is on its way stale.
        self._start_errors: dict[int, BaseException | None] = {}
        self._clones: dict[int, StepReport] = {}
        self._episodes: dict[int, RemoteEpisode] = {}  # those that have a machine
        with host_errors("make the env"), ExitStack() as undo:
            self._cluster = Cluster(size, options, cluster, quotas)
            undo.callback(self._cluster.close)
            self._router = router = _Router(size, self._cluster)
            undo.pop_all()
        self.backend, self.table = self._cluster.backend, router.table
        self._post = router.jobs.scheduler.post
        self._finalizer = weakref.finalize(self, close_unattended, router.close)

    def node_of(self, env_id: int) -> str | None:
        node = self._router.homes.get(env_id)
        return node.node_id if node and not node.lost else None

    def close(self) -> None:
        for env_id in list(self._episodes):
            self._close_sandbox(env_id)
        self._router.close()
        self._finalizer.detach()

    def start(self, env_id: int, request: EpisodeRequest, episode_id: str) -> None:
        self._close_sandbox(env_id)
        self._epochs[env_id] += 1
        self._post(self._router.start, env_id, self._epochs[env_id], request, episode_id)

    def prefetch(self, env_id: int, request: EpisodeRequest | None) -> None:
        self._post(self._router.prefetch, env_id, request)

    def fetch_images(self, env_id: int, request: EpisodeRequest) -> None:
        self._post(self._router.prefetch, env_id, request, False)

    def drop(self, env_id: int) -> None:
        self._close_sandbox(env_id)
        self._epochs[env_id] += 1
        self._post(self._router.drop, env_id)

    def collect(self, env_id: int) -> StepResult | None:
        arrival = self._router.arrivals.get(env_id)
        if not arrival or arrival[:2] != (self._epochs[env_id], self.table.steps[env_id]):
            return None
        outcome = arrival.outcome
        if isinstance(outcome, NoNodeError) or not isinstance(outcome, StepReport | AgentEnvError):
            self.table.transition(env_id, SlotState.EMPTY)
            raise outcome
        if isinstance(outcome, StepReport):
            report = outcome
            if arrival.step:
                self.table.set_age_ms(env_id, report.age_ms)
        elif arrival.step:
            report = self.buffer.fault(env_id, outcome)
        else:
            report = self.buffer.failed_start(env_id, self._router.requests[env_id], outcome)
        self._store(report)
        return report.result

    def _store(self, report: StepReport) -> None:
        self.buffer.store(report)
        if report.instruction is not None:
            self._start_errors[report.env_id] = report.start_error
            self._close_sandbox(report.env_id)
        if report.machine:
            self._note_machine(report.env_id, report.machine, report.result)
        elif report.result.is_last:
            self._close_sandbox(report.env_id)

    def _note_machine(self, env_id: int, facts: MachineFacts, result: StepResult) -> None:
        if episode := self._episodes.get(env_id):
            episode.facts = facts
            episode.streams.has_seen_submission &= result.is_last  # A next step starts afresh.
        else:
            streams = RemoteStreams(self._router.homes[env_id], facts.key, self._router.jobs)
            self._episodes[env_id] = RemoteEpisode(self.table, env_id, streams, facts)

    def _close_sandbox(self, env_id: int) -> None:
        if episode := self._episodes.pop(env_id, None):
            episode.streams.close()

    def start_error(self, env_id: int) -> BaseException | None:
        return self._start_errors.get(env_id)

    def sandbox(self, env_id: int) -> EpisodeSandbox:
        if not (episode := self._episodes.get(env_id)):
            raise UsageError(f"The episode of env {env_id} has no machine, after a fault")
        return RemoteSandbox(episode)

    def checkpoint(self, env_id: int, drop_processes: bool) -> tuple[int, bool]:
        """The node takes it when it makes the clones."""
        return env_id, drop_processes

    def clone(self, checkpoint: tuple[int, bool], episode_ids: Mapping[int, str]) -> None:
        router, epochs = self._router, {env_id: self._epochs[env_id] for env_id in episode_ids}
        try:
            reports = router.jobs.submit(router.fork, *checkpoint, epochs, episode_ids).result()
        except KeyboardInterrupt:  # The node may yet replace their episodes.
            for env_id in episode_ids:
                self.table.transition(env_id, SlotState.EMPTY)
            raise
        self._clones = {report.env_id: report for report in reports}

    def adopt_clone(self, env_id: int, checkpoint: tuple[int, bool]) -> None:
        self._router.arrivals.pop(env_id, None)
        self._store(self._clones.pop(env_id))


class _Router:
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
            explicit = None if parcel.number is None else (parcel.number, parcel.task)
            start = StartEpisode(request._replace(task=None), explicit, episode_id)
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
            reports = await node.fork(source, dict(episode_ids), drop_processes)
        except NodeLostError as error:
            raise MachineError(str(error)) from None
        for env_id, epoch in epochs.items():
            if self._epochs[env_id] <= epoch:
                self._forget(env_id)
                self._move(env_id, node, images.needs_of(source))
                images.set_needs(env_id, images.needs_of(source))
                self._epochs[env_id] = epoch
            elif self.homes.get(env_id) is not node:  # It has been reset since.
                node.send(env_id, Vacate(has_moved=True))
        return reports
