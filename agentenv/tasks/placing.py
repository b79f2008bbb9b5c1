"""Puts a task's files into a guest."""

import posixpath
from collections.abc import Iterable, Iterator
from pathlib import Path

from agentenv._core import lib
from agentenv._filetree import Node, mend_script
from agentenv.backends import records
from agentenv.backends.base import Machine
from agentenv.errors import ImageError, TaskError
from agentenv.images.archives import read_host_path
from agentenv.tasks.task import Files

Entries = Iterable[tuple[str, Node]]


def entries_of(files: Files, folder: str) -> Iterator[tuple[str, Node]]:
    """Scripts get Unix line ends and a run bit. What is given as bytes stays as it is."""
    for name, source in files.items():
        if isinstance(source, Path):
            top = read_host_path(source)
        else:
            top = Node.file(source.encode() if isinstance(source, str) else source)
        for path, node in top.walk(posixpath.normpath(posixpath.join(folder, name))):
            if not isinstance(source, bytes) and mend_script(path, node):
                node.mode |= 0o755
            yield path, node


def directories(paths: Iterable[str], permissions: int = 0o755) -> Entries:
    return [(path, Node.directory(permissions)) for path in paths]


def place(machine: Machine, entries: Entries, op: int = lib.WIRE_UNPACK) -> None:
    try:
        for payload in records.encode(entries, gently=True):
            if (reply := machine.channel.request(op, payload)).flags & lib.WIRE_FAILED:
                raise TaskError(f"Could not {reply.text}")
    except (OSError, ImageError) as error:
        raise TaskError(f"Could not read its files: {error}") from error
