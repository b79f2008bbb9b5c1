"""The errors that clients get, and which of ours become which."""

import errno
from typing import Any

from agentenv.errors import AgentEnvError, GuestFileError, HostError, MachineError, UsageError

_STATUS_BY_ERRNO = {
    errno.EACCES: 403,
    errno.EAGAIN: 429,
    errno.EDQUOT: 507,
    errno.EEXIST: 409,
    errno.ENOENT: 404,
    errno.ENOSPC: 507,
    errno.EPERM: 403,
    errno.EROFS: 403,
}


class ApiError(AgentEnvError):
    """An answer with an HTTP status. Clients choose their exception by it."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.status, str(self))


def unsupported(feature: str) -> ApiError:
    return ApiError(400, f"agentenv does not support {feature}")


def not_running(sandbox_id: str, *, is_paused: bool = False, is_lost: bool = False) -> ApiError:
    """Clients look for the words "was not found"."""
    ended = (
        "was lost: its machine or node died" if is_lost else "was killed or reached its end of life"
    )
    why = "is paused: connect to it" if is_paused else ended
    return ApiError(502, f"The running sandbox {sandbox_id:.40} was not found. The sandbox {why}.")


def at_capacity(why: str) -> ApiError:
    """Harbor waits for room when it sees "maximum number of concurrent"."""
    return ApiError(429, f"This host has its maximum number of concurrent sandboxes: {why}")


def as_api_error(error: Exception) -> ApiError:
    if not isinstance(error, AgentEnvError):
        return ApiError(500, f"The server failed with {type(error).__name__}: see its log")
    if isinstance(error, ApiError):
        return error
    if isinstance(error, GuestFileError):
        return ApiError(_STATUS_BY_ERRNO.get(error.errno or 0, 400), error.strerror or str(error))
    status = 503 if isinstance(error, HostError | MachineError | UsageError) else 400
    return ApiError(status, str(error))
