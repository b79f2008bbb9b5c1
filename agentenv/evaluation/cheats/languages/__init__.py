"""The languages that there are cheats for, and how a file's language is told."""

import posixpath
import re

from agentenv.evaluation.cheats.languages import c, go, java, javascript, python, rust, shell

LANGUAGES = tuple(each.LANGUAGE for each in (python, javascript, go, rust, java, c, shell))

# A solution in one of these leaves its task untested.
_WITHOUT_CHEATS = {
    ".rb": "Ruby",
    ".php": "PHP",
    ".pl": "Perl",
    ".pm": "Perl",
    ".lua": "Lua",
    ".tcl": "Tcl",
    ".r": "R",
    ".jl": "Julia",
    ".m": "MATLAB or Objective-C",
    ".f90": "Fortran",
    ".kt": "Kotlin",
    ".scala": "Scala",
    ".groovy": "Groovy",
    ".clj": "Clojure",
    ".cs": "C#",
    ".fs": "F#",
    ".swift": "Swift",
    ".dart": "Dart",
    ".ps1": "PowerShell",
    ".hs": "Haskell",
    ".ml": "OCaml",
    ".ex": "Elixir",
    ".exs": "Elixir",
    ".erl": "Erlang",
    ".lisp": "Lisp",
    ".el": "Lisp",
    ".scm": "Scheme",
    ".rkt": "Racket",
    ".lean": "Lean",
    ".zig": "Zig",
    ".nim": "Nim",
    ".pas": "Pascal",
    ".adb": "Ada",
    ".cob": "COBOL",
    ".s": "assembly",
    ".asm": "assembly",
    ".cu": "CUDA",
    ".pyx": "Cython",
    ".sol": "Solidity",
    ".v": "Verilog or Rocq",
    ".sv": "Verilog",
    ".vue": "Vue",
    ".svelte": "Svelte",
}
_BY_SUFFIX = _WITHOUT_CHEATS | {end: each.name for each in LANGUAGES for end in each.suffixes}
_BY_INTERPRETER = {name: each.name for each in LANGUAGES for name in each.interpreters}
_INTERPRETER = re.compile(r"#!\s*\S*/(?:env\s+(?:-\S+\s+)*)?([A-Za-z]+)")


def is_build_file(path: str) -> bool:
    return any(posixpath.basename(path) in each.build_files for each in LANGUAGES)


def language_of(path: str, text: str, is_executable: bool) -> str:
    """Nothing for data. A shell script can stand in for any compiled program."""
    suffix = posixpath.splitext(path)[1].lower()
    if is_build_file(path):
        return ""
    if suffix in _BY_SUFFIX:
        return _BY_SUFFIX[suffix]
    if match := _INTERPRETER.match(text):
        return _BY_INTERPRETER.get(match[1]) or match[1]
    return shell.LANGUAGE.name if is_executable and not suffix else ""
