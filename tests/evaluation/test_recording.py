"""Recordings, and what reads them: pandas, `replay` and `report`."""

import collections
import contextlib
import html.parser
import json
import resource
import signal
import time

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
    write_files(run, {"recording.json": '{"format": 3}'})
    assert [
        main([command, str(path)]) for command, path in (("report", run), ("replay", run / "x"))
    ] == [1, 1]
    complaints = capsys.readouterr().err
    assert ("has format 3" in complaints, "is no recording" in complaints) == (True, True)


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


GRADED = agentenv.Task(
    "", verify=r"echo checked; printf '1..2\nok 1 - a\nnot ok 2 - b\n' >$REWARD_FILE"
)


@pytest.mark.parametrize("kind", ["single", "NextStep", "SameStep", "recv", "Gymnasium's"])
def test_an_episode_says_why_it_got_its_reward(run, kind):
    if kind == "single":
        env = agentenv.make("Terminal-v0", tasks=GRADED)
    elif kind == "Gymnasium's":
        env = gymnasium.vector.SyncVectorEnv([lambda: agentenv.make("Terminal-v0", tasks=GRADED)])
    else:
        mode = "SameStep" if kind == "recv" else kind
        env = agentenv.make_vec("Terminal-v0", 1, tasks=GRADED, autoreset_mode=mode)
    with agentenv.record(env, run) as env:
        env.reset()
        for action in ("sleep 0.05; (exit 3)", "submit"):
            if kind == "recv":
                env.send([action]), env.recv()
            else:
                env.step(action if kind == "single" else [action])
    [row] = read_rows(run)
    assert (row["verifier_output"], row["group"]) == ("checked\n", "")
    assert json.loads(row["tests"]) == {"a": "passed", "b": "failed"}
    assert row["reward_reason"].startswith("1 of 2 tests passed.")
    assert [step["reward_reason"] for step in row["steps"]] == ["", "", row["reward_reason"]]
    assert [step["exit_code"] for step in row["steps"]] == [-1, 3, 0]
    assert row["steps"][1]["seconds"] >= 0.05


def test_a_step_has_its_own_time_and_not_the_slowest_envs(run, closing):
    def reward(outcome):
        order.append(outcome.answer)
        time.sleep(0.05 * len(order))
        return 1

    order, task = [], agentenv.Task("", reward=reward)
    envs = agentenv.make_vec("Terminal-v0", 2, tasks=[task], backend="namespace")
    envs = closing(agentenv.record(envs, run))
    envs.reset()
    envs.step(["submit a", "submit b"])
    seconds = {row["steps"][1]["action"][-1]: row["steps"][1]["seconds"] for row in read_rows(run)}
    assert seconds[order[0]] != seconds[order[1]] >= 0.15


def groups_of(run):
    """The first actions of each group's members."""
    groups = collections.defaultdict(list)
    for row in read_rows(run):
        groups[row["group"]].append(row["steps"][1]["action"].removeprefix("submit "))
    return groups.pop("", []), sorted("".join(sorted(each)) for each in groups.values())


def test_two_runs_in_one_folder_share_no_group(tasks, run):
    for first, second in ("ab", "cd"), ("ef", "gh"):
        envs = agentenv.make_vec(
            "Terminal-v0", 2, tasks=tasks, group_size=2, autoreset_mode="SameStep"
        )
        with agentenv.record(envs, run) as envs:
            envs.reset(seed=0)
            for answers in (first, second):
                envs.step([f"submit {answer}" for answer in answers])
    assert groups_of(run) == ([], ["ab", "cd", "ef", "gh"])


def test_a_fork_and_a_grouped_reset_make_groups(tasks, run):
    with agentenv.record(agentenv.make_vec("Terminal-v0", 4, tasks=tasks), run) as envs:
        envs.reset(options={"group_size": 2})
        envs.step([f"submit {answer}" for answer in "abcd"])
        envs.async_reset([3, 0, 1, 2], options={"group_size": 2}), envs.recv(4)
        envs.step([f"submit {answer}" for answer in "efgh"])
        envs.step([None] * 4)
        envs.fork(0, [1, 2])
        envs.step([f"submit {answer}" for answer in "ijkl"])
    assert groups_of(run) == (["l"], ["ab", "cd", "eh", "fg", "ijk"])


def test_the_columns_keep_their_types_whatever_the_info_holds(run):
    class Odd(Pictures):
        def reset(self, seed=None, options=None):
            return super().reset()[0], options

        def step(self, action):
            return *super().step(action)[:4], info

    keys = ("group", "seed", "exit_code", "tests", "reward_parts", "reward_reason", "success")
    keys += ("verifier_output", "error", "failure_reason")
    odd = [None, 0, 1 << 70, float("nan"), "\ud800", b"\xff", np.eye(2), [], {(1,): object()}]
    with agentenv.record(Odd(), run) as env:
        for value in odd:
            info = dict.fromkeys(keys, value)
            env.reset(options=info), env.step(9)
    rows = [row | row.pop("steps")[1] for row in read_rows(run)]
    types = {key: {type(row[key]) for row in rows} for key in rows[0]}
    assert (len(rows), [key for key in types if len(types[key]) > 1]) == (len(odd), ["seed"])
    assert (rows[5]["verifier_output"], rows[-1]["reward_parts"]) == ("\ufffd", '{"(1,)": null}')
    assert main(["report", str(run)]) == 0
