"""Unpacks an image into the directory that machines use as their lower layer."""

import os
import stat
import struct
import tarfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from agentenv._core import lib
from agentenv._storage import build_once, fingerprint
from agentenv.backends.namespace.helper import Helper
from agentenv.backends.namespace.ids import IdMap
from agentenv.images.image import Image

_RECORD = struct.Struct("=6Iq")  # struct wire_record
_KINDS = {
    tarfile.DIRTYPE: stat.S_IFDIR,
    tarfile.SYMTYPE: stat.S_IFLNK,
    tarfile.FIFOTYPE: stat.S_IFIFO,
}


def unpacked(image: Image, ids: IdMap) -> Path:
    """The files' owners on the host depend on the mapping, so each mapping has its own tree."""
    target = image.derived(f"tree-{fingerprint(ids.users, ids.groups)}")
    return build_once(target, lambda draft: _unpack(image.source, draft, ids))


def _unpack(source: Path, target: Path, ids: IdMap) -> None:
    target.mkdir()
    target.chmod(0o755)
    with closing(Helper(["unpack"], target, ids)) as helper, tarfile.open(source) as archive:
        chunk = bytearray()
        for record in _records(archive):
            if len(chunk) + len(record) > lib.WIRE_MAX_PAYLOAD:
                helper.channel.require(lib.WIRE_UNPACK, bytes(chunk))
                chunk.clear()
            chunk += record
        helper.channel.require(lib.WIRE_UNPACK, bytes(chunk))
    os.sync()


def _record(kind: int, entry: tarfile.TarInfo, number: int = 0, data: bytes = b"") -> bytes:
    path = os.fsencode("/" + entry.name)
    mode = _KINDS.get(entry.type, stat.S_IFREG) | entry.mode
    return (
        _RECORD.pack(kind, mode, entry.uid, entry.gid, len(path), len(data), number) + path + data
    )


def _records(archive: tarfile.TarFile) -> Iterator[bytes]:
    finishes = []
    for entry in archive:
        if entry.ischr() or entry.isblk():
            continue
        kind = lib.WIRE_RECORD_HARDLINK if entry.islnk() else lib.WIRE_RECORD_CREATE
        yield _record(kind, entry, entry.size, os.fsencode(entry.linkname))
        if entry.isreg() and (file := archive.extractfile(entry)):
            for offset in range(0, entry.size, lib.WIRE_CHUNK):
                yield _record(lib.WIRE_RECORD_DATA, entry, offset, file.read(lib.WIRE_CHUNK))
        if not entry.islnk():
            finishes.append(_record(lib.WIRE_RECORD_FINISH, entry, int(entry.mtime) * 10**9))
    # Last, because each new entry changes its directory's time.
    yield from finishes
