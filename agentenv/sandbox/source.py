"""Where a user's machines come from: a clean image, or a snapshot."""

import dataclasses
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from agentenv._host.config import QUOTA_CHECKS, VmConfig
from agentenv._host.network_rules import Rules
from agentenv.errors import ArgumentError, ArgumentTypeError
from agentenv.machines.base import MachineSpec
from agentenv.machines.provisioning.launch_spec import LaunchSpec
from agentenv.machines.provisioning.provisioner import temporary_machine
from agentenv.sandbox.resolution.machines import resolve
from agentenv.sandbox.saving.store import NoSaveError
from agentenv.sandbox.snapshot import Snapshot, contents_of, snapshot_of


def find_source(
    config: VmConfig,
    network: Rules,
    snapshot: Snapshot | None = None,
    scripts: Sequence[str] = (),
    mounts_of: MachineSpec | None = None,
) -> LaunchSpec:
    """The machine and its snapshot, with no network or set-up yet. This may build an image, to
    which each of the `scripts` adds a layer."""
    if snapshot is not None and not isinstance(snapshot, Snapshot):
        raise ArgumentTypeError(f"snapshot must be a Snapshot, not {snapshot!r}; see Snapshot.load")
    if config.snapshot_path and config.sidecars:
        raise ArgumentError("A task whose services have images cannot start from snapshot_path")
    if path := config.snapshot_path:
        if snapshot:
            raise ArgumentError("Give either snapshot or snapshot_path, not both")
        if not (snapshot := _saved_at(path)):
            _snapshot_clean_machine(resolve(config, network.build)).save(path)
            snapshot = Snapshot.load(path)
    elif snapshot and (config.image or config.rootfs or config.kernel_image or config.mounts):
        raise ArgumentError("A snapshot brings its own image, mounts and kernel")
    if not snapshot:
        return LaunchSpec(resolve(config, network.build, scripts, mounts_of))

    spec, state = contents_of(snapshot)
    for name in ("backend", "frame_shape", *QUOTA_CHECKS):
        wanted, actual = getattr(config, name), getattr(spec, name)
        if wanted not in (None, "auto", actual):
            raise ArgumentError(f"{name} is {wanted!r}, but the snapshot's is {actual!r}")
    if config.mounts and config.mounts.keys() != dict(spec.mounts).keys():
        raise ArgumentError(f"The snapshot has other mounts: {[*dict(spec.mounts)]}")
    if config.jailer and not spec.capabilities.has_jailer:
        raise ArgumentError("jailer needs the firecracker backend")
    given = {name: getattr(config, name) for name in ("jailer", "recycle", "copy_on_write")}
    chosen = {name: value for name, value in given.items() if value is not None}
    spec = dataclasses.replace(spec, cpu_affinity=config.cpu_affinity, **chosen)
    return LaunchSpec(spec, state)


def _saved_at(path: Path | str) -> Snapshot | None:
    if isinstance(path, Path) and (
        not path.exists() or (path.is_dir() and not any(path.iterdir()))
    ):
        return None
    with suppress(NoSaveError):
        return Snapshot.load(path)
    return None


def _snapshot_clean_machine(spec: MachineSpec) -> Snapshot:
    with temporary_machine(LaunchSpec(spec)) as machine:
        return snapshot_of(machine, machine.capture(drop_processes=False))
