"""Moves a snapshot between the server and a node, in parts. All of it blocks."""

import dataclasses
import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from agentenv._host.storage import data_ranges, nameless_file, path_of
from agentenv.errors import host_errors
from agentenv.images.cache import layer, store
from agentenv.images.cache.folders import Lease, layer_folder, leasing
from agentenv.images.formats.archives import file_chunks
from agentenv.machines.base import MachineSpec, State
from agentenv.sandbox.snapshot import Snapshot, contents_of

_PART_BYTES = 4 << 20

Part = list[tuple[str, int, bytes]]  # each a file's name or a layer's digest, an offset, and data


class Outline(NamedTuple):
    """A snapshot without the content of its files."""

    spec: MachineSpec
    facts: Mapping[str, Any]
    sizes: dict[str, int]


def outline_of(snapshot: Snapshot) -> Outline:
    spec, state = contents_of(snapshot)
    bare = spec.with_images([dataclasses.replace(each, make_again=None) for each in spec.images])
    sizes = {name: os.fstat(file.fileno()).st_size for name, file in state.files.items()}
    return Outline(bare, state.facts, sizes)


def parts_of(snapshot: Snapshot, layers: Sequence[str] = ()) -> Iterator[Part]:
    """Of its files, and of those of its layers."""

    def pieces() -> Iterator[tuple[str, int, bytes]]:
        for name, file in contents_of(snapshot)[1].files.items():
            for start, end in data_ranges(file):  # A VM's memory and disk are mostly holes.
                for at in range(start, end, _PART_BYTES):
                    yield name, at, os.pread(file.fileno(), min(end - at, _PART_BYTES), at)
        for digest in layers:
            offset = 0
            for chunk in layer.whole_file(layer_folder(digest)):
                yield digest, offset, chunk
                offset += len(chunk)

    part, size = [], 0
    with host_errors("read a snapshot"):
        for piece in pieces():
            part.append(piece)
            if (size := size + len(piece[2])) >= _PART_BYTES:
                yield part
                part, size = [], 0
    if part:
        yield part


class IncomingSnapshot:
    """Its files have no names, so a process that is killed leaves none."""

    def __init__(self, outline: Outline) -> None:
        self._outline, self._lease = outline, Lease()
        with host_errors("take in a snapshot"):
            # A node merges layers if its machines cannot take as many as the image has.
            layers = dict.fromkeys(outline.spec.layers)
            self.lacking = [each for each in layers if not self._lease.hold(layer_folder(each))]
            self._layers = State({each: nameless_file("layer") for each in self.lacking}, {})
            self._state = State(
                {name: nameless_file(name) for name in outline.sizes}, outline.facts
            )
            for name, size in outline.sizes.items():
                self._state.files[name].truncate(size)

    def write(self, part: Part) -> None:
        files = {**self._state.files, **self._layers.files}
        with host_errors("take in a snapshot"):
            for name, offset, data in part:
                while data:
                    written = os.pwrite(files[name].fileno(), data, offset)
                    offset, data = offset + written, data[written:]

    @functools.cached_property
    def snapshot(self) -> Snapshot:
        """Once all parts are written."""
        with host_errors("take in a snapshot"), leasing(self._lease):
            for digest, file in self._layers.files.items():
                store.receive_layer(digest, file_chunks(path_of(file)))
            return Snapshot(self._outline.spec, self._state)
