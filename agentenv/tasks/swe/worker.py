"""A program that calls the sets' own packages for `packages.py`. It imports nothing of agentenv.

Each request on stdin is a pickle of a function's name and its arguments. So is each reply, of
either a result or an error.
"""

import functools
import importlib
import importlib.metadata
import os
import pickle
import re
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any
from unittest.mock import MagicMock

MAX_CPU_SECONDS = 60

Row = dict[str, Any]
Statuses = dict[str, str]

# The packages import these to build images and reach services, which takes seconds. dotenv would
# also read the user's secrets.
_UNUSED = "datasets docker docker.errors docker.models.containers dotenv ghapi.all modal"
_UNUSED += " swebench.harness.modal_eval swebench.harness.dockerfiles"

# swesmith 0.0.9 imports these constants, which swebench 5 has dropped.
_DROPPED = {
    "DOCKER_USER": "root",
    "DOCKER_WORKDIR": "/testbed",
    "KEY_INSTANCE_ID": "instance_id",
    "KEY_PREDICTION": "model_patch",
}


def _import(name: str) -> ModuleType:
    _prepare_swebench()
    return importlib.import_module(name)


@functools.cache
def _prepare_swebench() -> None:
    if int((version := importlib.metadata.version("swebench")).partition(".")[0]) < 5:
        raise ImportError(f"swebench is {version}, and 5.0.2 or later is needed")
    sys.modules.update(dict.fromkeys(_UNUSED.split(), MagicMock()))
    constants = vars(importlib.import_module("swebench.harness.constants"))
    constants.update(_DROPPED | constants)


@functools.lru_cache(64)
def _parser(pickled: bytes) -> Any:
    return pickle.loads(pickled)


@contextmanager
def _as_file(log: str) -> Iterator[str]:
    with tempfile.NamedTemporaryFile("w", prefix="agentenv-tmp-") as file:
        file.write(log)
        file.flush()
        yield file.name


def check_package(name: str) -> None:
    _import(name)


def _bench_spec(row: Row) -> Any:
    blanks = {
        "instance_id": "",
        "image": "",
        "eval_script": "",
        "FAIL_TO_PASS": [],
        "PASS_TO_PASS": [],
    }
    return _import("swebench.harness.utils").make_test_spec(blanks | row)


def bench_script(row: Row, parser: bytes) -> str:
    """The row's, with the lines that record the tests' exit status."""
    spec, grading = _bench_spec(row), _import("swebench.harness.grading")
    if not parser and spec.log_parser not in grading.PARSER_REGISTRY:
        raise ValueError(f"swebench has no log_parser {spec.log_parser!r:.80}: pass parsers")
    if spec.eval_type not in (kinds := [kind.value for kind in grading.EvalType]):
        raise ValueError(f"eval_type must be {' or '.join(kinds)}, not {spec.eval_type!r:.80}")
    return str(spec.eval_script)


def bench_ruling(row: Row, parser: bytes, log: str) -> tuple[Statuses, list[str]]:
    """The statuses in the log, and the listed tests that fall short."""
    spec, grading = _bench_spec(row), _import("swebench.harness.grading")
    if spec.log_parser not in grading.PARSER_REGISTRY:  # SWE-rebench has others of the same names.
        spec.log_parser = "the user's"
        grading.PARSER_REGISTRY[spec.log_parser] = lambda log, _: _parser(parser)(log)
    with _as_file(log) as path:
        statuses, is_valid = grading.get_logs_eval(spec, path)
    if not is_valid:
        return {}, [*spec.FAIL_TO_PASS, *spec.PASS_TO_PASS]
    report = grading.get_eval_tests_report(
        statuses, row, eval_type=grading.EvalType(spec.eval_type)
    )
    return statuses, _unmet(row, report)


def _unmet(row: Row, report: dict[str, dict[str, list[str]]]) -> list[str]:
    """Unlike swesmith, this takes no skipped test for a mended one."""
    mended = set(report["FAIL_TO_PASS"]["success"])
    unmended = [name for name in row["FAIL_TO_PASS"] if name not in mended]
    return unmended + report["PASS_TO_PASS"]["failure"]


def _profile(row: Row) -> Any:
    try:
        return _import("swesmith.profiles").registry.get_from_inst(row)
    except KeyError:
        raise ValueError(f"swesmith has no profile for the repo {row['repo']!r:.80}") from None


def smith_script(row: Row) -> str:
    profile, constants = _profile(row), _import("swesmith.constants")
    command, _ = profile.get_test_cmd(row)
    start, end = constants.TEST_OUTPUT_START, constants.TEST_OUTPUT_END
    return f"set -uxo pipefail\n: '{start}'\n{command}\n: '{end}'\n"


def smith_ruling(row: Row, log: str) -> tuple[Statuses, list[str]]:
    grading = _import("swesmith.harness.grading")
    with _as_file(log) as path:
        output, is_valid = grading.read_test_output(path)
    statuses = _profile(row).log_parser(output) if is_valid else {}
    return statuses, _unmet(row, grading.get_eval_tests_report(statuses, row))


_SECONDS = r"\s*\d+(?:\.\d+)?\s*m?s\s*"
_TIMING = re.compile(rf"(?:\[{_SECONDS}\]|\({_SECONDS}\))$|\sin\s+\d+(?:\.\d+)?\s+m?sec\b", re.I)


def rebench_ruling(row: Row, parser: bytes, log: str) -> tuple[Statuses, list[str]]:
    """Some runners put a test's duration into its name."""

    def untimed(name: str) -> str:
        return _TIMING.sub("", name.strip()).strip()

    parsed = {untimed(name): status for name, status in _parser(parser)(log).items()}
    listed = {name: untimed(name) for name in (*row["FAIL_TO_PASS"], *row["PASS_TO_PASS"])}
    statuses = {name: parsed[bare] for name, bare in listed.items() if bare in parsed}
    known = set(listed.values())
    others = {name: status for name, status in parsed.items() if name not in known}
    return statuses | others, [name for name in listed if statuses.get(name) != "PASSED"]


def _give_up(*_: object) -> None:
    raise TimeoutError(f"it took more than {MAX_CPU_SECONDS} s of CPU time")


def serve() -> None:
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Some parsers print.
    signal.signal(signal.SIGPROF, _give_up)
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        sys.path, name, arguments = pickle.load(sys.stdin.buffer)
        try:
            signal.setitimer(signal.ITIMER_PROF, MAX_CPU_SECONDS)
            reply = pickle.dumps((globals()[name](*arguments), ""))
        except Exception as error:
            kind = "" if isinstance(error, ValueError) else f"{type(error).__name__}: "
            reply = pickle.dumps((None, f"{kind}{error}"))
        signal.setitimer(signal.ITIMER_PROF, 0)
        replies.write(reply)
        replies.flush()


if __name__ == "__main__":
    serve()
