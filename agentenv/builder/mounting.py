"""Gives a step's machine its mounts, and keeps them out of the image.

A mount is a copy that replaces its target. It is removed before the machine's changes are read, so
none of it comes back, and then the image's own files return to their place.
"""

import os
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePosixPath

from agentenv._host.filetree import FileTree, Node
from agentenv.builder.mounts import Files, Mount, Secret, is_below
from agentenv.errors import ImageError
from agentenv.machines.guest.client import GuestClient

# A machine has file systems of its own there.
_RESERVED = re.compile(r"/$|/(dev(?!/shm/)|proc|sys)(/|$)")


class Mounting:
    """The mounts of one step, laid over the image's `tree`."""

    def __init__(
        self, mounts: Sequence[Mount], secrets: Mapping[str, bytes], tree: FileTree
    ) -> None:
        self.variables: dict[str, str] = {}
        files = [mount for mount in mounts if isinstance(mount, Files)]
        for mount in mounts:
            if isinstance(mount, Secret):
                files += self._reveal(mount, secrets.get(mount.id))
        self._files = list(_resolved(files, tree))
        targets = [each.target for each in self._files]
        outermost = [path for path in targets if not any(is_below(path, top) for top in targets)]
        self._hidden = {path: tree.get(path) for path in outermost}
        parents = {str(parent) for path in outermost for parent in PurePosixPath(path).parents}
        self._made = sorted((path for path in parents if not tree.get(path)), reverse=True)

    def _reveal(self, secret: Secret, value: bytes | None) -> list[Files]:
        if value is None:
            if secret.is_required:
                raise ImageError(
                    f"the secret {secret.id!r:.80} is required: give it with "
                    f"`agentenv image build --secret id={secret.id:.80},src=FILE`"
                )
            return []
        if secret.variable:
            if b"\0" in value:
                raise ImageError(f"the secret {secret.id!r:.80} has a NUL, which no variable can")
            self.variables[secret.variable] = os.fsdecode(value)
        node = Node.file(value, secret.permissions)
        node.uid, node.gid = secret.uid, secret.gid
        return [Files(secret.target, node, is_read_only=True)] if secret.target else []

    @property
    def read_only(self) -> list[str]:
        """The guest seals all below a path, so a mount that holds a writable one stays writable."""
        writable = [each.target for each in self._files if not each.is_read_only]
        return [
            each.target
            for each in self._files
            if each.is_read_only and not any(is_below(path, each.target) for path in writable)
        ]

    def mount(self, client: GuestClient) -> None:
        for target, node, _ in self._files:
            client.make_directories([posixpath.dirname(target)])
            client.remove(target)
            client.unpack(node.walk(target))

    def unmount(self, client: GuestClient) -> None:
        for target in self._hidden:
            client.remove(target)

    def restore(self, tree: FileTree) -> None:
        """Once `tree` has the machine's changes."""
        for target, node in self._hidden.items():
            tree.remove(target)
            if node:
                tree.put(target, node)
        for path in self._made:  # children first
            folder = tree.get(path, follow=False)
            if folder and folder.is_directory and not folder.children:
                tree.remove(path)


def _resolved(files: Sequence[Files], tree: FileTree) -> Iterator[Files]:
    """Outer mounts first, with no symlink in a target: neither the image's nor another mount's."""
    view = FileTree(tree.root)
    for each in sorted(files, key=lambda each: each.target):
        target = view.resolve(each.target, follow=True)[0]
        if target == "/dev/shm" and not each.node.children and each.node.is_directory:
            continue  # Each step has an empty one already.
        if _RESERVED.match(target):
            raise ImageError(f"--mount cannot have the target {target!r:.200}")
        view.root = _covered(view.root, target.split("/")[1:], each)
        yield each._replace(target=target)


def _covered(folder: Node | None, names: Sequence[str], mount: Files) -> Node:
    """A stand-in for `folder` with the mount below it. The folder itself does not change."""
    if not names:
        return mount.node
    if folder and not folder.is_directory:
        raise ImageError(f"--mount: the target {mount.target!r:.200} lies below a file")
    copy = Node.directory()
    copy.children.update(folder.children if folder else {})
    copy.children[names[0]] = _covered(copy.children.get(names[0]), names[1:], mount)
    return copy
