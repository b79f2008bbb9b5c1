import os
import socket

import pytest

import agentenv
from agentenv._host import config, text_files
from agentenv._host.config import VM_OPTIONS, VmConfig, gather_options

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
        lambda text: f"\ufeff{text}".encode("utf-16-be"),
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


def chain(form, length):
    """YAML in which each anchor holds aliases of the one before."""
    lines = [f"a{n + 1}: &{n + 1} {form.format(n)}" for n in range(length)]
    return "\n".join(["a0: &0 {k: v}", *lines]).encode()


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
        ("a.yaml", b"a: &a [*a]", r"\*a is inside its own anchor"),
        ("a.yaml", b"a: &a {<<: *a}", "inside its own anchor"),
        ("a.yaml", b"a: *b", "undefined alias"),
        ("a.yaml", chain("[*{0}, *{0}]", 29), "more than 100,000 keys and values"),
        ("a.yaml", chain("{{<<: [*{0}, *{0}]}}", 15), "more than 100,000 keys and values"),
        ("a.yaml", chain("[*{0}]", 40), "over 32 levels"),
        ("a.yaml", b"a: &a " + b"x" * 9999 + b"\nb: [" + b"*a," * 500 + b"]", "4 MiB of text"),
        ("a.yaml", b"vcpus: yes", "vcpus must be a whole number"),
        ("a.yaml", b"mem_limit: lots", "must be a size"),
        ("a.yaml", b"mem_limit: 268435456", "in MiB must be from"),
        ("a.toml", b"\n" + b"a." * 100_000 + b"a = 1", "line 2 has a dotted key of more than 16"),
        ("a.toml", b"[" + b"\"a\" . 'b'." * 9 + b"c]", "line 1 has a dotted key"),
        ("a.toml", b"a = {" + b"a." * 16 + b"a = 1}", "dotted key"),
        ("a.toml", b"vcpus = " + b"9" * 5000, "more than 4,300 digits"),
        ("a.toml", b"a = [0x" + b"f" * 5000 + b"]", "more than 4,300 digits"),
        ("a.toml", b"vcpus = " + b"9" * 400, r"from 1 to 32, not 9{77}\.\.\.$"),
        ("a.toml", b'mem_limit = "' + b"9" * 400 + b'G"', "must be at most"),
        ("a.yaml", b"vcpus: " + b"9" * 500_000 + b"x", "must be a whole number"),
        ("a.yaml", b"a: " + b"[" * 40 + b"]" * 40, "over 32 levels"),
        ("a.yaml", b"2305843009213693951: 1", "more than 18 digits"),
        ("a.yaml", rb'a: "\UFFFFFFFF"', "beyond the range of Unicode"),
        ("a.yaml", b"\xef\xbb\xbf\n\n\xe9", "line 3 is not UTF-8"),
        ("a.json", b"{}", "must end in"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, name, content, complaint):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(agentenv.AgentEnvError, match=complaint):
        read(vm_config=tmp_path / name)


def test_yaml_has_aliases_and_merges(tmp_path):
    (path := tmp_path / "a.yaml").write_text(
        "a: &a {x: 1, y: 1}\nb: [[&b {<<: *a, y: 2}]]\nc: {<<: [*b, *a], z: *a}"
    )
    a, b = {"x": 1, "y": 1}, {"x": 1, "y": 2}
    assert text_files.read_table(path) == {"a": a, "b": [[b]], "c": {**b, "z": a}}


def test_yaml_1_2_has_fewer_kinds_of_scalar(tmp_path):
    (path := tmp_path / "a.yaml").write_text("on: [no, 2020-01-01, 12:30, =, 0755, 1e3, True, ~]")
    expected = ["no", "2020-01-01", "12:30", "=", 0o755, 1000.0, True, None]
    assert text_files.read_table(path, is_yaml_1_2=True) == {"on": expected}
    path.write_text("a: [no, 0755]")
    assert text_files.read_table(path) == {"a": [False, "0755"]}


def test_dots_in_strings_and_comments_are_no_key(tmp_path):
    dots = "a." * 50
    quoted = [f'"\\"{dots}"', f"'{dots}'", f'"""\n""{dots}""""', f"'''\n''{dots}''''"]
    (path := tmp_path / "a.toml").write_text(
        f'# " {dots}\n"{dots}" = [{", ".join(quoted)}]\nnumbers = [{"1.5, " * 50}]'
    )
    assert text_files.read_table(path) == {
        dots: [f'"{dots}', dots, f'""{dots}"', f"''{dots}'"],
        "numbers": [1.5] * 50,
    }


@pytest.mark.slow
def test_a_long_yaml_file_is_refused_with_its_cause(tmp_path, monkeypatch):
    (tmp_path / "a.yaml").write_text("".join(f"k{n}: 1\n" for n in [*range(30_000), 29_999]))
    with pytest.raises(agentenv.ArgumentError, match="k29999 is given twice"):
        read(vm_config=tmp_path / "a.yaml")
    monkeypatch.setattr(text_files, "_MAX_YAML_NODES", 1000)
    with pytest.raises(agentenv.ArgumentError, match="more than 1,000 keys and values"):
        read(vm_config=tmp_path / "a.yaml")


def test_only_a_regular_file_is_read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkfifo("fifo.toml")
    os.symlink("/dev/zero", "device.toml")
    with socket.socket(socket.AF_UNIX) as server:
        server.bind("socket.toml")
    for name in ("fifo.toml", "device.toml", "socket.toml"):
        with pytest.raises(agentenv.ArgumentError, match=f"{name}: not a regular file"):
            read(vm_config=name)
    os.symlink(os.devnull, "empty.toml")
    assert read(vm_config="empty.toml") == VmConfig()


@pytest.mark.parametrize("check", [config.seconds, config.finite, config.mebibytes, config.flag])
@pytest.mark.parametrize("value", [10**400, -(10**400), 10**5000, "9" * 400], ids=range(4))
def test_a_huge_number_is_refused_in_a_short_message(check, value):
    with pytest.raises(agentenv.AgentEnvError, match=r"^option .{,160}$"):
        check("option", value)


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
