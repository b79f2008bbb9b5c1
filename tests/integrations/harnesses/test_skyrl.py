import dataclasses
import gc
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import skyrl_gym
from omegaconf import OmegaConf
from skyrl_gym.metrics import aggregate_for_environment

import agentenv
import agentenv.integrations.skyrl
from tests.support import AMPLE, descendants, eventually, kill_machine

OPTIONS = {"backend": "namespace", "step_timeout": AMPLE}
PROMPT = [{"role": "user", "content": "Be brief."}]
TASK = agentenv.Task(
    "Write yes to the file out.", setup="echo $AGENTENV_SEED >seed", verify="grep -qx yes out"
)


def make(task=TASK, options=(), **extras):
    env_config = OPTIONS | {"tasks": [task]} | dict(options)
    return skyrl_gym.make("agentenv", env_config=env_config, extras={"max_turns": 5} | extras)


def say(command):
    return f"Let me try. <command>{command}</command>"


def play(env, *replies, prompt=PROMPT):
    """The calls of SkyRL's generator, in its order."""
    with env:
        env.init(prompt)
        return [env.step(reply) for reply in replies], env.get_metrics()


def shown(step):
    (message,) = step["observations"]
    assert message["role"] == "user"
    return message["content"]


@pytest.mark.parametrize(("word", "score"), [("yes", 1), ("no", 0)])
def test_right_work_scores_1_and_wrong_work_0(word, score):
    steps, metrics = play(make(), say(f"echo {word} >out"), say("cat out"), say("submit"))
    assert [shown(step) for step in steps[:2]] == ["(no output)", f"{word}\n"]
    assert [(step["reward"], step["done"]) for step in steps] == [(0, False)] * 2 + [(score, True)]
    assert (metrics["success"], metrics["fault"], metrics["unfinished"]) == (score, False, False)


@pytest.mark.parametrize(("role", "roles"), [("user", ["user"]), ("system", ["system", "user"])])
def test_the_prompt_gains_the_instruction_and_the_format(role, roles):
    prompt = [{"role": role, "content": "Be brief."}]
    with make() as env:
        messages, _ = env.init(prompt)
    assert [message["role"] for message in messages] == roles
    text = "\n\n".join(message["content"] for message in messages)
    assert text.startswith(f"Be brief.\n\n{TASK.instruction}\n\n")
    assert "<command>" in text
    assert prompt == [{"role": role, "content": "Be brief."}]


def test_only_the_last_whole_command_runs():
    replies = "touch a", "<command>touch b", "touch c</command>", say("touch d") + say("\nls\n")
    steps, metrics = play(make(), *replies)
    assert all("no command" in shown(step) and "<command>" in shown(step) for step in steps[:3])
    assert shown(steps[3]) == "seed\n"
    assert (metrics["turns"], metrics["turns_without_command"]) == (4, 3)


@pytest.mark.parametrize(
    ("max_turns", "options", "last"),
    [
        (2, {}, "I am done."),
        (2, {"max_episode_steps": 9}, say("submit() { :; }")),
        (9, {"max_episode_steps": 2}, say("true")),
    ],
)
def test_unsubmitted_work_is_graded_on_the_last_turn(max_turns, options, last):
    steps, _ = play(make(options=options, max_turns=max_turns), say("echo yes >out"), last, last)
    assert [(step["reward"], step["done"]) for step in steps] == [(0, False), (1, True), (0, True)]
    assert steps[1]["metadata"]["failure_reason"] == "step_limit"


def test_max_turns_may_pass_the_default_limit_on_steps():
    steps, _ = play(make(max_turns=60), *[say("true")] * 60)
    assert [step["done"] for step in steps] == [False] * 59 + [True]


def test_the_last_turn_gets_all_of_a_dense_reward():
    task = dataclasses.replace(TASK, dense=True)
    steps, _ = play(make(task), say("echo yes >out"), say("submit"))
    assert [step["reward"] for step in steps] == [0, 1]


def test_rollouts_of_one_row_share_a_problem():
    def seed(row):
        content, extras = row
        steps, _ = play(make(**extras), say("cat seed"), prompt=[PROMPT[0] | {"content": content}])
        return shown(steps[0])

    rows = [("a", {"id": 1})] * 2 + [("a", {"id": 2}), ("b", {"id": 1}), ("a", {"seed": 7})]
    with ThreadPoolExecutor() as threads:
        seeds = list(threads.map(seed, rows))
    assert (seeds[0] == seeds[1], len(set(seeds)), seeds[-1]) == (True, 4, "7\n")


@pytest.mark.parametrize(
    "env_config",
    [
        OmegaConf.create(OPTIONS | {"env_id": "Terminal-v0", "cpu_limit": 1, "vm_config": {}}),
        dataclasses.make_dataclass("Options", OPTIONS)(**OPTIONS),
    ],
)
def test_a_row_names_its_task_with_any_kind_of_config(env_config):
    env = skyrl_gym.make("agentenv", env_config=env_config, extras={"task": "list-files"})
    (step,), _ = play(env, say("submit $(ls)"))
    assert (step["reward"], step["metadata"]["task"]) == (1, "list-files")


@pytest.mark.parametrize("broken", [{"setup": "false"}, {"verify": "exit 127"}])
def test_a_lasting_fault_raises(broken):
    with pytest.raises(agentenv.TaskError, match="2 replays failed too"):
        play(make(dataclasses.replace(TASK, **broken)), say("submit"))


def test_after_a_fault_the_episode_is_played_again():
    with make() as env:
        env.init(PROMPT)
        env.step(say("echo yes >out"))
        kill_machine(env._env, 0)
        assert shown(env.step(say("cat out"))) == "yes\n"
        assert env.step(say("submit"))["reward"] == 1
    _, wrong = play(make(), say("submit"))
    assert aggregate_for_environment("agentenv", [env.get_metrics(), wrong])["fault"] == 0.5


def test_a_replay_that_shows_something_else_raises():
    env = make()
    env.init(PROMPT)
    env.step(say("cat /proc/sys/kernel/random/uuid"))
    kill_machine(env._env, 0)
    with pytest.raises(agentenv.MachineError, match="did not match"):
        env.step(say("submit"))


class Generator:
    """The names and the limit of SkyRL's loop, with a token for each character."""

    def get_obs_ids_from_obs(self, new_obs, is_done):
        return [ord(each) for message in new_obs for each in message["content"]]

    def agent_loop(self, task, replies, max_input_length):
        agent_loop_state, rewards = types.SimpleNamespace(input_ids=[], done=False), []
        with make(task) as env:
            env.init(PROMPT)
            while not agent_loop_state.done and len(agent_loop_state.input_ids) <= max_input_length:
                output_ids = list(map(ord, reply := replies.pop(0)))
                step = env.step(reply)
                obs_ids = self.get_obs_ids_from_obs(step["observations"], step["done"])
                agent_loop_state.input_ids += output_ids + obs_ids
                agent_loop_state.done = step["done"]
                rewards.append(step["reward"])
        return rewards


@pytest.mark.parametrize(("word", "reward"), [("yes", 0.25), ("no", -0.75)])
def test_a_rollout_that_runs_out_of_tokens_is_graded(word, reward):
    task = dataclasses.replace(TASK, step_penalty=0.25)
    replies = [say(f"echo {word} >out"), say("seq 1000")]
    assert Generator().agent_loop(task, replies, max_input_length=1000) == [0, reward]


def test_mistakes_of_the_user_raise():
    with pytest.raises(agentenv.ArgumentTypeError, match="are text"):
        make(options={"obs_type": "array"}).init(PROMPT)
    with pytest.raises(agentenv.ArgumentError, match="seed"):
        make(seed=-1).init(PROMPT)
    with pytest.raises(agentenv.ArgumentTypeError, match="env_config"):
        skyrl_gym.make("agentenv", env_config="options.yaml")
    with pytest.raises(agentenv.UsageError, match="init"):
        make().step(say("ls"))


@pytest.mark.parametrize("end", [lambda env: env.close(), lambda env: env.step(say("submit"))])
def test_the_machine_lives_from_init_to_the_end(end):
    env = make()
    assert not descendants()
    env.init(PROMPT)
    assert descendants()
    assert env.get_metrics()["unfinished"]
    end(env)
    assert not descendants()


def test_a_rollout_that_the_trainer_drops_frees_its_machine():
    """It does not call `close` after an error or a cancellation."""
    env = make()
    env.init(PROMPT)
    assert descendants()
    del env
    gc.collect()
    eventually(lambda: not descendants())
    eventually(lambda: not agentenv._host.scheduler._closing)
