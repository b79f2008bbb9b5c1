"""Looks a task's `fail_to_pass` and `pass_to_pass` tests up in a report."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from agentenv.tasks.grading.reports.cases import SEPARATOR, Case
from agentenv.tasks.grading.reports.junit import as_attribute

_NAMES_SHOWN = 3


def _as_in_junit(node_id: str) -> str:
    """pytest writes `a/b.py::C::test[x]` as the class `a.b.C` and the name `test[x]`."""
    address, bracket, parameters = node_id.partition("[")
    path, *names = address.split("::")
    return ".".join([path.removesuffix(".py").replace("/", "."), *names]) + bracket + parameters


def _as_listed(name: str) -> str:
    return name


def _with_spaces(name: str) -> str:
    return name.replace(SEPARATOR, " ").replace(" \u203a ", " ")


# Pairs of how to spell a listed name, and a name of a test. The first that finds any test decides.
_LOOKUPS: Sequence[tuple[Callable[[str], str], Callable[[Case], str]]] = (
    (_as_listed, lambda case: case.full_name),
    (_as_in_junit, lambda case: case.full_name),
    (_as_listed, lambda case: case.name),
    (_as_listed, lambda case: case.nested_name),
    (_as_listed, lambda case: f"{case.classname}.{case.name}"),
    (_as_listed, lambda case: f"{case.classname}::{case.name}"),  # Rust
    (_as_listed, lambda case: f"{case.classname}#{case.name}"),  # Maven
    (_as_listed, lambda case: f"{case.classname.rpartition('.')[2]}#{case.name}"),
    (_as_listed, lambda case: case.nested_name.partition(SEPARATOR)[2]),  # without its file
    (_as_listed, lambda case: case.name.rpartition(SEPARATOR)[2]),  # Vitest
    (_as_listed, lambda case: case.name.partition(" # ")[0]),  # without TAP's comment
    (_with_spaces, lambda case: case.full_name),  # Jest
    (_as_listed, lambda case: _with_spaces(case.nested_name)),  # nextest and Mocha
    (_as_listed, lambda case: case.name.replace("&quot;", '"')),  # Node 20 escapes it twice.
    (as_attribute, lambda case: case.full_name),
    (as_attribute, lambda case: case.name),
)


def _add(statuses: dict[str, str], name: str, status: str) -> None:
    """Tests can share a name, and one that fails in its teardown is reported twice."""
    if statuses.get(name, "passed") == "passed":
        statuses[name] = status


def statuses(cases: Sequence[Case], listed: Iterable[str] = ()) -> dict[str, str]:
    """Each listed test's status by the name in its list, and then the others' by their own."""
    found = dict.fromkeys(listed, "missing")
    sought, matched = list(found), set[int]()
    for spell, name_of in _LOOKUPS:
        if not (sought and cases):
            break
        spellings = list(map(spell, sought))
        wanted, seen = set(spellings), dict[str, str]()
        for index, name in enumerate(map(name_of, cases)):
            if name in wanted:
                _add(seen, name, cases[index].status)
                matched.add(index)
        found |= {name: seen[it] for name, it in zip(sought, spellings, strict=True) if it in seen}
        sought = [name for name in sought if found[name] == "missing"]

    others: dict[str, str] = {}
    for index, case in enumerate(cases):
        if index not in matched and not case.is_suite:
            _add(others, case.full_name, case.status)
    return found | others


def name_some(names: Sequence[str], tests: Mapping[str, str]) -> str:
    """The first few, each with its status."""
    shown = ", ".join(f"{name:.200} ({tests[name]})" for name in names[:_NAMES_SHOWN])
    more = len(names) - _NAMES_SHOWN
    return f"{shown} and {more:,} more" if more > 0 else shown
