"""What keeps the engine thin."""

import re
import sys
from pathlib import Path

import pytest

import agentenv
from agentenv._core import SlotState, SlotTable
from agentenv.machines import base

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


def test_only_the_guest_agents_clients_know_op_codes():
    knowing = (path for path in PACKAGE.rglob("*.py") if re.search("WIRE_", path.read_text()))
    clients = {"_core", "machines", "_host"}
    assert {path.relative_to(PACKAGE).parts[0] for path in knowing} == clients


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
