"""The built-in terminal tasks."""

import functools
import tomllib
from pathlib import Path

from agentenv.tasks.start import SYSTEM
from agentenv.tasks.task import Task

_FOLDER = Path(__file__).with_name("builtin")


@functools.cache
def builtin_tasks() -> tuple[Task, ...]:
    """The default tasks of `Terminal-v0`, from the easiest to the hardest."""
    prelude = (_FOLDER / "prelude.sh").read_text("utf-8")
    prints = (_FOLDER / "prints.sh").read_text("utf-8")
    tasks = []
    for path in sorted(_FOLDER.glob("*.toml")):
        for name, fields in tomllib.loads(path.read_text("utf-8")).items():
            # Set-up and verifier both derive the facts from the seed, so that the verifier need
            # not believe any file that the policy could have changed.
            facts = prelude + fields["facts"]
            # A verifier that mentions `untrusted` gets a root of its own, which takes time.
            helpers = prints if "prints " in fields["verify"] else ""
            task = Task(
                name=name,
                instruction=" ".join(fields["instruction"].split()),
                setup=f"{facts}\nset -e\n{fields['setup']}",
                verify=f"{facts}\n{helpers}{fields['verify']}",
                solution=fields["solution"].strip(),
                read_only=SYSTEM,
            )
            tasks.append(task)
    return tuple(tasks)
