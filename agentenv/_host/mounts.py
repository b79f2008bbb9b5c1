"""This process's mount table."""

import os
import re
from pathlib import Path
from typing import NamedTuple

# Any other kind may be mounted on other hosts too, as NFS, Lustre and FUSE can.
_PLAIN = {"bcachefs", "btrfs", "ext2", "ext3", "ext4", "f2fs", "rootfs", "tmpfs", "xfs", "zfs"}
_STACKED = {"ecryptfs", "fuse.fuse-overlayfs", "overlay"}


class Mount(NamedTuple):
    """One line of /proc/self/mountinfo."""

    path: Path
    kind: str
    options: frozenset[str]  # the file system's own

    @property
    def may_be_shared(self) -> bool:
        return self.kind not in _PLAIN | _STACKED

    @property
    def can_be_upper_layer(self) -> bool:
        return self.kind in _PLAIN


def parse_mounts(table: str) -> list[Mount]:
    """The rows of a mountinfo file, oldest first."""
    mounts = []
    for line in table.splitlines():
        place, _, source = line.partition(" - ")
        path = re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), place.split()[4])
        kind, *_, options = source.split()
        mounts.append(Mount(Path(path), kind, frozenset(options.split(","))))
    return mounts


def read_mounts() -> list[Mount]:
    return parse_mounts(os.fsdecode(Path("/proc/self/mountinfo").read_bytes()))


def mount_of(path: Path) -> Mount:
    """The mount that holds a path. In a chroot the table may lack it."""
    real = path.resolve()
    above = [mount for mount in read_mounts() if real.is_relative_to(mount.path)]
    unknown = Mount(Path("/"), "rootfs", frozenset())
    return max(reversed(above), key=lambda mount: len(mount.path.parts), default=unknown)
