"""Trees as the guest agent's `wire_record`s, and back."""

import os
import stat
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path

from agentenv._core import lib
from agentenv._host.filetree import Extent, FileTree, Node
from agentenv.errors import MachineError

_RECORD = struct.Struct("=6Iq")
_NOBODY = 65534  # stands in for ids that a guest does not have
_MAX_TIME = (1 << 63) // 10**9 - 1
_KEPT_KINDS = (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK, stat.S_IFIFO)


def record(kind: int, path: str, node: Node, number: int = 0, data: bytes = b"") -> bytes:
    name = os.fsencode(path)
    uid, gid = (id_ if 0 <= id_ < 65536 else _NOBODY for id_ in (node.uid, node.gid))
    return _RECORD.pack(kind, node.mode, uid, gid, len(name), len(data), number) + name + data


def _records(entries: Iterable[tuple[str, Node]], *, merge: bool) -> Iterator[bytes]:
    first_names: dict[Node, str] = {}
    create = lib.WIRE_RECORD_PLACE if merge else lib.WIRE_RECORD_CREATE
    for path, node in entries:
        if (first := first_names.setdefault(node, path)) != path:
            yield record(lib.WIRE_RECORD_HARDLINK, path, node, data=os.fsencode(first))
            continue
        yield record(create, path, node, node.size, os.fsencode(node.target))
        offset = 0
        for chunk in node.chunks():
            yield record(lib.WIRE_RECORD_DATA, path, node, offset, chunk)
            offset += len(chunk)
    # Last, because each new entry changes its directory's time.
    for node, path in first_names.items():
        if not (merge and node.is_directory):
            mtime = min(max(node.mtime, 0), _MAX_TIME) * 10**9
            yield record(lib.WIRE_RECORD_FINISH, path, node, mtime)


def encode(entries: Iterable[tuple[str, Node]], *, merge: bool = False) -> Iterator[bytes]:
    """Payloads that create these entries. `merge` makes parents, and keeps directories as is."""
    return payloads_of(_records(entries, merge=merge))


def payloads_of(records: Iterable[bytes]) -> Iterator[bytes]:
    payload = bytearray()
    for each in records:
        if len(payload) + len(each) > lib.WIRE_MAX_PAYLOAD:
            yield bytes(payload)
            payload.clear()
        payload += each
    if payload:
        yield bytes(payload)


def apply(tree: FileTree, payloads: Iterable[bytes], spool: Path) -> None:
    """Replay a guest's records. Their data goes to `spool`, which must outlive the tree."""
    with spool.open("ab") as file:
        for payload in payloads:
            replay(tree, payload, spool, file.tell())
            file.write(payload)


def decode(payload: bytes) -> Iterator[tuple[list[int], str, int, slice]]:
    """Each record's kind, mode and owners; its path; its number; and where its data lies."""
    at = 0
    while at < len(payload):
        header = payload[at : at + _RECORD.size].ljust(_RECORD.size, b"\0")
        *fields, path_length, length, number = _RECORD.unpack(header)
        start = at + _RECORD.size + path_length
        if (at := start + length) > len(payload):
            raise MachineError("the guest sent a record that is cut short")
        yield fields, os.fsdecode(payload[start - path_length : start]), number, slice(start, at)


def replay(tree: FileTree, payload: bytes, file: Path, offset: int) -> None:
    """One payload, which lies at that offset of the file."""
    for fields, path, number, data in decode(payload):
        if fields[0] == lib.WIRE_RECORD_DATA:
            _add_data(tree, path, Extent(number, data.stop - data.start, file, offset + data.start))
        else:
            _change(tree, path, fields, number, os.fsdecode(payload[data]))


def _add_data(tree: FileTree, path: str, extent: Extent) -> None:
    node = tree.get(path, follow=False)
    if not node or not isinstance(node.content, list):
        raise MachineError(f"the guest sent data for {path!r:.80}, which is no file")
    end = node.content[-1].start + node.content[-1].length if node.content else 0
    # A file that is still being written can outgrow the size that was announced.
    if end <= extent.start < node.size:
        node.content.append(extent._replace(length=min(extent.length, node.size - extent.start)))


def _change(tree: FileTree, path: str, fields: list[int], number: int, target: str) -> None:
    kind, mode, uid, gid = fields
    if kind == lib.WIRE_RECORD_REMOVE or (
        kind == lib.WIRE_RECORD_CREATE and stat.S_IFMT(mode) not in _KEPT_KINDS
    ):
        tree.remove(path)
    elif kind == lib.WIRE_RECORD_CREATE and stat.S_ISREG(mode):
        tree.put(path, Node(mode, uid, gid, size=max(number, 0), content=[]))
    elif kind == lib.WIRE_RECORD_CREATE:
        tree.put(path, Node(mode, uid, gid, target=(target if stat.S_ISLNK(mode) else "")))
    elif kind == lib.WIRE_RECORD_HARDLINK:
        if (node := tree.get(target, follow=False)) and not node.is_directory:
            tree.put(path, node)
    elif kind == lib.WIRE_RECORD_FINISH and (node := tree.get(path, follow=False)):
        node.mtime = number // 10**9
