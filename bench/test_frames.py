"""A 1280x720x3 frame, from a guest program's own memory to an array in the trainer."""

import itertools

import pytest

import agentenv
from agentenv.machines.firecracker.host import Firecracker
from bench.support import EMULATED
from examples.frames import SHAPE, build_painter, paint, start_painter

FRAMES = 5 if EMULATED else 700


def test_frame_through_the_framebuffer(benchmark, backend):
    """The guest's copy into the framebuffer, the doorbell, and the view."""
    numbers = itertools.cycle(range(100))

    def draw_and_look():
        paint(box, number := next(numbers))
        assert box.frame(copy=False)[-1, -1, -1] == number

    with agentenv.Sandbox(backend=backend, frame_shape=SHAPE) as box:
        if not box._machine.framebuffer.shared:
            pytest.skip("The shared framebuffer needs Firecracker 1.14 or later.")
        start_painter(box, build_painter())
        benchmark.pedantic(draw_and_look, rounds=FRAMES, warmup_rounds=3)


def test_frame_through_the_stream(benchmark, backend, monkeypatch):
    """The transfer alone, into a reused buffer: a program could send from where it drew."""
    monkeypatch.setattr(Firecracker, "shares_memory", False)

    def look():
        assert box.frame(copy=False)[-1, -1, -1] == 7

    with agentenv.Sandbox(backend=backend, frame_shape=SHAPE) as box:
        start_painter(box, build_painter())
        paint(box, 7)
        framebuffer = box._machine.framebuffer
        framebuffer.shared = False
        benchmark.pedantic(look, rounds=FRAMES, warmup_rounds=3)
