"""A namespace machine's state: its changed files, and a script that rebuilds its shell."""

import enum
import functools
import mmap
import os
import re
import shutil
import struct
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, BinaryIO, NamedTuple

from agentenv._core import lib
from agentenv._core.channel import Request
from agentenv._host.storage import memory_file, nameless_file, path_of
from agentenv.errors import MachineError, SnapshotError
from agentenv.machines.base import Machine, MachineSpec, State
from agentenv.machines.guest.client import Pipeline
from agentenv.machines.guest.state import GuestState, Service
from agentenv.machines.namespace.disks import outgrows_memory
from agentenv.machines.namespace.layers import SharedLayer

_LENGTH = struct.Struct("<I")

# A layer costs a process and a new machine. Each file counts as a page at least.
_WORTH_A_LAYER = 1 << 20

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


class Sharing(enum.Enum):
    """Which of a machine's changed files are to become a layer. The others are copied."""

    NONE = enum.auto()
    UNNOTICED = enum.auto()  # those for which renames and hard links work as before
    ALL = enum.auto()  # but only those if the kernel is too old
    ALL_IF_ALONE = enum.auto()  # but none then, or if anything runs besides the shell


class LayeredState(State):
    """Its "changes" lie over `layers`, of which the last is the highest."""

    def __init__(self, files: Mapping[str, BinaryIO], facts: Mapping[str, Any], spec: MachineSpec):
        super().__init__(files, facts)
        self.layers: tuple[SharedLayer, ...] = ()
        self._spec = spec

    @property
    def shared_bytes(self) -> int:
        return sum(layer.size for layer in self.layers)

    def is_intact(self) -> bool:
        return all(layer.is_alive() for layer in self.layers)

    def standalone(self) -> State:
        if not self.layers:
            return self
        size = self.shared_bytes + os.fstat(self.files["changes"].fileno()).st_size
        if size > _room(self._spec):
            raise SnapshotError(
                f"The machine's own and shared files come to {size >> 20} MiB, with those since "
                f"deleted or rewritten, and a snapshot has room for {_room(self._spec) >> 20} MiB"
            )
        with ExitStack() as undo, _packing():
            whole = self.files.keys() - {"changes"}
            files = {name: undo.enter_context(_reopen(self.files[name])) for name in whole}
            files["changes"] = changes = undo.enter_context(_new_file(self._spec, "changes"))
            for layer in self.layers:
                layer.pack(self._spec.max_changed_bytes, functools.partial(_append, changes))
            with _reopen(self.files["changes"]) as own:
                shutil.copyfileobj(own, changes)
            undo.pop_all()
        return State(files, self.facts)


def _new_file(spec: MachineSpec, name: str) -> BinaryIO:
    return (nameless_file if outgrows_memory(spec) else memory_file)(name)


def _room(spec: MachineSpec) -> int:
    """For changed files, as the guest agent sets it."""
    return (spec.disk_mib or spec.mem_size_mib // 2) << 20


def layers_of(state: State | None) -> tuple[SharedLayer, ...]:
    return state.layers if isinstance(state, LayeredState) else ()


class Captured(NamedTuple):
    """With a `scratch` mount, the machine stays frozen, and the state lacks what that holds."""

    state: LayeredState
    scratch: int | None = None
    scratch_bytes: int = 0


def capture(
    machine: Machine,
    layers: tuple[SharedLayer, ...],
    services: tuple[Service, ...],
    drop_processes: bool,
    sharing: Sharing,
) -> Captured:
    """Its clones will start those `services`."""
    client, shell = machine.client, b""
    if client.state.has_shell:
        shell = client.channel.require(
            lib.WIRE_QUERY, _DESCRIBE_SHELL, limit=lib.WIRE_MAX_ACTION
        ).data
    if len(shell) == lib.WIRE_MAX_ACTION:
        raise SnapshotError("The shell's variables and functions take more than 2 MiB")

    with ExitStack() as undo:
        sidecars = {f"sidecar-{each.number}": each.number for each in client.state.layout.sidecars}
        names = "changes", "shell", *sidecars
        files = {name: undo.enter_context(_new_file(machine.spec, name)) for name in names}
        files["shell"].write(shell)
        with ExitStack() as frozen:
            frozen.callback(client.thaw)
            others, is_alone = client.freeze()
            if others and not drop_processes:
                raise SnapshotError(
                    f"The namespace backend cannot carry processes, and these are running: "
                    f'{", ".join(others)}. End them, or pass processes="drop".'
                )
            if sharing is Sharing.ALL_IF_ALONE and not is_alone:
                sharing = Sharing.NONE
            for name, number in sidecars.items():
                with _packing(), client.inside(number):
                    for payload in client.pack(machine.spec.max_changed_bytes):
                        _append(files[name], payload)
            scratch, size = _pack(machine, files["changes"], sharing, layers)
            if scratch is not None:
                frozen.pop_all()
        undo.pop_all()
    facts = client.state._replace(services=services)._asdict()
    state = LayeredState(files, {**facts, "layers": machine.held.layers}, machine.spec)
    state.layers = layers
    return Captured(state, scratch, size)


def _pack(
    machine: Machine, changes: BinaryIO, sharing: Sharing, layers: tuple[SharedLayer, ...]
) -> tuple[int | None, int]:
    """Returns the mount that has the rest, if any, and its size."""
    client, size = machine.client, None
    with _packing():
        if sharing in (Sharing.ALL, Sharing.ALL_IF_ALONE):
            size = client.split(unnoticed=False)
        if size is None and sharing in (Sharing.ALL, Sharing.UNNOTICED):
            size = client.split(unnoticed=True)
            size = size if size and size >= _WORTH_A_LAYER else None
        if size and size + sum(layer.size for layer in layers) > _room(machine.spec):
            size = None  # No quota holds layers, and they keep what was deleted since.
        for payload in client.pack(machine.spec.max_changed_bytes, is_split=size is not None):
            _append(changes, payload)
        return (None, 0) if size is None else (client.seal(), size)


@contextmanager
def _packing() -> Iterator[None]:
    try:
        yield
    except MachineError as error:
        raise SnapshotError(f"The files could not be captured: {error}") from error


def _append(changes: BinaryIO, payload: bytes) -> None:
    changes.write(_LENGTH.pack(len(payload)) + payload)


def _reopen(file: BinaryIO) -> BinaryIO:
    return path_of(file).open("rb")


def _unpack(changes: BinaryIO) -> Iterator[Request]:
    """The C core sends each payload straight from the mapped file."""
    if not (size := os.fstat(changes.fileno()).st_size):
        return
    mapped, offset = memoryview(mmap.mmap(changes.fileno(), size, prot=mmap.PROT_READ)), 0
    while (start := offset + _LENGTH.size) <= size:
        offset = start + min(_LENGTH.unpack_from(mapped, offset)[0], lib.WIRE_CHUNK)
        yield Request(lib.WIRE_UNPACK, mapped[start:offset])


def restore(pipeline: Pipeline, state: State, spec: MachineSpec) -> tuple[Service, ...]:
    """Add the calls that give a new machine this state. Returns the services to start again."""
    guest = GuestState.from_facts(state.facts)
    pipeline.lay_out(guest.layout)
    pipeline.add_all(_unpack(state.files["changes"]), may_block=False)
    for sidecar in guest.layout.sidecars:
        with pipeline.inside(sidecar.number):
            pipeline.add_all(_unpack(state.files[f"sidecar-{sidecar.number}"]), may_block=False)
    pipeline.state = pipeline.state._replace(has_name_server=guest.has_name_server)
    pipeline.mount_images(spec.mounts)
    pipeline.add(Request(lib.WIRE_HELLO))  # again, since /etc/hosts now names only the original
    pipeline.set_profile(guest.profile)
    if shell := os.pread(state.files["shell"].fileno(), lib.WIRE_MAX_ACTION, 0):
        pipeline.start_shell(guest.read_only, startup_files=False)
        pipeline.add(Request(lib.WIRE_RUN, _ABORT_TRAP.sub(b"", shell)))
        pipeline.clear_clock()
    if guest.driver:
        pipeline.start_driver(guest.driver)
    return guest.services
