"""The folder that a build copies from."""

import fnmatch
import posixpath
import re
from pathlib import Path

from agentenv._host.filetree import FileTree, Node, normalize_script
from agentenv._host.text_files import read_text
from agentenv.errors import ImageError
from agentenv.images.formats.archives import read_host_path


class Ignored:
    """The rules of a .dockerignore file. The last that matches a path, or a parent of it, wins."""

    def __init__(self, text: str) -> None:
        lines = [line.strip() for line in text.splitlines() if not line.startswith("#")]
        self._rules = [
            (line[0] == "!", _names(line.removeprefix("!").strip())) for line in lines if line
        ]
        self.has_exceptions = any(is_exception for is_exception, _ in self._rules)

    def hides(self, path: str) -> bool:
        names = _names(path)
        verdicts = (
            not keeps for keeps, pattern in reversed(self._rules) if _starts_like(names, pattern)
        )
        return next(verdicts, False)


def _names(path: str) -> list[str]:
    return posixpath.normpath(f"/{path}").strip("/").split("/")


def _starts_like(names: list[str], pattern: list[str]) -> bool:
    reached = {0}  # how many names the pattern so far can have used
    for part in pattern:
        if part == "**" and reached:
            reached = set(range(min(reached), len(names) + 1))
        else:
            reached = {at + 1 for at in reached if at < len(names) and _fits(names[at], part)}
    return bool(reached)


def _fits(name: str, part: str) -> bool:
    return fnmatch.fnmatchcase(name, part.replace("[^", "[!"))


def read_context(folder: Path, dockerfile: Path) -> FileTree:
    candidates = (dockerfile.with_name(f"{dockerfile.name}.dockerignore"), folder / ".dockerignore")
    ignored = Ignored(next((read_text(path) for path in candidates if path.is_file()), ""))
    root = read_host_path(folder, wanted=lambda p: ignored.has_exceptions or not ignored.hides(p))
    tree = FileTree(root)
    entries = list(tree.root.walk())[1:]
    for path, node in reversed(entries) if ignored.has_exceptions else ():
        if not node.children and ignored.hides(path):
            tree.remove(path)
    # A Dockerfile with Windows line ends tells of a checkout that gave them to every script.
    if b"\r\n" in dockerfile.read_bytes():
        for path, node in entries:
            if normalize_script(path, node):
                node.mode |= 0o111
    return tree


def find(tree: FileTree, pattern: str) -> list[tuple[str, Node]]:
    """What a source names, each with its last name. Only a pattern may name nothing."""
    names = _names(pattern)
    if node := tree.get("/".join(names)):
        return [(names[-1], node)]
    if not re.search(r"[*?[]", pattern):
        raise ImageError(f"{pattern!r:.200} is not among the files to copy from")
    found = [("", tree.root)]
    for part in names:
        paths = [
            f"{path}/{n}" for path, node in found for n in sorted(node.children) if _fits(n, part)
        ]
        found = [(path, node) for path in paths if (node := tree.get(path))]
    return [(posixpath.basename(path), node) for path, node in found]
