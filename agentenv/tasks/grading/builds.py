"""Finds the files that a verifier's build makes, which it must not take from the policy.

A build skips a file that is newer than its sources, so a forged one would be graded in their place.
"""

import functools
import posixpath
import re
import shlex
from collections.abc import Callable, Collection, Iterable

from agentenv.errors import TaskError
from agentenv.machines.guest.api import describe_exit
from agentenv.machines.guest.client import GuestClient
from agentenv.machines.guest.copying import list_tree
from agentenv.tasks.grading.harness import Harness, Role, Versions
from agentenv.tasks.task import Task, conventions_of

_BUILD_TOOL = re.compile(
    r"(?<![\w.-])(g?make|cmake|ninja|meson|cargo|mvnw?|gradlew?|ant|javac|tsc|build_ext)(?![\w./-])"
)
_SCRIPT = re.compile(r"\.sh\b|/tests|\./(run|test|check|build)|\b(npm|yarn|pytest|python|bats)")
_MAKEFILES = ("GNUmakefile", "makefile", "Makefile")

# This prints make's rules and runs none. Before them come the files dated in the future.
_ASK_MAKE = """cd {} && command -v make >/dev/null || exit 0
find . -xdev -newermt now -printf '#future %p\\n' 2>/dev/null
LC_ALL=C make --print-data-base --question .DEFAULT 2>/dev/null"""
_MAX_RULES_BYTES = 32 << 20
_PATHS_AT_ONCE = 256
_RULE = re.compile(r"^([^#\t:=\n]+)::?([^=|\n]*)(?:\|.*)?$", re.MULTILINE)


class _Makefile:
    """The rules that make reads in a folder of the clean machine. Their paths are absolute."""

    def __init__(self, folder: str, printed: str) -> None:
        def paths(words: str) -> list[str]:
            return [posixpath.normpath(posixpath.join(folder, word)) for word in words.split()]

        self.future = paths(" ".join(re.findall(r"^#future (\S+)$", printed, re.MULTILINE)))
        lists = re.findall(r"^MAKEFILE_LIST :?= (.*)", printed, re.MULTILINE)
        self.included = {*paths(" ".join(lists))}
        self.targets: dict[str, list[str]] = {}
        self.patterns: list[tuple[str, str, list[str]]] = []
        self._more_inputs: dict[str, list[str]] = {}
        for block in printed.partition("\n# Implicit Rules\n")[2].split("\n\n"):
            if not (rule := _RULE.search(block)) or "#  Phony target" in block:
                continue
            inputs, has_recipe = paths(rule[2]), " to execute (" in block
            for target in paths(rule[1]):
                if "%" in target:
                    if has_recipe and inputs and "%" in inputs[0]:
                        before, _, after = target.partition("%")
                        self.patterns.append((before, after, inputs))
                elif "# Not a target" in block:
                    if "File does not exist" in block:  # make looked for it, to include it.
                        self.included.add(target)
                elif has_recipe or "." not in posixpath.basename(target):
                    self.targets[target] = inputs
                else:
                    self._more_inputs[target] = inputs

    def inputs_of(self, path: str, exists: Callable[[str], bool]) -> list[str] | None:
        """None unless a rule makes it."""
        if path in self.targets:
            return self.targets[path]
        for before, after, inputs in self.patterns:
            if path.endswith(after) and path.startswith(before):
                stem = path.removeprefix(before).removesuffix(after)
                sources = [each.replace("%", stem, 1) for each in inputs]
                if exists(sources[0]) or sources[0] in self.targets:
                    return sources + self._more_inputs.get(path, [])
        return None


class Build:
    """What the verifier may build on the clean machine."""

    def __init__(self, task: Task, harness: Harness, clean: GuestClient) -> None:
        self._task, self._harness, self._clean = task, harness, clean
        # In a repository, git says which files are made by builds.
        script = "" if conventions_of(task).repository else task.verify
        self.is_certain = bool(_BUILD_TOOL.search(script))
        # A verifier that builds nothing runs what the policy has built.
        self.is_possible = harness.is_kept_apart and bool(self.is_certain or _SCRIPT.search(script))
        self._makefiles: dict[str, list[_Makefile]] = {}  # of each folder and those above it

    def _is_file(self, path: str) -> bool:
        """Among the artifacts on the clean machine."""
        return bool((entry := self._harness.original(path)) and not entry.is_folder)

    @functools.cached_property
    def _files(self) -> list[str]:
        trees = (tree.walk(top) for top, tree in self._harness.originals.items() if tree)
        return [path for tree in trees for path, entry in tree if not entry.is_folder]

    def role_of(self, here: Versions) -> Role:
        """For a changed path that looks like the policy's work."""
        if not self.is_possible or here.path in self._task.artifacts:
            return Role.WORK
        is_folder = bool(here.new and here.new.is_folder)
        for makefile in (makefiles := self._makefiles_for(here.path)):
            is_included = here.path in makefile.included
            if here.name.endswith(".d") and not is_folder and (is_included or not here.old):
                return Role.OUTPUT  # The compiler writes these for make to include.
            if is_included:
                return Role.HARNESS
            inputs = makefile.inputs_of(here.path, self._is_file)
            if inputs and not is_folder:
                return Role.OUTPUT
            # With a file called `check`, `make check` has nothing to do.
            is_target = here.path in makefile.targets or (inputs and "." in here.name)
            if is_target and (is_folder or not here.old):
                return Role.HARNESS
        is_compiled = any(entry and entry.is_compiled for entry in (here.new, here.old))
        return Role.OUTPUT if is_compiled and (self.is_certain or makefiles) else Role.WORK

    def made_from(self, removed: Collection[str]) -> set[str]:
        """The files that make built from these, which it would not see to be out of date."""
        users: dict[str, list[str]] = {}
        for makefile in {each for path in removed for each in self._makefiles_for(path)}:
            for path in self._files:
                for source in makefile.inputs_of(path, self._is_file) or ():
                    users.setdefault(source, []).append(path)
        stale, pending = set(), list(removed)
        while pending:
            stale.update(found := users.pop(pending.pop(), []))
            pending += found
        return stale

    def date_back(self, changed: Iterable[str]) -> None:
        """Give the present time to output from the future, or no rebuilt input would be newer."""
        folders = {posixpath.dirname(path): path for path in changed}
        for makefile in {each for path in folders.values() for each in self._makefiles_for(path)}:
            made = [path for path in makefile.future if makefile.inputs_of(path, self._is_file)]
            for start in range(0, len(made), _PATHS_AT_ONCE):
                script = shlex.join(["touch", "-c", *made[start : start + _PATHS_AT_ONCE]])
                self._clean.run(script, self._task.verify_timeout, 4096, trusted=True)

    def _makefiles_for(self, path: str) -> list[_Makefile]:
        if not self.is_possible:
            return []
        folders = posixpath.dirname(path), self._harness.workdir
        return list(dict.fromkeys(each for f in folders for each in self._makefiles_from(f)))

    def _makefiles_from(self, folder: str) -> list[_Makefile]:
        if folder not in self._makefiles:
            above = [] if folder == "/" else self._makefiles_from(posixpath.dirname(folder))
            paths = [posixpath.join(folder, name) for name in _MAKEFILES]
            if self._harness.artifact_of(folder):
                has_one = any(map(self._is_file, paths))
            else:
                has_one = any(list_tree(self._clean, path) for path in paths)
            self._makefiles[folder] = [self._ask_make(folder), *above] if has_one else above
        return self._makefiles[folder]

    def _ask_make(self, folder: str) -> _Makefile:
        script, timeout = _ASK_MAKE.format(shlex.quote(folder)), self._task.verify_timeout
        reply = self._clean.run(script, timeout, _MAX_RULES_BYTES, trusted=True)
        if reply.timed_out:
            raise TaskError(f"Reading the Makefile in {folder} {describe_exit(reply, timeout)}")
        return _Makefile(folder, reply.data.decode(errors="surrogateescape"))
