"""An interactive shell in place of a verifier, with the verifier's files, variables and powers."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager

from agentenv._host.config import MAX_SECONDS
from agentenv.machines.base import Machine
from agentenv.tasks.task import Files, Task

Terminal = Callable[[Machine], AbstractAsyncContextManager[str]]
"""Opens a terminal on a machine, which no session controls, and gives its path there."""

SECONDS = MAX_SECONDS

_VERIFY = """#!/bin/sh
rm -f "$REWARD_FILE"
"$VERIFIER_SHELL" "${0%/*}/../verify.sh" </dev/null
status=$?
if [ -s "$REWARD_FILE" ]; then echo '$REWARD_FILE holds:'; cat "$REWARD_FILE"; echo; fi
echo "The verifier exited with $status."
exit $status
"""


def files(task: Task) -> Files:
    """For the verifier's private directory: its script, and a command that runs that."""
    return {"verify.sh": task.verify.encode(), "shell/verify": _VERIFY}


def script(prelude: bytes, terminal: str) -> bytes:
    """The prelude's variables are exported, since the script runs in a shell of its own.

    It leads a session, so the first terminal that it opens is the one that controls it.
    """
    start = f"""
        export VERIFIER_SHELL="${{BASH:-/bin/sh}}" PATH="$PATH:$TMPDIR/shell" PS1='verifier# '
        export TERM="${{TERM:-xterm-256color}}" HISTFILE= ENV=
        exec <>{terminal} >&0 2>&0
        exec "$VERIFIER_SHELL" ${{BASH:+--norc}} -i
    """
    return b"set -a; " + prelude + start.encode()
