import pytest

import agentenv
from agentenv.config import VM_OPTIONS, VmConfig, gather_options

TOML = 'vcpus = 2\nmem_size_mib = "2G"\nrootfs = "disque dûr.ext4"\n'
YAML = "cpu_limit: 2\nmem_limit: 2048\nrootfs: disque dûr.ext4\n"


def read(**arguments):
    return VmConfig.take_from(gather_options(arguments, VM_OPTIONS))


@pytest.mark.parametrize(("name", "text"), [("vm.toml", TOML), ("vm.YML", YAML)])
@pytest.mark.parametrize(
    "save",
    [
        str.encode,
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.rstrip().encode("utf-16"),
    ],
)
def test_files_as_people_save_them_read_alike(tmp_path, name, text, save):
    path = tmp_path / "my files" / name
    path.parent.mkdir()
    path.write_bytes(save(text))
    expected = VmConfig(vcpus=2, mem_size_mib=2048, rootfs=path.with_name("disque dûr.ext4"))
    assert read(vm_config=path) == read(config={"vm_config": str(path)}) == expected


@pytest.mark.parametrize("size", [256, 256.0, "256", "256MiB", "256 mb", "256Mi", "0.25G"])
def test_sizes_read_alike(size):
    assert read(mem_size_mib=size).mem_size_mib == 256


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("a.toml", b"vcpu = 1", r"'vcpu' in .*a\.toml; did you mean 'vcpus'"),
        ("a.toml", b"vcpus = ", r"a\.toml: Invalid value"),
        ("a.toml", b"\n# caf\xe9", "line 2 is not UTF-8"),
        ("a.toml", b"a = " + b"[" * 5000, "nested too deeply"),
        ("a.yaml", b"#" * (2 << 20), "larger than 1 MiB"),
        ("a.yaml", b"- 1", "keys and values"),
        ("a.yaml", b"vcpus: 1\nvcpus: 2", "vcpus is given twice"),
        ("a.yaml", b"vcpus: 1\ncpu_limit: 2", "vcpus is given twice"),
        ("a.yaml", b"a: &a [1]\nb: *a", "aliases"),
        ("a.yaml", b"vcpus: yes", "vcpus must be a whole number"),
        ("a.yaml", b"mem_limit: lots", "must be a size"),
        ("a.yaml", b"mem_limit: 268435456", "in MiB must be from"),
        ("a.json", b"{}", "must end in"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, name, content, complaint):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(agentenv.AgentEnvError, match=complaint):
        read(vm_config=tmp_path / name)


def test_an_option_in_both_the_arguments_and_the_file_raises():
    with pytest.raises(ValueError, match="vcpus is given twice"):
        read(vcpus=1, vm_config={"vcpus": 1})


@pytest.mark.slow
@pytest.mark.heavy_when_emulated
def test_a_machine_gets_what_its_file_asks_for(backend, tmp_path):
    (tmp_path / "vm.yaml").write_text(f"backend: {backend}\nvcpus: 2\nmem_size_mib: 384MiB\n")
    with agentenv.Sandbox(vm_config=tmp_path / "vm.yaml") as box:
        assert box.backend == backend
        assert 128 < int(box.run("df -m --output=size / | tail -n 1").output) <= 192
        if backend == "firecracker":
            assert box.run("nproc").output == "2\n"
