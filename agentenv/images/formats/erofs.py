"""Writes and reads uncompressed EROFS, the form in which a layer is stored.

A guest can map its files straight from a pmem device, since each is one run of whole blocks. The
files come first, so they can be written as they arrive, and the inodes and directories last.

mkfs.erofs cannot serve: before 1.7 it reads only folders, whose owners would take root to set.
"""

import hashlib
import os
import stat
import struct
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from agentenv._host.filetree import Extent, Node
from agentenv.errors import ImageError

BLOCK = 4096

_MAGIC = 0xE0F5E1E2
_HAS_MTIMES = 2
_SUPERBLOCK_AT = 1024
_SUPERBLOCK = struct.Struct("<I4xIBxHQ12xII")  # as far as the inodes' first block
_INODE = struct.Struct("<H2xH2xQ4Iq4xI16x")  # the extended form, which has a time of its own
_ENTRY = struct.Struct("<QHBx")
_SLOT = 32  # An inode's number is its offset in these units.
_PLAIN, _INLINE = 1, 5  # whether the content has blocks, or follows the inode
_KINDS = {stat.S_IFREG: 1, stat.S_IFDIR: 2, stat.S_IFCHR: 3, stat.S_IFIFO: 5, stat.S_IFLNK: 7}
_NOBODY = 65534
_HOLE = bytes(1 << 20)

# Short enough for a symlink that takes no block.
DIGEST_LENGTH = 48


def whole_blocks(size: int) -> int:
    return size + -size % BLOCK


def write_sparsely(file: BinaryIO, chunk: bytes, on_bytes: Callable[[int], object]) -> None:
    if chunk == _HOLE:
        file.seek(len(chunk), os.SEEK_CUR)
    else:
        on_bytes(len(chunk))
        file.write(chunk)


class Writer:
    """Makes one file system. It tells `on_bytes` before it writes that many."""

    def __init__(self, file: BinaryIO, on_bytes: Callable[[int], object]) -> None:
        self._file, self._path, self._on_bytes = file, Path(file.name), on_bytes
        self._digest, self._size = hashlib.sha256(), file.seek(BLOCK)

    def add_content(self, chunks: Iterable[bytes]) -> list[Extent]:
        """For a node that `finish` will be given."""
        start = self._size
        for chunk in chunks:
            self._write(chunk)
        length = self._size - start
        self._write(bytes(-length % BLOCK))
        return [Extent(0, length, self._path, start)]

    def _write(self, chunk: bytes) -> None:
        self._digest.update(chunk)
        self._size += len(chunk)
        write_sparsely(self._file, chunk, self._on_bytes)

    def _place(self, file: Node) -> int:
        match file.content:
            case [Extent(source=self._path, offset=offset)]:
                return offset
        return self.add_content(file.chunks())[0].offset

    def finish(self, root: Node) -> str:
        """Returns the digest, which covers every byte."""
        links, parents = _survey(root)
        starts = {node: self._place(node) for node in links if node.is_file and node.size}

        # Sizes decide the numbers, and directories hold numbers, so those are encoded twice.
        numbers, end = dict.fromkeys(links, 0), _SLOT
        for node in links:
            body = _body(node, parents, numbers)
            size = _INODE.size + (len(body) if _is_inline(body) else 0)
            end = whole_blocks(end) if end % BLOCK + size > BLOCK else end
            numbers[node], end = end // _SLOT, end + size + -size % _SLOT

        table = bytearray(end)
        for serial, node in enumerate(links, start=1):
            body = _body(node, parents, numbers)
            if body and not _is_inline(body):
                starts[node] = self.add_content([body])[0].offset
            inode = _INODE.pack(
                _INLINE if _is_inline(body) else _PLAIN,
                node.mode,
                len(body) or node.size,
                starts.get(node, 0) // BLOCK,
                serial,
                *(id_ if 0 <= id_ < (1 << 32) - 1 else _NOBODY for id_ in (node.uid, node.gid)),
                min(max(node.mtime, 0), 1 << 62),
                links[node],
            ) + (body if _is_inline(body) else b"")
            table[(at := numbers[node] * _SLOT) : at + len(inode)] = inode
        table_block = self.add_content([bytes(table)])[0].offset // BLOCK

        first = bytearray(BLOCK)
        fields = (numbers[root], len(links), self._size // BLOCK, table_block)
        _SUPERBLOCK.pack_into(first, _SUPERBLOCK_AT, _MAGIC, _HAS_MTIMES, 12, *fields)
        self._file.truncate()
        self._file.seek(0)
        self._write(bytes(first))
        self._file.flush()
        return self._digest.hexdigest()[:DIGEST_LENGTH]


def _survey(root: Node) -> tuple[dict[Node, int], dict[Node, Node]]:
    """Each inode's count of links, with siblings side by side, and each directory's parent."""
    links, parents, pending = {root: 2}, {root: root}, [root]
    while pending:
        directory = pending.pop()
        for _, child in sorted(directory.children.items()):
            links[child] = links.get(child, child.is_directory) + 1
            if child.is_directory:
                links[directory] += 1
                parents[child] = directory
                pending.append(child)
    return links, parents


def _is_inline(body: bytes) -> bool:
    return 0 < len(body) <= BLOCK - _INODE.size


def _body(node: Node, parents: dict[Node, Node], numbers: dict[Node, int]) -> bytes:
    """A symlink's target, or a directory's blocks: sorted entries, and then their names."""
    if not node.is_directory:
        return os.fsencode(node.target)
    named = {**node.children, ".": node, "..": parents[node]}
    blocks: list[list[tuple[bytes, Node]]] = []
    room = 0
    for name, child in sorted((os.fsencode(name), child) for name, child in named.items()):
        if room < _ENTRY.size + len(name):
            blocks.append([])
            room = BLOCK
        blocks[-1].append((name, child))
        room -= _ENTRY.size + len(name)

    body = bytearray()
    for block in blocks:
        body += bytes(-len(body) % BLOCK)
        name_at = len(block) * _ENTRY.size
        for name, child in block:
            body += _ENTRY.pack(numbers[child], name_at, _KINDS[stat.S_IFMT(child.mode)])
            name_at += len(name)
        body += b"".join(name for name, _ in block)
    return bytes(body)


class Inode(NamedTuple):
    """Its content is `size` bytes at `offset`."""

    mode: int
    uid: int
    gid: int
    mtime: int
    links: int
    size: int
    offset: int


class Reader:
    """Reads what `Writer` wrote, one directory at a time."""

    def __init__(self, file: BinaryIO) -> None:
        self._fd = file.fileno()
        superblock = self._read(_SUPERBLOCK_AT, _SUPERBLOCK.size)
        magic, _, _, self.root, _, blocks, table_block = _SUPERBLOCK.unpack(superblock)
        if magic != _MAGIC:
            raise ImageError("A layer is damaged: it is no EROFS")
        self.size: int = blocks * BLOCK
        self._table = table_block * BLOCK

    def _read(self, offset: int, size: int) -> bytes:
        if len(data := os.pread(self._fd, size, offset)) < size:
            raise ImageError("A layer is damaged: it is cut short")
        return data

    def inode(self, number: int) -> Inode:
        at = self._table + number * _SLOT
        layout, mode, size, block, _, *rest = _INODE.unpack(self._read(at, _INODE.size))
        uid, gid, mtime, links = rest
        offset = at + _INODE.size if layout == _INLINE else block * BLOCK
        return Inode(mode, uid, gid, mtime, links, size, offset)

    def target(self, symlink: Inode) -> str:
        return os.fsdecode(self._read(symlink.offset, min(symlink.size, BLOCK)))

    def entries(self, directory: Inode) -> Iterator[tuple[str, int]]:
        for at in range(0, directory.size, BLOCK):
            block = self._read(directory.offset + at, min(BLOCK, directory.size - at))
            entries = list(_ENTRY.iter_unpack(block[: _ENTRY.unpack_from(block)[1]]))
            ends = [name_at for _, name_at, _ in entries[1:]] + [len(block.rstrip(b"\0"))]
            for (number, name_at, _), end in zip(entries, ends, strict=True):
                if not (name := os.fsdecode(block[name_at:end])) or "/" in name or "\0" in name:
                    raise ImageError(f"A layer is damaged: it has the name {name!r}")
                if name not in (".", ".."):
                    yield name, number

    def digest(self) -> str:
        """As `Writer.finish` gave it."""
        digest = hashlib.sha256()
        for at in range(BLOCK, self.size, len(_HOLE)):
            digest.update(self._read(at, min(len(_HOLE), self.size - at)))
        digest.update(self._read(0, BLOCK))
        return digest.hexdigest()[:DIGEST_LENGTH]
