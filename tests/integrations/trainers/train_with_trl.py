"""One update of TRL's trainer, on a tiny model that is steered to a right call or a wrong one."""

import json
import sys

import torch
from datasets import Dataset
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM
from trl import GRPOConfig, GRPOTrainer, chat_template_utils

import agentenv
from agentenv.integrations.trl import environment_factory

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TASK = agentenv.Task("Say yes.", verify='test "$ANSWER" = yes')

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


def train(task, *reward_funcs):
    """Returns the mean reward."""
    trainer = GRPOTrainer(
        model,
        reward_funcs=list(reward_funcs),
        args=GRPOConfig(
            sys.argv[1],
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
        environment_factory=environment_factory(tasks=[task]),
    )
    trainer.train()
    return trainer.state.log_history[0]["reward"]


def judge(outcome):
    return {"yes": 1}[outcome.answer]


def brevity(completions, **_):
    return [0.5] * len(completions)


print("=", train(TASK), any(answered), torch.equal(before, model.lm_head.weight))
print("=", train(faulty := agentenv.Task("Say yes.", reward=judge)))
try:
    print("=", train(faulty, brevity))
except agentenv.TaskError as error:
    print("=", str(error).splitlines()[0])
