"""The cache and our temporary directories: nothing half-written is seen, and nothing stays."""

import ctypes
import errno
import fcntl
import functools
import hashlib
import os
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, Self

from agentenv._core import lib
from agentenv._core.results import call
from agentenv._host.mounts import mount_of

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_FICLONE = 0x40049409  # `fcntl` has it from Python 3.12.


def cache_directory(*parts: str) -> Path:
    """A folder of the cache. It is private, since images hold set-id programs."""
    caches = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    home = Path(os.environ.get("AGENTENV_HOME") or Path(caches, "agentenv")).absolute()
    if (folder := home.joinpath(*parts)).is_dir():
        return folder
    home.mkdir(parents=True, exist_ok=True)
    for part in parts:
        home /= part
        home.mkdir(mode=0o700, exist_ok=True)
    return home


def is_cache_disk_full() -> bool:
    return shutil.disk_usage(cache_directory()).free < 64 << 20


def fingerprint(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:24]


def file_stamp(path: Path) -> tuple[str, int, int]:
    """Enough to tell that a file has changed, without reading it."""
    status = path.stat()
    return str(path), status.st_size, int(status.st_mtime)


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def path_of(file: BinaryIO) -> Path:
    """A name by which we or our children can open the file anew, even if it has no other."""
    return Path(f"/proc/{os.getpid()}/fd/{file.fileno()}")


def memory_file(name: str) -> BinaryIO:
    return open(call(lib.memfd_open, name.encode()), "r+b", buffering=0)


def nameless_file(name: str) -> BinaryIO:
    """Like `memory_file`, but on the cache's disk."""
    return tempfile.TemporaryFile(prefix=name, dir=cache_directory(), buffering=0)


@functools.cache
def _host_tag() -> str:
    """The same for all processes that share a kernel, and so see each other's locks."""
    return fingerprint(Path("/proc/sys/kernel/random/boot_id").read_text())[:8]


def _lock_scope(folder: Path) -> str:
    """A name's part that keeps hosts apart, where they may share a folder but not its locks."""
    return _host_tag() if mount_of(folder).may_be_shared else ""


def write_whole(path: Path, content: str | bytes, *, is_durable: bool = False) -> None:
    """Readers see the old content or the new: even after a power cut, if it `is_durable`."""
    # One for the whole folder, so that the next writer takes over what a killed one left.
    draft = path.with_name(f".agentenv-{os.geteuid()}{_lock_scope(path.parent)}.draft")
    while True:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o666), "wb", 0) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if os.readlink(path_of(file)) != os.path.realpath(draft):
                continue  # Another writer has renamed it meanwhile.
            try:
                path_of(file).write_bytes(content.encode() if isinstance(content, str) else content)
                if is_durable:
                    os.fsync(file.fileno())
                draft.replace(path)
            except BaseException:
                draft.unlink(missing_ok=True)
                raise
            return


def reflink(source: BinaryIO, target: BinaryIO) -> bool:
    """Let a new, empty file share another's blocks, if both are on a file system that can."""
    try:
        fcntl.ioctl(target, _FICLONE, source.fileno())
    except OSError:
        return False
    return True


def data_ranges(file: BinaryIO) -> Iterator[tuple[int, int]]:
    """Where each stretch between its holes starts and ends."""
    # A descriptor of our own, because seeking would move an offset that other threads share.
    with path_of(file).open("rb", buffering=0) as reader:
        end, size = 0, os.fstat(reader.fileno()).st_size
        while end < size:
            try:
                start = reader.seek(end, os.SEEK_DATA)
            except OSError as error:
                if error.errno == errno.ENXIO:
                    return
                raise
            yield start, (end := reader.seek(start, os.SEEK_HOLE))


def copy_sparse(source: BinaryIO, target: BinaryIO) -> None:
    """Reflink or copy a file's data to a new, empty one, and leave its holes as holes."""
    if reflink(source, target):
        return
    target.truncate(os.fstat(source.fileno()).st_size)
    for start, end in data_ranges(source):
        target.seek(start)
        while start < end:
            start += os.sendfile(target.fileno(), source.fileno(), start, end - start)


def _remove_tree(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)


class OwnedDirectory:
    """A directory that is locked while its process lives.

    Making one first sweeps away those in the same place whose owners were killed. A lock on a
    directory does not reach other hosts, so on a network file system each sweeps only its own.
    """

    PREFIX = "agentenv-tmp-"

    def __init__(self, parent: Path, remove: Callable[[Path], None] = _remove_tree) -> None:
        self._remove = remove
        prefix = self.PREFIX + _lock_scope(parent)
        for stale in parent.glob(prefix + "[0-9a-f]" * 12):
            with suppress(OSError):
                self._sweep(stale)
        while True:
            self.path = parent / (prefix + secrets.token_hex(6))
            self.path.mkdir(mode=0o700)
            # Another process's sweep can get in before the lock.
            with suppress(FileNotFoundError):
                self.fd = self._open_and_lock()
                if self.path.exists():
                    return
                os.close(self.fd)

    def _open_and_lock(self) -> int:
        try:
            fd = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        except OSError:
            self.path.rmdir()
            raise
        fcntl.flock(fd, fcntl.LOCK_EX)
        return fd

    def _sweep(self, path: Path) -> None:
        fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            if os.fstat(fd).st_uid == os.geteuid():
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self._remove(path)
        finally:
            os.close(fd)

    def close(self) -> None:
        self._remove(self.path)
        os.close(self.fd)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def sync_to_disk(path: Path) -> None:
    """Make a file, or a folder's own files, outlast a power cut."""
    for file in path.iterdir() if path.is_dir() else [path]:
        if file.is_file() and not file.is_symlink():
            with file.open("rb") as opened:
                os.fsync(opened.fileno())


def sync_file_system(path: Path) -> None:
    """Like `sync_to_disk`, for a whole tree, or one that we may not read."""
    fd = os.open(path, os.O_RDONLY)
    try:
        if ctypes.CDLL(None, use_errno=True).syncfs(fd):
            raise OSError(code := ctypes.get_errno(), os.strerror(code))
    finally:
        os.close(fd)


def build_once(target: Path, build: Callable[[Path], object]) -> Path:
    """Return `target`. If it is missing, `build` makes it under another name first."""
    if target.exists():
        return target
    with target.with_name(f".{target.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not target.exists():
            with OwnedDirectory(target.parent) as staging:
                draft = staging.path / target.name
                build(draft)
                sync_to_disk(draft)
                try:
                    draft.rename(target)
                except OSError:
                    if not target.exists():  # A host that our lock did not reach was first.
                        raise
        Path(lock.name).unlink(missing_ok=True)
    return target


def publish(draft: Path, target: Path) -> None:
    """Rename a folder. One that is in the way changes places with it, in one step."""
    try:
        draft.rename(target)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
        libc = ctypes.CDLL(None, use_errno=True)
        if libc.renameat2(_AT_FDCWD, bytes(draft), _AT_FDCWD, bytes(target), _RENAME_EXCHANGE):
            code = ctypes.get_errno()
            raise OSError(code, f"cannot replace it: {os.strerror(code)}") from None
