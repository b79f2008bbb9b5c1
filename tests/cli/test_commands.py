import io
import json

import pytest

from agentenv.cli import main


@pytest.mark.slow_when_emulated
@pytest.mark.parametrize(
    ("backend", "machines", "episodes"),
    [("namespace", 16, 48), pytest.param("firecracker", 4, 8, marks=pytest.mark.firecracker)],
)
def test_the_demo_runs_to_its_end(capsys, backend, machines, episodes):
    flags = f"--backend {backend} --num-envs {machines} --episodes {episodes} --json"
    assert main(["demo", *flags.split()]) == 0
    printed = capsys.readouterr()
    report = json.loads(printed.out)
    assert (report["backend"], report["machines"], report["mean_reward"]) == (backend, machines, 1)
    assert sum(task["episodes"] for task in report["tasks"].values()) == episodes
    assert report["steps_per_second"] == pytest.approx(2 * report["resets_per_second"])
    assert f"{episodes}/{episodes}" in printed.err


def test_the_doctor_tries_the_backends(capsys, backend):
    assert main(["doctor", "--json"]) == 0
    checks = {check["check"]: check for check in json.loads(capsys.readouterr().out)["checks"]}
    assert checks[f"{backend} backend"]["status"] == "ok"
    assert {"host kernel", "cache", "KVM", "cgroups", "user ids", "descriptors"} <= checks.keys()
    assert all(check["remedy"] for check in checks.values() if check["status"] == "limited")


def test_the_shell_joins_unfinished_lines_and_exits_as_the_last_command_did(capsys, monkeypatch):
    typed = "cat <<END\nhere\nEND\nfor i in 1 2\ndo echo \\\n$i; done\n(exit 3)\nexit\necho late\n"
    monkeypatch.setattr("sys.stdin", io.StringIO(typed))
    assert main(["shell", "--backend", "namespace"]) == 3
    assert capsys.readouterr().out == "here\n1\n2\n"


def test_the_shell_plays_a_task(capsys):
    flags = ["--backend", "namespace", "--task", "list-files", "--seed", "3"]
    assert main(["shell", *flags, "-c", "submit $(ls)"]) == 0
    assert capsys.readouterr().out.endswith("reward 1 with seed 3\n")


def test_a_failure_is_one_line_and_a_status(capsys):
    assert main(["shell", "--vm-config", "missing.toml"]) == 1
    assert capsys.readouterr().err == "agentenv shell: missing.toml: No such file or directory\n"
