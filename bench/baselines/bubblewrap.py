"""What a careful user would write with no agentenv: bash under bubblewrap, as a Gymnasium env.

It reports exit codes and has a deadline. It has no writable root, no limits and no verifier.
"""

import os
import secrets
import select
import shlex
import subprocess
from collections.abc import Sequence
from typing import Any

import gymnasium

from agentenv import AnyText

_TIMEOUT = 60
_LINKS = [name for name in ("/bin", "/lib", "/lib64") if os.path.exists(name)]
_HOST_MOUNTS = (
    *shlex.split("--ro-bind /usr /usr --tmpfs /app"),
    *(word for name in _LINKS for word in ("--symlink", f"usr{name}", name)),
)


class BubblewrapEnv(gymnasium.Env[str, str]):
    def __init__(self, mounts: Sequence[str] = _HOST_MOUNTS) -> None:
        self._command = [
            *shlex.split("bwrap --unshare-all --die-with-parent --new-session"),
            *mounts,
            *shlex.split("--proc /proc --dev /dev --tmpfs /tmp --chdir /app"),
            *shlex.split("bash --norc --noprofile"),
        ]
        self.observation_space, self.action_space = AnyText(), AnyText()
        self._marker = secrets.token_hex(4)  # Short, since bash reads a pipe a byte at a time.
        self._shells: list[subprocess.Popen[bytes]] = []

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[str, dict[str, Any]]:
        super().reset(seed=seed)
        # The old shell dies while the new one starts, and is reaped one reset later.
        self._end_shells(keep_unreaped=1)
        environment = {"PATH": "/usr/bin:/bin", "LC_CTYPE": "C.UTF-8"}
        shell = subprocess.Popen(
            self._command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=environment,
        )
        assert shell.stdin
        assert shell.stdout
        self._shells.append(shell)
        self._input, self._output = shell.stdin.fileno(), shell.stdout.fileno()
        self._poller = select.poll()
        self._poller.register(self._output, select.POLLIN)
        return "", {}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        line = f"eval {shlex.quote(action)} </dev/null; echo {self._marker}$?\n"
        os.write(self._input, line.encode())
        received, marker = b"", self._marker.encode()
        while not (received.endswith(b"\n") and marker in received[-16:]):
            if not self._poller.poll(_TIMEOUT * 1000) or not (more := os.read(self._output, 65536)):
                raise RuntimeError(f"the shell hung or died: {received!r}")
            received += more
        output, _, status = received.rpartition(marker)
        return output.decode(errors="replace"), 0.0, False, False, {"exit_code": int(status)}

    def _end_shells(self, keep_unreaped: int) -> None:
        for shell in self._shells:
            shell.kill()
        while len(self._shells) > keep_unreaped:
            with self._shells.pop(0):
                pass

    def close(self) -> None:
        self._end_shells(keep_unreaped=0)
