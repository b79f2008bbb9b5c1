"""InterCode-ALFA as agentenv tasks. Run this to score its reference commands.

    pip install --no-deps icalfa
    python examples/intercode.py --allow HOST...

Its four Ubuntu images are built from the package's own Dockerfiles, which run apt: name apt's hosts
with --allow. The fifth image is Alpine's, and is left out.

An episode is one command. It earns 1 if it prints the same words and changes the same files as the
reference command does on a machine of its own. That is stricter than InterCode's similarity score.
"""

import argparse
import functools
import importlib.metadata
import json
from pathlib import Path

import agentenv

STEP_TIMEOUT = 10

# The images' root is a git repository, which ignores the system's folders.
DESCRIBE_CHANGES = """
cd / && git ls-files -z --deleted --modified --others --exclude-standard | sort -zu |
    xargs -0r sh -c 'stat -c "%N %a %U" -- "$@"; sha256sum -- "$@"' - 2>&1 | sha256sum
"""


@functools.cache
def reference_result(image: Path, command: str) -> tuple[list[str], str]:
    with agentenv.Sandbox(image) as box:
        output = box.run(command, STEP_TIMEOUT, max_output_bytes=16224).output
        return output.split(), box.run(DESCRIBE_CHANGES, trusted=True).output


def compare(image: Path, command: str, outcome: agentenv.Outcome) -> dict[str, float]:
    words, changes = reference_result(image, command)
    return {"output": outcome.observation.split() == words, "files": outcome.output == changes}


def load_intercode(apt_hosts: list[str]) -> list[agentenv.Task]:
    assets = Path(str(importlib.metadata.distribution("icalfa").locate_file("icalfa/assets")))
    tasks = []
    for system in range(1, 5):
        image = assets / f"docker/nl2bash{system}.Dockerfile"
        rows = json.loads((assets / f"datasets/nl2bash_fs_{system}.json").read_text())
        tasks += [
            agentenv.Task(
                row["query"],
                name=f"fs{system}/{number}",
                image=image,
                allowed_domains={"build": apt_hosts},
                limits={"max_episode_steps": 1, "step_timeout": STEP_TIMEOUT},
                verify=DESCRIBE_CHANGES,
                reward=functools.partial(compare, image, row["gold"]),
                solution=row["gold"],
            )
            for number, row in enumerate(rows)
        ]
    return tasks


def main(apt_hosts: list[str]) -> dict[str, str]:
    """Returns why each task that did not score 1 did not."""
    tasks, failures, broken = load_intercode(apt_hosts), {}, 0
    with agentenv.make("Terminal-v0", tasks=tasks) as env:
        for task in tasks:
            env.reset(options={"task": task})
            *_, info = env.step(task.solution)
            broken += info["success"] and info["exit_code"] != 0
            if not info["success"]:
                differing = [part for part, score in info["reward_parts"].items() if not score]
                cause = (
                    "timed out" if info["timed_out"] else f"differs in {' and '.join(differing)}"
                )
                failures[task.name] = info["error"] or cause
                print(f"{task.name}: {failures[task.name]}: {task.solution}")
    print(f"{len(tasks) - len(failures)} of {len(tasks)} score 1 with the reference command")
    print(f"In {broken} of those, that command itself exits with an error")
    return failures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--allow", nargs="+", default=[], metavar="HOST")
    main(parser.parse_args().allow)
