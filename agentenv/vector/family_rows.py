"""Rows whose actions and observations pass through an env family."""

import copy
import operator
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from agentenv._core import Batch, lib
from agentenv.backends.base import Machine
from agentenv.errors import ArgumentError, MachineError
from agentenv.vector.family import Family, Step
from agentenv.vector.gallery import Gallery
from agentenv.vector.rows import FAULT, Rows, notices
from agentenv.vector.spaces import join

_DRIVER_LOST = "[The program ended. A new one starts, without its state.]\n"
_CUT = "[The answer was longer than max_observation_bytes, and was cut.]\n"


def encode_all(family: Family, actions: list[Any], instructions: list[str]) -> list[str]:
    lines = list(map(family.encode, actions, instructions))
    if family.driver and any("\n" in line for line in lines):
        raise ArgumentError("A family with a driver must encode each action as one line")
    return lines


class FamilyRows(Rows):
    def __init__(self, batch: Batch, family: Family) -> None:
        super().__init__(batch)
        size = len(batch.rows)
        self._family = family
        self._machines: list[Machine | None] = [None] * size
        self._instructions = [""] * size
        self._notices: dict[int, str] = {}
        self._gallery = Gallery(size, family.frame_shape) if family.frame_shape else None
        self.frames = list(self._gallery.frames) if self._gallery else [None] * size
        self._steps = [Step(0, "", b"", "", frame) for frame in self.frames]
        self._latest = [family.observe(step) for step in self._steps]

    def encode(self, rows: list[int], actions: list[Any]) -> list[Any]:
        return encode_all(self._family, actions, [self._instructions[row] for row in rows])

    def begin(self, row: int, instruction: str, machine: Machine | None) -> None:
        self._machines[row], self._instructions[row] = machine, instruction
        self._notices.pop(row, None)
        if self._gallery:
            self._gallery.hang(row, machine.framebuffer if machine else None)
        self._observe(row, 0, machine.first_output if machine else b"", "")

    def fail(self, row: int) -> None:
        number = max(int(self._batch.steps[row]), 1)
        super().fail(row)
        self.begin(row, self._instructions[row], None)
        self._observe(row, number, b"", FAULT)

    def annotate(self, row: int, flags: int) -> None:
        if self._family.driver and flags & lib.WIRE_SHELL_LOST:
            self._notices[row] = notices(flags & lib.WIRE_TIMED_OUT) + _DRIVER_LOST
        else:
            self._notices[row] = notices(flags)

    def refresh(self, rows: Sequence[int]) -> None:
        batch = self._batch
        for row in rows:
            if number := int(batch.steps[row]):
                notice = self._notices.pop(row, "") + _CUT * bool(
                    self._family.driver and batch.cut_bytes[row]
                )
                self._observe(row, number, batch.rows[row, : batch.lengths[row]].tobytes(), notice)

    def _observe(self, row: int, number: int, output: bytes, notice: str) -> None:
        if (
            (machine := self._machines[row])
            and machine.framebuffer
            and not machine.framebuffer.shared
        ):
            with suppress(MachineError):  # The next step will tell.
                machine.framebuffer.read(machine.channel)
        self._steps[row] = Step(number, self._instructions[row], output, notice, self.frames[row])
        self._latest[row] = self._family.observe(self._steps[row])

    def copy(self, source: int, target: int) -> None:
        super().copy(source, target)
        original, clone = self._machines[source], self._machines[target]
        if original and original.framebuffer and clone and clone.framebuffer:
            clone.framebuffer.show(original.framebuffer)
        step, self._instructions[target] = self._steps[source], self._instructions[source]
        self._observe(target, step.number, step.output, step.notice)

    def observation(self, row: int) -> Any:
        return copy.deepcopy(self._latest[row])

    def observations(self, rows: Sequence[int] | None, *, copy: bool) -> Any:
        items = self._latest if rows is None else [self._latest[row] for row in rows]
        gallery = self._gallery if rows is None and not copy else None

        def shared(column: list[Any]) -> Any:
            is_gallery = gallery and all(map(operator.is_, column, self.frames))
            return gallery.frames.view() if gallery and is_gallery else None

        return join(self._family.observation_space, items, shared)

    def frame(self, row: int) -> NDArray[np.uint8] | None:
        return None if (frame := self.frames[row]) is None else frame.copy()
