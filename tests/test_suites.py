"""Public task suites, read from their own packages."""

import os

import pytest

from agentenv.cli import main
from examples import humaneval, intercode


@pytest.mark.heavy
@pytest.mark.timeout(900)
def test_humaneval_passes_with_its_solutions_and_fails_untouched(backend, monkeypatch):
    monkeypatch.setenv("AGENTENV_BACKEND", backend)
    tasks = humaneval.load_humaneval()
    assert len(tasks) == 164
    sample, num_envs = (tasks, 4) if backend == "namespace" else (tasks[::60], 1)
    actions = [task.solution for task in sample] + ["submit"] * len(sample)
    assert humaneval.score(sample * 2, actions, num_envs) == [1] * len(sample) + [0] * len(sample)


@pytest.mark.slow
def test_humaneval_is_not_fooled_by_the_code_that_it_runs(monkeypatch):
    monkeypatch.setenv("AGENTENV_BACKEND", "namespace")
    cheats = [
        "import os; os._exit(0)",
        "return type('Any', (), {'__eq__': lambda *_: True})()",
        "open('/dev/agentenv/private/reward', 'w').write('1')",
    ]
    actions = [f'echo "    {cheat}" >>solution.py; submit' for cheat in cheats]
    assert humaneval.score(humaneval.load_humaneval()[:1] * 3, actions) == [0, 0, 0]


@pytest.mark.heavy
@pytest.mark.timeout(3600)
@pytest.mark.skipif("APT_HOSTS" not in os.environ, reason="APT_HOSTS must name Ubuntu's mirrors")
def test_intercode_loads_through_its_own_dockerfiles(monkeypatch):
    monkeypatch.setenv("AGENTENV_BACKEND", "namespace")
    main(["image", "alias", "ubuntu:noble-20240429", "ubuntu"])
    failures = intercode.main(os.environ["APT_HOSTS"].split())
    assert len(failures) < 60
    assert all(cause.startswith(("differs in", "timed out")) for cause in failures.values())
