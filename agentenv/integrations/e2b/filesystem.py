"""File calls and watches as E2B defines them, made by the guest's file program as `envd`."""

import asyncio
import datetime
import errno
import posixpath
import stat
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from agentenv.errors import GuestFileError
from agentenv.integrations.e2b.accounts import Accounts, User
from agentenv.integrations.e2b.errors import ApiError
from agentenv.integrations.e2b.processes import Splitter
from agentenv.machines.guest.handles import CHUNK, Handle, Stream
from agentenv.sandbox import files
from agentenv.sandbox.commands import Access

Json = dict[str, Any]

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

MAX_LISTING_BYTES = 16 << 20

_BATCH = 100
_END_OF_RECORD = b"\0\0"
_MAX_RECORD_BYTES = 1 << 20
_TYPES = {stat.S_IFREG: "FILE_TYPE_FILE", stat.S_IFDIR: "FILE_TYPE_DIRECTORY"}
_LAST_SECOND = 253402300799  # of the year 9999


def timestamp(seconds: float) -> str:
    moment = datetime.datetime.fromtimestamp(min(max(seconds, 0), _LAST_SECOND), datetime.UTC)
    return moment.isoformat().replace("+00:00", "Z")


class Record(NamedTuple):
    """What `envd` printed, by each field's letter."""

    fields: dict[str, str]
    metadata: dict[str, str]

    @classmethod
    def parse(cls, record: bytes) -> "Record":
        fields = record.decode(errors="replace").split("\0")
        pairs = (field[1:].partition("=") for field in fields if field.startswith("M"))
        return cls({field[:1]: field[1:] for field in fields}, {k: v for k, _, v in pairs})

    def numbers(self, letter: str, count: int) -> list[int]:
        with suppress(ValueError):
            numbers = [int(word) for word in self.fields.get(letter, "").split()]
            if len(numbers) == count and all(abs(number) < 1 << 63 for number in numbers):
                return numbers
        raise ApiError(500, "The sandbox sent a malformed record of a file")

    def as_entry(self, users: Mapping[int, str], groups: Mapping[int, str]) -> Json:
        """A symlink has the type and the mode of what it leads to."""
        mode, target_mode, size, uid, gid, seconds, nanoseconds = self.numbers("S", 7)
        path = self.fields.get("P", "")
        entry = {
            "name": posixpath.basename(path) or path,
            "path": path,
            "type": _TYPES.get(stat.S_IFMT(target_mode & 0xFFFF), "FILE_TYPE_UNSPECIFIED"),
            "size": str(size),
            "mode": target_mode & 0o777,
            "permissions": stat.filemode(mode & 0xFFFF),
            "owner": users.get(uid, str(uid)),
            "group": groups.get(gid, str(gid)),
            "modifiedTime": timestamp(seconds + nanoseconds / 1e9),
            "metadata": self.metadata,
        }
        return entry | ({"symlinkTarget": self.fields["L"]} if "L" in self.fields else {})


async def _mapped(convert: Callable[[_Item], _Result], items: list[_Item]) -> list[_Result]:
    """A large listing takes seconds, in which other clients must be served."""
    results: list[_Result] = []
    for start in range(0, len(items), _BATCH):
        results += map(convert, items[start : start + _BATCH])
        if len(results) < len(items):
            await asyncio.sleep(0)
    return results


class Filesystem:
    """Each call has root's powers within the guest. What it makes belongs to the `user`."""

    def __init__(self, access: Access, accounts: Accounts) -> None:
        self._access, self._accounts = access, accounts

    async def _call(self, *words: str, inputs: Iterable[memoryview] | None = None) -> list[Record]:
        limit, why = MAX_LISTING_BYTES, f"The listing is larger than {MAX_LISTING_BYTES >> 20} MiB"
        printed = await files.output_of(
            self._access, "root", *words, limit=limit, why=why, inputs=inputs, program=files.AS_ENVD
        )
        return await _mapped(Record.parse, printed.split(_END_OF_RECORD)[:-1])

    async def _only(self, *words: str) -> Record:
        return next(iter(await self._call(*words)), Record.parse(b""))

    async def entries_of(self, records: list[Record]) -> list[Json]:
        owners = await _mapped(lambda record: record.numbers("S", 7)[3:5], records)
        uids, gids = {uid for uid, _ in owners}, {gid for _, gid in owners}
        names = await self._accounts.names(self._access, uids, gids)
        return await _mapped(lambda record: record.as_entry(*names), records)

    async def stat(self, path: str) -> Json:
        return (await self.entries_of([await self._only("stat", path)]))[0]

    async def listdir(self, path: str, depth: int) -> list[Json]:
        return await self.entries_of(await self._call("list", path, str(depth)))

    async def mkdir(self, path: str, user: User) -> Json:
        return (await self.entries_of([await self._only("mkdir", path, user.owner)]))[0]

    async def move(self, source: str, target: str, user: User) -> Json:
        await self._call("stat", source)  # so that no folder is made for nothing
        await self._call("parents", target, user.owner)
        await files.move(self._access, source, target, "root")
        return await self.stat(target)

    async def remove(self, path: str) -> None:
        with suppress(FileNotFoundError):
            await files.remove(self._access, path, True, "root")

    async def write(
        self, path: str, content: Iterable[memoryview], user: User, metadata: Mapping[str, str]
    ) -> None:
        pairs = map("=".join, metadata.items())
        await self._call("write", path, user.owner, *pairs, inputs=content)

    async def disk_usage(self) -> list[int]:
        """The bytes that are used, and all of them."""
        return (await self._only("usage", "/")).numbers("U", 2)

    async def _start(self, *words: str) -> Handle:
        """For calls that change nothing, and so need not hold up a snapshot."""
        command = self._access.command([files.AS_ENVD, *words], user="root")
        return await self._access.start(command._replace(is_service=True))

    async def read(self, path: str) -> AsyncGenerator[bytes]:
        handle, room = await self._start("read", path), memoryview(bytearray(CHUNK))
        try:
            while length := await handle.read_into(Stream.STDOUT, room):
                yield bytes(room[:length])
            await files.check_end(handle)
        finally:
            await handle.close()

    async def watch(self, folder: str, *, is_recursive: bool, with_entries: bool) -> "Watch":
        """Returns once no change can be missed."""
        handle = await self._start("watch", folder, f"{is_recursive:d}", f"{with_entries:d}")
        watch = Watch(self, handle, folder)
        try:
            await watch.next()
        except BaseException:
            await watch.close()
            raise
        return watch


class Watch:
    """The changes in a folder. They wait in the guest until they are asked for."""

    def __init__(self, filesystem: Filesystem, handle: Handle, folder: str) -> None:
        self._filesystem, self._handle, self._folder = filesystem, handle, folder
        self._records = Splitter(handle, _END_OF_RECORD, _MAX_RECORD_BYTES)
        self._polling, self._unanswered = asyncio.Lock(), 0
        self._failure: GuestFileError | None = None

    async def next(self) -> Json | None:
        """Nothing, where the guest says that it has told of all so far."""
        if (printed := await self._records.next()) is None:
            await files.check_end(self._handle)
            raise GuestFileError(errno.EINTR, "The watch has ended")
        if "E" not in (record := Record.parse(printed)).fields:
            return None
        name = record.fields.get("N", "").removeprefix(self._folder).lstrip("/")
        event: Json = {"name": name, "type": f"EVENT_TYPE_{record.fields['E']}"}
        if "S" in record.fields:
            (event["entry"],) = await self._filesystem.entries_of([record])
        return event

    async def poll(self) -> list[Json]:
        """All that had happened when it was called, up to a limit. A failure comes after those."""
        events: list[Json] = []
        async with self._polling:
            self._unanswered, size = self._unanswered + 1, 0
            with suppress(BrokenPipeError):  # `next` says why.
                await self._handle.write(memoryview(b"?"))
            try:
                while self._unanswered and size < MAX_LISTING_BYTES and not self._failure:
                    if event := await self.next():
                        events.append(event)
                        size += len(str(event))
                    else:
                        self._unanswered -= 1
            except GuestFileError as error:
                self._failure = error
        if self._failure and not events:
            raise self._failure
        return events

    async def close(self) -> None:
        await self._handle.close()
