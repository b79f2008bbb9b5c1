"""The one place where the C core's results become exceptions."""

import errno
import math
import os
from collections.abc import Callable
from typing import Any

from agentenv._core import ffi, lib
from agentenv.errors import MachineError

ERROR_BYTES = 512

_MACHINE_FAULTS = {
    errno.ECONNRESET: "the machine died",
    errno.EPIPE: "the machine died",
    errno.ESRCH: "the machine died",
    errno.ENOTCONN: "the machine is gone",
    errno.ETIMEDOUT: "the machine stopped answering",
    errno.ETIME: (
        f"the host is so overloaded that a time limit stretched {lib.WIRE_MAX_STRETCH} times over"
    ),
    errno.EPROTO: "the machine broke the protocol",
    errno.EPROTONOSUPPORT: "the guest agent speaks a protocol that this release does not know",
}


class StepFailedError(MachineError):
    """The guest agent answered, and named a step of its work that failed."""


def describe_fault(code: int) -> str:
    return _MACHINE_FAULTS.get(code) or os.strerror(code)


def error_of(code: int, guests_words: str) -> Exception:
    """The exception for an errno of the C core."""
    if code == errno.EREMOTEIO:
        return StepFailedError(f"could not {guests_words}")
    if code in _MACHINE_FAULTS:
        return MachineError(describe_fault(code))
    return OSError(code, os.strerror(code))


def call(function: Callable[..., int], *arguments: Any, error_text: Any = None) -> int:
    """Call into C, again after each signal whose handler returns.

    `error_text` is a buffer for the other side's own words, passed as the last two arguments.
    """
    if error_text is not None:
        arguments = (*arguments, error_text, len(error_text))
    while (result := function(*arguments)) == -errno.EINTR:
        continue
    if result >= 0:
        return result
    raise error_of(-result, ffi.string(error_text).decode(errors="replace") if error_text else "")


def error_buffer() -> Any:
    return ffi.new("char[]", ERROR_BYTES)


def milliseconds(seconds: float) -> int:
    return math.ceil(seconds * 1000)
