"""Commands and terminals."""

import asyncio
import base64
import json

import pytest
from e2b import (
    AsyncSandbox,
    AuthenticationException,
    CommandExitException,
    InvalidArgumentException,
    NotFoundException,
    PtySize,
    Sandbox,
    TimeoutException,
)

from agentenv.integrations.e2b.routes import connect
from tests.integrations.e2b.servers import headers_of
from tests.support import SLEEPERS, eventually

pytestmark = pytest.mark.isolated


def test_a_command_has_its_user_folder_and_variables(server):
    sandbox = Sandbox.create(envs={"A": "it's $a", "B": "b"})
    said = sandbox.commands.run(
        'echo "$USER $PWD $A $B $E2B_SANDBOX_ID"; echo é >&2', envs={"B": ""}
    )
    assert (said.stdout, said.stderr) == (f"user /home/user it's $a  {sandbox.sandbox_id}\n", "é\n")
    assert sandbox.commands.run("echo $HOME $PWD", user="root").stdout == "/root /root\n"
    assert sandbox.commands.run("sudo id -u; pwd", cwd="~/..").stdout == "0\n/home\n"

    with pytest.raises(AuthenticationException, match="no user 'new'"):
        sandbox.commands.run("true", user="new")
    sandbox.commands.run("useradd -m new", user="root")
    assert sandbox.commands.run("echo $USER $PWD", user="new").stdout == "new /home/new\n"
    with pytest.raises(InvalidArgumentException, match="/nowhere"):
        sandbox.commands.run("true", cwd="/nowhere")


@pytest.mark.parametrize(
    ("command", "code", "error"),
    [("exit 3", 3, "exit status 3"), ("kill $$", -1, "signal: terminated")],
)
def test_a_failure_has_its_exit_code(sandbox, command, code, error):
    with pytest.raises(CommandExitException) as failure:
        sandbox.commands.run(command)
    assert (failure.value.exit_code, failure.value.error) == (code, error)


def test_much_output_comes_whole_and_so_does_a_childs_after_the_exit(sandbox):
    said = sandbox.commands.run("(tail --pid $$ -s 0.01 -f /dev/null; echo late >&2) & seq 999999")
    assert said.stdout.split() == [str(number) for number in range(1, 1000000)]
    assert said.stderr == "late\n"


def test_a_time_out_kills_the_command_but_not_an_earlier_ones_daemon(sandbox):
    daemon = sandbox.commands.run("sleep 999 &>/dev/null & echo $!").stdout
    with pytest.raises(TimeoutException):
        sandbox.commands.run("sleep 999; true", timeout=0.5)
    eventually(lambda: sandbox.commands.run(SLEEPERS + "; true").stdout == daemon)


def test_a_background_command_outlives_its_stream(sandbox):
    first = sandbox.commands.run("read a; seq 999999; touch done; cat", background=True, stdin=True)
    first.disconnect()
    sandbox.commands.send_stdin(first.pid, "\n")
    eventually(lambda: sandbox.files.exists("done"))
    (listed,) = sandbox.commands.list()
    assert (listed.pid, listed.args[:2]) == (first.pid, ["-l", "-c"])

    again = Sandbox.connect(sandbox.sandbox_id).commands.connect(first.pid)
    sandbox.commands.send_stdin(first.pid, "word")
    next(stdout for stdout, _, _ in again if stdout.endswith("word"))
    assert sandbox.commands.kill(first.pid)
    assert sandbox.commands.run(f"kill -0 {first.pid} || echo gone").stdout == "gone\n"
    eventually(lambda: not sandbox.commands.kill(first.pid))
    with pytest.raises(NotFoundException):
        sandbox.commands.connect(first.pid)


def test_a_killed_command_is_gone_though_its_output_is_unread(sandbox):
    unread = sandbox.commands.run("yes", background=True)
    is_blocked = f"a=$(</proc/{unread.pid}/io); sleep 0.3; [[ $a == $(</proc/{unread.pid}/io) ]]"
    sandbox.commands.run(f"until {{ {is_blocked}; }}; do :; done")
    assert unread.kill()
    assert sandbox.commands.list() == []
    unread.disconnect()


def test_a_terminal(sandbox):
    terminal, shown = sandbox.pty.create(PtySize(rows=24, cols=80)), []
    sandbox.pty.resize(terminal.pid, PtySize(rows=30, cols=100))
    sandbox.pty.send_stdin(terminal.pid, b"stty size; nohup sleep 999 & exit\n")
    assert terminal.wait(on_pty=shown.append).exit_code == 0
    assert b"30 100" in b"".join(shown)


def test_many_commands_run_at_once(server):
    async def main():
        sandbox = await AsyncSandbox.create()
        wait = "touch %d; until (($(ls | wc -l) == 30)); do sleep 0.1; done; echo %d"
        return await asyncio.gather(*(sandbox.commands.run(wait % (n, n)) for n in range(30)))

    assert [int(result.stdout) for result in asyncio.run(main())] == list(range(30))


def test_streamed_input_tags_and_keepalives(server, sandbox):
    """No SDK has calls for the first two."""
    headers = headers_of(sandbox) | {"Content-Type": connect.STREAM_TYPE}
    start, process = {"process": {"cmd": "cat"}, "tag": "t"}, {"process": {"tag": "t"}}
    with server.connect() as connection:
        pinged = headers | {"Keepalive-Ping-Interval": "1"}
        connection.request("POST", "/process.Process/Start", connect.frame(start), pinged)
        response, seen = connection.getresponse(), b""
        while b"keepalive" not in seen:
            seen += response.read1()

        inputs = [{"data": {"input": {"stdin": text}}} for text in ("YQ==", "/w==")]
        frames = b"".join(map(connect.frame, [{"start": process}, *inputs]))
        server.ask("POST", "/process.Process/StreamInput", frames, headers)
        server.ask("POST", "/process.Process/CloseStdin", process, headers_of(sandbox))
        seen += response.read()
    body = bytearray(seen.removesuffix(connect.last_frame()))
    events = [json.loads(message)["event"] for message in connect.take_frames(body)]
    assert (
        b"".join(base64.b64decode(e["data"]["stdout"]) for e in events if "data" in e) == b"a\xff"
    )
    assert events[-1] == {"end": {"exitCode": 0, "exited": True, "status": "exit status 0"}}
