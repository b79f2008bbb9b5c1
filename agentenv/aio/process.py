"""A running process of a guest's, whose methods are coroutines."""

import asyncio
import signal as signals
from collections.abc import Awaitable, Callable
from typing import Self

from agentenv.aio.waiting import Opening
from agentenv.errors import UsageError
from agentenv.machines.guest.handles import CHUNK, Handle, Stream
from agentenv.sandbox.commands import Data
from agentenv.sandbox.process import Control

_FIRST_ROOM = 1 << 12


class Reader:
    """An output stream. `async for` gives its lines. A cancelled call loses nothing."""

    def __init__(self, handle: Handle, stream: Stream) -> None:
        self._handle, self._stream = handle, stream
        self._buffer, self._room = bytearray(), memoryview(bytearray(_FIRST_ROOM))
        self._turn = asyncio.Lock()

    async def _fill(self) -> bool:
        length = await self._handle.read_into(self._stream, self._room)
        self._buffer += self._room[:length]
        if length == len(self._room) < CHUNK:
            self._room = memoryview(bytearray(4 * length))
        return bool(length)

    def _take(self, size: int) -> bytes:
        taken = bytes(memoryview(self._buffer)[:size])
        del self._buffer[:size]
        return taken

    async def read(self, size: int = -1) -> bytes:
        """Up to `size` bytes as soon as there are any, or else all. Nothing, only at the end."""
        async with self._turn:
            while (size < 0 or (size and not self._buffer)) and await self._fill():
                continue
            return self._take(len(self._buffer) if size < 0 else size)

    async def readline(self) -> bytes:
        async with self._turn:
            searched = 0
            while (end := self._buffer.find(b"\n", searched)) < 0:
                searched = len(self._buffer)
                if not await self._fill():
                    return self._take(searched)
            return self._take(end + 1)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        if line := await self.readline():
            return line
        raise StopAsyncIteration


class Writer:
    """A process's input."""

    def __init__(self, control: Control) -> None:
        self._control, self._turn = control, asyncio.Lock()

    async def write(self, data: Data) -> int:
        """It returns once the guest has taken all."""
        async with self._turn:
            return await self._control.write(data)

    async def close(self) -> None:
        async with self._turn:
            await self._control.handle.close_stream(Stream.STDIN)


class Process(Opening):
    """Like `agentenv.Process`. It starts with `await` or `async with`."""

    pid: int
    stdin: Writer
    stdout: Reader
    stderr: Reader

    def __init__(self, start: Callable[[], Awaitable[Control]]) -> None:
        self._start = start
        self._started: Control | None = None

    async def _open(self) -> None:
        self._started = control = await self._start()
        self.pid, self.stdin = control.handle.pid, Writer(control)
        self.stdout = Reader(control.handle, Stream.STDOUT)
        self.stderr = Reader(control.handle, Stream.STDERR)

    @property
    def _control(self) -> Control:
        if not self._started:
            raise UsageError("The process has not started: await it, or use `async with`")
        return self._started

    @property
    def timed_out(self) -> bool:
        return self._control.handle.timed_out

    async def wait(self, timeout: float | None = None) -> int:
        return await self._control.wait(timeout)

    async def poll(self) -> int | None:
        return await self._control.poll()

    async def kill(self, signal: int = signals.SIGKILL.value) -> None:
        await self._control.kill(signal)

    async def resize(self, rows: int, columns: int) -> None:
        await self._control.resize(rows, columns)

    async def close(self) -> None:
        if self._started:
            await self._started.handle.close()
