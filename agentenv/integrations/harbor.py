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

from agentenv._host import config
from agentenv._host.network_rules import Rules, exactly
from agentenv.aio.base import BaseSandbox
from agentenv.aio.sandbox import on_machine
from agentenv.errors import ArgumentError, GuestFileError, HostError, MachineError, UsageError
from agentenv.integrations.containers import Project
from agentenv.integrations.docker_exec import merged_output, shell_status, with_merged_streams
from agentenv.machines.base import Machine
from agentenv.tasks import fields
from agentenv.tasks.compose.fields import quotas_of
from agentenv.tasks.containers import MAIN
from agentenv.tasks.harbor.environment import read_containers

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
        self._box: Project | None = None
        super().__init__(*arguments, **options)

    @staticmethod
    def type() -> str:
        return "agentenv"

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        lists = [name for name in EnvironmentCapabilities.model_fields if "allowlist" in name]
        return EnvironmentCapabilities(
            disable_internet=True,
            docker_compose=True,
            dynamic_network_policy=True,
            **dict.fromkeys(lists, True),
        )

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        return EnvironmentResourceCapabilities(cpu_limit=True, memory_limit=True)

    def _validate_definition(self) -> None:
        declared = self.task_env_config.model_dump(mode="json")
        if self._host_mounts:
            raise ArgumentError("--mounts would reach the host, which agentenv refuses")
        self._containers = read_containers(
            declared, self.environment_dir, self._startup_env(), self.extra_docker_compose_paths
        )
        if not self._containers[MAIN].image:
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
        main = self._containers[MAIN]
        main = main._replace(env=fields.variables("env", {**main.env, **self._startup_env()}))
        quotas = quotas_of(self._containers, self._effective_cpus, self._effective_memory_mb)
        self._box = await Project(
            {**self._containers, MAIN: main},
            Rules.parse({"build": self._public, "agent": self._hosts(self.network_policy)}),
            {**quotas, "backend": self._backend, "disk_mib": self._effective_storage_mb},
            _LOGS,
        )
        await on_machine(self._box, self._set_up)
        await self._upload_environment_dir_after_start()

    def _set_up(self, machine: Machine) -> None:
        """Files are root's, and each command names its own user."""
        profile = machine.client.state.profile
        self._user = profile.user
        self._workdir = self._containers[MAIN].workdir or machine.image.settings.workdir or "/"
        machine.client.set_profile(profile._replace(user=""))

    async def stop(self, delete: bool) -> None:
        if self._box:
            await self._box.close()

    @property
    def _started(self) -> Project:
        if not self._box:
            raise UsageError("The environment has not been started")
        return self._box

    async def _apply_network_policy(self, network_policy: Any) -> None:
        await self._started.allow(Rules.parse(self._hosts(network_policy)))

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        account = self._resolve_user(user)
        account = self._user if account is None else account
        options = {"cwd": cwd or self._workdir, "env": self._merge_env(env), "user": account}
        return await self._exec(self._started, command, timeout_sec, options)

    async def service_exec(
        self,
        command: str,
        *,
        service: str | None = None,
        timeout_sec: int | None = None,
        **options: Any,
    ) -> ExecResult:
        """The options are `cwd`, `env` and `user`."""
        if self.is_main_service(service):
            return await self.exec(command, timeout_sec=timeout_sec, **options)
        container = self._started.container(self._name(service))
        return await self._exec(container, command, timeout_sec, options)

    async def _exec(
        self, container: BaseSandbox, command: str, timeout: int | None, options: dict[str, Any]
    ) -> ExecResult:
        """As with Harbor's own Docker provider, `stdout` holds both streams."""
        options["env"] = fields.variables("env", options.get("env") or {})
        merged = with_merged_streams(command)
        try:
            with self._noting_faults():
                done = await container.exec(merged, timeout=timeout or None, **options)
        except (GuestFileError, ArgumentError) as error:
            return ExecResult(stdout=f"{error}\n", stderr=None, return_code=1)
        if done.timed_out:
            raise RuntimeError(f"Command timed out after {timeout} seconds")
        output = merged_output(done)
        return ExecResult(stdout=output, stderr=None, return_code=shell_status(done.exit_code))

    def _name(self, service: str | None) -> str:
        return config.one_of("service", service or MAIN, self._containers)

    async def stop_service(self, service: str) -> None:
        name = "" if self._name(service) == MAIN else service
        with self._noting_faults():
            await on_machine(self._started, lambda machine: machine.client.stop(name))

    async def service_download_file(
        self, source_path: str, target_path: Path | str, *, service: str | None = None
    ) -> None:
        with self._noting_faults():
            await self._started.download_from(self._name(service), source_path, target_path)

    async def service_download_dir(
        self, source_dir: str, target_dir: Path | str, *, service: str | None = None
    ) -> None:
        await self.service_download_file(source_dir, target_dir, service=service)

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
