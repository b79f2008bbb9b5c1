"""The two kinds of step that change an image's files."""

import dataclasses
import posixpath
import re
import shlex
import stat
from pathlib import PurePosixPath
from typing import NamedTuple

from agentenv._filetree import FileTree, Node
from agentenv.backends.client import GuestClient
from agentenv.backends.profile import Profile
from agentenv.errors import ImageError
from agentenv.network.proxy import looks_offline

RUN_TIMEOUT = 3600

# Outside the image, but within the command's reach.
SCRIPT_PATH = "/dev/shm/heredoc"

_OUTPUT_BYTES = 4096


class Copy(NamedTuple):
    """Needs no machine. A source that is a folder stands for what it holds."""

    where: str  # in the Dockerfile
    sources: list[tuple[str, Node]]
    target: str
    owner: str | None  # None keeps the sources' owners
    permissions: int | None = None

    @property
    def key(self) -> object:
        return [(name, node.digest()) for name, node in self.sources], self[2:]

    def apply(self, tree: FileTree) -> set[str]:
        """Returns the paths that changed."""
        ids = _look_up(tree, self.owner) if self.owner else None
        existing = tree.get(self.target)
        is_into = self.target.endswith("/") or bool(existing and existing.is_directory)
        changed: set[str] = set()
        copies: dict[Node, Node] = {}  # so that hard links stay so

        def put(path: str, source: Node, permissions: int | None) -> None:
            node = copies.setdefault(source, dataclasses.replace(source, children={}))
            node.uid, node.gid = ids or (node.uid, node.gid)
            if permissions is not None and not node.is_symlink:
                node.mode = stat.S_IFMT(node.mode) | permissions
            path = tree.resolve(path, follow=node.is_directory or path == self.target)[0]
            tree.put(path, node)
            changed.add(path)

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
                put(path, node, self.permissions)
        return changed


def _look_up(tree: FileTree, owner: str) -> tuple[int, int]:
    """As in Docker, a user with no group gives its own number to the group."""

    def number(word: str, table: str) -> int:
        if re.fullmatch("[0-9]{1,9}", word):
            return int(word)
        node = tree.get(table)
        text = node.read().decode(errors="replace") if node else ""
        if match := re.search(f"^{re.escape(word)}:[^:]*:([0-9]{{1,9}}):", text, re.MULTILINE):
            return int(match[1])
        if word != "root":
            raise ImageError(f"the image's {table} has no {word!r:.80}")
        return 0

    user, _, group = owner.partition(":")
    uid = number(user, "/etc/passwd")
    return uid, number(group, "/etc/group") if group else uid


class Run(NamedTuple):
    """A command that runs on a machine."""

    where: str
    words: tuple[str, ...]
    profile: Profile
    script: str = ""  # goes to SCRIPT_PATH first

    @property
    def key(self) -> object:
        return self[1:]

    def apply(self, client: GuestClient, proxy: dict[str, str]) -> None:
        client.unpack([(SCRIPT_PATH, Node.file(self.script.encode(), 0o755))])
        client.set_profile(self.profile.with_variables(proxy))
        # It also ends whatever the last step left running.
        client.start_shell(startup_files=False)
        reply = client.run(f"(exec {shlex.join(self.words)})", RUN_TIMEOUT, _OUTPUT_BYTES)
        if reply.timed_out:
            raise ImageError(f"it took more than {RUN_TIMEOUT} s:\n{reply.text}".rstrip())
        if reply.status:
            hint = (
                "\nIt seems to need the network: open its hosts for the build in allowed_domains."
            )
            output = reply.text.rstrip() + (hint if looks_offline(reply.text) else "")
            raise ImageError(f"it exited with status {reply.status}:\n{output}")
