"""What one more image costs, when it differs from its base by a small file."""

import os
from pathlib import Path

import pytest

import agentenv
from agentenv._host.storage import cache_directory
from agentenv.builder.options import BuildOptions
from agentenv.images.aliases import set_alias
from agentenv.images.cache import inventory
from agentenv.sandbox.resolution.images import find_image
from bench.support import EMULATED, disk_use, think

pytestmark = pytest.mark.usefixtures("not_promoted")

TENFOLD = Path(__file__).with_name("tenfold.Dockerfile")


@pytest.fixture(scope="session")
def tenfold():
    yield (image_id := find_image(str(TENFOLD), BuildOptions("namespace")).id)
    inventory.remove(image_id)


def play(context, **options):
    with agentenv.Sandbox(context, **options) as box:
        assert box.run("cat /word", 60).output.strip() == context.name


def cpu_seconds():
    """With that of the machines, which have all ended."""
    return sum(os.times()[:4])


def measure_more_images(benchmark, new_image, base, backend, count):
    def add_one():
        play(new_image(base, "RUN echo {word} >/word"), backend=backend)

    # Only `namespace` makes trees, and walking them under emulation would take minutes.
    cache = [cache_directory(), *["--exclude=tree-*"] * (backend == "firecracker")]
    add_one()  # The base is unpacked, or the common templates boot.
    disk, cpu = disk_use(*cache), cpu_seconds()
    benchmark.pedantic(add_one, rounds=count)
    benchmark.extra_info["cpu"] = (cpu_seconds() - cpu) / count
    benchmark.extra_info["disk"] = (disk_use(*cache) - disk) / count


@pytest.mark.parametrize("base", ["python", "tenfold"])
def test_one_more_image(benchmark, base, tenfold, new_image, tmp_path, monkeypatch):
    monkeypatch.setenv("AGENTENV_ALIASES", str(tmp_path / "aliases.toml"))
    set_alias(
        "base", tenfold if base == "tenfold" else find_image(base, BuildOptions("namespace")).id
    )
    measure_more_images(benchmark, new_image, "base", "namespace", 20)


@pytest.mark.firecracker
def test_one_more_image_on_firecracker(benchmark, new_image):
    measure_more_images(
        benchmark, new_image, "agentenv/python", "firecracker", 2 if EMULATED else 20
    )


@pytest.mark.firecracker
def test_first_start_of_a_new_image(benchmark, new_image):
    """To the first reply. It is built off the clock. The machine has the baseline's size."""
    boxes = []

    def build():
        while boxes:
            boxes.pop().close()
        find_image(str(context := new_image("agentenv/minimal")), BuildOptions("namespace"))
        think("firecracker")
        return [context], {}

    def start(context):
        boxes.append(box := agentenv.Sandbox(context, backend="firecracker", mem_size_mib=256))
        assert box.run("read word </word; echo $word", 60).output == f"{context.name}\n"

    benchmark.pedantic(start, setup=build, rounds=3 if EMULATED else 34, warmup_rounds=1)
    boxes.pop().close()
