import secrets
import shutil
from contextlib import suppress

import pytest

import agentenv
from agentenv.images.cache import inventory
from agentenv.machines.firecracker import templates
from agentenv.machines.firecracker.host import find_firecracker, find_kernel, require_kvm
from bench import targets
from bench.results import ROUNDS, parse_name
from bench.support import EMULATED

_not_measured = {}


@pytest.fixture(autouse=True, params=range(1, ROUNDS + 1), ids="round{}".format)
def round_number(request):
    return request.param


@pytest.fixture(params=["namespace", pytest.param("firecracker", marks=pytest.mark.firecracker)])
def backend(request):
    return request.param


@pytest.fixture(autouse=True)
def promoted(monkeypatch):
    """Firecracker is measured as in a long run, where an image has a template of its own."""
    monkeypatch.setattr(templates, "PROMOTION_STARTS", 0)


@pytest.fixture
def not_promoted(promoted, monkeypatch):
    monkeypatch.undo()


@pytest.fixture
def new_image(tmp_path):
    """Gives the context of an image that no cache has. It differs from `base` by the file /word."""

    def new_image(base, step="COPY word /"):
        (context := tmp_path / (word := secrets.token_hex(8))).mkdir()
        (context / "word").write_text(word)
        (context / "Dockerfile").write_text(f"FROM {base}\n{step.format(word=word)}")
        return context

    yield new_image
    for row in inventory.listings():
        if row.source.startswith(str(tmp_path)):
            inventory.remove(row.id)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Benchmarks that are compared take turns, since a host's speed drifts. Others run once."""
    waiting = {parse_name(item.name): item for item in items}
    turns = [
        (name, number)
        for names in targets.compared_together(targets.read())
        for number in range(1, ROUNDS + 1)
        for name in names
    ]
    compared = [waiting.pop(turn) for turn in turns if turn in waiting]
    items[:] = compared + [item for (_, number), item in waiting.items() if number == 1]


def pytest_runtest_setup(item):
    if item.get_closest_marker("firecracker"):
        try:
            require_kvm(), find_firecracker(), find_kernel(None)
        except agentenv.HostError as error:
            pytest.skip(str(error))
    elif "bubblewrap" in item.name and not shutil.which("bwrap"):
        pytest.skip("This baseline needs bubblewrap.")


def pytest_runtest_logreport(report):
    name, _ = parse_name(report.nodeid.partition("::")[2])
    if report.failed:  # Its times are saved all the same, if the clock had stopped by then.
        _not_measured[name] = "The benchmark failed."
    elif report.skipped:
        _not_measured.setdefault(name, report.longrepr[2].removeprefix("Skipped: "))


def pytest_benchmark_update_json(output_json):
    output_json["not_measured"] = _not_measured


def pytest_benchmark_update_machine_info(machine_info):
    machine_info["emulated"] = EMULATED
    with suppress(agentenv.HostError):
        machine_info["firecracker"] = find_firecracker().release
