"""A namespace machine's state: its changed files, and a script that rebuilds its shell."""

import mmap
import os
import re
import struct
from collections.abc import Iterator
from contextlib import ExitStack
from typing import BinaryIO

from agentenv._core import lib
from agentenv._core.channel import Request
from agentenv._storage import memory_file, nameless_file, path_of
from agentenv.backends.base import Machine, State
from agentenv.backends.client import Pipeline, Service
from agentenv.backends.namespace.disks import outgrows_memory
from agentenv.backends.profile import Profile
from agentenv.errors import MachineError, SnapshotError

_LENGTH = struct.Struct("<I")

# The guest agent sets its own, which may be newer than the snapshot's.
_ABORT_TRAP = re.compile(rb"^trap -- '.*kill -INT \$\$.*' SIGRTMAX$", re.MULTILINE)

# Options come first, as they change how the rest is parsed; aliases and `set -e` come last.
_DESCRIBE_SHELL = rb"""(
    __status=$?
    \command echo 'unset PATH HOME USER TERM LC_CTYPE OMP_NUM_THREADS'
    if \command test -z "${BASH_VERSION-}"; then
        export -p
        echo "cd '$(pwd | sed "s/'/'\\\\''/g")'; umask $(umask)"
        exit
    fi
    \builtin shopt -p
    \builtin printf 'cd -- %q\n' "$(\builtin pwd)"
    \builtin umask -p
    \builtin compgen -v | while IFS= \builtin read -r __name; do
        case $__name in
        BASH | BASH_[ACLSV]* | BASH_REMATCH | BASHOPTS | BASHPID | SHELLOPTS | _ | __name) ;;
        __status | EPOCH*TIME | EPOCHSECONDS | SECONDS | RANDOM | SRANDOM | HOSTNAME | LINENO) ;;
        UID | EUID | PPID | GROUPS | FUNCNAME | PIPESTATUS | DIRSTACK | HISTCMD) ;;
        PROMPT_COMMAND | PS1) ;;
        *) \builtin declare -p "$__name" ;;
        esac
    done
    \builtin echo "set -- ${*@Q}"
    \builtin trap -p
    \builtin declare -f
    \builtin alias -p
    \builtin set +o | while \builtin read -r __line; do \builtin echo "\\builtin $__line"; done
    \builtin echo "\\builtin return $__status"
)"""


def capture(machine: Machine, image: BinaryIO, *, drop_processes: bool) -> State:
    client, shell = machine.client, b""
    if client.state.has_shell:
        shell = client.channel.require(
            lib.WIRE_QUERY, _DESCRIBE_SHELL, limit=lib.WIRE_MAX_ACTION
        ).data
    if len(shell) == lib.WIRE_MAX_ACTION:
        raise SnapshotError("The shell's variables and functions take more than 2 MiB")

    with ExitStack() as undo:
        new_file = nameless_file if outgrows_memory(machine.spec) else memory_file
        files = {name: undo.enter_context(new_file(name)) for name in ("changes", "shell")}
        files["image"] = undo.enter_context(path_of(image).open("rb"))
        files["shell"].write(shell)
        try:
            others = client.freeze()
            if others and not drop_processes:
                raise SnapshotError(
                    f"The namespace backend cannot carry processes, and these are running: "
                    f'{", ".join(others)}. End them, or pass processes="drop".'
                )
            _pack(machine, files["changes"])
        finally:
            client.thaw()
        undo.pop_all()
    facts = ("read_only", "profile", "services", "driver")
    return State(files, {name: getattr(client.state, name) for name in facts})


def _pack(machine: Machine, changes: BinaryIO) -> None:
    try:
        for payload in machine.client.pack(machine.spec.max_changed_bytes):
            changes.write(_LENGTH.pack(len(payload)) + payload)
    except MachineError as error:
        raise SnapshotError(f"The files could not be captured: {error}") from error


def _unpack(changes: BinaryIO) -> Iterator[Request]:
    """The C core sends each payload straight from the mapped file."""
    if not (size := os.fstat(changes.fileno()).st_size):
        return
    mapped, offset = memoryview(mmap.mmap(changes.fileno(), size, prot=mmap.PROT_READ)), 0
    while (start := offset + _LENGTH.size) <= size:
        offset = start + min(_LENGTH.unpack_from(mapped, offset)[0], lib.WIRE_CHUNK)
        yield Request(lib.WIRE_UNPACK, mapped[start:offset])


def restore(pipeline: Pipeline, state: State) -> tuple[Service, ...]:
    """Add the calls that give a new machine this state. Returns the services to start again."""
    for request in _unpack(state.files["changes"]):
        pipeline.add(request)
    pipeline.add(Request(lib.WIRE_HELLO))  # again, since /etc/hosts now names only the original
    pipeline.set_profile(Profile.from_json(state.facts["profile"]))
    if shell := os.pread(state.files["shell"].fileno(), lib.WIRE_MAX_ACTION, 0):
        pipeline.start_shell(state.facts["read_only"], startup_files=False)
        pipeline.add(Request(lib.WIRE_RUN, _ABORT_TRAP.sub(b"", shell)))
    if state.facts["driver"]:
        pipeline.start_driver(state.facts["driver"])
    return tuple(Service(*each) for each in state.facts["services"])
