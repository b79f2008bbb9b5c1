"""Wrappers that note the public calls of an episode's sandbox, and of the processes that it spawns.

A call is noted as it ends. What is sent to a process is noted before, since another thread may read
the answer before the sending has returned.
"""

import functools
import inspect
import io
import signal as signals
import time
from collections.abc import Callable, Generator
from typing import Any, Protocol, Self

from agentenv.errors import GuestFileError, MachineError, ProcessTimeoutError, UsageError
from agentenv.evaluation import calls
from agentenv.evaluation.trajectories import Row, Writer
from agentenv.sandbox.base import BaseSandbox
from agentenv.sandbox.commands import Data

_ON_THE_LOOP = ("exec", "write", "read", "stat", "listdir", "mkdir", "move", "remove")
_IN_A_THREAD = ("upload", "download", "forward")  # `aio` makes these on the plain sandbox.
_PARAMETERS = {
    name: list(inspect.signature(getattr(BaseSandbox, name)).parameters)[1:]
    for name in (*_ON_THE_LOOP, *_IN_A_THREAD, "spawn")
}
_BUFFER_BYTES = 1 << 16


class CallLog(Protocol):
    """An episode that is being recorded."""

    writer: Writer

    @property
    def is_open(self) -> bool: ...

    def add_call(self, call: Row, seconds: float) -> int:
        """Returns its number."""


class _Call:
    """Within `with`, it is being made. One that was refused before it ran is not noted."""

    def __init__(self, log: CallLog, name: str, given: Row, process: int | None = None) -> None:
        self._log, self._name, self._given, self._process = log, name, given, process
        self._began, self.columns, self.number = time.monotonic(), Row(), 0

    @classmethod
    def of(cls, log: CallLog, name: str, arguments: tuple[Any, ...], options: Row) -> Self:
        return cls(log, name, dict(zip(_PARAMETERS[name], arguments, strict=False)) | options)

    def __enter__(self) -> Self:
        return self

    def gave(self, result: Any) -> Any:
        self.columns = calls.result_columns(result)
        return result

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        has_run = isinstance(error, GuestFileError | MachineError | ProcessTimeoutError)
        if has_run or not isinstance(error, Exception):
            self.note(calls.error_columns(error) if error else self.columns)

    def note(self, columns: Row) -> None:
        if not self._log.is_open:
            return
        seconds, writer = time.monotonic() - self._began, self._log.writer
        given: Row = {
            name: calls.stored_data(writer, value)
            if name in calls.DATA_ARGUMENTS
            else calls.plain(value)
            for name, value in self._given.items()
            if value is not None
        }
        call = {"call": self._name, "arguments": given, **columns}
        if self._process is not None:
            call["process"] = self._process
        if self._name == "upload":
            call["content"] = calls.stored_upload(writer, given["source"])
        self.number = self._log.add_call(call, seconds)


class Forwarding:
    """It has all that the object inside it has."""

    def __init__(self, inner: Any) -> None:
        self._inner = inner

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__.get("_inner"), name)


class Opening(Forwarding):
    """For an object of `aio`'s, which is opened by `await` or by `async with`."""

    async def __aenter__(self) -> Self:
        await self._inner
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()


class RecordedSandbox(Forwarding):
    """Its `forward` notes the port, and none of the traffic."""

    def __init__(self, inner: Any, log: CallLog) -> None:
        super().__init__(inner)
        self._log = log

    def __getattr__(self, name: str) -> Any:
        found = super().__getattr__(name)
        return functools.partial(self._call, name) if name in _PARAMETERS else found

    def _call(self, name: str, /, *arguments: Any, **options: Any) -> Any:
        with _Call.of(self._log, name, arguments, options) as call:
            result = call.gave(getattr(self._inner, name)(*arguments, **options))
        return _Process(result, _ProcessLog(self._log, call.number)) if name == "spawn" else result


class RecordedAsyncSandbox(Forwarding):
    """For one of `aio`'s, whose plain sandbox is recorded too."""

    def __init__(self, inner: Any, log: CallLog) -> None:
        super().__init__(inner)
        self._log = log

    def __getattr__(self, name: str) -> Any:
        found = super().__getattr__(name)
        return functools.partial(self._call, name) if name in _ON_THE_LOOP else found

    async def _call(self, name: str, /, *arguments: Any, **options: Any) -> Any:
        with _Call.of(self._log, name, arguments, options) as call:
            return call.gave(await getattr(self._inner, name)(*arguments, **options))

    def spawn(self, *arguments: Any, **options: Any) -> "_AsyncProcess":
        start = functools.partial(_Call.of, self._log, "spawn", arguments, options)
        return _AsyncProcess(self._inner.spawn(*arguments, **options), self._log, start)


class _ProcessLog:
    """A process is known by the number of the call that spawned it."""

    def __init__(self, log: CallLog, number: int) -> None:
        self._log, self._number, self._has_ended = log, number, False
        self._room = dict.fromkeys(("stdout", "stderr"), calls.MAX_STREAM_BYTES)

    def call(self, name: str, **given: Any) -> _Call:
        return _Call(self._log, name, given, self._number)

    def sent(self, name: str, **given: Any) -> None:
        self.call(name, **given).note({})

    def polled(self, code: int | None) -> int | None:
        """Only the first news of its end is kept."""
        if code is not None and not self._has_ended:
            self._has_ended = True
            self.call("wait").note({"exit_code": code})
        return code

    def read(self, stream: str, began: float, data: bytes) -> bytes:
        kept = data[: max(self._room[stream], 0)].decode(errors="replace")
        self._room[stream] -= len(data)
        call = {"call": stream, "arguments": {}, "process": self._number}
        self._log.add_call(call | {"output": kept, "size": len(data)}, time.monotonic() - began)
        return data


class _Input(io.RawIOBase):
    def __init__(self, inner: io.RawIOBase, log: _ProcessLog) -> None:
        self._inner, self._log = inner, log

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int | None:
        self._log.sent("stdin", data=data)
        return self._inner.write(data)

    def close(self) -> None:
        if not self.closed:
            super().close()
            self._log.sent("stdin.close")
            self._inner.close()

    def __del__(self) -> None:
        """Dropping it must not close the process's input."""


class _Output(io.RawIOBase):
    def __init__(self, inner: io.BufferedReader, stream: str, log: _ProcessLog) -> None:
        self._inner, self._stream, self._log = inner, stream, log

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._log.read(self._stream, time.monotonic(), self._inner.read1(len(buffer)))
        buffer[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        return self._log.read(self._stream, time.monotonic(), self._inner.read())

    def close(self) -> None:
        if not self.closed:
            super().close()
            self._log.sent(f"{self._stream}.close")
            self._inner.close()

    def __del__(self) -> None:
        """As for the input."""


class _Reader(io.BufferedReader):
    def __del__(self) -> None:
        """As for its raw stream."""


class _Process(Forwarding):
    def __init__(self, inner: Any, log: _ProcessLog) -> None:
        super().__init__(inner)
        self._log, self.stdin = log, _Input(inner.stdin, log)
        self.stdout = _Reader(_Output(inner.stdout, "stdout", log), _BUFFER_BYTES)
        self.stderr = _Reader(_Output(inner.stderr, "stderr", log), _BUFFER_BYTES)

    def wait(self, timeout: float | None = None) -> Any:
        with self._log.call("wait", timeout=timeout) as call:
            return call.gave(self._inner.wait(timeout))

    def poll(self) -> int | None:
        return self._log.polled(self._inner.poll())

    def kill(self, signal: int = signals.SIGKILL.value) -> None:
        self._log.sent("kill", signal=signal)
        self._inner.kill(signal)

    def resize(self, rows: int, columns: int) -> None:
        self._log.sent("resize", rows=rows, columns=columns)
        self._inner.resize(rows, columns)

    def close(self) -> None:
        try:
            self._log.sent("close")
        finally:
            self._inner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class _AsyncInput:
    def __init__(self, inner: Any, log: _ProcessLog) -> None:
        self._inner, self._log = inner, log

    async def write(self, data: Data) -> Any:
        self._log.sent("stdin", data=data)
        return await self._inner.write(data)

    async def close(self) -> None:
        self._log.sent("stdin.close")
        await self._inner.close()


class _AsyncOutput:
    def __init__(self, inner: Any, stream: str, log: _ProcessLog) -> None:
        self._inner, self._stream, self._log = inner, stream, log

    async def read(self, size: int = -1) -> bytes:
        if not size:  # Nothing else tells this from the stream's end.
            return b""
        return self._log.read(self._stream, time.monotonic(), await self._inner.read(size))

    async def readline(self) -> bytes:
        return self._log.read(self._stream, time.monotonic(), await self._inner.readline())

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        if line := await self.readline():
            return line
        raise StopAsyncIteration


class _AsyncProcess(Opening):
    def __init__(self, inner: Any, log: CallLog, start: Callable[[], _Call]) -> None:
        super().__init__(inner)
        self._episode, self._start = log, start
        self._started: _ProcessLog | None = None

    async def __aenter__(self) -> Self:
        if not self._started:
            with self._start() as call:
                process = await self._inner
            self._started = log = _ProcessLog(self._episode, call.number)
            self.stdin = _AsyncInput(process.stdin, log)
            self.stdout = _AsyncOutput(process.stdout, "stdout", log)
            self.stderr = _AsyncOutput(process.stderr, "stderr", log)
        return self

    @property
    def _log(self) -> _ProcessLog:
        if not self._started:
            raise UsageError("The process has not started: await it, or use `async with`")
        return self._started

    async def wait(self, timeout: float | None = None) -> Any:
        with self._log.call("wait", timeout=timeout) as call:
            return call.gave(await self._inner.wait(timeout))

    async def poll(self) -> int | None:
        return self._log.polled(await self._inner.poll())

    async def kill(self, signal: int = signals.SIGKILL.value) -> None:
        self._log.sent("kill", signal=signal)
        await self._inner.kill(signal)

    async def resize(self, rows: int, columns: int) -> None:
        self._log.sent("resize", rows=rows, columns=columns)
        await self._inner.resize(rows, columns)

    async def close(self) -> None:
        try:
            if self._started:
                self._started.sent("close")
        finally:
            await self._inner.close()
