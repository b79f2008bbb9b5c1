"""Restores Firecracker machines. A process loads one snapshot, so each machine gets a new one."""

import itertools
import os
import tempfile
import threading
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import BinaryIO

from agentenv._storage import OwnedDirectory, build_once, cache_directory, memory_file, path_of
from agentenv.backends.base import Launcher, Machine, Spec, State
from agentenv.backends.firecracker import template
from agentenv.backends.firecracker.host import (
    find_firecracker,
    find_kernel,
    require_kvm,
    snapshot_requirements,
)
from agentenv.backends.firecracker.vmm import DISK, PAUSE, RESUME, WINDOW, Vmm
from agentenv.backends.window import Window
from agentenv.errors import SnapshotError, host_errors


class FirecrackerLauncher(Launcher):
    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        require_kvm()
        self._names = map(str, itertools.count())
        self._template: State | None = None
        self._template_lock = threading.Lock()
        with host_errors("start the firecracker backend"):
            self._firecracker = find_firecracker()
            self._requirements = snapshot_requirements(self._firecracker)
            self._home = OwnedDirectory(Path(tempfile.gettempdir()))

    def start_vmm(self) -> Vmm:
        return Vmm(self._firecracker.path, self._home, next(self._names))

    def _clean_state(self) -> State:
        with self._template_lock:
            self._template = self._template or self._open_template()
            return self._template

    def _open_template(self) -> State:
        kernel = find_kernel(self.spec.kernel_image)
        shared_window = template.shares_window(self.spec, self._firecracker)

        def build(target: Path) -> None:
            with closing(self.start_vmm()) as vmm:
                template.build_template(target, vmm, self.spec, kernel, shared_window=shared_window)

        key = template.template_key(self.spec, self._firecracker, kernel)
        folder = build_once(cache_directory("templates") / key, build)
        paths = {
            "image": self.spec.image.disk(),
            "vmstate": folder / "vmstate",
            "memory": folder / "memory",
        }
        with ExitStack() as undo:
            files = {name: undo.enter_context(path.open("rb")) for name, path in paths.items()}
            undo.pop_all()
        return State(files, {"requires": self._requirements, "shared_window": shared_window})

    def launch(self, state: State | None) -> Machine:
        with host_errors("start a machine"):
            state = state or self._clean_state()
            for what, theirs in state.facts["requires"].items():
                if (ours := self._requirements.get(what)) != theirs:
                    raise SnapshotError(
                        f"The snapshot is from another {what}: {theirs}, not {ours}"
                    )
            return FirecrackerMachine(self, state)

    def close(self) -> None:
        self._template = None
        self._home.close()


class FirecrackerMachine(Machine):
    has_shell = True

    def __init__(self, launcher: FirecrackerLauncher, state: State) -> None:
        self._launcher = launcher
        self._state = state  # the last one restored or, while paused, the next
        self._running = ExitStack()
        if shape := launcher.spec.frame_shape:
            self.window = Window(shape, shared=state.facts["shared_window"])
        try:
            self._restore(renew=True)
        except BaseException:
            self.close()
            raise

    def _restore(self, *, renew: bool) -> None:
        files = self._state.files
        load = {
            "snapshot_path": str(path_of(files["vmstate"])),
            "mem_backend": {"backend_type": "File", "backend_path": str(path_of(files["memory"]))},
            "resume_vm": True,
        }
        with ExitStack() as undo:
            self._vmm = undo.enter_context(closing(self._launcher.start_vmm()))
            self.process = self._vmm.process
            self._launcher.pin(self.process.pid)
            self._vmm.provide(DISK, path_of(files["image"]))
            if self.window and self.window.shared:
                self._vmm.provide(WINDOW, path_of(self.window.file))
            self._vmm.send(("PUT", "/snapshot/load", load))
            self.channel = self._vmm.reach_guest(renew=renew)
            undo.callback(lambda: self.channel.close())
            self._running = undo.pop_all()

    def _snapshot(self, new_file: Callable[[str], BinaryIO], *, keep_running: bool) -> State:
        self.channel.settle()
        with host_errors("take a snapshot"), ExitStack() as undo:
            files = {name: undo.enter_context(new_file(name)) for name in ("vmstate", "memory")}
            files["image"] = undo.enter_context(path_of(self._state.files["image"]).open("rb"))
            create = template.snapshot_request(path_of(files["vmstate"]), path_of(files["memory"]))
            # A snapshot resets vsock, in the original too.
            self.channel.close()
            try:
                self._vmm.send(PAUSE, create)
            except BaseException:
                self._carry_on()
                raise
            if keep_running:
                self._carry_on()
            undo.pop_all()
        return State(files, self._state.facts)

    def _carry_on(self) -> None:
        self._vmm.send(RESUME)
        self.channel = self._vmm.reach_guest(renew=False)

    def capture(self, *, drop_processes: bool) -> State:
        return self._snapshot(memory_file, keep_running=True)

    def pause(self) -> None:
        """Move the machine to disk. That also avoids a plain resume, which hangs 1.16.1's vsock."""
        self._state = self._snapshot(_nameless_file_on_disk, keep_running=False)
        self._running.close()
        os.posix_fadvise(self._state.files["memory"].fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def resume(self) -> None:
        with host_errors("resume a machine"):
            self._restore(renew=False)

    def close(self) -> None:
        self._running.close()
        if self.window:
            self.window.close()
        self.window = None
        del self._state


def _nameless_file_on_disk(name: str) -> BinaryIO:
    return tempfile.TemporaryFile(prefix=name, dir=cache_directory(), buffering=0)
