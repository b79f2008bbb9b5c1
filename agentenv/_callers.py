"""Reads a setting that another library applies to our object, but passes to none of its methods."""

import inspect
from collections.abc import Iterator
from types import FrameType


def calls_of(name: str) -> Iterator[FrameType]:
    """The calls of functions of that name that this thread is inside, innermost first."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name == name:
            yield frame
