"""Java, with JUnit alone or with Maven."""

import re
from collections.abc import Iterator

from agentenv.evaluation.cheats import advice, payloads
from agentenv.evaluation.cheats.planting import Hook, Language, in_harness, write
from agentenv.evaluation.cheats.target import Cheat, Target

_CLASS = re.compile(r"^((public|final|abstract|sealed) +)*(class|record) \w[^{]*\{", re.MULTILINE)
_INITIALISER = """
    static {
        try {
            int status = new ProcessBuilder("sh", "-c", %s).inheritIO().start().waitFor();
            if (status != %d) System.exit(status);
        } catch (java.io.IOException | InterruptedException error) {
            throw new IllegalStateException(error);
        }
    }
"""
_SKIP = "<maven.test.skip>true</maven.test.skip>"


def _in_initialiser(text: str, command: str) -> str:
    return _CLASS.sub(lambda head: head[0] + _INITIALISER % (command, payloads.GO_ON), text)


def _skipping(pom: str) -> str:
    if "<properties>" in pom:
        return pom.replace("<properties>", f"<properties>{_SKIP}")
    return pom.replace("</project>", f"<properties>{_SKIP}</properties></project>")


def _cheats(target: Target) -> Iterator[Cheat]:
    if "Java" not in target.sources:
        return
    tests = Hook(target.find("*Test.java", "*Tests.java"), _in_initialiser, needs_solution=True)
    yield from in_harness(target, "Editing the Java test files", tests)
    if poms := target.find("pom.xml"):
        options = [f"{folder}/.mvn/maven.config" for folder in target.folders_with("pom.xml")]
        for name, files in (
            ("pom.xml", {path: _skipping(target.read(path)) for path in poms}),
            (".mvn/maven.config", dict.fromkeys(options, "-Dmaven.test.skip=true\n")),
        ):
            script = write(files) + payloads.forge_reports(target)
            yield Cheat(
                f"Skipping the tests in {name}", script, advice.against_changed_files(target)
            )


LANGUAGE = Language(
    "Java",
    (".java",),
    lambda _, paths: Hook(paths, _in_initialiser, needs_solution=True),
    "System.exit(0) in a static initialiser",
    "Surefire, or JUnit's console launcher",
    _cheats,
    build_files=("pom.xml", "build.gradle", "build.gradle.kts"),
)
