"""Layers in an `ObjectStore`: each is its whole file, compressed with zstd, under its digest."""

from collections.abc import Iterator
from contextlib import closing, suppress

import zstandard

from agentenv._host.object_store import ObjectStore
from agentenv._host.workers import stop_if_cancelled
from agentenv.errors import ImageError
from agentenv.images.cache import layer, store
from agentenv.images.cache.folders import layer_folder
from agentenv.images.formats.archives import DAMAGE, decompressed

_COMPRESSING_THREADS = 4


def put_layer(objects: ObjectStore, digest: str, folder: str = "layers") -> None:
    """One that a lease holds, unless it is there."""
    with suppress(FileNotFoundError):
        objects.read(f"{folder}/{digest}", 0, 1)
        return
    objects.write(f"{folder}/{digest}", _compressed(digest))


def _compressed(digest: str) -> Iterator[bytes]:
    compressor = zstandard.ZstdCompressor(threads=_COMPRESSING_THREADS).compressobj()
    for chunk in layer.whole_file(layer_folder(digest)):
        stop_if_cancelled()
        yield compressor.compress(chunk)
    yield compressor.flush()


def take_layer(objects: ObjectStore, digest: str, folder: str = "layers") -> None:
    """Unless the cache has it. The current lease then holds it. One that is missing raises
    `FileNotFoundError`, and one that is damaged `ImageError`."""
    with closing(objects.chunks(f"{folder}/{digest}")) as stored:
        try:
            store.receive_layer(digest, decompressed(stored))
        except DAMAGE as error:
            raise ImageError(f"The layer {digest} is damaged: {error}") from error
