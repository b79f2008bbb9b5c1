"""A sandbox's file calls. Each runs the guest's `files` program as a process of the policy's.

The exception is a `read` or `write` with no user on a machine of the caller's own. The guest agent
makes those itself, as root. That is many times faster, and works in the first release's saved VMs.
"""

import dataclasses
import errno
import os
import posixpath
import stat
from collections.abc import Iterable
from typing import Any

from agentenv._host import config
from agentenv._host.config import StrPath
from agentenv.errors import ArgumentError, GuestFileError, MachineError
from agentenv.machines.guest.handles import Exit, Handle, Sink, Stream
from agentenv.sandbox.commands import Access, Capture, Data, User, bytes_of

DEFAULT_MAX_BYTES = 1 << 30
PROGRAM = "/dev/agentenv/internal/files"
AS_ENVD = "/dev/agentenv/internal/envd"  # the same program, as the E2B server needs it

_TIMEOUT = 600
_MAX_LISTING_BYTES = 64 << 20
_MAX_MESSAGE_BYTES = 1024


@dataclasses.dataclass(frozen=True, slots=True)
class FileInfo:
    """A file, folder or symlink in a guest."""

    path: str
    mode: int
    """Its type and permissions, as in `os.stat`."""
    size: int
    uid: int
    gid: int
    mtime: float
    target: str
    """Where a symlink leads, or else nothing."""

    @property
    def name(self) -> str:
        return posixpath.basename(self.path.rstrip("/"))

    @property
    def is_dir(self) -> bool:
        return stat.S_ISDIR(self.mode)


async def call(
    access: Access,
    user: User,
    *words: str,
    inputs: Iterable[memoryview] | None = None,
    output: Sink = lambda _: None,
    program: str = PROGRAM,
) -> None:
    """Raises `GuestFileError` if the program fails."""
    command = access.command([program, *words], user=user, timeout=_TIMEOUT)
    message = Capture(_MAX_MESSAGE_BYTES)
    _check_exit(await access.run(command, inputs, output, message.add), message.take()[0])


def _check_exit(ended: Exit, message: bytes) -> None:
    code, timed_out = ended
    if timed_out:
        raise GuestFileError(errno.ETIMEDOUT, f"The call took more than {_TIMEOUT} s")
    if code < 0:
        raise GuestFileError(errno.EINTR, f"The call was killed in the guest, by signal {-code}")
    if code:
        raise GuestFileError(code, message.decode(errors="replace"))


async def check_end(handle: Handle) -> None:
    """Likewise, for a program that was started, and whose output has ended."""
    message = bytearray(_MAX_MESSAGE_BYTES)
    length = await handle.read_into(Stream.STDERR, memoryview(message))
    if ended := await handle.wait():
        _check_exit(ended, bytes(message[:length]))


async def output_of(
    access: Access, user: User, *words: str, limit: int, why: str, **options: Any
) -> bytes:
    """Past the `limit`, the error is EFBIG and says `why`."""
    content = bytearray()

    def add(data: memoryview) -> None:
        content.extend(data)
        if len(content) > limit:
            raise GuestFileError(errno.EFBIG, why)

    await call(access, user, *words, output=add, **options)
    return bytes(content)


async def read(access: Access, path: StrPath, max_bytes: int, user: User) -> bytes:
    if user is None and access.in_turn:
        return bytes(await access.in_turn(lambda own: own.client.read_file(path, max_bytes)))
    limit = config.whole_number("max_bytes", max_bytes, 0, 1 << 62)
    why = f"{access.resolve(path)} is larger than max_bytes={limit}"
    return await output_of(access, user, "read", access.resolve(path), limit=limit, why=why)


async def write(access: Access, path: StrPath, data: Data, user: User) -> None:
    content = bytes_of("data", data)
    if user is None and access.in_turn:
        await access.in_turn(lambda own: own.client.write_file(path, content))
    else:
        await call(access, user, "write", access.resolve(path), inputs=[content])


def parse_listing(listing: bytes, folder: str | None) -> list[FileInfo]:
    """Entries of a folder, or else paths that are named in full."""
    fields, entries = iter(listing.split(b"\0")[:-1]), []
    try:
        for numbers, raw_name, target in zip(fields, fields, fields, strict=True):
            mode, size, uid, gid, seconds, nanoseconds = map(int, numbers.split())
            name, mtime = os.fsdecode(raw_name), seconds + nanoseconds / 1e9
            if not 0 <= mode < 1 << 16 or (folder and ("/" in name or name in ("", ".", ".."))):
                raise ValueError(name)
            path = posixpath.join(folder or "", name)
            entries.append(FileInfo(path, mode, size, uid, gid, mtime, os.fsdecode(target)))
    except (ValueError, OverflowError):
        raise MachineError("the guest sent a malformed list of files") from None
    return entries


async def _describe(access: Access, user: User, verb: str, path: str) -> bytes:
    why = f"{path} has a listing of more than {_MAX_LISTING_BYTES >> 20} MiB"
    return await output_of(access, user, verb, path, limit=_MAX_LISTING_BYTES, why=why)


async def info(access: Access, path: StrPath, follow_symlinks: bool, user: User) -> FileInfo:
    verb = "stat" if config.flag("follow_symlinks", follow_symlinks) else "lstat"
    name = access.resolve(path)
    if len(entries := parse_listing(await _describe(access, user, verb, name), None)) != 1:
        raise MachineError(f"the guest did not describe {name}")
    return dataclasses.replace(entries[0], path=name)


async def entries(access: Access, path: StrPath, user: User) -> list[FileInfo]:
    folder = access.resolve(path).removesuffix("/.") or "/"
    listing = parse_listing(await _describe(access, user, "list", folder), folder)
    return sorted(listing, key=lambda entry: entry.path)


async def make_folder(access: Access, path: StrPath, user: User) -> None:
    await call(access, user, "mkdir", access.resolve(path))


async def move(access: Access, source: StrPath, target: StrPath, user: User) -> None:
    paths = access.resolve(source), access.resolve(target)
    try:
        await call(access, user, "move", *paths)
    except GuestFileError as error:
        if error.errno != errno.EXDEV:  # as for a folder of the image, which must be copied
            raise
        command = access.command(["mv", "-fT", "--", *paths], user=user, timeout=_TIMEOUT)
        if (done := await access.execute(command, limit=_MAX_MESSAGE_BYTES)).exit_code:
            raise GuestFileError(
                errno.EXDEV, done.stderr.decode(errors="replace").strip()
            ) from None


async def remove(access: Access, path: StrPath, recursive: bool, user: User) -> None:
    verb = "remove-all" if config.flag("recursive", recursive) else "remove"
    if posixpath.basename(access.resolve(path).rstrip("/")) in (".", "..") or not os.fspath(path):
        raise ArgumentError(f"A path to remove must end in a name, unlike {path!r:.80}")
    await call(access, user, verb, access.resolve(path))
