"""Lists a guest's files with checksums, and copies chosen ones to another guest.

File data only passes through the host, a chunk at a time. No program of either guest runs.
"""

import dataclasses
import hashlib
import os
import posixpath
import stat
from collections.abc import Callable, Collection, Iterator, Mapping, MutableMapping, Sequence

from agentenv._core import lib
from agentenv._host.filetree import MAX_ENTRIES, Node
from agentenv._host.frozen import Frozen
from agentenv.errors import GuestFileError, MachineError
from agentenv.machines.guest import records
from agentenv.machines.guest.client import GuestClient

MAX_DEPTH = 200  # Callers recurse.

_MAX_SENT_BYTES = 1 << 40  # bounds a guest that never ends
_PATH_BYTES = 256  # on average, for each file that a listing may hold
_REQUEST_BYTES = 1 << 18  # of paths
_COMPILED = (b"\x7fELF", b"!<arch>\n", b"!<thin>\n", b"\xca\xfe\xba\xbe", b"BC\xc0\xde", b"gpch")
_CLOCK_PROBE = "/dev/shm/.agentenv-now"


class ListingError(MachineError):
    """The files are too many, or too deep."""


@dataclasses.dataclass(eq=False, slots=True)
class Entry:
    """An inode, without its data. Hard links are one entry under several names."""

    mode: int
    uid: int = 0
    gid: int = 0
    size: int = 0
    mtime_ns: int = 0
    checksum: bytes = b""
    is_compiled: bool = False
    target: str = ""
    children: MutableMapping[str, "Entry"] | None = None  # None unless it is a folder
    differing: Collection[str] | None = None  # If it is given, the other children are unchanged.
    replacement: bytes | None = None  # is copied in place of the guest's data

    @property
    def is_folder(self) -> bool:
        return self.children is not None

    @property
    def entries(self) -> MutableMapping[str, "Entry"]:
        """Of a folder."""
        assert self.children is not None
        return self.children

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.mode)

    def find(self, relative_path: str) -> "Entry | None":
        entry: Entry | None = self
        for name in filter(None, relative_path.split("/")):
            entry = children_of(entry).get(name)
        return entry

    def walk(self, path: str) -> Iterator[tuple[str, "Entry"]]:
        """This entry, if it is called `path`, and all below it."""
        yield path, self
        for name, child in children_of(self).items():
            yield from child.walk(f"{path}/{name}")


def children_of(entry: Entry | None) -> Mapping[str, Entry]:
    return (entry and entry.children) or {}


def _in_requests(paths: Collection[str]) -> Iterator[list[str]]:
    batch, size = list[str](), 0
    for path in paths:
        batch.append(path)
        if (size := size + len(path) + 1) > _REQUEST_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _received(
    guest: GuestClient, paths: Collection[str]
) -> Iterator[tuple[list[int], str, int, bytes]]:
    for batch in _in_requests(paths):
        for payload in guest.pack(_MAX_SENT_BYTES, *batch):
            for fields, name, number, data in records.decode(payload):
                yield fields, name, number, payload[data]


def list_tree(guest: GuestClient, top: str) -> Entry | None:
    return list_trees(guest, [top]).get(top)


def list_trees(
    guest: GuestClient,
    tops: Collection[str],
    known: Mapping[str, Entry | None] = Frozen(),
    max_new: int = MAX_ENTRIES,
    is_skipped: Callable[[str], bool] = lambda _: False,
) -> dict[str, Entry]:
    """What is at each of these paths. They may hold `max_new` entries that `known` lacks.

    A new folder that `is_skipped` is listed as empty, and what is in it counts for nothing.
    """
    parents: dict[str, tuple[dict[str, Entry], dict[str, Entry]]] = {}
    for top in tops:
        above, name = posixpath.split(top)
        parents.setdefault(above, ({}, {}))[1].update({name: it} if (it := known.get(top)) else {})
    folders: dict[str, tuple[MutableMapping[str, Entry], Mapping[str, Entry]]]  # being listed
    folders = {**parents}
    files: dict[str, Entry] = {}
    strays: dict[str, list[tuple[MutableMapping[str, Entry], str]]] = {}  # links to skipped files
    count = path_bytes = 0
    entry, checksum, end = Entry(0), hashlib.sha256(), 0

    for (kind, mode, uid, gid), path, number, data in _received(guest, tops):
        parent, _, name = path.rpartition("/")
        if not (folder := folders.get(parent or "/")):
            continue
        siblings, old = folder[0], folder[1].get(name)
        if kind == lib.WIRE_RECORD_DATA:
            entry.is_compiled |= not number and data.startswith(_COMPILED)
            checksum.update(b"" if number == end else b"hole %d %d" % (end, number))
            checksum.update(data)
            end = number + len(data)
        elif kind == lib.WIRE_RECORD_FINISH:
            folders.pop(path, None)
            if (finished := siblings.get(name)) is entry and entry.is_file:
                entry.checksum = checksum.digest()
            if finished:
                finished.mtime_ns = number
        elif kind in (lib.WIRE_RECORD_CREATE, lib.WIRE_RECORD_HARDLINK):
            if name in ("", ".", "..") or "\0" in name:
                raise MachineError(f"the guest listed the path {path!r:.80}")
            if path.count("/") > MAX_DEPTH:
                raise ListingError(f"{path:.80} has folders nested more than {MAX_DEPTH} deep")
            if not old:
                count, path_bytes = count + 1, path_bytes + len(path)
            if count > max_new or path_bytes > max_new * _PATH_BYTES:
                raise ListingError(f"{posixpath.commonpath(list(tops))} has too many new files")
            siblings[name] = entry = Entry(mode, uid, gid)
            if kind == lib.WIRE_RECORD_HARDLINK:
                if linked := files.get(first := os.fsdecode(data)):
                    siblings[name] = linked
                else:
                    path_bytes += len(first)
                    strays.setdefault(first, []).append((siblings, name))
            elif stat.S_ISDIR(mode):
                entry.children = {}
                if old or not is_skipped(path):
                    folders[path] = entry.children, children_of(old)
            else:
                entry.size, entry.target = max(number, 0), os.fsdecode(data)
                path_bytes += len(data)
                files[path], checksum, end = entry, hashlib.sha256(), 0

    for first, names in strays.items():
        linked = list_trees(guest, [first], is_skipped=bool).get(first)
        if linked and not linked.is_folder:
            for siblings, name in names:
                siblings[name] = linked
    found = ((top, parents[posixpath.dirname(top)][0].get(posixpath.basename(top))) for top in tops)
    return {top: entry for top, entry in found if entry}


def read_clock(guest: GuestClient) -> int:
    """The time in ns that the guest gives a file now. A VM's clock is not the host's."""
    guest.make_directories([_CLOCK_PROBE])
    probe = list_tree(guest, _CLOCK_PROBE)
    guest.remove(_CLOCK_PROBE)
    return probe.mtime_ns if probe else 0


def copy_entries(
    source: GuestClient,
    target: GuestClient,
    removals: Sequence[str],
    entries: Sequence[tuple[str, Entry]],
    below: str = "",
    moved: tuple[str, str] = ("", ""),
) -> None:
    """Parents must come first. Raises `GuestFileError` if the target refuses a change.

    `below` is a folder of the target's that stands for its root. If the entries were `moved`, their
    paths start with the first of those, where the source's start with the second.
    """
    for payload in records.payloads_of(_changes(source, removals, entries, below, moved)):
        if (reply := target.channel.request(lib.WIRE_UNPACK, payload, timeout=300)).failed:
            raise GuestFileError(reply.status, reply.text)


def _changes(
    source: GuestClient,
    removals: Sequence[str],
    entries: Sequence[tuple[str, Entry]],
    below: str,
    moved: tuple[str, str],
) -> Iterator[bytes]:
    def record(kind: int, path: str, entry: Entry, number: int = 0, data: bytes = b"") -> bytes:
        return records.record(
            kind, below + path, Node(entry.mode, entry.uid, entry.gid), number, data
        )

    for path in removals:
        yield record(lib.WIRE_RECORD_REMOVE, path, Entry(0))
    first_names: dict[Entry, str] = {}
    for path, entry in entries:
        if (first := first_names.setdefault(entry, path)) != path:
            yield record(lib.WIRE_RECORD_HARDLINK, path, entry, data=os.fsencode(below + first))
            continue
        yield record(lib.WIRE_RECORD_CREATE, path, entry, entry.size, os.fsencode(entry.target))
        if entry.replacement is not None:
            yield record(lib.WIRE_RECORD_DATA, path, entry, 0, entry.replacement)
        elif entry.size and entry.is_file:
            for (kind, *_), _, offset, data in _received(
                source, [moved[1] + path.removeprefix(moved[0])]
            ):
                if kind == lib.WIRE_RECORD_DATA and 0 <= offset < entry.size:
                    yield record(kind, path, entry, offset, data[: entry.size - offset])
    # Last, because each new entry changes its folder's time.
    for entry, path in first_names.items():
        yield record(lib.WIRE_RECORD_FINISH, path, entry, entry.mtime_ns)
