"""Where a user's machines come from: a clean image, or a snapshot."""

import dataclasses

from agentenv.backends.base import MachineSpec, State
from agentenv.backends.launchers import lone_machine
from agentenv.backends.selection import resolve
from agentenv.config import QUOTA_CHECKS, VmConfig
from agentenv.errors import ArgumentError, ArgumentTypeError
from agentenv.network.rules import Rules
from agentenv.sandbox.snapshot import Snapshot


@dataclasses.dataclass(frozen=True)
class Origin:
    spec: MachineSpec
    state: State | None = None


def find_origin(config: VmConfig, network: Rules, snapshot: Snapshot | None = None) -> Origin:
    if snapshot is not None and not isinstance(snapshot, Snapshot):
        raise ArgumentTypeError(f"snapshot must be a Snapshot, not {snapshot!r}; see Snapshot.load")
    if path := config.snapshot_path:
        if snapshot:
            raise ArgumentError("Give either snapshot or snapshot_path, not both")
        if not path.exists() or (path.is_dir() and not any(path.iterdir())):
            _snapshot_clean_machine(resolve(config, network.build)).save(path)
        snapshot = Snapshot.load(path)
    elif snapshot and (config.image or config.rootfs or config.kernel_image):
        raise ArgumentError("A snapshot brings its own image and kernel")
    if not snapshot:
        return Origin(resolve(config, network.build))

    for name in ("backend", "frame_shape", *QUOTA_CHECKS):
        wanted, actual = getattr(config, name), getattr(snapshot._spec, name)
        if wanted not in (None, "auto", actual):
            raise ArgumentError(f"{name} is {wanted!r}, but the snapshot's is {actual!r}")
    if config.jailer and snapshot.backend != "firecracker":
        raise ArgumentError("jailer needs the firecracker backend")
    jailer = snapshot._spec.jailer if config.jailer is None else config.jailer
    spec = dataclasses.replace(snapshot._spec, cpu_affinity=config.cpu_affinity, jailer=jailer)
    return Origin(spec, snapshot._state)


def _snapshot_clean_machine(spec: MachineSpec) -> Snapshot:
    with lone_machine(spec) as machine:
        machine.start_shell()
        return Snapshot(spec, machine.capture(drop_processes=False))
