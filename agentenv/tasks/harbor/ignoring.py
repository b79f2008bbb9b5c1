"""Leaves out of a Harbor task's tests and solutions what their `.harborignore` files name."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from agentenv._host.text_files import read_text
from agentenv.errors import ArgumentError

_IGNORE_FILE = ".harborignore"

_Rules = tuple[tuple[Path, Any], ...]  # each folder's patterns, the outermost first


def included_files(folder: Path) -> dict[str, Path]:
    """As a task's `files`. A folder that loses nothing is one entry."""
    return {str(path.relative_to(folder)): path for path in _included(folder, ())}


def _included(path: Path, rules: _Rules) -> Iterator[Path]:
    if not path.is_dir() or (rules and path.is_symlink()):
        yield from [path] if path.exists() else []
        return
    if not rules and not any(path.rglob(_IGNORE_FILE)):
        yield path
        return
    own = path / _IGNORE_FILE
    rules = (*rules, (path, _read_patterns(own)))
    children = sorted(path.iterdir())
    kept = [
        each
        for child in children
        if child != own and not _is_ignored(child, rules)
        for each in _included(child, rules)
    ]
    yield from [path] if kept == children else kept


def _read_patterns(file: Path) -> Any:
    from pathspec import GitIgnoreSpec  # Few tasks need it.

    try:
        return GitIgnoreSpec.from_lines(read_text(file).splitlines() if file.exists() else [])
    except (ValueError, re.error) as error:
        raise ArgumentError(f"{file}: {str(error).removeprefix(f'{file}: ')}") from None


def _is_ignored(path: Path, rules: _Rules) -> bool:
    """As in git, the innermost file that says anything of a path decides."""
    for folder, patterns in reversed(rules):
        name = f"{path.relative_to(folder)}{'/' if path.is_dir() else ''}"
        if (verdict := patterns.check_file(name).include) is not None:
            return bool(verdict)
    return False
