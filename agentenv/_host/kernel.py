"""What both backends need of the host's kernel."""

import platform
import re
from contextlib import suppress
from pathlib import Path

from agentenv._core import ffi, lib
from agentenv.errors import HostError


def linux_version(release: str) -> tuple[int, ...]:
    """The first two numbers of what `uname -r` prints."""
    return tuple(map(int, re.findall(r"\d+", release)[:2]))


def read_setting(path: str) -> str:
    """A file of /proc or /sys, or "" where this kernel has none."""
    with suppress(OSError):
        return Path(path).read_text().strip()
    return ""


def require_system_calls() -> None:
    if missing := lib.kernel_missing_call():
        raise HostError(
            f"This host refuses the system call {ffi.string(missing).decode()}. agentenv needs "
            f"Linux 5.10 or later, and this is {platform.release()}. If that is new enough, a "
            "seccomp profile is in the way: update the container's runtime, or start it with "
            "`--security-opt seccomp=unconfined`."
        )
