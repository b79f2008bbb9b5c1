"""The host's hold on a process or a TCP connection in a guest."""

import _thread
import enum
import errno
import itertools
import math
import os
import random
import signal
import struct
import time
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from agentenv._core import channel, lib
from agentenv._core.channel import Reply
from agentenv._core.results import ERROR_BYTES, error_of, milliseconds
from agentenv.errors import AgentEnvError, ArgumentError, GuestFileError, MachineError, UsageError
from agentenv.machines.guest.streams import Call, PausedError, Streams
from agentenv.machines.guest.waiting import Wait, in_this_thread, run_blocking

Sink = Callable[[memoryview], object]  # What it gets is valid only during the call.

CHUNK: int = lib.WIRE_STREAM_CHUNK
STATUS_TIMED_OUT = 124

_SPAWN, _SIZE = struct.Struct("=3I2H"), struct.Struct("=2H")
_CONNECT, _SIGNAL = struct.Struct("=2H"), struct.Struct("=2I")
_EXCHANGE, _OFFSETS = struct.Struct("=2I3Q"), struct.Struct("=3Q")

_CALL_TIMEOUT = 60
_HEARTBEAT_SECONDS = 30  # A guest with no news says so this often.
_FIRST_ROOM = 1 << 12  # Most commands say little.
_INPUT_BESIDE_OUTPUT = 1 << 16  # Output cuts a write short, and the rest is then sent again.
_EXCHANGES_AFTER_EXIT = 64  # enough for what two pipes can hold

_random = random.SystemRandom()


class Stream(enum.IntEnum):
    """A handle's streams. What a server sends is its `STDOUT`."""

    STDIN = lib.WIRE_STDIN
    STDOUT = lib.WIRE_STDOUT
    STDERR = lib.WIRE_STDERR


_INPUT, _EXIT = 1 << lib.WIRE_STDIN, 1 << lib.WIRE_EXIT
_ENDED = {Stream.STDOUT: lib.WIRE_STDOUT_ENDED, Stream.STDERR: lib.WIRE_STDERR_ENDED}


class Command(NamedTuple):
    """What to start. An empty `directory` is the profile's, and an empty `user` is root."""

    words: str | Sequence[str]  # A str is for the shell.
    directory: str = ""
    user: str = ""
    variables: Mapping[str, str] = {}
    timeout: float | None = None
    terminal: tuple[int, int] | None = None
    has_input: bool = True
    ends_at_exit: bool = False  # Its output does, even if a background job holds that open.
    is_inheritable: bool = False  # The host of a clone must then `inherit` it.
    is_service: bool = False  # A snapshot that cannot keep it is taken all the same.
    sidecar: int = 0  # the number of its container, in which it has only its own `variables`

    def encode(self) -> bytes:
        flags = 0 if self.has_input else lib.WIRE_SPAWN_NO_INPUT
        flags |= lib.WIRE_SPAWN_ENDS_AT_EXIT if self.ends_at_exit else 0
        flags |= lib.WIRE_SPAWN_INHERITABLE if self.is_inheritable else 0
        flags |= lib.WIRE_SPAWN_SERVICE if self.is_service else 0
        flags |= lib.WIRE_SPAWN_IN_SHELL if isinstance(self.words, str) else 0
        flags |= self.sidecar << lib.WIRE_SPAWN_SIDECAR_SHIFT
        words = [self.words] if isinstance(self.words, str) else self.words
        strings = [self.directory, self.user, *map("=".join, self.variables.items()), *words]
        try:
            payload = os.fsencode("\0".join(strings) + "\0")
        except UnicodeEncodeError as error:
            raise ArgumentError(f"The command cannot be encoded: {error}") from None
        if payload.count(0) > len(strings):
            raise ArgumentError("A command, its directory, user and variables can hold no NUL")
        if len(payload) > lib.WIRE_MAX_ACTION:
            raise ArgumentError("The command and its variables are longer than 2 MiB")
        timeout_ms, size = milliseconds(self.timeout or 0), self.terminal or (0, 0)
        return _SPAWN.pack(flags, timeout_ms, len(self.variables), *size) + payload


class Exit(NamedTuple):
    """How a process ended. The `code` is as in `subprocess`, but 124 after a time-out."""

    code: int
    timed_out: bool


_KILLED = Exit(-signal.SIGKILL, False)


def _exit_of(reply: Reply) -> Exit | None:
    if not reply.flags & lib.WIRE_EXITED:
        return None
    code = -reply.status if reply.signalled else reply.status
    return Exit(STATUS_TIMED_OUT if reply.timed_out else code, reply.timed_out)


class Progress(NamedTuple):
    """All that a handle in another process needs, to go on in this one's place."""

    id: int
    pid: int
    offsets: tuple[int, ...]
    ended: frozenset[Stream]
    exit: Exit | None
    is_closed: bool
    waited_ms: int
    timing: tuple[float, float, int]


class Handle:
    """Making it starts nothing. Each stream is for one caller at a time, and the rest for any.

    It holds no connection between calls. One that is dropped is released.
    """

    def __init__(self, streams: Streams, wait: Wait, inherited_id: int = 0) -> None:
        self.pid = 0
        self.exit: Exit | None = None
        self.is_closed = False
        self._streams, self._wait = streams, wait
        # A clone's guest has those of its parent, which may be of another process.
        self.id = inherited_id or _random.getrandbits(63) | 1 << 63
        self._offsets = [0] * len(Stream)
        self._ended: set[Stream] = set()
        self._signals = itertools.count(1)
        self.waited_ms = 0  # for a CPU of the host, as last heard
        self._timeout, self._deadline, self._overdue_exchanges = 0.0, math.inf, 0
        self._finalizer = weakref.finalize(self, _release_later, streams, self.id)
        self._finalizer.atexit = False

    @property
    def timed_out(self) -> bool:
        return bool(self.exit and self.exit.timed_out)

    @property
    def progress(self) -> Progress:
        streams = tuple(self._offsets), frozenset(self._ended)
        timing = self._timeout, self._deadline, self._overdue_exchanges
        return Progress(
            self.id, self.pid, *streams, self.exit, self.is_closed, self.waited_ms, timing
        )

    @progress.setter
    def progress(self, progress: Progress) -> None:
        _, self.pid, offsets, ended, self.exit, self.is_closed, self.waited_ms, timing = progress
        self._offsets, self._ended = list(offsets), set(ended)
        self._timeout, self._deadline, self._overdue_exchanges = timing
        if self.is_closed:
            self.disown()

    def disown(self) -> None:
        """Neither closing nor dropping it will reach the guest."""
        self._finalizer.detach()

    def _check_open(self) -> None:
        if self.is_closed:
            raise UsageError("The process is closed")

    async def _call(
        self,
        op: int,
        payload: bytes,
        room: memoryview | None = None,
        timeout: float = _CALL_TIMEOUT,
        patience: float = math.inf,
    ) -> tuple[Reply, int]:
        room = room or memoryview(bytearray(ERROR_BYTES))
        call = Call(op, self.id, payload, room, timeout)
        reply, length = await self._streams.call(call, self._wait, patience)
        if reply.failed:
            self._check_open()
            text = bytes(room[: min(length, ERROR_BYTES)]).decode(errors="replace")
            if op == lib.WIRE_EXCHANGE:
                raise MachineError(f"the guest failed a stream: {text}")
            if not reply.status:
                raise ArgumentError(f"Could not {text}")
            raise GuestFileError(reply.status, text)
        return reply, length

    async def _open(self, op: int, payload: bytes) -> Reply:
        try:
            return (await self._call(op, payload))[0]
        except BaseException:
            await self.close()
            raise

    async def spawn(self, command: Command) -> None:
        await self.spawn_encoded(command.encode(), command.timeout)

    async def spawn_encoded(self, command: bytes, timeout: float | None) -> None:
        self.pid = (await self._open(lib.WIRE_SPAWN, command)).status
        if timeout:
            self._timeout = timeout
            self._deadline = self._streams.clock() + timeout + channel.GRACE_SECONDS

    async def inherit(self, pid: int) -> None:
        """Go on with a handle of the machine that this one is a clone of. The output that was
        read last may come again. Raises `GuestFileError` if it had been closed."""
        room = memoryview(bytearray(ERROR_BYTES))
        await self._call(lib.WIRE_INHERIT, b"", room)
        self.pid, self._offsets = pid, [offset % (1 << 62) for offset in _OFFSETS.unpack_from(room)]

    async def connect(self, port: int, *, is_ipv6: bool) -> None:
        await self._open(lib.WIRE_CONNECT, _CONNECT.pack(port, is_ipv6))

    async def _exchange(
        self,
        wanted: int,
        room: memoryview | None = None,
        *,
        data: bytes | memoryview = b"",
        closed: int = 0,
        timeout: float = math.inf,
    ) -> tuple[Reply, int]:
        """Output goes to `room`. The input offset moves past `data`, however much was taken."""
        payload = _EXCHANGE.pack(wanted, closed, *self._offsets) + data
        if data:  # Even an interrupted call may deliver some.
            self._offsets[Stream.STDIN] += len(data)
        seconds = min(timeout, _HEARTBEAT_SECONDS)
        if wanted & _EXIT and self._deadline < math.inf:
            seconds = min(seconds, await self._seconds_to_deadline())
        reply, length = await self._call(lib.WIRE_EXCHANGE, payload, room, seconds, timeout)
        source = Stream.STDERR if reply.flags & lib.WIRE_IS_STDERR else Stream.STDOUT
        if length and not wanted & 1 << source:
            raise error_of(errno.EPROTO, "")
        if length:
            self._offsets[source] += length
        for stream, flag in _ENDED.items():
            if reply.flags & flag and wanted & 1 << stream:
                self._ended.add(stream)
        if reply.submitted:
            self._streams.has_seen_submission = True
        if ended := _exit_of(reply):
            self.exit = ended
        return reply, length

    async def _seconds_to_deadline(self) -> float:
        """The guest keeps the time-out. This bounds one that does not."""
        if not self.exit and self._deadline + self.waited_ms / 1000 <= self._streams.clock():
            with suppress(GuestFileError):  # An earlier release's guest agent cannot tell.
                self.waited_ms = (await self._call(lib.WIRE_WAITED, b""))[0].arg
            most = milliseconds(self._timeout) * lib.WIRE_MAX_STRETCH + lib.WIRE_STRETCH_SLACK_MS
            if self.waited_ms > most:
                raise error_of(errno.ETIME, "")
        left = self._deadline + self.waited_ms / 1000 - self._streams.clock()
        self._overdue_exchanges += left <= 0
        if self._overdue_exchanges > _EXCHANGES_AFTER_EXIT:
            raise MachineError("the machine did not end a process at its time-out")
        return max(left, 0)

    async def read_into(self, stream: Stream, room: memoryview) -> int:
        """Wait for some output. Returns how much, which is 0 only at its end."""
        length = 0
        while room and not (length or stream in self._ended or self.is_closed):
            try:
                reply, length = await self._exchange(1 << stream, room[:CHUNK])
                if reply.flags & lib.WIRE_WAS_RESET:
                    raise GuestFileError(errno.ECONNRESET, "The guest reset the connection")
            except UsageError:
                if not self.is_closed:
                    raise
        return length

    async def _send(
        self, wanted: int, data: memoryview, room: memoryview | None, closed: int
    ) -> tuple[Reply, int, int]:
        """Returns the reply, its length, and how much of the data was taken."""
        start = self._offsets[Stream.STDIN]
        reply, length = await self._exchange(wanted | _INPUT, room, data=data, closed=closed)
        if not start <= reply.arg <= start + len(data):
            raise error_of(errno.EPROTO, "")
        self._offsets[Stream.STDIN] = reply.arg
        return reply, length, reply.arg - start

    async def write(self, data: memoryview) -> None:
        """Wait until the guest has taken all of it."""
        if Stream.STDIN in self._ended:
            raise GuestFileError(errno.EPIPE, "The process's input is closed")
        while data:
            reply, _, taken = await self._send(0, data[:CHUNK], None, 0)
            if reply.flags & lib.WIRE_INPUT_BROKEN:
                raise GuestFileError(errno.EPIPE, "The process has closed its input")
            data = data[taken:]

    async def close_stream(self, stream: Stream) -> None:
        """The process then finds its input ended, or its output broken."""
        if stream not in self._ended and not (self.is_closed or self._streams.is_closed):
            self._ended.add(stream)
            await self._exchange(1 << stream, closed=1 << stream)

    async def wait(self, timeout: float = math.inf) -> Exit | None:
        """Nothing, if it still runs after that long."""
        deadline = time.monotonic() + timeout
        while not self.exit:
            left = max(deadline - time.monotonic(), 0)
            try:
                await self._exchange(_EXIT, timeout=left)
            except UsageError as error:
                if not (self.is_closed or isinstance(error, PausedError)):
                    raise
            if not left:
                break
        return self.exit

    async def communicate(
        self, inputs: Iterable[memoryview] | None, stdout: Sink, stderr: Sink
    ) -> Exit:
        """Serve all streams at once until it has exited, so that none can block another."""
        pieces = None if inputs is None else filter(None, inputs)
        data, room = memoryview(b""), memoryview(bytearray(_FIRST_ROOM))
        while wanted := self._unfinished():
            if pieces is None:
                reply, length = await self._exchange(wanted, room)
            else:
                data = data or next(pieces, data)
                piece, closed = data[:_INPUT_BESIDE_OUTPUT], 0 if data else _INPUT
                reply, length, taken = await self._send(wanted, piece, room, closed)
                data = data[taken:]
                if closed or reply.flags & lib.WIRE_INPUT_BROKEN:
                    pieces = None
            (stderr if reply.flags & lib.WIRE_IS_STDERR else stdout)(room[:length])
            if length == _FIRST_ROOM == len(room):
                room = memoryview(bytearray(CHUNK))
        assert self.exit
        return self.exit

    async def run(
        self, command: Command, inputs: Iterable[memoryview] | None, stdout: Sink, stderr: Sink
    ) -> Exit:
        """From its start to its end. If this raises, the process is killed."""
        await self.spawn(command)
        try:
            return await self.communicate(inputs, stdout, stderr)
        finally:
            await self.close()

    async def next_output(self, room: memoryview) -> tuple[Stream, int] | None:
        """Wait for output on either stream. Nothing, once both have ended and it has exited."""
        while wanted := self._unfinished():
            reply, length = await self._exchange(wanted, room)
            if length:
                return Stream.STDERR if reply.flags & lib.WIRE_IS_STDERR else Stream.STDOUT, length
        return None

    def _unfinished(self) -> int:
        outputs = sum(1 << stream for stream in _ENDED if stream not in self._ended)
        return outputs | _EXIT if outputs or not self.exit else 0

    async def signal(self, number: int) -> None:
        await self._call(lib.WIRE_SIGNAL, _SIGNAL.pack(number, next(self._signals)))

    async def resize(self, rows: int, columns: int) -> None:
        await self._call(lib.WIRE_RESIZE, _SIZE.pack(rows, columns))

    async def close(self) -> None:
        """Kill a process that still runs, with all that it started. In a paused machine that
        happens once it resumes."""
        if not self._finalizer.detach():
            return
        ended, self.exit, self.is_closed = self.exit, self.exit or _KILLED, True
        try:
            reply, _ = await self._call(lib.WIRE_END, b"", patience=0)
            self.exit, self.waited_ms = ended or _exit_of(reply) or _KILLED, reply.arg
        except MachineError:
            return  # A broken machine takes it along.
        except BaseException as error:
            _release_later(self._streams, self.id, lib.WIRE_END)
            if not isinstance(error, AgentEnvError):
                raise


def _release_later(streams: Streams, handle: int, op: int = lib.WIRE_RELEASE) -> None:
    """On a bare thread, since a finalizer may run under any lock."""

    def release() -> None:
        call = Call(op, handle, b"", memoryview(bytearray(ERROR_BYTES)), _CALL_TIMEOUT)
        with suppress(AgentEnvError):
            run_blocking(streams.call(call, in_this_thread))

    if not streams.is_closed:
        with suppress(RuntimeError):  # The interpreter is ending.
            _thread.start_new_thread(release, ())


def run_unobserved(command: Command, streams: Streams, sink: Sink = lambda _: None) -> bool:
    """Returns whether it succeeded, and raises nothing if its container is gone. This blocks."""
    command = command._replace(has_input=False, ends_at_exit=True)
    with suppress(GuestFileError, ArgumentError):
        handle = Handle(streams, in_this_thread)
        return not run_blocking(handle.run(command, None, sink, lambda _: None)).code
    return False
