"""The directory that a Firecracker process runs in, and how files get in and out of it."""

import os
import shutil
import stat
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from agentenv._core.process import Process
from agentenv._host.storage import OwnedDirectory, copy_sparse, nameless_file, path_of
from agentenv.machines.firecracker.host import Firecracker

# Each vsock connection takes one. Firecracker grows its table to this limit when it starts.
_MAX_DESCRIPTORS = 1280


class VmmDirectory:
    """Firecracker runs as we do, and reaches our files through symlinks."""

    def __init__(self, firecracker: Firecracker, home: OwnedDirectory, name: str) -> None:
        self.firecracker = firecracker
        self._home, self._name = home, name
        self.path.mkdir(parents=True)

    @property
    def path(self) -> Path:
        return self._home.path / self._name

    def socket_path(self, name: str) -> bytes:
        """A socket's path has 107 bytes at most, and TMPDIR may be longer."""
        relative = self.path.relative_to(self._home.path)
        return os.fsencode(f"/proc/self/fd/{self._home.fd}/{relative}/{name}")

    def start(self, arguments: list[str], log: int, *, no_huge_pages: bool) -> Process:
        argv = [str(self.firecracker.path), *arguments]
        return Process.start(
            argv, self.path, log=log, max_descriptors=_MAX_DESCRIPTORS, no_huge_pages=no_huge_pages
        )

    def provide(self, name: str, file: Path) -> None:
        (self.path / name).symlink_to(file)

    def new_disk(self, name: str) -> BinaryIO:
        self.provide(name, path_of(file := nameless_file(name)))
        return file

    @contextmanager
    def lend(self, name: str, file: Path) -> Iterator[str]:
        """A path by which Firecracker can change the file."""
        yield str(file)

    def hand_over(self, name: str) -> None:
        """Let Firecracker write to what we made in the directory."""

    @property
    def jail(self) -> bytes:
        """The folder to take from Firecracker once it has made its sockets, if there is one."""
        return b""

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)


class LinkCache:
    """Files for jails. A jail can only be given hard links, and a memory file has none."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir()
        self._folder = folder
        self._lock = threading.Lock()

    def link(self, file: Path, target: Path) -> None:
        status = file.stat()
        if stat.S_IMODE(status.st_mode) in (0o644, 0o444):
            with suppress(OSError), file.open("rb") as opened:
                # Only with a descriptor does Python follow the link in /proc.
                os.link(path_of(opened), target, src_dir_fd=opened.fileno())
                return
        copy = self._folder / f"{status.st_dev}-{status.st_ino}-{status.st_mtime_ns}"
        with self._lock:
            if not copy.exists():
                self._discard_unused()
                with (
                    file.open("rb") as source,
                    (draft := self._folder / "draft").open("wb", buffering=0) as output,
                ):
                    copy_sparse(source, output)
                draft.chmod(0o444)
                draft.rename(copy)
            os.link(copy, target)

    def _discard_unused(self) -> None:
        for path in self._folder.iterdir():
            if path.stat().st_nlink == 1:
                path.unlink()


class Jail(VmmDirectory):
    """Firecracker's jailer makes the directory its root, and drops to a user of its own."""

    def __init__(
        self, firecracker: Firecracker, home: OwnedDirectory, name: str, user: int, links: LinkCache
    ) -> None:
        super().__init__(firecracker, home, name)
        self._user, self._links = user, links

    @property
    def path(self) -> Path:
        return self._home.path / self.firecracker.path.name / self._name / "root"

    def start(self, arguments: list[str], log: int, *, no_huge_pages: bool) -> Process:
        flags = {
            "id": self._name,
            "exec-file": self.firecracker.path,
            "uid": self._user,
            "gid": self._user,
            "chroot-base-dir": self._home.path,
            "resource-limit": f"no-file={_MAX_DESCRIPTORS}",
        }
        jailer = [
            str(self.firecracker.jailer),
            *(str(w) for k, v in flags.items() for w in (f"--{k}", v)),
        ]
        # A change of user clears the parent-death signal. So a shell keeps it, as the jail's init.
        argv = ["/bin/sh", "-c", '"$@"; exit', "sh", *jailer, "--", *arguments]
        return Process.start(
            argv,
            self.path,
            log=log,
            max_descriptors=_MAX_DESCRIPTORS,
            no_huge_pages=no_huge_pages,
            as_init=True,
        )

    def provide(self, name: str, file: Path) -> None:
        self._links.link(file, self.path / name)

    def new_disk(self, name: str) -> BinaryIO:
        file = (self.path / name).open("x+b", buffering=0)
        self.hand_over(name)
        return file

    @contextmanager
    def lend(self, name: str, file: Path) -> Iterator[str]:
        """What comes out is a copy, which the process can never change afterwards."""
        try:
            with self.new_disk(name) as inner, file.open("r+b", buffering=0) as outer:
                copy_sparse(outer, inner)
                yield name
                outer.truncate(0)
                copy_sparse(inner, outer)
        finally:
            (self.path / name).unlink(missing_ok=True)

    def hand_over(self, name: str) -> None:
        os.chown(self.path / name, self._user, self._user, follow_symlinks=False)

    @property
    def jail(self) -> bytes:
        return os.fsencode(self.path)

    def remove(self) -> None:
        shutil.rmtree(self.path.parent, ignore_errors=True)
