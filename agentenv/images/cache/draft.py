"""Makes a new layer: from changes to an image's files, or of several layers that become one."""

import dataclasses
import weakref
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Self

from agentenv._host.filetree import FileTree, Node
from agentenv.images.cache.folders import Lease, current_lease, layer_folder
from agentenv.images.cache.layer import FILE, Layer, open_layers
from agentenv.images.cache.staging import Staging
from agentenv.images.formats import erofs, overlay
from agentenv.images.formats.archives import Member, read_members
from agentenv.images.image import Image, Settings

_HOSTS = b"127.0.0.1 localhost\n::1 localhost\n"

_opened: weakref.WeakKeyDictionary[Lease, dict[str, Layer]] = weakref.WeakKeyDictionary()


def files_of(image: Image) -> FileTree:
    """They can be read for as long as the current lease, which must hold the image, lasts."""
    lease = current_lease()
    opened = _opened.setdefault(lease, {})
    missing = set(image.layers) - opened.keys()
    opened.update(zip(missing, open_layers(missing, lease.resources), strict=True))
    return overlay.stack([opened[digest] for digest in image.layers])


class Draft:
    """One layer that is being made, within `leasing`. Its files can arrive before its base does."""

    def __init__(self) -> None:
        with ExitStack() as undo:
            self.staging = undo.enter_context(Staging())
            (folder := self.staging.path / "draft").mkdir()
            file = undo.enter_context((folder / FILE).open("wb"))
            (folder / FILE).chmod(0o644)  # or a jail would get a copy
            self._folder, self._writer = folder, erofs.Writer(file, self.staging.charge)
            self._resources = undo.pop_all()
        self._base: Image | None = None
        self._layers: list[Layer] = []

    def read_archive(self, chunks: Iterable[bytes]) -> list[Member]:
        """Their content goes straight to where it will stay."""
        return read_members(chunks, lambda _, content: self._writer.add_content(content))

    def start_from(self, base: Image | None) -> FileTree:
        """Its files, to be changed and then committed."""
        self._base = base
        self._layers = open_layers(base.layers if base else (), self._resources)
        return overlay.stack(self._layers)

    def commit(self, tree: FileTree, settings: Settings = Settings()) -> Image:  # noqa: B008
        # Docker supplies this file when a container starts, so images lack it.
        hosts, etc = tree.get("/etc/hosts"), tree.get("/etc")
        if etc and etc.is_directory and not (hosts and hosts.size):
            tree.put("/etc/hosts", Node.file(_HOSTS))
        if not self._base:
            return Image.of([self._store(tree.root)], settings)
        if not (change := overlay.changes(tree, self._layers)):
            return dataclasses.replace(self._base, settings=settings, make_again=None)
        return Image.of([*self._base.layers, self._store(change)], settings)

    def merge(self, below: Sequence[str], run: Sequence[str]) -> str:
        """The digest of one layer that does over `below` what `run` does."""
        layers = open_layers([*below, *run], self._resources)
        new, old = overlay.stack(layers).root, overlay.stack(layers[: len(below)]).root
        return self._store(overlay.difference(new, old) or dataclasses.replace(old, children={}))

    def _store(self, root: Node) -> str:
        digest = self._writer.finish(root)
        self.staging.publish(self._folder, layer_folder(digest))
        return digest

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._resources.close()
