"""What Firecracker machines cost, in counts that do not depend on the hardware."""

import functools
import hashlib
import os
import re
import select
import socket
import subprocess
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from statistics import fmean

import psutil
import pytest

import agentenv
from agentenv._host.storage import path_of
from agentenv.machines.firecracker.directories import VmmDirectory
from bench.support import EMULATED, PLAIN, think

pytestmark = pytest.mark.firecracker

MIB, PAGE = 1 << 20, 4096
DEBUGFS = Path("/sys/kernel/debug")

# A small step of an episode: it starts a few programs, and writes 50 kB.
STEP = "seq $RANDOM 99999 | head -n 8000 | sort -r >file; wc -l <file"


@pytest.fixture(scope="module", autouse=True)
def kvm_statistics():
    """A real host's mounts are left alone, so there KVM's faults may be missing."""
    if EMULATED and not DEBUGFS.is_mount():
        subprocess.run(["mount", "-t", "debugfs", "debugfs", DEBUGFS], check=True)


def proc_number(pid, file, label):
    return int(re.search(rf"^{label}:\s+(\d+)", Path(f"/proc/{pid}/{file}").read_text(), re.M)[1])


def costs_of(pid):
    """Of a Firecracker process, since it started."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    counts = {"Host page faults": int(fields[7]) + int(fields[9])}
    with suppress(OSError):
        for counter in DEBUGFS.glob(f"kvm/{pid}-*/pf_taken"):
            counts["KVM page faults"] = int(counter.read_text())
    counts["Private memory, MiB"] = proc_number(pid, "smaps_rollup", "Anonymous") / 1024
    return counts


def means(samples):
    return {label: fmean(sample[label] for sample in samples) for label in samples[0]}


class RoundTrips:
    """Relays Firecracker's sockets, and counts each time that the trainer sends and then waits."""

    def __init__(self, stack, monkeypatch):
        self.count = 0
        real_path = VmmDirectory.socket_path

        @functools.cache
        def relayed_path(directory, name):
            path = real_path(directory, f"relayed-{name}")
            listener = stack.enter_context(socket.create_server(path, family=socket.AF_UNIX))
            thread = threading.Thread(
                target=self._serve, args=[listener, real_path(directory, name)]
            )
            thread.start()
            stack.callback(thread.join)
            stack.callback(listener.shutdown, socket.SHUT_RDWR)
            return path

        stack.enter_context(monkeypatch.context()).setattr(
            VmmDirectory, "socket_path", relayed_path
        )

    def _serve(self, listener, path):
        with suppress(OSError):
            while True:
                with listener.accept()[0] as trainer, socket.socket(socket.AF_UNIX) as vmm:
                    while vmm.connect_ex(path) and os.path.exists(os.path.dirname(path)):
                        time.sleep(0.01)  # Firecracker is still starting.
                    with suppress(ConnectionError):
                        self._relay(trainer, vmm)

    def _relay(self, trainer, vmm):
        last_sender = vmm
        while data := (sender := select.select([trainer, vmm], [], [])[0][0]).recv(1 << 16):
            self.count += sender is trainer and last_sender is vmm
            (vmm if sender is trainer else trainer).sendall(data)
            last_sender = sender


def test_counts_of_a_reset_with_no_spare(benchmark, monkeypatch):
    samples = []

    def reset():
        env.reset()
        assert env.step("echo x")[0] == "x\n"

    def reset_and_count():
        reset()
        samples.append(costs_of(env.unwrapped._engine._slots[0].episode.future.machine.process.pid))

    env = agentenv.make("Terminal-v0", backend="firecracker", warm_spares=False, **PLAIN)
    with ExitStack() as relays, env:
        reset()
        benchmark.pedantic(reset_and_count, setup=lambda: think("firecracker"), rounds=10)
        think("firecracker")
        round_trips = RoundTrips(relays, monkeypatch)
        reset()
        benchmark.extra_info["counts"] = means(samples) | {"Round trips": round_trips.count}


def count_a_pytest_run(benchmark, image):
    samples = []

    def run_in_a_clone():
        with agentenv.Sandbox(image, backend="firecracker") as clone:
            clone.write("test_one.py", "def test_one():\n    assert 1 + 1 == 2\n")
            assert "1 passed" in clone.run("python3 -m pytest -q", 300).output
            samples.append(costs_of(clone._machine.process.pid))

    with agentenv.Sandbox(image, backend="firecracker"):  # It boots the template.
        benchmark.pedantic(run_in_a_clone, rounds=1 if EMULATED else 5)
    benchmark.extra_info["counts"] = counts = means(samples)
    benchmark.extra_info["private_bytes"] = counts["Private memory, MiB"] * MIB


def test_counts_of_a_pytest_run(benchmark):
    count_a_pytest_run(benchmark, "python")


def test_counts_of_a_pytest_run_in_a_new_image(benchmark, not_promoted, new_image):
    count_a_pytest_run(benchmark, new_image("agentenv/python"))


def starting_pages(box):
    """A hash of each page that is not blank, in the memory that its machine started from."""
    with path_of(box._machine._state.files["memory"]).open("rb") as memory:
        pages = enumerate(iter(lambda: memory.read(PAGE), b""))
        blank = bytes(PAGE)
        return {number: hashlib.md5(page).digest() for number, page in pages if page != blank}


def written_bytes():
    """By the trainer and by every Firecracker process, to files, pipes and eventfds alike."""
    pids = [os.getpid(), *(child.pid for child in psutil.Process().children(recursive=True))]
    return {pid: proc_number(pid, "io", "wchar") for pid in pids}


def count_a_fork(benchmark, box, earlier_pages):
    """What changed is found by comparing the two memories, and not from the dirty pages."""
    assert box.run(STEP).output == "8000\n"
    think("firecracker")
    before = written_bytes()
    with benchmark.pedantic(box.fork)[0] as child:
        copied = sum(count - before.get(pid, 0) for pid, count in written_bytes().items())
        assert child.run("md5sum file").output == box.run("md5sum file").output
        pages = starting_pages(child)
    changed = PAGE * len({number for number, _ in pages.items() ^ earlier_pages.items()})
    benchmark.extra_info["counts"] = {"Copied, MiB": copied / MIB, "Changed, MiB": changed / MIB}
    return copied, changed


def test_bytes_of_a_first_fork(benchmark):
    with agentenv.Sandbox(backend="firecracker") as box:
        count_a_fork(benchmark, box, starting_pages(box))


def test_bytes_of_a_later_fork(benchmark):
    """The earlier fork is closed, as in dense grading."""
    with agentenv.Sandbox(backend="firecracker") as box:
        box.run(STEP)
        with box.fork()[0] as earlier:
            pages = starting_pages(earlier)
        copied, changed = count_a_fork(benchmark, box, pages)
    benchmark.extra_info.update(copied_bytes=copied, changed_bytes=changed)
