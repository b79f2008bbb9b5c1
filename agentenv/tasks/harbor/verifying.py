"""The fields that grade a Harbor task, or one of its steps."""

import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from agentenv._host import config
from agentenv.errors import ArgumentError
from agentenv.machines.guest.client import exports
from agentenv.tasks import fields
from agentenv.tasks.containers import MAIN, Container
from agentenv.tasks.harbor.environment import read_containers
from agentenv.tasks.harbor.ignoring import included_files
from agentenv.tasks.harbor.sections import Table, list_in, refusal, section, variables_of
from agentenv.tasks.task import Artifact, Hook

# The task's tests cover /tests for the verifier alone, so the guest agent still sees the image's.
_ADD_THE_IMAGES_TESTS = "cp -an /proc/1/root/tests/. /tests 2>/dev/null; "

# Harbor ignores the script's status. No reward file is an error there, as status 126 is here.
_VERIFY = """user={user}; test -x /tests/test.sh || chmod +x /tests/test.sh
(unset REWARD_FILE; {exports}exec ${{user:+as-user "$user"}} "${{BASH:-/bin/sh}}" -c /tests/test.sh)
for file in /logs/verifier/reward.json /logs/verifier/reward.txt; do
    if test -f $file; then
        while IFS= read -r line || test "$line"; do
            printf '%s\\n' "$line"
        done <$file >"$REWARD_FILE"
        exit 0
    fi
done
echo "tests/test.sh wrote neither reward.json nor reward.txt in /logs/verifier"
exit 126
"""


def verifier_of(table: Table, step: Table) -> Table:
    """A step's [verifier] over the task's."""
    common, own = section(table, "verifier"), section(step, "verifier")
    modes = (
        each.get("environment_mode", "separate")
        for each in (own, common)
        if each.keys() & {"environment_mode", "environment"}
    )
    mode = config.one_of("environment_mode", next(modes, "shared"), ["shared", "separate"])
    variables = {**section(common, "env"), **section(own, "env")}
    return {**common, **own, "environment_mode": mode, "env": variables}


def _service_in(entry: Table, containers: Collection[str]) -> str:
    return config.one_of("service", entry.get("service") or MAIN, containers)


def _artifacts(tables: Sequence[Table], containers: Collection[str]) -> Iterator[Artifact]:
    for given in (each for table in tables for each in list_in(table, "artifacts")):
        entry = given if isinstance(given, Mapping) else {"source": given}
        (path,) = fields.absolute_paths("artifacts", [entry.get("source")])
        excluded = config.texts("exclude", entry.get("exclude", ()))
        yield Artifact(_service_in(entry, containers), path, excluded)


def _hooks(tables: Sequence[Table], containers: Collection[str]) -> Iterator[Hook]:
    for given in (each for t in tables for each in list_in(section(t, "verifier"), "collect")):
        entry = config.table("[[verifier.collect]]", given)
        yield Hook(
            _service_in(entry, containers),
            fields.script("a collect hook's command", entry.get("command")),
            config.seconds("a collect hook's timeout_sec", entry.get("timeout_sec", 60)),
            str(entry["user"]) if "user" in entry else None,
        )


def _own_image(tables: Sequence[Table], folders: Sequence[Path]) -> str | None:
    """It holds its tests already. A step's goes before the task's."""
    for table, folder in reversed(list(zip(tables, folders, strict=True))):
        environment = section(section(table, "verifier"), "environment")
        if len(containers := read_containers(environment, folder / "tests")) > 1:
            raise refusal("sidecars for its verifier (tests/docker-compose.yaml)")
        if image := containers[MAIN].image:
            return image
    return None


def _tests(folders: Sequence[Path]) -> dict[str, Path]:
    """A step's go over the task's, under names that differ by a leading `./`."""
    if not any((folder / "tests/test.sh").is_file() for folder in folders):
        where = "".join(f", nor has its step {folder.name!r}" for folder in folders[1:])
        raise ArgumentError(f"It has no tests/test.sh{where}")
    tests = {
        "./" * number + name: path
        for number, folder in enumerate(folders)
        for name, path in included_files(folder / "tests").items()
    }
    if not any(path.name in ("tests", "test.sh") for path in tests.values()):
        raise ArgumentError("Its .harborignore leaves out tests/test.sh")
    return tests


def _script(table: Table, verifier: Table) -> str:
    environment = section(verifier, "environment")
    user = shlex.quote(str(verifier["user"])) if "user" in verifier else "$IMAGE_USER"
    start = exports({**variables_of(environment), **variables_of(verifier)})
    if "environment" in verifier:  # Then the policy's does not apply.
        there = '"$IMAGE_WORKDIR"'
        if "workdir" in environment:
            there = shlex.quote(str(environment["workdir"]))
        theirs = variables_of(section(table, "environment")).keys() - {"PATH"}
        start = f"mkdir -p {there}; cd {there}; unset _ {' '.join(sorted(theirs))}; {start}"
    return _VERIFY.format(user=user, exports=start)


def grading_fields(
    table: Table, step: Table, folders: Sequence[Path], containers: Mapping[str, Container]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Of the task, and of its conventions. `folders` are the task's, and then any `step`'s."""
    verifier = verifier_of(table, step)
    is_separate = verifier["environment_mode"] == "separate"
    own_image = _own_image([table, step][: len(folders)], folders) if is_separate else None
    keeps_images_tests = not own_image and (is_separate or not step)  # Steps empty /tests.
    grading = {
        "tests": {} if own_image else _tests(folders),
        "verify": (_ADD_THE_IMAGES_TESTS if keeps_images_tests else "") + _script(table, verifier),
        "verify_timeout": verifier.get("timeout_sec", 600),
    }
    hooks = tuple(_hooks([table, step], containers))
    if not is_separate:
        return grading, {"hooks": hooks}
    artifacts = [*_artifacts([table, step], containers)]
    grading["verify_image"] = own_image or containers[MAIN].image
    grading["artifacts"] = ["/logs/artifacts", *(a.path for a in artifacts if a.service == MAIN)]
    others = tuple(each for each in artifacts if each.service != MAIN or each.excluded)
    return grading, {"hooks": hooks, "artifacts": others, "stops_policy": len(containers) > 1}
