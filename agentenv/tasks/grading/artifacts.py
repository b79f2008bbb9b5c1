"""Copies a task's artifacts from the policy's machine to the one that grades them."""

import fnmatch
import posixpath
import re
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path

from agentenv._filetree import FileTree, Node, stays_inside
from agentenv._storage import OwnedDirectory
from agentenv.backends.client import GuestClient
from agentenv.errors import ImageError, MachineError, TaskError
from agentenv.tasks.task import Task, listed_tests

MAX_ARTIFACT_BYTES = 1 << 30

_BYTECODE = "__pycache__"
_HARNESS_PATTERNS = (
    *("test", "tests", "tests.py", "test_*", "test*.txt", "*_test", "*_test.*", "conftest*"),
    *("pytest.ini", ".pytest.ini", "pytest.toml", ".pytest.toml"),
    *("pyproject.toml", "tox.ini", "setup.cfg"),
    *("sitecustomize*", "usercustomize*", "*.pth", "*.dist-info", "*.egg-info", _BYTECODE),
)
_HARNESS_NAME = re.compile("|".join(map(fnmatch.translate, _HARNESS_PATTERNS)))
_ENVIRONMENT_MARKERS = ("pyvenv.cfg", "conda-meta")

_Change = tuple[str, Node | None]  # None for a removal


class ArtifactError(TaskError):
    """The policy has left artifacts that cannot be copied."""


class Harness:
    """A task's tests, and what pytest and Python load by themselves. The policy's is not used."""

    def __init__(self, task: Task) -> None:
        self._artifacts = task.artifacts
        self.released: Collection[str] = ()
        self.withheld: list[str] = []
        self.is_kept_apart = bool(listed_tests(task)) or not task.verify_image
        self._listed_modules = {*map(_module_of, listed_tests(task))} - {""}

    def has(self, name: str, *versions: Node | None) -> bool:
        """For a file or folder of this name."""
        if _HARNESS_NAME.fullmatch(name) or name.partition(".")[0] in self._listed_modules:
            return True
        return any(
            each and mark in each.children for each in versions for mark in _ENVIRONMENT_MARKERS
        )

    def applies_in(self, artifact: str) -> bool:
        """A task that names some of it as an artifact wants the policy's."""
        return self.is_kept_apart and not self.has(posixpath.basename(artifact))

    def is_copied(self, path: str) -> bool:
        for artifact in self._artifacts:
            if f"{path}/".startswith(f"{artifact}/"):
                names = path.removeprefix(artifact).split("/")[1:]
                if not (self.applies_in(artifact) and any(map(self.has, names))):
                    return True
        return False


def _module_of(node_id: str) -> str:
    """Nothing for a doctest, whose module is the code under test."""
    path, *names = node_id.partition("[")[0].split("::")
    module = posixpath.basename(path).removesuffix(".py")
    is_doctest = not names or "." in names[-1] or module in (names[-1], "__init__")
    return "" if is_doctest or not path.endswith(".py") else module


def copy_artifacts(
    task: Task, source: GuestClient, target: GuestClient, released: Collection[str] = ()
) -> list[str]:
    """Returns the paths of the policy's changes that were withheld, but for those `released`."""
    harness = Harness(task)
    harness.released = released
    with OwnedDirectory(Path(tempfile.gettempdir())) as spool:
        source.freeze()
        try:
            submitted = _download(task, source, spool.path / "submitted")
        except (ImageError, MachineError) as error:
            raise ArtifactError(f"The artifacts cannot be read: {error}") from None
        finally:
            source.thaw()  # If the machine itself has failed, this raises instead.
        original = _download(task, target, spool.path / "original") if harness.is_kept_apart else {}

        changes: list[_Change] = []
        for path, node in submitted.items():
            if not node and task.verify_image:
                continue  # That image need not be like the policy's, which may never have had it.
            if node and node.is_directory:
                node.mode |= 0o777  # The verifier may be any user.
            if not harness.is_kept_apart:
                changes.append((path, None))
            kept = harness if harness.applies_in(path) else None
            changes += _differences(path, node, original.get(path), kept, depth=-1)

        if sum(node.size for _, node in changes if node) > MAX_ARTIFACT_BYTES:
            raise ArtifactError(f"The artifacts are larger than {MAX_ARTIFACT_BYTES >> 30} GiB")
        for path, node in changes:
            if not node:
                target.remove(path)
                continue
            node.mode &= ~0o6000
            if task.verify_image:  # Its accounts are others.
                node.uid = node.gid = 0
        target.upload((path, node) for path, node in changes if node)
    return sorted(harness.withheld)


def _download(task: Task, guest: GuestClient, spool: Path) -> dict[str, Node | None]:
    """Each artifact, unless it is a symlink or lies behind one."""
    tree, found = FileTree(), {}
    for path in task.artifacts:
        guest.download(tree, spool, MAX_ARTIFACT_BYTES, path)
    for path in task.artifacts:
        real_path, node = tree.resolve(path)
        is_plain = node and real_path == path and (node.is_file or node.is_directory)
        found[path] = node if is_plain else None
    return found


def _differences(
    path: str, new: Node | None, old: Node | None, kept: Harness | None, depth: int
) -> Iterator[_Change]:
    """What turns `old` into `new`, but for what is `kept`. It lies below `depth` folders."""
    if new and old and not new.is_directory and _is_same(new, old):
        return
    if new and not _is_harmless(new, depth):
        new = None
    if old and not (old.is_directory and (new.is_directory if new else _holds(old, kept))):
        yield path, None
        old = None
    if new and not old:
        yield path, new
    ours, theirs = (old.children if old else {}), (new.children if new else {})
    changes: list[_Change] = []
    for name in sorted({*ours, *theirs}):
        child = (f"{path}/{name}", theirs.get(name), ours.get(name))
        if not (kept and kept.has(name, *child[1:])):
            changes += _differences(*child, kept, depth + 1)
        elif child[0] in kept.released:
            changes += _differences(*child, None, depth + 1)
        elif name != _BYTECODE and any(_differences(*child, None, depth + 1)):
            kept.withheld.append(child[0])
    # Python would miss an edit that kept the file's size and second.
    if changes and kept and _BYTECODE in ours:
        yield f"{path}/{_BYTECODE}", None
    yield from changes


def _is_same(new: Node, old: Node) -> bool:
    return new.size == old.size and new.digest() == old.digest()


def _is_harmless(node: Node, depth: int) -> bool:
    """A symlink that leads out could lead to the verifier's own files."""
    return (
        node.is_file or node.is_directory or (node.is_symlink and stays_inside(node.target, depth))
    )


def _holds(directory: Node, kept: Harness | None) -> bool:
    return kept is not None and any(
        name != _BYTECODE and (kept.has(name, child) or _holds(child, kept))
        for name, child in directory.children.items()
    )
