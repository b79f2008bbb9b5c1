"""What each backend can do. Other packages ask this, and never for a backend's name."""

from typing import NamedTuple


class Capabilities(NamedTuple):
    """Of one backend."""

    snapshot_files: frozenset[str]  # besides those of its image and its disk
    keeps_processes: bool = False  # Its snapshots hold more than its files and its shell.
    has_diff_snapshots: bool = False
    boots_disks: bool = False  # An image that is one file is a disk, and not a tar archive.
    has_jailer: bool = False
    has_own_ids: bool = False  # Its users need no ids of the host's.


CAPABILITIES = {
    "firecracker": Capabilities(
        frozenset({"memory", "vmstate"}),
        keeps_processes=True,
        has_diff_snapshots=True,
        boots_disks=True,
        has_jailer=True,
        has_own_ids=True,
    ),
    "namespace": Capabilities(frozenset({"changes", "shell"})),
}
