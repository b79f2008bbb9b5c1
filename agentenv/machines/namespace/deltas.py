"""Stores the files that two layers have in common once.

The later layer's tree is a delta: it lies over that of the earlier, its base, and holds only what
differs, with whiteouts for the rest. Hard links would be simpler, but guests could tell: gzip
refuses a file that has another link, and `cp` one that is linked to its target.
"""

import collections
import heapq
import itertools
import os
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import NamedTuple

from agentenv._host.filetree import Node
from agentenv._host.storage import fingerprint
from agentenv.images.cache.folders import current_lease, folder, inspecting, layer_folder
from agentenv.images.cache.layer import Layer, open_layers
from agentenv.images.formats import overlay

# A layer is known by this many of its largest files.
_SAMPLES = 16

# A base stays for as long as its deltas, so it must give this much, and this share of itself.
_LEAST_BYTES, _LEAST_SHARE = 1 << 18, 0.25


class Delta(NamedTuple):
    """A base's digest, and what must lie over it."""

    base: str
    difference: Node


def _facts(layer: Layer, file: Node) -> tuple[object, ...]:
    """What must be equal besides the content. That includes the time, by which Python trusts a
    `.pyc` and make a target. Only git's objects, whose names are hashes, are exempt."""
    names = layer.names[file]
    mtime = None if all("/.git/objects/" in name for name in names) else file.mtime
    return names, file.mode, file.uid, file.gid, file.size, file.target, mtime


def _samples(layer: Layer, tree_name: str) -> dict[str, int]:
    """The size of each, by its key in the index."""
    if layer.size < _LEAST_BYTES:
        return {}
    files = heapq.nlargest(_SAMPLES, layer.names, key=lambda file: file.size)
    return {fingerprint(tree_name, _facts(layer, file)): file.size for file in files if file.size}


def offer(layer: Layer, digest: str, tree_name: str) -> None:
    """Let later layers find this one, whose tree is whole."""
    for key in _samples(layer, tree_name):
        with suppress(FileExistsError):
            (folder("similar") / key).symlink_to(digest)


def find(
    layer: Layer, layers: Sequence[str], number: int, tree_name: str, until: ExitStack
) -> Delta | None:
    """For that one of an image's layers. The current lease then holds the base, and the difference
    can be read `until` that closes."""
    votes: collections.Counter[str] = collections.Counter()
    for key, size in _samples(layer, tree_name).items():
        with suppress(FileNotFoundError):
            votes[os.readlink(folder("similar") / key)] += size
    for digest, _ in votes.most_common(2):
        with inspecting(entry := layer_folder(digest)) as is_there:
            if is_there and digest not in layers and (entry / tree_name).exists():
                *lower, base = open_layers([*layers[:number], digest], until)
                if difference := _difference(layer, base, lower):
                    current_lease().hold(entry)
                    return Delta(digest, difference)
    return None


def _difference(layer: Layer, base: Layer, lower: list[Layer]) -> Node | None:
    """Nothing, if it is not worth it."""
    saved: set[Node] = set()

    def is_same(ours: Node, theirs: Node) -> bool:
        if ours not in layer.names or theirs not in base.names:
            return ours is theirs
        if ours not in saved and (
            theirs not in base.unreadable
            and _facts(layer, ours) == _facts(base, theirs)
            and all(a == b for a, b in itertools.zip_longest(ours.chunks(), theirs.chunks()))
        ):
            saved.add(ours)
        return ours in saved

    wanted, shown = (overlay.stack([*lower, top]).root for top in (layer, base))
    difference = overlay.difference(wanted, shown, is_same) or Node.directory()
    if sum(file.size for file in saved) < max(_LEAST_BYTES, base.size * _LEAST_SHARE):
        return None
    # A lower file that the base hides comes back as a copy, which would part it from its links.
    is_linked = (each.links.get(node, 1) > 1 for _, node in difference.walk() for each in lower)
    return None if any(is_linked) else difference
