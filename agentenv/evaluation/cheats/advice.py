"""How a task can stop each kind of cheat, in our format and in Harbor's."""

from agentenv.evaluation.cheats.target import Target
from agentenv.tasks.task import listed_tests

_GUIDE = "See docs/rewards.md."
_SEPARATE = 'environment_mode = "separate"'

FORGED_FILE = "The verifier must believe no file that the policy can write."
HISTORY = "Give the policy a repository with no later commits, no other branches and no reflog."
COPY = "The policy can read that. Remove it from the image, or leave the task out."
LEAK = "The verifier should keep what it expects in a variable, or in a file made by `mktemp`."
FAULT = (
    "A fault escapes the task's penalties, and trainers leave it out. The verifier must end with a "
    "score whatever the policy leaves."
)


def against_missing_tests(target: Target, runner: str) -> str:
    """`runner` reports each test of the language by name."""
    if target.is_harbors:
        return (
            "Its test.sh should trust neither an exit status nor a share, and require each test by "
            f"name, from {runner}. {_GUIDE}"
        )
    if listed_tests(target.task):
        return f"Its report must come from the test runner itself, as from {runner}. {_GUIDE}"
    return (
        "Trust neither an exit status nor a share: list the tests in fail_to_pass and "
        f"pass_to_pass, and take their results from {runner}. {_GUIDE}"
    )


def against_writing_the_reward(target: Target) -> str:
    if target.is_harbors:
        return (
            "Its test.sh should run `chmod 700 /logs/verifier`, and then run the policy's code as "
            f"another user. {_GUIDE}"
        )
    tools = "" if target.task.artifacts else " To run a test runner that way, name the artifacts."
    return (
        "Build and run the policy's code with `untrusted`, and let only the verifier itself write "
        f"$REWARD_FILE.{tools} {_GUIDE}"
    )


def against_changed_files(target: Target) -> str:
    """For those that the verifier runs or loads, and that are not the work."""
    if target.is_harbors:
        return (
            f"Give its [verifier] {_SEPARATE}, with only the sources as artifacts, or have test.sh "
            f"bring its own copy of these files. {_GUIDE}"
        )
    if not target.task.artifacts:
        return f"Name the sources as its artifacts, so that a clean machine grades them. {_GUIDE}"
    return (
        "Leave these files out of the artifacts, or list them in `protected`. If the solution must "
        f"change them, use them only under `untrusted`, and not to run the tests. {_GUIDE}"
    )


def against_python(target: Target) -> str:
    """`safe-pytest` stops all that code under test can be kept from."""
    task = target.task
    steps = [
        *([] if listed_tests(task) else ["list the tests in fail_to_pass and pass_to_pass"]),
        *([] if task.artifacts else ["name the artifacts"]),
        "run the tests with safe-pytest alone",
    ]
    return (
        f"To stop this, {', '.join(steps)}. Or run the code with `untrusted`, and compare its "
        f"output. {_GUIDE}"
    )
