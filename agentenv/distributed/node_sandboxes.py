"""A node's end of its episodes' sandboxes, and what the trainer asks of it."""

import asyncio
import itertools
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from agentenv._core.channel import Reply
from agentenv.engine.engine import Engine
from agentenv.errors import AgentEnvError, UsageError
from agentenv.machines.guest.handles import CHUNK, Handle, Progress, Sink, Stream
from agentenv.machines.guest.profile import Profile
from agentenv.machines.guest.streams import MACHINE_IS_GONE, Call, Streams
from agentenv.machines.guest.waiting import on_event_loop
from agentenv.sandbox.base import access_to
from agentenv.sandbox.commands import Access

BATCH_BYTES = 4 << 20

# After a read of this much, more is likely to follow. It is gathered until a gap, or for this long.
_BURST_BYTES, _GAP_SECONDS, _GATHER_SECONDS = 1 << 14, 0.005, 0.05


class MachineFacts(NamedTuple):
    """What a sandbox in the trainer must know. It changes only with a task's next step."""

    key: int  # The node gives it to no other episode, as the trainer may an id.
    episode_id: str
    profile: Profile
    time_limit_ms: float  # by the episode's age


class MakeCall(NamedTuple):
    """A `Call` with the size of its room. Its answer is a `Reply` that has its data."""

    op: int
    handle: int
    payload: bytes
    room_bytes: int
    timeout: float
    patience: float


class Advance(NamedTuple):
    """Go on with `Handle.run` until it ends, needs more input, or has a batch of output."""

    progress: Progress
    command: bytes  # encoded, since a node may lack the classes of a user's words
    timeout: float | None
    data: bytes | None  # None, if it has no input
    is_last: bool  # of the input


class Advanced(NamedTuple):
    """The answer to an `Advance`."""

    progress: Progress
    taken: int
    outputs: list[tuple[Stream, bytes]]


class Read(NamedTuple):
    """Its answer is some output, or none at the stream's end."""

    progress: Progress
    stream: Stream


class Write(NamedTuple):
    """See `Handle.write`."""

    progress: Progress
    data: bytes


class Excuse(NamedTuple):
    """A command has waited that long for a CPU."""

    ms: int


Request = MakeCall | Advance | Read | Write | Excuse


class Answer(NamedTuple):
    """With news of the machine's `Streams`."""

    value: Any
    clock: float
    has_seen_submission: bool


class NodeSandboxes:
    """Only `answer` may be called while the engine is in use."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._new_keys = itertools.count()
        self._keys: dict[int, int] = {}  # by env
        self._open: dict[int, tuple[Access, Streams]] = {}  # by key

    def forget(self, env_id: int) -> None:
        self._open.pop(self._keys.pop(env_id, -1), None)

    def describe(self, env_id: int) -> MachineFacts | None:
        """Nothing, if the env's episode has no machine."""
        if not self._engine.episode(env_id).machine:
            return None
        access = access_to(box := self._engine.sandbox(env_id))
        key, guest = self._keys.setdefault(env_id, next(self._new_keys)), access.guest()
        self._open[key] = access, guest.streams
        limit = self._engine.table.age_ms(env_id) + access.seconds_left() * 1000
        return MachineFacts(key, box.episode_id, guest.profile, limit)

    async def answer(self, addressed: tuple[int, Request]) -> Answer:
        key, request = addressed
        if not (known := self._open.get(key)):
            raise UsageError(MACHINE_IS_GONE)
        access, streams = known
        value: object = None
        match request:
            case MakeCall():
                value = await _make_call(streams, request)
            case Advance(progress):
                with _standing_in(streams, progress) as handle:
                    value = await _advance(handle, request)
            case Read(progress, stream):
                with _standing_in(streams, progress) as handle:
                    value = await _read(handle, stream)
            case Write(progress, data):
                with _standing_in(streams, progress) as handle:
                    await handle.write(memoryview(data))
            case Excuse(ms):
                access.on_wait(ms)
        return Answer(value, streams.clock(), streams.has_seen_submission)


@contextmanager
def _standing_in(streams: Streams, progress: Progress) -> Iterator[Handle]:
    """For the trainer's handle, which stays the one to release it."""
    handle = Handle(streams, on_event_loop, progress.id)
    handle.progress = progress
    try:
        yield handle
    finally:
        handle.disown()


async def _make_call(streams: Streams, request: MakeCall) -> Reply:
    op, handle, payload, room_bytes, timeout, patience = request
    room = memoryview(bytearray(room_bytes))
    call = Call(op, handle, payload, room, timeout)
    reply, length = await streams.call(call, on_event_loop, patience)
    return reply._replace(data=bytes(room[:length]))


async def _read(handle: Handle, stream: Stream) -> bytes:
    room = memoryview(bytearray(CHUNK))
    output = bytearray(room[: (length := await handle.read_into(stream, room))])
    deadline = time.monotonic() + _GATHER_SECONDS
    with suppress(TimeoutError, AgentEnvError):  # The next read meets an error again.
        while length >= _BURST_BYTES and len(output) < BATCH_BYTES and time.monotonic() < deadline:
            async with asyncio.timeout(_GAP_SECONDS):
                output += room[: (length := await handle.read_into(stream, room))]
    return bytes(output)


class _BatchIsOver(Exception):  # noqa: N818 (no error)
    """It leaves `communicate` between two exchanges, from where that can go on."""


async def _advance(handle: Handle, request: Advance) -> Advanced:
    outputs: list[tuple[Stream, bytes]] = []
    room = BATCH_BYTES

    def inputs(data: bytes) -> Iterator[memoryview]:
        yield memoryview(data)
        if not request.is_last:
            raise _BatchIsOver

    def sink(stream: Stream) -> Sink:
        def add(data: memoryview) -> None:
            nonlocal room
            if data:
                outputs.append((stream, bytes(data)))
            if (room := room - len(data)) <= 0:
                raise _BatchIsOver

        return add

    if not handle.pid:
        await handle.spawn_encoded(request.command, request.timeout)
    with suppress(_BatchIsOver):
        pieces = None if request.data is None else inputs(request.data)
        await handle.communicate(pieces, sink(Stream.STDOUT), sink(Stream.STDERR))
        await handle.close()
    taken = handle.progress.offsets[Stream.STDIN] - request.progress.offsets[Stream.STDIN]
    return Advanced(handle.progress, taken, outputs)
