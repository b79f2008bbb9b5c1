"""One small repository, as an image and as a row of each set."""

import difflib
import json

from tests.support import write_files

BROKEN = "def mean(numbers):\n    total = sum(numbers)\n    return total // len(numbers)\n"
MENDED = BROKEN.replace("total // len(numbers)", "total / float(len(numbers))")
OLD_TESTS = """\
import pytest
from stats.mean import mean
def test_whole(): assert mean([1, 3]) == 2
@pytest.mark.xfail
def test_empty(): mean([])
@pytest.mark.parametrize("text", ["a b"])
def test_spaces(text): pass
"""
NEW_TESTS = f"{OLD_TESTS}def test_half(): assert mean([1, 2]) == 1.5\n"
SOURCE, TESTS = "stats/mean.py", "checks/mean_checks.py"
MEND = f"printf %s '{MENDED}' >{SOURCE}"

# The fix is in a later commit, on a branch, a tag and a remote, in the stash and in a loose object.
_DOCKERFILE = """\
FROM agentenv/python
COPY repository /testbed
COPY later /later
WORKDIR /testbed
RUN git config --global user.name A && git config --global user.email a@example.com && \\
    git init -qb main && git add -A && git commit -qm First && git tag v1 && \\
    git commit -q --allow-empty -m Base && git tag base && cp -r /later/. . && \\
    git commit -qam Fix && git tag v2 && git branch next && git clone -q . /tmp/origin && \\
    git remote add origin /tmp/origin && git fetch -q && git gc -q && git reset -q --hard base && \\
    cp -r /later/. . && git stash -q && rm -r /later /tmp/origin
"""


def diff(path, before, after):
    lines = (text.splitlines(keepends=True) for text in (before, after))
    body = "".join(difflib.unified_diff(*lines, f"a/{path}", f"b/{path}"))
    return f"diff --git a/{path} b/{path}\n{body}"


def image(folder, more=""):
    files = {SOURCE: BROKEN, TESTS: OLD_TESTS, "stats/__init__.py": "", "bin/check": _RUNNER}
    files |= {".gitignore": "*.pyc\n*.log\nbuild/\n", "stats/warns.py": "x = 1 is 1\n"}
    write_files(folder / "repository", files)
    write_files(folder / "later", {SOURCE: MENDED, TESTS: NEW_TESTS})
    (folder / "Dockerfile").write_text(_DOCKERFILE + more)
    return str(folder)


_RUNNER = f'exec python -m pytest -rA -p no:cacheprovider {TESTS} "$@"\n'
_COMMON = {
    "problem_statement": "mean([1, 2]) is 1.",
    "base_commit": "base",
    "patch": diff(SOURCE, BROKEN, MENDED),
    "FAIL_TO_PASS": [f"{TESTS}::test_half"],
    "PASS_TO_PASS": [f"{TESTS}::test_whole"],
}
_TEST_PATCH = diff(TESTS, OLD_TESTS, NEW_TESTS)


def bench(image="example.invalid/image", **changes):
    """One of its ids is cut at a space, and one is expected to fail."""
    script = (
        f"#!/bin/bash\nset -uxo pipefail\ncd /testbed\ngit checkout base {TESTS}\n"
        f"git apply -v - <<'EOF_1'\n{_TEST_PATCH}\nEOF_1\n"
        ": '>>>>> Start Test Output'\nsh bin/check\n: '>>>>> End Test Output'\n"
    )
    kept = [f"{TESTS}::{name}" for name in ("test_whole", "test_empty", "test_spaces[")]
    own = {"instance_id": "a__stats-1", "repo": "a/stats", "version": "1.0", "image": image}
    own |= {"eval_script": script, "log_parser": "parse_log_pytest", "eval_type": "pass_and_fail"}
    return _COMMON | own | {"test_patch": _TEST_PATCH, "PASS_TO_PASS": json.dumps(kept)} | changes


def rebench(image="example.invalid/image"):
    settings = {"test_cmd": ["sh bin/check"], "log_parser": "parse_results", "install": None}
    own = {"instance_id": "a__stats-2", "repo": "a/testbed", "image_name": image}
    return _COMMON | own | {"test_patch": _TEST_PATCH, "install_config": settings}


def parse_results(log):
    """As some runners do, it puts a duration into each name."""
    words = (line.split() for line in log.splitlines() if line.startswith(("PASSED", "FAILED")))
    return {f"{name} (12 ms)": status for status, name, *_ in words}


SMITH_IMAGE = """\
RUN git checkout -q next -- . && git commit -qm Mirror && python -m compileall -q stats && \\
    printf '[pytest]\\npython_files = *_checks.py\\npythonpath = .\\n' >pytest.ini
"""


def smith(image="example.invalid/image"):
    repo = "mewwts__addict.75284f95"  # for its profile, which runs plain pytest
    own = {"instance_id": f"{repo}.bug__1", "repo": f"swesmith/{repo}", "image_name": image}
    return _COMMON | own | {"patch": diff(SOURCE, MENDED, BROKEN)}


R2E_IMAGE = f"""\
RUN mkdir /r2e_tests && git show next:{TESTS} >/r2e_tests/test_1.py && \\
    echo 'def test_never(): assert False' >>/r2e_tests/test_1.py && \\
    echo 'python -m pytest -rA r2e_tests' >run_tests.sh && echo '{{}}' >parsed_commit.json
"""


def r2e(image="example.invalid/image"):
    old, new = BROKEN.splitlines(), MENDED.splitlines()
    lines = [*(("context", line) for line in old[:2]), ("deleted", old[2]), ("added", new[2])]
    hunk = {
        "descriptor": {side: {"start": 1, "length": 3} for side in ("old_range", "new_range")},
        "line_group": {"all_lines": [{"type": kind, "content": line} for kind, line in lines]},
    }
    file = {"header": {"file": {"path": SOURCE}}, "hunks": [hunk]}
    file |= {"minus_file": {"path": f"a/{SOURCE}"}, "plus_file": {"path": f"b/{SOURCE}"}}
    expected = dict.fromkeys(("test_whole", "test_half", "test_spaces[a b]"), "PASSED")
    return {
        "repo_name": "stats",
        "commit_hash": "abc123",
        "docker_image": image,
        "problem_statement": "[ISSUE]\nmean([1, 2]) is 1.\n[/ISSUE]",
        "expected_output_json": json.dumps(expected | {"test_never": "FAILED"}),
        "parsed_commit_content": json.dumps({"file_diffs": [file]}),
    }
