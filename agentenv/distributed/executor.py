"""Runs an engine's episodes on the nodes of a Ray cluster.

The engine names each episode's seed, so an env can move to another node between two of them, and a
node's loss can neither repeat an episode nor hide one.
"""

import weakref
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from agentenv._core import SlotState
from agentenv._host.scheduler import close_unattended
from agentenv.distributed.buffer import RemoteBuffer
from agentenv.distributed.cluster import Cluster, ClusterOptions, NoNodeError
from agentenv.distributed.messages import StepReport
from agentenv.distributed.node_sandboxes import MachineFacts
from agentenv.distributed.router import Router
from agentenv.distributed.sandbox import RemoteEpisode, RemoteSandbox, RemoteStreams
from agentenv.distributed.saving import RemoteCaptures
from agentenv.engine.executor import Revival
from agentenv.engine.info_buffer import StepResult
from agentenv.engine.options import EnvOptions
from agentenv.engine.request import EpisodeRequest
from agentenv.errors import AgentEnvError, UsageError, host_errors
from agentenv.machines.provisioning.launch_spec import Group
from agentenv.sandbox.base import EpisodeSandbox
from agentenv.sandbox.saving.items import Incoming, Item


class RayExecutor:
    """See `Executor`. Its calls post to a `Router`, which does all the talking to Ray."""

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
            self._router = router = Router(size, self._cluster)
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
            raise UsageError(f"The episode of env {env_id} has no machine, after a fault or a load")
        return RemoteSandbox(episode)

    def checkpoint(self, env_id: int, drop_processes: bool) -> tuple[int, bool]:
        """The node takes it when it makes the clones."""
        return env_id, drop_processes

    def clone(self, checkpoint: tuple[int, bool], episode_ids: Mapping[int, str]) -> None:
        with self._replacing(episode_ids) as epochs:
            fork = self._router.jobs.submit(self._router.fork, *checkpoint, epochs, episode_ids)
            self._clones = {report.env_id: report for report in fork.result()}

    @contextmanager
    def _replacing(self, env_ids: Collection[int]) -> Iterator[dict[int, int]]:
        try:
            yield {env_id: self._epochs[env_id] for env_id in env_ids}
        except KeyboardInterrupt:  # The nodes may yet replace their episodes.
            for env_id in env_ids:
                self.table.transition(env_id, SlotState.EMPTY)
            raise

    def capture(self, env_ids: Sequence[int], groups: Sequence[Group]) -> RemoteCaptures:
        submit = self._router.jobs.submit
        with ExitStack() as undo:
            captures = RemoteCaptures(lambda: submit(self._router.finish_transfer).result())
            undo.callback(captures.close)
            submit(self._router.capture, env_ids, groups, captures).result()
            undo.pop_all()
        return captures

    def revive(
        self, revivals: Mapping[int, Revival], starts: Mapping[Group, Item], incoming: Incoming
    ) -> dict[int, Any]:
        with self._replacing(revivals) as epochs:
            load = self._router.jobs.submit(self._router.load, revivals, starts, incoming, epochs)
            outcomes = load.result()
        self._clones = {i: each for i, each in outcomes.items() if isinstance(each, StepReport)}
        return outcomes

    def adopt_clone(self, env_id: int, checkpoint: object) -> None:
        self._router.arrivals.pop(env_id, None)
        self._store(self._clones.pop(env_id))
