"""`exec` and a process's output on `namespace`, against `subprocess` on the host."""

import subprocess
from contextlib import contextmanager

import psutil
import pytest

import agentenv

GIB = 1 << 30


@contextmanager
def starters(system):
    """Its way to run a command, and to start one."""
    if system == "host":
        yield subprocess.run, lambda words: subprocess.Popen(words, stdout=subprocess.PIPE)
        return
    with agentenv.Sandbox(backend="namespace") as box:
        yield box.exec, box.spawn


def resident_bytes():
    """Of this process, and of the machine's."""
    own = psutil.Process()
    return sum(each.memory_info().rss for each in (own, *own.children(recursive=True)))


@pytest.mark.parametrize("system", ["agentenv", "host"])
def test_exec_true(benchmark, system):
    with starters(system) as (run, _):
        benchmark.pedantic(run, [["true"]], rounds=1000, warmup_rounds=20)


@pytest.mark.parametrize("system", ["agentenv", "host"])
def test_gib_of_output(benchmark, system):
    """Memory is read after the first MiB, and then after every 128."""
    buffer, growths = bytearray(1 << 20), []

    def read_all():
        total, sizes = 0, []
        with start(["head", "-c", str(GIB), "/dev/zero"]) as process:
            while length := process.stdout.readinto(buffer):
                if total % (128 << 20) == 0:
                    sizes.append(resident_bytes())
                total += length
        assert total == GIB
        growths.append(max(sizes) - sizes[0])

    with starters(system) as (_, start):
        benchmark.pedantic(read_all, rounds=5)
    benchmark.extra_info["growth"] = max(growths)
