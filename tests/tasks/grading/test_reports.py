"""Test runners' reports: what real runners wrote, each format's corners, and the limits."""

import json
import subprocess
import tracemalloc
from collections import Counter
from pathlib import Path

import pytest

from agentenv._core import MAX_REWARD
from agentenv.tasks.grading.listed_tests import statuses
from agentenv.tasks.grading.reports import read_reward_file
from agentenv.tasks.grading.reports.cases import MAX_DEPTH

RUNNERS = Path(__file__).with_name("runners")

NODE = ("pass 8", "tests 16")
NODE_NAMES = {
    "adds": "passed",
    "fails": "failed",
    "is to do": "skipped",
    "fails, to do": "skipped",
    "Cursor#skip moves on": "passed",
    "see #12": "passed",
    "Cursor > at the end > see #12": "passed",
    "Cursor at the end stays": "failed",
    "takes é <&>": "passed",
    "takes a \\ b # TODO": "passed",
    "parent > child": "passed",
    "no test": "missing",
    "printed": "missing",
}
NODE_PARENTS = {"parent": "passed", "failing parent": "failed", "empty": "skipped"}
VITEST_NAMES = {
    "adds": "passed",
    "is to do": "skipped",
    "see #12": "passed",
    "Cursor > Cursor#skip moves on": "passed",
    "calc.test.mjs > Cursor > at the end > stays": "failed",
    "takes a \\ b # TODO": "passed",
    "no test": "missing",
}
MAVEN_NAMES = {
    "com.example.CalcTest.adds": "passed",
    "com.example.CalcTest#fails": "failed",
    "CalcTest#throwsUp": "error",
    "CalcTest$Inner#stays": "passed",
    "skips": "skipped",
}
# For each report: what the runner said, the passes and the tests that this makes, and some names.
# A file that does not load or compile is one test that has not passed.
RUNS = {
    "pytest.xml": (
        ["2 failed, 3 passed, 1 skipped, 1 xfailed, 1 error"],
        (3, 8),
        {
            "t/calc.py::TestSum::test_many[a/b.py::c]": "passed",
            "t/calc.py::TestSum::test_many[\\xe9 <&>]": "passed",
            "t/calc.py::test_crashes": "error",
            "t/calc.py::test_expected_failure": "skipped",
        },
    ),
    "jest.xml": (
        ["2 failed, 1 skipped, 1 todo, 5 passed, 9 total", "Test suite failed to run"],
        (5, 10),
        {
            "adds": "passed",
            " adds. adds": "passed",
            "skips": "skipped",
            "Cursor at the end see #12": "passed",
            "Cursor > at the end > stays": "failed",
            "Cursor \u203a Cursor#skip moves on": "passed",
        },
    ),
    "vitest.xml": (["2 failed | 5 passed | 1 skipped | 1 todo (9)"], (5, 10), VITEST_NAMES),
    "vitest.tap": ([], (5, 10), VITEST_NAMES),
    "node-20.tap": (NODE, (8, 16), NODE_NAMES | NODE_PARENTS),
    "node-26.tap": (NODE, (8, 16), NODE_NAMES | NODE_PARENTS),
    "node-20.xml": (NODE, (8, 16), NODE_NAMES),
    "node-26.xml": (NODE, (8, 16), NODE_NAMES),
    "go.xml": (
        ["9 tests, 2 skipped, 3 failures, 1 error"],
        (4, 10),
        {
            "TestAdds": "passed",
            "TestTable/é_<&>_#1": "passed",
            "example.com/m/calc.TestParent/fails": "failed",
            "TestSkips": "skipped",
            "TestBuilds": "missing",
        },
    ),
    "rust.xml": (
        ["5 tests run: 3 passed (1 flaky), 2 failed, 1 skipped"],
        (3, 5),
        {
            "tests::adds": "passed",
            "calc::tests::flaky": "passed",
            "calc tests::fails": "failed",
            "calc::api aborts": "failed",
            "tests::skips": "missing",
        },
    ),
    "maven-2.xml": (["Tests run: 9, Failures: 2, Errors: 1, Skipped: 1"], (5, 9), MAVEN_NAMES),
    "maven-3.xml": (
        ["Tests run: 9, Failures: 1, Errors: 1, Skipped: 1, Flakes: 1"],
        (6, 9),
        MAVEN_NAMES | {"RerunTest#flaky": "passed", "takes(String)[2]": "passed"},
    ),
    "bats.tap": (["1..5"], (3, 5), {"see #12": "passed", "Cursor#skip moves on": "passed"}),
}


def assert_is_read(written, counts, names):
    report = read_reward_file(written)
    assert (report.passed, report.total) == counts
    found = statuses(report.cases, names)
    assert {name: found[name] for name in names} == names


@pytest.mark.parametrize("run", RUNS)
def test_a_runners_report_gives_its_own_counts(run):
    assert_is_read((RUNNERS / "reports" / run).read_bytes(), *RUNS[run][1:])


@pytest.mark.heavy
@pytest.mark.parametrize("run", [run for run in RUNS if "-26" not in run])
def test_so_does_the_installed_runner(run):
    said, counts, names = RUNS[run]
    done = subprocess.run([RUNNERS / "record", run], capture_output=True, check=True)
    assert [line for line in said if line.encode() not in done.stdout + done.stderr] == []
    assert_is_read(done.stdout, counts, names)


SUITE = "# Subtest: s\n    ok 1 - a\n    {}\n    1..2\n{} 1 - s\n1..1"


@pytest.mark.parametrize(
    ("tap", "counts", "names"),
    [
        ("1..2\nok - adds\nok - 2 and 2", (2, 2), {"adds": "passed", "2 and 2": "passed"}),
        ("1..2\nok\nok 2nd try", (2, 2), {"1": "passed", "2nd try": "passed"}),
        ("1..2\nok 1 - see #12\nok 2 - a#skip b", (2, 2), {"see #12": "passed", "see": "missing"}),
        ("1..1\r\nok 1 - a # why\r\n", (1, 1), {"a": "passed", "a # why": "passed"}),
        ("1..1\nok 1 - a \\# SKIP \\\\", (1, 1), {"a # SKIP \\": "passed"}),
        ("1..4\nok a #skip\nok b # Skipped: x\nok c# SKIP\nok 4# todo", (0, 4), {"c": "skipped"}),
        ("1..1\nnot ok 1 - a # SKIP", (0, 1), {"a": "failed"}),
        ("1..2\nok 1 - a {\nok 2 - b", (2, 2), {"a {": "passed"}),
        ("1..1\nokay\nok: x\n    ok then\n  ok 1\nok 1 - a", (1, 1), {"a": "passed"}),
        ("1..2\nnot ok 1\n  ---\n  a: |\n    ok 1 - b\n    ...\n  ...", (0, 2), {"b": "missing"}),
        ("1..3\nok 1 - a\nBail out! No db\nok 2 - b", (1, 3), {"a": "passed", "b": "missing"}),
        ("1..1\nok 1 - a\nBail out!", (1, 2), {}),
        ("1..1\nok 1 - a\nTAP version 13\nnot ok 1 - b\n1..1", (1, 2), {"b": "failed"}),
        (SUITE.format("ok 2 - b", "ok"), (2, 2), {"s > a": "passed", "s": "passed"}),
        (SUITE.format("not ok 2 - b", "not ok"), (1, 2), {"a": "passed", "s": "failed"}),
        (SUITE.format("ok 2 # SKIP", "ok"), (1, 2), {"s": "skipped"}),
        (SUITE.format("ok 2 - b", "not ok"), (2, 3), {"b": "passed", "s": "error"}),
        (SUITE.format("# It has died.", "ok"), (1, 2), {"s": "failed"}),
        ("    ok 1 - a\n    ok 2 - b\nok 1 - s\n1..1", (2, 2), {"s > a": "passed"}),
        ("1..2\nok 1 - a\n    not ok 1 - a\nnot ok 2 - s", (1, 2), {"a": "passed"}),
    ],
)
def test_tap(tap, counts, names):
    assert_is_read(tap.encode(), counts, names)


@pytest.mark.parametrize(
    "said",
    [
        b"&#x1B;[0m &#27; &#0; &#x0000b; &#xD83D;&#xDE00; &#55357; &#xFFFF; &#9999999;",
        b"\x1b \0 \xef\xbf\xbe \xff\xc3",
        b'<![CDATA[<!DOCTYPE a [<!ENTITY b "c">]> &b; <testcase name="c"/> <![CDATA[ ]]>',
        b"a[b[0]]>1",
        b"<![CDATA[%b]]>%b" % (b"<&" * 300_000, b"&#27;\xc3\xa9" * 30_000),
    ],
    ids=["references", "bytes", "cdata", "end of cdata", "long"],
)
def test_junit_is_read_whatever_a_test_has_said(said, monkeypatch):
    monkeypatch.setattr("agentenv.tasks.grading.reports.junit._CHUNK", 7)
    written = b'<a><testcase name="a"><failure>%b</failure></testcase><testcase name="b"/></a>'
    assert_is_read(written % said, (1, 2), {"a": "failed", "b": "passed", "c": "missing"})


@pytest.mark.parametrize(
    ("junit", "counts", "names"),
    [
        ('<testcase name="a\x1b\tb"/>', (1, 1), {"a\x1b\tb": "passed"}),
        ('<testcase name="&amp;quot;a"/>', (1, 1), {'"a': "passed"}),
        ('\ufeff<?xml version="1.0"?>\n<!DOCTYPE a><a><testcase name="a"/></a>' * 2, (2, 2), {}),
        (
            '<a><testcase name="a"/><testcase name="" classname="C"><error/></testcase></a>',
            (1, 2),
            {"C": "error"},
        ),
    ],
)
def test_junit(junit, counts, names):
    assert_is_read(junit.encode(), counts, names)


def test_junit_is_read_after_much_output_and_a_long_message():
    written = b'<a>%b<testcase name="a"><error message="%b"/></testcase><testcase name="b"/></a>'
    assert_is_read(written % (b"a" * (20 << 20), b"b" * (5 << 20)), (1, 2), {"b": "passed"})


def ctrf(tests):
    summary = {"tests": len(tests), "passed": sum(test["status"] == "passed" for test in tests)}
    return json.dumps({"results": {"summary": summary, "tests": tests}})


def test_ctrf_tests_are_told_apart_by_their_suites():
    tests = [
        {"name": "a", "suite": ["f.js", "s"], "status": "passed", "message": '\\"' + "[" * 999},
        {"name": "a", "suite": "t", "status": "other"},
    ]
    names = {"f.js > s > a": "passed", "s > a": "passed", "t > a": "error", "a": "error"}
    assert_is_read(ctrf(tests).encode(), (1, 2), names)


@pytest.mark.parametrize("form", ["junit", "tap", "ctrf"])
def test_the_most_tests_that_a_list_holds_are_found(form):
    names = [f"t/m.py::test_{number}" for number in range(100_000)]
    written = {
        "junit": lambda: "".join(f'<testcase classname="t.m" name="{n[8:]}"/>' for n in names),
        "tap": lambda: "1..100000\n" + "".join(f"ok - {name}\n" for name in names),
        "ctrf": lambda: ctrf([{"name": name, "status": "passed"} for name in names]),
    }[form]()
    found = statuses(read_reward_file(written.encode()).cases, [*names, "gone"])
    assert Counter(found.values()) == {"passed": 100_000, "missing": 1}


LAUGHS = b"".join(b'<!ENTITY e%d "%b">' % (n + 1, b"&e%d;" % n * 10) for n in range(9))
TEST = b'<testcase classname="c" name="a"/>'
REFUSALS = {
    "size": (lambda: b" " * MAX_REWARD, f"it is {MAX_REWARD >> 20} MiB or more"),
    "entities": (lambda: b'<!DOCTYPE a [<!ENTITY e0 "a">%b]><a>&e9;</a>' % LAUGHS, "a DTD"),
    "outer entities": (lambda: b'<!DOCTYPE a SYSTEM "a.dtd"><a>&e;</a>', "undefined entity"),
    "cut": (lambda: b"<a>" + TEST, "malformed XML: mismatched tag, at its end"),
    "cut CDATA": (lambda: b"<a>" + b"<![CDATA[" * 99_999, "CDATA section does not end"),
    "deep XML": (lambda: b"<a>" * 99_999, "more than 64 levels"),
    "deep JSON": (lambda: b'{"a":' * 99_999, "more than 64 levels"),
    "deep TAP": (lambda: b"1..1\n" + b"    " * (MAX_DEPTH + 1) + b"ok 1", "more than 64 levels"),
    "tags": (lambda: b"<a/>" * 5_000_001, "more than 5,000,000 XML tags"),
    "values": (lambda: b'{"a":[' + b"[]," * 2_000_000, "more than 5,000,000 commas and brackets"),
    "lines": (lambda: b"1..1" + b"\nok" * 5_000_001, "more than 5,000,000 lines"),
    "long tag": (lambda: b'<a b="' + b"c" * (17 << 20), "bytes in one XML tag"),
    "long suite": (lambda: b"    ok 1\nok 1 %b\n1..1" % (b"s" * 99_999), "suite's full name"),
    "long names": (
        lambda: b'<testsuite name="%b">%b' % (b"s" * 60_000, TEST * 9999),
        "characters in its tests' full names",
    ),
    "no summary": (lambda: b'{"results": {"tests": []}}', "summary lacks"),
    "bail": (lambda: b"ok 1\nBail out!\n1..1", "bails out before its plan"),
    "overrun": (lambda: b"1..1\nnot ok 1\nok 2", "2 tests where its plan has 1"),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_a_report_past_a_limit_is_refused_by_name_in_little_memory(name):
    make, complaint = REFUSALS[name]
    written = make()
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=complaint):
            _ = read_reward_file(written).share
        assert tracemalloc.get_traced_memory()[1] < 6 * len(written) + (8 << 20)
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "written",
    ["1..3\nok\nok\nok", '<testcase name="a"/>' * 3, ctrf([{"name": "a", "status": ""}] * 3)],
    ids=["tap", "junit", "ctrf"],
)
def test_too_many_tests_are_refused(written, monkeypatch):
    monkeypatch.setattr("agentenv.tasks.grading.reports.cases.MAX_TESTS", 2)
    with pytest.raises(ValueError, match="more than 2 tests"):
        read_reward_file(written.encode())


def test_too_many_suites_are_refused(monkeypatch):
    monkeypatch.setattr("agentenv.tasks.grading.reports.tap.MAX_TESTS", 10)
    with pytest.raises(ValueError, match="more than 10 suites"):
        read_reward_file(b"1..2\n" + (b"    " * 6 + b"ok 1\nok\n") * 2)
