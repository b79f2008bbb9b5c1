"""What keeps the engine thin."""

import ast
import sys
from pathlib import Path

import pytest

import agentenv
from agentenv._core import SlotState, SlotTable
from agentenv.machines import base
from agentenv.machines.capabilities import CAPABILITIES

PACKAGE = Path(agentenv.__file__).parent


def test_a_step_crosses_four_python_files():
    files = set()
    with agentenv.make_vec("Terminal-v0", 2, backend="namespace") as envs:
        envs.reset()
        sys.setprofile(lambda frame, *_: files.add(Path(frame.f_code.co_filename)))
        envs.step(["echo hi"] * 2)
        sys.setprofile(None)
    ours = {path.name for path in files if path.is_relative_to(PACKAGE)}
    assert ours == {"env.py", "engine.py", "observation_buffer.py", "info_buffer.py"}


def sources_above_machines():
    for path in PACKAGE.rglob("*.py"):
        if (name := path.relative_to(PACKAGE)).parts[0] not in ("_core", "machines"):
            yield str(name), path.read_text()


def names_a_backend(code):
    return any(isinstance(n, ast.Constant) and n.value in CAPABILITIES for n in ast.walk(code))


def test_only_the_core_and_machines_name_an_op_code():
    assert [name for name, text in sources_above_machines() if "WIRE_" in text] == []


def test_only_the_core_and_machines_test_a_backends_name():
    modules = {name: ast.parse(text) for name, text in sources_above_machines()}
    naming = {name for name, module in modules.items() if names_a_backend(module)}
    assert naming == {
        "_host/config.py",  # the option's values
        "cli/doctor.py",  # which asks for a machine of each
        *("cli/setup.py", "images/firecracker/downloads.py", "images/recipe.py"),  # the program
    }
    for name in naming:
        tests = (n for n in ast.walk(modules[name]) if isinstance(n, ast.Compare | ast.pattern))
        assert not any(map(names_a_backend, tests)), name


def test_a_start_is_one_job_of_the_c_core(make_env, monkeypatch):
    jobs, run = [], base.run_guest_job
    task = agentenv.Task("", files={"a": "b"}, env={"C": "d"}, setup="cp a $C", read_only=["/usr"])
    env = make_env(tasks=[task], warm_spares=False)
    monkeypatch.setattr(base, "run_guest_job", lambda job: jobs.append(job) or run(job))
    env.reset()
    assert (env.step("cat d")[0], [job.launch_seconds > 0 for job in jobs]) == ("b", [True])


def test_states_follow_each_other_as_documented():
    empty, resetting, ready, stepping, grading, done = SlotState
    ways = {
        empty: [],
        resetting: [resetting],
        ready: [resetting, ready],
        stepping: [resetting, ready, stepping],
        grading: [resetting, ready, stepping, grading],
        done: [resetting, done],
    }
    allowed = {
        empty: {empty, resetting},
        resetting: {empty, ready, done},
        ready: {empty, stepping},
        stepping: {empty, ready, grading, done},
        grading: {empty, ready, done},
        done: {empty},
    }
    table = SlotTable(1)
    for old, way in ways.items():
        for new in SlotState:
            for state in (empty, *way):
                table.transition(0, state)
                table.deliver(table.ready.copy())
            if new in allowed[old]:
                table.transition(0, new)
            else:
                with pytest.raises(AssertionError, match="cannot go"):
                    table.transition(0, new)
            assert table.state(0) is (new if new in allowed[old] else old)
    table.close()
