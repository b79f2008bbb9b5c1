import sqlite3
from contextlib import closing

import pytest

import agentenv
from agentenv.envs.guest.analysis.answer_is import matches
from tests.support import step_briefly, write_files

CSV = 'item,price\ncafé,1.5\n"tea, green",2.25\n'
SAVINGS = {
    "clean.csv": CSV.encode(),
    "notepad.csv": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "european.csv": "sep=;\r\nMenu\r\nitem;price\r\ncafé;1,5\r\n;\r\ntea, green;2,25".encode(
        "cp1252"
    ),
    "unicode text.tsv": "item \tprice\ncafé\t1.5\n\ntea, green\t2.25\n".encode("utf-16"),
    "lines.jsonl": '{"item": "café", "price": 1.5}\n{"item": "tea, green", "price": 2.25}',
}


def test_answers_have_a_tolerance():
    assert all(matches(answer, "1234.5") for answer in ("1234.5", " 1,234.6\n", "1.2345e3"))
    assert not any(
        matches(answer, "1234.5") for answer in ("", "1237", "nan", "inf", "1234.5 or 7", "1234,5")
    )
    assert (matches("s12", "S12"), matches("0", "0.0"), matches("11", "10", 0.1)) == (True,) * 3


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_interpreter_lasts_through_errors_and_endless_cells(make_family):
    env = make_family("DataAnalysis-v0", observe="text")
    assert "Table sales has" in env.reset(seed=0)[0]
    endless_query = (
        "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i FROM n) SELECT max(i) FROM n"
    )
    for cell, expected in [
        ("kept = len(stores)\nprint('é'); kept > 0", ["é\nTrue\n"]),
        ("import os; _ = os.system('echo child >&2')", ["child\n"]),
        ("def f():\n    1 / 0\nf()", ["line 2, in f\n    1 / 0", "ZeroDivisionError"]),
        ("if", ["SyntaxError"]),
        ("\0\ud800", ["Error"]),
        ("input()", ["EOFError"]),
        ("raise SystemExit", ["SystemExit"]),
        ("while True: print('flood')", ["flood", "cut ...]", "KeyboardInterrupt", "timed out"]),
        (f"sql({endless_query!r})", ["timed out"]),
        ("int(sql('SELECT count(*) FROM stores').iat[0, 0]) == kept", ["True\n"]),
        (
            "os.system('grep -r make_table[s] /opt /app /tmp /dev/shm || env | grep SEED') > 0",
            ["True\n"],
        ),
        ("os._exit(0)", ["program ended"]),
        ("len(stores) > 0, kept", ["NameError: name 'kept'"]),
    ]:
        if "timed out" in expected:
            text = step_briefly(env, cell, lambda seen, first=expected[0]: first in seen)[0]
        else:
            text = env.step(cell)[0]
        assert [part for part in expected if part not in text] == [], (cell, text[-500:])
        assert "/opt/agentenv" not in text or "sql" in cell


@pytest.mark.slow
def test_a_plot_is_an_image_for_one_step(make_family):
    env = make_family("DataAnalysis-v0", plot_size=(300, 200))
    assert not env.reset()[0]["plot"].any()
    seen = env.step("import matplotlib.pyplot as plt; plt.axes(facecolor='blue'); plt.show()")[0]
    assert seen["text"] == "[A plot was drawn.]\n"
    assert (seen["plot"][100, 150].tolist(), seen["plot"][0, 0].tolist()) == (
        [0, 0, 255],
        [255] * 3,
    )
    assert not env.step("1")[0]["plot"].any()


@pytest.mark.slow
def test_a_users_tables_are_read_however_they_were_saved(make_family, tmp_path):
    write_files(tmp_path, SAVINGS)
    with closing(sqlite3.connect(tmp_path / "shop.db")) as db:
        db.executescript(
            "CREATE TABLE stored AS SELECT 'café' item, 1.5 price UNION SELECT 'tea, green', 2.25"
        )
    task = agentenv.Task("What is the mean price?", verify="answer-is 1.875 0.01")
    env = make_family("DataAnalysis-v0", tables=tmp_path, tasks=[task], observe="text")
    env.reset()
    cell = "[t for t in (notepad, european, unicode_text, lines, stored) if not t.equals(clean)]"
    assert env.step(cell)[0] == "[]\n"
    assert env.step("submit(round(sql('SELECT * FROM european').price.mean(), 2))")[1] == 1
