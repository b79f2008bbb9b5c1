"""Runs a task's verifier: on the policy's own machine, on a fork of it, or on a new one."""

import os
import shlex
import weakref
from pathlib import Path

from agentenv._core.channel import Reply
from agentenv._scheduler import in_thread
from agentenv.backends.base import Machine
from agentenv.provisioning.launch_spec import LaunchSpec
from agentenv.provisioning.provisioner import Provisioner
from agentenv.tasks.grading.artifacts import copy_artifacts
from agentenv.tasks.scripts import image_facts, network_prelude
from agentenv.tasks.task import Files, Task, conventions_of, listed_tests
from agentenv.tasks.uploads import upload

# Programs read start-up files from the home, and Python imports from the working directory.
_AWAY_FROM_THE_POLICY = (
    "export HOME=$TMPDIR PYTHONSAFEPATH=1 PYTHONPATH=/tests${PYTHONPATH:+:$PYTHONPATH}; "
)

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


class Verifier:
    """A task's `verify` script. `played` is its episodes' spec, and `separate` its own, if any."""

    def __init__(self, task: Task, played: LaunchSpec, separate: LaunchSpec | None) -> None:
        self._task, self._network, self._separate = task, played.network, separate
        self._last_forks: weakref.WeakKeyDictionary[Machine, Machine] = weakref.WeakKeyDictionary()
        self._files = _own_files(task)
        conventions = conventions_of(task)
        prelude = "" if conventions.shares_home else _AWAY_FROM_THE_POLICY
        prelude += "PATH=$TMPDIR/bin:$PATH; " if self._files else ""
        if conventions.tells_image:
            prelude += image_facts((separate or played).machine.image.settings)
        self._script = (
            network_prelude(played.network, "verifier") + prelude + task.verify
        ).encode()

    async def run(
        self, provisioner: Provisioner, played: Machine, seed: int, *, is_final: bool
    ) -> Reply:
        """Unless it `is_final`, the episode goes on, so the policy's machine stays untouched."""
        machine, script, task = played, self._script, self._task
        if self._separate:
            machine, _ = await provisioner.provision(self._separate._replace(seed=seed))
        elif not is_final:
            machine = await self._fork(provisioner, played)
        try:
            if self._separate:
                await in_thread(copy_artifacts, task, played.client, machine.client)
                answer = shlex.quote(os.fsdecode(await read_answer(played)))
                script = os.fsencode(f"ANSWER={answer}; ") + script
            pipeline = machine.pipeline()
            if conventions_of(task).reward_folder:
                pipeline.make_directories(["logs"], 0o777, for_verifier=True)
            upload(pipeline, self._files, "", for_verifier=True)
            upload(pipeline, task.tests, "tests", for_verifier=True)
            pipeline.verify("verdict", script, seed, task.verify_timeout)
            return (await machine.execute(pipeline))["verdict"]
        finally:
            if machine is not played:
                provisioner.discard(machine)

    async def _fork(self, provisioner: Provisioner, played: Machine) -> Machine:
        """A VM's snapshot costs only the pages that changed, once its last fork is gone."""
        if last := self._last_forks.pop(played, None):
            await provisioner.wait_until_gone(last)
        state = await in_thread(played.capture, True)
        spec = LaunchSpec(played.spec, state, self._network, needs_services=False)
        fork, _ = await provisioner.provision(spec)
        if played.spec.backend == "firecracker":
            self._last_forks[played] = fork
        return fork
