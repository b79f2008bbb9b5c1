"""The code interpreter's kernel. It runs in a guest, on the image's own Python and IPython.

Each line of stdin is a cell as JSON. Each line of stdout is that cell's id, a space and a message,
and its last line has the id alone.
"""

import base64
import codecs
import json
import os
import select
import signal
import sys
import threading
import time
from contextlib import suppress
from typing import Any

from IPython.core.displayhook import DisplayHook
from IPython.core.displaypub import DisplayPublisher
from IPython.core.interactiveshell import InteractiveShell

_FORMATS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/json": "json",
    "application/javascript": "javascript",
    "e2b/data": "data",
}


class Messages:
    """It takes over descriptors 0 to 2, so the output of C code and of children is sent too."""

    def __init__(self) -> None:
        self.cell_id = ""
        self.requests = os.fdopen(os.dup(0), "rb")
        self._replies, self._lock = os.fdopen(os.dup(1), "wb"), threading.Lock()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        self._pipes: dict[int, tuple[str, codecs.IncrementalDecoder]] = {}
        for number, name in ((1, "stdout"), (2, "stderr")):
            ours, theirs = os.pipe()
            os.dup2(theirs, number)
            os.set_blocking(ours, False)
            self._pipes[ours] = name, codecs.getincrementaldecoder("utf-8")("replace")
            getattr(sys, name).reconfigure(encoding="utf-8", line_buffering=True)
        threading.Thread(target=self._relay, daemon=True).start()

    def _relay(self) -> None:
        while select.select(list(self._pipes), [], []):
            with self._lock:
                self._send_output()

    def _send_output(self) -> None:
        for pipe, (name, decoder) in self._pipes.items():
            with suppress(BlockingIOError):
                if text := decoder.decode(os.read(pipe, 1 << 20)):
                    self._write({"type": name, "text": text, "timestamp": time.time_ns()})

    def _write(self, message: object) -> None:
        text = json.dumps(message, default=_as_text) if message else ""
        self._replies.write(f"{self.cell_id} {text}\n".encode())
        self._replies.flush()

    def send(self, message: object) -> None:
        """After the output so far."""
        with suppress(ValueError, AttributeError):  # A cell may have closed or replaced them.
            sys.stdout.flush()
            sys.stderr.flush()
        with self._lock:
            self._send_output()
            self._write(message)

    def send_result(self, formats: dict[str, Any], *, is_main: bool) -> None:
        result = {_FORMATS[kind]: value for kind, value in formats.items() if kind in _FORMATS}
        extra = {kind: value for kind, value in formats.items() if kind not in _FORMATS}
        self.send({"type": "result", "is_main_result": is_main, "extra": extra, **result})


def _as_text(value: object) -> str:
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


class Results(DisplayHook):  # type: ignore[misc]
    def write_output_prompt(self) -> None:
        pass

    def compute_format_data(self, value: Any) -> tuple[dict[str, Any], object]:
        """As in E2B, a string loses its quotes, and containers and tables come as data too."""
        formats, metadata = super().compute_format_data(value)
        if isinstance(value, str) and formats.get("text/plain") == repr(value):
            formats["text/plain"] = repr(value)[1:-1]
        with suppress(ValueError, TypeError, RecursionError):
            if isinstance(value, (dict, list)):
                formats["application/json"] = json.loads(json.dumps(value, allow_nan=False))
            elif "pandas" in sys.modules and isinstance(value, sys.modules["pandas"].DataFrame):
                table = json.loads(value.to_json(orient="split", date_format="iso"))
                columns = zip(*table["data"], strict=True)
                formats["e2b/data"] = dict(zip(map(str, table["columns"]), columns, strict=False))
        return formats, metadata

    def write_format_data(self, formats: dict[str, Any], metadata: object = None) -> None:
        self.shell.messages.send_result(formats, is_main=True)


class Displays(DisplayPublisher):  # type: ignore[misc]
    def publish(self, data: dict[str, Any], *_: object, **__: object) -> None:
        self.shell.messages.send_result(data, is_main=False)


class Shell(InteractiveShell):  # type: ignore[misc]
    messages: Messages
    system = InteractiveShell.system_raw  # The usual one ends lines as a terminal does.

    def enable_gui(self, gui: object = None) -> None:
        pass

    def ask_exit(self) -> None:
        pass

    def _showtraceback(self, kind: type, value: object, lines: list[str]) -> None:
        error = {"name": kind.__name__, "value": str(value), "traceback": "\n".join(lines)}
        self.messages.send({"type": "error", **error})


def run_cell(shell: Shell, code: str, variables: dict[str, str]) -> None:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        shell.run_cell(code, store_history=True)
    finally:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        for name, value in before.items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.environ.setdefault("MPLBACKEND", "module://matplotlib_inline.backend_inline")
    shell = Shell.instance(displayhook_class=Results, display_pub_class=Displays, separate_in="")
    shell.run_line_magic("colors", "nocolor")
    shell.history_manager.enabled = False
    shell.messages = messages = Messages()
    pid = os.getpid()
    for cell in map(json.loads, messages.requests):
        messages.cell_id = cell["id"]
        messages.send({"type": "number_of_executions", "execution_count": shell.execution_count})
        with suppress(KeyboardInterrupt):
            run_cell(shell, cell["code"], cell["variables"])
        if os.getpid() != pid:  # The cell forked.
            os._exit(0)
        messages.send(None)


if __name__ == "__main__":
    main()
