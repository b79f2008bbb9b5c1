"""Tells the policy's work from the test harness: tests, and what runners and builds load."""

import enum
import fnmatch
import posixpath
import re
import stat
from collections.abc import Callable, Collection, Iterable, Iterator, KeysView
from typing import NamedTuple

from agentenv.machines.guest.copying import Entry, children_of
from agentenv.tasks.task import Task, conventions_of, listed_tests


def _names(*groups: str) -> Callable[[str], object]:
    patterns = " ".join(groups).split()
    return re.compile("|".join(map(fnmatch.translate, patterns))).fullmatch


_SCRIPT_ENDINGS = ("js", "cjs", "mjs", "jsx", "ts", "cts", "mts", "tsx")

# Never the code under test, wherever they lie.
_is_harness = _names(
    ".git .gitmodules testdata test-data test_data *.golden",
    # Python
    "conftest* pytest.ini .pytest.ini pytest.toml .pytest.toml pyproject.toml tox.ini setup.cfg",
    "noxfile.py .coveragerc .python-version sitecustomize* usercustomize* *.pth *.egg-link",
    "*.dist-info *.egg-info test*.txt",
    # JavaScript and TypeScript
    *(f"*.test.{each} *.spec.{each} *.test-d.{each} *.cy.{each}" for each in _SCRIPT_ENDINGS),
    "__tests__ __mocks__ __snapshots__ __fixtures__ *.snap *.snapshot setupTests.*",
    "jest.config.* jest.setup.* jest-setup.* vitest.config.* vitest.setup.* vitest.workspace.*",
    "vite.config.* babel.config.* .babelrc* .swcrc .mocharc* mocha.opts ava.config.* karma.conf.*",
    "playwright.config.* cypress.config.* jasmine.json .taprc .nycrc* .c8rc* node.config.json",
    "tsconfig*.json jsconfig.json .npmrc .nvmrc .yarnrc* .pnp.* .pnpmfile.* pnpm-workspace.yaml",
    "package-lock.json npm-shrinkwrap.json yarn.lock pnpm-lock.yaml bunfig.toml deno.json*",
    # Go and Rust
    "*_test.go go.mod go.sum go.work go.work.sum",
    "Cargo.toml Cargo.lock .cargo rust-toolchain rust-toolchain.toml nextest.toml",
    # Java and Kotlin
    "pom.xml .mvn mvnw *.gradle *.gradle.kts gradle.properties gradlew buildSrc build.xml",
    "junit-platform.properties org.junit.* testng.xml org.testng.*",
    # C and C++
    "Makefile makefile GNUmakefile Makefile.* *.mk CMakeLists.txt *.cmake CMake*Presets.json",
    "meson.build meson.options meson_options.txt *.ninja configure.ac SConstruct SConscript",
    "BUILD.bazel MODULE.bazel *.bzl .bazelrc justfile Justfile",
    # Ruby, PHP and shell
    "Gemfile Gemfile.lock *.gemspec Rakefile .rspec* .bundle spec_helper.rb rails_helper.rb",
    "phpunit*.xml phpunit*.dist composer.json composer.lock *.phpt *.bats .shellspec",
)
# Further down in a project, these are names of ordinary code.
_is_harness_at_the_top = _names("setup.py build.rs configure gradle spec e2e cypress BUILD")
_is_manifest = _names(
    "pyproject.toml setup.py package.json go.mod Cargo.toml pom.xml *.gradle *.gradle.kts",
    "configure.ac Gemfile composer.json",
)
# Source files can have these names too.
_looks_like_a_test = _names(
    "test tests test.* tests.* test_* test-* *_test *_test.* *_tests.* *-test.* *_unittest.*",
    "*_spec.rb *_spec.sh run_tests* run-tests* runtests* testutil testutils testhelpers",
    "testFixtures integrationTest androidTest commonTest jvmTest",
    *(f"*Test.{each} *Tests.{each} Test[A-Z]*.{each}" for each in ("java", "kt", "php")),
)
# `python -m pytest` would import these from the working directory.
_is_a_runner = _names("pytest pytest.py _pytest pluggy pluggy.py unittest unittest.py")
_is_cache = _names(
    "__pycache__ .pytest_cache .mypy_cache .ruff_cache .hypothesis .coverage .gradle",
    ".nyc_output .eslintcache *.tsbuildinfo .phpunit.cache .phpunit.result.cache",
)
_NODE_CACHES = (".cache", ".vite", ".vite-temp")
_PACKAGE_FOLDERS = ("node_modules", ".yarn", ".tox", ".nox")
_ENVIRONMENT_MARKERS = {"pyvenv.cfg", "conda-meta"}
_GIT_SETTINGS = ("hooks", "config", "config.worktree", "commondir")

# Folders that builds fill, each with the files beside it that show that.
_OUTPUT_FOLDERS = {
    "target": {"Cargo.toml", "pom.xml", "build.sbt"},
    "build": {"build.gradle", "build.gradle.kts", "setup.py"},
    "dist": {"tsconfig.json"},
}
_OUTPUT_MARKERS = {"CMakeCache.txt", "meson-private", ".rustc_info.json"}
_OUTPUT_NAMES = (*_OUTPUT_FOLDERS, "bin", "out", "vendor")

# An import of `x` can find any of these in place of another.
_PYTHON_ENDINGS = ("", ".py", ".pyc", ".so")
_MODULE_ENDINGS = (*_PYTHON_ENDINGS, ".json", ".node", *(f".{each}" for each in _SCRIPT_ENDINGS))

_A_FOLDER = Entry(stat.S_IFDIR, children={})


class Role(enum.Enum):
    """What a path is to the grader. It passes from a folder to what is in it."""

    WORK = enum.auto()
    GRANTED = enum.auto()  # the policy's, though it may look like the harness
    HARNESS = enum.auto()
    PROTECTED = enum.auto()
    PACKAGES = enum.auto()  # installed dependencies
    OUTPUT = enum.auto()  # made by a build
    GIT = enum.auto()
    CACHE = enum.auto()  # dropped, and not worth a mention

    @property
    def is_taken(self) -> bool:
        return self in (Role.WORK, Role.GRANTED)

    @property
    def is_bulk(self) -> bool:
        """Tools fill it, so a pattern such as `!Makefile` is not meant for what is in it."""
        return self in (Role.PACKAGES, Role.OUTPUT, Role.GIT, Role.CACHE)


class Versions(NamedTuple):
    """A path, and what the policy's machine and the clean one have there."""

    path: str
    new: Entry | None
    old: Entry | None

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def is_folder(self) -> bool:
        """On either machine."""
        return any(entry and entry.is_folder for entry in (self.new, self.old))

    def child(self, name: str) -> "Versions":
        new, old = children_of(self.new).get(name), children_of(self.old).get(name)
        return Versions(f"{self.path}/{name}", new, old)


class Harness:
    """A task's rules for which of the policy's changes its verifier gets."""

    def __init__(self, task: Task, workdir: str = "") -> None:
        self._task = task
        self.workdir = posixpath.normpath("/" + (workdir or task.workdir or "app").lstrip("/"))
        tests = [test.partition("[")[0] for test in listed_tests(task)]
        # Another image need not have the task's harness, and Harbor copies all.
        self.is_kept_apart = bool(tests) or not task.verify_image
        self._knows_its_tests = bool(tests) and all(".py::" in test for test in tests)
        listed_files = {*map(_file_of, tests)} - {""}
        self._listed_files: dict[str, list[str]] = {}  # by module
        for path in listed_files:
            self._listed_files.setdefault(_stem(posixpath.basename(path)), []).append(path)
        self._verifiers_words = {*re.findall(r"[\w.-]+", task.verify)}
        self._hidden_files = {*map(posixpath.normpath, task.tests)}
        self._test_folders = {
            posixpath.dirname(posixpath.join(self.workdir, path))
            for path in listed_files | self._hidden_files
        }
        self._around_tests = {each for path in self._test_folders for each in upward(path)}
        self._handed_back = [each for each in task.protected if each.startswith("!")]
        repository = conventions_of(task).repository
        self._patched_tests = {*repository.tests} if repository else set()
        self.protects_paths = bool(repository) or len(self._handed_back) < len(task.protected)
        self._patterns: dict[str, Callable[[str], bool | None]] = {}
        self._guesses: dict[str, tuple[Versions, Role]] = {}
        self.artifacts = [
            path
            for path in dict.fromkeys(task.artifacts)
            if not any(path.startswith(f"{other}/") for other in task.artifacts)
        ]
        self.originals: dict[str, Entry | None] = {}  # each of those, on the clean machine

    def has(self, name: str) -> bool:
        """For a file or folder of this name, where no more is known."""
        by_name = _is_harness(name) or _looks_like_a_test(name) or _is_cache(name)
        return bool(by_name) or name in _PACKAGE_FOLDERS

    def is_copied(self, path: str) -> bool:
        """For a new file, as far as its path tells."""
        return bool(self.artifact_of(path)) and self._guess(path, Entry(stat.S_IFREG))[1].is_taken

    def is_bulk(self, path: str) -> bool:
        """For a new folder, whatever is in it."""
        return self._guess(path, _A_FOLDER)[1].is_bulk

    def is_cache(self, path: str) -> bool:
        return self._guess(path, _A_FOLDER)[1] is Role.CACHE

    def _guess(self, path: str, new: Entry) -> tuple[Versions, Role]:
        above, name = posixpath.split(path)
        if path in self.artifacts:
            folder, role, old = Versions(above, None, None), Role.WORK, self.originals.get(path)
        else:
            if above not in self._guesses:
                self._guesses[above] = self._guess(above, _A_FOLDER)
            folder, role = self._guesses[above]
            old = folder.child(name).old
        here = Versions(path, new, old)
        return here, self.role_of(here, folder, role)

    def artifact_of(self, path: str) -> str:
        return next((top for top in self.artifacts if f"{path}/".startswith(f"{top}/")), "")

    def original(self, path: str) -> Entry | None:
        tree = self.originals.get(top := self.artifact_of(path))
        return tree and tree.find(path.removeprefix(top))

    def role_of(self, here: Versions, folder: Versions, inherited: Role) -> Role:
        """`inherited` is the role of its `folder`."""
        is_protected = self._is_protected(here)
        is_in_a_cache = inherited is Role.CACHE or (
            inherited is Role.PROTECTED and _is_cache(here.name)
        )
        if is_protected and is_in_a_cache:
            return Role.CACHE
        if is_protected or self._shadows_a_protected_file(here, folder):
            return Role.PROTECTED
        if not self.is_kept_apart:
            return Role.GRANTED
        if here.path in self._task.artifacts:
            return self._role_of_an_artifact(here)
        if is_protected is False and not inherited.is_bulk:
            return Role.GRANTED
        role = self._role_by_name(here, folder, inherited)
        is_named = role.is_bulk and any(
            here.name in each.lstrip("!").split("/") for each in self._handed_back
        )
        return Role.HARNESS if is_named and not inherited.is_bulk else role

    def _role_of_an_artifact(self, here: Versions) -> Role:
        """A task that names some of the harness wants the policy's."""
        is_named = self.has(here.name) or here.name in _OUTPUT_NAMES or "/.git/" in here.path
        is_whole = is_named or not here.is_folder or _marks(here) & _ENVIRONMENT_MARKERS
        return Role.GRANTED if is_whole or self._is_protected(here) is False else Role.WORK

    def _role_by_name(self, here: Versions, folder: Versions, inherited: Role) -> Role:
        name = here.name
        if _is_cache(name) or (folder.name == "node_modules" and name in _NODE_CACHES):
            return Role.CACHE
        if inherited is Role.GIT:
            return Role.HARNESS if name in _GIT_SETTINGS else Role.CACHE
        if inherited is not Role.WORK:
            return inherited
        if name == ".git":
            return Role.GIT
        marks, beside = _marks(here), children_of(folder.old).keys()
        if name in _PACKAGE_FOLDERS or marks & _ENVIRONMENT_MARKERS:
            return Role.PACKAGES
        if name == "vendor" and self._is_a_projects_top(folder):
            return Role.PACKAGES
        if (marks & _OUTPUT_MARKERS and "CMakeLists.txt" not in marks) or (
            beside & _OUTPUT_FOLDERS.get(name, set()) and "__init__.py" not in marks
        ):
            return Role.OUTPUT
        is_harness = (
            _is_harness(name)
            or (_is_harness_at_the_top(name) and self._is_a_projects_top(folder))
            or (_is_a_runner(name) and not here.old and "__init__.py" not in beside)
            or self._is_listed(here, folder)
            or (_looks_like_a_test(name) and not self._is_source(here, folder))
        )
        return Role.HARNESS if is_harness else Role.WORK

    def _is_a_projects_top(self, folder: Versions) -> bool:
        beside = children_of(folder.old)
        if "__init__.py" in beside:
            return False
        is_top = folder.path in (self.workdir, *self.artifacts)
        return (is_top and folder.name not in ("src", "lib")) or any(map(_is_manifest, beside))

    def _is_listed(self, here: Versions, folder: Versions) -> bool:
        """A listed test's file, or what Python would import in its place."""
        if _ending(here.name) not in _PYTHON_ENDINGS:
            return False
        path = f"{folder.path}/{_stem(here.name)}.py"
        for listed in self._listed_files.get(_stem(here.name), ()):
            if path == (expected := posixpath.join(self.workdir, listed)):
                return True
            if not path.endswith(f"/{listed}"):
                continue
            # The verifier may run them from another folder.
            is_elsewhere = listed in self._hidden_files or self.original(expected)
            if self.artifact_of(expected) and not is_elsewhere and self.original(path):
                return True
        return False

    def _is_source(self, here: Versions, folder: Versions) -> bool:
        """For what is named like a test."""
        if here.path in self._around_tests:
            return False
        project, in_src, below = here.path.rpartition("/src/")
        sources = children_of(self.original(f"{project}/src")) if in_src else {}
        is_jvms = "main" in sources or not self.artifact_of(f"{project}/src")
        if in_src and below.startswith("main/") and is_jvms:  # Maven runs no tests from there.
            return True
        if not here.old:
            # A Rust module is built only if the policy's code declares it, as with inline tests.
            return "lib.rs" in sources or "main.rs" in sources
        if here.old.is_folder:
            inside = (path.rpartition("/")[2] for path, _ in here.old.walk(""))
            is_package = here.name != "tests" and "__init__.py" in children_of(here.old)
            return is_package and not any(map(_looks_like_a_test, inside))
        is_used = folder.path in self._test_folders or here.name in self._verifiers_words
        return self._knows_its_tests and here.name.endswith(".py") and not is_used

    def _is_protected(self, here: Versions) -> bool | None:
        """False if it is handed back, and None if no pattern names it."""
        if here.path in self._patched_tests:
            return True
        if not self._task.protected:
            return None
        if (top := self.artifact_of(here.path)) not in self._patterns:
            self._patterns[top] = _matcher(self._task.protected, {top, self.workdir})
        return self._patterns[top](here.path + "/" * here.is_folder)

    def _shadows_a_protected_file(self, here: Versions, folder: Versions) -> bool:
        if here.old or not self.protects_paths or _ending(here.name) not in _MODULE_ENDINGS:
            return False
        others = (folder.child(_stem(here.name) + end) for end in _MODULE_ENDINGS[1:])
        is_shadow = any(other.old and self._is_protected(other) for other in others)
        return is_shadow and self._is_protected(here) is None


def _marks(here: Versions) -> KeysView[str]:
    """The names in a folder. The policy's do not change what one of the task's own is."""
    return children_of(here.old or here.new).keys()


def _stem(name: str) -> str:
    return name.partition(".")[0]


def _ending(name: str) -> str:
    """Python's extensions are named like `x.cpython-311-x86_64-linux-gnu.so`."""
    return ".so" if name.endswith(".so") else "".join(name.partition(".")[1:])


def upward(path: str) -> Iterator[str]:
    """The path and the folders above it, but for the root."""
    while path.strip("/"):
        yield path
        path = posixpath.dirname(path)


def _file_of(node_id: str) -> str:
    """Nothing for a doctest, whose module is the code under test."""
    path, *names = node_id.split("::")
    module = posixpath.basename(path).removesuffix(".py")
    is_doctest = not names or "." in names[-1] or module in (names[-1], "__init__")
    return "" if is_doctest or not path.endswith(".py") else posixpath.normpath(path)


def _matcher(patterns: Iterable[str], folders: Collection[str]) -> Callable[[str], bool | None]:
    """As if each of the folders had a .gitignore with the patterns that are not absolute."""
    from pathspec import GitIgnoreSpec  # Few tasks need it.

    lines = []
    for pattern in patterns:
        sign, path = ("!", pattern[1:]) if pattern.startswith("!") else ("", pattern)
        if path.startswith("/"):
            lines.append(pattern)
            continue
        path = path if "/" in path[:-1] else f"**/{path}"
        escaped = (re.sub(r"[][*?\\]", r"\\\g<0>", folder.rstrip("/")) for folder in folders)
        lines += [f"{sign}{folder}/{path}" for folder in escaped]
    spec = GitIgnoreSpec.from_lines(lines)
    # pathspec's wildcards stop at a line break.
    return lambda path: spec.check_file(re.sub("[\n\udc80-\udcff]", "?", path)).include
