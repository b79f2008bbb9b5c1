"""Asks the clean machine's git about the policy's changes. The policy's own git could lie."""

import itertools
import os
import posixpath
import shlex
import stat
from collections.abc import Iterable, Sequence

from agentenv.errors import TaskError
from agentenv.machines.guest.api import describe_exit
from agentenv.machines.guest.client import GuestClient
from agentenv.machines.guest.copying import Entry, copy_entries
from agentenv.tasks.grading.harness import Versions, upward

MAX_PATCHED_BYTES = 16 << 20  # of the files in a patch, before and after

_SCRATCH = "/dev/shm/.agentenv-git"
_SECONDS = 300

# A path in a submodule is fatal, so then each is asked for alone.
_LIST_IGNORED = f"""
ask="git -c safe.directory={{top}} -C {{top}} check-ignore -z --stdin"
eval "$ask" <{_SCRATCH}/paths || test $? = 1 ||
    xargs -0 -n 1 sh -c "printf '%s\\\\0' \\"\\$0\\" | $ask" <{_SCRATCH}/paths
exit 0
"""
_DIFF = f"""
set -e; export GIT_DIR={_SCRATCH}/git HOME={_SCRATCH}; rm -rf $GIT_DIR
git init -q --bare --template=; mkdir $GIT_DIR/info
echo '* -text -filter -ident -working-tree-encoding {{diff}}' >$GIT_DIR/info/attributes
cd {{top}}; git --work-tree=. update-index --add -z --stdin <{_SCRATCH}/old
before=$(git write-tree); rm -f $GIT_DIR/index
cd {_SCRATCH}/tree{{top}}; git --work-tree=. update-index --add -z --stdin <{_SCRATCH}/new
git diff-index --cached --patch --binary -M $before
"""


def _write_list(guest: GuestClient, name: str, paths: Iterable[str]) -> None:
    guest.write_file(f"{_SCRATCH}/{name}", b"".join(os.fsencode(path) + b"\0" for path in paths))


def _ask(guest: GuestClient, script: str) -> bytes:
    reply = guest.run(f"exec 2>/dev/null\n{script}", _SECONDS, 4 * MAX_PATCHED_BYTES, trusted=True)
    if reply.flags or reply.status:
        raise TaskError(f"git, asked about the changes, {describe_exit(reply, _SECONDS)}")
    return reply.data


def ignored(clean: GuestClient, top: str, paths: Sequence[str]) -> set[str]:
    """Those of the paths that the repository at `top` neither tracks nor would add."""
    if not (inside := [path for path in paths if path.startswith(f"{top}/")]):
        return set()
    _write_list(clean, "paths", ("." + path.removeprefix(top) for path in inside))
    listed = _ask(clean, _LIST_IGNORED.format(top=shlex.quote(top)))
    clean.remove(_SCRATCH)
    return {top + path[1:] for path in os.fsdecode(listed).split("\0")[:-1]}


def _size(edit: Versions) -> int:
    return sum(entry.size for entry in (edit.new, edit.old) if entry)


def diff(source: GuestClient, clean: GuestClient, top: str, edits: Sequence[Versions]) -> str:
    """The edits of files below `top`, for `git apply`. The largest are left out if need be."""
    inside = sorted((each for each in edits if each.path.startswith(f"{top}/")), key=_size)
    totals = itertools.accumulate(map(_size, inside))
    fitting = {
        each.path.removeprefix(f"{top}/"): each
        for each, total in zip(inside, totals, strict=True)
        if total <= MAX_PATCHED_BYTES
    }
    if not fitting:
        return ""
    new = {name: each.new for name, each in fitting.items() if each.new}
    _write_list(clean, "old", (name for name, each in fitting.items() if each.old))
    _write_list(clean, "new", new)
    folders = {each for name in new for each in upward(posixpath.dirname(f"{top}/{name}"))}
    entries = [(path, Entry(stat.S_IFDIR | 0o755)) for path in sorted({*folders, *upward(top)})]
    entries += [(f"{top}/{name}", entry) for name, entry in new.items()]
    clean.make_directories([f"{_SCRATCH}/tree"])
    copy_entries(source, clean, [], entries, below=f"{_SCRATCH}/tree")
    try:
        return _diff(clean, top, "!diff").decode()
    except UnicodeDecodeError:  # A binary patch is ASCII.
        return _diff(clean, top, "-diff").decode()
    finally:
        clean.remove(_SCRATCH)


def _diff(clean: GuestClient, top: str, attribute: str) -> bytes:
    return _ask(clean, _DIFF.format(top=shlex.quote(top), diff=attribute))
