"""What the tasks of all sets have in common: their limits, and how they are graded."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from agentenv.tasks.fields import MAX_PATHS, MAX_TEXT_BYTES
from agentenv.tasks.task import Conventions, Repository, Ruling, Task

LIMITS = {"max_episode_steps": 250, "step_timeout": 60}
VERIFY_SECONDS = 1800
MAX_LOG_MIB = 60

# The log goes through a pipe, as in Docker. A daemon that the tests leave would hold that open.
# Many scripts install the project again, and with no network pip and npm would retry for long.
_VERIFY = f"""\
untrusted bash -c 'export PIP_RETRIES=0 npm_config_fetch_retries=0
    cat >/tmp/eval.sh && bash /tmp/eval.sh </dev/null; kill -KILL -1 2>&-' \\
    </tests/eval.sh 2>&1 | head -c {MAX_LOG_MIB << 20} >"$REWARD_FILE"
"""

# Test runners that are part of the code under test
_RUNNERS = (
    *("django/test/runner.py", "django/test/testcases.py", "sympy/testing/", "bin/get_sympy.py"),
    *("sympy/utilities/runtests.py", "sympy/utilities/pytest.py"),
)
_PROGRAM = re.compile(
    r"(?:^|[;&|]\s*|^\w+=\S*\s+|\b(?:python3?|bash|sh|node)\s+)(?:\./)?(\w[\w-]*(?:[/.][\w-]+)+)(?=\s|$)",
    re.MULTILINE,
)
_STATUSES = {"PASSED": "passed", "XFAIL": "passed", "SKIPPED": "skipped", "ERROR": "error"}


def ruling(task: Task, parsed: Mapping[str, str], unmet: Sequence[str]) -> Ruling:
    """From the statuses as the sets spell them. A listed test may be met under another name."""
    statuses = dict.fromkeys((*task.fail_to_pass, *task.pass_to_pass), "passed")
    statuses |= dict.fromkeys(unmet, "missing")
    statuses |= {str(name): _STATUSES.get(each, "failed") for name, each in parsed.items()}
    return Ruling(statuses, list(unmet))


def _runner_patterns(commands: str, top: str, work: Sequence[str]) -> list[str]:
    """The repository's own programs that run the tests, but for those that the fix changes."""
    paths = dict.fromkeys([*_RUNNERS, *_PROGRAM.findall(commands)])
    runners = (f"{top}/{path}" for path in paths)
    return [each for each in runners if not any(p.startswith(each) for p in work)][:MAX_PATHS]


def repository_task(
    top: str, script: str, commands: str, solution: str, repository: Repository, **fields: Any
) -> Task:
    """`script` prints the log, and runs the tests with those `commands`."""
    solution = f"cd {top} && {solution}; submit"
    return Task(
        workdir=top,
        limits=LIMITS,
        artifacts=[top],
        protected=_runner_patterns(commands, top, repository.work),
        tests={"eval.sh": script.encode(errors="replace")},
        verify=_VERIFY,
        verify_timeout=VERIFY_SECONDS,
        solution=solution if len(solution) <= MAX_TEXT_BYTES else "",
        _conventions=Conventions(repository=repository),
        **fields,
    )
