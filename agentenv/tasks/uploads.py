"""A task's files, as entries to upload to a guest."""

import os
import posixpath
from collections.abc import Iterable, Iterator
from pathlib import Path

from agentenv._host.filetree import Node, normalize_script
from agentenv._host.storage import fingerprint
from agentenv.images.formats.archives import read_host_path
from agentenv.machines.guest.api import GuestApi
from agentenv.tasks.task import Files

_SMALL_BYTES = 1 << 20


def entries_of(files: Files, folder: str) -> Iterator[tuple[str, Node]]:
    """Scripts get Unix line ends and a run bit. What is given as bytes stays as it is."""
    for name, source in files.items():
        if isinstance(source, Path):
            top = read_host_path(source)
        else:
            top = Node.file(source.encode() if isinstance(source, str) else source)
        for path, node in top.walk(posixpath.normpath(posixpath.join(folder, name))):
            if not isinstance(source, bytes) and normalize_script(path, node):
                node.mode |= 0o755
            yield path, node


def upload(guest: GuestApi, files: Files, folder: str, *, for_verifier: bool = False) -> None:
    size = sum(_SMALL_BYTES if isinstance(each, Path) else len(each) for each in files.values())
    guest.upload(
        entries_of(files, folder), for_verifier=for_verifier, may_block=size >= _SMALL_BYTES
    )


def stamp_of(sources: Iterable[object]) -> str:
    """It changes when one of the host's files does."""
    tops = [source for source in sources if isinstance(source, Path)]
    paths = [path for top in tops for path in (top, *sorted(top.rglob("*"))) if path.exists()]
    return fingerprint([(s.st_ino, s.st_size, s.st_ctime_ns) for s in map(os.stat, paths)])
