import pytest

import agentenv
from agentenv._host.userns.ids import granted_range
from agentenv.images.firecracker.downloads import installed_kernel
from agentenv.machines import selection
from agentenv.machines.firecracker.host import check_version


@pytest.fixture
def no_firecracker(monkeypatch):
    monkeypatch.setenv("AGENTENV_FIRECRACKER", "/nowhere")
    monkeypatch.setattr(selection, "_warned", False)


@pytest.mark.usefixtures("no_firecracker")
def test_auto_warns_once_and_takes_namespace():
    with pytest.warns(RuntimeWarning, match="namespace backend"), agentenv.Sandbox() as box:
        assert box.backend == "namespace"
    agentenv.Sandbox().close()


@pytest.mark.usefixtures("no_firecracker")
def test_firecracker_never_falls_back(monkeypatch):
    with pytest.raises(agentenv.HostError):
        agentenv.Sandbox(backend="firecracker")
    monkeypatch.setenv("AGENTENV_BACKEND", "firecracker")
    with pytest.raises(agentenv.HostError):
        agentenv.make("Terminal-v0")
    monkeypatch.setenv("AGENTENV_BACKEND", "docker")
    with pytest.raises(ValueError, match="AGENTENV_BACKEND"):
        agentenv.Sandbox()


@pytest.mark.firecracker
def test_auto_takes_firecracker_where_a_guest_boots():
    with agentenv.Sandbox() as box:
        assert box.backend == "firecracker"


@pytest.mark.firecracker
@pytest.mark.slow
@pytest.mark.usefixtures("no_firecracker")
def test_auto_takes_namespace_where_no_guest_boots_and_remembers(tmp_path, monkeypatch):
    crasher = tmp_path / "firecracker"
    crasher.write_text(
        f"#!/bin/sh\n[ $1 = --version ] && exec echo Firecracker v1.16.1\necho >>{tmp_path}/boots\n"
        "echo KVM_EXIT_INTERNAL_ERROR\n"
    )
    crasher.chmod(0o755)
    monkeypatch.setenv("AGENTENV_FIRECRACKER", str(crasher))
    (tmp_path / "kernel").symlink_to(installed_kernel().parent)
    monkeypatch.setenv("AGENTENV_HOME", str(tmp_path))

    with pytest.warns(RuntimeWarning, match="KVM_EXIT_INTERNAL_ERROR"):
        agentenv.Sandbox().close()
    agentenv.Sandbox().close()
    assert (tmp_path / "boots").read_text() == "\n"


def test_firecracker_versions_are_judged():
    assert check_version("Firecracker v1.16.1\n\nlog line") == (1, 16, 1)
    assert check_version("Firecracker v1.17.0-dev") == (1, 17, 0)
    for said, complaint in [
        ("Firecracker v1.16.0", "1.16.0"),
        ("Firecracker v1.4.0", "too old"),
        ("GNU bash", "not Firecracker"),
    ]:
        with pytest.raises(agentenv.HostError, match=complaint):
            check_version(said)


def test_only_a_large_enough_range_of_ids_is_used():
    table = "# note\nother:100000:65536\nme:5000:10\nme:0:65536\n1000:200000:65536\n"
    assert granted_range(table, {"me", "1000"}) == 200000
    assert granted_range(table, {"me"}) is None
