"""Forks namespace machines from a helper that has prepared their image."""

import asyncio
from contextlib import ExitStack, closing

from agentenv._core.helper import Helper
from agentenv._host.scheduler import in_thread
from agentenv._host.userns.diagnosis import host_refusals
from agentenv._host.userns.ids import choose_id_map
from agentenv.errors import host_errors
from agentenv.images.cache.folders import folder, leasing
from agentenv.machines.base import Launcher, Machine, MachineSpec, State
from agentenv.machines.namespace.cgroups import Cgroups
from agentenv.machines.namespace.disks import Disks, uses_folder
from agentenv.machines.namespace.layers import SharedLayer
from agentenv.machines.namespace.machine import NamespaceMachine
from agentenv.machines.namespace.supervisor import Supervisor
from agentenv.machines.namespace.tree import MAX_LAYERS, trees_of

_MAX_LAYERS_IN_ALL = 4 * MAX_LAYERS


class NamespaceLauncher(Launcher):
    """Holds the unpacked image, the cgroups and the helper of one spec."""

    def __init__(self, spec: MachineSpec) -> None:
        super().__init__(spec)
        self.has_launched = False  # From then on, a failure is not the host's refusal.
        self._replacing = asyncio.Lock()
        with host_errors("start the namespace backend"), ExitStack() as undo:
            self._hold_images(MAX_LAYERS, _MAX_LAYERS_IN_ALL, undo)
            self._ids = choose_id_map()
            self.disks = (
                undo.enter_context(closing(Disks(self._ids))) if uses_folder(spec) else None
            )
            self.cgroups = Cgroups(spec)
            undo.callback(self.cgroups.close)
            with leasing(self._lease):
                self._trees = [trees_of(image.layers, self._ids) for image in self.held.images]
            self._layers = folder("layers")
            self._helpers = undo.enter_context(ExitStack())
            self._helper = self._start_helper()
            self._resources = undo.pop_all()

    def _start_helper(self) -> Helper:
        settings = self.spec.agent_settings()
        if self.disks:
            settings.append(f"disks={self.disks.path}")
        for number, trees in enumerate(self._trees):
            paths = [str(tree).removeprefix(f"{self._layers}/") for tree in trees]
            settings += [f"tree={path}" for path in [""] * bool(number) + paths]
        helper = self._helpers.enter_context(closing(Helper(["launcher", *settings], self._layers)))
        with host_refusals():
            helper.map_ids(self._ids.apply)
        return helper

    async def new_machine(self, state: State | None) -> Machine:
        with host_errors("start a machine"):
            machine = NamespaceMachine(self, await self.new_supervisor())
            try:
                await machine.assign(state)
            except BaseException:
                machine.close()
                raise
        return machine

    async def new_supervisor(self) -> Supervisor:
        return Supervisor(await self._live_helper(), self.cgroups, self.disks, self.next_cpus())

    async def keep_layer(self, scratch: int, size: int) -> SharedLayer:
        return await SharedLayer.keep(await self._live_helper(), scratch, size)

    async def _live_helper(self) -> int:
        """Its channel."""
        if self._helper.process.has_exited():
            await self._replace_helper()
        return self._helper.channel.fd

    async def _replace_helper(self) -> None:
        def replace() -> None:
            if (dead := self._helper).process.has_exited():
                self._helper = self._start_helper()
                dead.process.close()  # Its channel stays, as queued launches hold that number.

        async with self._replacing:
            await in_thread(replace)

    def close(self) -> None:
        self._resources.close()
