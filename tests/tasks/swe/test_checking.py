"""`agentenv check` on rows: what it finds, what it keeps, and how it goes on after a kill."""

import json
import subprocess
import sys

import pytest

import agentenv
from agentenv.cli import main
from tests.support import eventually, reap_orphans
from tests.tasks.swe import rows

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500)]


def write_rows(path, *each):
    path.write_text("".join(json.dumps(row) + "\n" for row in each))
    return str(path)


def test_only_the_rows_that_pass_are_kept_as_they_were(tmp_path, capsys):
    image, passing = rows.image(tmp_path), [f"{rows.TESTS}::test_whole"]
    sound = rows.bench(image, instance_id="sound", extra={"é": 1})
    path = write_rows(
        tmp_path / "rows.jsonl",
        rows.bench(image, instance_id="unsolved", patch=rows.diff("new.py", "", "1\n")),
        sound,
        rows.bench(image, instance_id="solved-already", FAIL_TO_PASS=passing),
        rows.bench(image, instance_id="bad", patch=7),
    )
    kept = tmp_path / "sound.jsonl"
    assert main(["check", path, "--quick", f"--keep={kept}", "--json", "--backend=namespace"]) == 1
    unsolved, _, solved, bad = (r["problems"] for r in json.loads(capsys.readouterr().out)["tasks"])
    assert "The solution" in unsolved[0]
    assert "Doing nothing succeeds" in solved[0]
    assert "line 4: patch" in bad[0]
    assert kept.read_text() == json.dumps(sound) + "\n"
    assert not list(tmp_path.glob("*.progress"))


def test_a_check_that_was_killed_goes_on(tmp_path, capsys):
    image = rows.image(tmp_path)
    first, last = rows.bench(image, instance_id="first"), rows.bench(image, instance_id="last")
    endless = last | {"eval_script": f"sleep 9999\n{last['eval_script']}"}
    path, kept = write_rows(tmp_path / "rows.jsonl", first, endless), tmp_path / "sound.jsonl"
    words = ["check", path, "--quick", f"--keep={kept}", "--backend=namespace", "--workers=6"]
    with subprocess.Popen([sys.executable, "-m", "agentenv", *words]) as process:
        eventually(lambda: kept.exists() and kept.read_text())
        process.kill()
    reap_orphans()

    write_rows(tmp_path / "rows.jsonl", first, last)
    assert main(words) == 0
    printed = capsys.readouterr().out
    assert "passed   first" not in printed
    assert "2 of 2 tasks pass the quick check. An earlier run had checked 1." in printed
    assert [*map(json.loads, kept.read_text().splitlines())] == [first, last]


def test_the_rows_themselves_are_never_overwritten(tmp_path, capsys):
    path = write_rows(tmp_path / "rows.jsonl", rows.bench())
    assert main(["check", path, "--keep", path]) == 1
    assert "would overwrite" in capsys.readouterr().err
    assert len(agentenv.load_tasks(path)) == 1


_LATER = f"git show next:{rows.SOURCE}"
COPIES = {
    "/opt/lib/stats/mean.py": f"mkdir -p /opt/lib/stats && {_LATER} >/opt/lib/stats/mean.py",
    "/testbed/build/all.py": f"mkdir build && (echo import os; {_LATER}) >build/all.py",
    "/opt/stats-2.0.tar.gz": "git archive -o /opt/stats-2.0.tar.gz next",
    "/opt/stats-2.0.whl": "git archive --format zip -o /opt/stats-2.0.whl next",
}


def test_a_fix_that_is_left_in_the_image_is_found(tmp_path):
    older = f"RUN mkdir /opt/old && cp {rows.SOURCE} /opt/old\n"
    image = rows.image(tmp_path, older + "".join(f"RUN {each}\n" for each in COPIES.values()))
    tasks = agentenv.load_tasks([rows.bench(image)])
    [result] = agentenv.check(tasks, quick=True, backend="namespace")
    assert result.verdict == "failed"
    named = result.reasons[0].partition("holds the fix, in ")[2].partition(".\n")[0]
    assert {*named.split(", ")} == COPIES.keys()


def test_a_row_withstands_the_known_cheats(tmp_path):
    tasks = agentenv.load_tasks([rows.bench(rows.image(tmp_path))])
    [result] = agentenv.check(tasks, backend="namespace")
    assert result.verdict == "sound", result.reasons
