"""A recording of envs on Ray."""

import pytest

import agentenv
from agentenv.evaluation.trajectories import read_rows
from tests.evaluation.test_recording import replay
from tests.evaluation.test_recording_agents import TASK, names_of, unfinished
from tests.support import write_files

pytestmark = [pytest.mark.isolated, pytest.mark.filterwarnings("ignore")]


@pytest.mark.heavy
def test_calls_are_recorded_and_a_load_continues_the_record(make_remote, tmp_path, capsys):
    tasks, run = write_files(tmp_path / "tasks", {"out.toml": TASK}), tmp_path / "run"
    with agentenv.record(make_remote(2, tasks=tasks), run) as envs:
        envs.reset(seed=0)
        envs.sandbox(0).upload(write_files(tmp_path / "kit", {"out": "y"}), ".")
        with envs.sandbox(0).spawn("tee -a out") as process:
            process.stdin.write(b"e"), process.stdin.close()
            assert (process.stdout.read(), process.wait()) == (b"e", 0)
        envs.save(tmp_path / "saved")
        envs.step(["rm out", "submit"])
    with agentenv.record(make_remote(2, tasks=tasks), run) as envs:
        envs.load(tmp_path / "saved")
        envs.sandbox(0).exec("printf s >>out")
        assert envs.step(["submit", "submit again"])[1].tolist() == [1, 0]
    assert [" ".join(names_of(row)) for row in read_rows(run)] == [
        "submit",
        "upload spawn stdin stdin.close stdout wait close exec submit",
    ]
    assert (unfinished(run), replay(capsys, run)) == ([], {"replayed": 2, "differences": []})
