"""SkyRL's own generator, with a scripted model. Run it by hand where the package `skyrl` is.

The adapter reads variables of that generator's loop, so run this for each new release of SkyRL.
"""

import asyncio

from skyrl.train.config import GeneratorConfig, SkyRLGymConfig
from skyrl.train.generators.skyrl_gym_generator import SkyRLGymGenerator
from transformers import AutoTokenizer

import agentenv
import agentenv.integrations.skyrl

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TASK = agentenv.Task("Make the file out.", verify="test -e out", step_penalty=1 / 64)
REPLY = "<command>touch out; echo a b c</command>"

tokenizer = AutoTokenizer.from_pretrained(MODEL)


class Model:
    def __init__(self):
        self.prompt_lengths = []

    async def generate(self, request, model):
        self.prompt_lengths.append(len(request["prompt_token_ids"][0]))
        ids = [*tokenizer.encode(REPLY), tokenizer.eos_token_id]
        return {"responses": [REPLY], "response_ids": [ids], "stop_reasons": ["stop"]}

    async def finish_session(self, session_id):
        pass


def roll_out(task, limit, **settings):
    """The reward, and the length of each turn's prompt."""
    config, envs = GeneratorConfig(max_turns=30, batched=False, **settings), SkyRLGymConfig()
    envs.agentenv = {"tasks": [task]}
    generator = SkyRLGymGenerator(config, envs, model := Model(), tokenizer)
    prompt = [{"role": "user", "content": "Go."}]
    output = asyncio.run(generator.agent_loop(prompt, "agentenv", {"seed": 1}, 64, limit))
    rewards = [step.reward for step in getattr(output, "step_outputs", [output])]
    return sum(map(sum, rewards)), model.prompt_lengths


for settings in ({}, {"use_conversation_multi_turn": False}, {"step_wise_trajectories": True}):
    _, lengths = roll_out(TASK, 10_000, **settings)
    for limit in range(lengths[2] - 3, lengths[2] + 3):
        reward, played = roll_out(TASK, limit, **settings)
        assert reward == 1 - (len(played) + 1) / 64, (settings, limit, reward, played)
        if limit != lengths[2]:  # In a single turn, SkyRL drops the reply's last token.
            assert len(played) == (3 if limit > lengths[2] else 2), (settings, limit, played)
try:
    roll_out(agentenv.Task("", verify="exit 127"), 300)
except agentenv.TaskError:
    print("Rollouts that run out of tokens are graded, and a lasting fault raises.")
else:
    raise SystemExit("A fault was given a reward.")
