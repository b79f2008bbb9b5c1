"""Chooses the template that an image's clean machines start from.

At first that is the common one for their size, whose guest mounts the image after its restore. An
image that starts often is promoted to one of its own, with a shell and a warm page cache.
"""

import functools
import logging
import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

from agentenv._core.channel import Channel
from agentenv._host import telemetry
from agentenv._host.storage import fingerprint
from agentenv._host.threads import Future, in_daemon_thread
from agentenv.errors import AgentEnvError, ArgumentError, UsageError
from agentenv.images.cache import layer
from agentenv.images.cache.draft import files_of
from agentenv.images.cache.folders import Lease, folder, layer_folder, leasing
from agentenv.images.cache.staging import Staging, make_once
from agentenv.images.firecracker.kernel import features_of
from agentenv.images.formats import squashfs
from agentenv.machines.base import IMAGE_FILE, MachineSpec, State
from agentenv.machines.firecracker import template
from agentenv.machines.firecracker.devices import (
    DRIVE_BYTES,
    MAX_DRIVES,
    Device,
    choose_devices,
    drive,
)
from agentenv.machines.firecracker.host import Firecracker, find_kernel, snapshot_requirements
from agentenv.machines.firecracker.vmm import DISK, Vmm
from agentenv.machines.guest.profile import Profile

# A template costs a boot and disk, which a group or two does not repay. Counted across processes.
PROMOTION_STARTS = 32


class Templates:
    """Those of one spec, whose image `lease` holds. Any thread may call it, and can be blocked."""

    def __init__(
        self,
        spec: MachineSpec,
        firecracker: Firecracker,
        lease: Lease,
        start_vmm: Callable[[], Vmm],
    ) -> None:
        self._spec, self._lease, self._start_vmm = spec, lease, start_vmm
        self._kernel = find_kernel(spec.kernel_image)
        self._key = template.machine_key(spec, firecracker, self._kernel)
        self._features, image = features_of(self._kernel), spec.image
        self._facts: dict[str, Any] = {
            "requires": snapshot_requirements(firecracker),
            "shared_window": template.shares_framebuffer(spec, firecracker),
        }
        # A shared framebuffer is a pmem device that the guest's driver must not claim.
        has_pmem = firecracker.shares_memory and "pmem" in self._features
        has_pmem &= not (spec.jailer or self._facts["shared_window"])
        sizes = [layer.size_of(digest) for digest in spec.layers]
        self._devices = choose_devices(sizes, spec.mem_size_mib if has_pmem else 0)

        files = image.layers or image.digest, [each.layers for each in spec.other_images]
        own = fingerprint(self._key, files, spec.mounts, Profile.of(image.settings))
        self._prefix = f"{image.layers[-1] if image.layers else 'rootfs'}-"
        self._own_name = f"{self._prefix}{own}-{fingerprint(self._devices)}"
        self._own: State | None = None
        self._common: State | None = None
        self._promotion: Future[None] | None = None
        self._booting: Vmm | None = None
        self._is_closed = False
        self._lock = threading.Lock()

    def clean_state(self) -> State:
        """For one more start."""
        with self._lock, leasing(self._lease):
            if self._own:
                return self._own
            if self._spec.image.disk or "erofs" not in self._features:
                self._own = self._of_one_disk()
            elif (folder("derived") / self._own_name).exists():
                self._promote()
            elif not (self._spec.building or self._promotion):
                if (starts := self._count_start()) > 2 * PROMOTION_STARTS:
                    self._promote()  # Each process so far has ended before its promotion did.
                elif starts >= PROMOTION_STARTS:
                    self._promotion = in_daemon_thread(self._promote)
            self._common = None if self._own else self._common or self._open_common()
            state = self._own or self._common
        assert state
        return state

    @property
    def _counter(self) -> Path:
        return layer_folder(self._spec.image.layers[-1]) / f"starts-{fingerprint(self._own_name)}"

    def _count_start(self) -> int:
        with suppress(OSError), self._counter.open("ab", buffering=0) as counter:
            counter.write(b".")
            return counter.tell()
        return 0

    def _promote(self) -> None:
        """If that fails, the common template goes on serving."""
        disks = dict(zip(self._devices, map(layer.disk_of, self._spec.layers), strict=True))
        try:
            self._own = self._open_own(self._own_name, disks, {"devices": self._devices}, True)
        except (AgentEnvError, OSError) as error:
            if self._is_closed:
                return
            telemetry.log(logging.WARNING, "promotion_failed", error=str(error))
        self._counter.unlink(missing_ok=True)

    def _of_one_disk(self) -> State:
        """A user's own, or the whole image in the file system that every kernel has."""
        image = self._spec.image
        if self._spec.other_images:
            raise ArgumentError(
                "Mounts and services with images need a guest kernel with EROFS, and no rootfs"
            )

        def flatten(draft: Path, staging: Staging) -> None:
            staging.charge(sum(map(layer.size_of, image.layers)))
            draft.mkdir()
            squashfs.write(files_of(image), draft / DISK)

        flat = folder("derived") / f"{self._prefix}{fingerprint(image.layers)}"
        disk = image.disk or make_once(flat, flatten) / DISK
        return self._open_own(self._own_name, {Device(DISK): disk}, {}, False, {IMAGE_FILE: disk})

    def _open_own(
        self,
        name: str,
        disks: Mapping[Device, Path],
        facts: Mapping[str, Any],
        warms_up: bool,
        files: Mapping[str, Path] = {},
    ) -> State:
        spec = self._spec
        enter = functools.partial(
            template.enter_image, spec=spec, devices=list(disks), warms_up=warms_up
        )
        made = make_once(folder("derived") / name, lambda to, _: self._build(to, disks, enter))
        guest = {"profile": Profile.of(spec.image.settings), "mounts": [*dict(spec.mounts)]}
        return self._open(made, files, {**facts, **guest})

    def _open_common(self) -> State:
        drives = [drive(number) for number in range(MAX_DRIVES)]
        devices = [*sorted(each for each in self._devices if each.pmem_bytes), *drives]

        def build(draft: Path, staging: Staging) -> None:
            placeholders = {device: staging.path / device.name for device in devices}
            for device, path in placeholders.items():
                with path.open("wb") as file:
                    file.truncate(device.pmem_bytes or DRIVE_BYTES)
            self._build(draft, placeholders, lambda _: None)

        made = make_once(folder("derived") / f"common-{fingerprint(self._key, devices)}", build)
        idle = [each.name for each in drives if each not in self._devices]
        facts = {"devices": self._devices, "idle_drives": idle, "awaits_image": True}
        return self._open(made, {}, facts)

    def _build(
        self, draft: Path, disks: Mapping[Device, Path], prepare: Callable[[Channel], object]
    ) -> None:
        with closing(self._start_vmm()) as vmm:
            self._booting = vmm
            try:
                if self._is_closed:
                    raise UsageError("The launcher is closed")
                template.build_template(draft, vmm, self._spec, self._kernel, disks, prepare)
            finally:
                self._booting = None

    def _open(self, made: Path, others: Mapping[str, Path], facts: Mapping[str, Any]) -> State:
        paths = {**others, **{path.name: path for path in made.iterdir()}}
        with ExitStack() as undo:
            files = {name: undo.enter_context(path.open("rb")) for name, path in paths.items()}
            undo.pop_all()
        agent = {"has_streams": True, "has_gateway": True}  # unlike older ones
        return State(files, {**self._facts, **facts, **agent, "layers": self._spec.layers})

    def close(self) -> None:
        """A promotion that is under way is given up."""
        self._is_closed = True
        if vmm := self._booting:
            vmm.process.kill()
        if self._promotion:
            self._promotion.wait()
        self._own = self._common = self._promotion = None
