"""Copies files and folders between the host and a guest. These calls block on the host's files."""

import errno
import os
import posixpath
import secrets
import struct
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from agentenv._host import config
from agentenv._host.config import StrPath
from agentenv._host.filetree import MAX_PATH_BYTES, FileTree, Node, stays_inside
from agentenv._host.storage import OwnedDirectory
from agentenv.errors import ArgumentError, GuestFileError, ImageError, MachineError, host_errors
from agentenv.images.formats.archives import read_host_path
from agentenv.machines.guest import records
from agentenv.machines.guest.client import GuestClient
from agentenv.machines.guest.handles import Sink
from agentenv.machines.guest.waiting import run_blocking
from agentenv.sandbox import files
from agentenv.sandbox.commands import Access, User

MAX_DOWNLOAD_ENTRIES = 500_000

_LENGTH = struct.Struct("=I")
_MAX_PAYLOAD_BYTES = 4 << 20
_HEADER_BYTES = 128 << 20  # what a download's names and attributes may add to its content


def upload(access: Access, source: StrPath, target: StrPath, user: User) -> None:
    """Reading the host's files raises `OSError` as usual."""
    top = posixpath.normpath(access.resolve(target))

    def framed() -> Iterator[memoryview]:
        for payload in records.encode(entries, merge=True):
            yield memoryview(_LENGTH.pack(len(payload)) + payload)

    try:
        entries = list(read_host_path(config.as_path("source", source)).walk(top))
        if entries[0][1].is_file and os.fspath(target).endswith("/"):
            raise ArgumentError(f"The target is the copy's own path: add a name to {target!r}")
        for _, node in entries:  # Whoever makes a folder must be able to fill it.
            node.mode |= 0o700 if node.is_directory else 0
        run_blocking(files.call(access, user, "unpack", inputs=framed()))
    except ImageError as error:
        raise ArgumentError(f"Could not upload {source}: {error}") from None


def download(
    access: Access, source: StrPath, target: StrPath, max_bytes: int, user: User
) -> list[str]:
    """Nothing reaches `target` until all has arrived. Returns the paths that were left out."""
    path = access.resolve(source)

    def pack(store: Sink) -> None:
        run_blocking(files.call(access, user, "pack", path, output=store))

    return _receive(pack, path, target, max_bytes)


def download_unaided(guest: GuestClient, path: str, target: StrPath, max_bytes: int) -> list[str]:
    """By the guest agent itself, so the container need not be running."""

    def pack(store: Sink) -> None:
        store(memoryview(os.fsencode(f"{path}\0")))
        for payload in guest.pack(max_bytes + _HEADER_BYTES, path):
            store(memoryview(_LENGTH.pack(len(payload)) + payload))

    return _receive(pack, path, target, max_bytes)


def _receive(pack: Callable[[Sink], None], path: str, target: StrPath, max_bytes: int) -> list[str]:
    destination = config.as_path("target", target)
    limit = config.whole_number("max_bytes", max_bytes, 0, 1 << 62)
    too_large = GuestFileError(errno.EFBIG, f"{path} is larger than max_bytes={limit}")
    with host_errors("download files"):
        spool = OwnedDirectory(Path(tempfile.gettempdir()))
    with spool, (spool.path / "archive").open("w+b") as archive:

        def store(data: memoryview) -> None:
            if archive.tell() + len(data) > limit + _HEADER_BYTES:
                raise too_large
            with host_errors("download files"):
                archive.write(data)

        pack(store)
        top = read_archive(archive, path)
        if sum(node.size for _, node in top.walk()) > limit:
            raise too_large
        return [posixpath.join(path, name) for name in extract(top, destination)]


def read_archive(archive: BinaryIO, path: str) -> Node:
    """It has the path's real name, and then payloads. The nodes' content stays in its file."""

    def payloads() -> Iterator[tuple[int, bytes]]:
        while header := archive.read(_LENGTH.size):
            (length,) = _LENGTH.unpack(header.ljust(_LENGTH.size, b"\xff"))
            offset = archive.tell()
            if length > _MAX_PAYLOAD_BYTES or len(payload := archive.read(length)) < length:
                raise MachineError("the guest sent an archive that is cut short")
            yield offset, payload

    archive.seek(0)
    real_path = archive.read(MAX_PATH_BYTES + 1).partition(b"\0")[0]
    archive.seek(len(real_path) + 1)
    tree = FileTree(max_entries=MAX_DOWNLOAD_ENTRIES)
    try:
        for offset, payload in payloads():
            records.replay(tree, payload, Path(archive.name), offset)
        top = tree.get(os.fsdecode(real_path), follow=False)
    except ImageError as error:
        raise GuestFileError(errno.EFBIG, f"Could not download {path}. {error}") from None
    if not top or not (top.is_file or top.is_directory):
        raise GuestFileError(errno.EINVAL, f"{path} is neither a file nor a folder")
    return top


def extract(top: Node, target: Path) -> list[str]:
    """It follows no symlink below `target`, and makes none that leads out of it."""
    target = target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    left_out = []
    for name, node in top.walk(""):
        path = target / name
        if node.is_directory:
            if path.is_symlink():
                path.unlink()
            path.mkdir(node.mode & 0o755 | 0o700, exist_ok=True)
        elif node.is_file:
            with _replacing(path) as draft, draft.open("xb") as file:
                file.writelines(node.chunks())
                file.flush()
                draft.chmod(node.mode & 0o755 | 0o600)
                os.utime(draft, (node.mtime, node.mtime))
        elif node.is_symlink and stays_inside(node.target, name.count("/")):
            with _replacing(path) as draft:
                draft.symlink_to(node.target)
        else:
            left_out.append(name)
    return left_out


@contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    """A rename writes through neither a symlink nor a hard link, and replaces no folder."""
    draft = path.with_name(f".{secrets.token_hex(8)}")
    try:
        yield draft
        draft.replace(path)
    finally:
        with suppress(FileNotFoundError):
            draft.unlink()
