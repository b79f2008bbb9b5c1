"""An unfinished episode on disk: a file that gets a line as each step or sandbox call ends."""

import json
import os
import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from agentenv.errors import ArgumentError, host_errors

Entry = dict[str, Any]
"""A call has the key `call`, and a step `action`. Any other gives columns of the episode's own."""

_FOLDER = "unfinished"
_NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_CLOEXEC

_encode = json.JSONEncoder(check_circular=False).encode


def journal_path(folder: Path, record: str) -> Path:
    return folder / _FOLDER / f"{record}.jsonl"


def journal_paths(folder: Path) -> list[Path]:
    """Each writer's, in the order of their starts."""
    paths = folder.glob(f"{_FOLDER}/*.jsonl")
    return sorted(paths, key=lambda path: (path.stem.partition("-")[0], len(path.stem), path.stem))


@contextmanager
def naming_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, TypeError) as error:
        raise ArgumentError(f"{path} is damaged: {error!r}") from None


def read_journal(path: Path) -> Iterator[Entry]:
    """Nothing, if its episode has just finished. A line that a kill cut short is left out."""
    with suppress(FileNotFoundError), naming_damage(path), path.open("rb") as file:
        yield from (dict(json.loads(line)) for line in file if line.endswith(b"\n"))


class Journal:
    """Any thread may use it. What cannot be written now goes before the next entry."""

    def __init__(self, folder: Path, record: str) -> None:
        self._folder, self.record = folder, record
        self._lock = threading.Lock()
        self._fd, self._size, self._unwritten = -1, 0, b""
        self.is_closed = False
        self.is_wanted = False  # Otherwise it holds only a start, and goes when it is closed.

    def add(self, entries: Iterable[Entry]) -> None:
        lines = "".join([f"{_encode(entry)}\n" for entry in entries]).encode()
        with self._lock:
            if self.is_closed:
                return
            self._unwritten += lines
            try:
                self._create() if self._fd < 0 else self._flush(self._fd)
            except OSError:
                with host_errors(f"record to {self._folder}"):  # Entering it costs a microsecond.
                    raise

    def _flush(self, fd: int) -> None:
        while self._unwritten:
            written = os.pwrite(fd, self._unwritten, self._size)
            self._size, self._unwritten = self._size + written, self._unwritten[written:]

    def _create(self) -> None:
        """A loaded episode's file is replaced whole, and its last writer no longer reaches it."""
        path, content = journal_path(self._folder, self.record), self._unwritten
        draft = path.with_suffix(f".{os.getpid()}-{id(self)}") if path.exists() else path
        fd = os.open(draft, _NEW_FILE, 0o666)
        try:
            self._flush(fd)
            if draft != path:
                draft.replace(path)
        except BaseException:
            self._size, self._unwritten = 0, content
            os.close(fd)
            draft.unlink(missing_ok=True)
            raise
        self._fd, self._close_file = fd, weakref.finalize(self, os.close, fd)

    def close(self) -> None:
        with self._lock:
            was_open, self.is_closed = self._fd >= 0 and not self.is_closed, True
            if was_open:
                self._close_file()
                if not self.is_wanted:
                    with suppress(OSError):
                        journal_path(self._folder, self.record).unlink()
