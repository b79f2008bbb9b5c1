"""A stored layer: an EROFS file that holds the difference from the layers below it.

Firecracker reads that file as it is, by its second name `disk`. The namespace backend needs a tree
of folders. So that nothing is stored twice, the file is then made thin: it loses the content that
we can read from that tree, and names the tree in its first bytes, which EROFS leaves free.
"""

import functools
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import BinaryIO

from agentenv._host.filetree import MAX_DEPTH, Extent, LazyChildren, Node
from agentenv._host.storage import path_of
from agentenv.errors import ImageError
from agentenv.images.cache.eviction import DELTA_BASE_LINK
from agentenv.images.cache.folders import layer_folder
from agentenv.images.cache.staging import Staging, make_once
from agentenv.images.formats import erofs

FILE, DISK = "layer", "disk"
TREE_FILES = "files"  # in a tree's folder

_TREE_NAME_BYTES = 128
_LONGEST_PATH = 3000  # that still fits behind the cache's own
_CHUNK = 1 << 20


def _is_readable(node: Node) -> bool:
    """In a tree, under any id mapping: guests' root is our own user, or else we are root."""
    bit = stat.S_IXOTH if node.is_directory else stat.S_IROTH
    wanted = bit << 6 if node.uid == 0 else bit << 6 | bit << 3 | bit
    return node.mode & wanted == wanted


class Layer:
    """Its entries are read as they are needed, and their content for as long as it is open."""

    def __init__(self, folder: Path) -> None:
        with ExitStack() as undo:
            self._file = undo.enter_context((folder / FILE).open("rb", buffering=0))
            self._reader = erofs.Reader(self._file)
            tree = os.fsdecode(self._file.read(_TREE_NAME_BYTES).rstrip(b"\0"))
            self._tree = folder / tree if tree else None
            self._is_delta = bool(tree) and (folder / tree / DELTA_BASE_LINK).exists()
            self.size = self._reader.size
            self.links: dict[Node, int] = {}
            self._files: dict[int, Node] = {}  # by their numbers
            self._offsets: dict[Node, int] = {}
            self.unreadable: set[Node] = set()  # in a tree, under one of their names at least
            self.root = self._node(self._reader.root, "", is_reachable=True)
            self.close = undo.pop_all().close

    def _node(self, number: int, path: str, *, is_reachable: bool) -> Node:
        inode = self._reader.inode(number)
        node = self._files.get(number) or Node(inode.mode, inode.uid, inode.gid, inode.mtime)
        is_readable = not path or (
            is_reachable and _is_readable(node) and len(os.fsencode(path)) <= _LONGEST_PATH
        )
        if node.is_directory:
            node.children = LazyChildren(lambda: self._children(inode, path, is_readable))
            return node
        if not is_readable:
            self.unreadable.add(node)
        if number not in self._files:
            self._files[number], self.links[node] = node, inode.links
            if node.is_symlink:
                node.target = self._reader.target(inode)
            elif node.is_file and inode.size:
                node.size, self._offsets[node] = inode.size, inode.offset
                node.content = [self._extent(inode, path if is_readable else "")]
        return node

    def _children(self, directory: erofs.Inode, path: str, is_readable: bool) -> dict[str, Node]:
        if path.count("/") > MAX_DEPTH:
            raise ImageError(f"A layer is damaged: it has more than {MAX_DEPTH} levels")
        return {
            name: self._node(number, f"{path}/{name}", is_reachable=is_readable)
            for name, number in self._reader.entries(directory)
        }

    def _extent(self, file: erofs.Inode, path_in_tree: str) -> Extent:
        if not (self._tree and path_in_tree):
            return Extent(0, file.size, self._path, file.offset)
        source = f"{self._tree}/{TREE_FILES}{path_in_tree}"
        if self._is_delta and not os.path.lexists(source):
            source = f"{self._tree}/{DELTA_BASE_LINK}/{TREE_FILES}{path_in_tree}"
        return Extent(0, file.size, source, 0)

    @functools.cached_property
    def _path(self) -> Path:
        return path_of(self._file)

    @functools.cached_property
    def names(self) -> dict[Node, list[str]]:
        names: dict[Node, list[str]] = {}
        for path, node in self.root.walk():
            if not node.is_directory:
                names.setdefault(node, []).append(path)
        return names

    @property
    def is_thin(self) -> bool:
        return bool(self._tree)

    def _parts(self) -> Iterator[tuple[int, int, Node | None]]:
        """The file's bytes after the tree's name, as start, end, and the file if a tree has it."""
        in_tree = [node for node in self.names if node.size and node not in self.unreadable]
        at = _TREE_NAME_BYTES
        for node in sorted(in_tree, key=self._offsets.__getitem__):
            yield at, self._offsets[node], None
            yield self._offsets[node], self._offsets[node] + node.size, node
            at = self._offsets[node] + erofs.whole_blocks(node.size)
        yield at, self.size, None

    def _read(self, start: int, end: int) -> Iterator[bytes]:
        for at in range(start, end, _CHUNK):
            yield os.pread(self._file.fileno(), min(_CHUNK, end - at), at)

    def chunks(self) -> Iterator[bytes]:
        """The whole EROFS file, even of a thin layer."""
        if not self.is_thin:
            yield from self._read(0, self.size)
            return
        yield bytes(_TREE_NAME_BYTES)
        for start, end, node in self._parts():
            yield from node.chunks() if node else self._read(start, end)
            yield bytes(-end % erofs.BLOCK)

    def write_thin(self, target: BinaryIO, tree_name: str) -> None:
        target.write(tree_name.encode())
        for start, end, node in self._parts():
            if not node:
                target.seek(start)
                target.writelines(self._read(start, end))


def open_layers(digests: Iterable[str], until: ExitStack) -> list[Layer]:
    return [until.enter_context(closing(Layer(layer_folder(digest)))) for digest in digests]


def whole_file(folder: Path) -> Iterator[bytes]:
    with closing(Layer(folder)) as layer:
        yield from layer.chunks()


def size_of(digest: str) -> int:
    """Of its whole file."""
    with (layer_folder(digest) / FILE).open("rb", buffering=0) as file:
        return erofs.Reader(file).size


def _append(file: BinaryIO, chunks: Iterable[bytes], staging: Staging) -> None:
    for chunk in chunks:
        erofs.write_sparsely(file, chunk, staging.charge)


def _check(file: BinaryIO, digest: str) -> None:
    file.truncate()
    reader = erofs.Reader(file)
    if reader.digest() != digest:
        raise ImageError(f"The layer {digest} was altered")
    file.truncate(reader.size)
    os.fchmod(file.fileno(), 0o644)  # or a jail would get a copy


class IncomingLayer:
    """The whole file of a layer that comes from another cache, in as many parts as need be."""

    def __init__(self, digest: str) -> None:
        with ExitStack() as undo:
            self._digest, self._staging = digest, undo.enter_context(Staging())
            (self._staging.path / "draft").mkdir()
            self._file = undo.enter_context((self._staging.path / "draft" / FILE).open("w+b"))
            self.close = undo.pop_all().close

    def append(self, chunks: Iterable[bytes]) -> None:
        _append(self._file, chunks, self._staging)

    def store(self) -> None:
        """After checking it. The current lease then holds it."""
        _check(self._file, self._digest)
        self._staging.publish(self._staging.path / "draft", layer_folder(self._digest))


def disk_of(digest: str) -> Path:
    """The whole file of a layer that the current lease holds, by a name that stays whole."""

    def make(draft: Path, staging: Staging) -> None:
        os.link(folder / FILE, draft)
        with closing(Layer(folder)) as layer:
            if layer.is_thin:
                draft.unlink()
                with draft.open("w+b") as file:
                    _append(file, layer.chunks(), staging)
                    _check(file, digest)

    return make_once((folder := layer_folder(digest)) / DISK, make)
