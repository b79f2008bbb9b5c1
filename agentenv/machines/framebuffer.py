"""The memory through which a guest's frames reach the trainer."""

import math
import mmap

import numpy as np
from numpy.typing import NDArray

from agentenv._core import lib
from agentenv._core.channel import Channel
from agentenv._core.results import call
from agentenv._host.storage import memory_file

# Firecracker shares a pmem file only in whole units of this size.
UNIT = 2 << 20


class Framebuffer:
    """Fresh, zeroed memory for one machine. Views keep it mapped after the machine has gone."""

    def __init__(self, shape: tuple[int, ...], *, shared: bool) -> None:
        self.shared = shared
        self._size = math.prod(shape)
        self.file = memory_file("framebuffer")
        try:
            # A guest that could shrink it could make the trainer's next read a SIGBUS.
            call(lib.memfd_seal, self.file.fileno(), -(-self._size // UNIT) * UNIT)
            self._pixels = memoryview(mmap.mmap(self.file.fileno(), self._size))
        except BaseException:
            self.file.close()
            raise
        self._view = np.frombuffer(self._pixels.toreadonly(), np.uint8).reshape(shape)

    def read(self, channel: Channel) -> NDArray[np.uint8]:
        """A read-only view. Only a framebuffer that the guest cannot map needs the channel."""
        if not self.shared:
            channel.read_into(lib.WIRE_FRAME, self._pixels)
        return self._view.view()

    def show(self, pixels: bytes) -> None:
        """A clone's framebuffer is blank until its guest draws again."""
        self._pixels[:] = pixels

    def close(self) -> None:
        self.file.close()
        del self._view, self._pixels
