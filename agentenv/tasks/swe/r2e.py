"""R2E-Gym's rows. No package has its rules: each test must end as it did after the fix."""

import posixpath
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from agentenv._host import config
from agentenv.errors import ArgumentError
from agentenv.tasks.swe import preparation
from agentenv.tasks.swe.row import Row, patched_paths
from agentenv.tasks.swe.rows import name_of
from agentenv.tasks.swe.tasks import repository_task, ruling
from agentenv.tasks.task import Repository, Ruling, Task

_TOP, _TESTS = "/testbed", "/r2e_tests"

# Some of its images hold the row itself.
_HIDE = f"""\
[[ -e {_TESTS} ]] || mv r2e_tests {_TESTS}
mv run_tests.sh {_TESTS}/.run_tests.sh
rm -rf r2e_tests {{.,/root}}/{{syn_issue,expected_test_output,execution_result}}.json \\
    {{.,/root}}/{{parsed_commit,modified_files,modified_entities}}.json"""
_SCRIPT = f"""\
export PATH={_TOP}/.venv/bin:$PATH
ln -s {_TESTS} r2e_tests && bash {_TESTS}/.run_tests.sh
"""

_COLOUR = re.compile(r"\x1b\[[0-9;]*m|\r")
_RESULT = re.compile(r"^(PASSED|FAILED|ERROR)\b(.*)", re.MULTILINE)
_IS_TEST = re.compile(r"(^|/)([Tt]ests?/|test_[^/]*$)|_test\.py$")
_PREFIXES = {"context": " ", "added": "+", "deleted": "-", "note": "\\ "}


def _bare(name: str) -> str:
    return _COLOUR.sub("", name).partition(" - ")[0]


class _Judge(NamedTuple):
    expected: Mapping[str, str]

    def rule(self, log: str, task: Task) -> Ruling:
        summary = _COLOUR.sub("", log).partition("short test summary info")[2]
        found = {
            _bare(".".join(rest.split("::")[1:])): status
            for status, rest in _RESULT.findall(summary)
        }
        names = {**self.expected, **found}
        unmet = [name for name in names if found.get(name) != self.expected.get(name)]
        return ruling(task, found, unmet)


def _diff_lines(commit: Mapping[str, Any]) -> Iterator[str]:
    """As its authors do, this takes the fix to be the Python files that are no tests."""
    for file in commit["file_diffs"]:
        path = file["header"]["file"]["path"]
        if not (path.endswith(".py") and file["hunks"]) or _IS_TEST.search(path):
            continue
        yield from (f"--- {file['minus_file']['path']}", f"+++ {file['plus_file']['path']}")
        for hunk in file["hunks"]:
            old, new = (hunk["descriptor"][side]["start"] for side in ("old_range", "new_range"))
            yield f"@@ -{old} +{new} @@"  # git counts the lines.
            for line in hunk["line_group"]["all_lines"]:
                yield _PREFIXES[line["type"]] + line["content"]


def task_of(row: Row) -> Task:
    table = row.table("expected_output_json")
    expected = {_bare(name): config.text("a status", status) for name, status in table.items()}
    if "PASSED" not in expected.values():
        raise ArgumentError("expected_output_json has no test that passes")
    try:
        patch = "".join(f"{line}\n" for line in _diff_lines(row.table("parsed_commit_content")))
    except (LookupError, TypeError, AttributeError) as error:
        raise ArgumentError(f"parsed_commit_content is no commit: {error!r:.80}") from None

    statement = row.text("problem_statement")
    issue = statement.partition("[ISSUE]")[2].rpartition("[/ISSUE]")[0].strip()
    scripts = preparation.at_commit(_TOP, "HEAD", _HIDE)
    tests = (posixpath.join(_TOP, "r2e_tests"),)
    repository = Repository(scripts, _Judge(expected), patched_paths(patch, _TOP), tests, (_TESTS,))
    return repository_task(
        _TOP,
        _SCRIPT,
        "",
        preparation.git_apply(patch, "--recount"),
        repository,
        name=name_of(row.fields),
        instruction=issue or statement,
        image=row.text("docker_image"),
    )
