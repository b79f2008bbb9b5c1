"""The actor on each node. It has a slot for every env, and machines for those placed there."""

import collections
import copy
import dataclasses
import functools
import os
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import ray

from agentenv._host.telemetry import Usage
from agentenv.distributed.blob_cache import BlobCache, ReceivedTasks
from agentenv.distributed.image_transfer import ImageReceiver
from agentenv.distributed.messages import (
    BlobRef,
    Command,
    PackedTask,
    Prefetch,
    StartEpisode,
    StepReport,
    TakeStep,
    Vacate,
)
from agentenv.distributed.node_sandboxes import NodeSandboxes
from agentenv.distributed.relay import Answers, RelayServer, Requests
from agentenv.distributed.saving import Captured, NodeSaves
from agentenv.engine.engine import Engine
from agentenv.engine.executor import Revival
from agentenv.engine.options import EnvOptions
from agentenv.errors import host_errors
from agentenv.images.cache.folders import folder
from agentenv.images.image import Image
from agentenv.machines.parts import Chunk
from agentenv.machines.provisioning.launch_spec import Group
from agentenv.machines.usage import machine_metrics
from agentenv.sandbox.saving.items import Item

# For a trainer that needs them all, results are gathered for at most this long.
_GATHER_SECONDS = 0.2


class NodeActor:
    """Seeds, autoresets, fault injection and spares are all decided by the trainer's engine."""

    def __init__(self) -> None:
        self._engine: Engine
        self._images = ImageReceiver()
        self._turn = threading.Condition()
        self._due = self._newest = 0  # numbers of calls

    @functools.cached_property
    def _blobs(self) -> BlobCache:
        """An error in `__init__` would pass for a lost node."""
        with host_errors("open the node's cache"):
            return BlobCache()

    def where(self) -> str:
        return str(ray.get_runtime_context().get_node_id())

    def lacks(self, blob: BlobRef) -> bool:
        return self._blobs.lacks(blob)

    def receive(self, blob: BlobRef, chunk: bytes) -> None:
        with host_errors("take in a file"):
            self._blobs.receive(blob, chunk)

    def unpack(self, blob: BlobRef) -> None:
        with host_errors("take in a file"):
            self._blobs.unpack(blob)

    def cached_layers(self) -> list[str]:
        with host_errors("open the node's cache"):
            return os.listdir(folder("layers"))

    def hold_image(self, number: int, image_id: str, image: Image) -> list[str]:
        with host_errors("open the node's cache"):
            return self._images.hold(number, image_id, image)

    def receive_layer(self, number: int, digest: str, chunks: list[bytes]) -> None:
        with host_errors("take in a layer"):
            self._images.receive(number, digest, chunks)

    def release_image(self, number: int) -> None:
        self._images.release(number)

    def add_task(self, index: int, packed: PackedTask) -> None:
        self._tasks.put(index, self._blobs.task_of(packed), packed.error)

    def open(
        self,
        size: int,
        options: EnvOptions,
        task_count: int,
        machine: Mapping[str, Any],
        quotas: Sequence[Mapping[str, int]],
    ) -> str:
        self._tasks = ReceivedTasks(task_count)
        family = copy.copy(options.family)
        vars(family)["adapt"] = lambda task: task  # The blob sender has done that.
        vm = dataclasses.replace(options.vm, **self._blobs.resolve(machine))
        options = dataclasses.replace(
            options, family=family, vm=vm, tasks=self._tasks, warm_spares=False, surprises={}
        )
        self._engine = Engine(size, options, warm=False)
        self._sandboxes, self._saves = NodeSandboxes(self._engine), NodeSaves(self._engine)
        self._relay = RelayServer(self._sandboxes.answer)

        alike = collections.defaultdict(list)
        for env_id, limits in enumerate(quotas):
            alike[dataclasses.replace(vm, **limits)].append(env_id)  # type: ignore[arg-type]
        for own, env_ids in alike.items():
            self._engine.set_options(dataclasses.replace(options, vm=own), env_ids)
        return self._engine.backend

    @contextmanager
    def _in_turn(self, number: int) -> Iterator[None]:
        """Ray runs calls on several threads, in any order."""
        with self._turn:
            self._newest = max(number, self._newest)
            self._engine.table.wake()
            self._turn.wait_for(lambda: self._due == number)
        try:
            yield
        finally:
            with self._turn:
                self._due += 1
                self._turn.notify_all()

    def exchange(
        self, number: int, commands: list[tuple[int, Command]], awaits_all: bool
    ) -> list[StepReport]:
        """Carry out the commands, and wait for results or for a later call."""

        def is_overtaken() -> bool:
            return self._newest > number

        with self._in_turn(number):
            engine = self._engine
            for env_id, command in commands:
                self._carry_out(env_id, command)
            if awaits_all and not is_overtaken():
                engine.poll(engine.table.pending_count, _GATHER_SECONDS, is_overtaken)
            count = min(engine.table.pending_count, 1)
            finished = engine.wait(count, 0 if is_overtaken() else None, is_overtaken)
            return list(map(self._report, finished))

    def _carry_out(self, env_id: int, command: Command) -> None:
        engine = self._engine
        match command:
            case TakeStep(line, age_ms):
                engine.table.set_age_ms(env_id, age_ms)
                engine.table.send([env_id], [line])
            case StartEpisode(request, explicit, episode_id):
                self._sandboxes.forget(env_id)
                task = self._blobs.explicit_task(*explicit) if explicit else None
                engine.start(env_id, request._replace(task=task), episode_id=episode_id)
            case Prefetch(upcoming):
                engine.make_spare(env_id, upcoming)
            case Vacate(has_moved):
                self._sandboxes.forget(env_id)
                engine.clear(env_id)
                if has_moved:
                    engine.drop_spare(env_id)

    def fork(
        self, number: int, source: int, targets: dict[int, str], drop_processes: bool
    ) -> list[StepReport]:
        """`targets` has each one's new episode id."""
        with self._in_turn(number):
            self._engine.fork(
                source, list(targets), drop_processes=drop_processes, episode_ids=targets.values()
            )
            return self._report_adopted(targets)

    def _report_adopted(self, env_ids: Collection[int]) -> list[StepReport]:
        for env_id in env_ids:
            self._sandboxes.forget(env_id)
        return [self._report(env_id, is_start=True) for env_id in env_ids]

    def capture(self, number: int, env_ids: list[int], groups: list[Group]) -> Captured:
        with self._in_turn(number):
            return self._saves.capture(env_ids, groups)

    def read_chunks(self, chunks: list[Chunk]) -> list[bytes]:
        return self._saves.read(chunks)

    def read_layer(self, digest: str) -> bytes:
        return self._saves.read_layer(digest)

    def receive_chunks(self, chunks: list[Chunk], data: list[bytes]) -> None:
        self._saves.receive(chunks, data)

    def revive(
        self,
        number: int,
        revivals: dict[int, Revival],
        explicit: dict[int, tuple[int, PackedTask] | None],
        starts: dict[Group, Item],
    ) -> dict[int, Exception]:
        with self._in_turn(number):
            for env_id, packed in explicit.items():
                task = self._blobs.explicit_task(*packed) if packed else None
                revivals[env_id] = revivals[env_id].with_task(task)
            return self._saves.revive(revivals, starts)

    def adopt(self, number: int, env_ids: list[int]) -> list[StepReport]:
        with self._in_turn(number):
            self._saves.adopt(env_ids)
            return self._report_adopted(env_ids)

    def finish_transfer(self, number: int) -> None:
        with self._in_turn(number):
            self._saves.finish()

    def relay(self, turn: int, requests: Requests) -> Answers:
        return self._relay.serve(turn, requests)

    def _report(self, env_id: int, *, is_start: bool = False) -> StepReport:
        engine, buffer = self._engine, self._engine.buffer
        frame = buffer.frame(env_id) if engine.options.render_mode else None
        report = StepReport(
            env_id,
            buffer.observation(env_id),
            buffer.info(env_id),
            buffer.take_result(env_id),
            frame=frame,
            age_ms=engine.table.age_ms(env_id),
        )
        if is_start or not engine.table.steps[env_id]:
            episode = engine.episode(env_id)
            instruction, error = episode.spec.instruction, episode.start_error
            report = report._replace(instruction=instruction, start_error=error)
        elif not report.result.is_last and report.result.instruction is None:
            return report
        return report._replace(machine=self._sandboxes.describe(env_id))

    def usage(self) -> Usage:
        return machine_metrics.usage()

    def close(self) -> None:
        if hasattr(self, "_engine"):
            self._engine.close()
        if hasattr(self, "_relay"):
            self._relay.close()
        self._images.close()
        self._blobs.close()
