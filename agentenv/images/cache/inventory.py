"""Lists the cache's images, and removes those that a user no longer wants."""

import collections
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from agentenv._host.mounts import mount_of
from agentenv._host.storage import OwnedDirectory, cache_directory
from agentenv._host.userns.files import remove_guest_files
from agentenv.errors import ImageError
from agentenv.images.cache import catalog, eviction, store
from agentenv.images.cache.catalog import Catalog
from agentenv.images.cache.folders import CACHE, folder, layer_folder, leasing
from agentenv.images.image import Image


class Listing(NamedTuple):
    """One line of `agentenv image list`. Sizes are bytes on disk."""

    id: str
    source: str
    size: int
    shared: int  # in layers that another listed image has too
    own: int


def _labelled() -> dict[tuple[str, str], Image]:
    """By label and id. Those of the first release's cache count until they are migrated."""
    found: dict[str, tuple[str, Image]] = {}
    for where in (catalog.first_releases(), catalog.own()):
        for path, source in where.sources():
            if source.label and (image := catalog.own().image(source.id) or where.image(source.id)):
                found[path.name] = source.label, image
    return {(label, image.id): image for label, image in found.values()}


def listings() -> list[Listing]:
    images, entries = _labelled(), {entry.path.name: entry for entry in eviction.entries()}
    known = {image_id for _, image_id in images}
    for image in map(catalog.own().image, catalog.tagged_ids() | catalog.irreplaceable_ids()):
        if image and image.id not in known:
            images["", image.id] = image

    def layers(image: Image) -> set[str]:
        own = entries.keys() & image.layers
        return own.union(*(entries.keys() & entries[digest].needs for digest in own))

    distinct = {image.id: image for image in images.values()}.values()
    users = collections.Counter(digest for image in distinct for digest in layers(image))
    rows = []
    for (label, image_id), image in sorted(images.items()):
        size = sum(entries[digest].size for digest in layers(image))
        shared = sum(entries[digest].size for digest in layers(image) if users[digest] > 1)
        if not image.layers:
            size = catalog.first_releases().archive_of(image).stat().st_size
        rows.append(Listing(image_id, label, size, shared, size - shared))
    return rows


def fullness() -> tuple[int, int]:
    """The bytes that the cache holds, and the most that it may."""
    used = sum(entry.size for entry in eviction.entries())
    return used, eviction.limit(used)


def _require_locks() -> None:
    if eviction.may_be_shared():
        raise ImageError(
            f"The cache is on {mount_of(cache_directory()).kind}, where we cannot tell which "
            f"images other hosts are using. When no job runs, delete {cache_directory(CACHE)}."
        )


def remove(image_id: str) -> None:
    """Forget an image, and delete the layers that no other listed image has."""
    _require_locks()
    own, first = catalog.own(), catalog.first_releases()
    with eviction.usage() as cache:
        others = {row.id for row in listings()} - {image_id}
        unshared = catalog.layers_of({image_id}) - catalog.layers_of(others)
        if image := own.image(image_id):
            for digest in unshared.intersection(image.layers[-1:]):
                _require_unused(layer_folder(digest), image_id)
        for where in (own, first):
            where.image_file(image_id).unlink(missing_ok=True)
            where.forget_missing()
        (folder("kept") / image_id.removeprefix("sha256:")).unlink(missing_ok=True)
        cache.evict(lambda _: True, {entry.path.name for entry in eviction.entries()} - unshared)
    _remove_first_releases(keep=[path.stem for path in first.root.glob("images/*.json")])


def _require_unused(entry: Path, image_id: str) -> None:
    try:
        with eviction.locked_if_unused(entry):
            return
    except BlockingIOError:
        raise ImageError(f"The image {image_id[:19]} is in use") from None


def prune(keep: Collection[str]) -> int:
    """Delete all but the images with these ids and those in use. Returns how many layers went."""
    _require_locks()
    removed = _migrate(keep)
    with eviction.usage() as cache:
        spared = catalog.layers_of(set(keep))
        # A kept image's own template goes only with its layers.
        names = [entry.path.name for entry in eviction.entries()]
        spared.update(name for name in names if name.partition("-")[0] in spared)
        removed += sum("-" not in name for name in cache.evict(lambda _: True, spared))
    return removed


def _migrate(keep: Collection[str]) -> int:
    """Convert what is to be kept of the first release's cache, and delete that."""
    first = catalog.first_releases()
    kept = {image.id: image for image in map(first.image, keep) if image}
    removed = _remove_first_releases(keep=kept)
    sources = [(path, source) for path, source in first.sources() if source.id in kept]
    for image_id in list(kept):
        with leasing():
            store.with_id(image_id, is_tagged=False)
        for path, source in sources:
            if source.id == image_id and not (target := folder("sources") / path.name).exists():
                target.write_bytes(path.read_bytes())
        del kept[image_id]
        _remove_first_releases(keep=kept)  # at once, as the disk may have no room for both
    if not any(first.root.glob("files/*")):
        remove_guest_files(first.root)
    return removed


def _remove_first_releases(keep: Collection[str]) -> int:
    """All its images but these, and those that a process of that release has locked."""
    first: Catalog = catalog.first_releases()
    kept = {image.digest for image in map(first.image, keep) if image}
    removed = 0
    for files in list(first.root.glob("files/*")):
        if files.name not in kept:
            with (
                suppress(BlockingIOError),
                eviction.locked_if_unused(files),
                OwnedDirectory(folder("staging"), remove_guest_files) as trash,
            ):
                files.rename(trash.path / files.name)
                removed += 1
    first.forget_missing()
    return removed
