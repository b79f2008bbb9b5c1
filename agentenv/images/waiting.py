"""Waits that end soon after the job that they belong to is cancelled."""

import time
from collections.abc import Iterator

from agentenv._host.workers import is_cancelled
from agentenv.errors import UsageError

_SLICE_SECONDS = 0.1


def slices(seconds: float = float("inf")) -> Iterator[float]:
    """Time-outs for a blocking call that is repeated until `seconds` have passed."""
    deadline = time.monotonic() + seconds
    while not is_cancelled():
        if (left := deadline - time.monotonic()) <= 0:
            return
        yield min(left, _SLICE_SECONDS)
    raise UsageError("The env that wanted this download is closed")


def pause(seconds: float) -> None:
    for each in slices(seconds):
        time.sleep(each)
