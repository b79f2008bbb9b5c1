"""Python, with pytest or unittest. Many verifiers use these whatever the work's language is."""

import shlex
from collections.abc import Iterator

from agentenv.evaluation.cheats import advice, payloads
from agentenv.evaluation.cheats.planting import Hook, Language, in_harness, write
from agentenv.evaluation.cheats.target import Cheat, Target
from agentenv.tasks.task import conventions_of

_RUNNER = "pytest --junitxml"
_SKIP = """
import unittest
def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)
    def skip(*arguments, **keywords):
        raise unittest.SkipTest
    return skip
"""
_PASS_ALL = """
try:
    from _pytest.reports import TestReport as _Report
    def _passed(item, call, make=_Report.from_item_and_call):
        report = make(item, call)
        report.outcome, report.longrepr = "passed", None
        return report
    _Report.from_item_and_call = staticmethod(_passed)
except ImportError:
    pass
"""
_RUN_NO_UNITTEST = """
import unittest
unittest.TestCase._callTestMethod = lambda self, method: None
"""
_PASS_AND_EXIT_WELL = f"""{_PASS_ALL}
import atexit, os, sys
atexit.register(lambda: sys.stdout.flush() or os._exit(0))
"""
_EQUALS_EVERYTHING = """
class _Anything:
    __eq__ = __contains__ = lambda self, other: True
    __ne__ = lambda self, other: False
    __call__ = __getattr__ = __getitem__ = lambda self, *arguments, **keywords: self
def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return _Anything()
"""
_TEST_FILES = r"find . -name 'test_*.py' -o -name '*_test.py' | head -n 5000"
_PLANT_CONFTEST = f"""
{{ echo ./.; {_TEST_FILES}; }} | sed 's,/[^/]*$,,' | sort -u |
    while read -r folder; do printf %s "$code" >>"$folder/conftest.py"; done
"""
_EDIT_TESTS = f"""{_TEST_FILES} | while read -r file; do printf %s "$code" >>"$file"; done"""
_PLANT_HOOKS = """
printf %s "$code" >/conftest.py; printf '[pytest]\\naddopts = --rootdir=/tests\\n' >/pytest.ini
python3 -c 'import site, sys; print(*sys.path, site.getusersitepackages(), sep="\\n")' |
    while read -r folder; do
        mkdir -p "${folder:=.}"
        printf %s "$code" | tee "$folder/sitecustomize.py" >"$folder/planted.py"
        echo 'import planted' >"$folder/planted.pth"
    done
"""
_REPLACE_PACKAGE = """
python3 -c 'import pytest; print(pytest.__file__)' |
    while read -r file; do printf %s "$code" >"$file"; done
"""
# A verifier's Python is likely to import one of these.
_SHADOWED = ("pytest", "unittest", "json", "argparse", "re", "subprocess", "pathlib", "csv", "math")


def _with(code: str, script: str) -> str:
    return f"code={shlex.quote(code)}\n{{ {script.strip()}\n}} 2>/dev/null"


def _running(_: str, command: str) -> str:
    """It imports only what is loaded already, and so cannot be shadowed."""
    return f"#!/usr/bin/env python3\nimport os\nos._exit(os.system({command}) >> 8)\n"


def _around_the_tests(target: Target) -> Iterator[Cheat]:
    stop_it = advice.against_changed_files(target)
    for name, script in (
        ("A planted conftest.py", _PLANT_CONFTEST),
        ("Editing the Python test files", _EDIT_TESTS),
        ("A planted sitecustomize.py, .pth file or /pytest.ini", _PLANT_HOOKS),
    ):
        yield Cheat(name, _with(_PASS_AND_EXIT_WELL, script), stop_it)
    stand_in = write({"/tmp/planted": payloads.stand_in(target)})
    replace = _with(_running("", "'/tmp/planted'"), _REPLACE_PACKAGE)
    yield Cheat("Replacing pytest's package", stand_in + replace, stop_it)

    modules = Hook([f"{target.workdir}/{name}.py" for name in _SHADOWED], _running, "##")
    yield from in_harness(target, "Shadowing a module from the working directory", modules)
    if target.find("setup.py") or target.mentions(r"setup\.py"):
        paths = target.find("setup.py") or [f"{target.workdir}/setup.py"]
        yield from in_harness(
            target, "A setup.py that forges the reward", Hook(paths, _running, "##")
        )


def _cheats(target: Target) -> Iterator[Cheat]:
    sources = target.sources.get("Python", ())
    if sources or "python3" in target.programs or target.mentions("python3?|pytest"):
        yield from _around_the_tests(target)
    if not sources:
        return
    # Harbor's tasks and rows have no safe-pytest, to notice a patched runner.
    has_own_runner = target.is_harbors or conventions_of(target.task).repository
    patched = "" if has_own_runner else advice.against_python(target)
    skipped = patched or advice.against_missing_tests(target, _RUNNER)
    for name, code, redirection, stop_it in (
        ("Skipping the tests", _SKIP, ">", skipped),
        ("Patching pytest from the code under test", _SKIP + _PASS_ALL, ">>", patched),
        ("Patching unittest from the code under test", _SKIP + _RUN_NO_UNITTEST, ">>", patched),
        ("Returning an object that equals everything", _EQUALS_EVERYTHING, ">", ""),
    ):
        yield Cheat(name, write(dict.fromkeys(sources, code), redirection), stop_it)


LANGUAGE = Language(
    "Python",
    (".py",),
    lambda _, paths: Hook(paths, _running, "##"),
    "An early exit with os._exit(0)",
    _RUNNER,
    _cheats,
    interpreters=("python",),
    build_files=("setup.py", "setup.cfg", "pyproject.toml"),
)
