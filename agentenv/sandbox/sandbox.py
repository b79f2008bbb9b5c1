"""One disposable Linux machine."""

import dataclasses
import threading
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from agentenv._core import MAX_OUTPUT, MIN_OUTPUT
from agentenv._core.channel import Channel, Reply
from agentenv._host import config
from agentenv._host.config import PathOrMapping, StrPath, VmConfig
from agentenv._host.network_rules import Domains, Rules
from agentenv.errors import UsageError, host_errors
from agentenv.machines.base import Machine
from agentenv.machines.guest.handles import STATUS_TIMED_OUT
from agentenv.machines.guest.waiting import in_this_thread
from agentenv.machines.provisioning.future import MachineFuture
from agentenv.machines.provisioning.launch_spec import LaunchSpec
from agentenv.machines.provisioning.provisioner import Provisioner
from agentenv.machines.provisioning.spares import Spares
from agentenv.sandbox.base import BaseSandbox
from agentenv.sandbox.commands import Access
from agentenv.sandbox.snapshot import Snapshot, contents_of, snapshot_of
from agentenv.sandbox.source import find_source

Processes = Literal["keep", "drop"]

_MAX_FORKS = 4096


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
    status = 128 + reply.status if reply.checked().signalled else reply.status
    exit_code = STATUS_TIMED_OUT if reply.timed_out else status
    return Result(reply.text, exit_code, reply.timed_out, reply.shell_lost, reply.arg)


def drops_processes(processes: Processes) -> bool:
    return config.one_of("processes", processes, ["keep", "drop"]) == "drop"


def begin_command(
    machine: Machine, command: str, timeout: float, max_output_bytes: int, trusted: bool
) -> Channel:
    """Check the arguments of `Sandbox.run`, and send the command."""
    machine.client.begin(
        config.text("command", command),
        config.seconds("timeout", timeout),
        config.whole_number("max_output_bytes", max_output_bytes, MIN_OUTPUT, MAX_OUTPUT),
        trusted=trusted,
    )
    return machine.channel


class Sandbox(BaseSandbox):
    """A machine of its own, with one lasting shell.

    Any thread may use it. The calls that it inherits run side by side, and the rest take turns.
    So do `read` and `write` with no `user`, which act as root.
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
        vm_config: PathOrMapping | None = None,
        frame_shape: Sequence[int] | None = None,
        snapshot: Snapshot | None = None,
        recycle: bool | None = None,
        copy_on_write: bool | None = None,
        mounts: Mapping[str, StrPath] | None = None,
        **others: Any,
    ) -> None:
        given, names = locals(), [*config.checks_of(VmConfig), "allowed_domains", "snapshot"]
        named = {name: given[name] for name in (*names, "vm_config") if given[name] is not None}
        options = config.gather_options(others | named, names)
        network = Rules.parse(options.get("allowed_domains"))
        source = find_source(VmConfig.take_from(options), network, options.get("snapshot"))
        self._start(source._replace(network=network.for_sandbox()))
        try:
            self._future.result()
        except BaseException:
            self.close()
            raise

    def _start(self, spec: LaunchSpec) -> MachineFuture:
        self._spec, self._paused, self._lock = spec, False, threading.RLock()
        self._provisioner = Provisioner(self)
        self._spares: Spares[MachineFuture] = Spares()
        self._future = self._provisioner.future(spec)
        self._future.acquire()
        return self._future

    @property
    def _machine(self) -> Machine:
        self._provisioner.check_usable("sandbox")
        if self._paused or not self._future.machine:
            remedy = "paused: call resume()" if self._paused else "between machines: call reset()"
            raise UsageError(f"The sandbox is {remedy}")
        return self._future.machine

    @property
    def _turn(self) -> AbstractContextManager[object]:
        """For the machine's one channel. A forked child may have got the lock held."""
        self._provisioner.check_usable("sandbox")
        return self._lock

    @property
    def _access(self) -> Access:
        return Access(lambda: self._machine, in_this_thread, in_turn=self._in_turn)

    async def _in_turn(self, job: Callable[[Machine], object]) -> object:
        with self._turn:
            return job(self._machine)

    @property
    def backend(self) -> str:
        """Either "firecracker" or "namespace"."""
        return self._spec.machine.backend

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
        with self._turn:
            channel = begin_command(self._machine, command, timeout, max_output_bytes, trusted)
            return result_of(channel.finish(float(timeout)))

    def frame(self, *, copy: bool = True) -> NDArray[np.uint8]:
        """The pixels that a trusted program drew in the framebuffer, as an array of `frame_shape`.

        With `copy=False` it is a read-only view of the framebuffer itself. That shows whatever this
        machine draws next, and stays safe to read after `reset` and `close`.
        """
        with self._turn:
            machine = self._machine
            if not machine.framebuffer:
                raise UsageError("This sandbox has no framebuffer: make it with frame_shape=")
            view = machine.framebuffer.read(machine.channel)
            return view.copy() if copy else view

    def snapshot(self, *, processes: Processes = "keep") -> Snapshot:
        """Capture this moment.

        The namespace backend cannot keep processes, so it raises if any but the shell are
        running, unless `processes` is "drop". Firecracker always keeps them.
        """
        with self._turn:
            state = self._machine.capture(drop_processes=drops_processes(processes))
            with host_errors("take a snapshot"):
                return snapshot_of(self._machine, state.standalone())

    def fork(self, count: int = 1, *, processes: Processes = "keep") -> list[Self]:
        """Make independent copies from one snapshot. Their `reset` returns to this moment."""
        config.whole_number("count", count, 1, _MAX_FORKS)
        with self._turn:
            machine, drops = self._machine, drops_processes(processes)
            job = self._future.use(lambda _: machine.capture_for_forks(drops))
            try:
                snapshot = snapshot_of(machine, job.result())
            finally:  # After an interrupt too, since the job has the channel until it ends.
                job.wait()
        spec = LaunchSpec(*contents_of(snapshot), self._spec.network)
        children, futures = [object.__new__(type(self)) for _ in range(count)], []
        with ExitStack() as undo:
            for child in children:
                futures.append(Sandbox._start(child, spec))
                undo.callback(child.close)
            for future in futures:
                future.result()
            undo.pop_all()
        return children

    def pause(self) -> None:
        """Stop the machine. On Firecracker it moves to disk, and holds no memory either."""
        with self._turn:
            if not self._paused:
                self._switch(self._machine.pause)
            self._spares.release()

    def resume(self) -> None:
        with self._turn:
            if self._paused and self._future.machine:
                self._switch(self._future.machine.resume)

    def _switch(self, change: Callable[[], Awaitable[None]]) -> None:
        job = self._future.use(lambda _: change())
        try:
            job.result()
        finally:  # After an interrupt too, since the job has the channel until it ends.
            job.wait()
            self._paused ^= not job.error

    def reset(self) -> None:
        """Swap the machine for a new one, as it first was. From then on a spare is kept warm."""
        with self._turn:
            self._future.release()
            self._future = self._spares.first_usable() or self._provisioner.future(self._spec)
            self._spares.clear()
            self._paused = False
            self._future.acquire()
            self._future.result()
            self._spares.add(self._provisioner.future(self._spec))

    def close(self) -> None:
        self._provisioner.close()
        self._spec = LaunchSpec(self._spec.machine)  # Let go of the snapshot.
        self._future = self._provisioner.future(self._spec)
        self._spares.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def launch(spec: LaunchSpec) -> tuple[Sandbox, MachineFuture]:
    """Returns at once. The sandbox is usable once the future is done, and must be closed."""
    sandbox = object.__new__(Sandbox)
    return sandbox, sandbox._start(spec)


def machine_of(sandbox: Sandbox) -> Machine:
    """Raises `UsageError` unless it is running."""
    return sandbox._machine  # noqa: SLF001 (kept off the public class)
