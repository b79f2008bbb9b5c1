"""`exec` and `spawn`."""

import errno
import random
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

import agentenv
from tests.support import AMPLE, BRIEFLY, SLEEPERS, eventually, read_until, with_longer_limits

on_namespace = pytest.mark.parametrize("backend", ["namespace"])

# Each tells of its start. One leaves its session and its parent, as a daemon does.
TREE = """(set -m; sh -c 'echo -n 1; exec sleep 999' &)
sh -c 'echo -n 1; exec sleep 999' & echo -n 1; sleep 999"""


def test_a_process_has_its_own_streams_directory_and_variables(box):
    box.run("export ONLY_IN_THE_SHELL=1; cd /")
    script = 'cat; echo "$PWD $A $ONLY_IN_THE_SHELL$HOME $1" >/dev/stderr; exit 3'
    done = box.exec(
        ["sh", "-c", script, "sh", "$it's"], input="é\0", cwd="../tmp", env={"A": "a b"}
    )
    assert done == agentenv.ExecResult("é\0".encode(), b"/tmp a b /root $it's\n", 3, False, 0)
    assert box.exec("cat; [[ -c /dev/stdin ]] && pwd").stdout == b"/app\n"
    assert box.exec("kill -TERM $$").exit_code == -signal.SIGTERM


def test_a_user_has_only_its_own_powers(box, many_ids):
    if not many_ids:
        with pytest.raises(agentenv.ArgumentError, match="maps only root"):
            box.exec("id", user="nobody")
        return
    done = box.exec("id; echo $HOME $USER >/dev/stderr; grep CapPrm /proc/$$/status", user="nobody")
    assert done.stdout.split()[:2] == [b"uid=65534(nobody)", b"gid=65534(nogroup)"]
    assert (done.stderr, int(done.stdout.split()[-1], 16)) == (b"/nonexistent nobody\n", 0)
    box.mkdir("/root/open")
    with pytest.raises(PermissionError, match="/root/open"):
        box.exec("pwd", cwd="/root/open", user=65534)


@on_namespace
@pytest.mark.parametrize(
    ("command", "options", "error", "message"),
    [
        (["nope"], {}, FileNotFoundError, "nope: No such file"),
        (["/etc/passwd"], {}, PermissionError, "/etc/passwd"),
        (["echo", "x" * 200_000], {}, OSError, "too long"),
        ("true", {"cwd": "nope"}, FileNotFoundError, "/app/nope"),
        ("true", {"user": "ghost"}, ValueError, "ghost: the image has no such account"),
        ("true", {"user": 1 << 32}, ValueError, "no such account"),
        ("true", {"user": 1.5}, TypeError, "user must be a str"),
        ("true", {"env": {"A=": "1"}}, ValueError, "variable's name"),
        ("true", {"env": {"A": 1}}, TypeError, "must be a str"),
        ("true", {"input": 1}, TypeError, "input must be bytes"),
        ("true", {"timeout": 0}, ValueError, "above 0"),
        ("a\0b", {}, ValueError, "NUL"),
        ("\ud800", {}, ValueError, "cannot be encoded"),
        ("x" * (2 << 20), {}, ValueError, "2 MiB"),
        ([], {}, ValueError, "no words"),
        (b"true", {}, TypeError, "str or a list"),
    ],
    ids=lambda value: f"{value!a:.20}",
)
def test_what_cannot_start_is_named(box, command, options, error, message):
    with pytest.raises(error, match=message) as raised:
        box.exec(command, **options)
    assert isinstance(raised.value, agentenv.AgentEnvError)


@pytest.mark.slow_when_emulated
def test_long_input_output_and_commands_arrive_whole(box):
    data = random.randbytes(1 << 20)
    done = box.exec("tee /dev/stderr", input=data)
    assert done.stdout == done.stderr == data
    assert box.exec("head -c 1", input=data).stdout == data[:1]
    assert box.exec(f"wc -c <<END\n{'x' * 300_000}\nEND").stdout == b"300001\n"


@on_namespace
def test_output_past_its_limit_keeps_its_head_and_tail(box):
    whole = box.exec("seq 100000").stdout
    done = box.exec("seq 100000; echo short >&2", max_output_bytes=1000)
    head, tail = done.stdout.split(b"\n[... %d bytes cut ...]\n" % done.cut_bytes)
    assert (whole.startswith(head), whole.endswith(tail), done.stderr) == (True, True, b"short\n")
    assert len(head) + done.cut_bytes + len(tail) == len(whole)
    assert 900 < len(done.stdout) <= 1000


@pytest.mark.slow_when_emulated
def test_a_time_out_ends_the_whole_tree_and_nothing_else(box):
    def attempt(seconds):
        done = box.exec(TREE, timeout=seconds)
        return done.stdout == b"111" and done

    with box.spawn(["sleep", "999"]) as other:
        done = with_longer_limits(attempt)
        assert (done.timed_out, done.exit_code) == (True, 124)
        eventually(lambda: box.run(SLEEPERS).output == f"{other.pid}\n")
    with box.spawn(["sleep", "999"], timeout=BRIEFLY) as process:
        assert (process.wait(), process.timed_out) == (124, True)


@on_namespace
@pytest.mark.parametrize("end", [agentenv.Process.kill, agentenv.Process.close])
def test_killing_or_closing_ends_the_whole_tree(box, end):
    process = box.spawn(TREE)
    assert process.stdout.read(3) == b"111"
    end(process)
    assert process.stdout.read() == b""
    eventually(lambda: not box.run(SLEEPERS).output)


@on_namespace
def test_a_scripts_time_out_ends_its_daemons_too(box):
    with_longer_limits(lambda seconds: box.run(TREE, seconds, trusted=True).output == "111")
    eventually(lambda: not box.run(SLEEPERS, trusted=True).output)


@on_namespace
def test_exec_returns_at_the_exit_and_leaves_background_jobs_running(box):
    done = box.exec("(until [[ -e go ]]; do echo late; done; seq 99999; >finished) & echo first")
    assert (b"first\n" in done.stdout, done.exit_code) == (True, 0)
    box.write("go", "")
    eventually(lambda: "finished" in box.run("ls").output)


def test_a_spawned_process_is_talked_to_and_signalled(box):
    script = (
        "trap 'echo usr1 >&2' USR1; echo $$; while :; do read -r -t 0.1 line && echo $line; done"
    )
    with box.spawn(script) as process:
        assert int(process.stdout.readline()) == process.pid
        process.stdin.write(b"hello\n")
        assert (process.stdout.readline(), process.poll()) == (b"hello\n", None)
        with pytest.raises(subprocess.TimeoutExpired) as raised:
            process.wait(0.01)
        assert isinstance(raised.value, agentenv.ProcessTimeoutError)
        process.kill(signal.SIGUSR1)
        assert process.stderr.readline() == b"usr1\n"
        box.run(f"kill -KILL {process.pid}")
        assert (process.wait(), process.timed_out) == (-signal.SIGKILL, False)


@on_namespace
def test_closed_streams_are_noticed_at_both_ends(box):
    with box.spawn("cat; exec yes") as process:
        process.stdin.write("last")
        process.stdin.close()
        assert process.stdout.read(6) == b"lasty\n"
        process.stdout.close()
        assert process.wait() == -signal.SIGPIPE
        with pytest.raises(BrokenPipeError):
            process.stdin.write(b"late")
    with box.spawn(["true"]) as process, pytest.raises(BrokenPipeError):
        process.stdin.write(bytes(1 << 20))


@on_namespace
def test_closing_ends_the_calls_of_other_threads(box):
    with ThreadPoolExecutor() as threads, box.spawn(["sleep", "999"]) as process:
        reading, waiting = threads.submit(process.stdout.read), threads.submit(process.wait)
        eventually(lambda: len(box._machine.streams._busy) == 2)
        process.close()
        assert (reading.result(), waiting.result(), process.wait()) == (b"", -9, -9)

        process = box.spawn(["sleep", "999"])
        waiting = threads.submit(process.wait)
        eventually(lambda: box._machine.streams._busy)
        box.reset()
        with pytest.raises(agentenv.UsageError, match="closed or reset"):
            waiting.result()


@pytest.mark.slow_when_emulated
def test_a_terminal_has_a_size_and_job_control(box):
    with box.spawn(["bash", "--norc", "-i"], pty=(24, 80), env={"PS1": "ready>"}) as shell:
        shell.stdin.write(b"stty size; tty; echo $TERM >&2\n")
        assert b"24 80\r\n/dev/pts/0\r\n" in read_until(shell.stdout, b"xterm-256color")
        shell.resize(50, 132)
        shell.stdin.write(b"sh -c 'echo $(stty size); exec sleep 999'\n")
        read_until(shell.stdout, b"50 132")
        shell.stdin.write(b"\x03")
        read_until(shell.stdout, b"ready>")
        shell.stdin.write(b"exit $?\n")
        assert (shell.stdout.read().endswith(b"exit\r\n"), shell.stderr.read()) == (True, b"")
        assert shell.wait(AMPLE) == 130


@on_namespace
def test_bad_calls_on_a_process_are_named(box):
    with pytest.raises(TypeError, match="pair of rows and columns"):
        box.spawn("true", pty=True)
    with pytest.raises(ValueError, match="rows must be from 1"):
        box.spawn("true", pty=(0, 80))
    with box.spawn("true") as process:
        with pytest.raises(agentenv.UsageError, match="no terminal"):
            process.resize(24, 80)
        with pytest.raises(ValueError, match="signal must be from 1"):
            process.kill(0)


@on_namespace
def test_a_request_leads_nowhere_that_the_policy_cannot_go(box):
    """The guest agent's descriptors and its program are the child's until it execs."""
    for fd in range(3, 300):
        with pytest.raises(OSError, match=f"/fd/{fd}") as raised:
            box.exec("pwd", cwd=f"/proc/self/fd/{fd}")
        assert raised.value.errno in (errno.ENOENT, errno.ENOTDIR)
    with pytest.raises(PermissionError):
        box.exec("pwd", cwd="/proc/1/root")
    assert box.run("readlink /proc/1/exe", trusted=True).output.startswith("/memfd:")
    powers = "grep -E '^(Cap|Secc|SigBlk|Uid|Gid|Groups)' /proc/self/status"
    assert box.exec(powers).stdout.decode() == box.run(powers).output
    assert box.exec(["ls", "/proc/self/fd"]).stdout.split() == [b"0", b"1", b"2", b"3"]


@on_namespace
def test_a_child_that_holds_the_output_is_ended_too(box):
    with box.spawn("sleep 999 &", timeout=BRIEFLY) as process:
        assert process.stdout.read() == b""
    with box.spawn("sleep 999 &") as process:
        assert process.wait() == 0
    eventually(lambda: not box.run(SLEEPERS).output)
    with box.spawn("exec &>/dev/null; sleep 999 &") as process:
        process.wait()
    assert eventually(lambda: box.run(SLEEPERS).output)


@on_namespace
def test_a_terminal_ends_from_either_side(box):
    with box.spawn(["cat"], pty=(24, 80)) as process:
        process.stdin.close()
        assert process.wait(AMPLE) == 0
    with box.spawn(["true"], pty=(24, 80)) as process, pytest.raises(BrokenPipeError):
        process.stdin.write(b"unread\n" * 100_000)
    box.spawn(["sleep", "999"], pty=(24, 80))
    eventually(lambda: not box.run(SLEEPERS).output)


@on_namespace
def test_calls_on_the_shells_channel_take_turns(box):
    def work(number):
        box.write(name := f"file{number}", str(number))
        return box.read(name), box.run(f"cat {name}").output

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(work, range(200))) == [(b"%d" % n, str(n)) for n in range(200)]
