"""Plays the built-in tasks with their solutions, through the API that every release has.

PYTHONPATH=TREE python -P bench/play_builtin.py TREE ENVS BATCHES

It prints a line when it is warm. For each line that it reads, it plays so many batches, and prints
their tasks and seeds.
"""

import sys
from pathlib import Path

import agentenv


def check_imports(tree):
    """An editable install would supply any module that the tree lacks."""
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "agentenv" and hasattr(module, "__file__"):
            assert Path(module.__file__).resolve().is_relative_to(tree / "agentenv"), module


def main(tree, size, batches):
    solutions = {task.name: task.solution for task in agentenv.builtin_tasks()}
    options = {"backend": "namespace", "autoreset_mode": "SameStep", "step_timeout": 60}

    def play(count):
        nonlocal info
        played = []
        for _ in range(count):
            played += zip(info["task"], info["seed"].tolist(), strict=True)
            _, rewards, terminated, _, info = envs.step([solutions[name] for name in info["task"]])
            assert (rewards.tolist(), terminated.all()) == ([1] * size, True), info
        return played

    with agentenv.make_vec("Terminal-v0", size, **options) as envs:
        _, info = envs.reset(seed=0)
        play(2)
        check_imports(tree)
        print("warm", flush=True)
        for _ in sys.stdin:
            print(play(batches), flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), int(sys.argv[2]), int(sys.argv[3]))
