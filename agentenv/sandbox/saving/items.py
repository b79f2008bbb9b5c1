"""One thing in a save, such as an episode: as it leaves a machine, and as it becomes one again."""

import dataclasses
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, BinaryIO, NamedTuple

import zstandard

from agentenv._host.config import QUOTA_CHECKS
from agentenv._host.storage import copy_sparse, nameless_file, path_of
from agentenv.images.image import Image, Settings
from agentenv.machines.base import MachineSpec, State
from agentenv.machines.parts import APPENDED, Chunk, Part, write_chunk

_LEVEL = 1  # zstd's

Facts = dict[str, Any]  # as JSON can hold them

ReadChunks = Callable[[Sequence[Chunk]], list[bytes]]
"""Gives each compressed. Any thread may call it."""


class File(NamedTuple):
    size: int
    chunks: tuple[Chunk, ...]


class Item(NamedTuple):
    """It describes its files and its images' layers, whose data travels apart."""

    facts: Facts
    files: Mapping[str, File] = {}
    layers: tuple[str, ...] = ()

    @property
    def chunks(self) -> list[Chunk]:
        return [chunk for file in self.files.values() for chunk in file.chunks]


def compress(data: bytes) -> bytes:
    return zstandard.compress(data, _LEVEL)


def decompress(chunk: Chunk, data: bytes) -> bytes:
    """It never gives more than the chunk's size."""
    return zstandard.ZstdDecompressor().stream_reader(data).read(chunk.size)


class Outgoing:
    """The data of the items that it has made."""

    def __init__(self) -> None:
        self._parts: dict[Chunk, Part] = {}
        self._owners: list[object] = []

    def item(
        self,
        facts: Facts,
        parts: Mapping[str, Sequence[Part]],
        layers: tuple[str, ...],
        owner: object,
    ) -> Item:
        """`owner` keeps the parts' files open. This blocks."""
        self._owners.append(owner)
        files = {}
        for name, its_parts in parts.items():
            chunks = tuple(chunk for part in its_parts for chunk in part.chunks())
            for part in its_parts:
                self._parts.update(dict.fromkeys(part.chunks(), part))
            appended = sum(chunk.size for chunk in chunks if chunk.offset == APPENDED)
            files[name] = File(appended or its_parts[-1].size, chunks)
        return Item(facts, files, layers)

    def read(self, chunks: Sequence[Chunk]) -> list[bytes]:
        return [compress(self._parts[chunk].read(chunk)) for chunk in chunks]

    def close(self) -> None:
        self._parts.clear()
        self._owners.clear()


class Incoming:
    """Chunks that have been checked, on this host's disk. Any thread may use it."""

    def __init__(self) -> None:
        self._spool, self._lock = nameless_file("chunks"), threading.Lock()
        self._places: dict[str, tuple[int, int]] = {}
        self._size = 0
        self._files: dict[File, tuple[threading.Lock, list[BinaryIO]]] = {}
        self._opened = ExitStack()
        self._opened.enter_context(self._spool)
        weakref.finalize(self, self._opened.close)

    def add(self, chunk: Chunk, compressed: bytes) -> None:
        with self._lock:
            write_chunk(self._spool, APPENDED, compressed)
            self._places[chunk.digest] = len(compressed), self._size
            self._size += len(compressed)

    def read(self, chunks: Sequence[Chunk]) -> list[bytes]:
        return [os.pread(self._spool.fileno(), *self._places[each.digest]) for each in chunks]

    def open(self, file: File) -> BinaryIO:
        """For reading. Equal files are put together once, and so share the page cache."""
        with self._lock:
            lock, made = self._files.setdefault(file, (threading.Lock(), []))
        with lock:
            if not made:
                whole = self._opened.enter_context(nameless_file("saved"))
                if (base := _lowest_part_of(file)).chunks:
                    with self.open(base) as shared:
                        copy_sparse(shared, whole)
                for chunk in file.chunks[len(base.chunks) :]:
                    write_chunk(whole, chunk.offset, decompress(chunk, *self.read([chunk])))
                whole.truncate(file.size)
                made.append(whole)
        return path_of(made[0]).open("rb")

    def state(self, files: Mapping[str, File], facts: Facts) -> State:
        with ExitStack() as undo:
            opened = {name: undo.enter_context(self.open(file)) for name, file in files.items()}
            undo.pop_all()
        return State(opened, facts)


def _lowest_part_of(file: File) -> File:
    """If others lie over it. VMs have that of their template in common."""
    pairs = enumerate(itertools.pairwise(chunk.offset for chunk in file.chunks), 1)
    count = next((at for at, (one, other) in pairs if APPENDED < other <= one), 0)
    return File(file.size, file.chunks[:count])


def describe_machine(spec: MachineSpec) -> Facts:
    """All but what is the host's choice."""
    names = "backend", "frame_shape", "mounts", "sidecars", *QUOTA_CHECKS
    images = [(i.digest, i.layers, dataclasses.asdict(i.settings)) for i in spec.images]
    return {**{name: getattr(spec, name) for name in names}, "images": images}


def read_machine(facts: Facts, like: MachineSpec | None = None) -> MachineSpec:
    """With the host's choices of the machine that it is `like`."""
    images = [Image(d, tuple(ls), Settings.from_json(s)) for d, ls, s in facts["images"]]
    fields: dict[str, Any] = {
        **{name: facts[name] for name in ("backend", *QUOTA_CHECKS)},
        **{name: tuple(map(tuple, facts[name])) for name in ("mounts", "sidecars")},
        "frame_shape": facts["frame_shape"] and tuple(facts["frame_shape"]),
        "image": images[0],
        "other_images": tuple(images[1:]),
    }
    if like and not images[0].layers:  # A user's own disk is among the state's files.
        fields["image"] = like.image
    return dataclasses.replace(like, **fields) if like else MachineSpec(**fields)
