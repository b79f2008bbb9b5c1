"""Results as harnesses expect them, which is as `docker exec` gives them."""

from agentenv.sandbox.commands import ExecResult


def with_merged_streams(command: str) -> str:
    """On the command's first line, so that its errors keep their line numbers."""
    return f"exec 2>&1; {command}"


def merged_output(done: ExecResult) -> str:
    """A syntax error in that first line still goes to stderr."""
    return (done.stdout + done.stderr).decode(errors="replace")


def shell_status(exit_code: int) -> int:
    """128 + N for a death by signal N."""
    return 128 - exit_code if exit_code < 0 else exit_code
