"""The benchmarks' report, from made-up results."""

import json
import shutil

import pytest

from bench import report, tables, targets
from bench.results import MIB, Results
from bench.targets import Row

HOST = {"cpu": {"count": 2}, "machine": "x86_64", "release": "6.1.0-9", "python_version": "3.11"}


@pytest.fixture
def results_of(tmp_path):
    def results_of(rounds, not_measured=(), **extra_info):
        benchmarks = [
            {
                "name": f"test_{name}[round{number}]",
                "stats": {"data": data},
                "extra_info": extra_info,
            }
            for name, each in rounds.items()
            for number, data in enumerate(each, 1)
        ]
        run = {"benchmarks": benchmarks, "not_measured": dict(not_measured)}
        run["machine_info"] = HOST | {"emulated": False}
        (tmp_path / "namespace.json").write_text(json.dumps(run))
        return Results(tmp_path)

    return results_of


def row_of(results, **fields):
    row = Row("Steps", "ours", baseline="theirs", baseline_name="theirs", **fields)
    return tables.comparisons(results, [row]).splitlines()[2]


def test_the_ratio_is_the_median_of_the_rounds_ratios(results_of):
    results = results_of({"ours": [[1, 1, 50], [2], [4]], "theirs": [[3], [20], [8]]})
    assert row_of(results) == "| Steps | 2 s | 8 s, theirs | 3x | 3, 10, 2 |  |"


@pytest.mark.parametrize(
    ("target", "verdict"),
    [
        ({"at_least": 0.5}, "0.5x, met"),
        ({"at_least": 0.6}, "0.6x, **missed**"),
        ({"at_most": 2}, "at most 2x, met"),
        ({"at_most": 1.9}, "at most 1.9x, **missed**"),
        ({"at_most_mib": 2, "field": "big", "baseline_field": "small"}, "2 MiB more, met"),
        ({"at_most_mib": 1, "field": "big", "baseline_field": "small"}, "1 MiB more, **missed**"),
    ],
)
def test_a_missed_target_is_shown_as_missed(results_of, target, verdict):
    results = results_of({"ours": [[2]] * 3, "theirs": [[1]] * 3}, big=3 * MIB, small=MIB)
    assert row_of(results, **target).endswith(f"{verdict} |")


def test_the_times_of_a_benchmark_that_failed_are_not_shown(results_of):
    results = results_of({"ours": [[1]], "theirs": [[9]]}, {"ours": "It failed."})
    assert row_of(results, at_least=2) == (
        "| Steps | not measured | 9 s, theirs |  |  | 2x, not measured |"
    )


def test_benchmarks_that_share_a_baseline_take_turns_together():
    pairs = [("a", "b"), ("c", "d"), ("e", "f"), ("b", "d"), ("g", "g"), ("h", "")]
    rows = [Row("", ours, baseline=baseline) for ours, baseline in pairs]
    assert sorted(targets.compared_together({"": rows})) == [["a", "b", "c", "d"], ["e", "f"]]


def test_only_the_blocks_are_rewritten_and_the_same_each_time(results_of, tmp_path):
    def written(results):
        report.write_docs(results, targets.read(), tmp_path)
        return [(tmp_path / name).read_text() for name in report.PAGES]

    (tmp_path / "docs").mkdir()
    for name in report.PAGES:
        shutil.copy(report.ROOT / name, tmp_path / name)
    results = results_of({"reset_of_bubblewrap": [[0.0123]]}, counts={"Page faults": 4567})
    pages = written(results)
    assert all("12.3 ms, bubblewrap" in page for page in pages)
    assert "| Page faults | 4,567 |" in pages[1]
    assert written(results) == pages

    blank = dict.fromkeys([*report.sections(results, targets.read()), "summary"], "")
    for name, page in zip(report.PAGES, pages, strict=True):
        assert report.fill(page, blank) == report.fill((report.ROOT / name).read_text(), blank)
