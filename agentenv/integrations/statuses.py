"""Exit codes as harnesses expect them, which is as `docker exec` gives them."""


def shell_status(exit_code: int) -> int:
    """128 + N for a death by signal N."""
    return 128 - exit_code if exit_code < 0 else exit_code
