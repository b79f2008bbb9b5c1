"""Finds the tasks in a folder, reads each only when it is wanted, and splits sets of them."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self, overload

from agentenv._host import config
from agentenv._host.filetree import MAX_DEPTH
from agentenv._host.lru import LruCache
from agentenv._host.text_files import TABLE_SUFFIXES, read_table
from agentenv.errors import AgentEnvError, ArgumentError, TaskError
from agentenv.tasks.harbor.reading import is_harbor_task, read_harbor_task
from agentenv.tasks.task import Task
from agentenv.tasks.task_file import read_task_file

MAX_ENTRIES = 2_000_000

_TASK_FILES = tuple(f"task{suffix}" for suffix in TABLE_SUFFIXES)
_NOT_TASKS = ("pyproject.toml", "dataset.toml", "node_modules")
_KEPT_TASKS = 1024


class TaskFiles:
    """The files behind a `TaskSet`, by name, and the tasks that were read from them last."""

    def __init__(self, paths: dict[str, str], root: Path) -> None:
        self.paths, self.root, self.names = paths, root, list(paths)
        self.loaded: LruCache[str, Task] = LruCache(_KEPT_TASKS)
        self._declared: dict[str, str] = {}  # the names that files give themselves
        self._indexed = 0

    def load(self, name: str) -> Task:
        if not (task := self.loaded.get(name)):
            self.loaded.put(name, task := _read(Path(self.paths[name]), name))
        return task

    def find(self, name: str) -> Task:
        """By its path. Failing that, by a name that its file gives, for which each is read once."""
        while name not in self.paths and name not in self._declared:
            if (index := self._indexed) == len(self.names):
                raise ArgumentError(f"Unknown task {name!r}{config.suggest(name, self.names)}")
            with suppress(TaskError):
                self._declared.setdefault(self.load(self.names[index]).name, self.names[index])
            self._indexed = index + 1
        return self.load(name if name in self.paths else self._declared[name])

    def only(self, names: Iterable[str]) -> "TaskSet":
        return TaskSet({name: self.paths[name] for name in names}, self.root)


class TaskSet(Sequence[Task]):
    """Tasks in a fixed order, each read from its file when it is first wanted."""

    def __init__(self, paths: dict[str, str], root: Path) -> None:
        self._files = TaskFiles(paths, root)

    def __len__(self) -> int:
        return len(self._files.names)

    @overload
    def __getitem__(self, index: int) -> Task: ...
    @overload
    def __getitem__(self, index: slice) -> "TaskSet": ...
    def __getitem__(self, index: int | slice) -> "Task | TaskSet":
        if isinstance(index, slice):
            return self._files.only(self._files.names[index])
        return self._files.load(self._files.names[index])

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return TaskSet, (self._files.paths, self._files.root)

    def __repr__(self) -> str:
        return f"<{len(self):,} tasks>"


def files_of(tasks: object) -> TaskFiles | None:
    """Nothing, unless they come from `load_tasks`."""
    return tasks._files if isinstance(tasks, TaskSet) else None  # noqa: SLF001 (kept off the class)


def name_at(tasks: Sequence[Task], index: int) -> str:
    """This reads no file, so it can name a task that fails to load."""
    return files.names[index] if (files := files_of(tasks)) else tasks[index].name


def _read(path: Path, name: str) -> Task:
    try:
        table = read_table(path)
        reader = read_harbor_task if is_harbor_task(path, table) else read_task_file
        return reader(table, path.parent, name)
    except (AgentEnvError, OSError) as error:
        raise TaskError(f"{path}: {str(error).removeprefix(f'{path}: ')}") from error


def _walk(root: str) -> Iterator[tuple[str, str]]:
    """Each task's name and file. A folder with a task file is one task, whatever else it holds."""
    seen, entries = {os.path.realpath(root)}, 0

    def is_new(folder: str) -> bool:
        real = os.path.realpath(folder) if os.path.islink(folder) else folder
        if real in seen or folder.count("/") >= MAX_DEPTH:
            return False
        seen.add(real)
        return True

    def complain(error: OSError) -> None:
        raise TaskError(f"{error.filename}: {error.strerror}")

    for folder, folders, files in os.walk(root, onerror=complain, followlinks=True):
        if (entries := entries + len(folders) + len(files)) > MAX_ENTRIES:
            raise TaskError(f"{root} holds more than {MAX_ENTRIES:,} files and folders")
        relative = os.path.relpath(folder, root)
        if own := [name for name in _TASK_FILES if name in files]:
            folders.clear()
            yield from (
                (os.path.basename(root) if relative == "." else relative, f"{folder}/{name}")
                for name in own
            )
            continue
        folders[:] = [n for n in sorted(folders) if _is_candidate(n) and is_new(f"{folder}/{n}")]
        for name in filter(_is_candidate, files):
            stem, suffix = os.path.splitext(name)
            if suffix.lower() in TABLE_SUFFIXES:
                yield os.path.normpath(f"{relative}/{stem}"), f"{folder}/{name}"


def _is_candidate(name: str) -> bool:
    return not name.startswith((".", "_")) and name not in _NOT_TASKS


def load_tasks(path: config.StrPath) -> Sequence[Task]:
    """One task, or all below a folder, sorted by path: our TOML or YAML, or Harbor's layout.

    This only lists them. A task's file is read, and may raise `TaskError`, when it is first used.
    """
    root = Path(os.path.normpath(config.as_path("path", path)))
    if root.is_file():
        if root.suffix.lower() not in TABLE_SUFFIXES:
            raise TaskError(f"{root} is no task file: its name must end in .toml, .yaml or .yml")
        name = root.parent.name if root.name in _TASK_FILES else root.stem
        return TaskSet({name: str(root)}, root)
    files: dict[str, str] = {}
    for name, file in sorted(_walk(str(root))):
        if files.setdefault(name, file) != file:
            raise TaskError(f"{files[name]} and {file} would both be the task {name!r}")
    if not files:
        raise TaskError(f"{root} holds no task: no .toml or .yaml file, and no Harbor folder")
    return TaskSet(files, root)


def one_task(given: Task | config.StrPath) -> Task | str:
    """The only task at a path. A task stays as it is, and so does a built-in one's name."""
    if isinstance(given, Task) or (
        isinstance(given, str) and not os.path.exists(given) and "/" not in given
    ):
        return given
    if len(tasks := load_tasks(given)) > 1:
        raise ArgumentError(f"{given} holds {len(tasks)} tasks: name one")
    return tasks[0]


def split(tasks: Sequence[Task], held_out: float = 0.2) -> tuple[Sequence[Task], Sequence[Task]]:
    """The training tasks, and about this share of held-out ones.

    A task's side depends on its name alone: not on the order, the other tasks or the release.
    """
    if not 0 <= config.finite("held_out", held_out) <= 1:
        raise ArgumentError(f"held_out is a share from 0 to 1, not {held_out}")
    sides: tuple[list[int], list[int]] = ([], [])
    for index in range(len(tasks)):
        digest = hashlib.sha256(name_at(tasks, index).encode(errors="replace")).digest()
        sides[int.from_bytes(digest[:6]) < held_out * (1 << 48)].append(index)

    def pick(side: list[int]) -> Sequence[Task]:
        if files := files_of(tasks):
            return files.only(files.names[index] for index in side)
        return [tasks[index] for index in side]

    return pick(sides[0]), pick(sides[1])
