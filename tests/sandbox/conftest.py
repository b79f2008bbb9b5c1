import pytest

import agentenv
from tests.support import HOW_IT_RUNS


@pytest.fixture
def make_shell(closing):
    """A sandbox whose shell takes actions by the "loop", by the "prompt", or is a "zygote"'s."""

    def make(backend, path):
        box = closing(agentenv.Sandbox(backend=backend))
        if path == "prompt":  # for later shells too
            box.run("echo 'enable -n agentenv_loop' >~/.bashrc; exit")
        for _ in range(2 if path == "zygote" else 0):
            box.reset()
        assert box.run(HOW_IT_RUNS).output == f"{path}\n"
        return box

    return make
