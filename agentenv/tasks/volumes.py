"""Places a task's volumes. Each is a folder or file of one container, its owner, and the others
mount that. So snapshots, quotas and artifacts need know nothing of volumes."""

import posixpath
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from agentenv._host.filetree import Node
from agentenv.errors import TaskError
from agentenv.images.cache import store
from agentenv.images.cache.draft import files_of
from agentenv.images.cache.folders import leasing
from agentenv.images.image import Image
from agentenv.machines.guest.pipeline import Pipeline
from agentenv.tasks.containers import MAIN, Container, Volume
from agentenv.tasks.uploads import upload


class InImage(NamedTuple):
    """A folder with which an empty volume is filled, as Docker does it."""

    image: Image
    path: str

    def entries(self, target: str) -> Iterator[tuple[str, Node]]:
        with leasing() as lease:
            folder = files_of(store.hold(self.image, lease)).get(self.path)
            yield from folder.walk(target) if folder else ()


class Place(NamedTuple):
    """Where a volume's files are. With no `content`, they are those of its owner's image."""

    owner: str
    path: str
    content: InImage | Path | bytes | None = None
    is_emptied: bool = False  # as by a tmpfs

    def fill(self, guest: Pipeline) -> None:
        """In its owner's root."""
        if self.is_emptied:
            guest.remove(self.path)
        if self.content is None:
            guest.make_directories([self.path], 0o1777 if self.is_emptied else 0o755)
            return
        guest.make_directories([posixpath.dirname(self.path)])
        guest.remove(self.path)
        if isinstance(self.content, InImage):
            guest.upload(self.content.entries(self.path))
        else:
            upload(guest, {self.path: self.content}, "/")


def node_in(image: Image, path: str) -> Node | None:
    """Only what needs no lease: its mode, and its children's names."""
    with leasing() as lease:
        node = None if image.disk else files_of(store.hold(image, lease)).get(path)
        if node and node.is_directory:
            len(node.children)
        return node


def place_volumes(
    containers: Mapping[str, Container], images: Mapping[str, Image]
) -> dict[object, Place]:
    """By their sources. The containers are in the order of their start. This reads their images."""
    users: dict[object, list[tuple[str, Volume]]] = {}
    for name, container in containers.items():
        for volume in container.volumes:
            users.setdefault(_key(name, volume), []).append((name, volume))
    return {key: _place(each, images) for key, each in users.items()}


def _key(name: str, volume: Volume) -> object:
    """Two configs are not one file for having the same text."""
    return (
        (name, volume.target)
        if volume.is_copy or isinstance(volume.source, bytes)
        else volume.source
    )


def place_of(places: Mapping[object, Place], name: str, volume: Volume) -> Place:
    return places[_key(name, volume)]


def _place(users: list[tuple[str, Volume]], images: Mapping[str, Image]) -> Place:
    """The policy's container owns all that it uses, and so needs no mount."""
    if len(policys := [volume.target for name, volume in users if name == MAIN]) > 1:
        raise TaskError(f"The policy's container has one volume at both {' and '.join(policys)}")
    first = users[0][0], users[0][1].target
    if not isinstance(source := users[0][1].source, str):
        return Place(MAIN, policys[0], source) if policys else Place(*first, source)
    nodes = (((name, v.target), node_in(images[name], v.target)) for name, v in users)
    is_empty = {each: not node.children for each, node in nodes if node and node.is_directory}
    ranked = sorted(is_empty, key=is_empty.__getitem__)
    name, path = ranked[0] if ranked else first
    if not policys:
        return Place(name, path)
    return Place(MAIN, policys[0], InImage(images[name], path) if ranked and name != MAIN else None)
