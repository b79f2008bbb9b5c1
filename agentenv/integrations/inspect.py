"""A sandbox provider for Inspect, which finds it as `agentenv`. It needs the extra `inspect`."""

import errno
from typing import Any

from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxEnvironment,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    sandboxenv,
)
from pydantic import BaseModel

from agentenv import aio
from agentenv.aio.base import AsPolicy
from agentenv.engine.local import allow_envs
from agentenv.errors import ArgumentError, GuestFileError
from agentenv.integrations.docker_exec import shell_status


class Options(BaseModel, frozen=True, extra="forbid"):
    """A `config` that says more than an image does. These are options of `agentenv.Sandbox`."""

    image: str | None = None
    backend: str | None = None
    vcpus: int | None = None
    mem_size_mib: int | str | None = None
    disk_mib: int | str | None = None
    max_processes: int | None = None
    allowed_domains: tuple[str, ...] | None = None


@sandboxenv(name="agentenv")
class Provider(SandboxEnvironment):  # type: ignore[misc]
    """One machine for each sample. Its `config` is an image, or `Options`.

    A dead machine raises `MachineError`, which makes the sample an error. Inspect would show its
    own `SandboxUnavailableError` to the model, and then score the sample.
    """

    def __init__(self, box: aio.Sandbox) -> None:
        super().__init__()
        self._box, self._files = box, AsPolicy(box)

    @classmethod
    def config_files(cls) -> list[str]:
        return ["Dockerfile"]

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> Options:
        return Options(**config)

    @classmethod
    async def sample_init(
        cls, task_name: str, config: str | Options | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        allow_envs(1)  # An eval may run hundreds of samples at once.
        options = config.model_dump() if isinstance(config, Options) else {"image": config}
        return {"default": cls(await aio.Sandbox(**options))}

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
            done = await self._box.exec(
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
        await self._files.write(file, contents, user=user)

    async def read_file(
        self, file: str, text: bool = True, *, user: str | None = None
    ) -> str | bytes:
        limits = SandboxEnvironmentLimits
        try:
            content = await self._files.read(file, max_bytes=limits.MAX_READ_FILE_SIZE, user=user)
        except GuestFileError as error:
            if error.errno != errno.EFBIG:
                raise
            raise OutputLimitExceededError(limits.MAX_READ_FILE_SIZE_STR, None) from None
        return content.decode() if text else content
