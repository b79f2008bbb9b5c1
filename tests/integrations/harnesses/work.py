"""The patch of 1 MB that the task of the fixture `task_file` asks for."""

WRITE_PATCH = "seq -f '+%098g' 10000 >patch"
PATCH = "".join(f"+{number:098}\n" for number in range(1, 10001))
