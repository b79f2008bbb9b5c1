"""An episode on this host, or a group's start, as an item of a save, and back."""

import dataclasses
from collections.abc import Mapping, Sequence

from agentenv._core.channel import Reply
from agentenv._host.config import Limits
from agentenv._host.frozen import Frozen
from agentenv._host.scheduler import in_thread
from agentenv._host.storage import memory_file
from agentenv.engine.executor import Revival
from agentenv.engine.resolver import TaskResolver
from agentenv.errors import host_errors
from agentenv.machines.base import Machine, State
from agentenv.machines.guest.state import Service
from agentenv.machines.parts import Part, SparsePart
from agentenv.machines.provisioning.groups import GroupStart, Model
from agentenv.machines.provisioning.launch_spec import Group, LaunchSpec
from agentenv.machines.provisioning.provisioner import Provisioner
from agentenv.machines.provisioning.snapshot_cache import StartState
from agentenv.sandbox.saving.items import (
    Facts,
    Incoming,
    Item,
    Outgoing,
    describe_machine,
    read_machine,
)
from agentenv.tasks.episode import Episode, EpisodeSpec
from agentenv.tasks.grading.scores import Grade

_PROGRESS = ("steps", "damage", "paid", "seconds", "age_ms", "step_began_ms")
_FRAME = "frame"


class LocalCaptures(Outgoing):
    """See `Captures`."""

    def __init__(self) -> None:
        super().__init__()
        self.items: dict[int | Group, Item] = {}
        self.errors: dict[int, Exception] = {}

    def hold_layer(self, digest: str) -> None:
        """Its machine does."""

    async def of_episode(
        self, episode: Episode, steps: int, facts: Facts, machine: Machine
    ) -> Item:
        """The machine goes on."""
        await episode.read_clock(machine)
        capture, frame = await machine.capture_for_save(steps), await machine.read_frame()
        facts = {
            **facts,
            **{name: getattr(episode, name) for name in _PROGRESS},
            "step_grades": [
                grade._asdict() | {"parts": dict(grade.parts), "tests": dict(grade.tests)}
                for grade in episode.step_grades
            ],
            "instruction": episode.spec.instruction,
            "limits": dataclasses.asdict(episode.spec.limits),
            "machine": describe_machine(machine.held),
            "guest": capture.facts,
            "has_submitted": machine.streams.has_seen_submission,
            "lost_processes": capture.lost_processes,
        }
        return await in_thread(
            self._with_frame, facts, capture.parts, frame, machine.held.layers, capture.owner
        )

    def of_start(self, group_start: GroupStart) -> Item:
        """This blocks."""
        (state, outputs, frame), model, seed, layers = group_start
        facts = {
            "guest": state and state.facts,
            "outputs": {
                key: (*each[:3], each.data.decode("latin-1")) for key, each in outputs.items()
            },
            "model": model and vars(model) | {"data": dict(model.data)},
            "seed": seed,
            "layers": layers,
        }
        return self._with_frame(facts, state.parts() if state else {}, frame, (), state)

    def _with_frame(
        self,
        facts: Facts,
        parts: Mapping[str, Sequence[Part]],
        frame: bytes,
        layers: tuple[str, ...],
        owner: object,
    ) -> Item:
        if not frame:
            return self.item(facts, parts, layers, owner)
        pixels = State({_FRAME: (file := memory_file(_FRAME))}, {})
        file.write(frame)
        return self.item(facts, {**parts, _FRAME: [SparsePart(file)]}, layers, (owner, pixels))


def revived_episode(
    revival: Revival, resolver: TaskResolver, provisioner: Provisioner, incoming: Incoming
) -> Episode:
    """Its machine has yet to be acquired."""
    (request, *_, item, _), episode_id = revival
    episode = Episode(request, resolver.unresolved(request), episode_id)

    async def resolve() -> LaunchSpec:
        machine = read_machine(item.facts["machine"], resolver.source.machine)
        spec = await resolver.resolve(request, provisioner.jobs, machine)
        _continue(episode, spec, item.facts)
        with host_errors("load the episodes"):
            state = await in_thread(_state_of, item, incoming)
        return LaunchSpec(machine, state, spec.launch.network, needs_services=False)

    episode.future = provisioner.future(resolve)
    return episode


def _continue(episode: Episode, spec: EpisodeSpec, facts: Facts) -> None:
    episode.spec = spec._replace(instruction=facts["instruction"], limits=Limits(**facts["limits"]))
    for name in _PROGRESS:
        setattr(episode, name, facts[name])
    episode.step_grades = tuple(
        Grade(**grade)._replace(parts=Frozen(grade["parts"]), tests=Frozen(grade["tests"]))
        for grade in facts["step_grades"]
    )


def _state_of(item: Item, incoming: Incoming) -> State:
    """This blocks, as do those below."""
    files = {name: file for name, file in item.files.items() if name != _FRAME}
    return incoming.state(files, item.facts["guest"])


def frame_of(item: Item, incoming: Incoming) -> bytes:
    if _FRAME not in item.files:
        return b""
    with incoming.open(item.files[_FRAME]) as file:
        return file.read()


def read_start(item: Item, incoming: Incoming) -> GroupStart:
    facts = item.facts
    state = _state_of(item, incoming) if facts["guest"] else None
    outputs = {
        key: Reply(flags, status, arg, data.encode("latin-1"))
        for key, (flags, status, arg, data) in facts["outputs"].items()
    }
    if model := facts["model"]:
        model = Model(**model | {"jobs": model["jobs"] and Service(*model["jobs"])})
    start = StartState(state, outputs, frame_of(item, incoming))
    return GroupStart(start, model, facts["seed"], tuple(facts["layers"]))
