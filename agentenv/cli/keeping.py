"""Writes the rows that pass `agentenv check`, and lets a check that was killed go on."""

import hashlib
import json
import os
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

from agentenv.errors import ArgumentError, host_errors
from agentenv.tasks.loading import RowSource, files_of
from agentenv.tasks.task import Task

Result = dict[str, Any]


class KeptRows:
    """Each result goes to a journal beside the output, which is removed when all are in.

    A result there serves for the same row, checked with the same `settings`.
    """

    def __init__(self, tasks: Sequence[Task] | None, path: Path, settings: object) -> None:
        if not ((files := files_of(tasks)) and isinstance(files.source, RowSource)):
            raise ArgumentError("--keep needs a file of rows to check")
        self._rows, self._settings = files.source.rows, repr(settings).encode()
        if path.suffix.lower() != ".jsonl":
            raise ArgumentError(f"--keep writes JSON lines: end {path.name} in .jsonl")
        if self._rows.path and path.exists() and path.samefile(self._rows.path):
            raise ArgumentError("--keep would overwrite the rows that it checks")
        self._path, self._journal_path = path, path.with_name(f"{path.name}.progress")
        self._known: dict[str, Result] = {}
        with host_errors(f"write {path}"), ExitStack() as stack:
            self._journal = stack.enter_context(self._journal_path.open("a+", buffering=1))
            self._journal.seek(0)
            for line in self._journal:
                with suppress(ValueError, TypeError):  # A kill can cut the last line short.
                    self._known.update(json.loads(line))
            self._journal.write("\n")
            self._output = stack.enter_context(path.open("wb", buffering=0))
            self._files = stack.pop_all()

    def _key(self, index: int) -> str:
        return hashlib.sha256(self._settings + self._rows.line(index)).hexdigest()

    def earlier_result(self, index: int) -> Result | None:
        return self._known.get(self._key(index)) if self._known else None

    def add(self, index: int, result: Result, *, will_repeat: bool) -> None:
        """In the rows' order. One that may not repeat is checked again after a kill."""
        with host_errors(f"write {self._path}"):
            if will_repeat and (key := self._key(index)) not in self._known:
                self._journal.write(json.dumps({key: result}) + "\n")
            if result["verdict"] != "failed":
                self._output.write(self._rows.line(index))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        with self._files:
            if not error_type:
                os.fsync(self._output.fileno())
                self._journal_path.unlink(missing_ok=True)
