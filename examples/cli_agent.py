"""Collect a GRPO group from an unchanged command-line agent that runs inside each machine.

    pip install rllm-model-gateway
    examples/agent_toolkit.sh toolkit
    python examples/cli_agent.py toolkit group.jsonl --url http://localhost:8000/v1 --model NAME

The URL is vLLM's. With no --url, a script stands in for the model, and solves every other episode.
Each line of the output is an episode: its reward, and its calls to the model with their tokens.
"""

import argparse
import asyncio
import json
import shlex
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import uvicorn
from rllm_model_gateway import GatewayConfig, create_app
from rllm_model_gateway.store.memory_store import MemoryTraceStore
from starlette.responses import Response

import agentenv

try:
    from scripted_model import scripted_model
except ImportError:  # It was imported as a module of the package `examples`.
    from examples.scripted_model import scripted_model

# By their full paths, so that the task's own `python` and `node` stay what they were.
AGENTS = {
    "qwen-code": "QWEN_CODE_SYSTEM_SETTINGS_PATH=/opt/agent/qwen/settings.json"
    " QWEN_CODE_NO_RELAUNCH=1 /opt/agent/bin/node"
    " /opt/agent/qwen/node_modules/.bin/qwen --yolo --auth-type openai --model {model}"
    " --prompt={instruction}",
    "mini-swe-agent": "MSWEA_CONFIGURED=1 MSWEA_COST_TRACKING=ignore_errors"
    " LITELLM_LOCAL_MODEL_COST_MAP=True /opt/agent/bin/python -I -m minisweagent.run.mini"
    " --agent-class default --model openai/{model} --task={instruction}",
}


@contextmanager
def gateway(url: str, store: MemoryTraceStore) -> Iterator[str]:
    """rLLM's gateway, which records each call's tokens. Gives the host and port for guests."""
    app = create_app(GatewayConfig(workers=[{"url": url}], sync_traces=True), store)

    async def for_guests(scope, receive, send):
        """The gateway has no login, so a guest gets one route, and only its own session."""
        if scope["type"] != "lifespan":
            episode = dict(scope["headers"]).get(b"agentenv-episode")
            if not episode or scope["path"] != "/v1/chat/completions":
                return await Response(status_code=403)(scope, receive, send)
            scope["path"] = f"/sessions/{episode.decode()}{scope['path']}"
        return await app(scope, receive, send)

    config = uvicorn.Config(for_guests, loop="asyncio", ws="none", log_config=None)
    server = uvicorn.Server(config)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        (thread := threading.Thread(target=server.run, args=[[listener]])).start()
        try:
            yield address
        finally:
            server.should_exit = True
            thread.join()


def play_group(envs, agent: str, model: str, address: str, store: MemoryTraceStore) -> list[dict]:
    """An agent's whole run is one step, after which its work is graded."""
    instructions, _ = envs.reset()
    run = AGENTS[agent].format(model=shlex.quote(model), instruction=shlex.quote(instructions[0]))
    run = f"OPENAI_BASE_URL=http://{address}/v1 OPENAI_API_KEY=unused {run}"
    outputs, rewards, _, _, info = envs.step([run] * envs.num_envs)

    rollouts = []
    for member, output in enumerate(outputs):
        episode = envs.sandbox(member).episode_id
        calls = asyncio.run(store.get_session_traces(episode))
        asyncio.run(store.delete_session(episode))
        if info["error"][member] or not calls:  # Neither is the model's doing, so it is no reward.
            print(f"Left out {episode}: {info['error'][member] or output}")
        else:
            reward = float(rewards[member])
            rollouts.append({"episode_id": episode, "reward": reward, "calls": calls})
    return rollouts


def main(
    toolkit: Path,
    task: agentenv.Task,
    agent: str,
    url: str | None = None,
    model: str = "scripted",
    group_size: int = 4,
    **options,
) -> list[dict]:
    store = MemoryTraceStore()
    server = nullcontext(url) if url else scripted_model(task.solution)
    with server as url, gateway(url, store) as address:
        options = {
            "tasks": [task],
            "mounts": {"/opt/agent": toolkit.resolve()},
            "allowed_domains": [address],
            "mem_size_mib": "2G",
            "step_timeout": 1800,
            "max_episode_steps": 1,
            "autoreset_mode": "Disabled",
            **options,
        }
        with agentenv.make_vec("Terminal-v0", group_size, group_size=group_size, **options) as envs:
            # A trainer would go round here: collect a group, update, and serve the new weights.
            return play_group(envs, agent, model, address, store)


if __name__ == "__main__":
    tasks = {task.name: task for task in agentenv.builtin_tasks()}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("toolkit", type=Path, help="the folder that agent_toolkit.sh made")
    parser.add_argument("output", type=Path)
    parser.add_argument("--agent", choices=AGENTS, default="qwen-code")
    parser.add_argument("--task", choices=tasks, default="copy-file", metavar="NAME")
    parser.add_argument("--url", help="of an OpenAI-compatible endpoint that returns token ids")
    parser.add_argument("--model", default="scripted")
    parser.add_argument("--group-size", type=int, default=4)
    given = parser.parse_args()
    group = main(
        given.toolkit, tasks[given.task], given.agent, given.url, given.model, given.group_size
    )
    given.output.write_text("".join(json.dumps(rollout) + "\n" for rollout in group))
    for rollout in group:
        print(f"{rollout['episode_id']}: reward {rollout['reward']}, {len(rollout['calls'])} calls")
