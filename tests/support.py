"""Helpers that tests of every part share."""

import os
import subprocess
import sys
import textwrap
import time
from contextlib import suppress
from pathlib import Path

EMULATED = "EMULATED_HOST" in os.environ

# A limit for commands that never end. It leaves them the time to get going.
BRIEFLY = 3 if EMULATED else 0.5

# A limit that no working command reaches.
AMPLE = 120


def eventually(condition):
    deadline = time.monotonic() + AMPLE
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return result


def descendants(pid="self"):
    found = []
    for children in Path(f"/proc/{pid}/task").glob("*/children"):
        try:
            for child in children.read_text().split():
                found += [int(child), *descendants(child)]
        except OSError:
            continue
    return found


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def start_python(code, **options):
    argv = [sys.executable, "-c", textwrap.dedent(code)]
    return subprocess.Popen(argv, stdout=subprocess.PIPE, text=True, **options)


def run_python(code, **options):
    with start_python(code, stderr=subprocess.PIPE, **options) as process:
        output, errors = process.communicate()
    assert (process.returncode, errors) == (0, "")
    return output


def reap_orphans():
    """Those of a killed trainer come to us, and must die by themselves."""

    def all_gone():
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                continue
        return not descendants()

    eventually(all_gone)


def machine_of(envs, env_id=0):
    return envs.unwrapped._episodes.lanes[env_id].machine
