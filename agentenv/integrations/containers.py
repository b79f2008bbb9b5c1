"""A sandbox that stands for a Compose project, for harnesses that drive its containers."""

import dataclasses
import errno
import posixpath
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from agentenv import aio
from agentenv._host.config import StrPath, VmConfig
from agentenv._host.network_rules import Rules
from agentenv.aio.base import AsPolicy, BaseSandbox
from agentenv.aio.sandbox import on_machine
from agentenv.aio.waiting import off_loop
from agentenv.errors import GuestFileError
from agentenv.machines.base import Machine
from agentenv.machines.guest.pipeline import Pipeline
from agentenv.machines.guest.profile import Profile
from agentenv.machines.network.variables import proxy_variables
from agentenv.sandbox import base, sandbox, transfers
from agentenv.sandbox.commands import Access
from agentenv.sandbox.files import DEFAULT_MAX_BYTES
from agentenv.sandbox.source import find_source
from agentenv.tasks.compose import fields as compose
from agentenv.tasks.containers import MAIN, Container
from agentenv.tasks.services import neighbours_of, services_of, sidecar_images
from agentenv.tasks.task import Conventions, Task


class _InSidecar(base.BaseSandbox):
    def __init__(self, box: sandbox.Sandbox, name: str) -> None:
        self._box = box
        self._sidecar = sandbox.machine_of(box).client.state.layout.find(name)

    @property
    def _access(self) -> Access:
        return base.access_to(self._box)._replace(in_turn=None, sidecar=self._sidecar)


class Project(aio.Sandbox):
    """Its own calls are for the `MAIN` container, which gets those open `folders`."""

    def __init__(
        self,
        containers: Mapping[str, Container],
        network: Rules,
        options: Mapping[str, Any],
        folders: Sequence[str] = (),
    ) -> None:
        super().__init__(containers[MAIN].image, **options)
        self._main, self._folders = containers[MAIN], folders
        self._task = Task(
            "",
            services={"entrypoint": compose.entrypoint_of(self._main)},
            _conventions=Conventions(containers=compose.checked(containers)),
        )
        # With sidecars, the guest itself shuts in each container that has no way out.
        self._is_closed = len(containers) == 1 and not compose.has_way_out(containers)
        self._network = Rules(build=network.build) if self._is_closed else network

    async def _open(self) -> None:
        await off_loop(self._start)

    def _start(self) -> None:
        options = dict(self._options)
        config = dataclasses.replace(
            VmConfig.take_from(options), sidecars=sidecar_images(self._task)
        )
        source, network = find_source(config, self._network), self._network.for_sandbox()
        services, main = services_of(self._task, source.machine), self._main
        proxy = proxy_variables(network, "agent", neighbours_of(self._task))
        profile = Profile.of(source.machine.image.settings).with_variables({**proxy, **main.env})
        profile = profile._replace(
            directory=main.workdir or profile.directory, user=main.user or profile.user
        )

        def set_up(guest: Pipeline, seed: int) -> None:
            guest.make_directories(self._folders, 0o777)
            if services.lay_out:
                services.lay_out(guest, seed)
            guest.set_profile(profile)
            guest.start_services(services.databases + services.others)
            guest.start_shell(services.read_only, startup_files=False)

        self._box, future = sandbox.launch(source._replace(network=network, setup=(set_up,)))
        future.result()

    async def allow(self, network: Rules) -> None:
        """In place of the rules that it has."""
        if not self._is_closed:
            await on_machine(self, lambda machine: machine.open_proxy(network.for_sandbox()))

    async def download_from(self, name: str, source: str, target: StrPath) -> None:
        """As `docker cp` does, also from a sidecar that has ended."""

        def copy(machine: Machine) -> None:
            sidecar = machine.client.state.layout.find(name)
            path = posixpath.normpath(posixpath.join(sidecar.directory, source))
            for container, there, here in sidecar.parts_of(path):
                with machine.client.inside(container):
                    part = Path(target, posixpath.relpath(here, path))
                    transfers.download_unaided(machine.client, there, part, DEFAULT_MAX_BYTES)

        try:
            await self.container(name).download(source, target, user="root")
        except GuestFileError as error:
            if error.errno != errno.ESRCH or name == MAIN:
                raise
            await on_machine(self, copy)

    def container(self, name: str) -> BaseSandbox:
        """Calls that act as that container's own user, unless they name another."""
        return AsPolicy(self._opened if name == MAIN else _InSidecar(self._opened, name))
