"""Runs a task's verifier: on the policy's own machine, on a fork of it, or on a new one."""

import asyncio
import copy
import functools
import itertools
import os
import re
import shlex
import time
import weakref
from collections.abc import Awaitable, Callable, Collection, Hashable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Self

from agentenv._core.channel import Reply
from agentenv._core.results import StepFailedError
from agentenv._host.lru import LruCache
from agentenv._host.scheduler import in_thread, scheduler
from agentenv.errors import MachineError, SnapshotError, TaskError
from agentenv.machines.base import Machine
from agentenv.machines.guest.pipeline import Pipeline, WithheldError, paths_in
from agentenv.machines.provisioning.admission import Admission
from agentenv.machines.provisioning.launch_spec import LaunchSpec
from agentenv.machines.provisioning.provisioner import Provisioner
from agentenv.tasks.containers import MAIN
from agentenv.tasks.digest import digest_of, known_digest
from agentenv.tasks.grading import shell
from agentenv.tasks.grading.artifacts import copy_artifacts
from agentenv.tasks.grading.collecting import copy_from_sidecars, run_hooks
from agentenv.tasks.scripts import image_facts, network_prelude
from agentenv.tasks.services import neighbours_of
from agentenv.tasks.task import Files, Task, conventions_of, listed_tests
from agentenv.tasks.uploads import upload

_KEPT_VERDICT_BYTES = 32 << 20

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
    if not (conventions := conventions_of(task)).has_our_commands or conventions.repository:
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
    patch: str = ""


class _Verdicts:
    """A service of the scheduler: the verdicts that are being given, and the latest ones."""

    def __init__(self) -> None:
        self._running: dict[Hashable, asyncio.Event] = {}
        self._given: LruCache[Hashable, tuple[Verdict, float]] = LruCache(
            _KEPT_VERDICT_BYTES, lambda given: len(given[0].reply.data) + (1 << 16)
        )

    async def get(
        self, key: Hashable, since: float, run: Callable[[], Awaitable[Verdict]]
    ) -> Verdict:
        """One that was given `since` then, or else what `run` gives."""
        while running := self._running.get(key):
            await running.wait()
        if (given := self._given.get(key)) and given[1] >= since:
            return given[0]
        self._running[key] = asyncio.Event()
        try:
            if not ((verdict := await run()).shortage or verdict.reply.failed):
                self._given.put(key, (verdict, time.monotonic()))
            return verdict
        finally:
            self._running.pop(key).set()

    async def close(self) -> None:
        self._given.clear()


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
        network = network_prelude(played.network, "verifier", neighbours_of(task))
        self._script = (network + prelude + task.verify).encode()
        self._timeout = task.verify_timeout
        self._terminal: shell.Terminal | None = None

    def as_shell(self, terminal: shell.Terminal) -> Self:
        """One that does all the same, but runs an interactive shell in place of the script."""
        other = copy.copy(self)
        vars(other).update(_terminal=terminal, _timeout=shell.SECONDS)
        vars(other).update(_files={**self._files, **shell.files(self._task)})
        return other

    async def run(
        self,
        provisioner: Provisioner,
        played: Machine,
        seed: int,
        releases: Releases,
        began: float,
        *,
        is_final: bool = True,
    ) -> Verdict:
        """Unless it `is_final`, the episode goes on, so the policy's machine stays untouched.

        A verdict on the same work may serve, if it was given since the episode `began`.
        """
        if is_final and not self._separate:
            await self._collect(played, with_sidecars=True)
            return await self._run_on(played, self._script, seed, releases)
        if self._separate:
            machine, _ = await provisioner.provision(self._separate._replace(seed=seed))
        else:
            machine = await self._fork(provisioner, played)
        machine.episode_id = played.episode_id
        try:
            if self._separate:
                return await self._run_on_artifacts(
                    played, machine, seed, releases, began, is_final
                )
            await self._collect(machine, with_sidecars=True)
            return await self._run_apart(machine, self._script, seed, releases)
        except MachineError as error:
            if resource := machine.exhaustion():
                raise TaskError(f"The verifier's machine used up {resource}") from error
            raise
        finally:
            provisioner.discard(machine)

    async def _collect(self, machine: Machine, *, with_sidecars: bool) -> None:
        hooks = sorted(conventions_of(self._task).hooks, key=lambda hook: hook.service != MAIN)
        if hooks := [hook for hook in hooks if with_sidecars or hook.service == MAIN]:
            await in_thread(run_hooks, hooks, machine)

    def _take_from_sidecars(self, played: Machine, machine: Machine, is_final: bool) -> str:
        """Returns a digest of what it took."""
        conventions = conventions_of(self._task)
        if conventions.stops_policy and is_final:
            played.client.stop()
        run_hooks([hook for hook in conventions.hooks if hook.service != MAIN], played)
        artifacts = [each for each in conventions.artifacts if each.service != MAIN]
        return copy_from_sidecars(artifacts, played, machine)

    async def _run_on_artifacts(
        self,
        played: Machine,
        machine: Machine,
        seed: int,
        releases: Releases,
        began: float,
        is_final: bool,
    ) -> Verdict:
        task, conventions = self._task, conventions_of(self._task)
        await self._collect(played, with_sidecars=False)
        take = functools.partial(copy_artifacts, task, played, machine)
        script, released = self._script, list[str]()
        if conventions.repository:  # Its verifier reads neither the seed nor an answer.
            copied, seed = await in_thread(take, conventions.repository.work), 0
        else:
            copied = first = await in_thread(take)
            if released := first.withheld and sorted({*first.withheld} & {*await releases()}):
                copied = await in_thread(take, released)
                copied = copied._replace(digest=first.digest + copied.digest)
            answer = shlex.quote(os.fsdecode(await read_answer(played)))
            script = os.fsencode(f"ANSWER={answer}; ") + script
        involved = {h.service for h in conventions.hooks} | {
            a.service for a in conventions.artifacts
        }
        if involved - {MAIN}:
            taken = await in_thread(self._take_from_sidecars, played, machine, is_final)
            copied = copied._replace(digest=copied.digest + taken)

        run = functools.partial(self._run_apart, machine, script, seed, no_releases)
        if conventions.shares_grades and not self._network.verifier:
            digest = known_digest(task) or await in_thread(digest_of, task)
            key = digest, self._separate, seed, script, copied.digest
            verdict = await scheduler().service(_Verdicts).get(key, began, run)
        else:
            verdict = await run()
        withheld = [*copied.withheld, *verdict.withheld]
        return verdict._replace(withheld=withheld, released=released, patch=copied.patch)

    async def _run_apart(
        self, machine: Machine, script: bytes, seed: int, releases: Releases
    ) -> Verdict:
        """On a machine that is only for this."""
        verdict = await self._run_on(machine, script, seed, releases)
        return verdict._replace(shortage=await machine.host_shortage())

    async def _run_on(
        self, machine: Machine, script: bytes, seed: int, releases: Releases
    ) -> Verdict:
        if not self._terminal:
            return await self._run_script(machine, script, seed, releases)
        async with self._terminal(machine) as path:
            script = shell.script(script.removesuffix(self._task.verify.encode()), path)
            return await self._run_script(machine, script, seed, releases)

    async def _run_script(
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
            pipeline.verify("verdict", script, seed, self._timeout)
            async with scheduler().service(Admission).grading(machine):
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
