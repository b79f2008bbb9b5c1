"""Real agents inside the guest, which call a scripted model through rLLM's gateway."""

import dataclasses
import json
from pathlib import Path

import pytest

import agentenv
from examples import cli_agent
from examples.scripted_model import scripted_model
from tests.support import write_files

TOOLKIT = Path(__file__).parents[3] / ".cache/agent-toolkit"

TASK = agentenv.Task(
    "Mend the word's spelling.",
    setup="! command -v node python python3 && echo teh >word",
    verify="grep -qx the word",
    solution="sed -i s/eh/he/ word && tr a-z A-Z <word",
)


@pytest.mark.parametrize("agent", cli_agent.AGENTS)
def test_a_groups_transcripts_are_paired_with_their_rewards(agent, caplog):
    group = cli_agent.main(TOOLKIT, TASK, agent, group_size=2, warm_spares=False)
    failed, solved = sorted(group, key=lambda rollout: rollout["reward"])
    for rollout, reward, printed in (failed, 0, "word"), (solved, 1, "THE"):
        first, last = calls = rollout["calls"]
        assert rollout["reward"] == reward
        assert TASK.instruction in json.dumps(first["messages"])
        assert last["messages"][-1]["role"] == "tool"
        assert printed in json.dumps(last["messages"][-1]["content"])
        for call in calls:
            assert call["response_message"]["content"] == f"This is {rollout['episode_id']}."
            assert json.loads(bytes(call["prompt_token_ids"])) == call["messages"]
            assert rollout["episode_id"].encode() in bytes(call["completion_token_ids"])
            assert len(call["logprobs"]) == len(call["completion_token_ids"])
    assert failed["episode_id"] != solved["episode_id"]
    # An agent that tried any other host, as for telemetry, would have been refused.
    assert [each.message for each in caplog.records if each.name == "agentenv.network"] == []


def test_an_agent_that_does_not_start_gets_no_reward(tmp_path, capsys):
    empty = write_files(tmp_path / "empty", {"file": ""})
    task = dataclasses.replace(TASK, verify="true")
    assert cli_agent.main(empty, task, "qwen-code", group_size=1) == []
    assert "/opt/agent/bin/node: No such file" in capsys.readouterr().out


@pytest.mark.parametrize("backend", ["namespace"])
def test_a_guest_has_one_route_of_the_gateway(make_env):
    with (
        scripted_model("") as url,
        cli_agent.gateway(url, cli_agent.MemoryTraceStore()) as address,
    ):
        (env := make_env(allowed_domains=[address])).reset()
        for path in "/sessions", "/admin/workers", "/sessions/other/v1/chat/completions":
            request = rf"printf 'GET {path} HTTP/1.0\r\n\r\n' >&3; head -1 <&3"
            output, *_ = env.step(f"{{ {request}; }} 3<>/dev/tcp/{address.replace(':', '/')}")
            assert "403 Forbidden" in output
