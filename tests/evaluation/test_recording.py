"""Recordings, and what reads them: pandas, `replay` and `report`."""

import contextlib
import html.parser
import json
import resource
import signal

import gymnasium
import numpy as np
import pandas as pd
import pytest
from PIL import Image

import agentenv
from agentenv.cli import main
from agentenv.evaluation.trajectories import read_rows
from tests.support import reap_orphans, start_python, write_files

TASK = """
instruction = "Say yes."
setup = "echo $AGENTENV_SEED >seed"
verify = 'test "$ANSWER" = yes'
"""


class Pictures(gymnasium.Env):
    observation_space = gymnasium.spaces.Dict(
        picture=gymnasium.spaces.Box(0, 255, (4, 6, 3), np.uint8)
    )
    action_space = gymnasium.spaces.Discrete(256)

    def reset(self, seed=None, options=None):
        return self.step(0)[0], {}

    def step(self, action):
        return {"picture": np.full((4, 6, 3), action, np.uint8)}, 0.5, action == 9, False, {}


@pytest.fixture
def tasks(tmp_path):
    return write_files(tmp_path / "tasks", {"yes.toml": TASK})


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


def actions_of(run):
    return sorted([step["action"] for step in episode["steps"][1:]] for episode in read_rows(run))


def replay(capsys, *words):
    status = main(["replay", *map(str, words), "--json"])
    result = json.loads(capsys.readouterr().out)
    assert status == bool(result["differences"])
    return result


def test_pandas_opens_the_episodes_and_the_trainers_scalars(tasks, run):
    with agentenv.record(agentenv.make("Terminal-v0", tasks=tasks), run) as env:
        for answer in ("yes", "né\ud800"):
            env.reset(seed=3)
            env.step("cat seed"), env.step(f"submit {answer}")
            env.log(loss=np.float32(0.5), broken=float("nan"))
        env.reset(), env.step("never finished")
    episodes, scalars = (
        pd.read_json(next(run.glob(f"{part}/*")), lines=True) for part in ("episodes", "scalars")
    )
    assert episodes[["task", "seed", "reward", "success", "length"]].values.tolist() == [
        ["yes", 3, 1, True, 2],
        ["yes", 3, 0, False, 2],
    ]
    assert [step["observation"] for step in episodes.steps[0]] == ["Say yes.", "3\n", ""]
    assert scalars.groupby("name").value.count().to_dict() == {"loss": 2, "broken": 0}


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_a_vector_envs_episodes_replay_one_by_one(tasks, run, mode, capsys):
    envs = agentenv.make_vec("Terminal-v0", 2, tasks=tasks, autoreset_mode=mode)
    with agentenv.record(envs, run) as envs:
        envs.reset(seed=0)
        envs.step(["cat seed", "submit no"])
        if mode == "NextStep":
            envs.send([None], env_ids=[1]), envs.recv()
        envs.step(["a=1", "submit yes"])
        envs.fork(0, [1])
        envs.send(["echo $a; submit", "submit yes"]), envs.recv(2)
    assert actions_of(run) == [
        ["cat seed", "a=1", "echo $a; submit"],
        ["cat seed", "a=1", "submit yes"],
        ["submit no"],
        ["submit yes"],
    ]
    assert replay(capsys, run) == {"replayed": 4, "differences": []}


def test_replay_names_the_first_step_that_differs(tasks, run, capsys):
    with agentenv.record(agentenv.make("Terminal-v0", tasks=tasks), run) as env:
        for actions in (["cat seed", "echo $SRANDOM", "echo $SRANDOM; submit"], ["submit yes"]):
            env.reset()
            for action in actions:
                env.step(action)
    (tasks / "yes.toml").write_text(TASK.replace("= yes", "= no"))
    random, regraded = replay(capsys, run)["differences"]
    assert (random["episode"], random["step"], random["what"].count("\n+")) == (0, 2, 2)
    assert regraded == {"episode": 1, "step": 1, "what": "The reward is 0, and was 1.0."}


def test_any_gymnasium_env_can_be_recorded_and_replayed(run, capsys):
    with agentenv.record(gymnasium.make("CartPole-v1"), run) as env:
        env.reset(seed=1)
        while not any(env.step(np.int64(1))[2:4]):
            continue
    assert replay(capsys, run) == {"replayed": 1, "differences": []}
    with pytest.raises(agentenv.ArgumentError, match="recorded with env_id"):
        agentenv.record(Pictures(), run)


def test_each_frame_is_kept_once_and_without_loss(run):
    with agentenv.record(gymnasium.vector.SyncVectorEnv([Pictures] * 2), run) as envs:
        envs.reset()
        envs.step(np.array([7, 7])), envs.step(np.array([9, 9]))
    assert len(list(run.glob("frames/*"))) == 3
    name = json.loads(next(read_rows(run))["steps"][1]["observation"])["picture"]["frame"]
    with Image.open(run / name) as picture:
        assert np.array_equal(picture, np.full((4, 6, 3), 7))


def test_a_kill_loses_only_unfinished_episodes(tasks, run):
    code = f"""
        import agentenv, os
        env = agentenv.record(agentenv.make("Terminal-v0", tasks={str(tasks)!r}), {str(run)!r})
        env.reset(), env.step("submit yes"), env.reset(), env.step("ls")
        os.kill(os.getpid(), 9)
    """
    with start_python(code) as process:
        assert process.wait() == -signal.SIGKILL
    reap_orphans()
    [file] = run.glob("episodes/*")
    file.write_bytes(file.read_bytes() + b'{"task": "cut in the mid')
    assert actions_of(run) == [["submit yes"]]
    agentenv.record(agentenv.make("Terminal-v0", tasks=tasks), run).close()
    assert len(pd.read_json(file, lines=True)) == 1


def test_the_report_has_the_curves_and_keeps_text_as_text(tasks, run, tmp_path):
    hostile = "</pre><script>alert(1)</script><img src=x onerror=alert(1)>"
    with agentenv.record(agentenv.make("Terminal-v0", tasks=tasks), run) as env:
        env.reset(), env.step(f"echo '{hostile}'; submit"), env.log(**{"loss $\\": 1})
    with agentenv.record(Pictures(), tmp_path / "pictures") as env:
        env.reset(), env.step(9)

    def parse(folder):
        assert main(["report", str(folder)]) == 0
        tags, texts, parser = [], [], html.parser.HTMLParser()
        parser.handle_starttag, parser.handle_data = lambda tag, _: tags.append(tag), texts.append
        parser.feed((folder / "report.html").read_text())
        return tags, "".join(texts)

    tags, text = parse(run)
    assert (tags.count("img"), "script" in tags, text.count(hostile)) == (1, False, 2)
    assert parse(tmp_path / "pictures")[0].count("img") == 3
    with Image.open(run / "report.png") as picture:
        assert picture.width > picture.height > 400


def test_what_is_no_recording_is_named(run, capsys):
    write_files(run, {"recording.json": '{"format": 2}'})
    assert [
        main([command, str(path)]) for command, path in (("report", run), ("replay", run / "x"))
    ] == [1, 1]
    complaints = capsys.readouterr().err
    assert ("has format 2" in complaints, "is no recording" in complaints) == (True, True)


def test_a_reset_that_partly_fails_joins_no_episodes(tmp_path):
    good, bad = agentenv.Task("", verify="true"), agentenv.Task("", setup="false")
    with agentenv.record(agentenv.make_vec("Terminal-v0", 2, tasks=good), tmp_path) as envs:
        envs.reset(seed=np.int64(0))
        envs.step(["echo old"] * 2)
        with pytest.raises(agentenv.TaskError):
            envs.reset(seed=50, options={"task": [good, bad]})
        for action in ("submit", None, "submit"):
            envs.send([action], [0])
            envs.recv()
    assert [[step["action"] for step in row["steps"]] for row in read_rows(tmp_path)] == [
        ["", "submit"]
    ]


@contextlib.contextmanager
def files_cannot_grow():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_a_disk_that_is_full_for_one_step_drops_only_the_episodes_that_it_ends(tasks, run, mode):
    inner = agentenv.make_vec("Terminal-v0", 3, tasks=tasks, autoreset_mode=mode)
    with agentenv.record(inner, run) as envs:
        envs.reset()
        envs.step(["cat seed; submit yes", "", "cat seed"])
        envs.async_reset([0, 1])
        envs.recv(2)
        with files_cannot_grow(), pytest.raises(agentenv.HostError, match="File too large"):
            envs.step(["submit yes", "submit yes", "echo on"])
        for _ in range(3):
            envs.step(["cat seed; submit yes"] * 3)
    episodes = list(read_rows(run))
    assert len(episodes) == (5 if mode == "NextStep" else 10)
    for episode in episodes:
        assert (episode["reward"], episode["steps"][-1]["observation"]) == (
            1,
            f"{episode['seed']}\n",
        )
    assert sorted(episode["length"] for episode in episodes)[-2:] == [1, 3]
