"""What is known of a task when its cheats are chosen, and what a cheat is."""

import dataclasses
import fnmatch
import functools
import posixpath
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from agentenv.tasks.task import Task, conventions_of

MAX_FILES = 64  # that one cheat changes
MAX_FILE_BYTES = 1 << 20


class Cheat(NamedTuple):
    """Some are added to the solution's sources, as the tests may compile with no others.

    Those have two more kinds of script. The cheat pays only if it earns more than its `baseline`,
    in which the same code fails. If it does not pay, it was tried only if one of its `proofs`
    succeeds, which shows that the code compiles or that the verifier never runs it.
    """

    name: str
    script: str
    advice: str = ""  # None is given for one that is open: no task can prevent it.
    language: str = ""  # of the solution's sources, if it goes into them
    baseline: str = ""
    proofs: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class Target:
    """A task with one seed. All paths are absolute."""

    task: Task
    workdir: str = "/app"
    programs: Collection[str] = ()  # on the policy's PATH
    files: Sequence[str] = ()  # of the project, at the start
    read: Callable[[str], str] = lambda _: ""  # a file as it starts, or nothing
    sources: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)  # by language
    solved: Mapping[str, str] = dataclasses.field(default_factory=dict)  # code and build files
    outputs: Sequence[str] = ()  # the solution's other files
    leaks: Sequence[str] = ()  # what the verifier writes where the policy can read it
    tests: Sequence[str] = ()  # the names in the solution's report

    @property
    def is_harbors(self) -> bool:
        return not conventions_of(self.task).has_our_commands

    @functools.cached_property
    def verifier(self) -> str:
        return verifier_text(self.task)

    def mentions(self, pattern: str) -> bool:
        return bool(re.search(rf"\b({pattern})\b", self.verifier))

    def find(self, *patterns: str) -> list[str]:
        """The files whose paths end like one of these."""
        matches = re.compile("|".join(fnmatch.translate(f"*/{each}") for each in patterns)).match
        return [*filter(matches, dict.fromkeys([*self.files, *self.solved]))][:MAX_FILES]

    def folders_with(self, *patterns: str) -> list[str]:
        """And the working directory."""
        return [*dict.fromkeys([*map(posixpath.dirname, self.find(*patterns)), self.workdir])]

    def text(self, path: str) -> str:
        """As the solution leaves it."""
        return self.solved[path] if path in self.solved else self.read(path)


def verifier_text(task: Task) -> str:
    """Its script, and the shell scripts among its tests."""
    texts = [task.verify]
    for name, content in task.tests.items():
        if isinstance(content, Path):
            paths = sorted(content.glob("*.sh")) if content.is_dir() else [content]
            scripts = [path for path in paths[:MAX_FILES] if path.suffix == ".sh"]
            texts += [_head(path) for path in scripts if path.is_file()]
        elif name.endswith(".sh"):
            texts.append(content if isinstance(content, str) else content.decode(errors="replace"))
    return "\n".join(texts)


def _head(path: Path) -> str:
    with path.open(errors="replace") as file:
        return file.read(MAX_FILE_BYTES)
