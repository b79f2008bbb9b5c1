"""Stacks layers as overlayfs does, and finds the layer that turns one tree into another.

Every stored layer is such a difference. So overlayfs shows what an extraction would have made, even
of an archive that writes through a symlink or links to a lower file. A difference has whiteouts but
no opaque directories, which would need extended attributes.
"""

import collections
import dataclasses
import functools
import operator
import stat
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Protocol

from agentenv._host.filetree import FileTree, LazyChildren, Node

# A file that loses a name is copied up so that its count of links is right, up to this many bytes.
_RECOUNTED_BYTES = 1 << 20

IsSame = Callable[[Node, Node], bool]


class LayerFiles(Protocol):
    """One layer's own entries, which never change."""

    root: Node
    links: dict[Node, int]  # of each file that has been read so far

    @property
    def names(self) -> Mapping[Node, Sequence[str]]:
        """Those of every file. This reads the whole layer."""


def is_whiteout(node: Node) -> bool:
    return stat.S_ISCHR(node.mode)


class _Merged(LazyChildren):
    def __init__(self, sources: list[Node]) -> None:
        super().__init__(functools.partial(_merge_children, sources))
        self.sources = sources


def _merge(sources: list[Node]) -> Node:
    if not sources[-1].is_directory:
        return sources[-1]
    return dataclasses.replace(sources[-1], children=_Merged(sources))


def _merge_children(directories: list[Node]) -> dict[str, Node]:
    sources: dict[str, list[Node]] = {}
    for directory in directories:
        for name, node in directory.children.items():
            if node.is_directory and name in sources and sources[name][-1].is_directory:
                sources[name].append(node)
            else:
                sources[name] = [node]
    return {name: _merge(nodes) for name, nodes in sources.items() if not is_whiteout(nodes[-1])}


def stack(layers: Sequence[LayerFiles]) -> FileTree:
    """A tree that may be changed. Only the directories that are looked into are read."""
    return FileTree(_merge([layer.root for layer in layers]) if layers else None)


def difference(new: Node, old: Node | None, is_same: IsSame = operator.is_) -> Node | None:
    """What must lie over `old` for `new` to show, if anything."""
    if not (old and old.is_directory and new.is_directory):
        return None if old and is_same(new, old) else new
    changed = {}
    if not _is_untouched(new, old):
        changed = {name: Node(stat.S_IFCHR) for name in old.children if name not in new.children}
        for name, child in new.children.items():
            if change := difference(child, old.children.get(name), is_same):
                changed[name] = change
    if changed or attributes(new) != attributes(old):
        return dataclasses.replace(new, children=changed)
    return None


def attributes(node: Node) -> tuple[int, int, int, int]:
    return node.mode, node.uid, node.gid, node.mtime


def _is_untouched(new: Node, old: Node) -> bool:
    ours, theirs = new.children, old.children
    is_unread = isinstance(ours, _Merged) and not ours.was_read
    return is_unread and getattr(theirs, "sources", None) == getattr(ours, "sources", None)


def changes(tree: FileTree, layers: Sequence[LayerFiles]) -> Node | None:
    """The layer that makes `tree` of a `stack` of these. A hard link cannot reach into a lower
    layer, so a file that gains or loses a name is in it under all its names."""
    below = stack(layers).root
    if not (change := difference(tree.root, below)):
        return None

    def layer_of(node: Node) -> LayerFiles | None:
        return next((layer for layer in layers if node in layer.links), None)

    relinked = {node: layer for _, node in change.walk() if (layer := layer_of(node))}
    room = _RECOUNTED_BYTES
    for node, count in collections.Counter(_hidden(change, below)).items():
        if (layer := layer_of(node)) and count < layer.links[node] and node.size <= room:
            relinked[node], room = layer, room - node.size
    if not relinked:
        return change
    for node, layer in relinked.items():
        for name in layer.names[node]:
            _read_directories(tree.root, name)
    return difference(tree.root, below, lambda new, old: new is old and new not in relinked)


def _read_directories(directory: Node, path: str) -> None:
    """Those on the way to `path`, so that they are compared. No symlink is followed."""
    for name in path.strip("/").split("/"):
        if not (child := directory.children.get(name)):
            return
        directory = child


def _hidden(change: Node, below: Node) -> Iterator[Node]:
    if not (change.is_directory and below.is_directory):
        yield from (node for _, node in below.walk())
        return
    for name, child in change.children.items():
        if covered := below.children.get(name):
            yield from _hidden(child, covered)
