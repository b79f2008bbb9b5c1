"""A sandbox provider for Inspect, which finds it as `agentenv`. It needs the extra `inspect`."""

import errno
from pathlib import Path
from typing import Any

from inspect_ai.util import (
    ComposeConfig,
    ExecResult,
    OutputLimitExceededError,
    SandboxEnvironment,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    is_compose_yaml,
    sandboxenv,
)
from pydantic import BaseModel

from agentenv import aio
from agentenv._host.network_rules import Rules
from agentenv.aio.base import AsPolicy, BaseSandbox
from agentenv.engine.local import allow_envs
from agentenv.errors import ArgumentError, GuestFileError
from agentenv.integrations.containers import Project
from agentenv.integrations.docker_exec import shell_status
from agentenv.tasks.compose import project
from agentenv.tasks.compose.fields import quotas_of, with_main
from agentenv.tasks.compose.reading import read_services
from agentenv.tasks.containers import MAIN, Container


class Options(BaseModel, frozen=True, extra="forbid"):
    """A `config` that says more than an image does. These are options of `agentenv.Sandbox`."""

    image: str | None = None  # or a Compose file
    backend: str | None = None
    vcpus: int | None = None
    mem_size_mib: int | str | None = None
    disk_mib: int | str | None = None
    max_processes: int | None = None
    allowed_domains: tuple[str, ...] | None = None


def _read_services(
    source: str | ComposeConfig, metadata: dict[str, str]
) -> tuple[dict[str, Container], str]:
    """Also returns the name of the default one."""
    if isinstance(source, str):
        names = (f"SAMPLE_METADATA_{key.replace(' ', '_').upper()}" for key in metadata)
        variables = dict(zip(names, map(str, metadata.values()), strict=True))
        files = project.Project([Path(source)], variables=variables)
    else:
        document = source.model_dump(mode="json", by_alias=True, exclude_none=True)
        files = project.Project([], base=document, folder=Path.cwd())
    marked = [name for name, each in files.sections["services"].items() if each.get("x-default")]
    default = max(marked, default="default")  # Inspect takes the last, and Compose sorts them.
    if default not in (services := read_services(files, default)):
        raise ArgumentError("No service is called `default`, and none has `x-default: true`")
    return services, default


@sandboxenv(name="agentenv")
class Provider(SandboxEnvironment):  # type: ignore[misc]
    """One machine for each sample. Its `config` is an image, a Compose file, or `Options`.

    A dead machine raises `MachineError`, which makes the sample an error. Inspect would show its
    own `SandboxUnavailableError` to the model, and then score the sample.
    """

    def __init__(self, box: aio.Sandbox, container: BaseSandbox) -> None:
        super().__init__()
        self._box, self._container = box, container

    @classmethod
    def config_files(cls) -> list[str]:
        return [
            "compose.yaml",
            "compose.yml",
            "docker-compose.yaml",
            "docker-compose.yml",
            "Dockerfile",
        ]

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> Options:
        return Options(**config)

    @classmethod
    async def sample_init(
        cls, task_name: str, config: str | Options | ComposeConfig | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        allow_envs(1)  # An eval may run hundreds of samples at once.
        options = config.model_dump() if isinstance(config, Options) else {"image": config}
        if not (isinstance(config, ComposeConfig) or is_compose_yaml(options["image"])):
            return {"default": cls(box := await aio.Sandbox(**options), AsPolicy(box))}
        services, default = _read_services(options.pop("image"), metadata)
        containers = with_main(services, default)
        network = Rules.parse(options.pop("allowed_domains", None))
        quotas = quotas_of(containers, options.get("vcpus"), options.get("mem_size_mib"))
        box = await Project(containers, network, options | quotas)
        # Inspect offers only the services that are running, and takes the first as the default.
        waits = (wait for each in services.values() for wait in each.depends_on.items())
        left_out = {default, *(name for name, condition in waits if condition == "completed")}
        names = {default: MAIN} | {name: name for name in services if name not in left_out}
        return {name: cls(box, box.container(ours)) for name, ours in names.items()}

    @classmethod
    async def sample_cleanup(
        cls, task_name: str, config: Any, environments: dict[str, Any], interrupted: bool
    ) -> None:
        for environment in environments.values():
            await Provider._close(environment.as_type(Provider))

    async def _close(self) -> None:
        await self._box.close()

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        limits = SandboxEnvironmentLimits
        try:
            done = await self._container.exec(
                cmd,
                input=input,
                cwd=cwd,
                env=env,
                user=user,
                timeout=timeout or None,
                max_output_bytes=limits.MAX_EXEC_OUTPUT_SIZE,
            )
        except PermissionError:
            raise
        except (GuestFileError, ArgumentError) as error:  # Inspect wants these as results.
            return ExecResult(False, 127, "", f"{error}\n")
        stdout, stderr = (output.decode(errors="replace") for output in (done.stdout, done.stderr))
        if done.timed_out:
            message = f"The command timed out after {timeout} s"
            raise SandboxTimeoutError(message, stdout + stderr, reason="command")
        if done.cut_bytes:
            raise OutputLimitExceededError(limits.MAX_EXEC_OUTPUT_SIZE_STR, stdout + stderr)
        return ExecResult(not done.exit_code, shell_status(done.exit_code), stdout, stderr)

    async def write_file(
        self, file: str, contents: str | bytes, *, user: str | None = None
    ) -> None:
        await self._container.write(file, contents, user=user)

    async def read_file(
        self, file: str, text: bool = True, *, user: str | None = None
    ) -> str | bytes:
        limits = SandboxEnvironmentLimits
        try:
            content = await self._container.read(
                file, max_bytes=limits.MAX_READ_FILE_SIZE, user=user
            )
        except GuestFileError as error:
            if error.errno != errno.EFBIG:
                raise
            raise OutputLimitExceededError(limits.MAX_READ_FILE_SIZE_STR, None) from None
        return content.decode() if text else content
