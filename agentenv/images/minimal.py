"""Assembles the `minimal` image from the host's own programs."""

import io
import os
import re
import shutil
import struct
import subprocess
import tarfile
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from agentenv._storage import file_stamp, fingerprint
from agentenv.errors import HostError
from agentenv.images.recipe import read_recipe

# Raise this when `assemble` makes a different image from the same recipe.
_ASSEMBLY_VERSION = 1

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


def assemble(target: Path) -> None:
    recipe = read_recipe("minimal")
    copies = _host_files()
    written = {path: text.encode() for path, text in recipe["files"].items()}
    written[str(_LIBRARY_INDEX)] = _library_index(copies)
    paths = [*copies, *written, *recipe["symlinks"], *recipe["directories"]]
    parents = {str(parent) for path in paths for parent in PurePosixPath(path).parents}
    first_copies: dict[Path, str] = {}

    with tarfile.open(target, "w") as archive:
        for path in sorted({*paths, *parents} - {"/"}):
            entry, content = tarfile.TarInfo(path[1:]), b""
            entry.mode = 0o755
            if path in recipe["symlinks"]:
                entry.type, entry.linkname = tarfile.SYMTYPE, recipe["symlinks"][path]
            elif path in written:
                entry.mode, content = 0o644, written[path]
            elif path not in copies:
                entry.type = tarfile.DIRTYPE
            elif (first := first_copies.setdefault(copies[path].resolve(), path)) != path:
                entry.type, entry.linkname = tarfile.LNKTYPE, first[1:]
            else:
                content = copies[path].read_bytes()
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
