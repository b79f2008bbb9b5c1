"""Gymnasium's contract."""

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env, data_equivalence
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import agentenv
from tests.support import EMULATED, step_briefly

SEEDED = [
    agentenv.Task(
        f"Report the {name} number.",
        name=name,
        setup="echo $((AGENTENV_SEED % 1000)) >number",
        verify='test "$ANSWER" = $((AGENTENV_SEED % 1000))',
    )
    for name in ("first", "second")
]


@pytest.mark.parametrize("obs_type", ["text", pytest.param("array", marks=pytest.mark.slow)])
def test_check_env_passes(make_env, obs_type):
    check_env(make_env(obs_type=obs_type).unwrapped)


@pytest.mark.parametrize(
    "mode",
    [
        AutoresetMode.NEXT_STEP,
        pytest.param(AutoresetMode.SAME_STEP, marks=pytest.mark.heavy_when_emulated),
        pytest.param(AutoresetMode.DISABLED, marks=pytest.mark.heavy_when_emulated),
    ],
)
@pytest.mark.parametrize(
    "obs_type",
    [
        pytest.param("text", marks=pytest.mark.slow_when_emulated),
        pytest.param("array", marks=[pytest.mark.slow, pytest.mark.heavy_when_emulated]),
    ],
)
def test_the_vector_env_matches_gymnasiums_reference(make_env, make_envs, mode, obs_type):
    options = {"tasks": SEEDED, "max_episode_steps": 2, "obs_type": obs_type}
    ours = make_envs(2, autoreset_mode=mode, **options)
    reference = SyncVectorEnv([lambda: make_env(**options)] * 2, autoreset_mode=mode)
    assert ours.metadata["autoreset_mode"] is ours.autoreset_mode is mode
    assert ours.observation_space == reference.observation_space
    assert ours.action_space == reference.action_space

    def same(call):
        actual, expected = call(ours), call(reference)
        assert data_equivalence(actual, expected, exact=True), (actual, expected)
        return actual

    same(lambda envs: envs.reset(seed=5))
    script = [("submit $(<number)", "cat number"), ("cat number", "false"), ("submit no", "ls")]
    for actions in script + [("cat number", "exit")] * (1 if EMULATED else 5):
        _, _, terminated, truncated, _ = same(lambda envs, actions=actions: envs.step(actions))
        if mode is AutoresetMode.DISABLED and (mask := terminated | truncated).any():
            same(lambda envs, mask=mask: envs.reset(options={"reset_mask": mask}))


@pytest.mark.slow_when_emulated
def test_a_seed_decides_the_task_and_the_start(make_envs):
    envs = make_envs(2, tasks=SEEDED)
    observations, info = envs.reset(seed=np.int64(41))
    assert info["seed"].tolist() == [41, 42]
    assert observations == tuple(f"Report the {name} number." for name in info["task"])
    assert envs.step(["cat number; submit"] * 2)[0] == ("41\n", "42\n")

    *_, drawn = envs.step([None, None])
    starts = envs.step(["cat number"] * 2)[0]
    _, replayed = envs.reset(seed=drawn["seed"][::-1])
    assert replayed["task"].tolist() == drawn["task"].tolist()[::-1]
    assert envs.step(["cat number"] * 2)[0] == starts[::-1]


def test_a_masked_reset_leaves_the_other_rows_and_the_options_alone(make_envs):
    envs = make_envs(2)
    envs.reset()
    envs.step(["kept=0; echo zero", "kept=1; echo one"])
    options = {"reset_mask": np.array([True, False]), "task": agentenv.Task("Other.")}
    observations, info = envs.reset(options=options)
    assert observations == ("Other.", "one\n")
    assert info["_task"].tolist() == [True, False]
    assert "reset_mask" in options
    assert envs.step(["echo $kept"] * 2)[0] == ("\n", "1\n")


def test_observations_tell_of_time_outs_and_lost_shells(make_env):
    env = make_env(max_observation_bytes=600)
    env.reset()
    observation, *_, info = step_briefly(env, "printf so-far; sleep 999", lambda o: "so-far" in o)
    assert observation == "so-far\n[The command timed out and was stopped.]\n"
    assert (info["timed_out"], info["exit_code"]) == (True, 124)
    assert "shell ended" in env.step("exit")[0]
    endless = "trap '' INT; cat <<<$(printf %999s); while :; do :; done"
    observation, *_, info = step_briefly(env, endless, lambda o: "bytes cut" in o)
    assert observation.endswith("without its directory and variables.]\n")
    assert len(observation) <= 600
    assert info["cut_bytes"] > 0


def test_model_output_never_raises(make_envs):
    envs = make_envs(1)
    envs.reset()
    assert envs.step([""])[0] == ("",)
    assert envs.step([f": {'x' * 10**6}; echo long"])[0] == ("long\n",)
    assert "longer than 2 MiB" in envs.step(["😀" * 10**6])[0][0]
    assert "NUL" in envs.step(np.array(["a\0b"]))[0][0]
    assert envs.step(["printf '\\xff'; : \udc80"])[0] == ("\ufffd",)


def test_gymnasiums_own_constructors_and_a_config_dict_work(closing):
    config = {"backend": "namespace", "timeout": 5, "mem_limit": "128MiB", "cpu_limit": 1}
    env = closing(gymnasium.make("agentenv:Terminal-v0", max_episode_steps=1, config=config))
    assert env.reset(seed=0)[0] in [task.instruction for task in agentenv.builtin_tasks()]
    assert env.step("ulimit -u")[:4] == ("128\n", 0, False, True)

    envs = closing(
        gymnasium.make_vec("agentenv:Terminal-v0", 2, max_episode_steps=2, config=config)
    )
    recorded = gymnasium.wrappers.vector.RecordEpisodeStatistics(envs)
    recorded.reset(seed=0)
    recorded.step(recorded.action_space.sample())
    assert recorded.step(recorded.action_space.sample())[4]["episode"]["l"].tolist() == [2, 2]


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"step_timout": 1}, "did you mean 'step_timeout'"),
        ({"timeout": 1, "config": {"step_timeout": 2}}, "given twice"),
        ({"tasks": []}, "empty"),
        ({"tasks": [5]}, "Expected a Task"),
        ({"image": "No Such"}, "neither a reference nor a path"),
        ({"max_episode_steps": 0}, "max_episode_steps"),
        ({"autoreset_mode": "next_step"}, "did you mean 'NextStep'"),
        ({"num_envs": 0}, "num_envs"),
        ({"rootfs": __file__}, "need the firecracker backend"),
    ],
)
def test_a_bad_option_is_named(options, complaint):
    with pytest.raises((ValueError, TypeError), match=complaint) as caught:
        agentenv.make_vec("Terminal-v0", backend="namespace", **options)
    assert isinstance(caught.value, agentenv.AgentEnvError)
