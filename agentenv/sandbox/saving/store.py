"""A save's form in a folder or an object store.

    save.json           each item's key, and where its facts and its index are
    packs/ID            chunks, each compressed by itself: of files, facts and indexes
    named/NAME/         the same two, for each save that has a name
    layers/DIGEST       images' layers, compressed, for all of those saves

An index lists an item's files, their chunks, and where each of those is. Everything is known by its
hash. A save adds packs with the chunks that are new, then replaces `save.json`, which is its one
atomic step, and then removes the packs that nothing needs.
"""

import collections
import hashlib
import json
import re
import secrets
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, KeysView, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, TypeVar

import zstandard

from agentenv._host import config
from agentenv._host.lru import LruCache
from agentenv._host.object_store import is_draft_of, open_store
from agentenv._host.storage import fingerprint
from agentenv._host.threads import map_in_threads
from agentenv.errors import ArgumentError, ImageError, SnapshotError, host_errors
from agentenv.images.cache import layer_objects
from agentenv.images.cache.folders import Lease, exclusive, leasing
from agentenv.machines.parts import Chunk, digest_of
from agentenv.sandbox.saving.items import (
    Facts,
    File,
    Incoming,
    Item,
    ReadChunks,
    compress,
    decompress,
)

FORMAT = 1
MANIFEST = "save.json"

_Value = TypeVar("_Value")
_Result = TypeVar("_Result")

_MAX_MANIFEST_BYTES = 64 << 20
_PACK_BYTES = 16 << 20  # before compression
_REQUESTS_AT_ONCE = 8
_LEAST_USED_SHARE = 0.5  # A pack that is used less has its chunks stored anew, and then goes.
_NAME = re.compile(r"\w[\w.=-]{0,199}", re.ASCII)
_HEX = re.compile(r"[0-9a-f]{16,64}")


class NoSaveError(SnapshotError, FileNotFoundError):
    """Nothing has been saved there."""


class _Place(NamedTuple):
    pack: str
    start: int
    length: int


class _Record(NamedTuple):
    """A chunk that is JSON."""

    chunk: Chunk
    place: _Place


class _Entry(NamedTuple):
    facts: _Record
    files: _Record  # its index


class _Index(NamedTuple):
    files: Mapping[str, File]
    layers: tuple[str, ...]
    places: Mapping[str, _Place]  # by the chunks' digests


# So that a save need not read what this process has written or loaded. Weighed by their chunks.
_indexes: LruCache[str, _Index] = LruCache(1 << 20, lambda index: len(index.places) + 4)
_indexes_lock = threading.Lock()
_damaged_packs: set[str] = set()


def in_parallel(function: Callable[[_Value], _Result], values: Iterable[_Value]) -> list[_Result]:
    listed = list(values)
    return map_in_threads(lambda at: function(listed[at]), len(listed), _REQUESTS_AT_ONCE)


def in_batches(chunks: Iterable[Chunk]) -> Iterator[list[Chunk]]:
    """Each of about a pack's size."""
    batch, size = [], 0
    for chunk in chunks:
        batch.append(chunk)
        if (size := size + chunk.size) >= _PACK_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


class Save:
    """The items of one `kind` that are saved at a URL under one name. Its calls block."""

    def __init__(self, kind: str, url: Any, name: Any = "") -> None:
        if config.text("name", name) and not _NAME.fullmatch(name):
            raise ArgumentError(
                f"name must be at most 200 ASCII letters, digits and '_.=-': {name!r:.80}"
            )
        self._kind, self._objects = kind, open_store("url", url)
        self._prefix = name and f"named/{name}/"
        self.url = f"{self._objects.url.rstrip('/')}/{self._prefix}".rstrip("/")
        self._manifest, self._entries = b"", dict[str, _Entry]()

    def _damage(self, what: str) -> SnapshotError:
        return SnapshotError(f"The save at {self.url} is damaged: {what}")

    def _read_manifest(self) -> bytes:
        with suppress(FileNotFoundError):
            return self._objects.read(self._prefix + MANIFEST, 0, _MAX_MANIFEST_BYTES) or b" "
        return b""

    @property
    def keys(self) -> KeysView[str]:
        """Of its items, once it is open."""
        return self._entries.keys()

    def open(self) -> None:
        with host_errors(f"read the save at {self.url}"):
            self._manifest = self._read_manifest()
        if not self._manifest:
            raise NoSaveError(f"Nothing has been saved at {self.url}")
        try:
            manifest = json.loads(self._manifest)
            if (theirs := int(manifest["format"])) > FORMAT:
                raise ArgumentError(f"it has format {theirs}, and this release reads {FORMAT}")
            if manifest["sha256"] != _sha256(content := manifest["content"]):
                raise ValueError
            if content["kind"] != self._kind:
                raise ArgumentError(f"it holds {content['kind']}, not {self._kind}")
            self._entries = {
                key: _Entry(*(_Record(Chunk(*chunk), _Place(*place)) for chunk, place in records))
                for key, records in content["items"].items()
            }
        except ArgumentError as error:
            raise _ForeignError(f"The save at {self.url} cannot be used: {error}") from None
        except (ValueError, LookupError, TypeError, RecursionError):
            raise self._damage(f"{MANIFEST} was cut short or altered") from None

    def _read(self, wanted: Mapping[Chunk, _Place], take: Callable[[Chunk, bytes], None]) -> None:
        """`take` gets each chunk compressed, once it has been checked."""
        packs = collections.defaultdict(list)
        for chunk, place in wanted.items():
            packs[place.pack].append((chunk, place))

        def read_pack(pack: str) -> None:
            name = f"packs/{pack}"
            first = min(place.start for _, place in packs[pack])
            end = max(place.start + place.length for _, place in packs[pack])
            try:
                if not _HEX.fullmatch(pack):
                    raise FileNotFoundError
                span = self._objects.read(self._prefix + name, first, end - first)
            except FileNotFoundError:
                raise self._damage(f"{name} is missing") from None
            for chunk, (_, start, length) in packs[pack]:
                if not _is_intact(chunk, data := span[start - first : start - first + length]):
                    _damaged_packs.add(pack)
                    raise self._damage(f"{name} was cut short or altered")
                take(chunk, data)

        with host_errors(f"read the save at {self.url}"):
            in_parallel(read_pack, packs)

    def _read_json(self, records: Sequence[_Record]) -> list[Any]:
        texts: dict[Chunk, bytes] = {}
        self._read(dict(records), texts.__setitem__)
        return [json.loads(decompress(chunk, texts[chunk])) for chunk, _ in records]

    def _read_indexes(self, keys: Iterable[str], *, trusts_cache: bool) -> dict[str, _Index]:
        records = {key: self._entries[key].files for key in keys}
        with _indexes_lock:
            known = {
                r.chunk: trusts_cache and _indexes.get(r.chunk.digest) for r in records.values()
            }
        lacking = [record for record in {*records.values()} if not known[record.chunk]]
        for record, (files, layers, places) in zip(lacking, self._read_json(lacking), strict=True):
            known[record.chunk] = _cached(
                record.chunk,
                _Index(
                    {
                        n: File(size, tuple(Chunk(*c) for c in cs))
                        for n, (size, cs) in files.items()
                    },
                    tuple(layers),
                    {digest: _Place(*place) for digest, place in places.items()},
                ),
            )
        return {key: index for key, r in records.items() if (index := known[r.chunk])}

    def facts(self, keys: Collection[str]) -> dict[str, Facts]:
        records = [self._entries[key].facts for key in keys]
        return dict(zip(keys, self._read_json(records), strict=True))

    def fetch(self, facts: Mapping[str, Facts], lease: Lease) -> tuple[dict[str, Item], Incoming]:
        """These items, and their data. Their layers enter the cache, where `lease` holds them."""
        indexes = self._read_indexes(facts, trusts_cache=False)
        items = {key: Item(facts[key], *index[:2]) for key, index in indexes.items()}
        with host_errors(f"read the save at {self.url}"):
            incoming = Incoming()
        places = {d: place for index in indexes.values() for d, place in index.places.items()}
        chunks = {chunk.digest: chunk for item in items.values() for chunk in item.chunks}
        self._read({chunk: places[digest] for digest, chunk in chunks.items()}, incoming.add)

        def take_layer(digest: str) -> None:
            try:
                if not _HEX.fullmatch(digest):
                    raise FileNotFoundError
                with leasing(lease):
                    layer_objects.take_layer(self._objects, digest)
            except FileNotFoundError:
                raise self._damage(f"layers/{digest} is missing") from None
            except ImageError as error:
                raise self._damage(f"layers/{digest} cannot be used. {error}") from error

        with host_errors(f"read the save at {self.url}"):
            in_parallel(take_layer, {digest for item in items.values() for digest in item.layers})
        return items, incoming

    @contextmanager
    def updating(self, *, needs_earlier: bool) -> Iterator[None]:
        """Open it for `write`. A damaged one counts as empty, unless the caller `needs_earlier`."""
        with host_errors(f"save to {self.url}"), exclusive(fingerprint(self.url)):
            try:
                self.open()
                self._earlier = self._read_indexes(self.keys, trusts_cache=True)
            except SnapshotError as error:
                is_new = isinstance(error, NoSaveError)
                if isinstance(error, _ForeignError) or (needs_earlier and not is_new):
                    raise
                self._entries, self._earlier = {}, {}
            yield

    def write(
        self,
        items: Mapping[str, Item],
        read: ReadChunks,
        hold_layer: Callable[[str], object],
        kept: Collection[str] = (),
    ) -> None:
        """Afterwards it has these items, and the earlier ones that are `kept`.

        `hold_layer` keeps a layer in this host's cache, and is asked only for those to be stored.
        """
        packs = self._objects.sizes(f"{self._prefix}packs")
        chunks = {chunk.digest: chunk for item in items.values() for chunk in item.chunks}
        places = self._reusable(packs, chunks, kept)
        self._add_layers({d for item in items.values() for d in item.layers}, hold_layer)
        places |= self._add_packs((c for d, c in chunks.items() if d not in places), read)

        indexes = {
            key: _Index(item.files, item.layers, {c.digest: places[c.digest] for c in item.chunks})
            for key, item in items.items()
        }
        entries = {key: self._entries[key] for key in kept}
        entries |= self._add_records(items, indexes, packs)
        content = {"kind": self._kind, "items": entries}
        manifest = {"format": FORMAT, "sha256": _sha256(content), "content": content}
        if self._read_manifest() != self._manifest:
            raise SnapshotError(
                f"Another host has saved to {self.url} meanwhile. Give each its own `name`."
            )
        self._objects.write(self._prefix + MANIFEST, [json.dumps(manifest).encode()])

        earlier = _packs_of(self._entries, self._earlier)
        used = _packs_of(entries, indexes | {key: self._earlier[key] for key in kept})
        unused = [f"packs/{name}" for name in packs.keys() - used if _HEX.match(name)]
        with suppress(OSError):  # The next save tries again.
            if packs.keys() - earlier:  # A save was killed, perhaps in its last write.
                names = self._objects.sizes(self._prefix.rstrip("/"))
                unused += (name for name in names if is_draft_of(MANIFEST, name))
            self._objects.remove([self._prefix + name for name in unused])

    def _reusable(
        self, packs: Mapping[str, int], wanted: Collection[str], kept: Collection[str]
    ) -> dict[str, _Place]:
        """The places of chunks that are there, in packs that are sound and worth keeping."""
        places = {
            digest: place
            for key, index in self._earlier.items()
            for digest, place in index.places.items()
            if digest in wanted or key in kept
        }
        used = collections.Counter[str]()
        for place in places.values():
            used[place.pack] += place.length
        return {
            digest: place
            for digest, place in places.items()
            if _is_there(place, packs) and used[place.pack] >= packs[place.pack] * _LEAST_USED_SHARE
        }

    def _add_layers(self, digests: set[str], hold: Callable[[str], object]) -> None:
        def add(digest: str) -> None:
            with exclusive(fingerprint(self._objects.url, digest)):  # Saves with names share it.
                if digest not in (names := self._objects.sizes("layers")):
                    self._objects.remove([f"layers/{n}" for n in names if is_draft_of(digest, n)])
                    hold(digest)
                    layer_objects.put_layer(self._objects, digest)

        if digests:
            in_parallel(add, digests - self._objects.sizes("layers").keys())

    def _add_packs(self, chunks: Iterable[Chunk], read: ReadChunks) -> dict[str, _Place]:
        places = {}

        def add(batch: list[Chunk]) -> None:
            pack, start, data = secrets.token_hex(8), 0, read(batch)
            self._objects.write(f"{self._prefix}packs/{pack}", data)
            for chunk, length in zip(batch, map(len, data), strict=True):
                places[chunk.digest] = _Place(pack, start, length)
                start += length

        in_parallel(add, in_batches(chunks))
        return places

    def _add_records(
        self, items: Mapping[str, Item], indexes: Mapping[str, _Index], packs: Mapping[str, int]
    ) -> dict[str, _Entry]:
        texts: dict[Chunk, bytes] = {}

        def chunk_of(value: Any) -> Chunk:
            text = json.dumps(value).encode()
            texts[chunk := Chunk(digest_of(text), len(text))] = text
            return chunk

        facts = {key: chunk_of(item.facts) for key, item in items.items()}
        same = {
            key: self._entries[key].files
            for key, index in indexes.items()
            if self._earlier.get(key) == index and _is_there(self._entries[key].files.place, packs)
        }
        new = {key: chunk_of(index) for key, index in indexes.items() if key not in same}
        for key, chunk in new.items():
            _cached(chunk, indexes[key])
        # Apart, since facts change with every save, and an index may stay for long.
        places: dict[str, _Place] = {}
        for chunks in (facts.values(), new.values()):
            places |= self._add_packs({*chunks}, lambda batch: [compress(texts[c]) for c in batch])
        records = {chunk: _Record(chunk, places[chunk.digest]) for chunk in texts}
        return {
            key: _Entry(records[facts[key]], same.get(key) or records[new[key]]) for key in items
        }


class _ForeignError(SnapshotError):
    """It is sound, and must not be replaced."""


def _packs_of(entries: Mapping[str, _Entry], indexes: Mapping[str, _Index]) -> set[str]:
    packs = {place.pack for index in indexes.values() for place in index.places.values()}
    return packs | {record.place.pack for entry in entries.values() for record in entry}


def _sha256(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _is_intact(chunk: Chunk, compressed: bytes) -> bool:
    with suppress(zstandard.ZstdError):
        return digest_of(decompress(chunk, compressed)) == chunk.digest
    return False


def _is_there(place: _Place, packs: Mapping[str, int]) -> bool:
    return (
        place.start + place.length <= packs.get(place.pack, -1) and place.pack not in _damaged_packs
    )


def _cached(chunk: Chunk, index: _Index) -> _Index:
    with _indexes_lock:
        _indexes.put(chunk.digest, index)
    return index
