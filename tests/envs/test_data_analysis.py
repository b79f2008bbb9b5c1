import io
import re
import sqlite3
from contextlib import closing

import pandas as pd
import pytest

import agentenv
from agentenv.envs.guest.analysis.answer_is import matches
from agentenv.envs.guest.analysis.tables import decode, read_tables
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


@pytest.fixture
def read(tmp_path):
    def read(text, options=None, name="table.csv", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        [(_, table)] = read_tables(tmp_path / name, options)
        return table

    return read


@pytest.mark.parametrize("text", ["a", "é", "½", "5€", "°C", "Müller;Žižek", "“ß”\r", "a\x1a"])
def test_even_a_short_table_is_decoded_as_it_was_saved(text):
    encodings = ("utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252")
    savings = [*map(text.encode, encodings), f"\ufeff{text}".encode("utf-16-be")]
    assert [decode(data) for data in savings] == [text] * 6


@pytest.mark.parametrize("mark", [b"", "\ufeff".encode()])
def test_a_byte_that_windows_1252_lacks_spoils_no_other(mark):
    text = decode(mark + "café, 5€, “Köln”".encode("cp1252") + b"\x9d")
    assert text[:-1] == "café, 5€, “Köln”"


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        ("a;b;c\ntea;2,50;1.200\nx;3;950", {"a": ["tea", "x"], "b": [2.5, 3], "c": [1200, 950]}),
        ('b,c\n"2,50",1.200', {"b": [2.5], "c": [1200]}),
        ("a;b\ntea;1.200,5\nx;-0,125", {"a": ["tea", "x"], "b": [1200.5, -0.125]}),
        ("a;b;c\ntea;1.200;1,200", {"a": ["tea"], "b": ["1.200"], "c": ["1,200"]}),
        ("a;b;c\n2,5;1.200;1.5", {"a": [2.5], "b": ["1.200"], "c": [1.5]}),
        ("a;b\n1.200;0.125", {"a": [1.2], "b": [0.125]}),
        ("a\tb\ntea\t1.200", {"a": ["tea"], "b": [1.2]}),
        ("price\n2,5\n13,25", {"price": [2.5, 13.25]}),
        ("price\r\n2\r\n3\r\n1.200,5\r\n", {"price": [2, 3, 1200.5]}),
        ("price\n2,5 €\n13,25 €", {"price": ["2,5 €", "13,25 €"]}),
        ("sold\n1,200\n1,000,000", {"sold": ["1,200", "1,000,000"]}),
        ("name\nSmith, Ann\nDoe, Jo", {"name": ["Smith, Ann", "Doe, Jo"]}),
        ("Sales\n2030,2031\n1,2", {"2030": [1], "2031": [2]}),
        ("Menu\nitem;kind\ntea;drink", {"item": ["tea"], "kind": ["drink"]}),
        ("Menu\nBy;Jo\na;b;c\nw;x;y\nw;x;y", {k: [v, v] for k, v in ["aw", "bx", "cy"]}),
        ("Menu,\n,\nitem,price\ntea,2\n,\n", {"item": ["tea"], "price": [2]}),
        ("Menu\nMay\n# draft\nitem,price\ntea,2", {"item": ["tea"], "price": [2]}),
        ('item, price\n"tea", 2\nx, 3', {"item": ["tea", "x"], "price": [2, 3]}),
        ("item,price\rtea,2,\r", {"item": ["tea"], "price": [2]}),
        ("sep=|\na;b|c\n1;2|3", {"a;b": ["1;2"], "c": [3]}),
    ],
)
def test_the_layout_and_the_decimal_mark_are_worked_out(read, text, columns):
    assert read(text).to_dict("list") == columns


@pytest.mark.parametrize(
    "text",
    [
        "name,river\nAnn, Avon\n Jo, \n",
        'id,note\r\n1,"a\r\nb"\r\n2,"c\rd\n\ne"\r\n',
        'id,note\n1,"a;b\nc;d\ne;f\ng;h"\n',
        "zip,country,weight\n01234,NA,1.200\n",
        "a,b\n1,2\n,\n3,4\n",
        ",,total\nx,y,1\nx,z,2\n",
        "a,b\nrow 1,1,2\nrow 2,3,4\n",
        "a,a,\n1,2,3\n",
        'a\n1\n""\n',
        "note\na;b\nc\nd\n",
        "genres\nWar|Drama\nComedy|Drama\n",
    ],
)
def test_what_pandas_reads_rightly_gives_the_same_frame(read, text):
    pd.testing.assert_frame_equal(read(text), pd.read_csv(io.StringIO(text)), check_exact=True)


def test_options_go_to_pandas(read):
    as_text = {"dtype": "str", "keep_default_na": False}
    assert read("zip;land\n01234;NA", as_text).to_numpy().tolist() == [["01234", "NA"]]
    assert read("a;b\n1;2", {"sep": ","}).to_dict("list") == {"a;b": ["1;2"]}
    assert read("a\nŁódź", {"encoding": "cp1250"}, encoding="cp1250").a[0] == "Łódź"
    assert read('{"zip": "01234"}', {"dtype": False}, "table.jsonl").zip[0] == "01234"


@pytest.mark.parametrize(
    ("table_options", "complaint"),
    [
        ({"menu": {}}, "a file's name, such as"),
        ({"meny.csv": {}}, "did you mean 'menu.csv'"),
        ({"menu.csv": "str"}, "must be a table"),
        ({"menu.csv": {"converters": {"a": len}}}, r"\['converters'\]\['a'\] must be plain data"),
    ],
)
def test_bad_table_options_are_named(tmp_path, table_options, complaint):
    tables = write_files(tmp_path, {"menu.csv": CSV})
    with pytest.raises(agentenv.AgentEnvError, match=complaint):
        agentenv.make("DataAnalysis-v0", tables=tables, table_options=table_options)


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
    task = agentenv.Task(
        "What is the mean price?",
        setup=r"cd data; printf 'zip,town\n01234,K\366ln' | tee a.csv b.csv >c.csv; mkfifo d.csv",
        verify="answer-is 1.875 0.01",
    )
    options = {"a.csv": {"dtype": {"zip": str}, "index_col": "town"}, "c.csv": {"dtyp": "str"}}
    env = make_family(
        "DataAnalysis-v0", tables=tmp_path, table_options=options, tasks=[task], observe="text"
    )
    assert re.search(r"(?s)c.csv could not.*'dtyp'.*d.csv could not.*regular file", env.reset()[0])
    cell = "[*sql('SELECT * FROM a').iloc[0], b.town[0], int(b.zip[0])]"
    assert env.step(cell)[0] == "['Köln', '01234', 'Köln', 1234]\n"
    cell = "[t for t in (notepad, european, unicode_text, lines, stored) if not t.equals(clean)]"
    assert env.step(cell)[0] == "[]\n"
    assert env.step("submit(round(sql('SELECT * FROM european').price.mean(), 2))")[1] == 1
