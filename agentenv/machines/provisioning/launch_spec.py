"""What to start: a machine, its snapshot, its network and its set-up steps."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

from agentenv._host.network_rules import Rules
from agentenv.machines.base import MachineSpec, State
from agentenv.machines.guest.pipeline import Pipeline

SetupStep = Callable[[Pipeline, int], None]
"""Adds its calls to a pipeline, given the seed. Equal steps must add equal calls."""

INSTRUCTION_SUFFIX = "instruction suffix"  # among the outputs of those steps


class Group(NamedTuple):
    """One of `size` machines that must start alike. The same envs' groups are a `series`, in which
    ids only grow."""

    series: Hashable
    id: int
    member: int
    size: int
    stride: int = 0  # from one id to the next, if those envs are a group for good


class LaunchSpec(NamedTuple):
    """Equal specs give machines that can stand in for each other."""

    machine: MachineSpec
    snapshot: State | None = None
    network: Rules = Rules()
    prepare: tuple[SetupStep, ...] = ()  # run once, on a machine whose snapshot the others get
    setup: tuple[SetupStep, ...] = ()
    seed: int = 0
    group: Group | None = None
    needs_shell: bool = True  # where no step starts one
    needs_services: bool = True  # To grade a policy that broke one, it is enough to try.

    @property
    def clean(self) -> "LaunchSpec":
        """For a machine that can still be set up in any way."""
        return LaunchSpec(self.machine, self.snapshot, self.network, self.prepare)

    @property
    def alone(self) -> "LaunchSpec":
        return self._replace(group=None)
