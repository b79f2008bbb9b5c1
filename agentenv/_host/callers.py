"""Reads a setting that another library applies to our object, but passes to none of its methods."""

import inspect
from collections.abc import Iterator
from types import FrameType


def calls_of(name: str | None = None) -> Iterator[FrameType]:
    """The calls that this thread is inside, innermost first: all, or of functions of that name."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if name in (None, frame.f_code.co_name):
            yield frame
