"""Lists a guest's files with checksums, and copies chosen ones to another guest.

File data only passes through the host, a chunk at a time. No program of either guest runs.
"""

import dataclasses
import hashlib
import os
import posixpath
import stat
from collections.abc import Callable, Iterator, Mapping, Sequence

from agentenv._core import lib
from agentenv._host.filetree import MAX_ENTRIES, Node
from agentenv.errors import GuestFileError, MachineError
from agentenv.machines.guest import records
from agentenv.machines.guest.client import GuestClient

MAX_DEPTH = 200  # Callers recurse.

_MAX_SENT_BYTES = 1 << 40  # bounds a guest that never ends
_PATH_BYTES = 256  # on average, for each file that a listing may hold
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
    children: dict[str, "Entry"] | None = None  # None unless it is a folder
    replacement: bytes | None = None  # is copied in place of the guest's data

    @property
    def is_folder(self) -> bool:
        return self.children is not None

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


def _received(guest: GuestClient, path: str) -> Iterator[tuple[list[int], str, int, bytes]]:
    for payload in guest.pack(_MAX_SENT_BYTES, path):
        for fields, name, number, data in records.decode(payload):
            yield fields, name, number, payload[data]


def list_tree(
    guest: GuestClient,
    top: str,
    known: Entry | None = None,
    max_new: int = MAX_ENTRIES,
    is_skipped: Callable[[str], bool] = lambda _: False,
) -> Entry | None:
    """What is at `top`. It may hold `max_new` entries that `known` lacks.

    A new folder that `is_skipped` is listed as empty, and what is in it counts for nothing.
    """
    above, top_name = posixpath.split(top)
    found: dict[str, Entry] = {}
    folders: dict[str, tuple[dict[str, Entry], Mapping[str, Entry]]]  # those being listed
    folders = {above: (found, {top_name: known} if known else {})}
    strays: dict[str, list[tuple[dict[str, Entry], str]]] = {}  # links to skipped files
    count = path_bytes = 0
    entry, checksum, end = Entry(0), hashlib.sha256(), 0

    for (kind, mode, uid, gid), path, number, data in _received(guest, top):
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
                raise ListingError(f"{top} has folders nested more than {MAX_DEPTH} deep")
            if not old:
                count, path_bytes = count + 1, path_bytes + len(path)
            if count > max_new or path_bytes > max_new * _PATH_BYTES:
                raise ListingError(f"{top} has too many new files")
            siblings[name] = entry = Entry(mode, uid, gid)
            if kind == lib.WIRE_RECORD_HARDLINK:
                first = os.fsdecode(data)
                linked = found.get(top_name, entry).find(first.removeprefix(top))
                if linked and not linked.is_folder:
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
                checksum, end = hashlib.sha256(), 0

    for first, names in strays.items():
        if (linked := list_tree(guest, first, is_skipped=bool)) and not linked.is_folder:
            for siblings, name in names:
                siblings[name] = linked
    return found.get(top_name)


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
) -> None:
    """Parents must come first. Raises `GuestFileError` if the target refuses a change."""
    for payload in records.payloads_of(_changes(source, removals, entries)):
        if (reply := target.channel.request(lib.WIRE_UNPACK, payload, timeout=300)).failed:
            raise GuestFileError(reply.status, reply.text)


def _changes(
    source: GuestClient, removals: Sequence[str], entries: Sequence[tuple[str, Entry]]
) -> Iterator[bytes]:
    def record(kind: int, path: str, entry: Entry, number: int = 0, data: bytes = b"") -> bytes:
        return records.record(kind, path, Node(entry.mode, entry.uid, entry.gid), number, data)

    for path in removals:
        yield record(lib.WIRE_RECORD_REMOVE, path, Entry(0))
    first_names: dict[Entry, str] = {}
    for path, entry in entries:
        if (first := first_names.setdefault(entry, path)) != path:
            yield record(lib.WIRE_RECORD_HARDLINK, path, entry, data=os.fsencode(first))
            continue
        yield record(lib.WIRE_RECORD_CREATE, path, entry, entry.size, os.fsencode(entry.target))
        if entry.replacement is not None:
            yield record(lib.WIRE_RECORD_DATA, path, entry, 0, entry.replacement)
        elif entry.size and entry.is_file:
            for (kind, *_), _, offset, data in _received(source, path):
                if kind == lib.WIRE_RECORD_DATA and 0 <= offset < entry.size:
                    yield record(kind, path, entry, offset, data[: entry.size - offset])
    # Last, because each new entry changes its folder's time.
    for entry, path in first_names.items():
        yield record(lib.WIRE_RECORD_FINISH, path, entry, entry.mtime_ns)
