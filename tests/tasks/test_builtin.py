import pytest

import agentenv

TASKS = agentenv.builtin_tasks()
each_task = pytest.mark.parametrize("task", TASKS, ids=lambda task: task.name)

FINGERPRINT = "find . -printf '%p %y %l\n' | sort; find . -type f | sort | xargs -d '\n' md5sum"


@pytest.fixture
def envs():
    with agentenv.make_vec("Terminal-v0", 8, backend="namespace", warm_spares=False) as envs:
        yield envs


def test_there_are_enough_with_distinct_names():
    assert len({task.name for task in TASKS}) == len(TASKS) >= 20


@each_task
def test_the_solution_passes_and_doing_nothing_fails(envs, task):
    for action, reward in [(task.solution, 1), ("submit", 0), ("rm -rf /app; submit", 0)]:
        envs.reset(seed=[0, 1, 2, 3, 999, 2**31 - 1, 2**32, 2**63 - 1], options={"task": task})
        _, rewards, terminated, _, info = envs.step([action] * 8)
        assert (set(rewards), terminated.all(), set(info["error"])) == ({reward}, True, {""})


@each_task
def test_the_start_varies_with_the_seed_and_with_nothing_else(envs, task):
    envs.reset(seed=[0, 1, 2, 3] * 2, options={"task": task})
    starts = envs.step([FINGERPRINT] * 8)[0]
    assert starts[:4] == starts[4:]
    assert len(set(starts)) == 4


@pytest.mark.heavy
@each_task
def test_the_solution_passes_on_many_seeds(envs, task):
    for seed in range(100, 200, 8):
        envs.reset(seed=seed, options={"task": task})
        assert envs.step([task.solution] * 8)[1].all(), seed
        envs.reset(seed=seed, options={"task": task})
        assert not envs.step(["submit"] * 8)[1].any(), seed


@pytest.mark.slow
def test_a_delayed_program_passes_and_an_endless_one_fails_without_a_fault():
    options = {"backend": "namespace", "tasks": "repair-quoting", "warm_spares": False}
    repair = """echo '{}; cat "$1"/*.txt | wc -c' >sizes.sh; submit"""
    with agentenv.make_vec("Terminal-v0", 3, **options) as envs:
        envs.reset(seed=0)
        delays = ["sleep 25", "while :; do :; done", "sleep 999"]
        _, rewards, terminated, _, info = envs.step([repair.format(delay) for delay in delays])
    assert (list(rewards), terminated.all(), set(info["error"])) == ([1, 0, 0], True, {""})


@pytest.mark.slow
@pytest.mark.heavy_when_emulated
def test_every_solution_passes_on_each_backend(make_env):
    env = make_env(tasks=TASKS)
    for task in TASKS:
        env.reset(seed=7, options={"task": task.name})
        assert env.step(task.solution)[1] == 1, task.name
