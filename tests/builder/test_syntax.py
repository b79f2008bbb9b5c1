"""How a Dockerfile's text and a build's flags are read. Nothing here needs a machine."""

import stat

import pytest

import agentenv
from agentenv.builder import build
from agentenv.builder.dockerfile import parse
from agentenv.builder.modes import changed_mode, read_chmod
from agentenv.builder.options import MAX_SECRET_BYTES, BuildOptions, parse_secret


def test_a_shift_starts_no_here_document():
    cases = {
        "cat << EOF >$((1 << 2))": [("EOF", True)],
        "echo $(( (1 <<2) << $((3 << 4)) )); ((a <<= 1)); cat <<- 'EOF'": [("EOF", False)],
        "((cd /; cat << EOF ) | cat)": [("EOF", True)],
        """echo '((' "a << b"; cat 3<< E"O"F && echo '))'""": [("EOF", False)],
        r"cat <<\EOF": [("EOF", True)],
        "cat <<< EOF": [],
    }
    found = {line: parse(f"RUN {line}\nEOF")[0].heredocs for line in cases}
    assert {k: [(each.name, each.expands) for each in v] for k, v in found.items()} == cases


def test_only_a_single_backslash_continues_a_line():
    source = "\n".join([r"RUN a\\", r"RUN b\\\ ", "RUN c\\ ", "\\", r"d\\", "RUN e"])
    assert [each.text for each in parse(source)] == [r"a\\", "b" + "\\" * 3, r"cd\\", "e"]


def test_the_spellings_of_a_platform(monkeypatch):
    spellings = {
        "amd64": ["linux/x86_64", "Linux/X86-64", "linux/amd64/v1", "amd64", "x86_64"],
        "arm64": ["linux/aarch64", "linux/arm64/v8", "linux/arm64/8", "ARM64"],
    }
    never = ["", "windows", "windows/amd64", "linux/amd64p32", "linux/i386", "linux/arm/v7"]
    everything = ["linux", *spellings["amd64"], *spellings["arm64"], *never]
    for architecture, native in spellings.items():
        monkeypatch.setattr(build, "ARCHITECTURE", architecture)
        assert list(filter(build._is_native, everything)) == ["linux", *native]


def test_symbolic_modes():
    file, folder = stat.S_IFREG, stat.S_IFDIR
    cases = {
        ("+x", file | 0o640): 0o751,
        ("+w", file | 0o444): 0o666,
        ("u=rwX,go=rX", file | 0o600): 0o644,
        ("u=rwX,go=rX", file | 0o100): 0o755,
        ("u=rwX,go=rX", folder | 0o000): 0o755,
        ("a-x,u+X", file | 0o755): 0o744,
        ("go=u-w", file | 0o700): 0o755,
        ("go=", file | 0o2777): 0o700,
        ("ug+s,+t", folder | 0o755): 0o7755,
        ("o+st", folder | 0o755): 0o755,
        ("00640", file | 0o4777): 0o640,
    }
    got = {(text, mode): changed_mode(mode, read_chmod(text)) for text, mode in cases}
    assert got == {(text, mode): stat.S_IFMT(mode) | bits for (text, mode), bits in cases.items()}
    for wrong in ("x", "u", "+x,", "+q", "888", "17777"):
        with pytest.raises(agentenv.ImageError, match="neither octal"):
            read_chmod(wrong)


def test_the_secret_flag(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TOKEN", "variable")
    monkeypatch.delenv("UNSET", raising=False)
    (tmp_path / "a,b").write_bytes(b"\xff\n")
    (tmp_path / "plain").write_bytes(b"file")
    (tmp_path / "large").write_bytes(bytes(MAX_SECRET_BYTES + 1))
    cases = {
        "id=a,src=plain": ("a", b"file"),
        'ID=a,"source=a,b"': ("a", b"\xff\n"),
        "id=a,env=TOKEN": ("a", b"variable"),
        "type=env,id=a,src=TOKEN": ("a", b"variable"),
        "id=TOKEN": ("TOKEN", b"variable"),
        "id=plain": ("plain", b"file"),
    }
    assert {text: parse_secret(text) for text in cases} == cases
    for text, complaint in {
        "": "needs an id",
        "id=a,hidden": "no '='",
        "id=a,value=hidden": "no option 'value'",
        "id=a,type=ssh": "file or env",
        "id=a,env=UNSET": "UNSET is not set",
        "id=a,src=none": "could not read none",
        "id=large": "larger than 500 KiB",
    }.items():
        with pytest.raises(agentenv.ArgumentError, match=complaint) as caught:
            parse_secret(text)
        assert "hidden" not in str(caught.value)
    assert "hidden" not in repr(BuildOptions("namespace", secrets={"a": b"hidden"}))
