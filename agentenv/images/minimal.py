"""Assembles the `minimal` image from the host's own programs."""

import os
import re
import shutil
import stat
import struct
import subprocess
from collections.abc import Collection
from pathlib import Path

from agentenv._host.filetree import FileTree, Node
from agentenv._host.storage import file_stamp, fingerprint
from agentenv.errors import HostError
from agentenv.images.recipe import read_recipe

# Raise this when `assemble` makes a different image from the same recipe.
_ASSEMBLY_VERSION = 3

_LIBRARY = re.compile(r"^\t(?:\S+ => )?(/\S+) \(0x", re.MULTILINE)
_LIBRARY_INDEX = Path("/etc/ld.so.cache")
_INDEX_MAGIC = b"glibc-ld.so.cache1.1"
_INDEX_HEADER, _INDEX_ENTRY = struct.Struct("=20s2I20x"), struct.Struct("=i2I12x")


def _find(name: str) -> Path | None:
    # The system's folders come first: the user's PATH may lead to wrappers that need the host.
    found = shutil.which(name, path=f"/usr/bin:/bin:{os.environ.get('PATH', '')}")
    return Path(found) if found else None


def host_fingerprint() -> str:
    """Changes when the recipe does, or the host upgrades a main program or any library."""
    recipe = read_recipe("minimal")
    watched = [*map(_find, recipe["required"]), _LIBRARY_INDEX]
    return fingerprint(
        recipe, _ASSEMBLY_VERSION, [file_stamp(path) for path in watched if path and path.exists()]
    )


def _in_usr(path: str) -> str:
    return re.sub("^/lib", "/usr/lib", path)


def _host_files() -> dict[str, Path]:
    """Maps each path in the image to the host's file."""
    recipe = read_recipe("minimal")
    programs = {}
    for name in [*recipe["required"], *recipe["optional"].split()]:
        if path := _find(name):
            programs[f"/usr/bin/{name}"] = path
        elif name in recipe["required"]:
            raise HostError(f"The minimal image is made of the host's programs; install {name}")

    # ldd fails on scripts and static programs, but still lists the rest.
    listing = subprocess.run(
        ["ldd", *programs.values()], capture_output=True, text=True, check=False, env={}
    ).stdout
    others = [*set(_LIBRARY.findall(listing)), *filter(os.path.exists, recipe["host_files"])]
    return programs | {_in_usr(path): Path(path) for path in others}


def _library_index(paths: Collection[str]) -> bytes:
    """The host's ld.so.cache, cut down to these files. It saves each exec some 20 failed opens."""
    index = _LIBRARY_INDEX.read_bytes() if _LIBRARY_INDEX.exists() else b""
    if (start := index.find(_INDEX_MAGIC)) < 0:
        return b""
    index = index[start:]
    count = _INDEX_HEADER.unpack_from(index)[1]
    kept = []
    for flags, *offsets in _INDEX_ENTRY.iter_unpack(
        index[_INDEX_HEADER.size :][: count * _INDEX_ENTRY.size]
    ):
        name, path = (index[at : index.index(b"\0", at) + 1] for at in offsets)
        if _in_usr(os.fsdecode(path[:-1])) in paths:
            kept.append((flags, name, path))

    entries = strings = b""
    for flags, name, path in kept:
        at = _INDEX_HEADER.size + len(kept) * _INDEX_ENTRY.size + len(strings)
        entries += _INDEX_ENTRY.pack(flags, at, at + len(name))
        strings += name + path
    return _INDEX_HEADER.pack(_INDEX_MAGIC, len(kept), len(strings)) + entries + strings


def assemble() -> FileTree:
    recipe, tree = read_recipe("minimal"), FileTree()
    copies = _host_files()
    nodes: dict[tuple[int, int], Node] = {}  # Some coreutils are one program with many names.
    for path, source in copies.items():
        status = source.stat()
        if (inode := (status.st_dev, status.st_ino)) not in nodes:
            nodes[inode] = Node.file(source.read_bytes(), 0o755)
        tree.put(path, nodes[inode])
    for path, text in recipe["files"].items():
        tree.put(path, Node.file(text.encode()))
    tree.put(str(_LIBRARY_INDEX), Node.file(_library_index(copies)))
    for path in recipe["directories"]:
        tree.put(path, Node.directory())
    tree.put("/tmp", Node.directory(0o1777))
    tree.put("/root", Node.directory(0o700))
    for path, target in recipe["symlinks"].items():
        tree.put(path, Node(stat.S_IFLNK | 0o777, target=target))
    return tree
