"""One disposable Linux machine."""

import dataclasses
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray

from agentenv import config
from agentenv._core import lib
from agentenv._core.channel import Channel, Reply
from agentenv.backends.base import Machine
from agentenv.config import Source, StrPath, VmConfig
from agentenv.errors import ArgumentError, ArgumentTypeError, UsageError
from agentenv.network.rules import Domains, Rules
from agentenv.sandbox.files import read_file, write_file
from agentenv.sandbox.origin import Origin, find_origin
from agentenv.sandbox.recipe import Recipe
from agentenv.sandbox.snapshot import Snapshot
from agentenv.sandbox.supply import Order, Supply

Processes = Literal["keep", "drop"]

_MAX_FORKS = 4096
_STATUS_TIMED_OUT = 124


@dataclasses.dataclass(frozen=True, slots=True)
class Result:
    """What a command did."""

    output: str
    """Standard output and error, in the order written. Invalid UTF-8 becomes U+FFFD."""
    exit_code: int
    """124 after a time-out."""
    timed_out: bool
    shell_lost: bool
    """The shell ended. The next command gets a new one, without its directory or variables."""
    cut_bytes: int
    """How much was cut from the middle of `output`."""


def result_of(reply: Reply) -> Result:
    flags = reply.checked().flags
    timed_out, shell_lost = bool(flags & lib.WIRE_TIMED_OUT), bool(flags & lib.WIRE_SHELL_LOST)
    status = reply.status + 128 * bool(flags & lib.WIRE_SIGNALLED)
    exit_code = _STATUS_TIMED_OUT if timed_out else status
    return Result(reply.text, exit_code, timed_out, shell_lost, reply.arg)


def drops_processes(processes: Processes) -> bool:
    return config.one_of("processes", processes, ["keep", "drop"]) == "drop"


class Sandbox:
    """A machine with one lasting shell, for one thread at a time.

    docs/reference.md describes the options.
    """

    def __init__(
        self,
        image: StrPath | None = None,
        *,
        backend: str | None = None,
        vcpus: int | None = None,
        mem_size_mib: int | str | None = None,
        disk_mib: int | str | None = None,
        max_processes: int | None = None,
        allowed_domains: Domains | None = None,
        kernel_image: StrPath | None = None,
        rootfs: StrPath | None = None,
        snapshot_path: StrPath | None = None,
        cpu_affinity: Sequence[int] | None = None,
        jailer: bool | int | None = None,
        vm_config: Source | None = None,
        frame_shape: Sequence[int] | None = None,
        snapshot: Snapshot | None = None,
    ) -> None:
        arguments = {
            "image": image,
            "backend": backend,
            "vcpus": vcpus,
            "mem_size_mib": mem_size_mib,
            "disk_mib": disk_mib,
            "max_processes": max_processes,
            "kernel_image": kernel_image,
            "rootfs": rootfs,
            "snapshot_path": snapshot_path,
            "cpu_affinity": cpu_affinity,
            "jailer": jailer,
            "vm_config": vm_config,
            "frame_shape": frame_shape,
        }
        options = config.gather_options(arguments, [*config.VM_OPTIONS, "frame_shape"])
        network = Rules.parse(allowed_domains)
        origin = find_origin(VmConfig.take_from(options), network, snapshot)
        self._order_first_machine(Recipe(origin, Rules(agent=network.agent)))
        try:
            self._take_delivery()
        except BaseException:
            self.close()
            raise

    def _order_first_machine(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._supply = Supply(self)
        self._machine: Machine | None = None
        self._paused = False
        self._spare: Order | None = self._supply.order(self._recipe)

    def _take_delivery(self) -> None:
        assert self._spare
        self._machine, self._spare = self._spare.machine.result(), None

    def _live_machine(self) -> Machine:
        self._supply.check_usable("sandbox")
        if self._paused or not self._machine:
            remedy = "paused: call resume()" if self._paused else "between machines: call reset()"
            raise UsageError(f"The sandbox is {remedy}")
        return self._machine

    @property
    def backend(self) -> str:
        """Either "firecracker" or "namespace"."""
        return self._recipe.origin.spec.backend

    def run(
        self,
        command: str,
        timeout: float = 60,
        *,
        max_output_bytes: int = 65536,
        trusted: bool = False,
    ) -> Result:
        """Run a command in the lasting shell, and stop all of it after `timeout` seconds.

        A `trusted` command runs as a task's set-up does: in a shell of its own, outside the
        policy's container. The lasting shell cannot see it, and where it can draw frames.
        """
        channel = self._begin(command, timeout, max_output_bytes, trusted)
        return result_of(channel.finish(float(timeout)))

    def _begin(self, command: str, timeout: float, max_output_bytes: int, trusted: bool) -> Channel:
        channel = self._live_machine().channel
        payload = config.text("command", command).encode(errors="surrogatepass")
        if trusted and len(payload) > lib.WIRE_MAX_ACTION:
            raise ArgumentError("The command is longer than 2 MiB")
        least, most = lib.WIRE_MIN_OUTPUT, lib.WIRE_MAX_OUTPUT
        channel.begin(
            lib.WIRE_SCRIPT if trusted else lib.WIRE_RUN,
            payload[: lib.WIRE_MAX_ACTION + 1],
            limit=config.whole_number("max_output_bytes", max_output_bytes, least, most),
            timeout=config.seconds("timeout", timeout),
        )
        return channel

    def write(self, path: StrPath, data: bytes | bytearray | memoryview | str) -> None:
        """Write a file, making its folders. A relative path starts where the shell did."""
        if not isinstance(data, bytes | bytearray | memoryview | str):
            raise ArgumentTypeError(f"data must be bytes or a str, not {type(data).__name__}")
        write_file(
            self._live_machine(), path, data.encode() if isinstance(data, str) else bytes(data)
        )

    def read(self, path: StrPath, *, max_bytes: int = 1 << 30) -> bytes:
        """Read a regular file of at most `max_bytes`."""
        return read_file(self._live_machine(), path, max_bytes)

    def frame(self, *, copy: bool = True) -> NDArray[np.uint8]:
        """The pixels that a trusted program drew in the framebuffer, as an array of `frame_shape`.

        With `copy=False` it is a read-only view of the framebuffer itself. That shows whatever this
        machine draws next, and stays safe to read after `reset` and `close`.
        """
        machine = self._live_machine()
        if not machine.framebuffer:
            raise UsageError("This sandbox has no framebuffer: make it with frame_shape=")
        view = machine.framebuffer.read(machine.channel)
        return view.copy() if copy else view

    def snapshot(self, *, processes: Processes = "keep") -> Snapshot:
        """Capture this moment.

        The namespace backend cannot keep processes, so it raises if any but the shell are
        running, unless `processes` is "drop". Firecracker always keeps them.
        """
        state = self._live_machine().capture(drop_processes=drops_processes(processes))
        return Snapshot(self._recipe.origin.spec, state)

    def fork(self, count: int = 1, *, processes: Processes = "keep") -> list[Self]:
        """Make independent copies from one snapshot. Their `reset` returns to this moment."""
        config.whole_number("count", count, 1, _MAX_FORKS)
        snapshot = self.snapshot(processes=processes)
        recipe = Recipe(Origin(snapshot._spec, snapshot._state), self._recipe.network)
        children = [object.__new__(type(self)) for _ in range(count)]
        with ExitStack() as undo:
            for child in children:
                child._order_first_machine(recipe)
                undo.callback(child.close)
            for child in children:
                child._take_delivery()
            undo.pop_all()
        return children

    def pause(self) -> None:
        """Stop the machine. On Firecracker it moves to disk, and holds no memory either."""
        self._supply.check_usable("sandbox")
        if not self._paused:
            self._live_machine().pause()
            self._paused = True
        if self._spare:
            self._supply.cancel(self._spare)
            self._spare = None

    def resume(self) -> None:
        self._supply.check_usable("sandbox")
        if self._paused and self._machine:
            self._machine.resume()
            self._paused = False

    def reset(self) -> None:
        """Swap the machine for a new one, as it first was. From then on a spare is kept warm."""
        self._supply.check_usable("sandbox")
        old, self._machine, self._paused = self._machine, None, False
        try:
            self._spare = self._supply.order(self._recipe, self._spare)
            self._take_delivery()
            self._spare = self._supply.order(self._recipe, ahead=True)
        finally:
            if old:
                self._supply.discard(old)

    def close(self) -> None:
        self._supply.close()
        self._machine = self._spare = None
        self._recipe = Recipe(Origin(self._recipe.origin.spec))  # Let go of the snapshot.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
