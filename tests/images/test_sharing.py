"""What images have in common is stored once, and no guest can tell."""

import os
import random
import subprocess
from pathlib import Path

import pytest

import agentenv
from agentenv.images.cache import inventory
from tests.images.layers import assert_is_sound
from tests.support import AMPLE, write_files

MIB = 1 << 20
BULK = {f"repo/{number}": random.Random(number).randbytes(MIB) for number in range(4)}


def play(image, command="true", **options):
    with agentenv.Sandbox(image, **options) as box:
        return box.run(command, AMPLE).output


def disk_use(folder):
    listed = subprocess.run(["du", "-sB1", folder], capture_output=True, check=False)
    return int(listed.stdout.split()[0])


def test_a_layer_is_stored_once_and_counted_as_the_disk_does(own_cache, push):
    play(push())
    before = disk_use(own_cache), inventory.fullness()[0]
    assert [play(push(BULK, {"own": word}), "cat /own") for word in "ab"] == ["a", "b"]
    for earlier, now in zip(before, (disk_use(own_cache), inventory.fullness()[0]), strict=True):
        assert 4 * MIB < now - earlier < 4.5 * MIB
    assert_is_sound(own_cache)


def test_a_build_step_stores_only_its_change(own_cache, tmp_path):
    start = "FROM agentenv/minimal\nCOPY repo /repo\n"
    play(write_files(tmp_path, {"Dockerfile": start, **BULK}))
    before = inventory.fullness()[0]
    write_files(tmp_path, {"Dockerfile": f"{start}RUN rm /repo/0; echo new >/repo/1"})
    assert play(tmp_path, "cat /repo/1; echo /repo/*") == "new\n/repo/1 /repo/2 /repo/3\n"
    assert inventory.fullness()[0] - before < MIB / 8


def test_equal_files_of_two_layers_are_stored_once_and_the_others_stay_apart(
    own_cache, push, image_command
):
    look = "cd /repo; echo *; cat source; stat -c %h 0; cksum <0"
    first, second = (push(BULK | {"repo/source": name, f"repo/{name}": ""}) for name in "ab")
    seen, before = play(first, look), disk_use(own_cache)
    assert seen.startswith("0 1 2 3 a source\na1\n")
    assert play(second, look) == seen.replace("a", "b")
    assert disk_use(own_cache) - before < MIB / 4

    image_command("remove", first)
    image_command("prune")
    assert play(second, look) == seen.replace("a", "b")
    assert_is_sound(own_cache)


def test_not_even_a_set_up_reaches_the_rest_of_a_delta_base(own_cache, push):
    play(push(BULK | {"repo/fix": "", "fix/fix": ""}))
    starts = "/ /proc/[0-9]*/{root,cwd,fd/*}"
    search = f"ls -d /fix /repo/fix; find -H {starts} -name proc -prune -o -name fix -print"
    with agentenv.Sandbox(push(BULK)) as box:
        assert list(own_cache.glob("images-2/layers/*/*/donor"))
        assert box.run(f"({search}) 2>&-", AMPLE, trusted=True).output == ""


def test_a_file_with_another_time_is_not_shared(own_cache, push):
    """Python would trust a `.pyc` that is stale."""
    times = [play(push(BULK, mtime=time), "stat -c %Y /repo/0") for time in (100, 200)]
    assert times == ["100\n", "200\n"]


@pytest.mark.firecracker
@pytest.mark.heavy_when_emulated
def test_no_file_that_firecracker_holds_has_a_byte_of_another_image(tmp_path):
    """Both start from one template, with their own layer behind the same drive."""
    words = [os.urandom(8).hex() for _ in range(2)]
    for word in words:
        files = {"Dockerfile": "FROM agentenv/minimal\nCOPY fix /", "fix": word}
        image = write_files(tmp_path / word, files)
        with agentenv.Sandbox(image, backend="firecracker", mem_size_mib=256) as box:
            assert box.run("cat /fix", AMPLE).output == word
            process = Path(f"/proc/{box._machine.process.pid}")
            held = filter(Path.is_file, [*process.glob("fd/*"), *process.glob("map_files/*")])
            files = {path.stat().st_ino: path for path in held}.values()
            search = ["grep", "-haoF", *(f"-e{each}" for each in words), *files]
            assert set(subprocess.check_output(search, text=True).split()) == {word}
