"""A root file system, described in memory.

Images are put together here and never on the host's own file system, so that no path or symlink
in an archive can lead out of its root.
"""

import codecs
import dataclasses
import hashlib
import itertools
import os
import posixpath
import stat
from collections import UserDict
from collections.abc import Callable, Iterator, MutableMapping
from pathlib import Path
from typing import NamedTuple

from agentenv.errors import ImageError

MAX_ENTRIES = 4_000_000
MAX_DEPTH = 256
MAX_PATH_BYTES = 4095
MAX_NAME_BYTES = 255

_MAX_SYMLINKS = 40
_CHUNK = 1 << 20


class Extent(NamedTuple):
    """Part of a file's content, which lies at `offset` of a file on the host."""

    start: int
    length: int
    source: Path | str
    offset: int


@dataclasses.dataclass(eq=False, slots=True)
class Node:
    """An inode. Hard links are one node under several names."""

    mode: int
    uid: int = 0
    gid: int = 0
    mtime: int = 0
    size: int = 0
    content: bytes | list[Extent] = b""  # Gaps between extents are holes.
    target: str = ""
    children: MutableMapping[str, "Node"] = dataclasses.field(default_factory=dict)

    @classmethod
    def file(cls, data: bytes, permissions: int = 0o644) -> "Node":
        return cls(stat.S_IFREG | permissions, size=len(data), content=data)

    @classmethod
    def directory(cls, permissions: int = 0o755) -> "Node":
        return cls(stat.S_IFDIR | permissions)

    @property
    def is_directory(self) -> bool:
        return stat.S_ISDIR(self.mode)

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.mode)

    @property
    def is_symlink(self) -> bool:
        return stat.S_ISLNK(self.mode)

    def chunks(self) -> Iterator[bytes]:
        """The content, holes included, in pieces of at most 1 MiB."""
        if isinstance(self.content, bytes):
            yield from (self.content[at : at + _CHUNK] for at in range(0, self.size, _CHUNK))
            return
        position = 0
        for start, length, source, offset in self.content:
            yield from zeros(start - position)
            with open(source, "rb", buffering=0) as file:
                file.seek(offset)
                for at in range(0, length, _CHUNK):
                    if len(chunk := file.read(wanted := min(_CHUNK, length - at))) < wanted:
                        raise ImageError(f"{source} is cut short, or changed while it was read")
                    yield chunk
            position = start + length
        yield from zeros(self.size - position)

    def read(self) -> bytes:
        return b"".join(self.chunks())

    def walk(self, path: str = "/") -> Iterator[tuple[str, "Node"]]:
        """This node, if it is called `path`, and all below it. Parents come first."""
        yield path, self
        for name in sorted(self.children):
            yield from self.children[name].walk(posixpath.join(path, name))

    def digest(self) -> str:
        """Covers all below this node, but for the times."""
        digest = hashlib.sha256()
        for path, node in self.walk():
            digest.update(
                ascii((path, node.mode, node.uid, node.gid, node.size, node.target)).encode()
            )
            for chunk in node.chunks():
                digest.update(chunk)
        return digest.hexdigest()


class LazyChildren(UserDict[str, Node]):
    """A directory's entries, which are read when they are first needed."""

    def __init__(self, read: Callable[[], dict[str, Node]]) -> None:
        self._read = read

    def __getattr__(self, name: str) -> dict[str, Node]:
        if name != "data":
            raise AttributeError(name)
        self.data = self._read()
        return self.data

    @property
    def was_read(self) -> bool:
        return "data" in vars(self)


def zeros(length: int) -> Iterator[bytes]:
    return (bytes(min(_CHUNK, length - at)) for at in range(0, length, _CHUNK))


class FileTree:
    """Paths behave as after chroot: `..` and absolute symlinks stop at the root."""

    def __init__(self, root: Node | None = None, max_entries: int = 0) -> None:
        self.root = root or Node.directory()
        self._added, self._max_entries = 0, max_entries or MAX_ENTRIES

    def resolve(self, path: str, *, follow: bool = False) -> tuple[str, Node | None]:
        """The path with no symlink on the way, and what is there."""
        names: list[str] = []
        nodes: list[Node | None] = [self.root]
        pending, symlinks = _parts(path)[::-1], 0
        while pending:
            if (name := pending.pop()) == "..":
                names, nodes = names[:-1], nodes[:-1] or nodes
                continue
            node = nodes[-1].children.get(name) if nodes[-1] else None
            if node and node.is_symlink and (pending or follow):
                if (symlinks := symlinks + 1) > _MAX_SYMLINKS:
                    raise ImageError(f"{path!r:.200} leads into a loop of symlinks")
                if node.target.startswith("/"):
                    names, nodes = [], [self.root]
                pending += _parts(node.target)[::-1]
            else:
                names.append(name)
                nodes.append(node)
        return "/" + "/".join(names), nodes[-1]

    def get(self, path: str, *, follow: bool = True) -> Node | None:
        return self.resolve(path, follow=follow)[1]

    def put(self, path: str, node: Node) -> str:
        """Add a node, and any missing parents. A directory keeps what was in it.

        Returns the resolved path.
        """
        path, existing = self.resolve(path)
        self._check_limits(path)
        if existing and existing.is_directory and node.is_directory:
            existing.mode, existing.mtime = node.mode, node.mtime
            existing.uid, existing.gid = node.uid, node.gid
            return path
        if path == "/":
            raise ImageError("Only a directory can be the root")
        *parents, name = _parts(path)
        directory = self.root
        for parent in parents:
            if parent not in directory.children:
                directory.children[parent] = Node.directory()
                self._added += 1
            if not (directory := directory.children[parent]).is_directory:
                raise ImageError(f"{path!r:.200} lies below {parent!r}, which is not a directory")
        directory.children[name] = node
        return path

    def remove(self, path: str) -> None:
        parent, name = posixpath.split(self.resolve(path)[0])
        if directory := self.get(parent):
            directory.children.pop(name, None)

    def _check_limits(self, path: str) -> None:
        self._added += 1
        if self._added > self._max_entries:
            raise ImageError(f"There are more than {self._max_entries:,} files")
        data = path.encode(errors="surrogateescape")
        names = data.split(b"/")
        too_long = len(data) > MAX_PATH_BYTES or max(map(len, names)) > MAX_NAME_BYTES
        if too_long or len(names) > MAX_DEPTH or b"\0" in data:
            raise ImageError(
                f"{path!r:.200} must have no NUL, under {MAX_DEPTH} levels, at most "
                f"{MAX_NAME_BYTES} bytes in a name, and {MAX_PATH_BYTES} in all"
            )


def _parts(path: str) -> list[str]:
    return [name for name in path.split("/") if name not in ("", ".")]


def stays_inside(target: str, depth: int) -> bool:
    """Whether a symlink that lies below `depth` folders of a tree leads to a path in that tree.

    It may climb only at first: later, `..` could follow another link.
    """
    names = target.split("/")
    descent = list(itertools.dropwhile("..".__eq__, names))
    is_valid = names[0] and "\0" not in target and len(os.fsencode(target)) <= MAX_PATH_BYTES
    return bool(is_valid) and len(names) - len(descent) <= depth and ".." not in descent


def normalize_script(path: str, node: Node) -> bool:
    """If the node is a script, undo what a Windows editor did to it. Returns whether it is one."""
    if not node.is_file or node.size > _CHUNK:
        return False
    data = node.read().removeprefix(codecs.BOM_UTF8)
    if b"\0" in data or not (data.startswith(b"#!") or path.endswith(".sh")):
        return False
    node.content = data.replace(b"\r\n", b"\n")
    node.size = len(node.content)
    return True
