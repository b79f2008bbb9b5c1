import asyncio
import gc
import json

import pytest

import agentenv
from agentenv.integrations.trl import environment_factory
from tests.support import descendants, eventually

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TASK = agentenv.Task("Say yes.", setup="echo $AGENTENV_SEED >seed", verify='test "$ANSWER" = yes')


@pytest.fixture(autouse=True)
def machines_end_with_their_rollouts(on_namespace):
    yield
    gc.collect()
    eventually(lambda: not descendants())
    eventually(lambda: not agentenv.sandbox.supply._closing)


def test_rollouts_of_one_row_share_a_problem_and_are_graded_unasked():
    factory = environment_factory(tasks=[TASK])
    rollouts, seeds = [factory(), factory()], []
    for rollout, row in zip(rollouts * 2, [{"id": 1}] * 2 + [{"id": 2}, {"seed": 7}], strict=True):
        assert rollout.reset(**row) == "\n\nSay yes."
        seeds.append(asyncio.run(rollout.run("cat seed")))
    assert (seeds[0] == seeds[1] != seeds[2], seeds[3]) == (True, "7\n")
    assert asyncio.run(rollouts[0].run("submit yes")) == "The episode is over."
    assert [rollout.get_reward() for rollout in rollouts] == [1, 0]


def test_a_fault_is_no_reward():
    rollout = environment_factory(tasks=[agentenv.Task("", verify="exit 127")])()
    rollout.reset()
    assert rollout.get_reward() is None


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.usefixtures("hub_connections")
def test_the_real_trainer_calls_the_tool_and_learns_from_its_reward(tmp_path):
    """A tiny model, whose sampling is steered to a right call or a wrong one."""
    import torch
    from datasets import Dataset
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM
    from trl import GRPOConfig, GRPOTrainer, chat_template_utils

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.chat_template = chat_template_utils.qwen2_5_chat_template
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=1, **sizes))
    before, generate, answered = model.lm_head.weight.clone(), model.generate, []

    def steered(**inputs):
        start = inputs["input_ids"].shape[1]

        def allowed(row, ids):
            call = {"name": "run", "arguments": {"command": f"submit {'yes' if row % 2 else 'no'}"}}
            answered.append(is_over := "episode is over" in tokenizer.decode(ids[:start]))
            text = "Done." if is_over else f"<tool_call>\n{json.dumps(call)}\n</tool_call>"
            return (tokenizer.encode(text) + [tokenizer.eos_token_id] * 99)[len(ids) - start :][:1]

        return generate(**inputs, prefix_allowed_tokens_fn=allowed)

    model.generate = steered
    trainer = GRPOTrainer(
        model,
        args=GRPOConfig(
            tmp_path,
            max_steps=1,
            per_device_train_batch_size=4,
            num_generations=4,
            learning_rate=0.01,
            logging_steps=1,
            use_cpu=True,
            bf16=False,
            save_strategy="no",
            report_to="none",
        ),
        processing_class=tokenizer,
        train_dataset=Dataset.from_list([{"prompt": [{"role": "user", "content": ""}], "seed": 1}]),
        environment_factory=environment_factory(tasks=[TASK]),
    )
    trainer.train()
    assert (trainer.state.log_history[0]["reward"], any(answered)) == (0.5, True)
    assert not torch.equal(before, model.lm_head.weight)
