"""The kinds of step that change an image's files.

A step's `key` finds its result in the cache by its repr. That must stay as it is for any step that
an earlier release could take.
"""

import dataclasses
import functools
import itertools
import posixpath
import re
from pathlib import PurePosixPath

from agentenv._host.filetree import FileTree, Node
from agentenv.builder.modes import Chmod, changed_mode
from agentenv.builder.mounts import Mount
from agentenv.errors import ImageError
from agentenv.machines.guest.profile import Profile

# Outside the image, but within the command's reach.
SCRIPT_PATH = "/dev/shm/heredoc"


@dataclasses.dataclass(frozen=True)
class Copy:
    """Needs no machine. A source that is a folder stands for what it holds."""

    where: str  # in the Dockerfile
    sources: list[tuple[str, Node]]
    target: str
    owner: str | None  # None keeps the sources' owners
    chmod: Chmod | None = None

    @functools.cached_property
    def key(self) -> object:
        digests = [(name, node.digest()) for name, node in self.sources]
        return digests, (self.target, self.owner, self.chmod)

    def apply(self, tree: FileTree) -> None:
        ids = _look_up(tree, self.owner) if self.owner else None
        existing = tree.get(self.target)
        is_into = self.target.endswith("/") or bool(existing and existing.is_directory)
        copies: dict[Node, Node] = {}  # so that hard links stay so

        def put(path: str, source: Node, chmod: Chmod | None) -> None:
            node = copies.setdefault(source, dataclasses.replace(source, children={}))
            node.uid, node.gid = ids or (node.uid, node.gid)
            if chmod is not None and not node.is_symlink:
                node.mode = changed_mode(source.mode, chmod)
            path = tree.resolve(path, follow=node.is_directory or path == self.target)[0]
            tree.put(path, node)

        def make_folders(path: str) -> None:
            for folder in reversed([path, *map(str, PurePosixPath(path).parents)]):
                if not tree.get(folder):
                    put(folder, Node.directory(), None)

        for name, source in self.sources:
            top = (
                posixpath.join(self.target, name)
                if is_into and not source.is_directory
                else self.target
            )
            make_folders(top if source.is_directory else posixpath.dirname(top))
            for path, node in list(source.walk(top))[source.is_directory :]:
                put(path, node, self.chmod)


def _look_up(tree: FileTree, owner: str) -> tuple[int, int]:
    """As in Docker, a user with no group gives its own number to the group."""

    def number(word: str, table: str) -> int:
        if re.fullmatch("[0-9]{1,9}", word):
            return int(word)
        if found := _rows(tree, table).get(word):
            return int(found)
        if word != "root":
            raise ImageError(f"the image's {table} has no {word!r:.80}")
        return 0

    user, _, group = owner.partition(":")
    uid = number(user, "/etc/passwd")
    return uid, number(group, "/etc/group") if group else uid


@dataclasses.dataclass(frozen=True)
class Folder:
    """Made with its parents, if the image lacks it."""

    where: str
    path: str
    owner: str | None

    @property
    def _copy(self) -> Copy:
        return Copy(self.where, [("", Node.directory())], self.path, self.owner)

    @property
    def key(self) -> object:
        return self._copy.key

    def apply(self, tree: FileTree) -> None:
        self._copy.apply(tree)


@dataclasses.dataclass(frozen=True)
class Account:
    """A user with a group and a home, if the image lacks it. It needs no `useradd`."""

    where: str
    name: str
    may_sudo: bool = False  # if the image has sudo, now or later

    @property
    def key(self) -> object:
        return "account", self.name, self.may_sudo

    def apply(self, tree: FileTree) -> None:
        name = self.name
        users, groups = _rows(tree, "/etc/passwd"), _rows(tree, "/etc/group")
        if name not in users:
            taken = {*users.values(), *groups.values()}
            uid = next(str(number) for number in itertools.count(1000) if str(number) not in taken)
            gid = groups.get(name, uid)
            _append(tree, "/etc/passwd", f"{name}:x:{uid}:{gid}::/home/{name}:/bin/bash")
            if name not in groups:
                _append(tree, "/etc/group", f"{name}:x:{gid}:")
            if tree.get("/etc/shadow"):
                _append(tree, "/etc/shadow", f"{name}:*:1::::::")
            if not tree.get(home := f"/home/{name}"):
                Folder(self.where, "/home", None).apply(tree)
                skeleton = tree.get("/etc/skel") or Node.directory()
                Copy(self.where, [("", skeleton)], home, f"{uid}:{gid}").apply(tree)
        if self.may_sudo:
            rule = f"{name} ALL=(ALL:ALL) NOPASSWD: ALL\n"
            tree.put(f"/etc/sudoers.d/{name}", Node.file(rule.encode(), 0o440))


def _rows(tree: FileTree, table: str) -> dict[str, str]:
    """The ids of /etc/passwd or /etc/group, by name. The first row of a name counts."""
    text = node.read().decode(errors="replace") if (node := tree.get(table)) else ""
    return dict(reversed(re.findall("^([^:\n]+):[^:\n]*:([0-9]{1,9}):", text, re.MULTILINE)))


def _append(tree: FileTree, table: str, row: str) -> None:
    old = tree.get(table) or Node.file(b"")
    data = b"".join(line + b"\n" for line in [*old.read().splitlines(), row.encode()])
    node = dataclasses.replace(old, content=data, size=len(data))
    tree.put(tree.resolve(table, follow=True)[0], node)


@dataclasses.dataclass(frozen=True)
class Run:
    """A command that runs on a machine."""

    where: str
    words: tuple[str, ...]
    profile: Profile
    script: str = ""  # goes to SCRIPT_PATH first
    mounts: tuple[Mount, ...] = ()
    has_network: bool = True

    @functools.cached_property
    def key(self) -> object:
        flags = [mount.key for mount in self.mounts] + ([] if self.has_network else ["offline"])
        return self.words, self.profile, self.script, *flags


Step = Copy | Folder | Account | Run
