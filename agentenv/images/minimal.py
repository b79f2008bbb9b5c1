"""Assembles the `minimal` image from the host's own programs."""

import io
import os
import re
import shutil
import subprocess
import tarfile
from pathlib import Path, PurePosixPath

from agentenv._storage import file_stamp, fingerprint
from agentenv.errors import HostError
from agentenv.images.recipe import read_recipe

_LIBRARY = re.compile(r"^\t(?:\S+ => )?(/\S+) \(0x", re.MULTILINE)
_LIBRARY_INDEX = Path("/etc/ld.so.cache")


def _find(name: str) -> Path | None:
    # The system's folders come first: the user's PATH may lead to wrappers that need the host.
    found = shutil.which(name, path=f"/usr/bin:/bin:{os.environ.get('PATH', '')}")
    return Path(found) if found else None


def host_fingerprint() -> str:
    """Changes when the recipe does, or the host upgrades a main program or any library."""
    recipe = read_recipe("minimal")
    watched = [*map(_find, recipe["required"]), _LIBRARY_INDEX]
    return fingerprint(recipe, [file_stamp(path) for path in watched if path and path.exists()])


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
    return programs | {re.sub("^/lib", "/usr/lib", path): Path(path) for path in others}


def assemble(target: Path) -> None:
    recipe = read_recipe("minimal")
    copies = _host_files()
    paths = [*copies, *recipe["files"], *recipe["symlinks"], *recipe["directories"]]
    parents = {str(parent) for path in paths for parent in PurePosixPath(path).parents}
    first_copies: dict[Path, str] = {}

    with tarfile.open(target, "w") as archive:
        for path in sorted({*paths, *parents} - {"/"}):
            entry, content = tarfile.TarInfo(path[1:]), b""
            entry.mode = 0o755
            if path in recipe["symlinks"]:
                entry.type, entry.linkname = tarfile.SYMTYPE, recipe["symlinks"][path]
            elif path in recipe["files"]:
                entry.mode, content = 0o644, recipe["files"][path].encode()
            elif path not in copies:
                entry.type = tarfile.DIRTYPE
            elif (first := first_copies.setdefault(copies[path].resolve(), path)) != path:
                entry.type, entry.linkname = tarfile.LNKTYPE, first[1:]
            else:
                content = copies[path].read_bytes()
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
