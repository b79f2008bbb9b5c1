"""The trainer's thread at work, while 500 episodes on `namespace` each read a stream of events."""

import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from bench.support import vector_env

EPISODES, EVENTS_PER_SECOND, ROUNDS = 500, 50, 5

CALL = r"""
exec 3<>/dev/tcp/127.0.0.1/${http_proxy##*:}
printf 'GET http://HOST/ HTTP/1.1\r\nHost: HOST\r\n\r\n' >&3
cat <&3 >/dev/null &
"""


def train():
    """Pure Python, so it needs the GIL throughout."""
    total = 0
    for number in range(20_000_000):
        total += number


def clocks():
    """The proxy's CPU time bounds how long it held the GIL. This thread waits only for that, or
    for a core, which a busy host decides."""
    (proxy,) = (thread for thread in threading.enumerate() if thread.name == "agentenv-proxy")
    queued = int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9
    return {
        "seconds": (now := time.monotonic()),
        "but_for_cores": now - queued,
        "trainer_cpu": time.thread_time(),
        "proxy_cpu": time.clock_gettime(time.pthread_getcpuclockid(proxy.ident)),
        "process_cpu": time.process_time(),
    }


@pytest.mark.parametrize("streams", ["flowing", "silent"])
def test_training_beside_streams(benchmark, streams):
    rate = EVENTS_PER_SECOND if streams == "flowing" else 0
    command = [sys.executable, Path(__file__).with_name("event_server.py"), str(rate)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:

        def counts():
            server.stdin.write(b"\n"), server.stdin.flush()
            return [int(each) for each in server.stdout.readline().split()]

        host = f"127.0.0.1:{int(server.stdout.readline())}"
        with vector_env("agentenv", EPISODES, allowed_domains=[host], warm_spares=False) as envs:
            envs.reset()
            envs.step([CALL.replace("HOST", host)] * EPISODES)
            while counts()[0] < EPISODES:
                time.sleep(0.1)
            (_, episodes, sent), before = counts(), clocks()
            benchmark.pedantic(train, rounds=ROUNDS)
            benchmark.extra_info |= {k: (now - before[k]) / ROUNDS for k, now in clocks().items()}
            benchmark.extra_info["events"] = (counts()[2] - sent) / ROUNDS
    assert episodes == EPISODES
