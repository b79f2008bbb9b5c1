"""A stand-in for a model behind vLLM, so that examples/cli_agent.py runs with no GPU.

Every other episode that calls it is told to run the solution. Its tokens are bytes.
"""

import json
import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

MINI_IS_DONE = "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"


def reply(request: dict, episode: str, command: str) -> dict:
    """It runs one command with the agent's shell tool, and then stops as that agent expects."""
    tools = [tool["function"]["name"] for tool in request.get("tools", [])]
    shell = next((name for name in tools if name in ("bash", "run_shell_command")), None)
    if any(message["role"] == "tool" for message in request["messages"]):
        command = MINI_IS_DONE if shell == "bash" else ""
    message: dict = {"role": "assistant", "content": f"This is {episode}."}
    if shell and command:
        function = {"name": shell, "arguments": json.dumps({"command": command})}
        call = {"id": f"call{len(request['messages'])}", "type": "function", "function": function}
        message["tool_calls"] = [{"index": 0, **call}]
    return message


def choice(key: str, message: dict, finish_reason: str | None = None) -> dict:
    tokens = [*json.dumps(message).encode()]
    logprobs = [{"token": chr(each), "logprob": -math.log(256)} for each in tokens]
    recorded = {"token_ids": tokens, "logprobs": {"content": logprobs}}
    return {"index": 0, key: message, "finish_reason": finish_reason, **recorded}


@contextmanager
def scripted_model(solution: str) -> Iterator[str]:
    """Gives its base URL."""
    numbers: dict[str, int] = {}
    lock = threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self.answer("text/plain", "healthy")

        def do_POST(self) -> None:
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            episode = self.headers["Agentenv-Episode"]
            with lock:
                solves = numbers.setdefault(episode, len(numbers)) % 2 == 0
            message = reply(request, episode, solution if solves else "ls")
            reason = "tool_calls" if "tool_calls" in message else "stop"
            head = {"id": episode, "created": 0, "model": request["model"]}
            first = head | {"prompt_token_ids": [*json.dumps(request["messages"]).encode()]}
            if not request.get("stream"):
                whole = first | {"choices": [choice("message", message, reason)]}
                return self.answer("application/json", json.dumps(whole))
            chunks = [
                first | {"choices": [choice("delta", {"role": message.pop("role")})]},
                head | {"choices": [choice("delta", message, reason)]},
            ]
            events = [*map(json.dumps, chunks), "[DONE]"]
            return self.answer("text/event-stream", *(f"data: {each}\n\n" for each in events))

        def answer(self, content_type: str, *parts: str) -> None:
            self.send_response_only(200)
            self.send_header("Content-Type", content_type)
            self.end_headers()
            self.wfile.writelines(part.encode() for part in parts)

    class Server(ThreadingHTTPServer):
        request_queue_size = 1024

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()
