"""A loaded episode goes on as it would have, and earns the same."""

import dataclasses
import json

import numpy as np
import pytest

import agentenv
from tests.support import AMPLE, kill_machine, run_python, write_files
from tests.tasks.steps_task import write_steps_task

# Its start is no function of the seed, so only a save can repeat it.
NUMBER = agentenv.Task(
    "Report the number.",
    name="number",
    setup="echo $SRANDOM >number; echo ' Be quick.' >$INSTRUCTION_FILE",
    verify='test "$ANSWER" = "$(<number) $AGENTENV_SEED"',
    step_penalty=0.125,
)


def listed(value):
    if isinstance(value, dict):
        return {key: listed(item) for key, item in value.items()}
    return [*map(listed, value)] if isinstance(value, tuple | np.ndarray) else value


def test_an_episode_goes_on_in_another_process(make_envs, backend, tmp_path):
    envs = make_envs(2, tasks=[NUMBER], max_episode_steps=4, warm_spares=False)
    envs.reset(seed=[7, 8], options={"episode_id": ["a", "b"]})
    envs.step(["word=kept; cd /tmp; echo $(<~-/number) >copy", "true"])
    envs.step(["printf 'caf\\303\\251 \\377'; (exit 3)", "echo other"])
    envs.save(tmp_path, state=[{"said": ["hello"]}, None])
    assert envs.step(["echo $? $word; rm copy", "true"])[0][0] == "3 kept\n"

    output = run_python(f"""
        import json, agentenv
        from tests.engine.saving.test_going_on import NUMBER, listed
        options = dict(backend={backend!r}, tasks=[NUMBER], step_timeout={AMPLE}, warm_spares=False)
        with agentenv.make_vec("Terminal-v0", 2, max_episode_steps=4, **options) as envs:
            loaded = envs.load({str(tmp_path)!r})
            ids = [envs.sandbox(i).episode_id for i in range(2)]
            shown = envs.step(["echo $? $word $PWD", "true"])[0][0]
            ends = envs.step(["submit $(<copy) 7", "true"])[1:4]
            print(json.dumps(listed((loaded, ids, shown, ends)), default=lambda each: each.item()
                             if hasattr(each, "item") else dict(each)))
    """)
    (observations, info), ids, shown, ends = json.loads(output)
    assert observations == ["café \ufffd", "other\n"]
    assert (info["task"], info["seed"], ids) == (["number"] * 2, [7, 8], ["a", "b"])
    assert (info["steps"], info["exit_code"], info["done"]) == ([2, 2], [3, 0], [False, False])
    assert (info["state"], info["lost_processes"]) == ([{"said": ["hello"]}, None], [[], []])
    assert shown == "3 kept /tmp\n"
    assert ends == [[0.5, -0.5], [True, False], [False, True]]


@pytest.mark.heavy_when_emulated
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_what_follows_a_load_is_what_followed_the_save(make_envs, tmp_path, mode):
    tasks = [dataclasses.replace(NUMBER, name=f"task-{n}", setup="") for n in range(5)]
    envs, later = (make_envs(2, tasks=tasks, autoreset_mode=mode) for _ in range(2))
    envs.reset()
    envs.step(["submit", "touch a"])
    envs.save(tmp_path)
    assert later.load(tmp_path)[1]["done"].tolist() == [mode == "NextStep", False]

    def play(envs):
        actions = ["ls", "ls"], ["submit"] * 2, ["ls"] * 2, ["submit"] * 2, ["ls"] * 2
        return [(listed(envs.step(each)), envs.sandbox(1).episode_id) for each in actions]

    first = play(envs)
    assert play(later) == first
    assert len({episode_id for _, episode_id in first}) == 3
    envs.send(["sleep 999"], [0])
    envs.load(tmp_path)
    assert play(envs) == first


@pytest.mark.heavy_when_emulated
def test_a_dense_task_is_not_paid_twice(make_env, tmp_path):
    task = agentenv.Task("", verify='echo 0.$(ls | wc -l) >"$REWARD_FILE"', dense=True)
    env = make_env(tasks=[task], warm_spares=False)
    env.reset()
    assert env.step("touch a b")[1] == 0.2
    env.save(tmp_path)
    assert env.step("touch c d e")[1] == pytest.approx(0.3)
    env.save(tmp_path / "later")
    observation, info = env.load(tmp_path)
    assert (observation, info["steps"], info["done"]) == ("", 1, False)
    assert env.step("touch c")[1] == pytest.approx(0.1)
    env.load(tmp_path / "later")
    assert env.step("touch f")[1] == pytest.approx(0.1)


@pytest.mark.heavy_when_emulated
def test_time_that_was_spent_stays_spent(make_env, tmp_path):
    task = agentenv.Task("", verify="true", time_penalty=1, limits={"episode_timeout": 5000})
    env = make_env(tasks=[task], warm_spares=False)
    env.reset()
    env.step("sleep 0.25")
    table = env.unwrapped._engine.table
    table.set_age_ms(0, 4_000_000)
    env.save(tmp_path)
    env.load(tmp_path)
    assert 4_000_000 <= table.age_ms(0) < 5_000_000
    table.set_age_ms(0, 5_000_000)
    _, reward, _, truncated, info = env.step("true")
    assert (truncated, info["failure_reason"]) == (True, "time_limit")
    assert reward <= 0.8


@pytest.mark.heavy_when_emulated
def test_an_answer_that_was_submitted_through_the_sandbox_stands(make_envs, tmp_path):
    envs = make_envs(2, warm_spares=False)
    envs.reset()
    envs.sandbox(0).exec("submit yes")
    envs.fork(0, [1])
    envs.save(tmp_path)
    envs.load(tmp_path)
    assert [envs.sandbox(i).submitted for i in range(2)] == [True, True]
    assert listed(envs.step(["submit no", "true"])[1:3]) == [[1, 1], [True, True]]


@pytest.mark.heavy_when_emulated
def test_a_task_with_steps_keeps_its_grades_and_needs_no_build(make_env, tmp_path):
    here, there = (write_steps_task(tmp_path / each / "task") for each in ("here", "there"))
    env = make_env(tasks=here, warm_spares=False)
    env.reset()
    assert "Add two." in env.step("cp word out; submit")[0]
    env.step("until test -e ready; do sleep 0.1; done; cat word >>out")
    env.save(tmp_path / "save")

    def finish(env):
        env.step("submit")
        _, reward, terminated, _, info = env.step("wc -l <out >count; submit")
        return reward, terminated, info["reward_parts"], info["reward_reason"]

    expected = finish(env)
    assert expected[:2] == (pytest.approx(2.5 / 3), True)
    (later := make_env(tasks=there, warm_spares=False)).load(tmp_path / "save")
    assert finish(later) == expected


@pytest.mark.heavy_when_emulated
def test_the_verifiers_tools_stay_the_tasks(make_env, tmp_path):
    setup = "printf '#!/bin/sh\\ntest -e done' >/usr/bin/judge; chmod +x /usr/bin/judge"
    env = make_env(tasks=[agentenv.Task("", setup=setup, verify="judge")], warm_spares=False)
    env.reset()
    env.step("echo 'exit 0' >/usr/bin/judge")
    env.save(tmp_path)
    for action, reward in [("submit", 0), ("touch done; submit", 1)]:
        env.load(tmp_path)
        assert env.step(action)[1] == reward


@pytest.mark.heavy_when_emulated
def test_processes_go_on_or_else_the_caller_learns_of_their_loss(make_envs, backend, tmp_path):
    task = agentenv.Task("", services={"clock": {"command": "exec sleep 777"}})
    envs = make_envs(2, tasks=[task], warm_spares=False)
    envs.reset()
    job = "sleep 999 & until grep -q ^sleep /proc/$!/cmdline; do :; done"
    envs.step([job, "true"])
    envs.save(tmp_path)
    assert envs.step(["kill -0 $!", "true"])[4]["exit_code"].tolist() == [0, 0]

    lost = envs.load(tmp_path)[1]["lost_processes"].tolist()
    assert lost == [("sleep",) if backend == "namespace" else (), ()]
    jobs = envs.step(["jobs -p | wc -l", "true"])[0][0]
    assert jobs == ("0\n" if backend == "namespace" else "1\n")


@pytest.mark.heavy_when_emulated
@pytest.mark.parametrize("kind", ["service", "job"])
def test_the_tasks_servers_answer_after_a_load(make_env, inetd, tmp_path, kind):
    serve, ask = "/app/inetd 4000 'cat /app/page'", "cat </dev/tcp/127.0.0.1/4000"
    start = {"setup": f"{serve} >/dev/null 2>&1 & until {ask}; do sleep 0.05; done"}
    if kind == "service":
        start = {"services": {"web": {"command": serve, "health": ask}}}
    task = agentenv.Task("", files={"inetd": inetd, "page": "old"}, **start)
    env = make_env(tasks=[task], warm_spares=False)
    env.reset()
    env.step(
        "echo new >page; ./inetd 4001 true & until : </dev/tcp/127.0.0.1/4001; do sleep 0.05; done"
    )
    for _ in range(2):
        env.save(tmp_path)
        env.load(tmp_path)
        assert env.step(ask)[0] == "new\n"


@pytest.mark.heavy_when_emulated
@pytest.mark.parametrize("warm_spares", [True, False])
@pytest.mark.parametrize("services", [{}, {"idle": {"command": "exec sleep 999"}}])
def test_a_member_that_lags_gets_its_groups_start(make_envs, tmp_path, warm_spares, services):
    task = dataclasses.replace(NUMBER, services=services)
    options = {"group_size": 2, "autoreset_mode": "SameStep", "warm_spares": warm_spares}
    envs, later = (make_envs(2, tasks=[task], **options) for _ in range(2))
    envs.reset()
    starts = []
    for _ in range(2):
        envs.step(["submit", "true"])
        shown, *_, info = envs.step(["cat number", "true"])
        starts.append((shown[0], info["group"][0]))
    envs.save(tmp_path)
    later.load(tmp_path)
    later.save(tmp_path)
    for loader in (later, envs):
        loader.load(tmp_path)
        for start in starts:
            assert loader.step(["true", "submit"])[0][1] == "Report the number. Be quick.\n"
            shown, *_, info = loader.step(["true", "cat number"])
            assert (shown[1], info["group"][1]) == start


@pytest.mark.heavy_when_emulated
def test_envs_are_saved_and_loaded_in_part(make_envs, tmp_path):
    envs = make_envs(3, warm_spares=False)
    envs.reset()
    envs.step(["x=a", "x=b", "x=c"])
    envs.send(["sleep 999"], [2])
    envs.save(tmp_path, [0], state=["first"])
    envs.save(tmp_path, [1], state=["second"])
    envs.send(["x=later"] * 2, [0, 1])
    envs.recv(2)

    _, info = envs.load(tmp_path, [1])
    assert listed((info["env_id"], info["state"])) == [[1], ["second"]]
    envs.send(["echo $x"] * 2, [0, 1])
    shown, *_, info = envs.recv(2)
    assert dict(zip(info["env_id"], shown, strict=True)) == {0: "later\n", 1: "b\n"}

    shown, info = envs.load(tmp_path)
    assert listed((shown[2], info["steps"])) == ["Say yes.", [1, 1, 0]]
    assert envs.step(["echo $x"] * 3)[0] == ("a\n", "b\n", "\n")


@pytest.mark.heavy_when_emulated
def test_members_that_were_not_saved_go_on_to_their_groups_next_episode(make_envs, tmp_path):
    envs, later = (make_envs(2, tasks=[NUMBER], group_size=2, warm_spares=False) for _ in range(2))
    envs.reset()
    envs.step(["true"] * 2)
    envs.save(tmp_path, [0])
    _, info = later.load(tmp_path)
    assert listed((info["group"], info["steps"])) == [[0, 1], [1, 0]]
    later.step(["submit", "true"]), later.step(["", "true"])
    assert len(set(later.step(["cat number"] * 2)[0])) == 1


@pytest.mark.heavy_when_emulated
def test_a_dead_machine_costs_neither_the_save_nor_its_earlier_one(make_envs, tmp_path):
    envs = make_envs(2, warm_spares=False)
    _, started = envs.reset()
    envs.step(["x=1"] * 2)
    envs.save(tmp_path, state=[1, 1])
    envs.step(["x=2"] * 2)
    kill_machine(envs, 0)
    for url in (tmp_path, tmp_path / "first"):
        with pytest.warns(RuntimeWarning, match="could not be saved.*: 0\\. "):
            envs.save(url, state=[2, 2])

    _, info = envs.load(tmp_path)
    assert listed((info["steps"], info["state"])) == [[1, 2], [1, 2]]
    assert envs.step(["echo $x"] * 2)[0] == ("1\n", "2\n")
    _, info = envs.load(tmp_path / "first")
    assert listed((info["steps"], info["state"])) == [[0, 2], [None, 2]]
    assert info["seed"].tolist() == started["seed"].tolist()


@pytest.mark.parametrize(
    "sabotage",
    [
        "rm -f /bin/bash /bin/sh /usr/bin/bash",
        "big=$(head -c 3000000 /dev/zero | tr '\\0' x)",
        "mkfifo pipe; mkdir -m 0 closed; truncate -s 100G sparse; exec >&- 2>&-; set -e",
        "trap exit ERR; readonly PATH; builtin() { exit; }; rm -r /app",
    ],
)
@pytest.mark.filterwarnings("ignore:The episodes of these envs")
def test_one_policy_cannot_spoil_the_others_save(tmp_path, sabotage):
    with agentenv.make_vec("Terminal-v0", 2, backend="namespace", step_timeout=AMPLE) as envs:
        envs.reset()
        envs.step([sabotage, "x=kept"])
        envs.save(tmp_path)
        envs.load(tmp_path)
        shown, *_, info = envs.step(["true", "echo $x"])
        assert (shown[1], info["error"].tolist()) == ("kept\n", ["", ""])


@pytest.mark.heavy_when_emulated
def test_a_task_that_reset_was_given_is_given_to_load(make_env, tmp_path):
    env = make_env(warm_spares=False)
    env.reset(seed=3, options={"task": NUMBER})
    env.save(tmp_path)
    with pytest.raises(agentenv.SnapshotError, match="'number', which this env lacks"):
        env.load(tmp_path)
    assert env.load(tmp_path, tasks=[NUMBER])[0] == "Report the number. Be quick.\n"
    assert env.step("submit $(<number) 3")[1] == 0.875


@pytest.mark.heavy_when_emulated
def test_envs_that_load_one_save_name_their_later_episodes_apart(make_env, tmp_path):
    envs = [make_env(warm_spares=False) for _ in range(2)]
    envs[0].reset()
    envs[0].save(tmp_path)
    envs[1].load(tmp_path)
    assert envs[0].sandbox.episode_id == envs[1].sandbox.episode_id
    assert envs[0].reset()[1]["seed"] == envs[1].reset()[1]["seed"]
    assert envs[0].sandbox.episode_id != envs[1].sandbox.episode_id


@pytest.mark.heavy_when_emulated
def test_the_shell_keeps_its_variation_and_its_directories(make_env, tmp_path):
    env = make_env(variation=["names"], warm_spares=False)
    env.reset()
    env.step("pushd /tmp; pushd /usr")
    before = env.step(describe := "echo $HOSTNAME $USER; dirs")[0]
    env.save(tmp_path)
    env.load(tmp_path)
    assert env.step(describe)[0] == before


@pytest.fixture
def make_on_namespace(closing):
    options = {"backend": "namespace", "step_timeout": AMPLE, "autoreset_mode": "SameStep"}
    return lambda size, **more: closing(agentenv.make_vec("Terminal-v0", size, **options | more))


def test_a_start_that_failed_fails_alone_after_a_load_too(make_on_namespace, tmp_path):
    envs = make_on_namespace(2, tasks=[agentenv.Task("", setup="((AGENTENV_SEED < 2))")])
    envs.reset(seed=0)
    envs.step(["submit", "x=kept"])
    envs.save(tmp_path, state=["ab"] * 2)
    assert envs.load(tmp_path)[1]["state"].tolist() == ["ab", "ab"]
    shown, *_, info = envs.step(["true", "echo $x"])
    assert (info["final_info"]["failure_reason"][0], shown[1]) == ("setup_fault", "kept\n")


def test_a_groups_start_never_comes_from_another_run(make_on_namespace, tmp_path):
    def save_a_run(seed, name, leads):
        envs.reset(seed=seed)
        envs.step(["submit" if leads else "true", "true"])
        envs.save(tmp_path, name=name)

    task = dataclasses.replace(NUMBER, setup="echo $AGENTENV_SEED $SRANDOM >number")
    for run in [(1, "a", True), (1, "a", True), (2, "b", False)]:
        envs = make_on_namespace(2, tasks=[task], group_size=2)
        save_a_run(*run)
    for names, actions in [("a", ["true", "submit"]), ("ab", ["submit"] * 2)]:
        for name in names:
            envs.load(tmp_path, name=name)
        envs.step(actions)
        (first, second), *_, info = envs.step(["cat number"] * 2)
        assert (first, int(first.split()[0])) == (second, info["seed"][0])
    with pytest.raises(agentenv.SnapshotError, match="num_envs 2, and this is 4"):
        make_on_namespace(4, tasks=[task], group_size=2).load(tmp_path, name="a")


def test_a_task_whose_files_are_gone_is_saved_all_the_same(make_on_namespace, tmp_path):
    (file := tmp_path / "file").write_text("there")
    envs = make_on_namespace(1, tasks=[agentenv.Task("", files={"file": file})], warm_spares=False)
    envs.reset()
    file.unlink()
    envs.save(tmp_path)
    file.write_text("back")
    envs.load(tmp_path)
    assert envs.step(["cat file"])[0] == ("there",)


def test_an_env_with_no_episode_replaces_no_save(make_on_namespace, tmp_path):
    with pytest.raises(agentenv.UsageError, match="no episode to save"):
        make_on_namespace(1, warm_spares=False).save(tmp_path)


@pytest.mark.parametrize(
    "kind", ["array", "disk", "mounts", "user", "copy_on_write", "snapshot_path", "network"]
)
@pytest.mark.heavy_when_emulated
def test_with_each_option_a_load_repeats_what_followed(make_envs, tmp_path, site, kind):
    kit = write_files(tmp_path / "kit", {"tool": "mounted"})
    (site.folder / "page").write_text("served")
    address = f"127.0.0.1:{site.server_port}"
    task = agentenv.Task("", prepare="head -c 2M /dev/urandom >/usr/prepared", verify="test -e a")
    options = {
        "array": {"obs_type": "array", "surprises": {"failure": 0.3}},
        "disk": {"disk_mib": 64},
        "mounts": {"mounts": {"/opt/kit": kit}},
        "user": {
            "tasks": [dataclasses.replace(task, user="ada", accounts=["ada"], files={"f": ""})]
        },
        "copy_on_write": {"copy_on_write": True},
        "snapshot_path": {"snapshot_path": tmp_path / "clean"},
        "network": {"allowed_domains": [address]},
    }[kind]
    envs, later = (make_envs(1, **{"tasks": [task], "warm_spares": False} | options) for _ in "ab")
    envs.reset(seed=1)
    shown = envs.step(["echo é | tee a; rm /usr/bin/yes"])[0]
    envs.save(tmp_path / "save")
    assert listed(later.load(tmp_path / "save")[0]) == listed(shown)
    fetch = (
        f"exec 3<>/dev/tcp/{address.replace(':', '/')}; printf 'GET /page\\r\\n\\r\\n' >&3; cat <&3"
    )
    for action in (
        "id -un; cat a /opt/kit/tool; cksum /usr/prepared; ls /usr/bin/yes",
        fetch,
        "submit",
    ):
        assert listed(later.step([action])) == listed(envs.step([action]))
