"""A machine's stream connections. A call has one to itself, so none delays another, or a step."""

import errno
import math
import os
import select
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple, Protocol

from agentenv._core import channel, ffi, lib
from agentenv._core.channel import Reply
from agentenv._core.results import error_of, milliseconds
from agentenv.errors import MachineError, UsageError, host_errors
from agentenv.machines.guest.waiting import Wait

# The rest are for calls that end at once, such as the one that kills a process.
MAX_WAITING_CALLS = 800

_MAX_IDLE = 8
_POLL_SECONDS = 1.0  # A longer wait counts as this, so a stopped trainer never blames its guest.
_RETRY_SECONDS = 0.005
_MAX_GREETING_BYTES = 32

MACHINE_IS_GONE = "The machine is gone: it was closed or reset"
_TOO_OLD = (
    "This machine comes from a snapshot that an earlier release saved, and runs that release's "
    "guest agent, which cannot do this. `run`, `read`, `write` and steps work as before. For the "
    "rest, take the snapshot again from a new sandbox."
)


class Dialer(Protocol):
    """The way to a guest agent."""

    greeting: bytes  # for Firecracker, which answers it with a line

    def connect(self) -> socket.socket:
        """It does not block, but may raise `BlockingIOError`."""

    def close(self) -> None: ...


class Call(NamedTuple):
    """A request, which the guest answers within `timeout`, and the room for its reply's data."""

    op: int
    handle: int
    payload: bytes
    room: memoryview
    timeout: float


class OldAgentError(UsageError):
    """The machine's guest agent has no streams."""


class PausedError(UsageError):
    """The machine stayed paused for as long as a call would wait."""


class _Connection:
    """Each wait on it draws on the `seconds_left` of the call that has it."""

    def __init__(self, connected: socket.socket, greeting: bytes) -> None:
        connected.setblocking(False)
        self.socket, self._greeting = connected, greeting
        self.is_cut = False  # by us
        self.seconds_left = 0.0
        self._link = ffi.new("struct link *", {"fd": connected.fileno()})

    def cut(self) -> None:
        self.is_cut = True
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    async def _until(self, event: int, wait: Wait) -> None:
        while self.seconds_left > 0:
            start, interval = time.monotonic(), min(self.seconds_left, _POLL_SECONDS)
            is_ready = await wait(self._link.fd, event, interval)
            self.seconds_left -= min(time.monotonic() - start, interval)
            if is_ready:
                return
        raise error_of(errno.ETIMEDOUT, "")

    async def _greet(self, wait: Wait) -> None:
        """The guest never speaks first, so nothing can follow the line."""
        line, part = b"", b" "
        with suppress(ConnectionError):
            self.socket.send(self._greeting, socket.MSG_NOSIGNAL)
            while part and not line.endswith(b"\n") and len(line) < _MAX_GREETING_BYTES:
                await self._until(select.POLLIN, wait)
                line += (part := self.socket.recv(_MAX_GREETING_BYTES))
        if not line.startswith(b"OK "):
            raise MachineError("the machine refused a connection")
        self._greeting = b""

    async def make(self, call: Call, wait: Wait) -> tuple[Reply, int]:
        self.seconds_left, link = call.timeout + channel.GRACE_SECONDS, self._link
        if self._greeting:
            await self._greet(wait)
        timeout_ms, limit = milliseconds(call.timeout), len(call.room)
        link.request = (0, len(call.payload), call.op, timeout_ms, limit, call.handle)
        # Before Python 3.12.7, collecting a memoryview that is still exported crashes.
        with ffi.from_buffer(call.payload) as payload, ffi.from_buffer(call.room) as room:
            lib.link_begin(link, payload, room)
            while (result := lib.link_advance(link)) == -errno.EAGAIN:
                is_sending = link.state == lib.LINK_SENDING
                await self._until(select.POLLOUT if is_sending else select.POLLIN, wait)
        if result:
            raise error_of(-result if -result == errno.EPROTO else errno.ECONNRESET, "")
        return Reply(link.reply.flags, link.reply.status, link.reply.arg), link.reply.length


class Streams:
    """Any thread may use it. While it is suspended it has no connection, and calls wait: those
    that were in flight are then made again."""

    def __init__(self) -> None:
        self._dialer: Dialer | None = None
        self.is_closed = self.has_seen_submission = False
        self.on_wanted: Callable[[], object] | None = None  # has it resumed, for a call
        self._lock, self._pid = threading.Lock(), os.getpid()
        self._idle: list[_Connection] = []
        self._busy: set[_Connection] = set()
        self._sleepers: set[socket.socket] = set()  # Shutting one down wakes a suspended call.
        self._suspended_at: float | None = None
        self._suspended_seconds = self._last_used = 0.0

    def lead_to(self, dialer: Dialer) -> None:
        """It takes the dialer over. Without one, the guest agent is too old to have streams."""
        with self._lock:
            self._drop_dialer()
            self._dialer = dialer

    def _drop_dialer(self) -> None:
        dialer, self._dialer = self._dialer, None
        if dialer:
            dialer.close()

    def _check_process(self) -> None:
        if self._pid != os.getpid():
            raise UsageError("The sandbox belongs to the parent process; make one in this process")

    def check_usable(self) -> None:
        if self.is_closed:
            raise UsageError(MACHINE_IS_GONE)
        if not self._dialer:
            raise OldAgentError(_TOO_OLD)

    @property
    def idle_since(self) -> float:
        return time.monotonic() if self._busy else self._last_used

    @property
    def is_suspended(self) -> bool:
        return self._suspended_at is not None

    def clock(self) -> float:
        """Seconds that pass only while the guest can be reached."""
        with self._lock:
            return (self._suspended_at or time.monotonic()) - self._suspended_seconds

    def suspend(self) -> None:
        with self._lock:
            self._suspended_at = self._suspended_at or time.monotonic()
            self._cut()

    def resume(self) -> None:
        with self._lock:
            if self._suspended_at:
                self._suspended_seconds += time.monotonic() - self._suspended_at
            self._suspended_at = None
            self._wake()

    @contextmanager
    def suspended(self) -> Iterator[None]:
        self.suspend()
        try:
            yield
        finally:
            self.resume()

    def close(self) -> None:
        with self._lock:
            self.is_closed, self.on_wanted = True, None
            self._drop_dialer()
            self._cut()
            self._wake()

    def _cut(self) -> None:
        """A busy one is closed by its own call, which may be about to poll its number."""
        while self._idle:
            self._idle.pop().socket.close()
        for connection in self._busy:
            connection.cut()

    def _wake(self) -> None:
        for sleeper in self._sleepers:
            sleeper.shutdown(socket.SHUT_RDWR)

    async def call(self, call: Call, wait: Wait, patience: float = math.inf) -> tuple[Reply, int]:
        """Returns the reply, and how much of the room it filled.

        Raises `PausedError` if it has been suspended for `patience` seconds.
        """
        self._check_process()
        start, timeout = time.monotonic(), call.timeout
        while True:
            connection, is_sound = await self._take(call, wait, start + patience), False
            try:
                answer, is_sound = await connection.make(call, wait), True
                return answer
            except MachineError:
                if not connection.is_cut:
                    raise
                if call.op == lib.WIRE_EXCHANGE:  # Frequent snapshots must not put its end off.
                    call = call._replace(timeout=max(start + timeout - time.monotonic(), 0))
            finally:
                self._give_back(connection, is_sound)

    async def _take(self, call: Call, wait: Wait, deadline: float) -> _Connection:
        seconds_left = channel.GRACE_SECONDS
        while True:
            try:
                if connection := self._take_now(call):
                    return connection
            except BlockingIOError:  # The guest has yet to accept those before it.
                if (seconds_left := seconds_left - _RETRY_SECONDS) <= 0:
                    raise error_of(errno.ETIMEDOUT, "") from None
                await self._sleep(wait, _RETRY_SECONDS, unless_running=False)
                continue
            if on_wanted := self.on_wanted:
                on_wanted()
            if (left := (math.inf if on_wanted else deadline) - time.monotonic()) <= 0:
                raise PausedError("The sandbox is paused")
            await self._sleep(wait, min(left, _POLL_SECONDS), unless_running=True)

    def _take_now(self, call: Call) -> _Connection | None:
        is_waiting = call.op == lib.WIRE_EXCHANGE
        with self._lock:
            self.check_usable()
            if self.is_suspended:
                return None
            most = MAX_WAITING_CALLS if is_waiting else lib.WIRE_MAX_STREAM_CONNECTIONS
            if len(self._busy) >= most:
                raise UsageError(f"At most {MAX_WAITING_CALLS} calls can wait on one machine")
            connection = self._idle.pop() if self._idle else self._connect()
            self._busy.add(connection)
            return connection

    def _connect(self) -> _Connection:
        """Under the lock, since a dialer leads elsewhere once its machine has gone."""
        assert self._dialer
        try:
            return _Connection(self._dialer.connect(), self._dialer.greeting)
        except (ConnectionError, FileNotFoundError):
            raise error_of(errno.ECONNRESET, "") from None
        except BlockingIOError:
            raise
        except OSError:
            with host_errors("connect to the machine"):
                raise

    def _give_back(self, connection: _Connection, is_sound: bool) -> None:
        with self._lock:
            self._busy.discard(connection)
            self._last_used = time.monotonic()
            if is_sound and not connection.is_cut and len(self._idle) < _MAX_IDLE:
                self._idle.append(connection)
            else:
                connection.socket.close()

    async def _sleep(self, wait: Wait, seconds: float, *, unless_running: bool) -> None:
        with host_errors("wait for the machine"):
            sleeper, other_end = socket.socketpair()
        with sleeper, other_end:
            try:
                with self._lock:
                    if self.is_closed or (unless_running and not self.is_suspended):
                        return
                    self._sleepers.add(sleeper)
                await wait(sleeper.fileno(), select.POLLIN, seconds)
            finally:
                with self._lock:
                    self._sleepers.discard(sleeper)
