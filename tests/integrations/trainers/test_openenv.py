"""`agentenv serve`, with OpenEnv's own client."""

import json
import re
import subprocess
import sys
import urllib.error
import urllib.request
from contextlib import contextmanager

import pytest

from agentenv.cli import main
from agentenv.integrations.admission import refusal
from tests.support import eventually, guide_code, run_python, sleepers, start_python, write_files

TOKEN = "a token of some length"


@contextmanager
def serving(*flags):
    argv = [sys.executable, "-m", "agentenv", "serve", "--port=0", "--json", *flags]
    with subprocess.Popen(argv, stdout=subprocess.PIPE) as server:
        try:
            yield json.loads(server.stdout.readline())["url"]
        finally:
            server.terminate()


def client(url, steps, **options):
    """In a process of its own, as users run it."""
    return start_python(
        f"""
        from openenv.core import GenericEnvClient
        with GenericEnvClient({url!r}, **{options!r}).sync() as env:
            first = env.reset(seed=1, task="list-files")
            for action in {steps!r}:
                step = env.step({{"action": action}})
            task, count = first.observation["info"]["task"], env.state()["step_count"]
            print(task, step.reward, step.done, count, flush=True)
            input()
        """,
        stdin=subprocess.PIPE,
    )


@pytest.mark.isolated
def test_a_client_finishes_a_task_and_a_dropped_one_frees_its_machine(monkeypatch):
    monkeypatch.setenv("AGENTENV_TOKEN", TOKEN)
    login = {"headers": {"Authorization": f"Bearer {TOKEN}"}}
    with serving("--max-clients=1") as url:
        with client(url, ["sleep 999 &"], **login) as dropped:
            assert dropped.stdout.readline() == "list-files 0.0 False 1\n"
            eventually(sleepers)
            dropped.kill()
        eventually(lambda: not sleepers())

        with client(url, ["ls", "submit $(ls)"], **login) as solver:
            assert solver.communicate("\n")[0] == "list-files 1.0 True 2\n"
        with client(url, ["ls"]) as stranger:
            assert (stranger.communicate("\n")[0], stranger.returncode) == ("", 1)
        with pytest.raises(urllib.error.HTTPError, match="401") as refused:
            urllib.request.urlopen(f"{url}/health")
        refused.value.close()


@pytest.mark.isolated
def test_the_guides_client_needs_no_token_on_loopback(monkeypatch):
    monkeypatch.delenv("AGENTENV_TOKEN", raising=False)
    with serving() as url:
        code = guide_code("integrations.md", 2).replace("http://127.0.0.1:8000", url)
        with start_python(code) as reader:
            assert reader.communicate()[0].endswith("\n1.0\n")


@pytest.mark.isolated
def test_an_observation_holds_nothing_hidden_and_a_fault_has_no_reward(monkeypatch, tmp_path):
    monkeypatch.delenv("AGENTENV_TOKEN", raising=False)
    files = {
        "listed.toml": 'instruction = "Go."\nverify = "echo SECRET"\nfail_to_pass = ["SECRET"]',
        "broken.toml": 'instruction = "Go."\nverify = "echo SECRET; exit 127"',
    }
    with serving("--tasks", write_files(tmp_path, files)) as url:
        code = f"""
            import json
            from openenv.core import GenericEnvClient
            with GenericEnvClient({url!r}).sync() as env:
                for task in ("listed", "broken"):
                    first = env.reset(seed=987654, task=task)
                    last = env.step({{"action": "submit"}})
                    print(json.dumps([vars(first), vars(last), env.state()]))
        """
        listed, broken = map(json.loads, run_python(code).splitlines())
    for *shown, state in (listed, broken):
        assert not re.search("SECRET|987654", json.dumps(shown))
        assert (state["info"]["seed"], state["info"]["verifier_output"]) == (987654, "SECRET\n")
    assert (listed[1]["reward"], listed[1]["observation"]["info"]["error"]) == (0, "")
    assert listed[2]["info"]["tests"] == {"SECRET": "missing"}
    assert (broken[1]["reward"], broken[1]["done"]) == (None, True)
    assert broken[1]["observation"]["info"]["error"]


def test_beyond_loopback_a_token_is_needed(monkeypatch, capsys):
    monkeypatch.delenv("AGENTENV_TOKEN", raising=False)
    assert main(["serve", "--host", "host.invalid"]) == 1
    assert "AGENTENV_TOKEN" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("headers", "token", "status"),
    [
        ({b"host": b"127.0.0.1:8000"}, "", None),
        ({b"host": b"[::1]:8000", b"origin": b"http://localhost:3000"}, "", None),
        ({b"host": b"localhost", b"origin": b"https://site.example"}, "", 403),
        ({b"host": b"localhost", b"origin": b"null"}, "", 403),
        ({b"host": b"rebound.example"}, "", 403),
        ({b"host": b"localhost", b"content-length": b"999999999"}, "", 413),
        ({b"host": b"localhost"}, TOKEN, 401),
        ({b"authorization": b"Bearer wrong"}, TOKEN, 401),
        ({b"authorization": f"bearer {TOKEN}".encode()}, TOKEN, None),
    ],
)
def test_who_is_admitted(headers, token, status):
    assert (refusal(headers, token) or [None])[0] == status
