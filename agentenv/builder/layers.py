"""How a build reads an image's files, and stores a change to them."""

from collections.abc import Callable
from pathlib import Path

from agentenv._filetree import FileTree
from agentenv.images import store
from agentenv.images.archives import read_tar
from agentenv.images.image import Image, Settings


def read_tree(image: Image) -> FileTree:
    return read_tar(image.source)


def derive(base: Image | None, change: Callable[[FileTree, Path], None]) -> Image:
    """`change` gets the base's files, and a folder for the data of those that it adds."""
    tree = read_tree(base) if base else FileTree()
    with store.staging_directory() as place:
        change(tree, place)
        return store.add(tree, Settings())
