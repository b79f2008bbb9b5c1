"""The shared framebuffer."""

import functools
import mmap

import numpy as np
import pytest

import agentenv
from agentenv.machines.firecracker.host import find_firecracker
from examples import frames
from examples.frames import paint

SHAPE = (90, 160, 3)

painter = functools.cache(frames.build_painter)


@pytest.fixture
def box(backend):
    with agentenv.Sandbox(backend=backend, frame_shape=SHAPE) as box:
        frames.start_painter(box, painter(), SHAPE)
        yield box


def expected(number):
    pixels = (np.arange(np.prod(SHAPE)) % 251).astype(np.uint8)
    pixels[[0, -1]] = number
    return pixels.reshape(SHAPE)


@pytest.mark.slow
def test_a_view_is_the_memory_that_the_guest_draws_in(box):
    if box.backend == "firecracker" and not find_firecracker().shares_memory:
        pytest.skip("A shared framebuffer needs a newer Firecracker: 1.14 or later.")
    view = box.frame(copy=False)
    paint(box, 1)
    assert np.array_equal(view, expected(1))  # with no call to fetch it
    with mmap.mmap(box._machine.framebuffer.file.fileno(), 1) as framebuffer:
        framebuffer[0] = 77
    assert view[0, 0, 0] == 77


@pytest.mark.slow
def test_copies_never_change_and_views_are_read_only_and_safe(box):
    paint(box, 1)
    kept, view = box.frame(), box.frame(copy=False)
    paint(box, 2)
    assert np.shares_memory(view, box.frame(copy=False))
    assert not np.shares_memory(view, kept)
    with pytest.raises(ValueError, match="WRITEABLE"):
        view.flags.writeable = True

    box.run("truncate -s 0 /dev/fd/$AGENTENV_WINDOW_FD", trusted=True)
    box.close()
    assert np.array_equal(kept, expected(1))
    assert np.array_equal(view, expected(2))


@pytest.mark.slow
def test_an_old_episodes_bytes_never_show_in_a_new_one(box):
    paint(box, 1)
    old = box.frame(copy=False)
    for _ in range(2):
        box.reset()
        new = box.frame(copy=False)
        assert not new.any()
        assert not np.shares_memory(old, new)
        frames.start_painter(box, painter(), SHAPE)
        paint(box, 2)
    assert np.array_equal(old, expected(1))


@pytest.mark.slow
def test_each_fork_has_its_own_framebuffer_and_a_pause_keeps_it(box, closing):
    paint(box, 1)
    child = closing(box.fork(processes="drop")[0])
    if child.backend == "namespace":
        frames.start_painter(child, painter(), SHAPE)
    paint(child, 2)
    box.pause()
    box.resume()
    assert np.array_equal(box.frame(), expected(1))
    paint(box, 3)
    assert np.array_equal(box.frame(), expected(3))
    assert np.array_equal(child.frame(), expected(2))


@pytest.mark.slow_when_emulated
def test_the_policy_has_no_way_to_the_framebuffer(box):
    paint(box, 1)
    assert box.run("ls -l /proc/*/fd/ /dev 2>&- | grep -E 'framebuffer|/mem$| mem$'").output == ""
    assert np.array_equal(box.frame(), expected(1))


def test_a_sandbox_with_no_framebuffer_says_so():
    with agentenv.Sandbox(backend="namespace") as box, pytest.raises(agentenv.UsageError):
        box.frame()
    with pytest.raises(agentenv.ArgumentError, match="256 MiB"):
        agentenv.Sandbox(frame_shape=(100_000, 100_000))
