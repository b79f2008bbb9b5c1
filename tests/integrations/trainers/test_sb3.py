import numpy as np
import pytest

import agentenv
from agentenv.evaluation.trajectories import read_rows

COMMANDS = ["echo one two", "submit yes"]


@pytest.mark.parametrize("backend", ["namespace"])
def test_numeric_gives_a_menu_and_marks_words(make_env):
    env = agentenv.numeric(make_env(), COMMANDS, features=64)
    first, _ = env.reset()
    seen = env.step(0)[0]
    assert (first.shape, first.sum(), seen.sum(), env.step(np.int64(1))[1]) == ((64,), 2, 2, 1)
    assert (seen in env.observation_space, env.action_space.n) == (True, 2)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["namespace"])
def test_the_vec_env_keeps_stable_baselines_contract(make_envs):
    from agentenv.integrations.sb3 import SB3VecEnv

    with pytest.raises(agentenv.ArgumentError, match="SameStep"):
        SB3VecEnv(agentenv.numeric(make_envs(1), COMMANDS))
    env = SB3VecEnv(
        agentenv.numeric(make_envs(2, autoreset_mode="SameStep", max_episode_steps=1), COMMANDS)
    )
    env.seed(5)
    first = env.reset()
    assert [info["seed"] for info in env.reset_infos] == [5, 6]
    observations, rewards, dones, infos = env.step(np.array([0, 1]))
    assert (rewards.tolist(), dones.all(), np.array_equal(observations, first)) == (
        [0, 1],
        True,
        True,
    )
    assert [
        (i["TimeLimit.truncated"], i["is_success"], i["terminal_observation"].sum()) for i in infos
    ] == [(False, False, 2), (False, True, 0)]


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["namespace"])
def test_ppo_gets_the_grade_at_a_limit_and_its_own_estimate_after_a_fault(make_envs):
    import torch
    from stable_baselines3 import PPO

    from agentenv.integrations.sb3 import SB3VecEnv

    tasks = [
        agentenv.Task("Go.", verify=verify, step_penalty=0.25) for verify in ("true", "exit 127")
    ]
    envs = make_envs(2, autoreset_mode="SameStep", max_episode_steps=1)
    env = SB3VecEnv(agentenv.numeric(envs, ["echo one two"]))
    env.set_options({"task": tasks})
    model = PPO("MlpPolicy", env, n_steps=1, batch_size=2, gamma=1, seed=0, device="cpu")
    torch.nn.init.constant_(model.policy.value_net.bias, 5)
    buffer = model.rollout_buffer
    model.collect_rollouts(env, model._setup_learn(2)[1], buffer, 1)
    assert buffer.rewards[0, 0] == 0.75
    assert buffer.advantages[0, 1] == pytest.approx(0, abs=1e-5)


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("steps", "least"),
    [
        pytest.param(1024, 0, marks=pytest.mark.slow),
        pytest.param(20480, 0.9, marks=pytest.mark.heavy),
    ],
)
def test_the_ppo_example(tmp_path, steps, least):
    from examples import ppo_terminal

    curve = ppo_terminal.main(tmp_path, steps)
    assert (curve[-1][0], curve[-1][1] >= least) == (steps, True)
    assert {row["name"] for row in read_rows(tmp_path, "scalars")} == {"loss", "held_out_success"}
    assert {episode["reward"] for episode in read_rows(tmp_path)} == {0, 1}
