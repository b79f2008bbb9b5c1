"""Named objects under a URL: in a folder of this host, or wherever fsspec has a driver for."""

import abc
import os
import re
import secrets
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from agentenv._host.config import as_path
from agentenv.errors import AgentEnvError, ArgumentError, needs_extra

_SCHEME = re.compile(r"[\w+:.-]+://")
_DRAFT = ".draft"
_CHUNK_BYTES = 16 << 20


class ObjectStore(abc.ABC):
    """A name is a relative path. Any thread may call; each call blocks, and may raise `OSError`."""

    url: str  # for messages

    @abc.abstractmethod
    def write(self, name: str, chunks: Iterable[bytes | memoryview]) -> None:
        """The object appears whole or not at all, and outlasts a power cut."""

    @abc.abstractmethod
    def read(self, name: str, start: int, size: int) -> bytes:
        """Less where the object ends."""

    @abc.abstractmethod
    def sizes(self, folder: str) -> dict[str, int]:
        """Of the objects right in it, by their last names. A missing folder has none."""

    @abc.abstractmethod
    def remove(self, names: Collection[str]) -> None:
        """Some may be gone already."""

    def chunks(self, name: str) -> Iterator[bytes]:
        start = 0
        while len(chunk := self.read(name, start, _CHUNK_BYTES)) == _CHUNK_BYTES:
            yield chunk
            start += len(chunk)
        yield chunk


def is_url(location: Any) -> bool:
    return isinstance(location, str) and bool(_SCHEME.match(location))


def open_store(option: str, location: Any) -> ObjectStore:
    """This makes no request. `option` names the argument, for errors."""
    if not is_url(location):
        return Folder(as_path(option, location))
    if location.startswith("file://"):
        return Folder(as_path(option, location.removeprefix("file://")))
    with needs_extra("remote"):
        import fsspec

        try:
            return _FsspecStore(location, *fsspec.url_to_fs(location))
        except ValueError as error:
            raise ArgumentError(f"{option} is no URL that fsspec knows: {error}") from None


def _draft_of(name: str) -> str:
    return f"{name}.{secrets.token_hex(6)}{_DRAFT}"


class Folder(ObjectStore):
    """fsspec's own driver neither renames nor syncs, and a folder should need no extra."""

    def __init__(self, path: Path) -> None:
        self.path, self.url = path, str(path)

    def write(self, name: str, chunks: Iterable[bytes | memoryview]) -> None:
        target, draft = self.path / name, self.path / _draft_of(name)
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("xb") as file:
                file.writelines(chunks)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        except BaseException:
            draft.unlink(missing_ok=True)
            raise
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)

    def read(self, name: str, start: int, size: int) -> bytes:
        with (self.path / name).open("rb", buffering=0) as file:
            size = max(min(size, os.fstat(file.fileno()).st_size - start), 0)
            return os.pread(file.fileno(), size, start)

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


class _FsspecStore(ObjectStore):
    def __init__(self, url: str, files: Any, root: str) -> None:
        self.url, self._files, self._root = url, files, root.rstrip("/")

    @contextmanager
    def _request(self, name: str) -> Iterator[str]:
        """Drivers raise their own libraries' errors, and keep listings that others outdate."""
        self._files.invalidate_cache()
        try:
            yield f"{self._root}/{name}".rstrip("/")
        except (OSError, AgentEnvError):
            raise
        except Exception as error:
            raise OSError(f"{type(error).__name__}: {error}") from error

    def write(self, name: str, chunks: Iterable[bytes | memoryview]) -> None:
        # An object store, whose drivers are the asynchronous ones, shows only finished uploads.
        is_atomic = self._files.async_impl
        with self._request(name) as target:
            path = target if is_atomic else _draft_of(target)
            if not is_atomic:
                self._files.makedirs(path.rpartition("/")[0], exist_ok=True)
            file = self._files.open(path, "wb", autocommit=False)
            try:
                with file:
                    for chunk in chunks:
                        file.write(chunk)
                file.commit()
            except BaseException:
                with suppress(Exception):
                    file.discard()
                raise
            if not is_atomic:
                self._files.mv(path, target)

    def read(self, name: str, start: int, size: int) -> bytes:
        with self._request(name) as path:
            return bytes(self._files.cat_file(path, start, start + size))

    def sizes(self, folder: str) -> dict[str, int]:
        with suppress(FileNotFoundError), self._request(folder) as path:
            files = (each for each in self._files.ls(path, detail=True) if each["type"] == "file")
            return {each["name"].rpartition("/")[2]: each["size"] for each in files}
        return {}

    def remove(self, names: Collection[str]) -> None:
        for name in names:
            with suppress(FileNotFoundError), self._request(name) as path:
                self._files.rm_file(path)
