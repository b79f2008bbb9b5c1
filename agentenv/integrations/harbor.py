"""A provider for Harbor: `harbor run --env agentenv.integrations.harbor:Provider`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from harbor.environments.base import BaseEnvironment, ExecResult
from harbor.environments.capabilities import (
    EnvironmentCapabilities,
    EnvironmentResourceCapabilities,
)

from agentenv import aio
from agentenv._host.network_rules import Rules, exactly
from agentenv.aio.sandbox import on_machine
from agentenv.errors import ArgumentError, GuestFileError, HostError, MachineError, UsageError
from agentenv.integrations.docker_exec import merged_output, shell_status, with_merged_streams
from agentenv.machines.base import Machine
from agentenv.tasks import fields, scripts
from agentenv.tasks.harbor.environment import read_container

_LOGS = ("/logs/agent", "/logs/verifier", "/logs/artifacts")


class Provider(BaseEnvironment):  # type: ignore[misc]
    """With `--ek`, it takes `backend`, and `allowed_domains` for what `public` should mean."""

    def __init__(
        self,
        *arguments: Any,
        backend: str | None = None,
        allowed_domains: str | list[str] = "*",
        **options: Any,
    ) -> None:
        self._backend = backend
        if isinstance(allowed_domains, str):
            allowed_domains = allowed_domains.replace(",", " ").split()
        self._public = allowed_domains
        self._box: aio.Sandbox | None = None
        super().__init__(*arguments, **options)

    @staticmethod
    def type() -> str:
        return "agentenv"

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        lists = [name for name in EnvironmentCapabilities.model_fields if "allowlist" in name]
        return EnvironmentCapabilities(
            disable_internet=True, dynamic_network_policy=True, **dict.fromkeys(lists, True)
        )

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        return EnvironmentResourceCapabilities(cpu_limit=True, memory_limit=True)

    def _validate_definition(self) -> None:
        declared = self.task_env_config.model_dump(mode="json")
        self._container = read_container(declared, self.environment_dir)
        if not self._container.image:
            raise ArgumentError("The task has neither a Dockerfile nor a docker_image")

    def _hosts(self, policy: Any) -> Any:
        is_public = policy.network_mode.value == "public"
        return self._public if is_public else [exactly(host) for host in policy.allowed_hosts]

    @property
    def _fault_file(self) -> Path:
        return Path(self.trial_paths.trial_dir, "machine-fault.txt")

    @contextmanager
    def _noting_faults(self) -> Iterator[None]:
        """Harbor goes on without artifacts that it cannot fetch, and its verifier would give 0."""
        try:
            yield
        except (MachineError, HostError) as error:
            self._fault_file.parent.mkdir(parents=True, exist_ok=True)
            self._fault_file.write_text(str(error))
            raise

    async def start(self, force_build: bool) -> None:
        if self._fault_file.exists():  # Harbor empties the trial's folder before it tries again.
            raise MachineError(
                f"An earlier machine of this trial failed: {self._fault_file.read_text()}"
            )
        self._box = await aio.Sandbox(
            self._container.image,
            backend=self._backend,
            vcpus=self._effective_cpus,
            mem_size_mib=self._effective_memory_mb,
            disk_mib=self._effective_storage_mb,
            allowed_domains={"build": self._public, "agent": self._hosts(self.network_policy)},
        )
        await on_machine(self._box, self._set_up)
        await self._upload_environment_dir_after_start()

    def _set_up(self, machine: Machine) -> None:
        self._settings = settings = machine.spec.image.settings
        # Files are root's, and each command names its own user.
        client = machine.client
        variables = {**self._container.variables, **self._startup_env()}
        client.set_profile(client.state.profile.with_variables(variables)._replace(user=""))
        client.make_directories(_LOGS, 0o777)
        client.make_directories(filter(None, [self._container.workdir]))
        entrypoint = {"command": self._container.command}
        client.start_service(scripts.service("entrypoint", entrypoint, settings))
        client.start_shell(startup_files=False)

    async def stop(self, delete: bool) -> None:
        if self._box:
            await self._box.close()

    @property
    def _started(self) -> aio.Sandbox:
        if not self._box:
            raise UsageError("The environment has not been started")
        return self._box

    async def _apply_network_policy(self, network_policy: Any) -> None:
        rules = Rules.parse(self._hosts(network_policy))
        await on_machine(self._started, lambda machine: machine.open_proxy(rules))

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        """As with Harbor's own Docker provider, `stdout` holds both streams."""
        account = self._resolve_user(user)
        try:
            with self._noting_faults():
                done = await self._started.exec(
                    with_merged_streams(command),
                    cwd=cwd or self._container.workdir or self._settings.workdir or "/",
                    env=fields.variables("env", self._merge_env(env) or {}),
                    user=self._settings.user if account is None else account,
                    timeout=timeout_sec or None,
                )
        except (GuestFileError, ArgumentError) as error:
            return ExecResult(stdout=f"{error}\n", stderr=None, return_code=1)
        if done.timed_out:
            raise RuntimeError(f"Command timed out after {timeout_sec} seconds")
        output = merged_output(done)
        return ExecResult(stdout=output, stderr=None, return_code=shell_status(done.exit_code))

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        with self._noting_faults():
            await self._started.upload(source_path, target_path)

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        with self._noting_faults():
            await self._started.upload(source_dir, target_dir)

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        with self._noting_faults():
            await self._started.download(source_path, target_path)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        with self._noting_faults():
            await self._started.download(source_dir, target_dir)
