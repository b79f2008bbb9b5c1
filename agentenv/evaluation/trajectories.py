"""Recordings on disk. docs/evaluation.md describes the format."""

import fcntl
import hashlib
import heapq
import io
import itertools
import json
import math
import os
import re
import secrets
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, SupportsFloat

import numpy as np

from agentenv._host.storage import write_whole
from agentenv.errors import ArgumentError, UsageError, host_errors, needs_extra
from agentenv.evaluation.earlier_records import EarlierRecords, Location
from agentenv.evaluation.journals import Journal

FORMAT = 2  # A new column changes it only if earlier releases would misread the rows.
NO_EXIT_CODE = -1

Row = dict[str, Any]

FRAME_NAME = re.compile(r"frames/[0-9a-f]{32}\.png")

_HEADER = "recording.json"

# What stands in for the columns that earlier releases did not write.
_LATER_COLUMNS = {
    "record": "",
    "episode_id": "",
    "first_step": 0,
    "patch": "",
    "group": "",
    "reward_reason": "",
    "reward_parts": "{}",
    "verifier_output": None,  # unknown, which is not the same as empty
    "tests": "{}",
}
_LATER_STEP_COLUMNS = {
    "exit_code": NO_EXIT_CODE,
    "reward_reason": "",
    "seconds": 0.0,
    "elapsed": 0.0,
    "calls": "[]",
}


def is_frame(value: Any) -> bool:
    is_picture = isinstance(value, np.ndarray) and value.dtype == np.uint8
    return is_picture and value.ndim == 3 and value.shape[2] in (3, 4)


def frame_name(frame: Any) -> str:
    digest = hashlib.sha256(repr(frame.shape).encode())
    digest.update(np.ascontiguousarray(frame).data)
    return f"frames/{digest.hexdigest()[:32]}.png"


def as_columns(name: str, value: Any, on_frame: Any = frame_name) -> Row:
    """Text stays as it is, and anything else becomes JSON, so that a column has one type."""

    def plain(item: Any) -> Any:
        if is_frame(item):
            return {"frame": on_frame(item)}
        if isinstance(item, np.ndarray | np.generic):
            return item.tolist()
        return dict(item) if isinstance(item, Mapping) else repr(item)

    is_text = isinstance(value, str) and (value.isascii() or _is_unicode(value))
    return {
        name: value if is_text else json.dumps(value, default=plain),
        f"{name}_is_json": not is_text,
    }


def _is_unicode(text: str) -> bool:
    """Arrow refuses a lone surrogate, even as an escape."""
    return text.encode(errors="replace").decode() == text


def from_columns(name: str, row: Row) -> Any:
    return json.loads(row[name]) if row[f"{name}_is_json"] else row[name]


class Writer:
    """Any thread may use it. Each writer has files of its own, so many can share a folder."""

    def __init__(self, folder: Path, about: Mapping[str, Any]) -> None:
        self.folder = folder
        self.id = secrets.token_hex(4)
        self.group_prefix = self.id  # A load brings that of the run which it continues.
        # Hugging Face takes the columns from the first file, and refuses a later one that has
        # more. Each release that adds a column adds a leading zero, to sort its files first.
        self._name = f"000{time.time_ns()}-{self.id}.jsonl"
        self._files: dict[str, BinaryIO] = {}
        self._lock = threading.RLock()
        self._is_closed = False
        self._numbers = itertools.count()
        self._journals: weakref.WeakSet[Journal] = weakref.WeakSet()
        self.earlier = EarlierRecords(folder)
        with host_errors(f"record to {folder}"):
            old = _check_same(folder, about) if (folder / _HEADER).exists() else {}
            for part in ("episodes", "unfinished", "scalars", "frames", "files"):
                (folder / part).mkdir(parents=True, exist_ok=True)
            if old.get("format") != FORMAT:
                header = json.dumps({**old, "format": FORMAT, **about}, indent=2)
                write_whole(folder / _HEADER, f"{header}\n")
            for path in (*folder.glob("episodes/*.jsonl"), *folder.glob("scalars/*.jsonl")):
                _drop_partial_line(path)

    def new_name(self) -> str:
        """For a record or a group. No other writer gives the same."""
        return f"{self.id}-{next(self._numbers)}"

    def journal(self, record: str) -> Journal:
        with self._lock:
            self._check_open()
            self._journals.add(journal := Journal(self.folder, record))
        return journal

    def _check_open(self) -> None:
        if self._is_closed:
            raise UsageError("The recording is closed")

    def keep_frame(self, frame: Any) -> str:
        """A picture that comes again is stored once."""
        if not (path := self.folder / (name := frame_name(frame))).exists():
            with needs_extra("report"):
                from PIL import Image
            Image.fromarray(frame).save(png := io.BytesIO(), "PNG", compress_level=3)
            with host_errors(f"record to {self.folder}"):
                write_whole(path, png.getvalue())
        return name

    def keep_file(self, chunks: Callable[[], Iterable[bytes | memoryview]]) -> str:
        """Content that comes again is stored once. `chunks` gives it anew at each call."""
        digest = hashlib.sha256()
        for chunk in chunks():
            digest.update(chunk)
        if not (path := self.folder / (name := f"files/{digest.hexdigest()}")).exists():
            with host_errors(f"record to {self.folder}"):
                write_whole(path, b"".join(chunks()))
        return name

    def expect_again(self, since: float) -> None:
        """After a load. The episodes that still run are not undone by it."""
        with self._lock:
            running = {journal.record for journal in self._journals if not journal.is_closed}
        self.earlier.expect_again(since, but=running)

    def append_once(self, row: Row) -> None:
        """For an episode that a load can have played to its end again."""
        with self._lock:
            if row["record"] not in self.earlier.finished:
                self.earlier.finished[row["record"]] = self.append("episodes", row)

    def append(self, part: str, row: Row) -> Location:
        line = json.dumps({**row, "time": time.time()}).encode() + b"\n"
        with self._lock, host_errors(f"record to {self.folder}"):
            self._check_open()
            if not (file := self._files.get(part)):
                file = self._files[part] = (self.folder / part / self._name).open("ab", buffering=0)
                fcntl.flock(file, fcntl.LOCK_EX)
            end, written = file.tell(), 0
            try:
                while written < len(line):
                    written += file.write(line[written:])
            except BaseException:  # A full disk must not leave half a line before the next.
                file.seek(file.truncate(end))
                raise
            return Location(Path(file.name), end)

    def log(self, scalars: Mapping[str, SupportsFloat]) -> None:
        for name, value in scalars.items():
            self.append("scalars", {"name": name, "value": finite_or_none(float(value))})

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            while self._files:
                self._files.popitem()[1].close()
            journals = list(self._journals)
        for journal in journals:
            journal.close()


def _check_same(folder: Path, about: Mapping[str, Any]) -> Row:
    header = read_header(folder)
    for key, value in json.loads(json.dumps(about)).items():
        if header.get(key) != value:
            raise ArgumentError(
                f"{folder} was recorded with {key} = {header.get(key)!r:.200}, and this run has "
                f"{value!r:.200}. Use a new folder."
            )
    return header


def _drop_partial_line(path: Path) -> None:
    """Cut off the line that a killed writer left unfinished."""
    with suppress(BlockingIOError), path.open("r+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if (size := file.seek(0, os.SEEK_END)) and os.pread(file.fileno(), 1, size - 1) != b"\n":
            file.seek(0)
            file.truncate(sum(len(line) for line in file if line.endswith(b"\n")))


def read_header(folder: Path) -> Row:
    try:
        header: Row = json.loads((folder / _HEADER).read_bytes())
        version = header["format"]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise ArgumentError(f"{folder} is no recording: {error}") from None
    if version not in (1, FORMAT):
        raise ArgumentError(f"{folder} has format {version!r}, and this release reads 1 and 2")
    return header


def read_rows(folder: Path, part: str = "episodes") -> Iterator[Row]:
    """All writers' rows, in the order of their times."""
    return (row for _, row in _merged(folder, part))


def locate_episodes(folder: Path) -> Iterator[tuple[Location, Row]]:
    """As `read_rows`, with every column but the steps' own, whichever release wrote them."""
    return ((location, _LATER_COLUMNS | row) for location, row in _merged(folder, "episodes"))


def read_episode(location: Location) -> Row:
    """It has every column, whichever release wrote it."""
    with location.path.open("rb") as file:
        file.seek(location.offset)
        return with_every_column(json.loads(file.readline()))


def with_every_column(row: Row) -> Row:
    return _LATER_COLUMNS | row | {"steps": [_LATER_STEP_COLUMNS | step for step in row["steps"]]}


def _merged(folder: Path, part: str) -> Iterator[tuple[Location, Row]]:
    read_header(folder)
    files = map(_read_file, sorted(folder.glob(f"{part}/*.jsonl")))
    return heapq.merge(*files, key=lambda located: located[1]["time"])


def _read_file(path: Path) -> Iterator[tuple[Location, Row]]:
    offset = 0
    with path.open("rb") as file:
        for number, line in enumerate(file, start=1):
            try:
                row = json.loads(line)
                float(row["time"])
            except (ValueError, LookupError, TypeError) as error:
                if not line.endswith(b"\n"):  # It is being written, or its writer was killed.
                    return
                raise ArgumentError(f"{path}, line {number} is damaged: {error}") from None
            yield Location(path, offset), row
            offset += len(line)


def group_of_attempts(task: str, seed: int | None) -> str:
    """An evaluation's group. It names no writer, so a resumed run adds to it."""
    return f"{task}:{seed}"


def finite_or_none(value: float) -> float | None:
    """JSON has no NaN."""
    return float(value) if math.isfinite(value) else None
