import json
import math

from agentenv.cli import main
from agentenv.evaluation import capacity


def stress(capsys, *flags):
    assert main(["stress", "--backend=namespace", "--json", *flags]) == 0
    return json.loads(capsys.readouterr().out)


def test_it_measures_each_level_and_counts_hosts(capsys):
    report = stress(capsys, "--max=4", "--steps-per-second=1e6")
    assert [level["machines"] for level in report["levels"]] == [1, 3, 4]
    assert report["holds"] == report["room"][report["bottleneck"]] > 4
    assert report["hosts"] == math.ceil(1e6 / report["steps_per_second"])


def test_it_stops_before_a_resource_runs_out(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(capacity, "_ROUNDS_SECONDS", 0.01)
    # A small host on which only these machines take memory, whatever else runs on the real one.
    monkeypatch.setattr(
        capacity,
        "available_memory",
        lambda: (96 << 20) - capacity.machine_metrics.usage().memory_bytes,
    )
    (tmp_path / "task.toml").write_text('instruction = ""')
    hog = "text=$(head -c 10M /dev/zero | tr '\\0' x)"
    report = stress(
        capsys, f"--tasks={tmp_path}", f'--action=test "$text" || {hog}', "--slowest=99"
    )
    assert (report["bottleneck"], report["reached"] < 8) == ("memory", True)


def test_it_stops_when_steps_get_too_slow(capsys):
    report = stress(capsys, "--action=sleep 0.1", "--slowest=0.05")
    [level] = report["levels"]
    assert (level["machines"], report["reached"], report["holds"], report["error"]) == (1, 1, 0, "")
    assert level["round_ms"] >= 100
    assert report["bottleneck"] in ("latency", "cpu")  # the latter if other programs keep it busy


def test_an_action_that_cannot_run_is_not_measured(capsys):
    assert main(["stress", "--backend=namespace", "--action=nonesuch"]) == 1
    assert "nonesuch: command not found" in capsys.readouterr().err
