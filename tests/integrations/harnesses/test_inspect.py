"""Inspect's own self-check, and an eval, on our provider."""

import inspect

import pytest
from inspect_ai.util import OutputLimitExceededError
from inspect_ai.util._sandbox import self_check

import agentenv
from agentenv.integrations.inspect import Options, Provider
from tests.support import run_python, write_files

pytestmark = pytest.mark.anyio

# Root reads and writes a file whatever its mode.
NOT_FOR_ROOT = [
    "test_read_file_not_allowed",
    "test_write_binary_file_without_permissions",
    "test_write_text_file_without_permissions",
]


@pytest.fixture
async def start():
    started = []

    async def start(config):
        started.append(await Provider.sample_init("task", config, {}))
        return started[-1]["default"]

    yield start
    for sandboxes in started:
        await Provider.sample_cleanup("task", None, sandboxes, False)


@pytest.fixture
def users_image(tmp_path):
    dockerfile = "FROM agentenv/python\nWORKDIR /tmp\nUSER nobody"
    return str(write_files(tmp_path, {"Dockerfile": dockerfile}) / "Dockerfile")


def test_the_self_check_is_whole():
    assert len(self_check.__all__) == 50
    assert all(inspect.iscoroutinefunction(getattr(self_check, name)) for name in NOT_FOR_ROOT)


@pytest.mark.parametrize("name", self_check.__all__)
async def test_the_self_check_passes(start, users_image, name):
    """Each check asserts for itself."""
    await getattr(self_check, name)(await start(users_image if name in NOT_FOR_ROOT else "python"))


async def test_failures_are_told_apart(start):
    sandbox = await start(Options(mem_size_mib=128))
    missing = await sandbox.exec(["nope"])
    assert (missing.returncode, "nope" in missing.stderr) == (127, True)
    with pytest.raises(OutputLimitExceededError, match="10 MiB"):
        await sandbox.exec(["head", "-c", "11M", "/dev/zero"])
    sandbox._box._opened._machine.process.kill()
    with pytest.raises(agentenv.MachineError):
        await sandbox.exec(["sleep", "999"])


def test_an_eval_finds_the_provider_and_a_dead_machine_is_an_error(tmp_path):
    code = """
        from inspect_ai import Task, eval
        from inspect_ai.dataset import Sample
        from inspect_ai.model import ModelOutput, ModelUsage, get_model
        from inspect_ai.scorer import Score, mean, scorer
        from inspect_ai.solver import generate, solver, use_tools
        from inspect_ai.tool import bash
        from inspect_ai.util import sandbox
        from agentenv.integrations.inspect import Provider

        def model(messages, *_):
            if messages[-1].role == "tool":
                output = ModelOutput.from_content("mockllm/model", "Done.")
            else:
                arguments = {"command": messages[-1].text}
                output = ModelOutput.for_tool_call("mockllm/model", "bash", arguments)
            output.usage = ModelUsage()
            return output

        @solver
        def mishap():
            async def solve(state, generate):
                if state.input == "dies":
                    process = sandbox().as_type(Provider)._box._opened._machine.process
                    process.kill()
                    process.has_exited(120)
                return state
            return solve

        @scorer([mean()])
        def mended():
            async def score(state, target):
                if state.input == "dies":  # Not every scorer looks at the machine.
                    return Score(value=0)
                return Score(value=int(await sandbox().read_file("word") == "the"))
            return score

        works = "sed -i s/eh/he/ word", "ls", "rm /bin/bash /bin/sh; kill -9 -1", "dies"
        samples = [Sample(work, files={"word": "teh"}) for work in works]
        steps = [mishap(), use_tools(bash()), generate()]
        task = Task(samples, solver=steps, scorer=mended(), sandbox=("agentenv", "minimal"))
        (log,) = eval(task, get_model("mockllm/model", custom_outputs=model), fail_on_error=False)
        for sample in log.samples:
            print([score.value for score in sample.scores.values()], bool(sample.error))
    """
    assert run_python(code, cwd=tmp_path) == "[1] False\n[0] False\n[0] False\n[] True\n"
