"""The memory of one more idle machine."""

import time
from contextlib import ExitStack

import psutil

import agentenv


def proportional_set_size():
    return sum(child.memory_full_info().pss for child in psutil.Process().children(recursive=True))


def test_memory_of_one_more_machine(benchmark, backend):
    first, more = (4, 12) if backend == "firecracker" else (16, 128)

    def add_machine():
        assert stack.enter_context(agentenv.Sandbox(backend=backend)).run("ls /").exit_code == 0

    with ExitStack() as stack:
        for _ in range(first):
            add_machine()
        time.sleep(3)
        pss, available = proportional_set_size(), psutil.virtual_memory().available
        benchmark.pedantic(add_machine, rounds=more)
        time.sleep(3)
        benchmark.extra_info["pss"] = (proportional_set_size() - pss) / more
        # This also counts the kernel's share, which PSS leaves out.
        benchmark.extra_info["host_memory"] = (available - psutil.virtual_memory().available) / more
