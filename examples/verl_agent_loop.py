"""An agent loop for verl 0.9.1, in which each rollout is an episode on a machine of its own.

Put this file on the PYTHONPATH of verl's workers, and this in agent_loops.yaml:

    - name: agentenv
      _target_: verl_agent_loop.MachineLoop
      pool:  # The options of agentenv.aio.Pool. Each of verl's agent workers opens one.
        env_id: Terminal-v0
        size: 16
        max_episode_steps: 15
        warm_spares: false

Then add these to the trainer's command:

    actor_rollout_ref.rollout.agent.agent_loop_config_path=agent_loops.yaml
    actor_rollout_ref.rollout.agent.default_agent_loop=agentenv

Each row needs a `prompt` and a `seed`, and may name a `task`. A group shares its row, and so its
problem. Leave room for the instruction in data.max_prompt_length, or verl cuts the prompt's start.
"""

import asyncio
import uuid
from typing import Any

from omegaconf import OmegaConf
from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopOutput
from verl.utils.profiler import simple_timer

from agentenv import AgentEnvError, aio

FORMAT = (
    "End each reply with one command between <command> and </command>, and you will get its "
    "output. When the task is done, run `submit`, or `submit ANSWER` if it asks for one."
)

# verl makes a loop for each rollout, so the pools live here, until the worker ends.
pools: dict[str, asyncio.Future[aio.Pool]] = {}


def find_command(reply: str) -> str:
    before, _, _ = reply.rpartition("</command>")
    _, opened, command = before.rpartition("<command>")
    return command.strip() if opened else ""


async def step(env: aio.Env, command: str) -> tuple[str, float, bool]:
    output, reward, terminated, truncated, info = await env.step(command)
    if info["error"]:  # A fault is no score. verl logs this, and trains without the rollout.
        raise AgentEnvError(f"{info['failure_reason']}: {info['error']}")
    return output, float(reward), terminated or truncated


class MachineLoop(AgentLoopBase):  # type: ignore[misc]
    def __init__(self, *, name: str, pool: Any, **arguments: Any) -> None:
        super().__init__(**arguments)
        if name not in pools:
            options: Any = OmegaConf.to_container(pool, resolve=True)
            pools[name] = asyncio.ensure_future(aio.Pool(**options))
        self.opening = pools[name]

    async def run(self, sampling_params: dict[str, Any], **row: Any) -> AgentLoopOutput:
        pool = await asyncio.shield(self.opening)  # Other rollouts wait for it too.
        async with pool.acquire() as env:
            options = {"task": row.get("task")}
            instruction, _ = await env.reset(seed=int(row["seed"]), options=options)
            opening = {"role": "user", "content": f"{instruction}\n\n{FORMAT}"}
            return await self.play(env, [*row["raw_prompt"], opening], sampling_params)

    async def play(
        self, env: aio.Env, messages: list[dict[str, str]], sampling_params: dict[str, Any]
    ) -> AgentLoopOutput:
        limit, request_id = self.rollout_config.response_length, uuid.uuid4().hex
        tokens = await self.ct_build_initial_tokens(messages)
        mask: list[int] = []  # For all that follows the prompt: 1 where the model chose the token.
        logprobs: list[float] | None = [] if sampling_params.get("logprobs") else None
        metrics: dict[str, float] = {}
        extra_fields: dict[str, Any] = {}
        score, turns = 0.0, 0

        while True:
            with simple_timer("generate_sequences", metrics):
                reply = await self.server_manager.generate(
                    request_id=request_id,  # The same server each turn, for its prefix cache.
                    prompt_ids=tokens,
                    sampling_params=sampling_params | {"max_tokens": limit - len(mask)},
                )
            # The trainer needs the first and the last version of the weights that wrote this.
            extra_fields = reply.extra_fields | extra_fields
            extra_fields["max_global_steps"] = reply.extra_fields.get("max_global_steps")
            # The model's own tokens are kept: its text might be tokenized in another way.
            merged, mask, logprobs = await self.ct_merge_assistant_token(
                tokens, reply.token_ids, mask, logprobs, reply.log_probs
            )
            tokens, turns = merged.token_ids, turns + 2  # verl counts the user's turns too.
            text = self.tokenizer.decode(reply.token_ids, skip_special_tokens=True)
            messages.append({"role": "assistant", "content": text})

            # A reply with no command is an empty step, so it counts towards the limit.
            with simple_timer("tool_calls", metrics):
                output, reward, is_over = await step(env, command := find_command(text))
            score += reward
            if is_over:
                break

            output = output if command else f"Your reply had no command. {FORMAT}"
            observation = {"role": "user", "content": output or "(no output)"}
            merged, longer_mask, longer_logprobs = await self.ct_merge_context_msg(
                messages, [*messages, observation], tokens, mask, logprobs
            )
            if len(longer_mask) >= limit:  # No room for a reply: grade the work as it stands.
                while not is_over:  # The task may have steps, or the policy have broken `submit`.
                    _, reward, is_over = await step(env, "submit")
                    score += reward
                break
            messages.append(observation)
            tokens, mask, logprobs = merged.token_ids, longer_mask, longer_logprobs

        start = len(tokens) - len(mask)
        return AgentLoopOutput(
            prompt_ids=tokens[:start],
            response_ids=tokens[start:],
            response_mask=mask,
            response_logprobs=logprobs,
            reward_score=score,
            num_turns=turns,
            metrics=metrics,
            # DAPO's filter reads its metric here.
            extra_fields=extra_fields | {"reward_extra_info": {"score": score}},
        )
