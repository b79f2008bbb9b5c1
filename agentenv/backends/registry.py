"""Shares one launcher among all of this process's users of a spec."""

import collections
import os
import threading

from agentenv.backends.base import Launcher, Spec
from agentenv.backends.firecracker.launcher import FirecrackerLauncher
from agentenv.backends.namespace.launcher import NamespaceLauncher

_KINDS: dict[str, type[FirecrackerLauncher | NamespaceLauncher]] = {
    "firecracker": FirecrackerLauncher,
    "namespace": NamespaceLauncher,
}

_lock = threading.Lock()
_launchers: dict[Spec, Launcher] = {}
_users: collections.Counter[Spec] = collections.Counter()


def acquire_launcher(spec: Spec) -> Launcher:
    with _lock:
        if spec not in _launchers:
            _launchers[spec] = _KINDS[spec.backend](spec)
        _users[spec] += 1
        return _launchers[spec]


def release_launcher(spec: Spec) -> None:
    with _lock:
        _users[spec] -= 1
        if not _users[spec]:
            del _users[spec]
            _launchers.pop(spec).close()


def _start_afresh() -> None:
    global _lock, _launchers, _users
    _inherited.append(_launchers)
    _lock, _launchers, _users = threading.Lock(), {}, collections.Counter()


# A forked child must neither use its parent's launchers nor let them be collected.
_inherited: list[object] = []
os.register_at_fork(after_in_child=_start_afresh)
