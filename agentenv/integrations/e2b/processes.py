"""The processes that clients start. Each outlives its request, and any number can listen to it."""

import asyncio
import signal
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import contextmanager, suppress

from agentenv.errors import AgentEnvError, GuestFileError, MachineError
from agentenv.integrations.e2b.background import Background
from agentenv.integrations.e2b.errors import ApiError
from agentenv.integrations.e2b.records import ProcessRecord
from agentenv.machines.guest.handles import CHUNK, Command, Exit, Handle, Stream
from agentenv.sandbox.commands import Access

Event = tuple[Stream, bytes] | Exit | AgentEnvError

_FIRST_ROOM = 1 << 12
_QUEUED_EVENTS = 2
_KILL_SECONDS = 10


class Process:
    """Its output goes to whoever listens just then. The slowest listener sets its pace."""

    def __init__(self, handle: Handle, record: ProcessRecord) -> None:
        self.handle, self.record = handle, record
        self.is_killed = False  # It is not listed, though a listener may yet have output to read.
        self._listeners: set[asyncio.Queue[Event]] = set()
        self._writing = asyncio.Lock()

    @contextmanager
    def listening(self) -> Iterator[AsyncIterator[tuple[Stream, bytes] | Exit]]:
        """Its output from now on, and then its exit."""
        queue = asyncio.Queue[Event](_QUEUED_EVENTS)

        async def events() -> AsyncIterator[tuple[Stream, bytes] | Exit]:
            event: Event | None = None
            while not isinstance(event, Exit):
                if isinstance(event := await queue.get(), AgentEnvError):
                    raise event
                yield event

        self._listeners.add(queue)
        try:
            yield events()
        finally:
            self._listeners.remove(queue)
            while not queue.empty():  # `_tell` may be waiting for room.
                queue.get_nowait()

    async def _tell(self, event: Event) -> None:
        for queue in list(self._listeners):
            if queue in self._listeners:
                await queue.put(event)

    async def relay(self, table: dict[int, "Process"]) -> None:
        """Until it ends. Nobody can find it in the table from then on, to wait in vain."""
        room, last = memoryview(bytearray(_FIRST_ROOM)), None
        try:
            while output := await self.handle.next_output(room):
                stream, length = output
                await self._tell((stream, bytes(room[:length])))
                if length == _FIRST_ROOM == len(room):
                    room = memoryview(bytearray(CHUNK))
        except AgentEnvError as error:
            last = error
        if table.get(self.record.pid) is self:
            del table[self.record.pid]
        await self._tell(last or self.handle.exit or MachineError("it ended with no exit"))
        await self.handle.close()

    async def write(self, data: bytes) -> None:
        async with self._writing:
            await self.handle.write(memoryview(data))

    async def close_input(self) -> None:
        async with self._writing:
            await self.handle.close_stream(Stream.STDIN)

    async def send_signal(self, number: int) -> None:
        """After SIGKILL, it returns once the process is gone."""
        with suppress(GuestFileError):  # It has ended meanwhile.
            await self.handle.signal(number)
        if number == signal.SIGKILL:
            self.is_killed = bool(await self.handle.wait(_KILL_SECONDS))


class ProcessTable:
    """One guest's processes, for as long as they run or their output is open."""

    def __init__(self, access: Access) -> None:
        self._access = access
        self._by_pid: dict[int, Process] = {}
        self._relays = Background()

    @property
    def records(self) -> list[ProcessRecord]:
        return [process.record for process in self._by_pid.values() if not process.is_killed]

    async def start(self, command: Command, config: str, tag: str = "") -> Process:
        """To miss no output, listen before awaiting anything else."""
        has_terminal = command.terminal is not None
        # A job that an interactive shell leaves behind holds its terminal open.
        handle = await self._access.start(
            command._replace(ends_at_exit=has_terminal, is_inheritable=True)
        )
        record = ProcessRecord(
            handle=handle.id, pid=handle.pid, config=config, tag=tag, has_terminal=has_terminal
        )
        return self._add(handle, record)

    async def inherit(self, records: Iterable[ProcessRecord]) -> None:
        for record in records:
            if handle := await inherited(self._access, record.handle, record.pid):
                self._add(handle, record)

    def _add(self, handle: Handle, record: ProcessRecord) -> Process:
        process = self._by_pid[record.pid] = Process(handle, record)
        self._relays.start(process.relay(self._by_pid))
        return process

    def find(self, pid: int, tag: str) -> Process:
        tagged = (each for each in self._by_pid.values() if each.record.tag == tag)
        process = next(tagged, None) if tag else self._by_pid.get(pid)
        if not process or process.is_killed:
            raise ApiError(404, f"The process {tag or pid!s:.80} was not found")
        return process


async def inherited(access: Access, handle_id: int, pid: int = 0) -> Handle | None:
    """Nothing, if it had ended by the time of the snapshot."""
    handle = Handle(access.machine().streams, access.wait, handle_id)
    with suppress(GuestFileError):
        await handle.inherit(pid)
        return handle
    return None


class Splitter:
    """Cuts a process's stdout at a separator. A cancelled call loses nothing."""

    def __init__(self, handle: Handle, separator: bytes, limit: int) -> None:
        self._handle, self._separator, self._limit = handle, separator, limit
        self._buffer, self._room = bytearray(), memoryview(bytearray(1 << 16))

    async def next(self) -> bytes | None:
        """Nothing, at the end. Raises `ApiError` for a part past the limit."""
        searched = 0
        while (end := self._buffer.find(self._separator, searched)) < 0:
            searched = max(len(self._buffer) - len(self._separator), 0)
            if searched > self._limit:
                raise ApiError(413, f"The sandbox sent a message of over {self._limit >> 20} MiB")
            if not (length := await self._handle.read_into(Stream.STDOUT, self._room)):
                return None
            self._buffer += self._room[:length]
        part = bytes(self._buffer[:end])
        del self._buffer[: end + len(self._separator)]
        return part
