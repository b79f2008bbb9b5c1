"""The buffer of envs whose actions and observations pass through a family."""

import copy
import operator
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from agentenv._core import Batch
from agentenv._core.channel import Reply
from agentenv.engine.family import Family, Step
from agentenv.engine.frame_batch import FrameBatch
from agentenv.engine.observation_buffer import (
    FAULT,
    NEXT_STEP,
    SHELL_LOST,
    ObservationBuffer,
    notices,
)
from agentenv.engine.spaces import join
from agentenv.errors import ArgumentError, MachineError
from agentenv.machines.base import Machine

_DRIVER_LOST = "[The program ended. A new one starts, without its state.]\n"
_CUT = "[The answer was longer than max_observation_bytes, and was cut.]\n"


def encode_all(family: Family, actions: list[Any], instructions: list[str]) -> list[str]:
    lines = list(map(family.encode, actions, instructions))
    if family.driver and any("\n" in line for line in lines):
        raise ArgumentError("A family with a driver must encode each action as one line")
    return lines


class FamilyBuffer(ObservationBuffer):
    """Keeps what the family made of each env's last step."""

    def __init__(self, batch: Batch, family: Family) -> None:
        super().__init__(batch)
        size = len(batch.rows)
        self._family = family
        self._machines: list[Machine | None] = [None] * size
        self._notices: dict[int, tuple[int, str]] = {}  # each with its step's number
        self._frame_batch = FrameBatch(size, family.frame_shape) if family.frame_shape else None
        self._frames = list(self._frame_batch.frames) if self._frame_batch else [None] * size
        self._steps = [Step(0, "", b"", "", frame) for frame in self._frames]
        self._latest = [family.observe(step) for step in self._steps]

    def encode(self, env_ids: list[int], actions: list[Any]) -> list[Any]:
        return encode_all(self._family, actions, [self._steps[i].instruction for i in env_ids])

    def begin(self, env_id: int, instruction: str, machine: Machine | None, output: bytes) -> None:
        super().begin(env_id, instruction, machine, output)
        self._connect(env_id, machine)
        self._observe(env_id, 0, instruction, output, "")

    def fail(self, env_id: int) -> None:
        super().fail(env_id)
        self._connect(env_id, None)
        number = max(int(self._batch.steps[env_id]), 1)
        self._observe(env_id, number, self._steps[env_id].instruction, b"", FAULT)

    def _connect(self, env_id: int, machine: Machine | None) -> None:
        self._machines[env_id] = machine
        self._notices.pop(env_id, None)
        if self._frame_batch:
            self._frame_batch.map(env_id, machine.framebuffer if machine else None)

    def annotate(self, env_id: int, reply: Reply) -> None:
        notice = notices(reply, _DRIVER_LOST if self._family.driver else SHELL_LOST)
        self._notices[env_id] = int(self._batch.steps[env_id]), notice

    def announce(self, env_id: int, instruction: str) -> None:
        number, notice = self._notices[env_id]
        self._notices[env_id] = number, notice + NEXT_STEP + instruction

    def refresh(self, env_ids: Sequence[int]) -> None:
        for env_id in env_ids:
            if (number := int(self._batch.steps[env_id])) == (last := self._steps[env_id]).number:
                continue
            noted, notice = self._notices.get(env_id, (0, ""))
            is_cut = self._family.driver and self._batch.cut_bytes[env_id]
            notice = (notice if noted == number else "") + (_CUT if is_cut else "")
            self._observe(env_id, number, last.instruction, self.output(env_id), notice)

    def _observe(
        self, env_id: int, number: int, instruction: str, output: bytes, notice: str
    ) -> None:
        machine = self._machines[env_id]
        if machine and machine.framebuffer and not machine.framebuffer.shared:
            with suppress(MachineError):  # The next step will tell.
                machine.framebuffer.read(machine.channel)
        step = Step(number, instruction, output, notice, self._frames[env_id])
        self._latest[env_id], self._steps[env_id] = self._family.observe(step), step

    def save(self, env_id: int) -> dict[str, Any]:
        step = self._steps[env_id]
        seen = step.number, step.instruction, step.output.decode("latin-1"), step.notice
        return super().save(env_id) | {"step": seen}

    def load(self, env_id: int, saved: Mapping[str, Any]) -> None:
        super().load(env_id, saved)
        number, instruction, output, notice = saved["step"]
        self._observe(env_id, number, instruction, output.encode("latin-1"), notice)

    def observation(self, env_id: int) -> Any:
        return copy.deepcopy(self._latest[env_id])

    def observations(self, env_ids: Sequence[int] | None, *, copy: bool) -> Any:
        items = self._latest if env_ids is None else [self._latest[env_id] for env_id in env_ids]
        frame_batch = self._frame_batch if env_ids is None and not copy else None

        def shared(column: list[Any]) -> Any:
            are_frames = frame_batch and all(map(operator.is_, column, self._frames))
            return frame_batch.frames.view() if frame_batch and are_frames else None

        return join(self._family.observation_space, items, shared)

    def frame(self, env_id: int) -> NDArray[np.uint8] | None:
        return None if (frame := self._frames[env_id]) is None else frame.copy()
