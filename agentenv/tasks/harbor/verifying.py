"""The fields that grade a Harbor task, or one of its steps."""

import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from agentenv._host import config
from agentenv.errors import ArgumentError
from agentenv.machines.guest.api import exports
from agentenv.tasks import fields
from agentenv.tasks.compose.fields import NOT_FOR_THE_POLICY
from agentenv.tasks.containers import MAIN, Container
from agentenv.tasks.harbor.environment import read_containers
from agentenv.tasks.harbor.ignoring import included_files
from agentenv.tasks.harbor.sections import Table, list_in, refusal, section, variables_of
from agentenv.tasks.scripts import IDLE_COMMAND
from agentenv.tasks.task import Artifact, Hook

# Fields of `Container`, with their keys. A verifier's own machine runs nothing but its script.
_NOT_FOR_A_VERIFIER = {
    **{key: key for key in ("entrypoint", "command", "volumes", "tmpfs", "extra_hosts")},
    **NOT_FOR_THE_POLICY,
    "dropped_capabilities": "cap_drop",
    "no_new_privileges": "no-new-privileges",
}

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


def _hooks(tables: Sequence[Table], containers: Mapping[str, Container]) -> Iterator[Hook]:
    for given in (each for t in tables for each in list_in(section(t, "verifier"), "collect")):
        entry = config.table("[[verifier.collect]]", given)
        yield Hook(
            service := _service_in(entry, containers),
            fields.script("a collect hook's command", entry.get("command")),
            config.seconds("a collect hook's timeout_sec", entry.get("timeout_sec", 60)),
            str(entry["user"]) if "user" in entry else containers[service].user,
        )


def own_container(table: Table, step: Table, folders: Sequence[Path]) -> Container | None:
    """A separate verifier's, whose image holds its tests. A step's goes before the task's."""
    if (verifier := verifier_of(table, step))["environment_mode"] != "separate":
        return None
    env = variables_of(section(verifier if "environment" in verifier else table, "environment"))
    for each, folder in reversed(list(zip([table, step], folders, strict=False))):
        environment = section(section(each, "verifier"), "environment")
        containers = read_containers(environment, folder / "tests", env)
        container, plain = containers[MAIN], Container(command=IDLE_COMMAND)
        needs = ["sidecars"] * (len(containers) > 1) + [
            key
            for field, key in _NOT_FOR_A_VERIFIER.items()
            if getattr(container, field) != getattr(plain, field)
        ]
        if needs:
            raise refusal(f"{needs[0]} for its verifier (tests/docker-compose.yaml)")
        if container.image:
            return container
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


def _script(table: Table, verifier: Table, main: Container, own: Container | None) -> str:
    """It starts with the policy's directory and variables, which may not apply."""
    container, environment = own or main, section(table, "environment")
    inherited = {**main.env, **variables_of(environment)}
    if has_section := "environment" in verifier:
        environment = section(verifier, "environment")
    variables = {**container.env, **variables_of(environment)}
    start = exports({**(variables if own or has_section else {}), **variables_of(verifier)})
    if own or has_section:
        folder = environment.get("workdir") or (own and own.workdir)
        there = shlex.quote(str(folder)) if folder else '"$IMAGE_WORKDIR"'
        theirs = shlex.join(sorted(inherited.keys() - {"PATH"}))
        start = f"mkdir -p {there}; cd {there}; unset _ {theirs}; {start}"
    user = verifier.get("user", container.user)
    user = "$IMAGE_USER" if user is None else shlex.quote(str(user))
    return _VERIFY.format(user=user, exports=start)


def grading_fields(
    table: Table,
    step: Table,
    folders: Sequence[Path],
    containers: Mapping[str, Container],
    own: Container | None,
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Of the task, and of its conventions. `folders` are the task's, and then any `step`'s."""
    verifier = verifier_of(table, step)
    is_separate = verifier["environment_mode"] == "separate"
    keeps_images_tests = not own and (is_separate or not step)  # Steps empty /tests.
    script = _script(table, verifier, containers[MAIN], own)
    grading = {
        "tests": {} if own else _tests(folders),
        "verify": (_ADD_THE_IMAGES_TESTS if keeps_images_tests else "") + script,
        "verify_timeout": verifier.get("timeout_sec", 600),
    }
    hooks = tuple(_hooks([table, step], containers))
    if not is_separate:
        return grading, {"hooks": hooks}
    artifacts = [*_artifacts([table, step], containers)]
    grading["verify_image"] = (own or containers[MAIN]).image
    grading["artifacts"] = ["/logs/artifacts", *(a.path for a in artifacts if a.service == MAIN)]
    others = tuple(each for each in artifacts if each.service != MAIN or each.excluded)
    return grading, {"hooks": hooks, "artifacts": others, "stops_policy": len(containers) > 1}
