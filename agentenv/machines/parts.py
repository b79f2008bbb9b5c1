"""A state's files as chunks that are known by their hashes, so that a save stores only new ones.

A file is the sum of its parts. A part never changes, so it is hashed only once.
"""

import abc
import functools
import hashlib
import os
import struct
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from agentenv._host.spool import Spooled, spool
from agentenv._host.storage import data_ranges, memory_file, nameless_file

FRAME_LENGTH = struct.Struct("<I")
APPENDED = -1

_PAGE, _PAGES = 4096, 256
_WINDOW, _MASK_BYTES = _PAGE * _PAGES, _PAGES // 8


class Chunk(NamedTuple):
    """Its data is `APPENDED` to the file, or else is a bit for each of the 256 pages from `offset`,
    and then the pages whose bits are set."""

    digest: str
    size: int
    offset: int = APPENDED


def digest_of(*pieces: bytes) -> str:
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece)
    return digest.hexdigest()[:32]


def write_chunk(file: BinaryIO, offset: int, data: bytes) -> None:
    """To an unbuffered file."""
    if offset == APPENDED:
        _write_at(file, memoryview(data), os.fstat(file.fileno()).st_size)
        return
    pages = memoryview(data)[_MASK_BYTES:]
    mask = np.unpackbits(np.frombuffer(data, np.uint8, _MASK_BYTES))
    for first, end in np.flatnonzero(np.diff(mask, prepend=0, append=0)).reshape(-1, 2).tolist():
        _write_at(file, pages[: (size := (end - first) * _PAGE)], offset + first * _PAGE)
        pages = pages[size:]


def _write_at(file: BinaryIO, data: memoryview, offset: int) -> None:
    while data:
        written = os.pwrite(file.fileno(), data, offset)
        data, offset = data[written:], offset + written


class Part(abc.ABC):
    """Any thread may use it. Its calls block."""

    @property
    @abc.abstractmethod
    def size(self) -> int: ...

    @abc.abstractmethod
    def chunks(self) -> Sequence[Chunk]: ...

    @abc.abstractmethod
    def read(self, chunk: Chunk) -> bytes: ...


class _PagedPart(Part):
    """It hashes its file when its chunks are first wanted."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._lock = file, threading.Lock()
        self._chunks: dict[Chunk, int] | None = None  # each with its place in the file
        self._listed: list[Chunk] = []

    @abc.abstractmethod
    def _cut(self) -> Iterator[tuple[int, int, bytes]]:
        """Each chunk's offset, its place in the file, and its data."""

    def _read(self, place: int, size: int) -> bytes:
        return os.pread(self._file.fileno(), size, place)

    @property
    def size(self) -> int:
        return os.fstat(self._file.fileno()).st_size

    def chunks(self) -> Sequence[Chunk]:
        with self._lock:
            if self._chunks is None:
                cut = [(Chunk(digest_of(d), len(d), offset), at) for offset, at, d in self._cut()]
                self._listed, self._chunks = [chunk for chunk, _ in cut], dict(cut)
            return self._listed

    def read(self, chunk: Chunk) -> bytes:
        assert self._chunks
        return self._read(self._chunks[chunk], chunk.size)


class FramedPart(Part):
    """Payloads, each after its length. Machines have many in common, so they are spooled."""

    def __init__(self) -> None:
        self._listed: list[Chunk] = []
        self._frames: dict[Chunk, Spooled] = {}

    def append(self, payload: bytes) -> None:
        """Only until it is used."""
        digest = digest_of(header := FRAME_LENGTH.pack(len(payload)), payload)
        self._listed.append(chunk := Chunk(digest, len(header) + len(payload)))
        self._frames[chunk] = spool(digest, header, payload)

    @property
    def size(self) -> int:
        return sum(chunk.size for chunk in self._listed)

    def chunks(self) -> Sequence[Chunk]:
        return self._listed

    def read(self, chunk: Chunk) -> bytes:
        return self._frames[chunk].read()


class SparsePart(_PagedPart):
    """The pages of any file that are not zero."""

    def _cut(self) -> Iterator[tuple[int, int, bytes]]:
        for offset in _windows_of(self._file):
            if len(data := self._read(offset, _WINDOW)) > _MASK_BYTES:
                yield offset, offset, data

    def _read(self, place: int, size: int) -> bytes:
        pages = _pages_at(self._file, place)
        return _masked(pages, np.asarray(pages.any(axis=1)))


class DiffPart(_PagedPart):
    """The pages of a memory file that are no holes, even those that are zero. It copies them."""

    def __init__(self, diff: BinaryIO) -> None:
        super().__init__(file := nameless_file("diff"))
        weakref.finalize(self, file.close)
        self._places: list[tuple[int, int, int]] = []
        self._size, self.data_bytes = os.fstat(diff.fileno()).st_size, 0
        for offset, mask in _windows_of(diff).items():
            write_chunk(file, APPENDED, data := _masked(_pages_at(diff, offset), mask))
            self._places.append((offset, self.data_bytes, len(data)))
            self.data_bytes += len(data)

    @property
    def size(self) -> int:
        return self._size

    def _cut(self) -> Iterator[tuple[int, int, bytes]]:
        return ((offset, place, self._read(place, size)) for offset, place, size in self._places)

    def write_to(self, memory: BinaryIO) -> None:
        for offset, _, data in self._cut():
            write_chunk(memory, offset, data)


def stacked(diffs: Sequence[DiffPart], newest: DiffPart) -> list[DiffPart]:
    """Each is merged with those above it until it is twice their size. So they stay few, and a
    page is seldom saved again."""
    below = list(diffs)
    while below and below[-1].data_bytes < 2 * newest.data_bytes:
        with memory_file("diff") as merged:
            merged.truncate(newest.size)
            below.pop().write_to(merged)
            newest.write_to(merged)
            newest = DiffPart(merged)
    return [*below, newest]


@functools.cache
def keeps_exact_holes() -> bool:
    """A memory file with huge pages has data where nothing was written."""
    with memory_file("holes") as file:
        file.truncate(8 << 20)
        os.pwrite(file.fileno(), bytes(_PAGE), _PAGE)
        return list(data_ranges(file)) == [(_PAGE, 2 * _PAGE)]


def _windows_of(file: BinaryIO) -> dict[int, NDArray[np.bool_]]:
    """By the offset of each that is not all holes: which of its pages have data."""
    has_data = np.zeros((-(-os.fstat(file.fileno()).st_size // _WINDOW), _PAGES), np.bool_)
    for start, end in data_ranges(file):
        has_data.reshape(-1)[start // _PAGE : -(-end // _PAGE)] = True
    return {at * _WINDOW: has_data[at] for at in np.flatnonzero(has_data.any(axis=1)).tolist()}


def _pages_at(file: BinaryIO, offset: int) -> NDArray[np.uint64]:
    window = os.pread(file.fileno(), _WINDOW, offset).ljust(_WINDOW, b"\0")
    return np.frombuffer(window, np.uint64).reshape(_PAGES, -1)


def _masked(pages: NDArray[np.uint64], mask: NDArray[np.bool_]) -> bytes:
    return np.packbits(mask).tobytes() + pages[mask].tobytes()
