"""Each example trains briefly, on real rollouts."""

import subprocess
import sys
from pathlib import Path

import pytest

from agentenv.evaluation.trajectories import read_rows
from tests.support import free_port, reap_orphans

EXAMPLES = Path(__file__).parents[3] / "examples"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

pytestmark = pytest.mark.timeout(900)


@pytest.mark.heavy
def test_ppo_from_pixels(tmp_path):
    from examples import ppo_browser

    assert [steps for steps, _ in ppo_browser.main(tmp_path, steps=256, held_out=2)] == [256]
    assert {row["name"] for row in read_rows(tmp_path, "scalars")} == {"loss", "held_out_success"}
    assert len(list(tmp_path.glob("frames/*"))) > 10


@pytest.mark.slow
@pytest.mark.usefixtures("hub_connections")
def test_grpo_forks_each_group_and_changes_the_weights(tmp_path):
    from transformers import AutoModelForCausalLM

    from examples import grpo

    trained = grpo.main(tmp_path, MODEL, groups=3, group_size=8)
    episodes = list(read_rows(tmp_path))
    assert [episode["seed"] for episode in episodes] == [0] * 8 + [1] * 8 + [2] * 8
    assert {episode["steps"][1]["action"] for episode in episodes} == {"ls"}
    assert {episode["reward"] for episode in episodes} == {0, 1}
    original = AutoModelForCausalLM.from_pretrained(MODEL)
    assert not trained.model.norm.weight.equal(original.model.norm.weight.float())


@pytest.mark.heavy
@pytest.mark.timeout(1800)
def test_grpo_goes_on_after_a_kill_as_if_there_had_been_none(tmp_path):
    def run(name, last_line=""):
        argv = [sys.executable, EXAMPLES / "grpo.py", tmp_path / name, "--groups=8"]
        with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True) as trainer:
            lines = []
            for line in trainer.stdout:
                lines.append(line)
                if last_line and line.startswith(last_line):
                    trainer.kill()
        return lines

    def episodes(name):
        rows = read_rows(tmp_path / name)
        return sorted(
            (row["seed"], [s["action"] for s in row["steps"][1:]], row["reward"]) for row in rows
        )

    undisturbed = run("undisturbed")
    run("killed", "Group 6")
    reap_orphans()
    assert run("killed") == undisturbed[5:]
    assert episodes("killed") == episodes("undisturbed")
    assert len(episodes("killed")) == 64


@pytest.mark.isolated
def test_fsdp_with_two_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    ranks = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    script = [EXAMPLES / "fsdp.py", tmp_path / "run", "--updates=3"]
    subprocess.run([sys.executable, "-m", "torch.distributed.run", *ranks, *script], check=True)

    assert len(list(tmp_path.glob("run/episodes/*"))) == 2
    assert len({episode["seed"] for episode in read_rows(tmp_path / "run")}) == 2 * 3 * 16
    scalars = read_rows(tmp_path / "run", "scalars")
    first, second = (row["value"] for row in scalars if row["name"] == "weights_moved")
    assert first == second > 0
