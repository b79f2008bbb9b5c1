"""A running machine, with all that envd keeps for it: its accounts, processes and watches."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any

from agentenv._host.network_rules import Rules
from agentenv.aio.sandbox import on_machine, wrapping
from agentenv.aio.waiting import first_of, off_loop, until_done
from agentenv.errors import SnapshotError, TaskError
from agentenv.integrations.e2b.accounts import Accounts, User
from agentenv.integrations.e2b.errors import ApiError
from agentenv.integrations.e2b.filesystem import Filesystem, Watch
from agentenv.integrations.e2b.interpreter import Interpreter
from agentenv.integrations.e2b.processes import ProcessTable
from agentenv.integrations.e2b.records import Running, Setup
from agentenv.integrations.e2b.usage import Usage
from agentenv.machines.base import MachineSpec
from agentenv.machines.guest.handles import Command, Exit, Handle, Stream
from agentenv.machines.guest.waiting import on_event_loop
from agentenv.machines.provisioning.launch_spec import LaunchSpec
from agentenv.sandbox.base import access_to
from agentenv.sandbox.commands import Capture
from agentenv.sandbox.sandbox import launch
from agentenv.sandbox.snapshot import Snapshot

MAX_VARIABLES_BYTES = 128 << 10
READY_SECONDS = 300

_START_TAG = "start command"
_READY_POLL_SECONDS = 0.05
_OUTPUT_BYTES = 4096

# The SDKs' `wait_for_port` asks `ss`, which most images lack. Only newer ones name the port to it.
_SS = r"""command -v ss >/dev/null || ss() {
    cat /proc/net/{tcp,udp}{,6} 2>/dev/null | while read -r _ address _ state _; do
        [[ $state == 0[7A] ]] && echo ":$((16#${address#*:}))"
    done | grep -x "${4:-.*}"
}
"""


def size_of(pairs: Mapping[str, str]) -> int:
    return sum(len(f"{name}{value}".encode()) for name, value in pairs.items())


def check_variables(variables: dict[str, str]) -> dict[str, str]:
    for name, value in variables.items():
        if not name or "=" in name or "\0" in name + value:
            raise ApiError(400, f"The variable {name!r:.80} needs a name with no =, and no NUL")
    if size_of(variables) > MAX_VARIABLES_BYTES:
        raise ApiError(400, f"A sandbox's variables may take {MAX_VARIABLES_BYTES >> 10} KiB")
    return variables


class Guest:
    """Making one begins its launch. It must be closed, whether or not that succeeds."""

    def __init__(self, spec: LaunchSpec, setup: Setup, accounts: Accounts) -> None:
        sandbox, self._launch = launch(spec)
        self.spec, self.setup, self._usage = spec, setup, Usage()
        self.variables = dict(setup.variables)  # for every new process
        self.box = wrapping(sandbox)
        self.access = access_to(sandbox)._replace(wait=on_event_loop, in_turn=None)
        self.accounts = accounts
        self.filesystem = Filesystem(self.access, self.accounts)
        self.processes = ProcessTable(self.access)
        self.watches: dict[str, Watch] = {}
        self.connections = 0  # to its ports
        self._settings = spec.machine.image.settings
        self.interpreter = Interpreter(self._start_kernel, self._settings.workdir or "/home/user")

    async def until_launched(self) -> None:
        await until_done(self._launch)
        self._launch.result()

    async def carry_on(self, running: Running) -> None:
        """Take over what its snapshot kept, or else run the start command until it is ready."""
        if running.is_kept:
            await self.processes.inherit(running.processes)
        elif self.spec.snapshot and self.machine.keeps_processes:
            await on_machine(self.box, lambda machine: machine.client.start_shell())
        await self.interpreter.inherit(self.access, running.contexts)
        if not running.is_kept and (self.setup.start_command or self.setup.ready_command):
            await self._run_start_command()

    @property
    def machine(self) -> MachineSpec:
        return self.spec.machine

    @property
    def has_died(self) -> bool:
        """Not while it is paused."""
        return self.access.machine().process.has_exited()

    async def user(self, name: str) -> User:
        """With no name, the image's."""
        return await self.accounts.find(self.access, name or self._settings.user or "root")

    def resolve(self, user: User, path: str) -> str:
        return self.access.resolve(user.resolve(path or self._settings.workdir))

    def command(
        self,
        words: Sequence[str],
        user: User,
        cwd: str = "",
        variables: Mapping[str, str] = {},
        timeout: float | None = None,
        pty: tuple[int, int] | None = None,
    ) -> Command:
        env = {"LOGNAME": user.name.partition(":")[0], **self.variables, **variables}
        return self.access.command(words, self.resolve(user, cwd), env, user.name, timeout, pty)

    async def _start_kernel(self, words: list[str], cwd: str) -> Handle:
        command = self.command(words, await self.user("root"), cwd)
        try:
            return await self.access.start(command._replace(is_inheritable=True))
        except FileNotFoundError as error:
            raise ApiError(400, f"The code interpreter cannot start: {error.strerror}") from None

    async def _run_start_command(self) -> None:
        user, words = await self.user(""), ["/bin/bash", "-l", "-c", self.setup.start_command]
        config = json.dumps({"cmd": words[0], "args": words[1:]})
        command = self.command(words, user)._replace(is_service=True)
        process = await self.processes.start(command, config, _START_TAG)
        with process.listening() as events:
            await first_of(_until_failure(events), self._wait_until_ready(user))

    async def _wait_until_ready(self, user: User) -> None:
        words = ["/bin/bash", "-l", "-c", _SS + self.setup.ready_command]
        start = time.monotonic()
        while (left := start + READY_SECONDS - time.monotonic()) > 0:
            command = self.command(words, user, timeout=left)
            if not (done := await self.access.execute(command, limit=_OUTPUT_BYTES)).exit_code:
                return
            await asyncio.sleep(max(_READY_POLL_SECONDS, (time.monotonic() - start) / 20))
        said = (done.stdout + done.stderr).decode(errors="replace")
        raise TaskError(f"The ready command did not pass in {READY_SECONDS} s. {said}".strip())

    async def snapshot(self, *, with_processes: bool) -> tuple[Snapshot, Running]:
        """Raises `SnapshotError` if the backend cannot keep those that run. It never needs to keep
        the start command, which runs again."""
        is_kept = with_processes and self.machine.keeps_processes
        before = self.processes.records
        try:
            snapshot = await self.box.snapshot(processes="keep" if with_processes else "drop")
        except SnapshotError as error:
            remedy = "take a snapshot of the files alone, or serve with --backend firecracker"
            raise SnapshotError(str(error).replace('pass processes="drop"', remedy)) from None
        # A process may have ended or begun since, and a clone passes over those that it lacks.
        processes = tuple({*before, *self.processes.records}) if is_kept else ()
        contexts = tuple(
            record if is_kept else record.model_copy(update={"handle": 0})
            for record in self.interpreter.records
        )
        return snapshot, Running(is_kept=is_kept, processes=processes, contexts=contexts)

    async def pause(self, *, with_processes: bool) -> tuple[Snapshot, Running, bool]:
        """Also returns whether it is now frozen, to keep what the snapshot could not."""
        try:
            snapshot, running = await self.snapshot(with_processes=with_processes)
            has_services = self.setup.start_command or self.watches
            if running.is_kept or not (with_processes and has_services):
                return snapshot, running, False
        except SnapshotError:
            snapshot, running = await self.snapshot(with_processes=False)
        await self.box.pause()
        return snapshot, running, True

    async def resume(self) -> None:
        await self.box.resume()

    async def sample(self) -> dict[str, Any]:
        return await self._usage.sample(self.access.machine(), self.filesystem)

    async def enforce(self, rules: Rules) -> None:
        if rules != self.spec.network and (proxy := self.access.machine().proxy):
            await off_loop(proxy.enforce, rules)
            self.spec = self.spec._replace(network=rules)

    async def close(self) -> None:
        await self.box.close()


async def _until_failure(events: AsyncIterator[tuple[Stream, bytes] | Exit]) -> None:
    """Raises if the start command fails. It may well succeed before the sandbox is ready."""
    output = Capture(_OUTPUT_BYTES)
    async for event in events:
        if not isinstance(event, Exit):
            output.add(memoryview(event[1]))
        elif event.code:
            said = output.take()[0].decode(errors="replace")
            raise TaskError(f"The start command exited with status {event.code}. {said}".strip())
    await asyncio.Event().wait()
