"""Looks a task's `fail_to_pass` and `pass_to_pass` tests up in a report."""

from collections.abc import Iterable, Mapping, Sequence

from agentenv.tasks.grading.reports import Case

_NAMES_SHOWN = 3


def _as_in_junit(node_id: str) -> str:
    """pytest writes `a/b.py::C::test[x]` as the class `a.b.C` and the name `test[x]`."""
    address, bracket, parameters = node_id.partition("[")
    path, *names = address.split("::")
    return ".".join([path.removesuffix(".py").replace("/", "."), *names]) + bracket + parameters


def _worst(cases: Iterable[Case]) -> str:
    """Tests can share a name, and one that fails in its teardown is reported twice."""
    return next((case.status for case in cases if case.status != "passed"), "passed")


def statuses(cases: Sequence[Case], listed: Iterable[str] = ()) -> dict[str, str]:
    """Each listed test's status by the name in its list, and then the others' by their own."""
    by_full_name: dict[str, list[Case]] = {}
    by_name: dict[str, list[Case]] = {}
    for case in cases:
        by_full_name.setdefault(case.full_name, []).append(case)
        by_name.setdefault(case.name, []).append(case)

    found: dict[str, str] = {}
    matched: set[str] = set()
    for name in listed:
        matches = (
            by_full_name.get(name) or by_full_name.get(_as_in_junit(name)) or by_name.get(name)
        )
        found[name] = _worst(matches) if matches else "missing"
        matched.update(case.full_name for case in matches or ())
    return found | {
        name: _worst(same) for name, same in by_full_name.items() if name not in matched
    }


def name_some(names: Sequence[str], tests: Mapping[str, str]) -> str:
    """The first few, each with its status."""
    shown = ", ".join(f"{name:.200} ({tests[name]})" for name in names[:_NAMES_SHOWN])
    more = len(names) - _NAMES_SHOWN
    return f"{shown} and {more:,} more" if more > 0 else shown
