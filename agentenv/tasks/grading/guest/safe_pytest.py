"""The verifier's command `safe-pytest [ARGUMENT...]`. It runs on any Python from 3.6.

pytest runs as the policy does, where it cannot reach the reward file, and says how each test went.
This process imports none of the policy's code, and writes the report.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile

# These are the verifier's alone. An empty PYTHONPATH lets nothing stand in for pytest itself.
_PRIVATE = ("AGENTENV_SEED", "ANSWER", "HOME", "REWARD_FILE", "TMPDIR")
_EMPTIED = ("PYTHONPATH", "PYTHONSAFEPATH")

_OPTIONS = ("-q", "--tb=short", "--rootdir=.", "--continue-on-collection-errors")


def run_pytest(arguments: "list[str]") -> "list[bytes]":
    """Returns the lines that it wrote for us."""
    with open(os.path.join(os.path.dirname(__file__), "pytest_process.py")) as file:
        source = file.read()
    variables = [f"{name}={value}" for name, value in os.environ.items() if name not in _PRIVATE]
    variables += [f"{name}=" for name in _EMPTIED]
    paths = [path for path in os.environ.get("PYTHONPATH", "").split(":") if path != "/tests"]
    command = [sys.executable, "-c", source, source, ":".join(paths), *_OPTIONS, *arguments]
    with tempfile.TemporaryFile() as events:
        subprocess.call(["untrusted", "env", *variables, *command], stdout=events)
        events.seek(0)
        return events.read(1 << 26).splitlines()


def read_statuses(lines: "list[bytes]") -> "dict[str, str]":
    """Raises ValueError or TypeError unless they are those of a whole, honest run."""
    events = [json.loads(line) for line in lines]
    if not events or events[-1][0] is not None:
        raise ValueError("pytest ended before it had run all the tests")
    if events.pop()[1] == "passed":
        raise ValueError(
            "a test that can only fail has passed, so the test runner has been patched"
        )
    statuses: dict[str, str] = {}
    for name, status in events:
        if statuses.get(name) in (None, "passed"):
            statuses[name] = status
    if not statuses:
        raise ValueError("pytest found no test")
    return statuses


def copy_over(source: str, target: str) -> None:
    """Whatever is in the way goes. The copies belong to the working directory's owner."""
    is_folder = os.path.isdir(source) and not os.path.islink(source)
    if not (is_folder and os.path.isdir(target)):
        if os.path.isdir(target) and not os.path.islink(target):
            shutil.rmtree(target)
        elif os.path.lexists(target):
            os.remove(target)
        if is_folder:
            os.mkdir(target)
        else:
            shutil.copy(source, target, follow_symlinks=False)
        owner = os.stat(".")
        os.lchown(target, owner.st_uid, owner.st_gid)
    for name in os.listdir(source) if is_folder else ():
        copy_over(os.path.join(source, name), os.path.join(target, name))


def main(arguments: "list[str]") -> int:
    if os.path.isdir("/tests"):
        copy_over("/tests", ".")
    arguments = [re.sub(r"^/tests(?=/|$)", ".", argument) for argument in arguments]
    try:
        statuses = read_statuses(run_pytest(arguments))
    except (LookupError, TypeError, ValueError) as error:
        print(f"\nsafe-pytest: {error}")
        return 1
    tests = [{"name": name, "status": status} for name, status in statuses.items()]
    summary = {"tests": len(tests), "passed": list(statuses.values()).count("passed")}
    with open(os.environ["REWARD_FILE"], "w") as file:
        json.dump({"results": {"summary": summary, "tests": tests}}, file, separators=(",", ":"))
    return int(summary["passed"] < summary["tests"])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
