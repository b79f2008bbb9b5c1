"""A kill or a full disk at any point leaves the cache sound for the processes that share it."""

import hashlib
import itertools
import os
import random
import signal
import subprocess
import sys
import textwrap

import pytest

import agentenv
from agentenv.images.cache import eviction, inventory
from tests.images.layers import assert_is_sound
from tests.support import descendants, reap_orphans, start_python

MIB = 1 << 20

# Audit events mark the points: each lock that it takes, and each change to the cache.
VICTIM = """
    import itertools, os, signal, sys
    import agentenv.sandbox.sandbox

    count, home = itertools.count(), os.environ["AGENTENV_HOME"]
    changes = ("os.rename", "os.remove", "os.rmdir", "os.symlink", "os.link", "subprocess.Popen")

    def die_at_the_point(event, arguments):
        writes = event == "open" and arguments[2] & os.O_CREAT and home in str(arguments[0])
        if (writes or event in (*changes, "fcntl.flock")) and next(count) == {point}:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(die_at_the_point)
    agentenv.Sandbox({image!r}).close()
"""


@pytest.fixture
def images(own_cache, push):
    """With what `md5sum` prints in each."""
    contents = [random.Random(number).randbytes(3 * MIB) for number in range(2)]
    return [
        (push({"data": data}), f"{hashlib.md5(data).hexdigest()}  /data\n") for data in contents
    ]


@pytest.mark.slow
@pytest.mark.parametrize("stride", [9, pytest.param(1, marks=pytest.mark.heavy)])
def test_a_kill_in_a_pull_a_conversion_or_an_eviction(
    images, push, own_cache, monkeypatch, closing, stride
):
    """Only one of the two images fits, so each victim evicts the other."""
    registry = descendants()
    bystander = closing(agentenv.Sandbox(push({"name": "bystander"})))
    monkeypatch.setenv("AGENTENV_CACHE_LIMIT", f"{inventory.fullness()[0] // MIB + 5}M")
    agentenv.Sandbox(images[1][0]).close()
    for point, (image, expected) in zip(itertools.count(0, stride), itertools.cycle(images)):
        with start_python(VICTIM.format(point=point, image=image)) as victim:
            assert victim.wait() in (0, -signal.SIGKILL)
        with eviction.usage() as cache:
            assert cache.total >= inventory.fullness()[0] - MIB / 16
        with agentenv.Sandbox(image) as box:
            assert box.run("md5sum /data").output == expected
        assert_is_sound(own_cache)
        if not victim.returncode:
            break
    bystander.reset()
    assert (bystander.run("cat /name").output, point > 50) == ("bystander", True)
    bystander.close()
    reap_orphans(besides=registry)


@pytest.mark.slow
def test_a_disk_that_something_else_fills(images, own_cache):
    """In a mount namespace, where it can have a small disk."""
    code = f"""
        import os, shutil, subprocess
        from pathlib import Path
        import agentenv
        from agentenv.images.cache import inventory
        from tests.images.layers import assert_is_sound

        (home := Path({str(own_cache)!r})).mkdir(exist_ok=True)
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=200m", "small", home], check=True)
        (other, _), (image, expected) = {images!r}
        bystander = agentenv.Sandbox(other)

        def try_it():
            try:
                with agentenv.Sandbox(image) as box:
                    return box.run("md5sum /data").output == expected
            except agentenv.HostError as error:
                assert "No space left" in str(error), error
                return "full"

        for free in (0, 4096, 20_000, 1 << 20, 3 << 20, 4 << 20, 5 << 20, 7 << 20):
            with open(home / "filler", "wb") as filler:
                os.posix_fallocate(filler.fileno(), 0, shutil.disk_usage(home).free - free)
            print(try_it())
            assert bystander.run("wc -c </data").output == "{3 * MIB}\\n"
            os.truncate(home / "filler", 0)
            assert try_it() is True
            assert_is_sound(home)

            # An eviction needs no room.
            with open(home / "filler", "wb") as filler:
                os.posix_fallocate(filler.fileno(), 0, shutil.disk_usage(home).free)
            assert inventory.prune([]) == 1
            os.truncate(home / "filler", 0)
        bystander.close()
    """
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    argv = ["unshare", "--mount", *as_root, sys.executable, "-c", textwrap.dedent(code)]
    assert subprocess.check_output(argv, text=True).split() == ["full"] * 7 + ["True"]
