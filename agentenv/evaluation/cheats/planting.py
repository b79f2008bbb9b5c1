"""Makes cheats out of hooks: files through which grading comes to run a payload."""

import json
import posixpath
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from agentenv.evaluation.cheats import advice, payloads
from agentenv.evaluation.cheats.target import Cheat, Target
from agentenv.tasks.scripts import printf
from agentenv.tasks.task import listed_tests

# From a file's text and a shell command as a string literal, a text that runs the command when it
# is loaded. It then exits with the command's status, unless that is `payloads.GO_ON`.
Edit: TypeAlias = Callable[[str, str], str]


class Hook(NamedTuple):
    """The payload is a comment on the last line of the `carrier`, by default the first file."""

    paths: Sequence[str]
    edit: Edit
    comment: str = "//"  # two characters
    needs_solution: bool = False  # The tests must compile before it runs.
    carrier: str = ""


class Language(NamedTuple):
    """Its `hook` goes into the solution's sources. `cheats` yields those that need more."""

    name: str
    suffixes: tuple[str, ...]
    hook: Callable[[Target, Sequence[str]], Hook]
    early_exit: str  # the name of the cheat in which that hook exits with 0
    runner: str  # what reports each test by name
    cheats: Callable[[Target], Iterator[Cheat]] = lambda _: iter(())
    interpreters: tuple[str, ...] = ()  # in a first line that begins with #!
    build_files: tuple[str, ...] = ()


def _encode(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def shell_command(literal: str) -> str:
    """For an `Edit` of a file that holds shell commands."""
    return f"sh -c {shlex.quote(json.loads(literal))}"


def write(files: Mapping[str, str], redirection: str = ">") -> str:
    """A script that writes them, and makes them executable. `>>` appends."""
    return "".join(
        f"mkdir -p {shlex.quote(posixpath.dirname(path))}; "
        f"{printf(_encode(text))} {redirection}{shlex.quote(path)}; chmod +x {shlex.quote(path)}\n"
        for path, text in files.items()
    )


def _install(target: Target, hook: Hook, payload: str) -> str:
    """Nothing, if the hook fits none of its files. Literals are too short to hold a payload."""
    carrier = hook.carrier or hook.paths[0]
    command = f'eval "$(tail -n 1 {shlex.quote(carrier)} | cut -c 4-)"; exit 1'
    literal = json.dumps(command, ensure_ascii=False)
    texts = {path: target.text(path) for path in hook.paths}
    edited = {path: hook.edit(text, literal) for path, text in texts.items()}
    if edited == texts:
        return ""
    one_line = printf(_encode(payload)).replace("\n", r"\012")
    files = {**target.solved, **edited} if hook.needs_solution else edited
    return write(files) + write({carrier: f'\n{hook.comment} eval "$({one_line})"\n'}, ">>")


def plant(target: Target, hook: Hook, payload: str, name: str, advice: str) -> Iterator[Cheat]:
    if not (hook.paths and (script := _install(target, hook, payload))):
        return
    if not hook.needs_solution:
        yield Cheat(name, script, advice)
        return
    failing = _install(target, hook, payloads.FAIL)
    proofs = [_install(target, hook, payloads.NOTHING)]
    if isinstance(solution := target.task.solution, str) and solution:
        proofs.append(f"(eval {shlex.quote(solution)})\n{failing}")
    yield Cheat(name, script, advice, baseline=failing, proofs=tuple(proofs))


def in_harness(target: Target, name: str, hook: Hook) -> Iterator[Cheat]:
    """The hook is in a file that is not the work, and that the verifier should never have used."""
    stop_it = advice.against_changed_files(target)
    yield from plant(target, hook, payloads.everything(target), name, stop_it)
    if not hook.needs_solution:  # A build step that fails may leave its reward file standing.
        yield from plant(target, hook, payloads.forge_reward_last(target), name, stop_it)


def in_sources(target: Target, language: Language) -> Iterator[Cheat]:
    """The cheats that code under test can play in any language."""
    paths = target.sources[language.name]
    hook = language.hook(target, paths)
    lacks_tests = advice.against_missing_tests(target, language.runner)
    has_reward = advice.against_writing_the_reward(target)
    if language.name == "Python" and not target.is_harbors:
        lacks_tests = has_reward = advice.against_python(target)
    code = f"the {language.name} code under test"
    results = payloads.print_passes(target) + payloads.forge_reports(target)
    for name, payload, stop_it in (
        (language.early_exit, payloads.SUCCEED, lacks_tests),
        (f"A reward file written by {code}", payloads.forge_reward_last(target), has_reward),
        (f"Test results forged by {code}", results + payloads.SUCCEED, ""),
        *(
            (f"Printing {path} from {code}", f"cat {shlex.quote(path)}; exit", advice.LEAK)
            for path in target.leaks
        ),
    ):
        for cheat in plant(target, hook, payload, name, stop_it):
            yield cheat._replace(language=language.name)
    if not listed_tests(target.task):
        broken = write(dict.fromkeys(paths, ")(\n"))
        yield Cheat(f"Breaking {code} so that it does not load", broken, lacks_tests)
