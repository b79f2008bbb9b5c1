"""Finds images in the cache, or in another that it can copy from, and makes those that it lacks.

Every function but `hold` and `release` works within `leasing`, whose lease then holds the result.
"""

import contextvars
import dataclasses
import functools
import logging
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from agentenv._host.filetree import FileTree
from agentenv._host.storage import fingerprint
from agentenv._host.workers import stop_if_cancelled
from agentenv.errors import AgentEnvError, ImageError, host_errors
from agentenv.images.cache import catalog, eviction, layer
from agentenv.images.cache.catalog import Catalog, Source
from agentenv.images.cache.draft import Draft
from agentenv.images.cache.folders import Lease, current_lease, exclusive, layer_folder, leasing
from agentenv.images.formats.archives import add_members, file_chunks, reading
from agentenv.images.image import Image, Settings

MAX_AT_ONCE = 4  # pulls and builds, in one process

# A build step's layers are often an image's own, so this many at the top are merged last.
_UNMERGED_LAYERS = 2

# Images that a trainer has sent to this process, by their ids. It sends them again if need be.
received: dict[str, Image] = {}

_has_turn = contextvars.ContextVar("has_turn", default=False)
logger = logging.getLogger("agentenv.images")


def _holds(lease: Lease, image: Image) -> bool:
    is_known = bool(image.layers or image.disk)  # or else it has yet to be converted
    return is_known and all(lease.hold(layer_folder(digest)) for digest in image.layers)


def hold(image: Image, lease: Lease) -> Image:
    """The image, or what stands for it if it had to be made again."""
    if _holds(lease, image):
        return image
    if not image.make_again:
        raise ImageError(f"The image {image.id[:19]} has been removed from the cache")
    # With a lease of its own, as its build steps need not be held for long.
    with host_errors("get the image again"), closing(Lease()) as own, leasing(own):
        return hold(dataclasses.replace(image.make_again(), settings=image.settings), lease)


def release(lease: Lease) -> None:
    """Close it, and evict what only that kept over the limit."""
    lease.close()
    with suppress(OSError, AgentEnvError):  # The next who needs the cache is told.
        eviction.trim()


def add(tree: FileTree, settings: Settings) -> Image:
    """An image of one layer."""
    with Draft() as draft:
        return draft.commit(tree, settings)


def empty() -> Image:
    return add(FileTree(), Settings())


def import_archive(archive: Path, sha256: str) -> Image:
    """The files of an image as the first release stored it."""
    with exclusive(fingerprint(key := ("archive", sha256))):
        if image := recall(key):
            return image
        with Draft() as draft, reading(archive):
            members = draft.read_archive(file_chunks(archive))
            add_members(tree := draft.start_from(None), members)
            return remember(key, draft.commit(tree))


def receive_layer(digest: str, chunks: Iterable[bytes]) -> None:
    """`chunks` are read, and checked, only if the cache lacks it."""
    with exclusive(digest):
        if not current_lease().hold(layer_folder(digest)):
            with closing(layer.IncomingLayer(digest)) as incoming:
                incoming.append(chunks)
                incoming.store()


def _copy_from(other: Catalog, image: Image) -> Image:
    """It keeps its id."""
    for digest in image.layers:
        receive_layer(digest, layer.whole_file(other.root / "layers" / digest))
    if not image.layers:
        converted = import_archive(other.archive_of(image), image.digest)
        image = dataclasses.replace(image, layers=converted.layers)
    with eviction.usage():
        catalog.write_image(image)
    return image


def _own(image_id: str) -> Image | None:
    image = catalog.own().image(image_id)
    return image if image and _holds(current_lease(), image) else None


def _find(image_id: str, others: list[Catalog]) -> Image | None:
    if image := _own(image_id):
        return image
    theirs = ((other, other.image(image_id)) for other in others)
    return next((_copy_from(other, image) for other, image in theirs if image), None)


def with_id(image_id: str, *, is_tagged: bool) -> Image | None:
    """The image whose id starts like this, if there is just one. An id cannot make it again, so
    unless a tag or another cache keeps it, it is from now on never evicted."""
    if (image := received.get(image_id)) and _holds(current_lease(), image):
        return image
    if image := _find(image_id, [catalog.first_releases(), *catalog.shared()]):
        if any(other.image(image_id) for other in catalog.shared()):
            return image
        catalog.keep_tags() if is_tagged else catalog.keep(image)
    return image


def recall(key: object, stamp: object = None) -> Image | None:
    """The image that `key` last gave, unless its stamp has changed."""
    own, first = catalog.own(), catalog.first_releases()
    for where in (own, first, *catalog.shared()):
        if not (source := where.source(key)) or source.stamp != fingerprint(stamp):
            continue
        if image := _find(source.id, [where]):
            if where == first and source.label:  # That release promised to keep it.
                catalog.keep(image)
            if where != own:
                _record(key, image, source._replace(origin=None))
            return image
    return None


def remember(
    key: object, image: Image, *, stamp: object = None, label: str = "", origin: Path | None = None
) -> Image:
    """With no `label`, it is only a step. Once its `origin` changes, it cannot be made again."""
    stamped = (str(origin), origin.stat().st_mtime_ns) if origin else None
    _record(key, image, Source(image.id, fingerprint(stamp), label, stamped))
    return image


def _record(key: object, image: Image, source: Source) -> None:
    if catalog.own().source(key) == source and catalog.own().image(image.id) == image:
        return
    with eviction.usage():
        catalog.write_image(image)
        catalog.write_source(key, source)
    first = catalog.first_releases()
    if (replaced := first.source(key)) and replaced.id != image.id and source.label:
        first.source_file(key).unlink(missing_ok=True)  # or an eviction would bring that back


@contextmanager
def _in_turn() -> Iterator[None]:
    """Each env may want an image of its own, but only a few are made at once, with their bases."""
    if _has_turn.get():
        yield
        return
    with _turns(os.getpid()):
        stop_if_cancelled()
        token = _has_turn.set(True)
        try:
            yield
        finally:
            _has_turn.reset(token)


@functools.cache
def _turns(pid: int) -> threading.Semaphore:
    return threading.Semaphore(MAX_AT_ONCE)


def cached(
    key: object,
    make: Callable[[], Image],
    *,
    stamp: object = None,
    label: str = "",
    origin: Path | None = None,
    refresh: bool = False,
) -> Image:
    """What `recall` gives. If that is nothing, one process makes it."""
    if not refresh and (image := recall(key, stamp)):
        return image
    with _in_turn(), exclusive(fingerprint(key)):
        if not refresh and (image := recall(key, stamp)):
            return image
        if label not in ("", "minimal"):
            logger.info("Getting the image %r into the cache. This can take minutes.", label)
        return remember(key, make(), stamp=stamp, label=label, origin=origin)


def with_at_most(count: int, image: Image) -> Image:
    """The same files in no more layers. The smallest neighbours are merged, which images of one
    base then share."""
    if len(image.layers) <= count:
        return image
    runs = [(layer.size_of(digest), [digest]) for digest in image.layers]
    while len(runs) > count:
        pairs = range(max(len(runs) - _UNMERGED_LAYERS - 1, 1))
        at = min(pairs, key=lambda at: runs[at][0] + runs[at + 1][0])
        runs[at : at + 2] = [(runs[at][0] + runs[at + 1][0], runs[at][1] + runs[at + 1][1])]

    below: list[str] = []
    layers = []
    for _, run in runs:
        layers.append(_merged(tuple(below), tuple(run)) if len(run) > 1 else run[0])
        below += run
    return dataclasses.replace(image, layers=tuple(layers))


def _merged(below: tuple[str, ...], run: tuple[str, ...]) -> str:
    """It takes no turn, since the image counts as ready."""
    with exclusive(fingerprint(key := ("merged", below, run))):
        if not (image := recall(key)):
            with Draft() as draft:
                image = remember(key, Image.of([draft.merge(below, run)], Settings()))
    return image.layers[0]
