"""Lists what a machine has changed, so that two machines can be compared."""

import hashlib
import re
import stat
import tempfile
from pathlib import Path
from typing import NamedTuple

from agentenv._host.filetree import FileTree, Node
from agentenv._host.storage import OwnedDirectory
from agentenv.machines.base import Machine
from agentenv.machines.guest.client import GuestClient
from agentenv.machines.guest.handles import run_unobserved

_DUMP_SECONDS = 5
_NAME_FILES = {"/etc/hosts", "/etc/hostname"}

# Each process's working directory, its open files, and those that it maps to write to.
_LIST_FILES_IN_USE = """
exec 2>/dev/null
ls -l /proc/[0-9]*/cwd /proc/[0-9]*/fd/
grep -h ' rw-s ' /proc/[0-9]*/maps | while read -r _ _ _ _ _ path; do
    echo "lrw mapped -> $path"
done
"""
_WORKING_DIRECTORY = re.compile(r"/cwd -> (/.*)")
_OPEN_TO_WRITE = re.compile(r"^l.w(?!.*/cwd -> ).*? -> (/.*)", re.MULTILINE)
_RUNTIME_FILE = re.compile(r"([^/]*:)?(/var)?/run/.*|.*\.(pid|lock|log)")
_SHARED_FOLDERS = ("/tmp", "/var/tmp", "/root")


class File(NamedTuple):
    """All but its times."""

    mode: int
    owner: int
    content: str  # a blob id, or a symlink's target


def is_runtime_file(path: str) -> bool:
    """Such as a log or a pid file."""
    return bool(_RUNTIME_FILE.fullmatch(path))


def changed_files(machine: Machine, without_services_files: bool = False) -> dict[str, File]:
    """But for its name, its logs, and the files of a driver or of a database's container. Those of
    other sidecars come after their name and a colon. This blocks.

    What running services keep for themselves, such as a database's folder, differs between any two
    starts. To compare those, ask for a list `without_services_files`.
    """
    guest, in_use, files = machine.client, "", dict[str, File]()
    if without_services_files and guest.state.services:
        in_use = guest.run(_LIST_FILES_IN_USE, 60, 1 << 20, trusted=True).text
    sidecars = [each for each in guest.state.layout.sidecars if not each.storage.initializer]
    for prefix, number in [("", 0), *((f"{each.name}:", each.number) for each in sidecars)]:
        with guest.inside(number):
            files |= {prefix + path: file for path, file in _list(machine, in_use).items()}
    return files


def data_digests(machine: Machine) -> dict[str, str]:
    """By their names, of the sidecars that can dump their data in time. This blocks."""
    digests = {}
    for each in machine.client.state.layout.sidecars:
        command, digest = each.command(each.storage.dump), hashlib.sha256()
        command = command._replace(timeout=_DUMP_SECONDS)
        if command.words and run_unobserved(command, machine.streams, digest.update):
            digests[each.name] = digest.hexdigest()
    return digests


def _list(machine: Machine, in_use: str) -> dict[str, File]:
    tree = FileTree()
    unlisted = ("/var/log/", "/dev/" if machine.client.state.driver else "/dev/agentenv")
    with OwnedDirectory(Path(tempfile.gettempdir())) as spool:
        machine.client.download(tree, spool.path / "data", machine.spec.max_changed_bytes)
        nodes = {
            path: node
            for path, node in tree.root.walk()
            if path not in _NAME_FILES and not path.startswith(unlisted)
        }
        if in_use:
            nodes = _without_services_files(machine.client, nodes, in_use)
        return {
            path: File(node.mode, node.uid, _blob_id(node) if node.is_file else node.target)
            for path, node in nodes.items()
        }


def _without_services_files(
    guest: GuestClient, nodes: dict[str, Node], in_use: str
) -> dict[str, Node]:
    """A working directory is a service's own if it writes there, and the policy works elsewhere."""
    written = {*_OPEN_TO_WRITE.findall(in_use)}
    marks = written | {path for path in nodes if path.endswith(".pid")}
    shared = [f"{folder}/" for folder in (guest.state.profile.directory, *_SHARED_FOLDERS)]
    folders = tuple(
        folder
        for folder in {f"{path.rstrip('/')}/" for path in _WORKING_DIRECTORY.findall(in_use)}
        if any(path.startswith(folder) for path in marks)
        and not any(path.startswith(folder) for path in shared)
    )
    return {
        path: node
        for path, node in nodes.items()
        if not (path in written or path.startswith(folders) or is_runtime_file(path))
        and not stat.S_ISSOCK(node.mode)
    }


def _blob_id(node: Node) -> str:
    """As git names a file's content."""
    digest = hashlib.sha1(b"blob %d\0" % node.size, usedforsecurity=False)
    for chunk in node.chunks():
        digest.update(chunk)
    return digest.hexdigest()
