"""Reads tar archives and folders into a tree, and writes a tree as a tar archive."""

import bz2
import gzip
import hashlib
import lzma
import os
import posixpath
import stat
import tarfile
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import zstandard

from agentenv._filetree import MAX_DEPTH, Extent, FileTree, Node
from agentenv.errors import ImageError
from agentenv.images.progress import byte_bar

MAX_BYTES = 64 << 30

_WHITEOUT, _OPAQUE = ".wh.", ".wh..wh..opq"
_KINDS = {
    tarfile.DIRTYPE: stat.S_IFDIR,
    tarfile.SYMTYPE: stat.S_IFLNK,
    tarfile.FIFOTYPE: stat.S_IFIFO,
    tarfile.REGTYPE: stat.S_IFREG,
}
_TYPES = {kind: tar_type for tar_type, kind in _KINDS.items()}
_DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\x28\xb5\x2f\xfd": lambda file: zstandard.ZstdDecompressor().stream_reader(
        file, read_across_frames=True
    ),
    b"\xfd7zXZ\0": lzma.open,
    b"BZh": bz2.open,
}
_DAMAGE = (
    EOFError,
    gzip.BadGzipFile,
    lzma.LZMAError,
    tarfile.TarError,
    zlib.error,
    zstandard.ZstdError,
)


@contextmanager
def reading(what: object) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        raise ImageError(f"{what} is damaged, or no tar archive: {error}") from error


def spill(
    chunks: Iterator[bytes], staging: Path, label: str, total: int | None = None
) -> tuple[Path, str]:
    """Write a new file in the staging directory. Returns its path and its SHA-256."""
    digest = hashlib.sha256()
    with (
        tempfile.NamedTemporaryFile(dir=staging, delete=False) as file,
        byte_bar(label, total) as bar,
    ):
        for chunk in chunks:
            digest.update(chunk)
            bar.update(file.write(chunk))
            if file.tell() > MAX_BYTES:
                raise ImageError(f"{label}: there is more than {MAX_BYTES >> 30} GiB")
    return Path(file.name), digest.hexdigest()


def decompressed(path: Path) -> Iterator[bytes]:
    """A file's bytes, whichever way it is compressed. Its name and media type may be wrong."""
    with path.open("rb") as file:
        start = file.peek(8)
        opener = next((o for magic, o in _DECOMPRESSORS.items() if start.startswith(magic)), None)
        stream = opener(file) if opener else file
        while chunk := stream.read(1 << 20):
            yield chunk


def plain_tar(path: Path, staging: Path) -> Path:
    with path.open("rb") as file:
        if not file.read(8).startswith(tuple(_DECOMPRESSORS)):
            return path
    return spill(decompressed(path), staging, f"Unpacking {path.name}")[0]


def add_tar(tree: FileTree, path: Path, *, is_layer: bool = False) -> None:
    """Add an uncompressed archive, which must outlive the tree. Device nodes are left out."""
    with tarfile.open(path, "r:") as archive:
        entries = [(posixpath.normpath(f"/{e.name.lstrip('/')}"), e) for e in archive]
        archive.fileobj.seek(archive.offset)
        if any(archive.fileobj.read(tarfile.BLOCKSIZE)):  # tarfile takes a bad header for the end.
            raise tarfile.ReadError(f"bad header at byte {archive.offset}")
    if sum(entry.size for _, entry in entries) > MAX_BYTES:
        raise ImageError(f"The archive holds more than {MAX_BYTES >> 30} GiB")
    if is_layer:  # Whiteouts hide only what lower layers hold, so they go first.
        entries = [item for item in entries if not _apply_whiteout(tree, item[0])]

    for name, entry in entries:
        if entry.islnk():
            if not (node := tree.get(entry.linkname, follow=False)) or node.is_directory:
                raise ImageError(f"{name!r} is a hard link to {entry.linkname!r}, which is no file")
            tree.put(name, node)
        elif entry.isreg() or entry.type in _KINDS:
            tree.put(name, _node_of(entry, path))


def _apply_whiteout(tree: FileTree, path: str) -> bool:
    parent, name = posixpath.split(path)
    if name.startswith(_WHITEOUT) and (directory := tree.get(parent)):
        if name == _OPAQUE:
            directory.children.clear()
        directory.children.pop(name.removeprefix(_WHITEOUT), None)
    return name.startswith(_WHITEOUT)


def _node_of(entry: tarfile.TarInfo, archive: Path) -> Node:
    mode = _KINDS.get(entry.type, stat.S_IFREG) | entry.mode & 0o7777
    node = Node(mode, entry.uid, entry.gid, int(entry.mtime), target=entry.linkname)
    if entry.isreg():
        node.size, node.content, offset = entry.size, [], entry.offset_data
        sparse: Any = entry.sparse
        for start, length in sparse or [(0, entry.size)]:
            node.content += [Extent(start, length, archive, offset)] if length else []
            offset += length
    return node


def read_tar(path: Path) -> FileTree:
    add_tar(tree := FileTree(), path)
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
