"""The code interpreter's contexts. Each is a lasting Python process, started at its first cell."""

import asyncio
import functools
import importlib.resources
import json
import secrets
import signal
import uuid
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Mapping
from contextlib import suppress

from agentenv.errors import AgentEnvError
from agentenv.integrations.e2b.errors import ApiError
from agentenv.integrations.e2b.processes import Splitter, inherited
from agentenv.integrations.e2b.records import ContextRecord
from agentenv.machines.guest.handles import Handle, Stream
from agentenv.sandbox.commands import Access

Spawn = Callable[[list[str], str], Awaitable[Handle]]  # It takes the words and the folder.

DEFAULT_CONTEXT = "default"
MAX_CONTEXTS = 64
MAX_MESSAGE_BYTES = 64 << 20

_INTERRUPT_SECONDS = 10


@functools.cache
def _kernel_source() -> str:
    return (importlib.resources.files(__package__) / "guest_kernel.py").read_text("utf-8")


class Context:
    """It runs one cell at a time. A cell that nobody waits for any more is interrupted."""

    def __init__(self, record: ContextRecord, spawn: Spawn) -> None:
        self.id, self.cwd, self._spawn = record.id, record.cwd, spawn
        self._kernel: tuple[Handle, Splitter] | None = None
        self._turn = asyncio.Lock()
        self._interrupting: asyncio.Task[None] | None = None

    @property
    def record(self) -> ContextRecord:
        handle = self._kernel[0].id if self._kernel else 0
        return ContextRecord(id=self.id, cwd=self.cwd, handle=handle)

    def adopt(self, handle: Handle) -> tuple[Handle, Splitter]:
        self._kernel = handle, Splitter(handle, b"\n", MAX_MESSAGE_BYTES)
        return self._kernel

    async def execute(self, code: str, variables: Mapping[str, str]) -> AsyncGenerator[bytes]:
        """The lines that a client expects."""
        async with self._turn:
            if self._interrupting:
                await asyncio.wait([self._interrupting])
            words, cell_id = ["python3", "-c", _kernel_source()], secrets.token_hex(8)
            handle, lines = self._kernel or self.adopt(await self._spawn(words, self.cwd))
            cell = json.dumps({"id": cell_id, "code": code, "variables": variables})
            try:
                with suppress(BrokenPipeError):  # It has died, which its output shows.
                    await handle.write(memoryview(f"{cell}\n".encode()))
                while message := await _next_message(lines, cell_id):
                    yield message + b"\n"
                cause = "" if message is not None else await _describe_exit(handle)
            except ApiError as error:
                cause = str(error)
            except BaseException:
                self._interrupting = asyncio.create_task(self._interrupt(handle, lines, cell_id))
                raise
            if cause:
                await self.restart()
                lost = {"name": "ContextLost", "value": cause, "traceback": ""}
                yield json.dumps({"type": "error", **lost}).encode() + b"\n"

    async def _interrupt(self, handle: Handle, lines: Splitter, cell_id: str) -> None:
        with suppress(AgentEnvError, TimeoutError):
            await handle.signal(signal.SIGINT)
            async with asyncio.timeout(_INTERRUPT_SECONDS):
                while message := await _next_message(lines, cell_id):
                    continue
            if message is not None:
                return
        await self.restart()

    async def restart(self) -> None:
        kernel, self._kernel = self._kernel, None
        if kernel:
            await kernel[0].close()


async def _next_message(lines: Splitter, cell_id: str) -> bytes | None:
    """It is empty at the cell's end. A clone's kernel may still tell of its parent's cell."""
    prefix = f"{cell_id} ".encode()
    while (line := await lines.next()) is not None:
        if line.startswith(prefix):
            return line.removeprefix(prefix)
    return None


async def _describe_exit(handle: Handle) -> str:
    room = memoryview(bytearray(4096))
    said = bytes(room[: await handle.read_into(Stream.STDERR, room)]).decode(errors="replace")
    ended = await handle.wait(_INTERRUPT_SECONDS)
    how = f" with the exit code {ended.code}" if ended else ""
    return f"Python ended{how}. {said}".strip()


class Interpreter:
    """One guest's contexts."""

    def __init__(self, spawn: Spawn, cwd: str) -> None:
        self._spawn = spawn
        self.contexts: dict[str, Context] = {}
        self._add(ContextRecord(id=DEFAULT_CONTEXT, cwd=cwd))

    @property
    def records(self) -> list[ContextRecord]:
        return [context.record for context in self.contexts.values()]

    def _add(self, record: ContextRecord) -> Context:
        context = self.contexts[record.id] = Context(record, self._spawn)
        return context

    def create(self, cwd: str) -> Context:
        if len(self.contexts) >= MAX_CONTEXTS:
            raise ApiError(400, f"A sandbox has at most {MAX_CONTEXTS} contexts")
        return self._add(ContextRecord(id=str(uuid.uuid4()), cwd=cwd))

    async def inherit(self, access: Access, records: Iterable[ContextRecord]) -> None:
        for record in records:
            context = self._add(record)
            if record.handle and (handle := await inherited(access, record.handle)):
                context.adopt(handle)

    def find(self, context_id: str) -> Context:
        if not (context := self.contexts.get(context_id)):
            raise ApiError(404, f"Context {context_id:.80} not found")
        return context

    async def remove(self, context_id: str) -> None:
        """The default one stays, emptied."""
        context = self.find(context_id)
        if context_id != DEFAULT_CONTEXT:
            del self.contexts[context_id]
        await context.restart()
