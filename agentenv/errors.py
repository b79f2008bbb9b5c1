"""Every exception that agentenv raises, split by whose fault it is."""

import errno
import resource
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class AgentEnvError(Exception):
    """The base of every exception of ours."""


class ArgumentError(AgentEnvError, ValueError):
    """An argument or option has a value that cannot work."""


class ArgumentTypeError(AgentEnvError, TypeError):
    """An argument or option has the wrong type, or does not exist."""


class UsageError(AgentEnvError, RuntimeError):
    """A call came at the wrong time, such as `step` before `reset`, or anything after `close`."""


class HostError(AgentEnvError):
    """This host lacks something or has hit a limit. `agentenv doctor` says more."""


class MachineError(AgentEnvError):
    """A machine died, fell silent or broke the protocol."""


class GuestFileError(AgentEnvError, OSError):
    """A file in the guest could not be read, written or run. `errno` is the guest's.

    As with `OSError` itself, the errno also makes it a `FileNotFoundError`, and so on.
    """

    def __new__(cls, *arguments: Any) -> "GuestFileError":
        builtin = type(OSError(*arguments)) if cls is GuestFileError else OSError
        return OSError.__new__(_GUEST_FILE_ERRORS.get(builtin, cls), *arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        kind, *rest = tuple(super().__reduce__())
        return (GuestFileError if kind in _GUEST_FILE_ERRORS.values() else kind), *rest


_GUEST_FILE_ERRORS: dict[type[OSError], type[GuestFileError]] = {
    builtin: type("GuestFileError", (GuestFileError, builtin), {})
    for builtin in {type(OSError(code, "")) for code in errno.errorcode} - {OSError}
}


class TaskError(AgentEnvError):
    """A task cannot be loaded, or its set-up failed."""


class ImageError(AgentEnvError):
    """An image could not be found, pulled, built or trusted."""


class SnapshotError(AgentEnvError):
    """A snapshot could not be taken, saved or trusted."""


class PoolTimeoutError(AgentEnvError, TimeoutError):
    """No env of the pool came free in time."""


class ProcessTimeoutError(AgentEnvError, subprocess.TimeoutExpired, TimeoutError):
    """A process had not ended when `wait` gave up. It runs on."""


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """For the imports of an optional dependency."""
    try:
        yield
    except ImportError as error:
        raise HostError(f"{error}. In agentenv's clone, run: pip install -e '.[{extra}]'") from None


def _describe_limit(error: OSError) -> str:
    if error.errno == errno.EMFILE:
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        return f"this process may open only {limit} descriptors; raise `ulimit -n`"
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return f"{error}; free some disk, or point AGENTENV_HOME and TMPDIR at another"
    if error.errno == errno.EAGAIN:
        return "the limit on processes is reached; raise `ulimit -u` or the cgroup's pids.max"
    if error.errno in (errno.ENOLCK, errno.ENOSYS):
        return f"{error}; if the cache's file system has no locks, point AGENTENV_HOME at another"
    return str(error)


@contextmanager
def host_errors(doing: str) -> Iterator[None]:
    """Turn the host's `OSError`s into a `HostError` that names the stage and the limit."""
    try:
        yield
    except OSError as error:
        if isinstance(error, AgentEnvError):
            raise
        raise HostError(f"Could not {doing}: {_describe_limit(error)}") from error
