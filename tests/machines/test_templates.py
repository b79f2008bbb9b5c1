"""Which template a Firecracker machine starts from, and which devices serve its layers."""

import os
import re
from pathlib import Path

import pytest

import agentenv
from agentenv.images.cache.folders import folder
from agentenv.machines.firecracker import templates
from agentenv.machines.firecracker.devices import choose_devices
from agentenv.machines.firecracker.host import find_firecracker
from tests.support import AMPLE, eventually, write_files

MIB = 1 << 20


@pytest.fixture
def new_sandbox(tmp_path):
    """Its image is one that no cache has."""

    def new_sandbox(padding=0):
        word = os.urandom(8).hex()
        files = {"Dockerfile": "FROM agentenv/minimal\nCOPY word /", "word": word + " " * padding}
        context = write_files(tmp_path / word, files)
        box = agentenv.Sandbox(context, backend="firecracker", mem_size_mib=256)
        assert box.run("head -c 16 /word", AMPLE).output == word
        return box

    return new_sandbox


def test_the_largest_layers_get_pmem_as_far_as_memory_allows():
    sizes = [300 * MIB, MIB, 5000 * MIB, 900 * MIB, 20 * MIB]
    assert [(each.name, each.pmem_bytes // MIB) for each in choose_devices(sizes, 1024)] == [
        ("pmem1", 512),
        ("layer0", 0),
        ("layer1", 0),
        ("pmem0", 1024),
        ("pmem2", 32),
    ]
    assert [each.name for each in choose_devices(sizes, 0)] == [f"layer{n}" for n in range(5)]


@pytest.mark.firecracker
@pytest.mark.slow
def test_a_new_image_boots_nothing_until_it_is_promoted(new_sandbox, monkeypatch):
    new_sandbox().close()
    monkeypatch.setattr(templates, "PROMOTION_STARTS", 2)
    before = set(os.listdir(folder("derived")))
    with new_sandbox() as box:
        assert set(os.listdir(folder("derived"))) == before
        look = "cat /word; ls -A / /tmp /dev/shm /app; env | grep -v HOSTNAME | sort"
        common, earlier = box.run(look, AMPLE).output, box.snapshot()

        def starts_promoted():
            box.reset()
            return "awaits_image" not in box._machine._state.facts

        assert not starts_promoted()
        eventually(lambda: set(os.listdir(folder("derived"))) - before)
        eventually(starts_promoted)
        assert box.run(look, AMPLE).output == common
        with agentenv.Sandbox(snapshot=earlier) as restored:
            assert restored.run(look, AMPLE).output == common


@pytest.fixture
def newer_firecracker():
    if not find_firecracker().shares_memory:
        pytest.skip("This needs a newer Firecracker: 1.14 or later.")


def private_mib(box):
    status = Path(f"/proc/{box._machine.process.pid}/status").read_text()
    return int(re.search(r"RssAnon:\s+(\d+)", status)[1]) >> 10


@pytest.mark.firecracker
@pytest.mark.slow
def test_a_large_layer_is_read_without_the_guests_page_cache(newer_firecracker, new_sandbox):
    with new_sandbox(padding=20 * MIB) as box:
        cached = "sed -n 's/^Cached: *\\([0-9]*\\).*/\\1/p' /proc/meminfo"
        read = f"{cached}; cat /word | wc -c; {cached}"
        before_kib, size, after_kib = map(int, box.run(read, AMPLE).output.split())
        assert (size, (after_kib - before_kib) << 10 < size / 10) == (20 * MIB + 16, True)
        with box.fork()[0] as child:
            assert child.run("echo >>/word; wc -c </word", AMPLE).output == f"{size + 1}\n"
        assert box.run("wc -c </word", AMPLE).output == f"{size}\n"


@pytest.mark.firecracker
@pytest.mark.slow
def test_freed_memory_goes_back_to_the_host(newer_firecracker, new_sandbox):
    with new_sandbox() as box:
        box.run("seq 9999 >kept; yes | head -c 80M >large", AMPLE)
        full = private_mib(box)
        box.run("rm large", AMPLE)
        eventually(lambda: private_mib(box) < full - 55)
        with box.fork()[0] as child:
            assert child.run(
                "wc -l <kept; yes | head -c 80M >large; wc -c <large", AMPLE
            ).output == (f"9999\n{80 * MIB}\n")
