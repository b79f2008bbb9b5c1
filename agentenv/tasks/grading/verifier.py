"""Runs a task's verifier: on the policy's own machine, on a fork of it, or on a new one."""

import functools
import itertools
import os
import re
import shlex
import weakref
from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from agentenv._core.channel import Reply
from agentenv._core.results import StepFailedError
from agentenv._host.scheduler import in_thread
from agentenv.errors import MachineError, SnapshotError, TaskError
from agentenv.machines.base import Machine
from agentenv.machines.guest.client import Pipeline, WithheldError, paths_in
from agentenv.machines.provisioning.launch_spec import LaunchSpec
from agentenv.machines.provisioning.provisioner import Provisioner
from agentenv.tasks.grading.artifacts import copy_artifacts
from agentenv.tasks.scripts import image_facts, network_prelude
from agentenv.tasks.task import Files, Task, conventions_of, listed_tests
from agentenv.tasks.uploads import upload

# Programs read start-up files from the home.
_AWAY_FROM_THE_POLICY = "export HOME=$TMPDIR PYTHONPATH=/tests${PYTHONPATH:+:$PYTHONPATH}; "

_SAFE_PYTEST: Files = {
    "bin/safe-pytest": """#!/bin/sh
        command -v python3 >/dev/null && exec python3 -I "${0%/*}/safe_pytest.py" "$@"
        echo 'safe-pytest needs python3, which the image "python" has'; exit 127
    """,
    **{
        f"bin/{name}": (Path(__file__).with_name("guest") / name).read_bytes()
        for name in ("safe_pytest.py", "pytest_process.py")
    },
}
_NO_SAFE_PYTEST: Files = {
    "bin/safe-pytest": "#!/bin/sh\necho 'safe-pytest needs a task with artifacts'; exit 127\n"
}
# Without settings in /tests, pytest would take the policy's from /, with its conftest.py.
_PYTEST_SETTINGS: Files = {"tests/setup.cfg": "[tool:pytest]\n"}


class NoForkError(TaskError):
    """The policy has left its machine in a state that no fork can start from."""


async def no_releases() -> Collection[str]:
    return ()


def _as_pattern(path: str) -> str:
    return re.sub(r"[][*?\\]", r"\\\g<0>", path)


async def read_answer(machine: Machine) -> bytes:
    (pipeline := machine.pipeline()).read_answer("answer")
    return (await machine.execute(pipeline))["answer"].data


def _own_files(task: Task) -> Files:
    """What the verifier's private directory holds before the task's tests are added."""
    if not conventions_of(task).has_our_commands:
        return {}
    if task.artifacts:
        return _SAFE_PYTEST
    if listed_tests(task):
        return {**_NO_SAFE_PYTEST, **(_PYTEST_SETTINGS if task.tests else {})}
    return {}


def _mentions_untrusted(task: Task) -> bool:
    """Only a hint. Where it is wrong, the verifier gets its own root at the first such run."""
    if not conventions_of(task).has_our_commands:
        return False
    scripts = itertools.chain.from_iterable(map(_contents, [task.verify, *task.tests.values()]))
    return any(b"untrusted" in text or b"safe-pytest" in text for text in scripts)


def _contents(source: str | bytes | Path) -> Iterator[bytes]:
    if isinstance(source, Path):
        files = [source, *source.rglob("*")]
        yield from (f.read_bytes() for f in files if f.is_file() and f.stat().st_size < 1 << 20)
    else:
        yield source.encode() if isinstance(source, str) else source


class Verdict(NamedTuple):
    """How a verifier's run went."""

    reply: Reply
    withheld: Sequence[str] = ()  # the policy's changes that it did not see
    released: Sequence[str] = ()  # those that it saw only because the solution needs that
    refusal: str = ""  # why its reward file was not read
    shortage: str = ""  # of the host's, on a machine of its own


Releases = Callable[[], Awaitable[Collection[str]]]
"""Gives the withheld paths that the verifier must see after all. It is asked only if needed."""


class Verifier:
    """A task's `verify` script. `played` is its episodes' spec, and `separate` its own, if any."""

    def __init__(self, task: Task, played: LaunchSpec, separate: LaunchSpec | None) -> None:
        self._task, self._network, self._separate = task, played.network, separate
        self._last_forks: weakref.WeakKeyDictionary[Machine, Machine] = weakref.WeakKeyDictionary()
        self._files = _own_files(task)
        named = (each[1:].rstrip("/") for each in task.protected if each.startswith("!/"))
        self._named = [*named, *map(_as_pattern, task.artifacts)]
        conventions = conventions_of(task)
        self._may_run_untrusted = None if task.tests else _mentions_untrusted(task)
        prelude = "" if conventions.shares_home else _AWAY_FROM_THE_POLICY
        if not (conventions.shares_home or separate):  # Python imports from the working directory.
            prelude += "export PYTHONSAFEPATH=1; "
        prelude += "PATH=$TMPDIR/bin:$PATH; " if self._files else ""
        if conventions.tells_image:
            prelude += image_facts((separate or played).machine.image.settings)
        network = network_prelude(played.network, "verifier")
        self._script = (network + prelude + task.verify).encode()

    async def run(
        self,
        provisioner: Provisioner,
        played: Machine,
        seed: int,
        releases: Releases,
        *,
        is_final: bool = True,
    ) -> Verdict:
        """Unless it `is_final`, the episode goes on, so the policy's machine stays untouched."""
        if is_final and not self._separate:
            return await self._run_on(played, self._script, seed, releases)
        if self._separate:
            machine, _ = await provisioner.provision(self._separate._replace(seed=seed))
        else:
            machine = await self._fork(provisioner, played)
        try:
            if self._separate:
                verdict = await self._run_on_artifacts(played, machine, seed, releases)
            else:
                verdict = await self._run_on(machine, self._script, seed, releases)
            return verdict._replace(shortage=await machine.host_shortage())
        except MachineError as error:
            if resource := machine.exhaustion():
                raise TaskError(f"The verifier's machine used up {resource}") from error
            raise
        finally:
            provisioner.discard(machine)

    async def _run_on_artifacts(
        self, played: Machine, machine: Machine, seed: int, releases: Releases
    ) -> Verdict:
        copy = functools.partial(copy_artifacts, self._task, played.client, machine.client)
        withheld = await in_thread(copy)
        if released := withheld and sorted({*withheld} & {*await releases()}):
            withheld = await in_thread(copy, released)
        answer = shlex.quote(os.fsdecode(await read_answer(played)))
        script = os.fsencode(f"ANSWER={answer}; ") + self._script
        verdict = await self._run_on(machine, script, seed, no_releases)
        return verdict._replace(withheld=[*withheld, *verdict.withheld], released=released)

    async def _run_on(
        self, machine: Machine, script: bytes, seed: int, releases: Releases
    ) -> Verdict:
        task = self._task
        released: list[str] = []
        if self._may_run_untrusted is None:
            self._may_run_untrusted = await in_thread(_mentions_untrusted, task)
        isolates = self._may_run_untrusted

        async def verify(pipeline: Pipeline, *, stops: bool) -> dict[str, Reply]:
            patterns = [*self._named, *map(_as_pattern, released)]
            pipeline.review("review", patterns, isolates=isolates, stops=stops)
            pipeline.verify("verdict", script, seed, task.verify_timeout)
            return await machine.execute(pipeline)

        pipeline = machine.pipeline()
        if conventions_of(task).reward_folder:
            pipeline.make_directories(["logs"], 0o777, for_verifier=True)
        upload(pipeline, self._files, "", for_verifier=True)
        upload(pipeline, task.tests, "tests", for_verifier=True)
        try:
            outputs = await verify(pipeline, stops=True)
        except WithheldError as stop:
            released += sorted({*stop.paths} & {*await releases()}) if stop.paths else ()
            outputs = await verify(machine.pipeline(), stops=False)

        verdict = Verdict(outputs["verdict"], paths_in(outputs["review"]), released)
        if not verdict.reply.has_more:
            return verdict
        try:
            return verdict._replace(
                reply=await in_thread(machine.client.finish_reward, verdict.reply)
            )
        except ValueError as error:
            return verdict._replace(refusal=str(error))

    async def _fork(self, provisioner: Provisioner, played: Machine) -> Machine:
        """A VM's snapshot costs only the pages that changed, once its last fork is gone."""
        if last := self._last_forks.pop(played, None):
            await provisioner.wait_until_gone(last)
        try:
            state = await in_thread(played.capture, True)
            spec = LaunchSpec(played.spec, state, self._network, needs_services=False)
            fork, _ = await provisioner.provision(spec)
        except (SnapshotError, StepFailedError, TaskError) as error:
            raise NoForkError(f"The machine could not be forked to grade it ({error})") from error
        if played.spec.capabilities.has_diff_snapshots:
            self._last_forks[played] = fork
        return fork
