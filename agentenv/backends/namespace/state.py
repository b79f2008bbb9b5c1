"""A namespace machine's state: its changed files, and a script that rebuilds its shell."""

import os
import re
import struct
from contextlib import ExitStack
from typing import BinaryIO

from agentenv._core import lib
from agentenv._storage import memory_file, nameless_file, path_of
from agentenv.backends.base import Machine, Service, State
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
    channel, shell = machine.channel, b""
    if machine.has_shell:
        shell = channel.require(lib.WIRE_QUERY, _DESCRIBE_SHELL, limit=lib.WIRE_MAX_ACTION).data
    if len(shell) == lib.WIRE_MAX_ACTION:
        raise SnapshotError("The shell's variables and functions take more than 2 MiB")

    with ExitStack() as undo:
        new_file = nameless_file if outgrows_memory(machine.spec) else memory_file
        files = {name: undo.enter_context(new_file(name)) for name in ("changes", "shell")}
        files["image"] = undo.enter_context(path_of(image).open("rb"))
        files["shell"].write(shell)
        try:
            others = channel.require(lib.WIRE_FREEZE).text.splitlines()
            if others and not drop_processes:
                raise SnapshotError(
                    f"The namespace backend cannot carry processes, and these are running: "
                    f'{", ".join(others)}. End them, or pass processes="drop".'
                )
            _pack(machine, files["changes"])
        finally:
            channel.require(lib.WIRE_THAW)
        undo.pop_all()
    facts = {
        "read_only": machine.read_only,
        "profile": machine.profile,
        "services": machine.services,
        "driver": machine.driver,
    }
    return State(files, facts)


def _pack(machine: Machine, changes: BinaryIO) -> None:
    try:
        for payload in machine.channel.pack(machine.spec.max_changed_bytes):
            changes.write(_LENGTH.pack(len(payload)) + payload)
    except MachineError as error:
        raise SnapshotError(f"The files could not be captured: {error}") from error


def restore(machine: Machine, state: State) -> None:
    changes, offset = state.files["changes"].fileno(), 0
    while header := os.pread(changes, _LENGTH.size, offset):
        length = min(_LENGTH.unpack(header)[0], lib.WIRE_CHUNK)
        machine.channel.require(lib.WIRE_UNPACK, os.pread(changes, length, offset + len(header)))
        offset += len(header) + length
    machine.channel.handshake()  # again, since /etc/hosts now names only the original
    machine.set_profile(Profile.from_json(state.facts["profile"]))
    machine.stopped_services = tuple(Service(*each) for each in state.facts["services"])
    if shell := os.pread(state.files["shell"].fileno(), lib.WIRE_MAX_ACTION, 0):
        machine.start_shell(state.facts["read_only"], startup_files=False)
        machine.channel.require(lib.WIRE_RUN, _ABORT_TRAP.sub(b"", shell))
    if state.facts["driver"]:
        machine.start_driver(state.facts["driver"])
