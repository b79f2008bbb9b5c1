"""Does a job, and meets a fault at the first stage that no earlier run has reached.

    python -m tests.faults.victim JOB FAULT BACKEND DISK SEEN_FILE

A stage is a line of agentenv that changes a file or starts a process.
"""

import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

import agentenv

job, fault, backend, disk, seen_file = sys.argv[1:]
seen = set(Path(seen_file).read_text().splitlines())
EVENTS = {"os.mkdir", "os.rename", "os.link", "os.symlink", "os.truncate", "subprocess.Popen"}
PACKAGE = str(Path(agentenv.__file__).parent)
is_armed = fault != "none"


def strike(event, arguments):
    global is_armed
    is_write = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if not is_armed or not (is_write or event in EVENTS):
        return
    lines, frame = [], sys._getframe()
    while (frame := frame.f_back) and len(lines) < 2:  # With its caller, for shared helpers.
        if frame.f_code.co_filename.startswith(PACKAGE):
            lines.append(f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}")
    if not lines or (stage := " ".join(lines)) in seen:
        return
    if event == "os.mkdir" and os.path.exists(arguments[0]):
        return
    is_armed = False
    with open(seen_file, "a") as file:
        print(stage, file=file)
    if fault == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    with open(f"{disk}/filler", "wb", buffering=0) as filler, suppress(OSError):
        while True:
            filler.write(bytes(1 << 20))


try:
    if job == "save":
        with agentenv.Sandbox(backend=backend) as box:
            box.run("echo whole >/mark")
            if Path(disk, "saved").exists():
                agentenv.Snapshot.load(f"{disk}/saved")
            sys.addaudithook(strike)
            box.snapshot().save(f"{disk}/saved")
        options = {"snapshot": agentenv.Snapshot.load(f"{disk}/saved")}
    else:
        sys.addaudithook(strike)
        options = {"image": Path(seen_file).with_name("Dockerfile")} if job == "build" else {}
    with agentenv.Sandbox(
        backend=backend, mem_size_mib=None if job == "save" else 256, **options
    ) as box:
        assert box.run("cat /mark || echo whole").output.endswith("whole\n")
        assert box.run("test -e /mark").exit_code == (job == "start")
except agentenv.AgentEnvError as error:
    print(error)
    sys.exit(3)
