"""A running process of a guest's, with file objects for its streams."""

import io
import math
import signal as signals
import threading
from collections.abc import Callable
from typing import Any, Self

from agentenv._host import config
from agentenv.errors import ProcessTimeoutError, UsageError
from agentenv.machines.guest.handles import CHUNK, Command, Handle, Stream
from agentenv.machines.guest.waiting import run_blocking
from agentenv.sandbox.commands import Data, bytes_of, terminal_size

_BUFFER_BYTES = 1 << 16


class Control:
    """What `Process` and `aio.Process` share: the checks on their calls."""

    def __init__(self, handle: Handle, command: Command, check_time: Callable[[], object]) -> None:
        self.handle, self._command, self._check_time = handle, command, check_time

    async def wait(self, timeout: float | None) -> int:
        seconds = (
            math.inf if timeout is None else config.seconds("timeout", timeout, allow_zero=True)
        )
        if not (ended := await self.handle.wait(seconds)):
            raise ProcessTimeoutError(f"{self._command.words!s:.80}", seconds)
        return ended.code

    async def poll(self) -> int | None:
        ended = await self.handle.wait(0)
        return ended.code if ended else None

    async def kill(self, signal: int) -> None:
        number = config.whole_number("signal", signal, 1, signals.SIGRTMAX)
        if not self.handle.is_closed:
            await self.handle.signal(number)

    async def resize(self, rows: int, columns: int) -> None:
        if not self._command.terminal:
            raise UsageError("The process has no terminal: spawn it with pty=(rows, columns)")
        await self.handle.resize(*terminal_size(rows, columns))

    async def write(self, data: Data) -> int:
        self._check_time()
        await self.handle.write(view := bytes_of("data", data))
        return len(view)


class _RawStream(io.RawIOBase):
    def __init__(self, control: Control, stream: Stream) -> None:
        self._control, self._stream = control, stream
        self._writing = threading.Lock()

    def readable(self) -> bool:
        return self._stream is not Stream.STDIN

    def writable(self) -> bool:
        return self._stream is Stream.STDIN

    def readinto(self, buffer: Any) -> int:
        if not self.readable():
            raise io.UnsupportedOperation("read")
        return run_blocking(self._control.handle.read_into(self._stream, memoryview(buffer)))

    def readall(self) -> bytes:
        content, room = bytearray(), memoryview(bytearray(CHUNK))
        while length := self.readinto(room):
            content += room[:length]
        return bytes(content)

    def write(self, data: Any) -> int:
        """Unlike a raw file's, it writes all."""
        with self._writing:
            return run_blocking(self._control.write(data))

    def close(self) -> None:
        super().close()
        run_blocking(self._control.handle.close_stream(self._stream))

    def __del__(self) -> None:
        """The collector must not wait for a guest. The handle releases itself."""


class _Reader(io.BufferedReader):
    def __del__(self) -> None:
        """As for its raw stream."""


class Process:
    """What `spawn` returns. Any thread may use it, and closing it kills the process.

    `stdin` needs no flush. With a terminal, `stdout` has all output, and `stderr` is empty.
    """

    pid: int
    """In the guest."""
    stdin: io.RawIOBase
    stdout: io.BufferedReader
    stderr: io.BufferedReader

    def __init__(self, control: Control) -> None:
        self._control, self.pid = control, control.handle.pid
        self.stdin = _RawStream(control, Stream.STDIN)
        self.stdout = _Reader(_RawStream(control, Stream.STDOUT), _BUFFER_BYTES)
        self.stderr = _Reader(_RawStream(control, Stream.STDERR), _BUFFER_BYTES)

    @property
    def timed_out(self) -> bool:
        """Whether its time-out ended it, once `wait` or `poll` has seen it end."""
        return self._control.handle.timed_out

    def wait(self, timeout: float | None = None) -> int:
        """Returns its exit code, as in `ExecResult`, or else raises `ProcessTimeoutError`."""
        return run_blocking(self._control.wait(timeout))

    def poll(self) -> int | None:
        """Its exit code, or nothing while it runs."""
        return run_blocking(self._control.poll())

    def kill(self, signal: int = signals.SIGKILL.value) -> None:
        """SIGKILL also ends all that it started. Any other signal goes to it alone."""
        run_blocking(self._control.kill(signal))

    def resize(self, rows: int, columns: int) -> None:
        run_blocking(self._control.resize(rows, columns))

    def close(self) -> None:
        """If it still runs, kill it with all that it started. Unread output is dropped."""
        run_blocking(self._control.handle.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
