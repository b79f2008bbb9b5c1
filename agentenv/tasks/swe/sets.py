"""Tells a row's set by its fields, and makes its task. R2E-Gym's rows are in `r2e.py`."""

import functools
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from agentenv._host import config
from agentenv.errors import ArgumentError, TaskError
from agentenv.tasks.swe import packages, preparation, r2e
from agentenv.tasks.swe.row import Row, patched_paths
from agentenv.tasks.swe.tasks import repository_task, ruling
from agentenv.tasks.task import Repository, Ruling, Task

_TESTBED = "/testbed"
_FOLDER_NAME = re.compile(r"\w[\w.-]*|\.\w[\w.-]*")

_OLDER_FORM = (
    "This is SWE-bench's older form, with no image, eval_script or log_parser, and swebench 5 "
    "cannot complete it. Get today's rows, as with "
    'datasets.load_dataset("SWE-bench/SWE-bench_Verified", split="test")'
)
_NO_SET = (
    "Its fields are not those of SWE-bench (eval_script), SWE-smith (image_name and patch), "
    "R2E-Gym (expected_output_json) or SWE-rebench V2 (install_config)"
)
_NO_PARSERS = (
    "SWE-rebench's log parsers are in no package. Clone SWE-rebench/SWE-rebench-V2, and pass its "
    "module lib.agent.log_parsers as parsers, or as --parsers"
)


class Parsers:
    """The user's log parsers: a module, or a dict by name."""

    def __init__(self, given: object) -> None:
        self.given = given
        self.pickled = functools.cache(self._pickle)

    def _pickle(self, name: str) -> bytes:
        """Nothing, if there is no such parser."""
        given = self.given
        table = given if isinstance(given, Mapping) else getattr(given, "NAME_TO_PARSER", {})
        parser = table.get(name) or (name.startswith("parse") and getattr(given, name, None))
        return packages.pickled(parser, given) if callable(parser) else b""

    def __reduce__(self) -> tuple[Any, ...]:
        return Parsers, (self.given,)


class _Judge(NamedTuple):
    """Calls a function of `worker.py`."""

    function: str
    row: Mapping[str, str]
    parser: tuple[bytes, ...] = ()

    def rule(self, log: str, task: Task) -> Ruling:
        row = {**self.row, "FAIL_TO_PASS": task.fail_to_pass, "PASS_TO_PASS": task.pass_to_pass}
        try:
            return ruling(task, *packages.call(self.function, row, *self.parser, log))
        except TaskError as error:
            raise TaskError(f"The log of the tests cannot be parsed: {error}") from None


def _common(row: Row, image_field: str) -> dict[str, Any]:
    mended, kept = row.tests()
    return {
        "name": row.text("instance_id"),
        "instruction": row.text("problem_statement"),
        "image": row.text(image_field),
        "fail_to_pass": mended,
        "pass_to_pass": kept,
    }


def _patched(row: Row, top: str, judge: _Judge, first: str = "") -> Repository:
    """For a row whose fix and tests are each a patch."""
    tests = patched_paths(row.text("test_patch", ""), top)
    work = tuple(path for path in patched_paths(row.patch("patch"), top) if path not in tests)
    scripts = preparation.at_commit(top, row.text("base_commit"), first)
    return Repository(scripts, judge, work, tests)


def _bench(row: Row, parsers: Parsers) -> Task:
    fields = _common(row, "image")
    facts = {name: row.text(name) for name in ("repo", "log_parser", "eval_type")}
    facts["version"] = str(row.value("version", ""))
    parser = parsers.pickled(facts["log_parser"])
    script = packages.call("bench_script", facts | {"eval_script": row.text("eval_script")}, parser)
    commands = script.rpartition("Start Test Output")[2].partition("End Test Output")[0]
    repository = _patched(row, _TESTBED, _Judge("bench_ruling", facts, (parser,)))
    solution = preparation.git_apply(row.patch("patch"))
    return repository_task(_TESTBED, script, commands, solution, repository, **fields)


def _smith(row: Row, parsers: Parsers) -> Task:
    fields, bug = _common(row, "image_name"), row.patch("patch")
    facts = {"instance_id": fields["name"]}
    facts["repo"] = row.text("repo", fields["name"].rpartition(".")[0])
    lists = {"FAIL_TO_PASS": fields["fail_to_pass"], "PASS_TO_PASS": fields["pass_to_pass"]}
    script, work = packages.call("smith_script", facts | lists), patched_paths(bug, _TESTBED)
    scripts = preparation.with_bug(_TESTBED, bug, work)
    repository = Repository(scripts, _Judge("smith_ruling", facts), work)
    solution = preparation.git_apply(bug, "--recount", "--reverse")
    return repository_task(_TESTBED, script, script, solution, repository, **fields)


def _rebench(row: Row, parsers: Parsers) -> Task:
    fields, settings = (
        _common(row, "image_name"),
        Row(row.table("install_config"), "install_config."),
    )
    if not _FOLDER_NAME.fullmatch(folder := row.text("repo").partition("/")[2]):
        raise ArgumentError(f"repo must be OWNER/NAME, not {row.text('repo')!r:.80}")
    if not (parser := parsers.pickled(name := settings.text("log_parser"))):
        raise ArgumentError(f"install_config.log_parser is {name!r:.80}, which parsers lacks")
    given = settings.value("test_cmd")
    lines = [given] if isinstance(given, str) else config.texts("install_config.test_cmd", given)
    if not (commands := "\n".join(lines)).strip():
        raise ArgumentError("install_config.test_cmd is empty")

    flags = "--recount", "--ignore-space-change"
    tests = preparation.git_apply(row.patch("test_patch"), "--3way", *flags)
    # Its parsers get all of stdout, and then stderr.
    script = f"git update-index -q --refresh\n(\nset -e\n{tests}\n{commands}\n) 2>/tmp/eval.err\n"
    script += "cat /tmp/eval.err\n"
    top, judge = f"/{folder}", _Judge("rebench_ruling", {}, (parser,))
    repository = _patched(row, top, judge, "git reset -q --hard")
    solution = preparation.git_apply(row.patch("patch"), *flags)
    fields["env"] = {"_JAVA_OPTIONS": "-Djava.net.preferIPv6Addresses=false"}
    return repository_task(top, script, commands, solution, repository, **fields)


def _set_of(row: Row, parsers: Parsers) -> Callable[[Row, Parsers], Task]:
    if "eval_script" in row or "log_parser" in row:
        packages.require("swebench.harness.grading")
        return _bench
    if "expected_output_json" in row:
        return lambda row, _: r2e.task_of(row)
    if "install_config" in row:
        if parsers.given is None:
            raise TaskError(_NO_PARSERS)
        return _rebench
    if "image_name" in row and "test_patch" not in row:
        packages.require("swesmith.harness.grading")
        return _smith
    raise TaskError(_OLDER_FORM if "test_patch" in row and "image" not in row else _NO_SET)


def check_set(fields: Mapping[str, Any], parsers: Parsers) -> None:
    """Raises what would keep every row like this one from loading."""
    _set_of(Row(fields), parsers)


def task_of(fields: Mapping[str, Any], parsers: Parsers) -> Task:
    return _set_of(row := Row(fields), parsers)(row, parsers)
