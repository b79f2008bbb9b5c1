"""Chooses the device that serves each layer of an image."""

import itertools
import os
import string
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from agentenv.errors import SnapshotError
from agentenv.images.image import Image

# A VM can have 17 devices. These leave room for vsock, the scratch disk and the balloon.
MAX_DRIVES, _MAX_PMEM_DEVICES = 8, 4

# Smaller layers are not worth a template that has a pmem device of their size.
_LEAST_PMEM_BYTES = 16 << 20

# The guest's kernel takes 1/64 of a device's size in memory. So this costs at most 1/16 of that.
_PMEM_BYTES_FOR_EACH_OF_MEMORY = 4

# The size that a template's drives have. A later file may be smaller.
DRIVE_BYTES = 128 << 30


class Device(NamedTuple):
    """`name` is that of its file in Firecracker's directory, which a snapshot records."""

    name: str
    pmem_bytes: int = 0  # 0 for a drive

    def provide(self, disk: Path) -> Path:
        """Firecracker maps a file as it is, but lets the guest reach as far as a snapshot says."""
        if self.pmem_bytes and disk.stat().st_size < self.pmem_bytes:
            os.truncate(disk, self.pmem_bytes)
        if self.pmem_bytes and disk.stat().st_size != self.pmem_bytes:
            raise SnapshotError(f"{disk} is larger than the snapshot's device")
        return disk


def drive(number: int) -> Device:
    return Device(f"layer{number}")


def choose_devices(sizes: Sequence[int], pmem_memory_mib: int) -> list[Device]:
    """For layers of these sizes. The largest get pmem devices, as far as that much memory allows.

    Those are padded to powers of two and numbered by size, so that few templates serve all images.
    """
    room = _PMEM_BYTES_FOR_EACH_OF_MEMORY * pmem_memory_mib << 20
    pmem: dict[int, Device] = {}
    for at in sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True):
        padded = 1 << (sizes[at] - 1).bit_length()
        if sizes[at] >= _LEAST_PMEM_BYTES and padded <= room and len(pmem) < _MAX_PMEM_DEVICES:
            pmem[at], room = Device(f"pmem{len(pmem)}", padded), room - padded
    drives = map(drive, range(len(sizes)))
    return [pmem.get(at) or next(drives) for at in range(len(sizes))]


def guest_paths(devices: Sequence[Device], images: Sequence[Image], *, has_scratch: bool) -> bytes:
    """As WIRE_ATTACH takes them. The guest names its drives in the order that they were added."""
    letters = iter(string.ascii_lowercase[has_scratch:])
    paths = [f"/dev/{each.name if each.pmem_bytes else f'vd{next(letters)}'}" for each in devices]
    for end in reversed([*itertools.accumulate(len(image.layers) for image in images[:-1])]):
        paths.insert(end, "")
    return "".join(f"{path}\0" for path in paths).encode()
