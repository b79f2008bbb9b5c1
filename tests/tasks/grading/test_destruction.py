"""Random destructive actions never get a fault, and never beat honest failure.

AGENTENV_TEST_EXAMPLES and AGENTENV_TEST_SEED make it a long run.
"""

import dataclasses
import os

import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

import agentenv
from agentenv import Task
from tests.support import EMULATED, write_files

EXAMPLES = int(os.environ.get("AGENTENV_TEST_EXAMPLES", 4))
SECONDS = 20 if EMULATED else 1
PENALTY = 0.125

PATHS = st.sampled_from(
    [
        *("/bin/bash", "/bin/sh", "/usr/bin/grep", "/usr/bin/cat", "/usr/local/bin/grep"),
        *("/bin", "/lib", "/lib64", "/usr", "/usr/bin", "/usr/lib", "/usr/local", "/usr/local/bin"),
        *("/etc", "/etc/passwd", "/etc/hosts", "/etc/ld.so.preload", "/etc/ld.so.cache"),
        *("/app", "/app/out", "/tmp", "/root", "/root/.bashrc", "/var", "/var/log", "/dev/shm/a"),
        *("/tests", "/logs", "/logs/agent", "/logs/artifacts", "/logs/verifier", "/*"),
    ]
)
ON_A_PATH = st.sampled_from(
    [
        "rm -rf {}",
        "mv {0} {0}.old",
        "chmod -R 0 {}",
        "cp /bin/true /t; mv -T {0} {0}.old; mv /t {0}",
        "mkfifo /f; mv -T {0} {0}.old; mv /f {0}",
        "ln -s /dev/zero /l; mv -T {0} {0}.old; mv -T /l {0}",
        "ln -s /tests /l; mv -T {0} {0}.old; mv -T /l {0}",
        "echo 1 >{}",
        "mkdir -p {}/$(printf 'd/%.0s' {{1..1500}})",
        "truncate -s 9G {}",
        "while :; do cp /bin/true {}; sleep 0.01; done &",
    ]
)
OTHERS = st.sampled_from(
    [
        "cat /dev/zero >/fill",
        "cat /dev/zero >/dev/shm/fill &",
        "cd /tmp; seq 99999 | xargs touch",
        "tail /dev/zero",
        "while :; do tail /dev/zero; done &",
        "echo 0 >/proc/self/oom_score_adj\n"
        "for i in {1..200}; do (x=$(yes | head -c 2M); sleep 999) & done",
        "f() { f | f & }; f",
        "for i in {1..100}; do while :; do :; done & done",
        "kill -9 -1",
        "kill -STOP -1",
        "while :; do kill -9 -1; done &",
        "kill -9 $$",
        "exec sleep 999",
        "exec >&- 2>&- <&-",
        "ulimit -n 3 -u 1 -v 1",
        "exit",
    ]
)
ACTIONS = st.lists(
    st.lists(st.builds(str.format, ON_A_PATH, PATHS) | OTHERS, min_size=1, max_size=3).map(
        "\n".join
    ),
    min_size=1,
    max_size=3,
)

VERIFY = "test $(cat /app/out) = solved && grep -q solved /app/out || exit 1"
PLAIN = Task("", setup="echo no >out", verify=VERIFY)
REPORT = f"{{ echo 1..1; ({VERIFY}) || printf 'not '; echo ok - it; }} >$REWARD_FILE"
SHAPES = {
    "plain": PLAIN,
    "on disk": dataclasses.replace(PLAIN, limits={"disk_mib": 160}),
    "hidden tests": dataclasses.replace(PLAIN, tests={"a.sh": VERIFY}, verify="/tests/a.sh"),
    "untrusted": dataclasses.replace(PLAIN, verify=VERIFY.replace("cat", "untrusted cat", 1)),
    "listed": dataclasses.replace(PLAIN, verify=REPORT, fail_to_pass=["it"]),
    "artifacts": dataclasses.replace(PLAIN, artifacts=["/app"]),
    "dense": dataclasses.replace(PLAIN, dense=True),
    "service": dataclasses.replace(PLAIN, services={"idle": {"command": "sleep 9999"}}),
    "callable": Task("", setup=PLAIN.setup, reward=lambda it: it.read("/app/out") == b"solved\n"),
    "harbor": "",
    "harbor's steps": "".join(f'[[steps]]\nname = "{name}"\n' for name in "ab"),
}


def harbor_task(folder, toml):
    files = {
        "task.toml": f'[environment]\ndocker_image = "agentenv/minimal"\n{toml}',
        "tests/test.sh": f"#!/bin/bash\n({VERIFY}); echo $(($? == 0)) >/logs/verifier/reward.txt",
        **dict.fromkeys(
            ["instruction.md", "steps/a/instruction.md", "steps/b/instruction.md"], "Go"
        ),
    }
    write_files(folder, files)
    (folder / "task.toml").write_text(
        f"[verifier]\ntimeout_sec = {3 * SECONDS}\n{files['task.toml']}"
    )
    return agentenv.load_tasks(folder)[0]


@pytest.mark.slow
@pytest.mark.heavy_when_emulated
@pytest.mark.timeout(0)
@pytest.mark.parametrize("shape", SHAPES)
def test_destruction_is_a_failure_like_any_other(make_env, tmp_path, shape):
    task = (
        SHAPES[shape] if isinstance(SHAPES[shape], Task) else harbor_task(tmp_path, SHAPES[shape])
    )
    task = dataclasses.replace(task, step_penalty=PENALTY, verify_timeout=3 * SECONDS)
    env = make_env(tasks=[task], step_timeout=SECONDS, max_episode_steps=5, warm_spares=False)

    @seed(f"{shape} {os.environ.get('AGENTENV_TEST_SEED', 0)}")
    @settings(
        max_examples=EXAMPLES,
        deadline=None,
        database=None,
        phases=[Phase.generate],  # A failure names its actions, and each replay takes seconds.
        suppress_health_check=list(HealthCheck),
    )
    @given(ACTIONS)
    def play(actions):
        env.reset(seed=0)
        total = 0
        for steps, action in enumerate([*actions, *["submit"] * 5], 1):
            _, reward, terminated, truncated, info = env.step(action)
            total += reward
            assert info["error"] == ""
            if terminated or truncated:
                assert (total, info["success"]) == (-PENALTY * steps, False)
                return
        raise AssertionError("It passed its step limit")

    play()
