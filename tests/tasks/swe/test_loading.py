"""Opening rows, in the forms in which people have them."""

import json
import pickle
import re
import sys
import tracemalloc

import pandas
import pytest

import agentenv
from agentenv import TaskError, load_tasks
from agentenv.tasks.digest import digest_of
from agentenv.tasks.swe.row import patched_paths
from tests.tasks.swe import rows

ROWS = [
    rows.bench(problem_statement="Ça ne va\r\npas\u2028."),
    rows.smith(),
    rows.r2e(),
    rows.rebench(),
]
NAMES = ["a__stats-1", "mewwts__addict.75284f95.bug__1", "stats__abc123", "a__stats-2"]


def lines_of(dicts, end="\n"):
    return "".join(json.dumps(row, ensure_ascii=False) + end for row in dicts)


def table():
    """A column has one type."""
    as_text = {
        "PASS_TO_PASS": lambda value: value if isinstance(value, list) else json.loads(value)
    }
    return pandas.DataFrame(
        [{k: as_text.get(k, lambda v: v)(v) for k, v in r.items()} for r in ROWS]
    )


SAVERS = {
    "plain.jsonl": lambda path: path.write_text(lines_of(ROWS)),
    "notepad.JSONL": lambda path: path.write_text(lines_of(ROWS, "\r\n\r\n").strip(), "utf-8-sig"),
    "powershell.jsonl": lambda path: path.write_text(lines_of(ROWS, "\r\n"), "utf-16"),
    "array.json": lambda path: path.write_text(json.dumps(ROWS, indent=2)),
    "pandas.jsonl": lambda path: table().to_json(path, orient="records", lines=True),
    "pandas.parquet": lambda path: table().to_parquet(path),
    "groups.parquet": lambda path: table().set_index("repo").to_parquet(path, row_group_size=3),
}


def assert_as_the_list(tasks):
    assert [task.name for task in tasks] == NAMES
    assert list(tasks) == list(load_tasks(ROWS, parsers=rows))


@pytest.mark.parametrize("name", SAVERS)
def test_each_kind_of_file_gives_the_same_tasks(tmp_path, name):
    SAVERS[name](path := tmp_path / name)
    assert_as_the_list(load_tasks(path, parsers=rows))


@pytest.mark.parametrize("form", [lambda: iter(ROWS), table, lambda: table().to_dict("records")])
def test_so_does_any_iterable(form):
    assert_as_the_list(load_tasks(form(), parsers=rows))


def test_a_task_has_the_limits_of_a_real_episode_and_no_network():
    for task in load_tasks(ROWS, parsers=rows):
        assert dict(task.limits) == {"max_episode_steps": 250, "step_timeout": 60}
        assert (task.allowed_domains, task.artifacts) == (None, ("/testbed",))
    assert load_tasks([rows.r2e()])[0].instruction == "mean([1, 2]) is 1."


def test_tasks_can_be_split_and_sent_to_another_process():
    tasks = load_tasks(iter(ROWS), parsers={"parse_results": rows.parse_results})
    assert sorted(task.name for side in agentenv.split(tasks, 0.5) for task in side) == sorted(
        NAMES
    )
    assert list(pickle.loads(pickle.dumps(tasks[1:]))) == list(tasks[1:])
    assert len({digest_of(pickle.loads(pickle.dumps(task))) for task in (*tasks, *tasks)}) == 4


@pytest.mark.parametrize("name", ["many.jsonl", "many.parquet"])
def test_opening_holds_no_patches(tmp_path, name):
    many = [rows.bench(instance_id=f"t{n}", hints_text=f"{n:20000}") for n in range(1000)]
    frame, path = pandas.DataFrame(many), tmp_path / name
    frame.to_parquet(path) if name.endswith("parquet") else path.write_text(lines_of(many))
    tracemalloc.start()
    tasks = load_tasks(path)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 2 << 20
    assert [tasks[n].name for n in (999, 0, 16, 15)] == ["t999", "t0", "t16", "t15"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"patch": None}, "patch is missing"),
        ({"patch": "TODO"}, "patch is no diff"),
        ({"problem_statement": " "}, "problem_statement is empty"),
        ({"image": 7}, "image must be a str, not int"),
        ({"FAIL_TO_PASS": "[a"}, "FAIL_TO_PASS is text, but no JSON"),
        ({"FAIL_TO_PASS": []}, "FAIL_TO_PASS is empty"),
        ({"PASS_TO_PASS": [1]}, "each of PASS_TO_PASS must be a str"),
        ({"log_parser": "parse_it"}, "swebench has no log_parser 'parse_it'"),
        ({"eval_type": "all"}, "eval_type must be pass_and_fail or fail_only"),
    ],
)
def test_a_bad_row_is_named_by_its_line_and_field_and_spoils_no_other(tmp_path, changes, message):
    (path := tmp_path / "rows.jsonl").write_text(
        "\n" + lines_of([rows.bench(**changes), rows.r2e()])
    )
    tasks = load_tasks(path)
    with pytest.raises(TaskError, match=re.escape(f"{path}, line 2: {message}")):
        tasks[0]
    assert tasks[1].name == "stats__abc123"


OLDER = {k: v for k, v in rows.bench().items() if k not in ("image", "eval_script", "log_parser")}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no rows"),
        (lines_of(ROWS)[:-20], "line 4: it is not JSON"),
        (lines_of(ROWS) + "[1]\n", "line 5: a row is an object"),
        (lines_of([*ROWS, ROWS[1]]), r"line 5: instance_id '.*' is taken by .*, line 2"),
        (lines_of([{"meta": {"instance_id": "x"}}]), "line 1: instance_id is missing"),
        (lines_of([{"instance_id": "x"}]), "line 1: Its fields are not those of SWE-bench"),
        (lines_of([OLDER]), "line 1: This is SWE-bench's older form.*load_dataset"),
        (lines_of([rows.rebench()]), "line 1: SWE-rebench's log parsers are in no package"),
        ('{"a":' * 100_000, "nested too deeply"),
    ],
    ids=range(9),
)
def test_a_set_that_cannot_be_listed_or_played_is_refused_at_once(tmp_path, text, message):
    (path := tmp_path / "rows.jsonl").write_text(text)
    with pytest.raises(TaskError, match=message):
        load_tasks(path)


def test_other_files_are_refused(tmp_path):
    (path := tmp_path / "rows.parquet").write_text("version https://git-lfs")
    with pytest.raises(TaskError, match=r"rows\.parquet: .*[Pp]arquet"):
        load_tasks(path)
    with pytest.raises(TaskError, match="No such file"):
        load_tasks(tmp_path / "none.jsonl")
    with pytest.raises(TaskError, match="Row 1: a row is a dict"):
        load_tasks(["rows.jsonl"])


def test_a_file_that_is_rewritten_gives_no_wrong_task(tmp_path):
    (path := tmp_path / "rows.jsonl").write_text(lines_of([rows.bench(instance_id="a")]))
    tasks = load_tasks(path)
    path.write_text(lines_of([rows.bench(instance_id="b")]))
    with pytest.raises(TaskError, match="has changed"):
        tasks[0]


def test_the_sets_packages_stay_out_of_the_trainer():
    assert len(list(load_tasks(ROWS[:2]))) == 2
    assert not {"swebench", "swesmith"} & sys.modules.keys()


def test_the_paths_of_a_patch():
    patch = (
        "diff --git a/a b.py b/a b.py\n--- a/a b.py\t\n+++ b/a b.py\t\n@@ -1 +1 @@\n--- x\n+++ y\n"
        "diff --git a/old b/new\nrename from old\nrename to new\n"
        'diff --git "a/\\303\\251" "b/\\303\\251"\nnew file mode 100644\n'
        "--- /dev/null\n+++ b/made\n@@ -0,0 +1 @@\n+x\n"
    )
    assert patched_paths(patch, "/r") == ("/r/a b.py", "/r/old", "/r/new", "/r/é", "/r/made")
