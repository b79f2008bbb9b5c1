"""HumanEval as agentenv tasks. Run this to score its reference solutions, and no solution.

    pip install --no-deps human-eval
    python examples/humaneval.py

The policy's code runs in its own container, and only literal values come back. So it can neither
read the tests nor end them early with a pass.
"""

import gzip
import importlib.metadata
import json
import shlex
from collections.abc import Sequence

import agentenv

SERVER = """
import ast, sys
answers, sys.stdout = sys.stdout, sys.stderr
import solution
for line in sys.stdin:
    print(ascii(getattr(solution, sys.argv[1])(*ast.literal_eval(line))), file=answers, flush=True)
"""

# The prompt comes first, because some tests use its helper functions.
CLIENT = """
{prompt}
{test}
import ast, subprocess
_server = subprocess.Popen(
    ["untrusted", "python", "-c", {server!r}, {entry_point!r}],
    stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True,
)
def {entry_point}(*arguments):
    print(ascii(arguments), file=_server.stdin, flush=True)
    return ast.literal_eval(_server.stdout.readline(1 << 22))
check({entry_point})
"""


def load_humaneval() -> list[agentenv.Task]:
    package = importlib.metadata.distribution("human-eval")
    with gzip.open(str(package.locate_file("human_eval/data/HumanEval.jsonl.gz")), "rt") as file:
        problems = [json.loads(line) for line in file]
    return [
        agentenv.Task(
            f"Complete /app/solution.py, and then run `submit`.\n\n{problem['prompt']}",
            name=problem["task_id"],
            image="python",
            files={"solution.py": problem["prompt"]},
            tests={"check.py": CLIENT.format(server=SERVER, **problem)},
            verify="python -I /tests/check.py",
            verify_timeout=100,
            solution=shlex.join(["printf", "%s", problem["canonical_solution"]])
            + " >>solution.py; submit",
        )
        for problem in problems
    ]


def score(tasks: Sequence[agentenv.Task], actions: Sequence[str], num_envs: int = 4) -> list[float]:
    """Play one action in each task. A fault raises, so that it never passes for a 0."""
    scores = []
    with agentenv.make_vec(
        "Terminal-v0", num_envs, tasks=tasks, step_timeout=60, warm_spares=False
    ) as envs:
        for start in range(0, len(tasks), num_envs):
            picks = [min(start + row, len(tasks) - 1) for row in range(num_envs)]
            envs.reset(options={"task": [tasks[pick] for pick in picks]})
            _, rewards, _, _, info = envs.step([actions[pick] for pick in picks])
            if any(info["error"]):
                raise RuntimeError(max(info["error"]))
            scores += rewards.tolist()
    return scores[: len(tasks)]


if __name__ == "__main__":
    tasks = load_humaneval()
    solved = score(tasks, [task.solution for task in tasks])
    untouched = score(tasks, ["submit"] * len(tasks))
    print(f"Of {len(tasks)}: {sum(solved):g} pass with the solution, {sum(untouched):g} untouched")
