"""Reads tar archives and folders into a tree, and writes a tree as a tar archive."""

import bz2
import hashlib
import itertools
import lzma
import os
import posixpath
import stat
import tarfile
import tempfile
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import zstandard
from isal import igzip, isal_zlib

from agentenv._host.filetree import MAX_DEPTH, MAX_ENTRIES, Extent, FileTree, Node, zeros
from agentenv.errors import ImageError
from agentenv.images.progress import byte_bar

MAX_BYTES = 64 << 30

_CHUNK = 1 << 20
_WHITEOUT, _OPAQUE = ".wh.", ".wh..wh..opq"
_KINDS = {
    tarfile.DIRTYPE: stat.S_IFDIR,
    tarfile.SYMTYPE: stat.S_IFLNK,
    tarfile.FIFOTYPE: stat.S_IFIFO,
    tarfile.REGTYPE: stat.S_IFREG,
}
_TYPES = {kind: tar_type for tar_type, kind in _KINDS.items()}
_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": igzip.open,
    b"\x28\xb5\x2f\xfd": lambda file: zstandard.ZstdDecompressor().stream_reader(
        file, read_across_frames=True
    ),
    b"\xfd7zXZ\0": lzma.open,
    b"BZh": bz2.open,
}
DAMAGE: tuple[type[Exception], ...] = (
    EOFError,
    igzip.BadGzipFile,
    lzma.LZMAError,
    tarfile.TarError,
    isal_zlib.error,  # type: ignore[assignment]
    zstandard.ZstdError,
)


@contextmanager
def reading(what: object) -> Iterator[None]:
    try:
        yield
    except DAMAGE as error:
        raise ImageError(f"{what} is damaged, or no tar archive: {error}") from error


def spill(chunks: Iterator[bytes], staging: Path, label: str) -> tuple[Path, str]:
    """Write a new file in the staging directory. Returns its path and its SHA-256."""
    digest = hashlib.sha256()
    with (
        tempfile.NamedTemporaryFile(dir=staging, delete=False) as file,
        byte_bar(label) as bar,
    ):
        for chunk in chunks:
            digest.update(chunk)
            bar.update(file.write(chunk))
            if file.tell() > MAX_BYTES:
                raise ImageError(f"{label}: there is more than {MAX_BYTES >> 30} GiB")
    return Path(file.name), digest.hexdigest()


class _Stream:
    """Chunks as a file that seeks only forward."""

    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks, self._buffer, self._position = iter(chunks), memoryview(b""), 0
        self.last_read = b""

    def peek(self, size: int) -> bytes:
        while len(self._buffer) < size and (chunk := next(self._chunks, None)) is not None:
            self._buffer = memoryview(bytes(self._buffer) + chunk if self._buffer else chunk)
        return bytes(self._buffer[:size])

    def read(self, size: int) -> bytes:
        if not 0 <= size <= 16 * _CHUNK:
            raise tarfile.ReadError("a header is larger than 16 MiB")
        self.last_read = self.peek(size)
        self._buffer = self._buffer[size:]
        self._position += len(self.last_read)
        return self.last_read

    def readinto(self, buffer: memoryview) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> bool:
        """Returns whether the stream reaches that far."""
        while self._position < position and self.read(min(position - self._position, _CHUNK)):
            continue
        is_within, self._position = self._position == position, position
        return is_within


def file_chunks(path: Path) -> Generator[bytes, None, None]:
    with path.open("rb", buffering=0) as file:
        while chunk := file.read(_CHUNK):
            yield chunk


def decompressed(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Whichever way they are compressed. A file's name and media type may be wrong."""
    start = (stream := _Stream(chunks)).peek(8)
    opener = next((o for magic, o in _DECOMPRESSORS.items() if start.startswith(magic)), None)
    plain = opener(stream) if opener else stream
    while chunk := plain.read(_CHUNK):
        yield chunk


def plain_tar(path: Path, staging: Path) -> Path:
    with path.open("rb") as file:
        if not file.read(8).startswith(tuple(_DECOMPRESSORS)):
            return path
    return spill(decompressed(file_chunks(path)), staging, f"Unpacking {path.name}")[0]


class Member(NamedTuple):
    """An archive's entry. With no node, it is a hard link to `link`, or else a device."""

    path: str
    node: Node | None
    link: str | None = None


KeepContent = Callable[[tarfile.TarInfo, Iterator[bytes]], list[Extent]]


def read_members(chunks: Iterable[bytes], keep: KeepContent) -> list[Member]:
    """Read an uncompressed archive in one pass. `keep` says where a file's content then lies."""
    members: list[Member] = []
    stream: Any = _Stream(chunks)
    if not stream.peek(1):
        return members
    archive: Any = tarfile.TarFile(fileobj=stream)
    size = 0
    for entry in iter(archive.next, None) if archive.firstmember else ():
        archive.members.clear()
        if (size := size + entry.size) > MAX_BYTES or len(members) == MAX_ENTRIES:
            raise ImageError(
                f"The archive holds more than {MAX_BYTES >> 30} GiB, or {MAX_ENTRIES:,} files"
            )
        members.append(member := _member(entry))
        if member.node and entry.isreg() and entry.size:
            member.node.content = keep(entry, _content(stream, entry))
        # The last file may lack its padding, but nothing more.
        stored = sum(length for _, length in _extents(entry)) if entry.isreg() else 0
        if not stream.seek(entry.offset_data + stored):
            raise EOFError(f"it ends within {entry.name!r:.200}")
        stream.seek(archive.offset)
    if any(stream.last_read):  # tarfile takes a bad header for the end.
        raise tarfile.ReadError(f"bad header at byte {archive.offset}")
    return members


def _member(entry: tarfile.TarInfo) -> Member:
    path = posixpath.normpath(f"/{entry.name.lstrip('/')}")
    if not entry.isreg() and entry.type not in _KINDS:
        return Member(path, None, entry.linkname if entry.islnk() else None)
    permissions = 0o777 if entry.issym() else entry.mode & 0o7777
    node = Node(_KINDS.get(entry.type, stat.S_IFREG) | permissions, entry.uid, entry.gid)
    node.mtime, node.target = int(entry.mtime), entry.linkname if entry.issym() else ""
    node.size = entry.size if entry.isreg() else 0
    return Member(path, node)


def _extents(entry: tarfile.TarInfo) -> list[tuple[int, int]]:
    """The start and length of each part of a file that is no hole."""
    sparse: Any = entry.sparse
    return [(start, length) for start, length in sparse or [(0, entry.size)] if length]


def _content(stream: _Stream, entry: tarfile.TarInfo) -> Iterator[bytes]:
    end = 0
    for start, length in _extents(entry):
        if not end <= start <= entry.size - length:
            raise tarfile.ReadError(f"bad map of holes for {entry.name!r:.200}")
        yield from zeros(start - end)
        yield from (stream.read(min(_CHUNK, length - at)) for at in range(0, length, _CHUNK))
        end = start + length
    yield from zeros(entry.size - end)


def add_members(tree: FileTree, members: list[Member], *, is_layer: bool = False) -> None:
    """As an extraction would. Device nodes are left out."""
    devices = set()
    added: set[str] = set()  # With their parents. A whiteout hides only what lower layers hold.
    for path, node, link in members:
        if is_layer and posixpath.basename(path).startswith(_WHITEOUT):
            _apply_whiteout(tree, path, added)
            continue
        if link is not None and not (node := tree.get(link, follow=False)):
            target = tree.resolve(link)[0]
            is_device = target in devices or target.startswith("/dev/")
        else:
            is_device = not node
        if is_device:
            devices.add(tree.resolve(path)[0])
            tree.remove(path)
        elif node and (link is None or not node.is_directory):
            path = tree.put(path, node)
            while path not in added:
                added.add(path)
                path = posixpath.dirname(path)
        else:
            raise ImageError(f"{path!r} is a hard link to {link!r}, which is no file")


def _apply_whiteout(tree: FileTree, whiteout: str, added: set[str]) -> None:
    def hide(parent: str, directory: Node, names: Iterable[str]) -> None:
        for name in list(names):
            if (path := posixpath.join(parent, name)) not in added:
                directory.children.pop(name, None)
            elif child := directory.children.get(name):
                hide(path, child, child.children)

    parent, name = posixpath.split(whiteout)
    parent, directory = tree.resolve(parent, follow=True)
    if directory:
        names = directory.children if name == _OPAQUE else [name.removeprefix(_WHITEOUT)]
        hide(parent, directory, names)


def read_tar(path: Path) -> FileTree:
    """Of an uncompressed archive, which must outlive the tree."""

    def in_place(entry: tarfile.TarInfo, _: Iterator[bytes]) -> list[Extent]:
        offsets = itertools.accumulate((n for _, n in _extents(entry)), initial=entry.offset_data)
        return [Extent(*part, path, at) for part, at in zip(_extents(entry), offsets, strict=False)]

    add_members(tree := FileTree(), read_members(file_chunks(path), in_place))
    return tree


def read_host_path(
    path: Path, *, keep_owners: bool = False, wanted: Callable[[str], bool] = lambda _: True
) -> Node:
    """A file or folder of the host. Symlinks below it stay symlinks, and are never followed."""
    seen: dict[tuple[int, int], Node] = {}

    def read(source: Path, status: os.stat_result, relative: str) -> Node:
        node = Node(status.st_mode, mtime=int(status.st_mtime))
        if keep_owners:
            node.uid, node.gid = status.st_uid, status.st_gid
        if node.is_file:
            node.size, node.content = status.st_size, [Extent(0, status.st_size, source, 0)]
            return seen.setdefault((status.st_dev, status.st_ino), node)
        if node.is_symlink:
            node.target = os.readlink(source)
        elif node.is_directory:
            if relative.count("/") >= MAX_DEPTH:
                raise ImageError(f"{path} has more than {MAX_DEPTH} levels")
            for child in source.iterdir():
                below, status = posixpath.join(relative, child.name), child.lstat()
                if stat.S_IFMT(status.st_mode) in _TYPES and wanted(below):
                    node.children[child.name] = read(child, status, below)
        return node

    if stat.S_IFMT(path.stat().st_mode) not in (stat.S_IFREG, stat.S_IFDIR):
        raise ImageError(f"{path} is neither a file nor a folder")
    return read(path.absolute(), path.stat(), "")


def tar_chunks(tree: FileTree) -> Iterator[bytes]:
    """The same tree always gives the same archive."""
    first_names: dict[Node, str] = {}
    for path, node in tree.root.walk():
        if path == "/" or stat.S_IFMT(node.mode) not in _TYPES:
            continue
        entry = tarfile.TarInfo(path[1:])
        entry.mode, entry.mtime = stat.S_IMODE(node.mode), node.mtime
        entry.uid, entry.gid = node.uid, node.gid
        if (first := first_names.setdefault(node, entry.name)) != entry.name:
            entry.type, entry.linkname = tarfile.LNKTYPE, first
        else:
            entry.type, entry.linkname = _TYPES[stat.S_IFMT(node.mode)], node.target
            entry.size = node.size
        yield entry.tobuf(tarfile.PAX_FORMAT, "utf-8", "surrogateescape")
        if entry.size:
            yield from node.chunks()
            yield bytes(-entry.size % tarfile.BLOCKSIZE)
    yield bytes(2 * tarfile.BLOCKSIZE)
