"""The scripts that turn a set's image into the one that episodes start on. Each adds a layer."""

import functools
import shlex
from pathlib import Path

from agentenv.tasks.scripts import printf

_GUEST = Path(__file__).with_name("guest")


@functools.cache
def _source(name: str) -> str:
    return (_GUEST / name).read_text()


def _enter(top: str) -> str:
    return f"set -eo pipefail\ncd {shlex.quote(top)}\n{_source('git.sh')}"


def _speed() -> str:
    """These change nothing that a command prints, so an image may do without them."""
    programs = (shlex.quote(_source(name)) for name in ("compiling.py", "bytecode_hook.py"))
    return f"set -- {' '.join(programs)}\n{_source('speed.sh')}"


def git_apply(patch: str, *flags: str) -> str:
    data = printf(patch.encode(errors="replace"))
    return f"{data} | git apply --whitespace=nowarn {' '.join(flags)}"


def at_commit(top: str, commit: str, first: str = "") -> tuple[str, ...]:
    """For an image of one task, whose history ends at that commit."""
    start = f"{first}\ngo_to {shlex.quote(commit)}\n"
    return (f"{_enter(top)}{start}(set +e\n{_speed()}) &\nforget_the_future\nwait",)


def with_bug(top: str, patch: str, paths: tuple[str, ...]) -> tuple[str, ...]:
    """For an image of many tasks, which share the first layer."""
    shared = f"{_enter(top)}set +e\n{_speed()}\ntrue"
    forgetting = f"forget_bytecode {shlex.join(paths)}\nforget_the_past {shlex.join(paths)}"
    return shared, f"{_enter(top)}{git_apply(patch, '--recount')}\n{forgetting}"
