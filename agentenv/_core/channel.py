"""Requests and replies on the stream to one guest agent."""

import errno
import os
import select
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from agentenv._core import ffi, lib
from agentenv._core.results import (
    ERROR_BYTES,
    StepFailedError,
    call,
    milliseconds,
)
from agentenv.errors import MachineError

# How long past a request's own time-out the guest may stay silent before we call it dead.
GRACE_SECONDS = 20.0

_allocate = ffi.new_allocator(should_clear_after_alloc=False)


class Reply(NamedTuple):
    """What the guest agent answered. `status` is a program's exit status, or else an errno."""

    flags: int
    status: int = 0
    arg: int = 0
    data: bytes = b""

    @property
    def text(self) -> str:
        return self.data.decode(errors="replace")

    @property
    def failed(self) -> bool:
        """The agent could not do it, and `text` says why."""
        return bool(self.flags & lib.WIRE_FAILED)

    @property
    def timed_out(self) -> bool:
        return bool(self.flags & lib.WIRE_TIMED_OUT)

    @property
    def shell_lost(self) -> bool:
        return bool(self.flags & lib.WIRE_SHELL_LOST)

    @property
    def submitted(self) -> bool:
        return bool(self.flags & lib.WIRE_SUBMITTED)

    @property
    def signalled(self) -> bool:
        """The program died, and `status` is the signal."""
        return bool(self.flags & lib.WIRE_SIGNALLED)

    @property
    def has_reward(self) -> bool:
        """The last `arg` bytes of a verifier's `data` are its reward file."""
        return bool(self.flags & lib.WIRE_HAS_REWARD)

    @property
    def has_more(self) -> bool:
        return bool(self.flags & lib.WIRE_MORE)

    def checked(self) -> "Reply":
        if self.failed:
            raise StepFailedError(f"could not {self.text}")
        return self


class Request(NamedTuple):
    """One call, as data, with what tells the C core whether a pipeline may go on after it."""

    op: int
    payload: bytes | memoryview = b""
    arg: int = 0
    limit: int = ERROR_BYTES
    timeout: float = 30
    fatal_flags: int = lib.WIRE_FAILED
    needs_zero_status: bool = False
    on_reply: Callable[[Reply], object] = Reply.checked  # It must raise for a fatal reply.


class Channel:
    """Blocking calls on a descriptor that it owns. The C core may use that between calls."""

    def __init__(self, fd: int = -1) -> None:
        self.fd = fd
        self._link = ffi.new("struct link *", {"fd": fd})
        self._buffers: tuple[Any, Any] | None = None  # what the link points into

    def request(
        self,
        op: int,
        payload: bytes | memoryview = b"",
        *,
        arg: int = 0,
        limit: int = ERROR_BYTES,
        timeout: float = 30,
    ) -> Reply:
        """Make one call. The reply may have WIRE_FAILED set."""
        self.begin(op, payload, arg=arg, limit=limit, timeout=timeout)
        return self.finish(timeout)

    def begin(
        self, op: int, payload: bytes | memoryview, *, arg: int = 0, limit: int, timeout: float
    ) -> None:
        self._begin(op, payload, _allocate("char[]", limit), arg, timeout)

    def advance(self) -> int:
        """Move what can move now. Returns the poll event to wait for, or 0 to `finish`."""
        if lib.link_advance(self._link) != -errno.EAGAIN:
            return 0
        return select.POLLOUT if self._link.state == lib.LINK_SENDING else select.POLLIN

    def finish(self, timeout: float) -> Reply:
        assert self._buffers
        output, reply = self._buffers[1], self._finish(timeout)
        return Reply(reply.flags, reply.status, reply.arg, ffi.unpack(output, reply.length))

    @property
    def postponed_seconds(self) -> float:
        """How far the guest has moved the time-out of the call, since the host is busy."""
        return float(self._link.postponed_ms / 1000)

    def give_up(self) -> None:
        """The guest has been silent for too long."""
        lib.link_break(self._link, errno.ETIMEDOUT)

    def require(self, op: int, payload: bytes = b"", **options: Any) -> Reply:
        """Make one call that only a broken machine would refuse."""
        return self.request(op, payload, **options).checked()

    def read_into(self, op: int, target: memoryview) -> None:
        """Make one call whose reply fills `target` exactly."""
        self._begin(op, b"", ffi.from_buffer(target), 0, 30)
        reply = self._finish(30)
        if reply.flags or reply.length != len(target):
            raise MachineError(f"the guest sent {reply.length} bytes, not {len(target)}")

    def receive_socket(self, op: int) -> socket.socket:
        return socket.socket(fileno=self.receive_descriptor(op, "open the proxy's port"))

    def receive_descriptor(self, op: int, purpose: str, arg: int = 0) -> int:
        """Make one call whose reply brings a descriptor."""
        self.settle()
        request = ffi.new("struct wire_request *", {"op": op, "arg": arg})
        with socket.socket(fileno=os.dup(self.fd)) as connection, suppress(ConnectionError):
            connection.sendall(ffi.buffer(request), socket.MSG_NOSIGNAL)
            if self._can_read(GRACE_SECONDS):
                size = ffi.sizeof("struct wire_reply")
                _, rights, *_ = connection.recvmsg(
                    size, socket.CMSG_LEN(4), socket.MSG_CMSG_CLOEXEC
                )
                if rights:
                    return int.from_bytes(rights[0][2], sys.byteorder)
        raise MachineError(f"the guest could not {purpose}")

    def _begin(
        self, op: int, payload: bytes | memoryview, output: Any, arg: int, timeout: float
    ) -> None:
        self.settle()
        link = self._link
        link.request = (0, len(payload), op, milliseconds(timeout), len(output), arg)
        self._buffers = (ffi.from_buffer(payload), output)
        lib.link_begin(link, *self._buffers)

    def _finish(self, timeout: float) -> Any:
        self._link.time_left_ms = milliseconds(timeout + GRACE_SECONDS)
        call(lib.link_finish, self._link)
        self._buffers = None
        return self._link.reply

    def settle(self) -> None:
        """Cut short a call that an exception, such as Ctrl-C, left in flight."""
        if self._buffers is not None:
            self._link.time_left_ms = milliseconds(GRACE_SECONDS)
            call(lib.link_abandon, self._link)
            self._buffers = None

    def has_hung_up(self) -> bool:
        """Between calls, a healthy guest has nothing to say."""
        return self._can_read(0)

    def _can_read(self, timeout: float) -> bool:
        poller = select.poll()
        poller.register(self.fd, select.POLLIN)
        return bool(poller.poll(milliseconds(timeout)))

    def detach(self) -> int:
        """Give up the descriptor."""
        fd, self.fd = self.fd, -1
        self._link.state, self._link.error = lib.LINK_BROKEN, errno.ENOTCONN
        return fd

    def close(self) -> None:
        if (fd := self.detach()) >= 0:
            os.close(fd)
