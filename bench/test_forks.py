"""Forks, snapshots and pauses. A fork is timed to the first reply of its last child."""

import time
from contextlib import ExitStack
from pathlib import Path

import pytest

import agentenv
from bench.support import repetitions, think, time_slow_starts, time_starts

CHILDREN = 8

# What the parent does, and a test that a child has the result.
CHANGES = {
    "none": ("true", "true"),
    "100MB": ("head -c 100000000 /dev/urandom >file", "test $(wc -c <file) = 100000000"),
    "10000files": ("for i in {1..10000}; do echo $i >$i; done", "test $(cat * | wc -l) = 10000"),
}


def fork(box, count, stack):
    children = list(map(stack.enter_context, box.fork(count)))
    for child in children:
        assert child.run("echo $word").output == "x\n"
    return children


def memory_in_use():
    """The host's, with files in tmpfs and the kernel's share, which PSS leaves out.

    MemAvailable would do, but for the freed pages that each CPU keeps back.
    """
    time.sleep(0.5)  # The kernel frees some of it late.
    kinds = ("AnonPages:", "Shmem:", "Slab:", "PageTables:", "KernelStack:")
    lines = Path("/proc/meminfo").read_text().splitlines()
    return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith(kinds))


@pytest.fixture
def box(backend):
    with agentenv.Sandbox(backend=backend) as box:
        box.run("word=x; seq 10000 >file")
        yield box


def test_fork_of_8(benchmark, backend, box):
    with ExitStack() as warmup:
        fork(box, 1, warmup)
    time_slow_starts(benchmark, lambda stack: fork(box, CHILDREN, stack), backend)
    benchmark.extra_info["count"] = CHILDREN


@pytest.mark.parametrize("changes", CHANGES)
@pytest.mark.parametrize("files", ["shared", "copied"])
def test_fork_with_changes(benchmark, files, changes):
    """Each fork has a new parent, since a second one would find the changes already shared."""
    change, check = CHANGES[changes]
    options = {"backend": "namespace", "mem_size_mib": 1024, "copy_on_write": files == "shared"}

    def new_parent():
        stack.close()
        parent = stack.enter_context(agentenv.Sandbox(**options))
        assert parent.run(f"word=x; {change}").exit_code == 0
        think("namespace")
        return (parent, CHILDREN, stack), {}

    with ExitStack() as stack:
        arguments, _ = new_parent()
        before = memory_in_use()
        children = fork(*arguments)
        benchmark.extra_info["child_memory"] = (memory_in_use() - before) / CHILDREN
        assert [child.run(check).exit_code for child in children] == [0] * CHILDREN
        benchmark.pedantic(fork, setup=new_parent, rounds=7 if files == "shared" else 3)


def test_fork_of_1(benchmark, backend, box):
    time_starts(benchmark, lambda stack: fork(box, 1, stack), repetitions(), backend)


def rewrite_file(box):
    """So that there is a change to save."""
    assert box.run("seq 10000 >file").exit_code == 0


@pytest.mark.firecracker
def test_snapshot(benchmark):
    with agentenv.Sandbox(backend="firecracker") as box:
        benchmark.pedantic(box.snapshot, setup=lambda: rewrite_file(box), rounds=repetitions())


@pytest.mark.firecracker
def test_pause(benchmark):
    def wake():
        box.resume()
        rewrite_file(box)

    with agentenv.Sandbox(backend="firecracker") as box:
        benchmark.pedantic(box.pause, setup=wake, rounds=repetitions())


@pytest.mark.firecracker
def test_resume(benchmark):
    def pause():
        rewrite_file(box)
        box.pause()
        think("firecracker")

    def resume():
        box.resume()
        assert box.run("echo x").output == "x\n"

    with agentenv.Sandbox(backend="firecracker") as box:
        benchmark.pedantic(resume, setup=pause, rounds=repetitions())
