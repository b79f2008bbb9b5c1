"""A namespace machine's state: its changed files, and a script that rebuilds its shell."""

import enum
import functools
import mmap
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, BinaryIO, NamedTuple

from agentenv._core import lib
from agentenv._core.channel import Request
from agentenv._host.storage import memory_file, nameless_file, path_of
from agentenv.errors import MachineError, SnapshotError
from agentenv.machines.base import Machine, MachineSpec, State
from agentenv.machines.guest.client import GuestClient
from agentenv.machines.guest.copying import children_of, list_tree
from agentenv.machines.guest.pipeline import Pipeline
from agentenv.machines.guest.sidecars import Sidecar
from agentenv.machines.guest.state import GuestState, Service
from agentenv.machines.namespace.disks import outgrows_memory
from agentenv.machines.namespace.layers import SharedLayer
from agentenv.machines.parts import FRAME_LENGTH, FramedPart, Part

_Write = Callable[[bytes], None]  # takes each payload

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
    for ((__name = ${#DIRSTACK[@]} - 1; __name > 0; __name--)); do
        \builtin printf '\\builtin pushd -n -- %q >/dev/null\n' "${DIRSTACK[__name]}"
    done
    \builtin umask -p
    \builtin compgen -v | while IFS= \builtin read -r __name; do
        case $__name in
        BASH | BASH_[ACLSV]* | BASH_REMATCH | BASHOPTS | BASHPID | SHELLOPTS | _ | __name) ;;
        __status | EPOCH*TIME | EPOCHSECONDS | SECONDS | RANDOM | SRANDOM | LINENO) ;;
        HOSTNAME) case $HOSTNAME in agentenv-*) ;; *) \builtin declare -p HOSTNAME ;; esac ;;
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
    """Its records lie over `layers`, of which the last is the highest."""

    def __init__(self, files: Mapping[str, BinaryIO], facts: Mapping[str, Any], spec: MachineSpec):
        super().__init__(files, facts)
        self.layers: tuple[SharedLayer, ...] = ()
        self.lost_processes: Sequence[str] = ()
        self.records: dict[str, FramedPart] = {}  # in place of those files, if it is for a save
        self._spec = spec

    @property
    def shared_bytes(self) -> int:
        return sum(layer.size for layer in self.layers)

    def is_intact(self) -> bool:
        return all(layer.is_alive() for layer in self.layers)

    def _check_room(self) -> None:
        changes = _changes_of(GuestState.from_facts(self.facts))
        size = self.shared_bytes + sum(os.fstat(self.files[n].fileno()).st_size for n in changes)
        size += sum(part.size for part in self.records.values())
        if self.layers and size > _room(self._spec):
            raise SnapshotError(
                f"The machine's own and shared files come to {size >> 20} MiB, with those since "
                f"deleted or rewritten, and a snapshot has room for {_room(self._spec) >> 20} MiB"
            )

    def _pack_layer(self, layer: SharedLayer, container: int, write: _Write) -> None:
        with _packing():
            layer.pack(container, self._spec.max_changed_bytes, write)

    def standalone(self) -> State:
        if not self.layers:
            return self
        self._check_room()
        changes = _changes_of(GuestState.from_facts(self.facts))
        with ExitStack() as undo:
            whole = self.files.keys() - changes.keys()
            files = {name: undo.enter_context(_reopen(self.files[name])) for name in whole}
            for name, container in changes.items():
                files[name] = file = undo.enter_context(_new_file(self._spec, name))
                for layer in self.layers:
                    self._pack_layer(layer, container, functools.partial(_append, file))
                with _reopen(self.files[name]) as own:
                    shutil.copyfileobj(own, file)
            undo.pop_all()
        return State(files, self.facts)

    def parts(self) -> dict[str, list[Part]]:
        self._check_room()
        parts = super().parts()
        for name, container in _changes_of(GuestState.from_facts(self.facts)).items():
            parts[name] = [self._part_of(layer, container) for layer in self.layers]
            parts[name].append(self.records.get(name) or _spooled(self.files[name]))
        return parts

    def _part_of(self, layer: SharedLayer, container: int) -> Part:
        """It is packed once, for all machines that have the layer."""
        with layer.lock:
            if container not in layer.parts:
                self._pack_layer(layer, container, (part := FramedPart()).append)
                layer.parts[container] = part
            return layer.parts[container]


def _spooled(changes: BinaryIO) -> FramedPart:
    part = FramedPart()
    for request in _unpack(changes):
        part.append(bytes(request.payload))
    return part


def _changes_of(guest: GuestState) -> dict[str, int]:
    """The name of the file with each container's records, and that container's number."""
    return {"changes": 0} | {f"sidecar-{n.number}": n.number for n in guest.layout.sidecars}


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
    *,
    for_save: bool = False,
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
        names = "shell", *(changes := _changes_of(client.state))
        new_file = memory_file if for_save else functools.partial(_new_file, machine.spec)
        files = {name: undo.enter_context(new_file(name)) for name in names}
        records = {name: FramedPart() for name in changes if for_save}
        files["shell"].write(shell)
        with ExitStack() as frozen:
            frozen.callback(client.thaw)
            others, is_alone = client.freeze()
            if others and not drop_processes:
                raise SnapshotError(
                    f"The namespace backend cannot carry processes, and these are running: "
                    f'{", ".join(others)}. End them, or pass processes="drop".'
                )
            answer = client.channel.require(lib.WIRE_ANSWER, limit=lib.WIRE_MAX_ANSWER)
            if sharing is Sharing.ALL_IF_ALONE and not is_alone:
                sharing = Sharing.NONE
            with _packing():
                size, shared = _split(machine, sharing, layers)
                for name, number in changes.items():
                    if number not in shared:
                        to_file = functools.partial(_append, files[name])
                        write: _Write = records[name].append if for_save else to_file
                        _pack(machine, number, write, is_split=size is not None and not number)
                if (scratch := None if size is None else client.seal(shared)) is not None:
                    frozen.pop_all()
        undo.pop_all()
    facts = client.state._replace(services=services)._asdict()
    facts["answer"] = os.fsdecode(answer.data) if answer.submitted else None
    state = LayeredState(files, {**facts, "layers": machine.held.layers}, machine.spec)
    state.layers, state.lost_processes, state.records = layers, others, records
    return Captured(state, scratch, size or 0)


def _split(
    machine: Machine, sharing: Sharing, layers: tuple[SharedLayer, ...]
) -> tuple[int | None, list[int]]:
    """The size of the layer, if there is to be one, and the sidecars that it is to hold whole."""
    client, sidecars = machine.client, machine.client.state.layout.sidecars
    if sharing is Sharing.NONE:
        return None, []
    if wants_unnoticed := sharing is Sharing.UNNOTICED:
        sidecars = [each for each in sidecars if _renames_no_folder(client, each)]
    # The kernel may be too old to share whole folders. The last split is the one that counts.
    size = whole = client.split(unnoticed=False) if sidecars or not wants_unnoticed else None
    shared = [] if whole is None else [each.number for each in sidecars]
    if wants_unnoticed or (sharing is Sharing.ALL and whole is None):
        part = client.split(unnoticed=True)
        size = whole if shared and part is not None else part
        if (size or 0) < _WORTH_A_LAYER:
            return None, []
    # No quota holds layers, and they keep what was deleted since.
    if size is None or size + sum(layer.size for layer in layers) > _room(machine.spec):
        return None, []
    return size, shared


def _renames_no_folder(client: GuestClient, sidecar: Sidecar) -> bool:
    """One in a layer cannot be renamed. PostgreSQL does that only to drop a replication slot."""
    if not (folder := sidecar.storage.postgres_data):
        return False
    with client.inside(sidecar.number):
        return not children_of(list_tree(client, f"{folder}/pg_replslot"))


def _pack(machine: Machine, container: int, write: _Write, *, is_split: bool) -> None:
    with machine.client.inside(container):
        for payload in machine.client.pack(machine.spec.max_changed_bytes, is_split=is_split):
            write(payload)


@contextmanager
def _packing() -> Iterator[None]:
    try:
        yield
    except MachineError as error:
        raise SnapshotError(f"The files could not be captured: {error}") from error


def _append(changes: BinaryIO, payload: bytes) -> None:
    changes.write(FRAME_LENGTH.pack(len(payload)) + payload)


def _reopen(file: BinaryIO) -> BinaryIO:
    return path_of(file).open("rb")


def _unpack(changes: BinaryIO) -> Iterator[Request]:
    """The C core sends each payload straight from the mapped file."""
    if not (size := os.fstat(changes.fileno()).st_size):
        return
    mapped, offset = memoryview(mmap.mmap(changes.fileno(), size, prot=mmap.PROT_READ)), 0
    while (start := offset + FRAME_LENGTH.size) <= size:
        offset = start + min(FRAME_LENGTH.unpack_from(mapped, offset)[0], lib.WIRE_CHUNK)
        yield Request(lib.WIRE_UNPACK, mapped[start:offset])


def restore(pipeline: Pipeline, state: State, spec: MachineSpec) -> tuple[Service, ...]:
    """Add the calls that give a new machine this state. Returns the services to start again."""
    guest = GuestState.from_facts(state.facts)
    pipeline.lay_out(guest.layout)
    for name, container in _changes_of(guest).items():
        with pipeline.inside(container):
            pipeline.add_all(_unpack(state.files[name]), may_block=False)
    pipeline.state = pipeline.state._replace(has_name_server=guest.has_name_server)
    pipeline.mount_images(spec.mounts)
    pipeline.add(Request(lib.WIRE_HELLO))  # again, since /etc/hosts now names only the original
    pipeline.set_profile(guest.profile)
    if shell := os.pread(state.files["shell"].fileno(), lib.WIRE_MAX_ACTION, 0):
        pipeline.start_shell(guest.read_only, startup_files=False)
        pipeline.add(Request(lib.WIRE_RUN, _ABORT_TRAP.sub(b"", shell)))
        pipeline.clear_clock()
    if (answer := state.facts.get("answer")) is not None:
        pipeline.add(Request(lib.WIRE_ANSWER, os.fsencode(answer), lib.WIRE_ANSWER_SET))
    if guest.driver:
        pipeline.start_driver(guest.driver)
    return guest.services
