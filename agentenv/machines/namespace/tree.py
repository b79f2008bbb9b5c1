"""Unpacks an image's layers into the trees of folders that the namespace backend stacks.

A layer's tree lies in its entry of the cache, as tree-KEY/ with:

files/     its entries, which belong to guests' ids
removed    the paths of its whiteouts. A container's own file system cannot hold any, so the
           launcher makes them in memory.
donor      a link to its delta base: a similar layer's tree, from which it holds only differences
"""

import dataclasses
import os
import tempfile
import weakref
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from agentenv._core.helper import Helper
from agentenv._host.filetree import Node
from agentenv._host.storage import OwnedDirectory, fingerprint, sync_file_system
from agentenv._host.threads import map_in_threads, read_ahead
from agentenv._host.userns.diagnosis import host_refusals
from agentenv._host.userns.files import remove_guest_files
from agentenv._host.userns.ids import IdMap
from agentenv.images.cache import eviction
from agentenv.images.cache.eviction import DELTA_BASE_LINK, SIZE_FILE
from agentenv.images.cache.folders import current_lease, exclusive, layer_folder
from agentenv.images.cache.layer import FILE, TREE_FILES, Layer, open_layers
from agentenv.images.cache.staging import Staging, make_once
from agentenv.images.formats import overlay
from agentenv.images.formats.erofs import BLOCK, whole_blocks
from agentenv.images.progress import byte_bar
from agentenv.machines.guest import records
from agentenv.machines.namespace import deltas

# Each costs a mount in every episode, and a step in every lookup.
MAX_LAYERS = 32

_REMOVED = "removed"
_UNPACKED_AT_ONCE = 3


def trees_of(layers: Sequence[str], ids: IdMap) -> list[Path]:
    """From the lowest up. They stay for as long as the current lease, which holds the layers."""
    # An overlay takes no folder twice, and a layer does again all that its twin below it did.
    layers = list(dict.fromkeys(layers[::-1]))[::-1]
    # A network file system takes no ids but our own, so there the trees are not kept.
    if ids.count > 1 and eviction.may_be_shared():
        return [_temporary_tree(digest, ids) for digest in layers]
    places = [_places_of(digest, layers[:number], ids) for number, digest in enumerate(layers)]
    missing = [n for n, paths in enumerate(places) if not any(map(Path.exists, paths))]
    map_in_threads(
        lambda at: _make_tree(layers, missing[at], *places[missing[at]], ids),
        len(missing),
        _UNPACKED_AT_ONCE,
    )
    trees: list[Path] = []
    for whole, partial in places:
        tree = whole if whole.exists() else partial
        if (link := tree / DELTA_BASE_LINK).is_symlink():
            trees.append(base := Path(os.path.normpath(tree / link.readlink())))
            current_lease().hold(base.parent)
        trees.append(tree)
    return trees


def _places_of(digest: str, below: Sequence[str], ids: IdMap) -> tuple[Path, Path]:
    """The owners on the host depend on the mapping, and the differences on the layers below."""
    whole = layer_folder(digest) / f"tree-{fingerprint(ids.users, ids.groups)}"
    return whole, whole.with_name(f"{whole.name}-{fingerprint(tuple(below))}")


def _make_tree(layers: Sequence[str], number: int, whole: Path, partial: Path, ids: IdMap) -> None:
    digest = layers[number]
    with exclusive(f"{digest}-{whole.name}"), ExitStack() as stack:
        if whole.exists():
            return
        (layer,) = open_layers([digest], stack)
        delta = None if partial.exists() else deltas.find(layer, layers, number, whole.name, stack)

        def make(draft: Path, staging: Staging) -> None:
            _unpack(delta.difference if delta else layer.root, draft, ids, staging)
            if delta:
                (draft / DELTA_BASE_LINK).symlink_to(f"../../{delta.base}/{whole.name}")
            sync_file_system(draft)

        tree = make_once(partial if delta or partial.exists() else whole, make)
        if tree == whole:
            deltas.offer(layer, digest, whole.name)
        if not (layer.is_thin or eviction.may_be_shared()):
            _make_thin(layer, tree)


def _unpack(root: Node, tree: Path, ids: IdMap, staging: Staging | None = None) -> None:
    entries, removed = [], []
    for path, node in list(root.walk())[1:]:
        if overlay.is_whiteout(node):
            removed.append(os.fsencode(path[1:]) + b"\0")
        else:
            entries.append((path, node))
    nodes = {node for _, node in entries}
    size = 4 * BLOCK + whole_blocks(sum(map(len, removed))) + sum(map(_size_on_disk, nodes))
    if staging:
        staging.charge(size)
    tree.mkdir()
    (tree / SIZE_FILE).write_text(str(size))
    (tree / _REMOVED).write_bytes(b"".join(removed))
    (target := tree / TREE_FILES).mkdir()
    target.chmod(0o755)
    with (
        byte_bar("Unpacking a layer", sum(node.size for node in nodes)) as bar,
        closing(Helper(["unpack"], target)) as helper,  # No path or symlink leads it out of there.
        closing(read_ahead(records.encode(entries))) as payloads,
    ):
        with host_refusals():
            helper.map_ids(ids.apply)
        # A whiteout's folder is among the entries, with its own owner, mode and time.
        for payload in payloads:
            helper.unpack(payload)
            bar.update(len(payload))


def _size_on_disk(node: Node) -> int:
    """As on ext4, whose directories' blocks are about two thirds full."""
    if node.is_directory:
        return whole_blocks(1 + sum(len(name) + 12 for name in node.children) * 3 // 2)
    return whole_blocks(len(node.target) if len(node.target) >= 60 else node.size)


def _make_thin(layer: Layer, tree: Path) -> None:
    with Staging() as staging:
        with (draft := staging.path / FILE).open("wb") as file:
            layer.write_thin(file, tree.name)
        staging.publish(draft, tree.with_name(FILE))


@dataclasses.dataclass(eq=False)
class _TemporaryTree:
    path: Path


_temporary: weakref.WeakValueDictionary[str, _TemporaryTree] = weakref.WeakValueDictionary()


def _temporary_tree(digest: str, ids: IdMap) -> Path:
    """In the temporary folder, for as long as any lease of this process uses it."""
    with exclusive(f"{digest}-{os.getpid()}"):
        if not (tree := _temporary.get(digest)):
            directory = OwnedDirectory(Path(tempfile.gettempdir()), remove_guest_files)
            tree = _TemporaryTree(directory.path / f"tree-{digest}")
            weakref.finalize(tree, _close, os.getpid(), directory)
            with ExitStack() as stack:
                _unpack(open_layers([digest], stack)[0].root, tree.path, ids)
            _temporary[digest] = tree
    current_lease().resources.callback(lambda: tree)
    return tree.path


def _close(owner: int, directory: OwnedDirectory) -> None:
    if owner == os.getpid():
        directory.close()
