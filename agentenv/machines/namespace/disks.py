"""Folders of the host that hold machines' changes, unless those are to stay in memory."""

import functools
import itertools

from agentenv._host.mounts import mount_of
from agentenv._host.storage import OwnedDirectory, cache_directory
from agentenv._host.userns.files import remove_guest_files
from agentenv._host.userns.ids import IdMap
from agentenv.machines.base import MachineSpec


def outgrows_memory(spec: MachineSpec) -> bool:
    return (spec.disk_mib or 0) > spec.mem_size_mib // 2


def can_use_folder() -> bool:
    return mount_of(cache_directory()).can_be_upper_layer


def uses_folder(spec: MachineSpec) -> bool:
    return outgrows_memory(spec) and can_use_folder()


class Disks:
    """The launcher makes a numbered folder here for each machine."""

    def __init__(self, ids: IdMap) -> None:
        self._remove = functools.partial(remove_guest_files, ids=ids)
        self._directory = OwnedDirectory(cache_directory("disks"), self._remove)
        self._numbers = itertools.count()
        self.path = self._directory.path
        self.path.chmod(0o711)  # A guest's root may be a stranger to it. Its parent is private.

    def take(self) -> int:
        return next(self._numbers) % (1 << 32)

    def hand_over(self, number: int) -> OwnedDirectory:
        """It then outlasts the others. Its mounts move along."""
        keeper = OwnedDirectory(self.path.parent, self._remove)
        (self.path / str(number)).rename(keeper.path / "changes")
        return keeper

    def give_back(self, number: int) -> None:
        self._remove(self.path / str(number))

    def close(self) -> None:
        self._directory.close()
