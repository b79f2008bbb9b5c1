"""Finds the tasks in a folder or in rows, reads each when it is wanted, and splits sets of them."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar, overload

from agentenv._host import config
from agentenv._host.filetree import MAX_DEPTH
from agentenv._host.lru import LruCache
from agentenv._host.text_files import TABLE_SUFFIXES, read_table
from agentenv.errors import AgentEnvError, ArgumentError, ArgumentTypeError, TaskError
from agentenv.tasks.harbor.reading import is_harbor_task, read_harbor_task
from agentenv.tasks.swe import sets
from agentenv.tasks.swe.rows import ROW_SUFFIXES, Rows, open_rows
from agentenv.tasks.task import Task
from agentenv.tasks.task_file import read_task_file

_Result = TypeVar("_Result")

MAX_ENTRIES = 2_000_000

_TASK_FILES = tuple(f"task{suffix}" for suffix in TABLE_SUFFIXES)
_NOT_TASKS = ("pyproject.toml", "dataset.toml", "node_modules")
_KEPT_TASKS = 1024


class _Folder(NamedTuple):
    path: Path

    def read(self, file: str, name: str) -> Task:
        path = Path(file)
        try:
            table = read_table(path)
            reader = read_harbor_task if is_harbor_task(path, table) else read_task_file
            return reader(table, path.parent, name)
        except (AgentEnvError, OSError) as error:
            raise TaskError(f"{path}: {str(error).removeprefix(f'{path}: ')}") from error


class RowSource(NamedTuple):
    """The rows of a public set, and the user's parsers for their logs."""

    rows: Rows
    parsers: sets.Parsers

    @property
    def path(self) -> Path | None:
        return self.rows.path

    def read(self, index: int, name: str) -> Task:
        return self._apply(sets.task_of, index)

    def places(self) -> dict[str, int]:
        """Each row's number, by its name."""
        rows, places = self.rows, dict[str, int]()
        for index, name in enumerate(rows.names):
            if (first := places.setdefault(name, index)) != index:
                raise TaskError(
                    f"{rows.place(index)}: instance_id {name!r:.200} is taken by "
                    f"{rows.place(first)}"
                )
        if not places:
            raise TaskError(f"{self.path or 'The set'} has no rows")
        self._apply(sets.check_set, 0)
        return places

    def _apply(self, function: Callable[..., _Result], index: int) -> _Result:
        row = self.rows.read(index)
        try:
            return function(row, self.parsers)
        except (ArgumentError, ArgumentTypeError, TaskError) as error:
            raise TaskError(f"{self.rows.place(index)}: {error}") from error


class TaskFiles:
    """Where each of a `TaskSet`'s tasks is in its source, and those that were read last."""

    def __init__(self, places: dict[str, Any], source: _Folder | RowSource | None) -> None:
        self.places, self.source, self.names = places, source, list(places)
        self.loaded: LruCache[str, Task] = LruCache(_KEPT_TASKS)
        self._declared: dict[str, str] = {}  # the names that files give themselves
        self._indexed = len(places) if isinstance(source, RowSource) else 0

    def load(self, name: str) -> Task:
        if not (task := self.loaded.get(name)):
            assert self.source
            self.loaded.put(name, task := self.source.read(self.places[name], name))
        return task

    def find(self, name: str) -> Task:
        """By its path. Failing that, by a name that its file gives, for which each is read once."""
        while name not in self.places and name not in self._declared:
            if (index := self._indexed) == len(self.names):
                raise ArgumentError(f"Unknown task {name!r}{config.suggest(name, self.names)}")
            with suppress(TaskError):
                self._declared.setdefault(self.load(self.names[index]).name, self.names[index])
            self._indexed = index + 1
        return self.load(name if name in self.places else self._declared[name])

    def only(self, names: Iterable[str]) -> "TaskSet":
        return TaskSet({name: self.places[name] for name in names}, self.source)


class TaskSet(Sequence[Task]):
    """Tasks in a fixed order, each read when it is first wanted."""

    def __init__(self, places: dict[str, Any], source: _Folder | RowSource | None) -> None:
        self._files = TaskFiles(places, source)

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
        return TaskSet, (self._files.places, self._files.source)

    def __repr__(self) -> str:
        return f"<{len(self):,} tasks>"


def files_of(tasks: object) -> TaskFiles | None:
    """Nothing, unless they come from `load_tasks`."""
    return tasks._files if isinstance(tasks, TaskSet) else None  # noqa: SLF001 (kept off the class)


def name_at(tasks: Sequence[Task], index: int) -> str:
    """This reads no file, so it can name a task that fails to load."""
    return files.names[index] if (files := files_of(tasks)) else tasks[index].name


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


def is_rows_file(path: Path) -> bool:
    return path.suffix.lower() in ROW_SUFFIXES and not path.is_dir()


def load_tasks(
    path: config.StrPath | Iterable[Mapping[str, Any]], *, parsers: object = None
) -> Sequence[Task]:
    """One task, or all below a folder, sorted by path: our TOML or YAML, or Harbor's layout. Or
    the rows of a public coding set, from JSONL, Parquet or any iterable of dicts.

    This only lists them. A task is read, and may raise `TaskError`, when it is first used.
    `parsers` is a module with the log parsers that no package has.
    """
    if isinstance(parsers, str | os.PathLike):
        raise ArgumentTypeError(f"parsers must be a module: import {parsers!r:.80} first")
    if isinstance(path, Iterable) and not isinstance(path, str | bytes | Mapping):
        source = RowSource(open_rows(path), sets.Parsers(parsers))
        return TaskSet(source.places(), source)
    root = Path(os.path.normpath(config.as_path("path", path)))
    if is_rows_file(root):
        source = RowSource(open_rows(root), sets.Parsers(parsers))
        return TaskSet(source.places(), source)
    if root.is_file():
        if root.suffix.lower() not in TABLE_SUFFIXES:
            endings = ".toml, .yaml or .yml, or in .jsonl or .parquet for rows"
            raise TaskError(f"{root} is no task file: its name must end in {endings}")
        name = root.parent.name if root.name in _TASK_FILES else root.stem
        return TaskSet({name: str(root)}, _Folder(root))
    files: dict[str, str] = {}
    for name, file in sorted(_walk(str(root))):
        if files.setdefault(name, file) != file:
            raise TaskError(f"{files[name]} and {file} would both be the task {name!r}")
    if not files:
        raise TaskError(f"{root} holds no task: no .toml or .yaml file, and no Harbor folder")
    return TaskSet(files, _Folder(root))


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
