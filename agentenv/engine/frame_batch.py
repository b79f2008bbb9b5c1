"""The framebuffers of all envs, mapped side by side, so that a batch of frames is one array."""

import ctypes
import math
import mmap
import os

import numpy as np
from numpy.typing import NDArray

from agentenv.machines.framebuffer import UNIT, Framebuffer

_MAP_FIXED = 0x10

_map = ctypes.CDLL(None, use_errno=True).mmap
_map.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_map.restype = ctypes.c_void_p


class FrameBatch:
    """Every address stays mapped while any view lives, so views are always safe to read."""

    def __init__(self, size: int, shape: tuple[int, ...]) -> None:
        length = math.prod(shape)
        self._stride = -(-length // UNIT) * UNIT
        memory = mmap.mmap(-1, size * self._stride, mmap.MAP_PRIVATE, mmap.PROT_READ)
        rows = np.frombuffer(memory, np.uint8).reshape(size, self._stride)
        self._address = rows.ctypes.data
        self.frames: NDArray[np.uint8] = rows[:, :length].reshape(size, *shape)

    def map(self, env_id: int, framebuffer: Framebuffer | None) -> None:
        """With no framebuffer, the env shows black."""
        address = self._address + env_id * self._stride
        kind, fd = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1
        if framebuffer:
            kind, fd = mmap.MAP_SHARED, framebuffer.file.fileno()
        if _map(address, self._stride, mmap.PROT_READ, kind | _MAP_FIXED, fd, 0) != address:
            raise OSError(code := ctypes.get_errno(), os.strerror(code))
