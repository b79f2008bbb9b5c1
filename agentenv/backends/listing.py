"""Lists what a machine has changed, so that two machines can be compared."""

import hashlib
import tempfile
from pathlib import Path
from typing import NamedTuple

from agentenv._filetree import FileTree, Node
from agentenv._storage import OwnedDirectory
from agentenv.backends.base import Machine

_NAME_FILES = {"/etc/hosts", "/etc/hostname"}


class File(NamedTuple):
    """All but its times."""

    mode: int
    owner: int
    content: str  # a blob id, or a symlink's target


def changed_files(machine: Machine) -> dict[str, File]:
    """But for its name, its logs and a driver's own files. This blocks."""
    tree = FileTree()
    unlisted = ("/var/log/", "/dev/" if machine.client.state.driver else "/dev/agentenv")
    with OwnedDirectory(Path(tempfile.gettempdir())) as spool:
        machine.client.download(tree, spool.path / "data", machine.spec.max_changed_bytes)
        return {
            path: File(node.mode, node.uid, _blob_id(node) if node.is_file else node.target)
            for path, node in tree.root.walk()
            if path not in _NAME_FILES and not path.startswith(unlisted)
        }


def _blob_id(node: Node) -> str:
    """As git names a file's content."""
    digest = hashlib.sha1(b"blob %d\0" % node.size, usedforsecurity=False)
    for chunk in node.chunks():
        digest.update(chunk)
    return digest.hexdigest()
