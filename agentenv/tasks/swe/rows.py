"""Keeps a set's rows where each can be read by its number, and holds none of them in memory."""

import abc
import array
import bisect
import codecs
import functools
import itertools
import json
import os
import re
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from agentenv._host.storage import nameless_file, path_of
from agentenv.errors import TaskError

ROW_SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet")
MAX_ROWS = 2_000_000
MAX_ROW_BYTES = 256 << 20

_NAME_FIELDS = ("instance_id", "repo_name", "commit_hash", "docker_image")
_ID = re.compile(rb'"instance_id"\s*:\s*("(?:[^"\\]|\\.)+")')
_BATCH_ROWS = 16


def name_of(row: Mapping[str, Any]) -> str:
    """R2E-Gym's rows have no `instance_id`. Their authors name them by repository and commit."""
    name, repo, commit, image = (
        value if isinstance(value := row.get(field), str) else "" for field in _NAME_FIELDS
    )
    return name or (f"{repo}__{commit}" if repo and commit else image)


def _plain(value: Any) -> Any:
    """For NumPy's arrays and numbers, and for dates."""
    return value.tolist() if hasattr(value, "tolist") else str(value)


class Rows(abc.ABC):
    """`names` has one for each row. `path` is their file, if they have one."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.names: list[str] = []

    def _add(self, name: str) -> None:
        if not name:
            raise TaskError(f"{self.place(len(self.names))}: instance_id is missing, or is no text")
        if len(self.names) == MAX_ROWS:
            raise TaskError(f"{self.path or 'The set'} has more than {MAX_ROWS:,} rows")
        self.names.append(name)

    def place(self, index: int) -> str:
        """For errors."""
        return f"{self.path}, row {index + 1}" if self.path else f"Row {index + 1}"

    @abc.abstractmethod
    def read(self, index: int) -> Mapping[str, Any]: ...

    def line(self, index: int) -> bytes:
        """As a line of JSON."""
        return json.dumps(self.read(index), default=_plain).encode() + b"\n"

    def __reduce__(self) -> tuple[Any, ...]:
        return open_rows, (self.path or [*map(self.read, range(len(self.names)))],)


class _Lines(Rows):
    """In a file of JSON lines in UTF-8. It stays open, so it may be replaced or removed."""

    def __init__(self, file: BinaryIO, path: Path | None, *, counts_lines: bool) -> None:
        super().__init__(path)
        weakref.finalize(self, file.close)
        self._file, self._counts_lines = file, counts_lines
        self._starts, self._lengths, self._numbers = (array.array("q") for _ in range(3))
        with path_of(file).open("rb", buffering=1 << 20) as reader:
            reader.seek(3 if reader.read(3) == codecs.BOM_UTF8 else 0)
            offset, read_line = reader.tell(), functools.partial(reader.readline, MAX_ROW_BYTES)
            for number, line in enumerate(iter(read_line, b""), 1):
                if not line.isspace():
                    self._add_line(line, offset, number)
                offset += len(line)

    def _add_line(self, line: bytes, offset: int, number: int) -> None:
        index = len(self.names)
        self._starts.append(offset)
        self._lengths.append(len(line))
        self._numbers.append(number)
        if len(line) == MAX_ROW_BYTES:
            raise TaskError(f"{self.place(index)}: a row may have {MAX_ROW_BYTES >> 20} MiB")
        # Parsing all of each row would take several times as long.
        found = _ID.search(line)
        if found and line.count(b"{", 0, found.start()) == 1 and line[-3:].strip().endswith(b"}"):
            self._add(self._parse(index, found[1]))
        else:
            self._add(name_of(self.read(index)))

    def _parse(self, index: int, text: bytes) -> Any:
        try:
            return json.loads(text)
        except RecursionError:
            problem = "the values are nested too deeply"
        except UnicodeDecodeError:
            problem = "it is not UTF-8; save the file as that"
        except ValueError as error:
            problem = f"it is not JSON: {error}".replace("line 1 column", "column")
        raise TaskError(f"{self.place(index)}: {problem}")

    def place(self, index: int) -> str:
        if self._counts_lines:
            return f"{self.path}, line {self._numbers[index]}"
        return super().place(index)

    def line(self, index: int) -> bytes:
        line = os.pread(self._file.fileno(), self._lengths[index], self._starts[index])
        return line.rstrip() + b"\n"

    def read(self, index: int) -> Mapping[str, Any]:
        if not isinstance(row := self._parse(index, self.line(index)[:-1]), dict):
            raise TaskError(f"{self.place(index)}: a row is an object, not {row!r:.40}")
        if index < len(self.names) and name_of(row) != self.names[index]:
            raise TaskError(f"{self.place(index)}: the file has changed since it was opened")
        return row


def _spooled(lines: Iterable[str], path: Path | None, *, counts_lines: bool = False) -> Rows:
    file = nameless_file("rows")
    try:
        with path_of(file).open("w", encoding="utf-8") as writer:
            writer.writelines(lines)
    except BaseException:
        file.close()
        raise
    return _Lines(file, path, counts_lines=counts_lines)


def _as_lines(rows: Iterable[Any]) -> Iterator[str]:
    for number, row in enumerate(itertools.islice(rows, MAX_ROWS + 1), 1):
        if not isinstance(row, Mapping):
            raise TaskError(f"Row {number}: a row is a dict, not {row!r:.40}")
        yield json.dumps(dict(row), default=_plain) + "\n"


class _Indexed(Rows):
    """In the user's own list or `datasets.Dataset`."""

    def __init__(self, rows: Any) -> None:
        super().__init__(None)
        self._rows = rows
        if columns := getattr(rows, "column_names", None):
            rows = rows.select_columns(
                [each for each in columns if each in _NAME_FIELDS] or columns
            )
        for row in rows:
            if not isinstance(row, Mapping):
                raise TaskError(f"{self.place(len(self.names))}: a row is a dict, not {row!r:.40}")
            self._add(name_of(row))

    def read(self, index: int) -> Mapping[str, Any]:
        return dict(self._rows[index])


class _Parquet(Rows):
    """Parquet is read by whole groups of rows, and pandas writes one for a million. So each group
    is copied, at its first use, into small batches."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        try:
            import pyarrow.parquet
        except ImportError:
            raise TaskError(f"{path} needs pyarrow: pip install 'agentenv-microvm[swe]'") from None
        self._file = pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)
        self._spool, self._lock = nameless_file("rows"), threading.Lock()
        weakref.finalize(self, self._spool.close)
        self._batches: dict[int, list[tuple[int, int, int]]] = {}  # first row, offset and length
        groups = map(self._file.metadata.row_group, range(self._file.num_row_groups))
        self._ends = [*itertools.accumulate(group.num_rows for group in groups)]
        columns = [name for name in self._file.schema_arrow.names if name in _NAME_FIELDS]
        for batch in self._file.iter_batches(columns=columns, use_threads=False):
            for row in batch.to_pylist() or [{}]:
                self._add(name_of(row))

    def _copy(self, group: int) -> Iterator[tuple[int, int, int]]:
        import pyarrow

        first = self._ends[group - 1] if group else 0
        options = pyarrow.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
        for batch in self._file.iter_batches(_BATCH_ROWS, [group], use_threads=False):
            sink = pyarrow.BufferOutputStream()
            with pyarrow.ipc.new_stream(sink, batch.schema, options=options) as stream:
                stream.write_batch(batch)
            yield first, self._spool.tell(), self._spool.write(sink.getvalue())
            first += batch.num_rows
        self._spool.flush()

    def read(self, index: int) -> Mapping[str, Any]:
        import pyarrow

        with self._lock:
            if (group := bisect.bisect_right(self._ends, index)) not in self._batches:
                try:
                    self._batches[group] = list(self._copy(group))
                except (OSError, ValueError) as error:
                    raise TaskError(f"{self.place(index)}: {error}") from error
        batches = self._batches[group]
        first, offset, length = batches[bisect.bisect_left(batches, (index + 1,)) - 1]
        batch = pyarrow.ipc.open_stream(os.pread(self._spool.fileno(), length, offset)).read_all()
        return dict(batch.slice(index - first, 1).to_pylist()[0])


def _open_file(path: Path) -> Rows:
    if path.suffix.lower() == ".parquet":
        return _Parquet(path)
    with path.open("rb") as file:
        head = file.read(4096)
    encoding = json.detect_encoding(head)
    if head.decode(encoding, "ignore").lstrip().startswith("["):
        return _spooled(_as_lines(json.loads(path.read_bytes())), path)
    if encoding.startswith("utf-8"):
        return _Lines(path.open("rb"), path, counts_lines=True)
    with path.open(encoding=encoding) as text:
        return _spooled(text, path, counts_lines=True)


def open_rows(source: Path | Iterable[Any]) -> Rows:
    if isinstance(source, Path):
        try:
            return _open_file(source)
        except TaskError:
            raise
        except (OSError, ValueError, RecursionError) as error:
            raise TaskError(f"{source}: {getattr(error, 'strerror', None) or error}") from error
    if hasattr(source, "iterrows"):  # A DataFrame's own items are its columns' names.
        return _spooled(_as_lines(row.to_dict() for _, row in source.iterrows()), None)
    if hasattr(source, "__getitem__") and hasattr(source, "__len__"):
        return _Indexed(source)
    return _spooled(_as_lines(source), None)
