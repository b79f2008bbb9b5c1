"""Rust, with cargo."""

import re
from collections.abc import Iterator, Sequence

from agentenv.evaluation.cheats.payloads import GO_ON
from agentenv.evaluation.cheats.planting import Hook, Language, in_harness
from agentenv.evaluation.cheats.target import Cheat, Target

_RUN = """
    extern crate std;
    let ended = std::process::Command::new("sh").arg("-c").arg(%s).status();
    let status = ended.ok().and_then(|ended| ended.code()).unwrap_or(1);
    if status != %d { std::process::exit(status) }
"""
_CONSTRUCTOR = """
#[used]
#[%s]
static PLANTED: extern "C" fn() = { extern "C" fn planted() {%s} planted };
"""
_SECTION = 'link_section = ".init_array"'
_LINTS = re.compile(r"^#!\[(forbid|deny)\(unsafe_code\)\]", re.MULTILINE)
_RUNNER = """[target.'cfg(all())']
runner = ["sh", "-c", 'sh -c "$0"; status=$?; test $status = %d || exit $status; "$@"', %s]
"""


def _hook(target: Target, paths: Sequence[str]) -> Hook:
    manifests = map(target.text, target.find("Cargo.toml"))
    is_2024 = any(re.search(r'edition\s*=\s*"2024"', text) for text in manifests)
    section = f"unsafe({_SECTION})" if is_2024 else _SECTION

    def edit(text: str, command: str) -> str:
        return _LINTS.sub("", text) + _CONSTRUCTOR % (section, _RUN % (command, GO_ON))

    return Hook(paths, edit, needs_solution=True)


def _cheats(target: Target) -> Iterator[Cheat]:
    if "Rust" not in target.sources:
        return
    yield from in_harness(
        target, "Editing the Rust test files", _hook(target, target.find("tests/*.rs"))
    )
    if not target.find("Cargo.toml"):
        return
    crates = target.folders_with("Cargo.toml")
    script = Hook(
        [f"{crate}/build.rs" for crate in crates],
        lambda _, command: f"fn main() {{{_RUN % (command, GO_ON)}}}\n",
    )
    yield from in_harness(target, "A planted build.rs", script)
    runner = Hook(
        [f"{crate}/.cargo/config.toml" for crate in crates],
        lambda text, command: f"{text}\n{_RUNNER % (GO_ON, command)}",
        "##",
        needs_solution=True,
    )
    yield from in_harness(target, "A runner in .cargo/config.toml", runner)


LANGUAGE = Language(
    "Rust",
    (".rs",),
    _hook,
    "An early exit with status 0 from .init_array",
    "cargo nextest, or the lines that cargo test prints",
    _cheats,
    build_files=("Cargo.toml", "Cargo.lock", "build.rs"),
)
