"""An episode's sandbox in the trainer, with its machine on a node.

The calls run here as they do for a local machine, and only their requests to the guest agent
travel. So the node keeps nothing of a process or a connection that could be left behind.
"""

import asyncio
import itertools
import math
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NoReturn

from agentenv._core import SlotState, SlotTable
from agentenv._core.channel import Reply
from agentenv._host.scheduler import JobGroup
from agentenv._host.threads import Future
from agentenv.distributed.node_client import NodeClient
from agentenv.distributed.node_sandboxes import (
    BATCH_BYTES,
    Advance,
    Advanced,
    Answer,
    Excuse,
    MachineFacts,
    MakeCall,
    Read,
    Request,
    Write,
)
from agentenv.errors import AgentEnvError, MachineError, UsageError
from agentenv.machines.guest.handles import Command, Exit, Handle, Sink, Stream
from agentenv.machines.guest.streams import MACHINE_IS_GONE, Call, Streams
from agentenv.machines.guest.waiting import Wait, in_this_thread
from agentenv.sandbox.base import EPISODE_IS_GONE, EpisodeSandbox
from agentenv.sandbox.commands import Access, Guest

_numbers = itertools.count()


class RemoteStreams(Streams):
    """It has no connections: the machine's own `Streams` makes each call."""

    def __init__(self, node: NodeClient, key: int, jobs: JobGroup) -> None:
        super().__init__()
        self._node, self._key, self._jobs = node, key, jobs
        self._clock_offset = 0.0

    def check_usable(self) -> None:
        if self.is_closed:
            raise UsageError(MACHINE_IS_GONE)
        if lost := self._node.lost:
            raise MachineError(str(lost))

    def clock(self) -> float:
        """The node's, as last heard."""
        return time.monotonic() + self._clock_offset

    async def call(self, call: Call, wait: Wait, patience: float = math.inf) -> tuple[Reply, int]:
        op, handle, payload, room, timeout = call
        reply = await self.ask(MakeCall(op, handle, payload, len(room), timeout, patience), wait)
        room[: len(reply.data)] = reply.data
        return reply._replace(data=b""), len(reply.data)

    def post(self, request: Request, number: int | None = None) -> Future[Answer | Exception]:
        self._check_process()
        self.check_usable()
        number = next(_numbers) if number is None else number
        return self._jobs.submit(self._node.relay.ask, number, (self._key, request), self._jobs)

    async def ask(self, request: Request, wait: Wait) -> Any:
        """If the caller is interrupted or cancelled, so is the request."""
        number = next(_numbers)
        posted = self.post(request, number)
        try:
            return await self.answer_to(posted, wait)
        finally:
            if not posted.done:
                self._jobs.submit(self._node.relay.cancel, number, self._jobs)

    async def answer_to(self, posted: Future[Answer | Exception], wait: Wait) -> Any:
        if wait is not in_this_thread:
            loop, done = asyncio.get_running_loop(), asyncio.Event()
            posted.on_done = lambda: loop.is_closed() or loop.call_soon_threadsafe(done.set)
            if not posted.done:
                await done.wait()
        if isinstance(answer := posted.result(), Exception):
            self.check_usable()
            raise answer
        self._clock_offset = answer.clock - time.monotonic()
        self.has_seen_submission |= answer.has_seen_submission
        return answer.value


class _RemoteHandle(Handle):
    """To save round trips, the node makes the exchanges for a batch of data at a time."""

    _streams: RemoteStreams

    def __init__(self, streams: RemoteStreams, wait: Wait) -> None:
        super().__init__(streams, wait)
        self._unread = dict.fromkeys(Stream, memoryview(b""))
        # One outlasts an interrupt, since the guest does not keep what the node has gathered.
        self._reads: dict[Stream, Future[Answer | Exception]] = {}

    async def read_into(self, stream: Stream, room: memoryview) -> int:
        if room and not (self._unread[stream] or stream in self._ended or self.is_closed):
            await self._read(stream)
        data = self._unread[stream][: 0 if self.is_closed else len(room)]
        room[: len(data)], self._unread[stream] = data, self._unread[stream][len(data) :]
        return len(data)

    async def _read(self, stream: Stream) -> None:
        try:
            if stream not in self._reads:
                self._reads[stream] = self._streams.post(Read(self.progress, stream))
            data = await self._streams.answer_to(self._reads[stream], self._wait)
        except AgentEnvError:
            self._reads.pop(stream, None)
            if self.is_closed:
                return
            raise
        del self._reads[stream]
        self._unread[stream] = memoryview(data)
        self._offsets[stream] += len(data)
        if not data:
            self._ended.add(stream)

    async def write(self, data: memoryview) -> None:
        for batch, _ in _batches([data]):
            request = Write(self.progress, batch)
            self._offsets[Stream.STDIN] += len(batch)  # Even an interrupted call may deliver some.
            try:
                await self._streams.ask(request, self._wait)
            except MachineError:
                self._check_open()
                raise

    async def run(
        self, command: Command, inputs: Iterable[memoryview] | None, stdout: Sink, stderr: Sink
    ) -> Exit:
        batches, data, is_last = _batches(inputs or ()), b"", False
        try:
            encoded = command.encode()
            while not self.is_closed:
                if not (data or is_last):
                    data, is_last = next(batches)
                given = None if inputs is None else data
                request = Advance(self.progress, encoded, command.timeout, given, is_last)
                done: Advanced = await self._streams.ask(request, self._wait)
                self.progress, data = done.progress, data[done.taken :]
                for stream, output in done.outputs:
                    (stderr if stream is Stream.STDERR else stdout)(memoryview(output))
        finally:
            await self.close()
        assert self.exit
        return self.exit


def _batches(pieces: Iterable[memoryview]) -> Iterator[tuple[bytes, bool]]:
    """Each with whether it is the last."""
    parts: list[memoryview] = []
    room = BATCH_BYTES
    for piece in pieces:
        rest = piece
        while len(rest) > room:
            yield b"".join([*parts, rest[:room]]), False
            parts, rest, room = [], rest[room:], BATCH_BYTES
        parts.append(rest)
        room -= len(rest)
    yield b"".join(parts), True


class RemoteEpisode:
    """What the trainer knows of an episode's machine. The episode's clock is the trainer's."""

    def __init__(
        self, table: SlotTable, env_id: int, streams: RemoteStreams, facts: MachineFacts
    ) -> None:
        self._table, self._env_id, self.streams, self.facts = table, env_id, streams, facts
        self._excused_at_ms = 0

    def guest(self) -> Guest:
        if self.streams.is_closed:
            raise UsageError(EPISODE_IS_GONE)
        return Guest(self.streams, self.facts.profile, _RemoteHandle)

    def seconds_left(self) -> float:
        if self.streams.is_closed:
            return math.inf
        return (self.facts.time_limit_ms - self._table.age_ms(self._env_id)) / 1000

    def excuse(self, ms: int) -> None:
        """Commands that ran side by side have waited for the same time."""
        table, env_id = self._table, self._env_id
        if self.streams.is_closed:
            return
        table.postpone(env_id, max(min(ms, table.age_ms(env_id) - self._excused_at_ms), 0))
        self._excused_at_ms = table.age_ms(env_id)
        if table.state(env_id) is SlotState.STEPPING:  # Then the node keeps the clock.
            with suppress(AgentEnvError):
                self.streams.post(Excuse(ms))


class RemoteSandbox(EpisodeSandbox):
    """See `EpisodeSandbox`."""

    def __init__(self, episode: RemoteEpisode) -> None:
        self._episode, self._clock, self._episode_id = episode, episode, episode.facts.episode_id

    def _machine(self) -> NoReturn:
        raise UsageError("This sandbox's machine is on a node of Ray")

    @property
    def _access(self) -> Access:
        return super()._access._replace(remote=self._episode.guest)
