"""Writes a tree as an uncompressed SquashFS 4.0 image, for a guest kernel that lacks EROFS.

SquashFS is the one read-only file system in Debian's, Ubuntu's and Firecracker's kernels alike.
Writing it here needs no tool on the host and no privilege to keep owners. Without compression,
every table's position is plain arithmetic and the guest spends nothing on reading.
"""

import dataclasses
import itertools
import os
import stat
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from agentenv._host.filetree import FileTree, Node

_BLOCK_LOG = 17
_BLOCK = 1 << _BLOCK_LOG
_METADATA_BLOCK = 8192
_RAW_DATA, _RAW_METADATA = 1 << 24, 1 << 15
_NONE_32, _NONE_64 = 0xFFFFFFFF, 0xFFFFFFFFFFFFFFFF
_NOTHING_COMPRESSED_NO_FRAGMENTS_NO_XATTRS = 0x0A1B
_SUPERBLOCK = struct.Struct("<4s4I6H8Q")

# An inode's kind in a directory listing. The large forms of the first two are 7 higher.
_DIRECTORY, _FILE, _SYMLINK, _FIFO = 1, 2, 3, 6
_LARGE = 7
_KINDS = {
    stat.S_IFDIR: _DIRECTORY,
    stat.S_IFREG: _FILE,
    stat.S_IFLNK: _SYMLINK,
    stat.S_IFIFO: _FIFO,
}


@dataclasses.dataclass(eq=False)
class _Node:
    entry: Node
    kind: int
    data_start: int = 0
    links: int = 1
    children: dict[bytes, "_Node"] = dataclasses.field(default_factory=dict)
    number: int = 0
    position: int = -1  # in the inode table, once written


def _copy_files(entry: Node, image: BinaryIO, copied: dict[Node, _Node]) -> _Node:
    """Write the files' contents, and return the tree."""
    if node := copied.get(entry):
        node.links += 1
        return node
    copied[entry] = node = _Node(entry, _KINDS[stat.S_IFMT(entry.mode)], image.tell())
    image.writelines(entry.chunks())
    for name, child in sorted(entry.children.items()):
        node.children[os.fsencode(name)] = _copy_files(child, image, copied)
    return node


def _locate(position: int) -> tuple[int, int]:
    """A position in a table, as its block's start on disk and the offset in that block."""
    block, offset = divmod(position, _METADATA_BLOCK)
    return block * (_METADATA_BLOCK + 2), offset


def _children_first(node: _Node) -> Iterator[_Node]:
    for child in node.children.values():
        yield from _children_first(child)
    yield node


class _Tables:
    def __init__(self, root: _Node) -> None:
        self.inodes, self.listings = bytearray(), bytearray()
        self.ids: dict[int, int] = {}
        nodes = list(dict.fromkeys(_children_first(root)))
        self.count = len(nodes)
        for number, node in enumerate(nodes, start=1):
            node.number = number
        parents = {child: node.number for node in nodes for child in node.children.values()}
        for node in nodes:
            self._add_inode(node, parents.get(node, self.count + 1))

    def _add_inode(self, node: _Node, parent: int) -> None:
        entry, kind = node.entry, node.kind
        if kind == _DIRECTORY:
            block, offset = _locate(len(self.listings))
            size = self._add_listing(node) + 3
            links = 2 + sum(child.kind == _DIRECTORY for child in node.children.values())
            body = struct.pack("<4I2HI", links, size, block, parent, 0, offset, _NONE_32)
        elif kind == _FILE:
            sizes = [
                min(_BLOCK, entry.size - at) | _RAW_DATA for at in range(0, entry.size, _BLOCK)
            ]
            fields = (node.data_start, entry.size, 0, node.links, _NONE_32, 0, _NONE_32, *sizes)
            body = struct.pack(f"<3Q{4 + len(sizes)}I", *fields)
        elif kind == _SYMLINK:
            target = os.fsencode(entry.target)
            body = struct.pack("<2I", node.links, len(target)) + target
        else:
            body = struct.pack("<I", node.links)

        kind += _LARGE if kind in (_DIRECTORY, _FILE) else 0
        owner, group = (self.ids.setdefault(id_, len(self.ids)) for id_ in (entry.uid, entry.gid))
        mtime = min(max(entry.mtime, 0), _NONE_32)
        permissions = stat.S_IMODE(entry.mode)
        node.position = len(self.inodes)
        self.inodes += struct.pack("<4H2I", kind, permissions, owner, group, mtime, node.number)
        self.inodes += body

    def _add_listing(self, directory: _Node) -> int:
        start = len(self.listings)
        entries = sorted(directory.children.items())
        # Entries share a header, up to 256 of them, while their inodes share a block.
        for block, run in itertools.groupby(entries, lambda item: _locate(item[1].position)[0]):
            while group := list(itertools.islice(run, 256)):
                base = group[0][1].number
                self.listings += struct.pack("<3I", len(group) - 1, block, base)
                for name, node in group:
                    fields = (_locate(node.position)[1], node.number - base, node.kind)
                    self.listings += struct.pack("<Hh2H", *fields, len(name) - 1) + name
        return len(self.listings) - start


def _write_table(image: BinaryIO, table: bytes | bytearray) -> list[int]:
    """Returns where each block starts."""
    starts = []
    for at in range(0, max(len(table), 1), _METADATA_BLOCK):
        block = table[at : at + _METADATA_BLOCK]
        starts.append(image.tell())
        image.write(struct.pack("<H", len(block) | _RAW_METADATA) + block)
    return starts


def write(tree: FileTree, target: Path) -> None:
    with target.open("wb") as image:
        image.seek(_SUPERBLOCK.size)
        root = _copy_files(tree.root, image, {})
        tables = _Tables(root)
        inodes = _write_table(image, tables.inodes)[0]
        listings = _write_table(image, tables.listings)[0]
        id_blocks = _write_table(image, struct.pack(f"<{len(tables.ids)}I", *tables.ids))
        id_index = image.tell()
        image.write(struct.pack(f"<{len(id_blocks)}Q", *id_blocks))
        size = image.tell()
        image.write(bytes(-size % 4096))

        root_block, root_offset = _locate(root.position)
        image.seek(0)
        counts = (tables.count, 0, _BLOCK, 0)
        layout = (1, _BLOCK_LOG, _NOTHING_COMPRESSED_NO_FRAGMENTS_NO_XATTRS, len(tables.ids), 4, 0)
        starts = (id_index, _NONE_64, inodes, listings, id_blocks[0], _NONE_64)
        root_reference = root_block << 16 | root_offset
        image.write(_SUPERBLOCK.pack(b"hsqs", *counts, *layout, root_reference, size, *starts))
