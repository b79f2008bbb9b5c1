"""`agentenv shell` and `agentenv replay --shell` on a terminal."""

import fcntl
import json
import os
import subprocess
import sys
import termios
from contextlib import contextmanager

import pytest

import agentenv
from agentenv.cli import main
from tests.support import AMPLE, program, read_until, write_files
from tests.tasks.steps_task import write_steps_task
from tests.tasks.swe import rows


@contextmanager
def shell(*flags, command="shell", backend="namespace"):
    """Gives its process, and a function that types and then waits for some output."""
    ours, theirs = os.openpty()
    termios.tcsetwinsize(ours, (30, 100))
    settings = termios.tcgetattr(theirs)
    argv = [sys.executable, "-m", "agentenv", command, "--backend", backend, *map(str, flags)]
    with (
        open(ours, "rb") as screen,
        open(theirs, "rb"),
        subprocess.Popen(
            argv,
            stdin=theirs,
            stdout=theirs,
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        ) as process,
    ):

        def press(keys, until=b""):
            os.write(ours, keys)
            return read_until(screen, until)

        try:
            yield process, press, ours
            process.wait(AMPLE)
        finally:
            process.kill()
        assert termios.tcgetattr(theirs) == settings


def test_an_editor_ctrl_c_and_resizing_work(tmp_path):
    path = program("busybox")
    is_static = subprocess.run(["ldd", path], capture_output=True, check=False).returncode
    if not (is_static and b"vi" in subprocess.check_output([path, "--list"]).split()):
        pytest.skip("needs a static busybox with vi")
    with open(path, "rb") as busybox:
        files = {
            "Dockerfile": "FROM agentenv/minimal\nCOPY --chmod=755 vi /bin/",
            "vi": busybox.read(),
        }
    with shell("--image", write_files(tmp_path, files)) as (process, press, terminal):
        press(b"", b"# ")
        press(b"vi note\r", b"\x1b[30;1H")  # its status line
        press(b"iedited\x1b", b"edited")
        press(b":wq\r", b"# ")
        press(b"tr a-z A-Z <note\r", b"EDITED")
        termios.tcsetwinsize(terminal, (40, 120))
        press(
            b"sh -c 'until [[ $(stty size) = *120 ]]; do :; done; echo $((6*7)); exec sleep 999'\r",
            b"42\r",
        )
        press(b"\x03", b"# ")
        press(b"exit $?\r")
    assert process.returncode == 130


def test_submitting_ends_a_task():
    with shell("--task", "list-files", "--seed", 3) as (process, press, _):
        press(b"", b"# ")
        press(b"sleep 999 & submit $(ls)\r", b"reward 1 with seed 3")
    assert process.returncode == 0


def test_each_of_a_tasks_steps_gets_a_terminal(tmp_path):
    with shell("--task", write_steps_task(tmp_path)) as (_, press, _):
        press(b"", b"# ")
        press(b"cp word out; submit\r", b"Add two.")
        press(b"", b"# ")
        press(b"submit\r", b"The mean of 2 is 0.5.")


def test_commands_can_still_be_steps():
    with shell("--steps") as (process, press, _):
        press(b"", b"agentenv# ")
        press(b"tty\r", b"not a tty")
        press(b"exit\r")
    assert process.returncode == 1


TASK = """
instruction = "Put the word in out."
setup = "mkdir -p /app/work; echo original >/app/work/conftest.py"
workdir = "/app/work"
verify = 'echo "got $(cat out) and $ANSWER"; test $(cat out) = $(cat /tests/word)'
tests = {word = "right"}
limits = {episode_timeout = 600}
"""


def recorded(tmp_path, *episodes, more="", task=None, backend="namespace", **options):
    """An action that is a list is a sandbox call. The episodes' ids are a, b and so on."""
    task = task or write_files(tmp_path / "word", {"task.toml": TASK + more})
    env = agentenv.make("Terminal-v0", tasks=task, backend=backend, **options)
    with agentenv.record(env, tmp_path / "run") as env:
        for name, actions in zip("abc", episodes, strict=False):
            env.reset(seed=5, options={"episode_id": name})
            for action in actions:
                env.step(action) if isinstance(action, str) else env.sandbox.exec(*action)
    return tmp_path / "run"


def replay(run, *flags, **options):
    return shell(run, "--shell", *flags, command="replay", **options)


WRONG = ["echo first >out", ["echo second >out"], ["echo third >out"], "echo wrong >out; submit 7"]


@pytest.mark.parametrize(
    ("flags", "word"),
    [
        (["--episode", 1], b"WRONG"),
        (["--id", "b", "--step", 1], b"FIRST"),
        (["--id", "b", "--call", 1], b"SECOND"),
        (["--id", "c"], b"UNFINISHED"),
    ],
)
def test_a_replay_opens_at_any_step_or_call(tmp_path, flags, word):
    run = recorded(tmp_path, ["echo right >out; submit"], WRONG, ["echo unfinished >out"])
    with replay(run, *flags) as (process, press, _):
        press(b"", b"# ")
        press(b"tr a-z A-Z <out; ls /tests/word || echo hid$((1+1))\r", word + b"\r\n")
        press(b"exit\r")
    assert process.returncode == 0


@pytest.mark.heavy_when_emulated
@pytest.mark.parametrize("more", ["", 'artifacts = ["/app/work"]'], ids=["shared", "separate"])
def test_a_replay_opens_where_the_verifier_runs(tmp_path, backend, more):
    run = recorded(
        tmp_path,
        ["echo x >/outside; echo x >conftest.py; rm /usr/bin/sleep", *WRONG],
        more=more,
        backend=backend,
    )
    with replay(run, "--grading", backend=backend) as (process, press, terminal):
        start = press(b"", b"verifier# ")
        assert b"reward 0, incorrect" in start
        assert (b"got wrong and 7" in start, b"difference" in start) == (True, False)
        seen = press(
            b"echo $(cat /tests/word) $(cat out conftest.py /outside) $AGENTENV_SEED.\r", b" 5."
        )
        assert (b"right wrong original 5." if more else b"right wrong x x 5.") in seen
        assert b"got wrong and 7" in press(b"verify\r", b"exited with 1.")
        press(b"cp /tests/word out; verify\r", b"exited with 0.")
        termios.tcsetwinsize(terminal, (40, 120))
        press(b"sh -c 'echo $((6*7)); exec sleep 999'\r", b"42\r")
        press(b"\x03", b"verifier# ")
        press(b"echo status $?\r", b"status 130")
        press(b"exit\r")
    assert process.returncode == 0


@pytest.mark.heavy
def test_the_grading_shell_has_the_verifier_of_the_tasks_step(tmp_path):
    actions = ["cp word out; submit", "submit"]
    run = recorded(tmp_path, actions, task=write_steps_task(tmp_path / "task"))
    for step, reward in (1, b"1"), (2, b'{"reward": 0,'):
        with replay(run, "--grading", "--step", step) as (_, press, _):
            press(b"", b"verifier# ")
            assert b"holds:\r\n" + reward in press(b"verify\r", b"exited with")
            press(b"exit\r")


@pytest.mark.slow
def test_the_grading_shell_of_a_row_has_the_work_and_the_hidden_tests(tmp_path, at_the_end):
    from agentenv.tasks.swe import packages

    at_the_end(packages.close)
    (path := tmp_path / "rows.jsonl").write_text(json.dumps(rows.bench(rows.image(tmp_path))))
    run = recorded(tmp_path, [[f"echo '# mine' >>{rows.SOURCE}"], "submit"], task=path)
    [file] = run.glob("episodes/*")
    assert "+# mine\n" in json.loads(file.read_text())["patch"]
    with replay(run, "--grading") as (_, press, _):
        assert f"failed: {rows.TESTS}::test_half".encode() in press(b"", b"verifier# ")
        press(f"tail -1 {rows.SOURCE} | tr a-z A-Z\r".encode(), b"# MINE")
        assert b"test_half - assert 1 == 1.5" in press(b"verify\r", b"exited with")
        press(b"exit\r")


def test_a_shell_says_what_it_lacks(tmp_path, capsys):
    run = recorded(tmp_path, ["echo right >out; submit"], WRONG)
    for flags, complaint in (
        ("--shell", "\nEpisode 1 (id b): word, seed 5, reward 0, incorrect\n"),
        ("--shell --id z", "no such episode"),
        ("--shell --id a", "needs a terminal"),
        ("--step 0", "need --shell"),
    ):
        assert main(["replay", str(run), *flags.split()]) == 1
        assert complaint in capsys.readouterr().err


@pytest.mark.heavy
def test_a_shell_outlasts_the_episodes_time_limit(tmp_path):
    run = recorded(tmp_path, WRONG[:1])
    (tmp_path / "word/task.toml").write_text(TASK.replace("600", "0.001"))
    with replay(run) as (_, press, _):
        press(b"", b"# ")
        press(b"tr a-z A-Z <out\r", b"FIRST")
        press(b"exit\r")
