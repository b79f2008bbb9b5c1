"""Finds the tasks in a folder, and reads each only when it is wanted."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self, overload

from agentenv import config
from agentenv._filetree import MAX_DEPTH
from agentenv._text_files import TABLE_SUFFIXES, read_table
from agentenv.errors import AgentEnvError, ArgumentError, TaskError
from agentenv.tasks.harbor import is_harbor_task, read_harbor_task
from agentenv.tasks.task import Task
from agentenv.tasks.task_file import read_task_file

MAX_ENTRIES = 2_000_000

_TASK_FILES = tuple(f"task{suffix}" for suffix in TABLE_SUFFIXES)
_NOT_TASKS = ("pyproject.toml", "dataset.toml", "node_modules")
_KEPT_TASKS = 1024


class TaskSet(Sequence[Task]):
    """Tasks in a fixed order, each read from its file when it is first wanted."""

    def __init__(self, files: dict[str, str], root: Path) -> None:
        self._root = root
        self._files = files  # by name
        self._names = list(files)
        self._loaded: dict[str, Task] = {}

    def __len__(self) -> int:
        return len(self._names)

    @overload
    def __getitem__(self, index: int) -> Task: ...
    @overload
    def __getitem__(self, index: slice) -> "TaskSet": ...
    def __getitem__(self, index: int | slice) -> "Task | TaskSet":
        if isinstance(index, slice):
            return self._only(self._names[index])
        return self._load(self._names[index])

    def _only(self, names: Iterable[str]) -> "TaskSet":
        return TaskSet({name: self._files[name] for name in names}, self._root)

    def _load(self, name: str) -> Task:
        if not (task := self._loaded.get(name)):
            if len(self._loaded) >= _KEPT_TASKS:
                self._loaded = {}
            task = self._loaded[name] = _read(Path(self._files[name]), name)
        return task

    def _find(self, name: str) -> Task:
        """By its path. Failing that, by a name that its file gives, which means reading them."""
        if name in self._files:
            return self._load(name)
        for other in self._names:
            with suppress(TaskError):
                if (task := self._load(other)).name == name:
                    return task
        raise ArgumentError(f"Unknown task {name!r}{config.suggest(name, self._names)}")

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return TaskSet, (self._files, self._root)

    def __repr__(self) -> str:
        return f"<{len(self):,} tasks>"


def name_at(tasks: Sequence[Task], index: int) -> str:
    """This reads no file, so it can name a task that fails to load."""
    return tasks._names[index] if isinstance(tasks, TaskSet) else tasks[index].name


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
