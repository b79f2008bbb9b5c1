"""How a recording stores the arguments and the results of a sandbox's calls, within limits."""

import os
import tarfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from agentenv._host.filetree import FileTree
from agentenv.errors import ArgumentError, ImageError
from agentenv.evaluation.trajectories import Row, Writer
from agentenv.images.formats.archives import read_host_path, tar_chunks
from agentenv.sandbox.commands import Capture, Data, ExecResult, bytes_of
from agentenv.sandbox.files import FileInfo

MAX_TEXT_BYTES = 64 << 10  # of one output, and of an input that stays in its row
MAX_STREAM_BYTES = 1 << 20  # of all that is read from a process's stdout, or from its stderr
MAX_INPUT_BYTES = 256 << 20
MAX_LISTED = 1000

DATA_ARGUMENTS = ("input", "data")

_TOP = "upload"  # its name in an archive


def plain(value: Any) -> Any:
    """An argument as JSON can hold it."""
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, bytes | os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, Mapping):
        return {name: plain(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    return value.item() if hasattr(value, "item") else repr(value)  # as for NumPy's numbers


def stored_data(writer: Writer, data: Data) -> str | Row:
    """Short text stays as it is. Anything else is a `size`, and a `file` unless it is too large."""
    view = bytes_of("data", data)
    if len(view) <= MAX_TEXT_BYTES:
        text = str(view, errors="replace")
        if text.encode() == view:
            return text
    kept = {"file": writer.keep_file(lambda: [view])} if len(view) <= MAX_INPUT_BYTES else {}
    return {"size": len(view), **kept}


def stored_upload(writer: Writer, source: str) -> Row:
    """Likewise. Its file is a tar archive."""
    tree, size = FileTree(), 0
    try:
        tree.root.children[_TOP] = top = read_host_path(Path(source))
        if (size := sum(node.size for _, node in top.walk())) <= MAX_INPUT_BYTES:
            return {"size": size, "file": writer.keep_file(lambda: tar_chunks(tree))}
    except (OSError, ImageError):  # It has changed since the upload.
        pass
    return {"size": size}


def _file_of(folder: Path, stored: Row) -> Path:
    if "file" not in stored:
        raise ArgumentError(f"Its input of {stored['size']:,} bytes was not kept")
    if not (path := folder / "files" / Path(stored["file"]).name).is_file():
        raise ArgumentError(f"Its input, {path}, is missing")
    return path


def data_of(folder: Path, stored: str | Row) -> str | bytes:
    return stored if isinstance(stored, str) else _file_of(folder, stored).read_bytes()


def unpack_upload(folder: Path, stored: Row, into: Path) -> Path:
    """Returns the path to upload."""

    def keeping_mode(member: tarfile.TarInfo, path: str) -> tarfile.TarInfo:
        return tarfile.tar_filter(member, path).replace(mode=member.mode, deep=False)

    with tarfile.open(_file_of(folder, stored)) as archive:
        archive.extractall(into, filter=keeping_mode)
    return into / _TOP


def output_text(data: bytes) -> str:
    """A long one keeps its head and its tail."""
    if len(data) > MAX_TEXT_BYTES:
        (capture := Capture(MAX_TEXT_BYTES)).add(memoryview(data))
        data, _ = capture.take()
    return data.decode(errors="replace")


def _listed(entry: FileInfo) -> str:
    """With no time, and no size for a folder, since those differ from run to run."""
    link = f" -> {entry.target}" if entry.target else ""
    return f"{entry.mode:06o} {0 if entry.is_dir else entry.size} {entry.path}{link}\n"


def result_columns(result: object) -> Row:
    """What a call returned, for people to read and for a replay to compare."""
    match result:
        case ExecResult(stdout, stderr, exit_code, timed_out):
            outputs = {"output": output_text(stdout), "stderr": output_text(stderr)}
            return {**outputs, "exit_code": exit_code, "timed_out": timed_out}
        case bytes():
            return {"output": output_text(result), "size": len(result)}
        case FileInfo():
            return {"output": _listed(result)}
        case [FileInfo(), *_] if isinstance(result, list):
            return {"output": "".join(map(_listed, result[:MAX_LISTED])), "size": len(result)}
        case int():
            return {"exit_code": result}
    return {}


def error_columns(error: BaseException) -> Row:
    """A call that was cancelled or interrupted has no error of its own."""
    return {"error": str(error)} if isinstance(error, Exception) else {"interrupted": True}


def title_of(call: Row) -> str:
    """For people. It leaves out the variables, which may be secrets."""
    given, process = call["arguments"], call.get("process")
    words = [call["call"] if process is None else f"{call['call']} of call {process}"]
    for name in ("command", "path", "source", "target", "port", "signal", *DATA_ARGUMENTS):
        if (value := given.get(name)) is not None:
            if isinstance(value, dict):
                value = f"[{value['size']:,} bytes]"
            text = " ".join(value) if isinstance(value, list) else str(value)
            words.append(f"\n{text}" if name in DATA_ARGUMENTS else f" {text}")
    return "".join(words)
