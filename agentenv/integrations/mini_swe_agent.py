"""An environment for mini-swe-agent. It needs the extra `mini-swe-agent`."""

import os
import shlex
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import Any, NoReturn

from minisweagent.exceptions import Submitted
from pydantic import BaseModel

from agentenv._host.config import StrPath
from agentenv.envs.registration import make
from agentenv.errors import ArgumentError, GuestFileError, MachineError, UsageError
from agentenv.evaluation import recording
from agentenv.integrations.docker_exec import merged_output, shell_status, with_merged_streams
from agentenv.integrations.episodes import (
    PROBE,
    episode_options,
    result_of,
    shows_damage,
    submission,
)
from agentenv.sandbox.base import BaseSandbox
from agentenv.sandbox.commands import ExecResult, OutOfTimeError
from agentenv.sandbox.sandbox import Sandbox
from agentenv.tasks.task import Task, conventions_of

_SUBMITS = "COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
_UNUSABLE = "MachineUnusable"


class Config(BaseModel):
    """As for mini-swe-agent's Docker environment. With no `interpreter`, the guest's shell is."""

    cwd: str = ""
    env: dict[str, str] = {}
    forward_env: list[str] = []
    timeout: float = 30
    interpreter: list[str] = []


class Environment:
    """A sandbox, or with a `task` an episode of it, which is graded when the agent submits.

    It takes the keys of `Config`, and the options of `agentenv.Sandbox` or `agentenv.make`. With
    `record`, the episode goes to the recording in that folder.
    """

    instruction: str
    """The task's, to give to `agent.run`."""

    def __init__(
        self,
        *,
        task: Any = None,
        seed: int | None = None,
        record: StrPath | None = None,
        **options: Any,
    ) -> None:
        own = {key: options.pop(key) for key in Config.model_fields if key in options}
        self.config = Config(**own)
        self.instruction, self._env = "", None
        self._result: dict[str, Any] = {}
        self._has_repository = False
        with ExitStack() as undo:
            if task is not None:
                options = episode_options(task) | options | {"max_episode_steps": 1}
                self._env = undo.enter_context(make("Terminal-v0", **options))
                if record is not None:
                    self._env = undo.enter_context(recording.record(self._env, record))
                self.instruction, _ = self._env.reset(seed=seed)
                first = options["tasks"][0]
                self._has_repository = isinstance(first, Task) and bool(
                    conventions_of(first).repository
                )
                self._box: BaseSandbox = self._env.get_wrapper_attr("sandbox")
            elif seed is None and record is None:
                self._box = undo.enter_context(Sandbox(**options))
            else:
                raise ArgumentError(f"{'record' if seed is None else 'seed'} needs a task")
            self._machines = undo.pop_all()

    def execute(
        self, action: Mapping[str, Any], cwd: str = "", *, timeout: float | None = None
    ) -> dict[str, Any]:
        """A fault of the machine's raises, so that it is never taken for the command's."""
        try:
            output, code, problem = self._run(action.get("command", ""), cwd, timeout)
        except OutOfTimeError:
            self._finish("", "TimeExceeded")
        except MachineError:  # Grading tells whether the agent brought that about.
            if not self._env or self.grade()["error"]:
                raise
            self._finish("", _UNUSABLE)
        first, _, rest = output.lstrip().partition("\n")
        if code == 0 and first.strip() == _SUBMITS:
            self._finish(rest)
        if getattr(self._box, "submitted", False):  # as the task's instruction may say to do
            self._finish("")
        return {"output": output, "returncode": code, "exception_info": problem}

    def _run(self, command: str, cwd: str, timeout: float | None) -> tuple[str, int, str]:
        config = self.config
        seconds = timeout or config.timeout
        forwarded = {name: os.environ[name] for name in config.forward_env if name in os.environ}
        if config.interpreter:
            command = f"exec {shlex.join([*config.interpreter, command])}"
        elif self._has_repository:  # Its image activates its Python there.
            command = f". ~/.bashrc >/dev/null 2>&1; {command}"
        try:
            done = self._box.exec(
                with_merged_streams(command),
                cwd=cwd or config.cwd or None,
                env=forwarded | config.env,
                timeout=seconds,
            )
        except (GuestFileError, ArgumentError) as error:
            self._end_if_unusable(None)
            return "", -1, f"The command could not start: {error}"
        self._end_if_unusable(done)
        output = merged_output(done)
        if done.timed_out:
            return output, -1, f"The command timed out after {seconds:g} s"
        return output, shell_status(done.exit_code), ""

    def _end_if_unusable(self, done: ExecResult | None) -> None:
        if self._env and shows_damage(done):
            with suppress(GuestFileError):
                if not shows_damage(self._box.exec(PROBE, timeout=self.config.timeout)):
                    return
            self._finish("", _UNUSABLE)

    def _finish(self, text: str, status: str = "Submitted") -> NoReturn:
        graded = self.grade(text.strip()) if self._env else {}
        extra = {"exit_status": status, "submission": text, **graded}
        raise Submitted({"role": "exit", "content": text, "extra": extra})

    def grade(self, answer: str = "") -> dict[str, Any]:
        """The episode's `reward`, `success`, `error`, `task` and `seed`.

        If the agent has not submitted, this grades its work as it stands.
        """
        if not self._env:
            raise UsageError("Only an environment with a task can be graded")
        self._result = self._result or result_of(self._env.step(submission(answer)))
        return self._result

    def get_template_vars(self, **given: Any) -> dict[str, Any]:
        """The host's variables and name stay out of prompts."""
        facts = {"system": "Linux", "release": "", "version": "", "machine": os.uname().machine}
        return {**self.config.model_dump(), **facts, "node": "", "processor": "", **given}

    def serialize(self) -> dict[str, Any]:
        name = f"{type(self).__module__}.{type(self).__name__}"
        config = {"environment": self.config.model_dump(mode="json"), "environment_type": name}
        return {"info": {"config": config, **self._result}}

    def cleanup(self) -> None:
        self._machines.close()
