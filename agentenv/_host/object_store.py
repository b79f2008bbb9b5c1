"""Named objects under a URL: in a folder of this host, or wherever fsspec has a driver for."""

import abc
import os
import secrets
from collections.abc import Collection, Generator, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from agentenv._host.config import as_location
from agentenv.errors import needs_extra

CHUNK_BYTES = 16 << 20


class ObjectStore(abc.ABC):
    """A name is a relative path. Any thread may call; each call blocks, and may raise `OSError`."""

    url: str  # for messages

    @abc.abstractmethod
    def write(self, name: str, chunks: Iterable[bytes | memoryview]) -> None:
        """The object appears whole or not at all, and outlasts a power cut. A killed process
        may leave a `draft_of` it, which `sizes` lists."""

    @abc.abstractmethod
    def read(self, name: str, start: int, size: int) -> bytes:
        """Less only where the object ends. A missing one raises `FileNotFoundError`."""

    @abc.abstractmethod
    def sizes(self, folder: str) -> dict[str, int]:
        """Of the objects right in it, by their last names. A missing folder has none."""

    @abc.abstractmethod
    def remove(self, names: Collection[str]) -> None:
        """Some may be gone already."""

    def chunks(self, name: str) -> Generator[bytes, None, None]:
        start = 0
        while len(chunk := self.read(name, start, CHUNK_BYTES)) == CHUNK_BYTES:
            yield chunk
            start += len(chunk)
        yield chunk


def open_store(option: str, location: Any) -> ObjectStore:
    """This makes no request. `option` names the argument, for errors."""
    if isinstance(location := as_location(option, location), Path):
        return Folder(location)
    with needs_extra("remote"):
        from agentenv._host.fsspec_store import open_url
    return open_url(option, location)


def draft_of(name: str) -> str:
    return f"{name}.{secrets.token_hex(6)}.draft"


def is_draft_of(name: str, other: str) -> bool:
    return other.startswith(f"{name}.") and other.endswith(".draft")


def _sync(folder: Path) -> None:
    fd = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def _make(folder: Path) -> None:
    if not folder.is_dir():
        _make(folder.parent)
        folder.mkdir(exist_ok=True)
        _sync(folder.parent)


class Folder(ObjectStore):
    """fsspec's own driver neither renames nor syncs, and a folder should need no extra."""

    def __init__(self, path: Path) -> None:
        self.path, self.url = path, str(path)

    def write(self, name: str, chunks: Iterable[bytes | memoryview]) -> None:
        target, draft = self.path / name, self.path / draft_of(name)
        _make(target.parent)
        try:
            with draft.open("xb") as file:
                file.writelines(chunks)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        except BaseException:
            draft.unlink(missing_ok=True)
            raise
        _sync(target.parent)

    def read(self, name: str, start: int, size: int) -> bytes:
        with (self.path / name).open("rb") as file:
            left = os.fstat(file.fileno()).st_size - file.seek(start)
            return file.read(max(min(size, left), 0))

    def sizes(self, folder: str) -> dict[str, int]:
        sizes = {}
        with suppress(FileNotFoundError), os.scandir(self.path / folder) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    if entry.is_file():
                        sizes[entry.name] = entry.stat().st_size
        return sizes

    def remove(self, names: Collection[str]) -> None:
        for name in names:
            (self.path / name).unlink(missing_ok=True)
